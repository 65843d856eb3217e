"""`map_ragged`, against a plain loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from worldmodel.batching import map_ragged
from worldmodel.batching._size_classes import padded_lengths

RANDOM = np.random.default_rng(0)


def clouds(*lengths):
    return [RANDOM.normal(size=(n, 4)).astype("f4") for n in lengths]


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)


def test_without_a_mask_there_is_no_padding():
    items = [*clouds(3, 5, 3), [[1.0, 2.0]], np.ones(3, int)]
    found = map_ragged(lambda x, shift: (x.mean() + shift, x[::-1]), items, args=(np.float32(1),))
    assert_same(found, [(np.mean(x) + 1, np.array(x)[::-1]) for x in items])
    assert map_ragged(jnp.sum, []) == []


def test_with_a_mask_a_few_sizes_serve_and_only_padded_axes_are_cut():
    traced = set()

    def fn(x, mask):
        traced.add(len(x))
        return {"total": jnp.where(mask[:, None], x, 0).sum(0), "gram": x @ x.T, "columns": x.T}

    items = clouds(*RANDOM.permutation(41))
    found = map_ragged(fn, items, sizes=[4, 40])
    assert_same(found, [{"total": x.sum(0), "gram": x @ x.T, "columns": x.T} for x in items])
    assert len(traced) == 4  # each size, and one shorter length that shows which axes follow it


@pytest.mark.parametrize(
    "lengths", [np.arange(1001), RANDOM.geometric(0.4, 1000).clip(1, 20), RANDOM.zipf(2, 1000), [7] * 9]
)
def test_neither_compilations_nor_padding_explode(lengths):
    padded = np.array(padded_lengths(lengths, None))
    assert (padded >= lengths).all()
    assert padded.max() == max(lengths)
    assert len(set(padded)) <= 6
    assert padded.sum() < 2 * sum(lengths)


def test_each_array_of_a_pytree_has_its_own_mask():
    def fn(graph, scale, *, mask):
        reach = jnp.where(mask["nodes"][None], graph["links"], 0).sum(1)
        total = jnp.where(mask["edges"], graph["edges"], 0).sum() * graph["gain"] * scale
        noise = jax.random.uniform(graph["key"], reach.shape)
        return reach, graph["edges"] + 1, total if graph["mode"] == "plus" else -total, noise

    graphs = [
        {
            "nodes": np.zeros((nodes, 2)),
            "links": RANDOM.random((nodes, nodes)),
            "edges": RANDOM.random(edges),
            "gain": 0.5 + edges,
            "key": jax.random.key(edges),
            "mode": mode,
        }
        for nodes, edges, mode in [(2, 5, "plus"), (3, 1, "minus"), (6, 2, "plus"), (2, 0, "plus")]
    ]
    alone = [
        fn(g, 2, mask={name: np.ones(len(g[name]), bool) for name in ("nodes", "edges")}) for g in graphs
    ]
    assert_same(map_ragged(fn, graphs, args=(2,), sizes=[6]), alone)


def test_a_result_keyed_by_row_loses_the_padded_keys():
    items = clouds(1, 3, 2)
    found = map_ragged(lambda x, mask: {f"row {i}": row for i, row in enumerate(x)}, items, sizes=[4])
    assert_same(found, [{f"row {i}": row for i, row in enumerate(x)} for x in items])


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x, mask: {"a": x.T.ravel()}, {"sizes": [4]}, r"result\['a'\] has shape \(8,\) for 2 rows"),
        (lambda x, mask: x, {"sizes": [2]}, "an item has 3 rows, but sizes ends at 2"),
        (lambda x, mask: x, {"sizes": 4}, "sizes must be a list"),
        (lambda x: x, {"sizes": [4]}, "no parameter named mask"),
    ],
)
def test_mistakes_are_named(fn, options, message):
    with pytest.raises(ValueError, match=message):
        map_ragged(fn, clouds(2, 3), **options)
