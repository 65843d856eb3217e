"""Check on 1, 2 and 8 CPU devices, with a host renderer, that how a batch is split changes no result.

The number of devices is fixed when JAX starts, so this is a program of its own. With `--full` the episodes have
real physics, and every combination runs.
"""

import faulthandler
import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax

import worldmodel as wm
from worldmodel._episode.simulation import by_body, run_episode
from worldmodel.batching import vmap

jax.config.update("jax_num_cpu_devices", 8)

FULL = "--full" in sys.argv
EPISODES, STEPS, TOLERANCE = 19, 10, 1e-3  # metres
WORLD = wm.World([wm.Body.box("crate", (0.2, 0.2, 0.2), mass=1), wm.Body.sphere("robot", 0.1, actuated=True)])
RENDER = wm.renderer(WORLD, wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 48, 48), channels=["depth"])
SCENE = WORLD.scene(wm.pose.make(np.array([[0, 0, 0.2], [0, 0, 0.5]])))


def episode():
    def step(scene, t):
        draw = numpyro.sample("draw", dist.Uniform(0, 1).expand([3]).to_event(1))
        push = 10 * (draw - 0.5) * RENDER(scene).depth[24, 24]
        return WORLD.step(scene, push) if FULL else scene.replace(pose=scene.pose.at[1, :3].add(push / 1000))

    wm.rollout(step, SCENE, STEPS)


def trajectory(key):
    record = by_body(run_episode(episode, key))
    return record["draw"], jnp.stack([body["position"] for body in record["scene"].values()])


def check_episodes():
    keys = jax.random.split(jax.random.key(0), EPISODES)
    draws, positions = map(np.asarray, vmap(trajectory, chunk=EPISODES, devices=1)(keys))
    assert positions[:, 1, -1, :2].std(axis=0).min() > TOLERANCE  # the episodes differ
    # With no `devices` the chunks go through the host to all eight, as in `simulate`.
    every = itertools.product([1, 7, EPISODES], [1, 2, 8, None])
    for chunk, devices in every if FULL else [(1, None), (7, 2), (EPISODES, 8), (EPISODES, None)]:
        found = vmap(trajectory, chunk=chunk, devices=devices)(keys)
        np.testing.assert_array_equal(found[0], draws)
        gap = np.abs(np.asarray(found[1]) - positions).max()
        assert gap < TOLERANCE, (chunk, devices, gap)
        print(
            f"chunk {chunk}, devices {devices}: the same draws, and positions within {gap:.1g} m", flush=True
        )


def conferring(pose):
    depth = RENDER(SCENE.replace(pose=pose)).depth
    near = -depth[24, 24]  # negative, so that zeros as padding would show in a maximum
    return near, depth, lax.axis_index("i"), lax.psum(near, "i"), lax.pmax(near, "i"), lax.pmean(depth, "i")


def check_collectives():
    every = itertools.product([1, 5, 8, 1001], [1, 2, 8])
    for size, devices in every if FULL else [(1, 8), (5, 8), (8, 2), (1001, 8)]:
        poses = np.array([np.asarray(SCENE.pose)] * size)
        poses[:, 0, 1] = np.random.default_rng(size).uniform(-0.3, 0, size)
        found = vmap(conferring, devices=devices, axis_name="i")(poses)
        assert len(found[0].devices()) == min(size, devices)
        near, depth, index, total, greatest, mean = (np.asarray(leaf, float) for leaf in found)
        np.testing.assert_array_equal(index, np.arange(size))
        np.testing.assert_allclose(total, near.sum(), rtol=1e-5)
        np.testing.assert_array_equal(greatest, near.max())
        np.testing.assert_allclose(mean, np.broadcast_to(depth.mean(axis=0), depth.shape), rtol=1e-4)
        print(f"{size} samples, devices {devices}: collectives match NumPy", flush=True)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(1800 if FULL else 280, exit=True)  # show where it hangs, if it does
    check_collectives()
    check_episodes()
