import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm


def test_unstack_gives_views_and_stack_undoes_it():
    tree = {
        "a": jnp.arange(12.0).reshape(4, 3),
        "b": (np.arange(4, dtype=np.int64), None),
        "c": jnp.ones(4, bool),
    }
    items = wm.unstack(tree)
    assert [item["b"] for item in items] == [(i, None) for i in range(4)]
    assert type(items[2]["a"]) is np.ndarray
    assert items[2]["a"].base is items[3]["a"].base
    for before, after in zip(jax.tree.leaves(tree), jax.tree.leaves(wm.stack(items)), strict=True):
        np.testing.assert_array_equal(np.asarray(before), after, strict=True)


def test_keys_and_traced_arrays_survive():
    keys = jax.random.split(jax.random.key(0), 3)
    assert (wm.stack(wm.unstack({"key": keys}))["key"] == keys).all()
    np.testing.assert_array_equal(jax.jit(lambda x: wm.stack(wm.unstack(x)[::-1]))(jnp.arange(3)), [2, 1, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: wm.unstack({"a": np.zeros(3), "b": np.zeros(4)}),
            r"tree\['a'\] has 3 samples but tree\['b'\] has 4",
        ),
        (lambda: wm.unstack({"a": np.zeros(3), "b": 1.0}), r"tree\['b'\], which has no batch axis"),
        (lambda: wm.unstack({}), "no arrays"),
        (lambda: wm.stack([]), "empty list"),
        (lambda: wm.stack([{"a": 1}, {"b": 1}]), "item 1 has"),
        (lambda: wm.stack([{"a": np.zeros(2)}, {"a": np.zeros(3)}]), r"item 1\['a'\] has \(3,\)"),
    ],
)
def test_mismatches_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
