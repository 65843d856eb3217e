"""Seeded random pytrees, axes and scenes, against NumPy."""

from collections import namedtuple

import jax
import numpy as np
import pytest

import worldmodel as wm

Pair = namedtuple("Pair", "left right")
DTYPES = [np.float32, np.int32, np.uint8, np.bool_]


def random_tree(rng, batch, dtypes, depth=3):
    """It holds at least one array, and every array's first axis is the batch."""
    if depth == 0 or rng.random() < 0.2:
        shape = batch, *rng.integers(0, 4, rng.integers(0, 4))
        return rng.integers(0, 100, shape).astype(rng.choice(dtypes))
    first, second = (random_tree(rng, batch, dtypes, depth - 1) for _ in range(2))
    forms = [first, second], (first, None, second), Pair(first, second), {"z": first, "a/b": second, "": {}}
    return forms[rng.integers(len(forms))]


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def test_unstack_indexes_and_stack_undoes_it():
    rng = np.random.default_rng(0)
    for _ in range(200):
        batch = rng.integers(1, 6)
        tree = random_tree(rng, batch, [*DTYPES, np.float64, np.int64, np.complex64])
        items = wm.unstack(tree)
        assert_same(items, [jax.tree.map(lambda leaf, i=i: leaf[i], tree) for i in range(batch)])
        assert_same(wm.stack(items), tree)


@pytest.mark.parametrize("seed", range(12))
def test_vmap_is_a_loop_for_any_axes_chunk_and_devices(seed):
    rng = np.random.default_rng(seed)
    batch = int(rng.integers(1, 80))
    tree = random_tree(rng, batch, DTYPES, depth=2)
    in_axes, out_axes = (jax.tree.map(lambda x: int(rng.integers(-x.ndim, x.ndim)), tree) for _ in range(2))
    options = {"chunk": [None, 1, 3, 100][seed % 4], "devices": [None, 1, 2][seed % 3]}

    def raised(sample, least):
        return jax.tree.map(lambda x: x.clip(least.astype(x.dtype)), sample)

    def moved(tree, axes):
        return jax.tree.map(lambda x, axis: np.moveaxis(x, 0, axis), tree, axes)

    found = wm.batching.vmap(raised, (in_axes, None), out_axes, **options)(moved(tree, in_axes), np.int32(50))
    looped = wm.stack(raised(sample, np.int32(50)) for sample in wm.unstack(tree))
    assert_same(jax.tree.map(np.asarray, found), moved(looped, out_axes))


@pytest.mark.parametrize("backend", ["raster", "jax"])
def test_an_image_depends_only_on_where_bodies_are_relative_to_the_camera(backend):
    """Moving everything changes nothing, and the scene is the nearest of its bodies drawn alone."""
    bodies = [
        wm.Body.box("box", (0.3, 0.2, 0.1)),
        wm.Body.capsule("pill", 0.06, 0.2),
        wm.Body.cylinder("can", 0.1, 0.2),
    ]
    world, camera = wm.World(bodies, floor=False), wm.Camera(40, 24, 50, 45, 17, 13)
    render = wm.renderer(world, camera, backend)
    draw = jax.jit(jax.vmap(lambda poses, shown, eye: render(world.scene(poses, present=shown), eye)))
    cases, every = 64, np.ones((64, 3), bool)
    poses = wm.UniformPose((-0.2, -0.1, 0.4), (0.2, 0.1, 1)).sample(jax.random.key(0), (cases, 3))
    moves = wm.UniformPose((-5, -5, -5), (5, 5, 5)).sample(jax.random.key(1), (cases,))
    still = np.tile(wm.pose.make(), (cases, 1))

    whole, moved = draw(poses, every, still), draw(wm.pose.compose(moves[:, None], poses), every, moves)
    assert (whole.segmentation >= 0).mean() > 0.2
    assert np.mean(abs(whole.depth - moved.depth) < 1e-4) > 0.999
    alone = np.array([draw(poses, every & body, still).depth for body in np.eye(3, dtype=bool)])
    alone[alone == 0] = np.inf
    seen = np.isfinite(alone).any(axis=0)
    np.testing.assert_allclose(whole.depth, np.where(seen, alone.min(axis=0), 0), atol=1e-6)
    np.testing.assert_array_equal(whole.segmentation, np.where(seen, alone.argmin(axis=0), -1))
