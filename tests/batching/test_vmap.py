"""`vmap` and `pairwise`, against NumPy and `jax.vmap`."""

import dataclasses
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._runtime import chunks
from worldmodel.batching import pairwise, vmap

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(13, 3)).astype("f4"), RANDOM.normal(size=(5, 3)).astype("f4")
KEYS = jax.random.split(jax.random.key(0), 13)


@jax.tree_util.register_dataclass
@dataclass
class Spring:
    stiffness: jax.Array
    rest: jax.Array
    law: str = field(default="linear", metadata={"static": True})

    def force(self, x):
        return self.stiffness * (self.rest - x) ** {"linear": 1, "cubic": 3}[self.law]


def affine(x, shift, mode="add", flip=False, nothing=None, gain=2):
    assert nothing is None
    return gain * (x + shift if mode == "add" else x - shift) * (-1 if flip else 1)


@pytest.mark.parametrize("devices", [None, 1, 2])
@pytest.mark.parametrize("chunk", [None, 1, 7, 16])
def test_any_chunk_on_any_devices(chunk, devices):
    found = vmap(affine, (0, None), chunk=chunk, devices=devices)(X, Y[0])
    assert isinstance(found, jax.Array if devices else np.ndarray)
    np.testing.assert_array_equal(found, 2 * (X + Y[0]))


def test_results_stay_on_their_devices_for_the_next_call():
    double = vmap(lambda x: 2 * x, devices=jax.devices(), chunk=4)
    once = double(X[:12])
    with jax.transfer_guard_device_to_host("disallow"):
        twice = double(once)
    assert [shard.data.shape for shard in twice.addressable_shards] == [(6, 3), (6, 3)]
    np.testing.assert_array_equal(twice, 4 * X[:12])
    np.testing.assert_array_equal(double(double(X)), 4 * X)
    assert vmap(jnp.sin, devices=jax.devices()[1])(once).devices() == {jax.devices()[1]}
    np.testing.assert_array_equal(vmap(jnp.add, (0, None))(once, twice[0]), 2 * X[:12] + 4 * X[0])


def test_the_chunk_fits_the_memory_given():
    sizes = []

    def note(x):
        sizes.append(len(x))
        return x

    seen = wm.host_function(note, jax.ShapeDtypeStruct((), "f4"), batched=True)

    def hungry(x):  # 40 kB that cannot be fused away, for a result of 4 bytes
        return jnp.sort(jnp.sin(seen(x) * jnp.arange(10_000)))[17]

    x = np.linspace(1, 2, 40, dtype="f4")
    np.testing.assert_allclose(vmap(hungry, memory=400_000)(x), -1, atol=1e-3)
    assert 1 <= max(sizes) <= 10
    with pytest.raises(ValueError, match="memory is 1,000 bytes, but one sample at a time needs"):
        vmap(hungry, memory=1000)(x)


def test_axes_are_those_of_jax():
    def fn(a, b):
        return {"outer": jnp.outer(a, b["v"]), "twice": 2 * b["v"], "one": 1.0}

    axes = (-1, {"v": None}), {"outer": 1, "twice": None, "one": 0}
    expected = jax.vmap(fn, *axes)(X.T, {"v": Y[:, 0]})
    for mapped in (vmap(fn, *axes), jax.jit(vmap(fn, *axes, chunk=4))):
        found = mapped(X.T, {"v": Y[:, 0]})
        jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def test_strings_flags_none_and_defaults_pass_through():
    np.testing.assert_array_equal(vmap(affine)(X, 1.0, "subtract", True, None), -2 * (X - 1))
    np.testing.assert_array_equal(vmap(affine, (0, None))(X, shift=Y[0], gain=4), 4 * (X + Y[0]))
    np.testing.assert_array_equal(vmap(affine, {"shift": None})(X, Y[0], flip=True), -2 * (X + Y[0]))
    np.testing.assert_array_equal(vmap(affine)(shift=X, x=X), 4 * X)


@pytest.mark.parametrize("spec", [Spring(0, None), {"stiffness": 0, "rest": None}])
def test_axes_for_a_class_ignore_its_static_fields(spec):
    found = vmap(Spring.force, (spec, 0))(Spring(X[:, 0], Y[0], "cubic"), X)
    np.testing.assert_allclose(found, X[:, :1] * (Y[0] - X) ** 3, rtol=1e-5)


def test_a_constructor_maps_over_keys():
    def make(key, law):
        return Spring(jax.random.uniform(key), jnp.zeros(3), law), jax.random.fold_in(key, 1), "made"

    springs, keys, word = vmap(make, out_axes=({"stiffness": 0, "rest": None}, 0, None))(KEYS, "cubic")
    assert (springs.law, springs.rest.shape, word) == ("cubic", (3,), "made")
    np.testing.assert_array_equal(springs.stiffness, jax.vmap(jax.random.uniform)(KEYS))
    assert keys[12] == jax.random.fold_in(KEYS[12], 1)


def test_it_compiles_once_and_not_for_new_arrays_sizes_or_functions(monkeypatch):
    vmap(lambda x, shift: x + shift, (0, None), chunk=4)(X, Y[0])
    monkeypatch.delattr(chunks, "compiled")
    np.testing.assert_array_equal(vmap(lambda x, shift: x + shift, (0, None), chunk=4)(Y, Y[1]), Y + Y[1])
    assert vmap(lambda x, shift: x + shift, (0, None), chunk=4)(Y[:0], Y[1]).shape == (0, 3)


def test_gradients_and_outer_maps_go_through_chunks():
    def loss(w):
        return vmap(lambda x: jnp.sin(x @ w), chunk=4)(X).sum()

    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(loss)))(Y), np.cos(Y @ X.T) @ X, atol=1e-5)
    np.testing.assert_allclose(jax.grad(loss)(Y[0]), np.cos(X @ Y[0]) @ X, atol=1e-5)


SPRINGS = {"springs": [Spring(X[:, 0], Y)]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: vmap(affine)(SPRINGS, 0),
            r"x\['springs'\]\[0\].stiffness has 13 samples but x\['springs'\]\[0\].rest has 5",
        ),
        (
            lambda: vmap(affine, 1)(SPRINGS, 0),
            r"axis 1 for x\['springs'\]\[0\].stiffness, which has shape \(13,\)",
        ),
        (
            lambda: vmap(affine, ({"springs": [{"rest": 0}]}, 0))(SPRINGS, 0),
            r"no axis for x.*\[0\].stiffness",
        ),
        (lambda: vmap(affine, ({"spring": 0}, 0))(SPRINGS, 0), "'spring' in x.*Did you mean 'springs'"),
        (
            lambda: vmap(affine, ({"springs": [0, 0]}, 0))(SPRINGS, 0),
            r"2 entries for x\['springs'\], which has 1",
        ),
        (lambda: vmap(affine, ("0", 0))(X, X), "gives '0' for x"),
        (lambda: vmap(affine, (0,))(X, X), r"1 entries, but the arguments are \(x, shift\)"),
        (lambda: vmap(affine, {"shfit": None})(X, X), "Did you mean 'shift'"),
        (lambda: vmap(affine, None)(X, X), "nothing to map over"),
        (lambda: vmap(affine, out_axes=2)(X, X), r"axis 2 for result, which has shape \(3,\) for each"),
        (
            lambda: vmap(lambda x: (1, {"a": x}), out_axes=None)(X),
            r"None for result\[1\]\['a'\], but it differs",
        ),
        (lambda: vmap(affine, chunk=0), "chunk must be a whole number"),
        (lambda: vmap(affine, devices=3), "devices must be a whole number from 1 to 2"),
        (lambda: vmap(affine, devices="gpu"), r"some of jax.devices\(\)"),
        (lambda: pairwise(affine, SPRINGS, Y), r"xs\['springs'\]\[0\].stiffness has 13 samples"),
        (lambda: pairwise(affine, X, [1, 2]), "ys holds no arrays"),
        (lambda: pairwise(affine, X, Y, block=(2, 0)), "block must be a whole number"),
    ],
)
def test_a_mistake_is_named_by_its_path(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def difference(x, y):
    return {"vector": x - y["point"], "distance": jnp.linalg.norm(x - y["point"], y["order"])}


@pytest.mark.parametrize(("xs", "ys"), [(X, Y), (Y, X), (X[:1], Y[:1]), (X, Y[:0])])
@pytest.mark.parametrize("block", [None, (4, 3)])
def test_pairwise_gives_every_pair(xs, ys, block):
    found = pairwise(difference, xs, {"point": ys, "order": 1}, block=block)
    np.testing.assert_array_equal(found["vector"], xs[:, None] - ys[None], strict=True)
    np.testing.assert_allclose(found["distance"], np.abs(xs[:, None] - ys[None]).sum(-1), rtol=1e-6)


def test_pairwise_has_a_gradient():
    slope = jax.jit(jax.grad(lambda xs: pairwise(jnp.dot, xs, Y, block=3).sum()))(X)
    np.testing.assert_allclose(slope, np.tile(Y.sum(0), (13, 1)), rtol=1e-5)


def test_a_dataclass_that_is_no_pytree_cannot_be_mapped():
    config = dataclasses.make_dataclass("Config", ["weights"])(np.array([1.0, 10.0]))
    with pytest.raises(TypeError, match="in_axes maps config, but JAX cannot see the arrays in a Config"):
        vmap(lambda x, config: x * config.weights.sum(), in_axes=(0, 0))(np.ones(2), config)
