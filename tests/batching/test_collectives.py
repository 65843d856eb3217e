"""A named axis spans the whole batch, and padding never counts."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import worldmodel as wm
from worldmodel.batching import vmap

X = np.random.default_rng(0).normal(size=5).astype("f4")


def test_collectives_inside_loops_branches_and_gradients():
    def fn(x, shared):
        def step(carry, t):
            centred = lax.cond(x > 0, lambda: carry - lax.pmean(carry, "i"), lambda: lax.pmax(carry, "i"))
            return centred * t, jax.jit(lambda: lax.axis_index("i") + t)()

        last, rows = lax.scan(step, x, jnp.arange(1, 3))
        slope = jax.grad(lambda x: x * lax.psum(x * x, "i"))(x)
        everyone = lax.all_gather(jnp.stack([x, -x]), "i", tiled=True)
        return last, rows, slope, everyone, lax.psum(shared, "i"), lax.psum(1, "i"), lax.pmin(x, "i")

    axes = (0, None), (0, 0, 0, 0, 0, 0, None)
    found, expected = (each(fn, *axes, axis_name="i")(X, jnp.float32(2)) for each in (vmap, jax.vmap))
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_what_cannot_be_split_runs_on_one_device():
    def fn(x):
        count = lax.while_loop(lambda n: n < lax.pmax(x, "i") * 10, lambda n: n + 1, 0)
        return count, lax.ppermute(x, "i", [(i, (i + 1) % 5) for i in range(5)])

    count, shifted = vmap(fn, axis_name="i")(X)
    np.testing.assert_array_equal(count, np.ceil(10 * X.max()))
    np.testing.assert_array_equal(shifted, np.roll(X, 1))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("devices", [None, 2])
def test_the_index_works_in_serial_chunks_and_a_sum_says_why_not(wrap, devices):
    options = {"axis_name": "i", "chunk": 2, "devices": devices}
    share = wrap(vmap(lambda x: lax.axis_index("i") / lax.axis_size("i"), **options))(X)
    np.testing.assert_allclose(share, np.arange(5) / 5)
    with pytest.raises(
        ValueError, match="psum over the axis 'i', which needs all 5 samples at once, but chunk=2"
    ):
        wrap(vmap(lambda x: lax.pmean(x, "i"), **options))(X)


def test_a_sum_that_does_not_fit_in_memory_says_so():
    with pytest.raises(ValueError, match=r"needs all 5 samples at once, but they take .* memory is 100\b"):
        vmap(lambda x: lax.psum(x, "i") * jnp.arange(100), axis_name="i", memory=100)(X)


def test_a_host_error_on_one_device_does_not_leave_the_other_waiting():
    def picky(x):
        if x == 4:
            raise KeyError("not four")
        return x

    host = wm.host_function(picky, jax.ShapeDtypeStruct((), "f4"))
    total = vmap(lambda x: lax.psum(host(x), "i"), axis_name="i")
    with pytest.raises(KeyError, match="not four"):
        total(np.arange(5, dtype="f4"))
    np.testing.assert_array_equal(total(np.ones(5, "f4")), 5)


def test_results_are_the_same_on_up_to_eight_devices():
    script = Path(__file__).with_name("on_devices.py")
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run([sys.executable, script], env=quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) == 8
