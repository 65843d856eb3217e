"""Worlds are shared between tests, and varied through their scenes, because compiling one takes seconds."""

import functools

import jax
import numpy as np
import pytest

import worldmodel as wm

LANES = 32


@functools.cache
def _batched_step(world):
    return jax.jit(jax.vmap(world.step))


def _run(world, scenes, seconds):
    count = len(scenes)
    padded = wm.stack([*scenes, *[scenes[0]] * (-count % LANES)])
    chunks = []
    for start in range(0, count, LANES):
        history = [jax.tree.map(lambda x, start=start: x[start : start + LANES], padded)]
        for _ in range(round(seconds / world.dt)):
            history.append(_batched_step(world)(history[-1]))
        chunks.append(jax.tree.map(lambda *xs: np.stack(xs, axis=1), *history))
    return jax.tree.map(lambda *xs: np.concatenate(xs)[:count], *chunks)


@pytest.fixture(scope="session")
def run():
    """`run(world, scenes, seconds)` gives one scene whose arrays start with axes of scenes and time."""
    return _run


@pytest.fixture(scope="session")
def pile():
    """Two boxes, two balls and a capsule. The first box is a cube of 0.2, and the first ball has radius 0.1."""
    return wm.World(
        [
            wm.Body.box("cube", (0.2, 0.2, 0.2)),
            wm.Body.box("brick", (0.3, 0.15, 0.1)),
            wm.Body.sphere("ball", 0.1),
            wm.Body.sphere("globe", 0.13),
            wm.Body.capsule("pill", 0.06, 0.2),
        ]
    )


@pytest.fixture(scope="session")
def ramp():
    """A large fixed slab 0.2 thick, with a cube and a ball as in `pile`, and no floor."""
    bodies = [wm.Body.box("ramp", (20, 20, 0.2), fixed=True), wm.Body.box("cube", (0.2, 0.2, 0.2))]
    return wm.World([*bodies, wm.Body.sphere("ball", 0.1)], floor=False)


@pytest.fixture(scope="session")
def only():
    """`only(world, {name: position or pose}, **values)` is a scene from which all other bodies are absent."""

    def scene(world, places, **values):
        poses = [[*places.get(name, (0, 0, 0)), 1, 0, 0, 0][:7] for name in world.names]
        return world.scene(np.array(poses, float), present=[name in places for name in world.names], **values)

    return scene


@pytest.fixture(scope="session")
def dropped():
    """`dropped(count)` gives poses of five bodies above each other, turned at random."""

    def poses(count, seed=0):
        random = np.random.default_rng(seed)
        turns = random.normal(size=(count, 5, 4))
        heights = np.broadcast_to(0.25 + 0.4 * np.arange(5)[:, None], (count, 5, 1))
        places = np.concatenate([random.uniform(-0.15, 0.15, (count, 5, 2)), heights], axis=-1)
        return np.concatenate([places, turns / np.linalg.norm(turns, axis=-1, keepdims=True)], axis=-1)

    return poses
