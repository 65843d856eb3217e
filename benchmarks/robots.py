"""Loaded models: how fast are they, do they follow C MuJoCo, do real URDFs load, and is their inference calibrated?

speed       256 Pandas for a second through `simulate`, against `mujoco.rollout` on the same cores
agreement   the Panda and the SO-ARM100 against C MuJoCo, over a second of moving targets
urdfs       every URDF of PyPI's example-robot-data, stepped for a second
coverage    the crate's mass and friction in docs/robots.md, over 30 truths

The first two need MuJoCo Menagerie's arms under $WORLDMODEL_DATA/robots, as folders or as .tar.xz archives.
"""

import argparse
import contextlib
import os
import re
import shutil
import tempfile
import time
import warnings
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import numpyro
import numpyro.distributions as dist
from mujoco import rollout

import worldmodel as wm

PAGE = Path(__file__).resolve().parents[1] / "docs/robots.md"
ARMS = ("franka_emika_panda", "trs_so_arm100")


def arm(name, options):
    """The world, C MuJoCo's own reading of the file, and an episode whose targets swing about the keyframe "home"."""
    folder = options.data / "robots" / name
    if not folder.is_dir():
        shutil.unpack_archive(f"{folder}.tar.xz")
        folder = Path(name)
    world = wm.World.load(folder / "scene.xml", dt=options.dt)
    model = mujoco.MjModel.from_xml_path(str(folder / "scene.xml"))
    home = model.key("home")

    def episode(payload=False):
        phase = numpyro.sample("phase", dist.Uniform(0, 2 * np.pi).expand([model.nu]).to_event(1))
        mass = {world.names[-3]: numpyro.sample("mass", dist.Uniform(0.5, 2))} if payload else None

        def step(scene, t):
            targets = home.ctrl + 0.3 * jnp.sin(4 * world.dt * t + phase)
            return world.step(scene, numpyro.deterministic("targets", targets))

        return wm.rollout(step, world.scene(joint_position=home.qpos, mass=mass), round(1 / world.dt))

    return world, model, episode


def in_c_mujoco(world, model, targets):
    """A function that gives the states after each substep, and how many substeps make a step."""
    substeps, data = round(world.dt / model.opt.timestep), mujoco.MjData(model)
    data.qpos = model.key("home").qpos
    start = np.empty(mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS))
    mujoco.mj_getState(model, data, start, mujoco.mjtState.mjSTATE_FULLPHYSICS)
    datas = [mujoco.MjData(model) for _ in os.sched_getaffinity(0)]
    controls = np.repeat(targets, substeps, axis=1).astype(float)
    return lambda: rollout.rollout(model, datas, start, controls)[0], substeps


def timed(run):
    """The least wall time and the least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = np.array([time.perf_counter(), time.process_time()])
        run()
        times.append(np.array([time.perf_counter(), time.process_time()]) - start)
    return np.min(times, axis=0)


def speed(options):
    world, model, episode = arm(ARMS[0], options)
    keys = jax.random.split(jax.random.key(0), 256)
    wall, cpu = timed(in_c_mujoco(world, model, wm.simulate(episode, keys)["targets"])[0])
    print(f"mujoco.rollout: {wall:.2f} s, {256 / model.opt.timestep / wall:,.0f} substeps a second")
    for label, payload in (("the file's values", False), ("a mass for each sample", True)):
        ours = timed(lambda payload=payload: wm.simulate(episode, keys, (payload,)))
        print(f"simulate, {label}: {wall / ours[0]:.2f}× its speed, and {cpu / ours[1]:.2f}× by CPU time")


def agreement(options):
    for name in ARMS:
        world, model, episode = arm(name, options)
        records = wm.simulate(episode, jax.random.split(jax.random.key(0), 8))
        run, substeps = in_c_mujoco(world, model, records["targets"])
        theirs = run()[:, substeps - 1 : -1 : substeps, 1 : 1 + model.nq]
        error = abs(records["scene"][world.names[0]]["joint_position"][:, 1:] - theirs).max()
        print(f"{name}: within {error:.1e} rad of C MuJoCo")


def urdfs(options):
    folder = options.urdfs or Path(metadata.distribution("example-robot-data").locate_file("cmeel.prefix"))
    files, sound = sorted(folder.rglob("*.urdf")), 0
    for file in files:
        try:
            with warnings.catch_warnings(action="ignore"):
                world = wm.World.load(file, dt=1.0, free_root=options.free_root)
        except ValueError as error:
            print(f"refused: {str(error).replace(str(file), file.name)}")
            continue
        finite = np.isfinite(jax.jit(lambda world=world: world.step(world.scene()).pose)()).all()
        sound += finite
        if not finite:
            print(f"diverged: {file.name}")
    print(f"{sound} of {len(files)} URDFs load and stay finite for a second")


def coverage(options):
    page = {}
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE.read_text())[1], page)
    key = jax.random.key(options.seed)
    print(wm.calibrate(page["push"], ["depth", "torques"], wm.SMC(64), trials=options.trials, key=key))


def whole_path(text):
    return Path(text).resolve()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, agreement, urdfs, coverage)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--data", type=whole_path, default=os.environ.get("WORLDMODEL_DATA", "."))
    parser.add_argument("--urdfs", type=whole_path, help="a folder of other URDFs")
    parser.add_argument("--free-root", action="store_true")
    parser.add_argument("--dt", type=float, default=0.04)
    parser.add_argument("--trials", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in options.parts:
            parts[part](options)
