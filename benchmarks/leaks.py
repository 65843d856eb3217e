"""100,000 episodes in one process, in 100 rounds that each make a renderer and close it (Linux only).

Each round traces and loads a program of its own, which should go with its renderer.
"""

import argparse
import gc
import os
import resource
from pathlib import Path

import jax
import numpy as np
import numpyro

import worldmodel as wm

WORLD = wm.World([wm.Body.box("crate", (0.2, 0.2, 0.2)), wm.Body.sphere("ball", 0.1)])
CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 64, 64)
ANYWHERE = wm.UniformPose((-0.5, -0.5, 0.2), (0.5, 0.5, 0.5)).expand([2])


def one_round(number, episodes):
    with wm.renderer(WORLD, CAMERA, channels=["depth"]) as render:

        def step(scene, t):
            numpyro.deterministic("depth", render(scene).depth)
            return WORLD.step(scene)

        def episode():
            wm.rollout(step, WORLD.scene(numpyro.sample("poses", ANYWHERE)), 5)

        records = wm.unstack(wm.simulate(episode, jax.random.split(jax.random.key(number), episodes)))
    assert len(records) == episodes


def held():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 1e6, *(len(os.listdir(f"/proc/self/{n}")) for n in ("task", "fd"))  # noqa: PTH208


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100)
    rounds = parser.parse_args().rounds
    counts = []
    for number in range(1, rounds + 1):
        one_round(number, 1000)
        counts.append(held())
        if number % (rounds // 10) == 0:
            megabytes, threads, files = counts[-1]
            print(
                f"{1000 * number:7,} episodes: {megabytes:5.0f} MB, {threads} threads, {files} files",
                flush=True,
            )
    # The first round compiles, and the allocator holds on to a little more or less after each.
    early, late = np.median(counts[1:10], axis=0), np.median(counts[-9:], axis=0)
    print(f"memory at the end is {late[0] / early[0]:.3f} of that at the start")
    assert (late <= early * (1.05, 1, 1)).all(), "it grew"
