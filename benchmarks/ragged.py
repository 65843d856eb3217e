"""Episodes with 1 to 20 bodies, most of them small: size classes against padding all to the largest.

Each episode drops its bodies on the floor and records a 64 × 64 depth image at each of 20 steps.
"""

import functools
import time

import jax
import numpy as np
import numpyro

import worldmodel as wm

EPISODES, STEPS, MOST, REPEATS = 2048, 20, 20, 2
CAMERA = wm.Camera.look_at((0, -2.4, 1.8), (0, 0, 0.1), 64, 64)
ANYWHERE = wm.UniformPose((-0.8, -0.8, 0.1), (0.8, 0.8, 0.4))


def body(index):
    name = f"body {index}"
    return wm.Body.sphere(name, 0.08) if index % 2 else wm.Body.box(name, (0.2, 0.15, 0.1))


@functools.cache
def stage(count):
    world = wm.World([body(index) for index in range(count)])
    return world, wm.renderer(world, CAMERA, channels=["depth"])


def episode(masses, mask):
    world, render = stage(len(masses))
    poses = numpyro.sample("poses", ANYWHERE.expand([len(masses)]).to_event(1))

    def step(scene, t):
        numpyro.deterministic("depth", render(scene).depth)
        return world.step(scene)

    wm.rollout(step, world.separate(world.scene(poses, mass=masses, present=mask)), STEPS)


def ragged(keys, masses):
    return wm.simulate_ragged(episode, keys, masses)


def padded(keys, masses):
    """One world of 20 bodies. Its records stay stacked, which saves it the work of making a dict for each."""
    rows = np.stack([np.pad(each, (0, MOST - len(each)), "edge") for each in masses])
    masks = np.arange(MOST) < np.array([[len(each)] for each in masses])
    return wm.simulate(episode, keys, args=(rows, masks), in_axes=0)


def timed(run, *args):
    start = time.perf_counter()
    result = run(*args)
    return time.perf_counter() - start, result


def check_same(records, stacked):
    """Collisions magnify rounding, so a few episodes may part ways. All must start alike and most stay so."""
    gaps, pixels = [], []
    for record, other in zip(records, wm.unstack(stacked), strict=True):
        assert set(record["scene"]) == {name for name, each in other["scene"].items() if each["present"]}
        np.testing.assert_allclose(record["poses"], other["poses"][: len(record["poses"])], atol=1e-6)
        apart = [
            each["position"] - other["scene"][name]["position"] for name, each in record["scene"].items()
        ]
        gaps.append(np.abs(apart).max())
        pixels.append(np.mean(np.abs(record["depth"] - other["depth"]) < 1e-3))
    close = np.mean(np.array(gaps) < 1e-3)
    print(f"{close:.1%} of episodes agree within 1 mm at every step, and {np.mean(pixels):.3%} of pixels")
    assert close > 0.95
    assert np.mean(pixels) > 0.999


if __name__ == "__main__":
    random = np.random.default_rng(0)
    small = random.random(EPISODES) < 0.9
    counts = np.where(small, random.integers(1, 5, EPISODES), random.integers(5, MOST + 1, EPISODES))
    masses = [random.uniform(0.5, 2, count).astype("f4") for count in counts]
    keys = jax.random.split(jax.random.key(0), EPISODES)
    print(f"{EPISODES} episodes: {small.mean():.0%} have 1 to 4 bodies, and the rest 5 to {MOST}")

    (first_ragged, records), (first_padded, stacked) = (timed(run, keys, masses) for run in (ragged, padded))
    check_same(records, stacked)
    del records, stacked
    print(
        f"first call, with any compiling: ragged {first_ragged:.0f} s, padded {first_padded:.0f} s",
        flush=True,
    )
    times = [[timed(run, keys, masses)[0] for run in (ragged, padded)] for _ in range(REPEATS)]
    ours, theirs = np.mean(times, axis=0)
    print(f"ragged {ours:.2f} s, padded to {MOST} {theirs:.2f} s: {theirs / ours:.1f}× faster")
