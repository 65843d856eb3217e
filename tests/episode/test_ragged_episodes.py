"""Episodes with 1 to 20 bodies. The bodies only drift here: benchmarks/ragged.py checks the same with physics."""

import functools

import jax
import numpy as np
import numpyro
import pytest

import worldmodel as wm

COUNTS = [3, 20, 1, 4, 3, 11]
KEYS = jax.random.split(jax.random.key(0), len(COUNTS))
MASSES = [np.arange(1.0, count + 1) for count in COUNTS]
CAMERA = wm.Camera.look_at((0, -2, 2), (0, 0, 0), 24, 24)
ANYWHERE = wm.UniformPose((-0.5, -0.5, 0.1), (0.5, 0.5, 0.5))


@functools.cache
def stage(count):
    world = wm.World([wm.Body.sphere(f"ball {i}", 0.1) for i in range(count)])
    return world, wm.renderer(world, CAMERA)


def episode(masses, mask):
    world, render = stage(len(masses))
    poses = numpyro.sample("poses", ANYWHERE.expand([len(masses)]).to_event(1))

    def step(scene, t):
        numpyro.deterministic("labels", render(scene).segmentation)
        return scene.replace(pose=scene.pose.at[:, 2].add(0.1 / scene.mass))

    wm.rollout(step, world.scene(poses, mass=masses, present=mask), steps=3)


@pytest.fixture(scope="module")
def records():
    return wm.simulate_ragged(episode, KEYS, MASSES, sizes=[4, 20])


def test_a_dict_holds_only_the_bodies_that_exist(records):
    for count, record in zip(COUNTS, records, strict=True):
        assert set(record["scene"]) == {f"ball {i}" for i in range(count)}
        assert record["poses"].shape == (count, 7)
        assert 0 <= record["labels"].max() < count
        last = record["scene"][f"ball {count - 1}"]
        assert (last["mass"], last["touched"].shape) == (count, (3, count))
        np.testing.assert_allclose(last["position"][2, 2], record["poses"][-1, 2] + 0.2 / count, rtol=1e-5)


def test_padding_changes_nothing(records):
    alone = wm.unstack(wm.simulate(episode, KEYS[:1], args=(MASSES[0], np.ones(3, bool))))[0]
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6, strict=True), records[0], alone)
    assert stage(3)[0].restore(records[0]["scene"], 1).pose.shape == (3, 7)


def test_a_body_that_is_never_present_is_left_out_and_restored_as_absent():
    world = stage(3)[0]

    def still(present):
        return world.scene(np.eye(7)[[3, 3, 3]], present=present)

    (record,) = wm.simulate_ragged(still, KEYS[:1], [np.array([True, False, True])])
    assert list(record["scene"]) == ["ball 0", "ball 2"]
    assert world.restore(record["scene"]).present.tolist() == [True, False, True]
    with pytest.raises(ValueError, match="with the bodies"):
        stage(4)[0].restore(record["scene"])


def test_each_item_needs_a_key():
    with pytest.raises(ValueError, match="6 keys for 2 items"):
        wm.simulate_ragged(episode, KEYS, MASSES[:2])
