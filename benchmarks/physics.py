"""Simulated seconds per second of the impulse physics and of C MuJoCo.

    taskset -c 0 python benchmarks/physics.py [speed] [scaling] [compiling] [piles] [smoothness] [brax] ...

| Section | Does |
|---|---|
| speed | Drops one box, a pile of five primitives, a pile with hulls, and one pile alone |
| scaling | Grows a world to 1,000 bodies, scattered and crowded, and gives the peak memory |
| compiling | Compiles the kernel afresh, and times a new world's first result |
| piles | Checks 4,096 piles for NaN, energy and overlap |
| smoothness | Measures how far a small change in the starting poses moves the end |
| brax | Adds stock brax to `speed` |
| gradients | Checks 64 piles for finite gradients |
| stacks | Checks that stacks stand for 5 s on the traced kernel, which the tests run for only 0.4 s |

The last three take minutes, and run only when named. `taskset` gives every side the same one core.
"""

import argparse
import contextlib
import io
import itertools
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import mujoco.rollout
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import worldmodel as wm

DT, STOCK_DT = 0.04, 0.002
clock = time.perf_counter


def rock(seed):
    """A convex mesh of 64 vertices, 0.25 across."""
    points = np.random.default_rng(seed).normal(size=(64, 3))
    points = points / np.linalg.norm(points, axis=1, keepdims=True) * [0.125, 0.1, 0.08]

    def body(name):
        with tempfile.TemporaryDirectory() as folder:
            trimesh.PointCloud(points).convex_hull.export(Path(folder) / "rock.ply")
            return wm.Body.mesh(name, Path(folder) / "rock.ply")

    asset = f'<mesh name="rock {seed}" vertex="{" ".join(map(str, points.ravel()))}"/>'
    return body, f'type="mesh" mesh="rock {seed}"', asset


# Each is one of our bodies, the same as a MuJoCo geom, and the asset that the geom needs.
CUBE = lambda name: wm.Body.box(name, (0.2, 0.2, 0.2)), 'type="box" size="0.1 0.1 0.1"', ""
BRICK = lambda name: wm.Body.box(name, (0.3, 0.15, 0.1)), 'type="box" size="0.15 0.075 0.05"', ""
BALL = lambda name: wm.Body.sphere(name, 0.1), 'size="0.1"', ""
GLOBE = lambda name: wm.Body.sphere(name, 0.13), 'size="0.13"', ""
PILL = lambda name: wm.Body.capsule(name, 0.06, 0.2), 'type="capsule" size="0.06 0.1"', ""
CAN = lambda name: wm.Body.cylinder(name, 0.08, 0.2), 'type="cylinder" size="0.08 0.1"', ""
PRIMITIVES, HULLS = [CUBE, BRICK, BALL, GLOBE, PILL], [CUBE, CAN, rock(0), rock(1), BALL]


def world_of(shapes):
    return wm.World([body(f"body {i}") for i, (body, _, _) in enumerate(shapes)], dt=DT)


def mjcf_of(shapes, options="", extras=""):
    bodies = "".join(f'<body><freejoint/><geom {geom} friction="0.5"/></body>' for _, geom, _ in shapes)
    return f"""<mujoco><option timestep="{STOCK_DT}" cone="elliptic" {options}/>{extras}
        <asset>{"".join(asset for _, _, asset in shapes)}</asset>
        <worldbody><geom type="plane" size="0 0 1" friction="0.5"/>{bodies}</worldbody></mujoco>"""


def turned_at_random(positions):
    turns = Rotation.random(positions.size // 3, np.random.default_rng(1)).as_quat(scalar_first=True)
    return np.concatenate([positions, turns.reshape(*positions.shape[:-1], 4)], axis=-1).astype(np.float32)


def one_box(samples):
    return turned_at_random(np.tile([0, 0, 0.4], (samples, 1, 1)))


def pile(samples):
    positions = np.random.default_rng(0).uniform(-0.15, 0.15, (samples, 5, 3))
    positions[..., 2] = 0.25 + 0.4 * np.arange(5)
    return turned_at_random(positions)


def scattered(samples, count):
    """Dropped on a grid of 0.6 m, so that a few roll into each other."""
    positions = np.random.default_rng(0).uniform((-0.1, -0.1, 0.2), (0.1, 0.1, 0.6), (samples, count, 3))
    positions[..., :2] += 0.6 * np.transpose(np.divmod(np.arange(count), int(np.ceil(np.sqrt(count)))))
    return turned_at_random(positions)


def crowded(samples, count):
    """Dropped on a grid of 0.35 m in two layers, so that nearly all land in one heap."""
    positions = scattered(samples, count // 2)[..., :3] * [0.35 / 0.6, 0.35 / 0.6, 0.25] + [0, 0, 0.15]
    return turned_at_random(
        np.concatenate([positions, np.roll(positions, 1, axis=1) + np.array([0, 0, 0.45])], axis=1)
    )


def end_after(world, poses):
    """The poses after one second."""
    return jax.lax.fori_loop(0, round(1 / DT), lambda _, scene: world.step(scene), world.scene(poses)).pose


def scenes_after(world, poses):
    """The scene after each step of one second."""

    def step(scene, _):
        scene = world.step(scene)
        return scene, scene

    return jax.lax.scan(step, world.scene(poses), length=round(1 / DT))[1]


def compiled(episode, poses):
    """A function from nothing to the batch's results on the host."""
    program = jax.jit(jax.vmap(episode)).lower(poses).compile()
    return lambda: np.asarray(program(poses))


def ours(shapes, poses):
    world = world_of(shapes)
    run = compiled(lambda poses: end_after(world, poses), poses)
    run()  # waits for the kernel to load
    return run


def stock_brax(shapes, poses):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        from brax.io import mjcf
        from brax.mjx import pipeline

        count = len(shapes)
        limit = '<custom><numeric name="max_contact_points" data="16"/></custom>' if count > 1 else ""
        system = mjcf.loads(mjcf_of(shapes, 'iterations="8" ls_iterations="8"', limit))

    def episode(poses):
        start = pipeline.init(system, poses.ravel(), jnp.zeros(6 * count))
        end = jax.lax.fori_loop(
            0, round(1 / STOCK_DT), lambda _, s: pipeline.step(system, s, jnp.zeros(0)), start
        )
        return end.q.reshape(count, 7)

    return compiled(episode, poses)


def c_mujoco(shapes, poses):
    samples, count, _ = poses.shape
    model = mujoco.MjModel.from_xml_string(mjcf_of(shapes))
    data = mujoco.MjData(model)
    start = np.hstack([np.zeros((samples, 1)), poses.reshape(samples, -1), np.zeros((samples, 6 * count))])

    def run():
        states, _ = mujoco.rollout.rollout(model, data, start, nstep=round(1 / STOCK_DT))
        return states[:, -1, 1 : 1 + 7 * count].reshape(poses.shape)

    return run


def one_at_a_time(shapes, poses):
    world = world_of(shapes)
    program = jax.jit(jax.vmap(lambda poses: end_after(world, poses)))
    program(poses[:1])
    return lambda: np.concatenate([np.asarray(program(one[None])) for one in poses])


def timed(run):
    """The result, and the seconds of the fastest run. A first run that is long needs no other."""
    times = []
    while sum(times) < 2:
        start = clock()
        result = run()
        times.append(clock() - start)
    return result, min(times)


def compare(workloads, name, peer):
    print(f"| Workload | `impulse`, simulated s/s | {name} | Ratio | Mean end heights | Mean end spreads |")
    print("|---|---|---|---|---|---|")
    for workload, (prepare, shapes, poses) in workloads.items():
        ends, seconds = zip(*(timed(side(shapes, poses)) for side in (prepare, peer)), strict=True)
        # Piles are chaotic, so the engines can agree only on average.
        heights = [np.nanmean(end[..., 2]) for end in ends]
        spreads = [np.nanmean(np.linalg.norm(end[..., :2], axis=-1)) for end in ends]
        print(
            f"| {workload} | {len(poses) / seconds[0]:,.0f} | {len(poses) / seconds[1]:,.1f} "
            f"| {seconds[1] / seconds[0]:.1f}× | {heights[0]:.3f}, {heights[1]:.3f} m "
            f"| {spreads[0]:.3f}, {spreads[1]:.3f} m |",
            flush=True,
        )
        np.testing.assert_allclose(
            *zip(heights, spreads, strict=True), rtol=0.15, atol=0.01, err_msg=workload
        )


def speed():
    workloads = {
        "one box": (ours, [CUBE], one_box(1024)),
        "pile": (ours, PRIMITIVES, pile(256)),
        "hull pile": (ours, HULLS, pile(256)),
        "pile, in batches of one": (one_at_a_time, PRIMITIVES, pile(64)),
    }
    compare(workloads, "C MuJoCo", c_mujoco)


def brax():
    workloads = {"one box": (ours, [CUBE], one_box(1024)), "pile": (ours, PRIMITIVES, pile(256))}
    compare(workloads, "Stock brax", stock_brax)


def scaling():
    print("| Bodies | Scattered, ms per simulated second | Crowded |")
    print("|---|---|---|")
    times = {}
    for count, samples in (10, 64), (100, 8), (1000, 2):
        for layout in scattered, crowded:
            end, seconds = timed(ours(PRIMITIVES * (count // 5), layout(samples, count)))
            assert np.isfinite(end).all()
            times[count, layout] = 1e3 * seconds / samples
        print(f"| {count} | {times[count, scattered]:.1f} | {times[count, crowded]:.1f} |", flush=True)
    ratios = [times[1000, layout] / times[100, layout] for layout in (scattered, crowded)]
    print(f"| 1,000 against 100 | {ratios[0]:.1f}× | {ratios[1]:.1f}× |")
    print(f"Peak memory of this process: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


FIRST_RESULT = """
import time, jax, worldmodel as wm
jax.numpy.zeros(1)
start = time.perf_counter()
world = wm.World([wm.Body.box("box", (0.2, 0.2, 0.2)), wm.Body.cylinder("can", 0.1, 0.2)])
jax.block_until_ready(world.step(world.scene([[0, 0, 1, 1, 0, 0, 0], [0, 0, 2, 1, 0, 0, 0]])))
print(f"{time.perf_counter() - start:.1f} s")
"""


def compiling():
    with tempfile.TemporaryDirectory() as folder:
        settings = os.environ | {"NUMBA_CACHE_DIR": folder, "WORLDMODEL_CACHE": "0"}
        for when in "which compiles the kernel", "in a later process":
            print(f"A world's first step, {when}: ", end="", flush=True)
            subprocess.run([sys.executable, "-c", FIRST_RESULT], env=settings, check=True)


def smoothness():
    world = world_of(PRIMITIVES[:3])
    random = np.random.default_rng(0)
    starts = turned_at_random(random.uniform((-0.5, -0.5, 0.2), (0.5, 0.5, 0.5), (1024, 3, 3)))
    starts = np.asarray(jax.vmap(lambda poses: world.separate(world.scene(poses)).pose)(starts))
    way = np.pad(random.normal(size=(1024, 3, 3)), ((0, 0), (0, 0), (0, 4))).astype(np.float32)
    run = jax.jit(jax.vmap(lambda poses: scenes_after(world, poses).position[9]))
    before, middle, after = (run(starts + shift * 1e-5 * way) for shift in (-1, 0, 1))
    jumps = np.quantile(np.abs(before - 2 * middle + after).max(axis=(1, 2)), [0.5, 0.9, 0.99, 1])
    print("Second difference of three bodies' positions at 0.4 s, for starts 0.01 mm apart, in mm")
    print("Median {:.4f}, 90th percentile {:.4f}, 99th {:.3f}, largest {:.2f}".format(*1e3 * jumps))


def piles():
    world, poses = world_of(PRIMITIVES), pile(4096)

    def energy(scene):
        spin = wm.pose.rotate(wm.pose.quaternion_inverse(scene.quaternion), scene.angular_velocity)
        moving = 9.81 * scene.position[..., 2] + (scene.velocity**2).sum(-1) / 2
        return (scene.mass * moving + (scene.inertia * spin**2).sum(-1) / 2).sum(-1)

    # The energy is summed outside the compiled program, where jaxlib 0.10 gets it wrong.
    scenes = jax.jit(jax.vmap(lambda poses: scenes_after(world, poses)))(poses)
    ends = np.asarray(scenes.pose[:, -1])
    energies = np.column_stack([energy(jax.vmap(world.scene)(poses)), energy(scenes)])
    model = mujoco.MjModel.from_xml_string(mjcf_of(PRIMITIVES))
    state, deepest = mujoco.MjData(model), 0.0
    for end in ends:
        state.qpos = end.ravel()
        mujoco.mj_fwdPosition(model, state)
        deepest = max(deepest, -state.contact.dist.min(initial=0))
    print(f"Piles with NaN: {np.isnan(ends).any(axis=(1, 2)).sum()} of {len(poses)}")
    print(f"Largest gain in energy over the start: {(energies / energies[:, :1]).max() - 1:.3%}")
    print(f"Largest gain in energy in one step: {(energies[:, 1:] / energies[:, :-1]).max() - 1:.3%}")
    print(f"Deepest overlap at the end, according to MuJoCo: {1e3 * deepest:.2f} mm", flush=True)


def gradients():
    world, poses = world_of(PRIMITIVES), pile(64)

    def outcome(values):
        end = jax.lax.fori_loop(0, round(1 / DT), lambda _, scene: world.step(scene), world.scene(**values))
        return end.position.sum()

    defaults = {"velocity": 0.0, "mass": 4.0, "friction": 0.5, "restitution": 0.0, "scale": 1.0}
    slopes = jax.jit(jax.vmap(lambda poses: jax.grad(outcome)({"poses": poses, **defaults})))(poses)
    finite = np.all([np.isfinite(x).reshape(len(poses), -1).all(axis=1) for x in slopes.values()], axis=0)
    sizes = np.quantile(np.abs(slopes["poses"]).max(axis=(1, 2)), [0.5, 0.99, 1])
    print(f"Piles with finite gradients: {finite.sum()} of {len(poses)}")
    print(f"Their largest entry by pose, as median, 99th percentile and maximum: {sizes}")


def traced_paths(world, scenes):
    """The positions over 5 s, from the kernel that a GPU uses."""
    world._physics.stepper.native = False
    step, paths = jax.jit(world.step), []
    for scene in scenes:
        paths.append([scene.position])
        for _ in range(round(5 / DT)):
            scene = step(scene)
            paths[-1].append(scene.position)
    return np.array(paths)


def stacks():
    world = wm.World([wm.Body.box(f"cube {i}", (1, 1, 1)) for i in range(5)])
    random, scenes = np.random.default_rng(0), []
    for edge, top, untidy in itertools.product((0.02, 0.2, 2.0), (1, 10), (0, 1, 1)):
        places = edge * np.c_[untidy * random.uniform(-0.1, 0.1, (5, 2)), 0.5 + np.arange(5)]
        turns = Rotation.from_euler("z", untidy * random.uniform(-1, 1, (5, 1))).as_quat(scalar_first=True)
        scenes.append(world.scene(np.c_[places, turns], scale=edge, mass=edge**3 * np.r_[1, 1, 1, 1, top]))
    paths = traced_paths(world, scenes)
    drift = np.linalg.norm(paths - paths[:, :1], axis=-1).max()
    print(f"Largest drift in {len(scenes)} stacks of five cubes: {1e3 * drift:.2f} mm", flush=True)

    world = wm.World([wm.Body.box("cube", (0.2, 0.2, 0.2)), wm.Body.box("brick", (0.3, 0.15, 0.1))])
    places = np.array([(0, 0, 0.1), (0.02, 0.01, 0.25)])
    paths = traced_paths(world, [world.scene(wm.pose.make(places), mass=[1, 1000])])
    sinking = np.abs(paths - places).max()
    print(f"Largest drift under a thousand times the mass: {1e3 * sinking:.2f} mm")
    assert drift < 2e-3
    assert sinking < 1.1e-3


if __name__ == "__main__":
    quick = [
        scaling,
        speed,
        compiling,
        piles,
        smoothness,
    ]  # `scaling` is first, so that the peak memory is its own
    sections = {section.__name__: section for section in [*quick, brax, gradients, stacks]}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(sections))
    parser.add_argument("--cpu-time", action="store_true", help="time the processor, for a busy machine")
    arguments = parser.parse_args()
    if arguments.cpu_time:
        clock = time.process_time
    for section in [sections[name] for name in arguments.sections] or quick:
        section()
