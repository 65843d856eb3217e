"""The `episode` workload, from keys to a list of dicts, against the same episode written without worldmodel.

Two boxes and a ball of 1 kg each start at sampled poses. Each of 20 steps of 0.04 s renders 64 × 64 depth,
feeds it to a 4096-32-3 network, samples a force on the ball, and steps the physics. Each side runs in a
process of its own, so that its time to a first result includes its imports and compiling. Its cache of programs
is empty at first, and a second process then finds what the first left there. The native kernels, which are compiled
once for an install, are ready.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

STEPS, DT, SIZE, FIRST_BATCH = 20, 0.04, 64, 64
EYE, TARGET, FOV = (0, -1.6, 1.1), (0, 0, 0.1), 45
BOXES, RADIUS = [(0.2, 0.2, 0.2), (0.3, 0.15, 0.1)], 0.1

# How many episodes each side is timed on.
SIDES = {"worldmodel": 2048, "worldmodel on mjx": 256, "hand-written loop": 128, "Python loop": 16}

# These sides' times to a first result are taken this many times.
CONTESTANTS, TURNS = ("worldmodel", "hand-written loop"), 3


def policy():
    import flax.linen as nn
    import jax

    network = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(3)])
    return network, jax.jit(network.init)(jax.random.key(1), jax.numpy.zeros(SIZE * SIZE))


def sample_poses():
    import jax.numpy as jnp
    import numpyro
    import numpyro.distributions as dist

    low, high = jnp.array([[-0.5, -0.5, 0.1]] * 3), jnp.full((3, 3), 0.5)
    position = numpyro.sample("position", dist.Uniform(low, high).to_event(2))
    rotation = numpyro.sample("rotation", dist.Normal().expand([3, 4]).to_event(2))
    return jnp.concatenate([position, rotation / jnp.linalg.norm(rotation, axis=1, keepdims=True)], axis=1)


def sample_force(network, weights, depth):
    import numpyro
    import numpyro.distributions as dist

    return numpyro.sample("action", dist.Normal(network.apply(weights, depth.ravel()), 0.1).to_event(1))


def with_worldmodel(physics, renderer="raster"):
    import numpyro

    import worldmodel as wm

    boxes = [wm.Body.box(f"box {index}", size, mass=1.0) for index, size in enumerate(BOXES)]
    world = wm.World(
        [*boxes, wm.Body.sphere("ball", RADIUS, mass=1.0, actuated=True)], dt=DT, physics=physics
    )
    render = wm.renderer(world, wm.Camera.look_at(EYE, TARGET, SIZE, SIZE, FOV), renderer, ["depth"])
    network, weights = policy()

    def episode(weights):
        def step(scene, t):
            depth = numpyro.deterministic("depth", render(scene).depth)
            return world.step(scene, sample_force(network, weights, depth))

        wm.rollout(step, world.scene(sample_poses()), STEPS)

    def positions(record):
        return [record["scene"][name]["position"] for name in world.names]

    return lambda keys: wm.unstack(wm.simulate(episode, keys, args=(weights,))), positions


def measure(side, out, started):
    """Runs in the side's own process. If `out` exists, the rate is known and only the first result is timed."""
    import jax
    import numpy as np

    if side.startswith("worldmodel"):
        simulate, positions = with_worldmodel("mjx" if "mjx" in side else "impulse")
    else:
        from peers import hand_written

        simulate, positions = hand_written.build(batched=side == "hand-written loop")
    keys = jax.random.split(jax.random.key(0), SIDES[side])
    records = simulate(keys[: min(FIRST_BATCH, len(keys))])
    result = {"seconds": time.time() - started}
    if not Path(out).exists():
        np.savez(out, depth=[r["depth"][0] for r in records], positions=[positions(r) for r in records])
        if side.startswith("worldmodel"):
            simulate(keys)  # with many cores, a larger batch takes a larger chunk
        result["rate"] = len(keys) / statistics.median(
            timeit.repeat(lambda: simulate(keys), "gc.enable()", number=1, repeat=3)
        )
    print(json.dumps(result))


def run_apart(side, out, cache):
    # Batched stock mjx can hang unless XLA's thread pool is larger than the machine.
    pool = {} if side.startswith("worldmodel") else {"PJRT_NPROC": "8", "PYTHONWARNINGS": "ignore"}
    caches = {"XDG_CACHE_HOME": cache}
    command = [sys.executable, __file__, "--measure", side, out, str(time.time())]
    return json.loads(subprocess.check_output(command, env=os.environ | pool | caches).splitlines()[-1])


def check_same_work(ours, theirs):
    """The same first frames, the same fall, and bodies that end as high. Bounces differ between engines."""
    import numpy as np

    count = min(len(ours["depth"]), len(theirs["depth"]))
    (depth, path), (other_depth, other_path) = (
        (side["depth"][:count], side["positions"][:count]) for side in (ours, theirs)
    )
    assert (
        np.median(np.abs(depth - other_depth) / depth.clip(1)) < 0.02
    )  # pyrender samples off the pixel's centre
    assert np.median(np.linalg.norm(path[:, :, 2] - other_path[:, :, 2], axis=-1)) < 0.003
    assert abs(np.median(path[:, :, -1, 2]) - np.median(other_path[:, :, -1, 2])) < 0.005


def compare(sides):
    import jax
    import numpy as np

    firsts, seconds = {side: [] for side in sides}, {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as folder:
        with_worldmodel("impulse")[0](
            jax.random.split(jax.random.key(0))
        )  # compiles the native kernels, if need be
        # The sides take turns, so that a busy spell on the machine slows them all.
        for turn in range(TURNS):
            for side in sides if turn == 0 else [side for side in sides if side in CONTESTANTS]:
                for runs in (firsts, seconds):
                    runs[side].append(run_apart(side, f"{folder}/{side}.npz", f"{folder}/{side} {turn}"))
        for side in sides:
            with np.load(f"{folder}/{sides[0]}.npz") as first, np.load(f"{folder}/{side}.npz") as this:
                check_same_work(first, this)
    print(f"{'':20}{'episodes/s':>12}{sides[0] + ' is':>16}    first run, and second: median (each)")
    for side in sides:
        rate, waits = firsts[side][0]["rate"], []
        for runs in (firsts, seconds):
            times = [round(run["seconds"], 1) for run in runs[side]]
            waits.append(f"{statistics.median(times)} s {times}")
        print(f"{side:20}{rate:12.1f}{firsts[sides[0]][0]['rate'] / rate:15.1f}×    {', '.join(waits)}")


def compare_help():
    def seconds(*command):
        start = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - start

    ours = min(seconds(Path(sys.executable).with_name("worldmodel"), "--help") for _ in range(3))
    theirs = min(seconds(sys.executable, "-c", "import jax, numpyro, brax") for _ in range(3))
    print(f"worldmodel --help: {ours:.2f} s, which is {ours / theirs:.2f} of `import jax, numpyro, brax`")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--measure", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(*options.measure[:2], float(options.measure[2]))
    else:
        compare(options.sides)
        compare_help()
