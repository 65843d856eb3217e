import itertools
import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel._runtime import host_call

VECTOR = jax.ShapeDtypeStruct((3,), jnp.float32)
KEYS = jax.random.split(jax.random.key(0), 6)


@pytest.fixture(
    params=itertools.product(["each", "batched"], ["returns", "fills", "fills a copy"]), ids=" ".join
)
def lift(request, monkeypatch):
    """Lifts a function in each way that it can cross the boundary. A copy is what a GPU gets."""
    batched, how = request.param
    if how == "fills a copy":
        monkeypatch.setattr(host_call, "_can_lend_buffers", lambda module: False)

    def lift(fn, **options):
        def fill(*args, out):
            out[...] = fn(*args)

        in_place = how != "returns"
        return wm.host_function(
            fill if in_place else fn, VECTOR, batched=batched == "batched", in_place=in_place, **options
        )

    return lift


def random(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def test_nested_vmaps_on_any_axis_match_jax(lift):
    def nest(cross):
        return jax.vmap(jax.vmap(cross, (None, 1), 1), (1, 2), 2)

    a, b = random(3, 4), random(3, 5, 4)
    expected = nest(jnp.cross)(a, b)
    np.testing.assert_allclose(nest(lift(np.cross))(a, b), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(nest(lift(np.cross)))(a, b), expected, atol=1e-6)


def test_scan_inside_shard_map_with_large_shards(lift):
    double = lift(lambda x, factor: x * factor)
    # With over a megabyte for each device, jax.pure_callback deadlocks.
    rows = 200_000 if double._host._batched else 8
    mesh = jax.make_mesh((2,), ("batch",))

    def thrice(x):
        return jax.lax.scan(lambda x, _: (double(x, jnp.full(3, 2.0)), None), x, length=3)[0]

    x = jax.device_put(random(rows, 3), jax.NamedSharding(mesh, jax.P("batch")))
    sharded = jax.shard_map(jax.vmap(thrice), mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"))
    np.testing.assert_array_equal(jax.jit(sharded)(x), 8 * np.asarray(x))
    np.testing.assert_array_equal(
        jax.jit(jax.vmap(lambda x: double(x, x) + x))(x), jax.jit(lambda x: x * x)(x) + x
    )


def test_one_call_for_a_batch_and_shared_arguments_are_not_copied():
    calls = []

    def add(a, b, shared):
        calls.append((type(a), a.shape, b.shape, shared.shape))
        return a + b + shared

    lifted = wm.host_function(add, VECTOR, batched=True)
    nested = jax.vmap(jax.vmap(lifted, (None, 0, None)), (0, None, None))
    assert jax.jit(nested)(random(4, 3), random(5, 3), random(3)).block_until_ready().shape == (4, 5, 3)
    assert calls == [(np.ndarray, (20, 3), (20, 3), (1, 3))]


def test_pytrees_keywords_and_empty_batches():
    result = {"sum": jax.ShapeDtypeStruct((), jnp.float32), "order": jax.ShapeDtypeStruct((3,), jnp.int32)}
    lifted = wm.host_function(
        lambda xs, *, by: {"sum": float(xs[0].sum() * by), "order": xs[1].argsort()}, result
    )
    x = random(4, 3)
    found = jax.jit(jax.vmap(lambda x: lifted([x, -x], by=2.0)))(x)
    np.testing.assert_allclose(found["sum"], 2 * x.sum(axis=1), rtol=1e-6)
    np.testing.assert_array_equal(found["order"], (-x).argsort(axis=1))
    assert jax.vmap(lambda x: lifted([x, x], by=1.0))(x[:0])["order"].shape == (0, 3)


def test_own_thread_serves_every_caller_and_ends_on_close(lift):
    threads = set()

    def note(x):
        threads.add(threading.current_thread())
        return x

    lifted = lift(note, own_thread=True)
    wm.simulate(
        lambda: numpyro.deterministic("y", lifted(numpyro.sample("x", dist.Normal().expand([3])))),
        KEYS,
        chunk=2,
    )
    lifted(jnp.ones(3))
    assert threads == {lifted.on_thread(threading.current_thread)} != {threading.current_thread()}
    lifted.close()
    assert not threads.pop().is_alive()
    with pytest.raises(RuntimeError, match="has been closed"):
        lifted(jnp.ones(3))


class SensorFault(Exception):
    pass


@pytest.mark.parametrize("chunk", [1, 4])
def test_simulate_raises_the_users_own_exception_and_can_go_on(lift, chunk):
    broken = True

    def flaky_sensor(x):
        if broken:
            raise SensorFault("unplugged")
        return x

    sensor = lift(flaky_sensor)

    def episode():
        x = numpyro.sample("x", dist.Normal().expand([3]))
        numpyro.deterministic("y", wm.rollout(lambda x, t: sensor(x), x, steps=2))

    with pytest.raises(SensorFault, match=r"^unplugged$") as caught:
        wm.simulate(episode, KEYS, chunk=chunk)
    assert traceback.extract_tb(caught.tb)[-1].name == "flaky_sensor"
    broken = False
    records = wm.simulate(episode, KEYS, chunk=chunk)
    np.testing.assert_array_equal(records["y"], records["x"])


@pytest.mark.parametrize(
    ("fn", "error", "message"),
    [
        (lambda x: x[:2], ValueError, r"returned shape \(2,\) as its result, but declares \(3,\)"),
        (lambda x: x.astype(np.int64), TypeError, "returned int64 as its result, but declares float32"),
        (lambda x: None, TypeError, "returned None as its result"),
    ],
)
def test_a_wrong_result_is_named(fn, error, message):
    lifted = wm.host_function(fn, VECTOR)
    with pytest.raises(error, match=message):
        wm.simulate(lambda: numpyro.deterministic("y", lifted(jnp.ones(3))), KEYS)


def test_integers_that_would_wrap_round_are_refused():
    with pytest.raises(ValueError, match="do not fit uint8"):
        wm.host_function(lambda: np.array(300), jax.ShapeDtypeStruct((), jnp.uint8))()


def test_gradients_go_round_but_not_through(lift):
    sine = lift(np.sin)
    x = random(3)
    for derivative in (jax.grad, jax.jacfwd):
        with pytest.raises(TypeError, match=r"has no gradient.*custom_jvp.*stop_gradient"):
            derivative(lambda x: sine(x).sum())(x)

        def beside(weight, x):
            return jax.lax.scan(lambda total, _: (total + weight * sine(x).sum(), None), 0.0, length=2)[0]

        found = jax.jit(jax.vmap(derivative(beside), (None, 0)))(1.0, x[None])
        np.testing.assert_allclose(found, [2 * np.sin(x).sum()], rtol=1e-6)
        stopped = derivative(lambda x: (x * sine(jax.lax.stop_gradient(x))).sum())(x)
        np.testing.assert_allclose(stopped, np.sin(x), rtol=1e-6)


def test_only_a_function_that_fills_gets_xlas_own_buffers():
    def lowered(**options):
        return jax.jit(wm.host_function(np.sin, VECTOR, **options)).lower(random(3)).as_text()

    assert "xla_buffer_python" in lowered(in_place=True)
    assert "xla_buffer_python" not in lowered()
