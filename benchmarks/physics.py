"""Simulated seconds per second of the impulse physics, of stock brax and of C MuJoCo.

    taskset -c 0 python benchmarks/physics.py [speed] [scaling] [piles]

`speed` drops one box, and a pile of five bodies. `scaling` grows a world from 2 bodies to 50. `piles` checks
4,096 piles for NaN, energy and overlap, and 256 for finite gradients. `taskset` gives every side the same one core.
"""

import argparse
import contextlib
import io
import os
import time
import warnings

import jax
import jax.numpy as jnp
import mujoco
import mujoco.rollout
import numpy as np
from scipy.spatial.transform import Rotation

import worldmodel as wm

os.environ["WORLDMODEL_CACHE"] = "0"  # so that tracing is timed in full

DT, STOCK_DT = 0.04, 0.002

# Each is one of our bodies and the same as a MuJoCo geom.
SHAPES = [
    (lambda name: wm.Body.box(name, (0.2, 0.2, 0.2)), 'type="box" size="0.1 0.1 0.1"'),
    (lambda name: wm.Body.box(name, (0.3, 0.15, 0.1)), 'type="box" size="0.15 0.075 0.05"'),
    (lambda name: wm.Body.sphere(name, 0.1), 'size="0.1"'),
    (lambda name: wm.Body.sphere(name, 0.13), 'size="0.13"'),
    (lambda name: wm.Body.capsule(name, 0.06, 0.2), 'type="capsule" size="0.06 0.1"'),
]


def world_of(count):
    return wm.World([SHAPES[i % 5][0](f"body {i}") for i in range(count)], dt=DT)


def mjcf_of(count, options="", extras=""):
    bodies = "".join(
        f'<body><freejoint/><geom {SHAPES[i % 5][1]} friction="0.5"/></body>' for i in range(count)
    )
    return f"""<mujoco><option timestep="{STOCK_DT}" cone="elliptic" {options}/>{extras}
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


def scenes_after(world, poses):
    """The scene after each step of one second."""

    def step(scene, _):
        scene = world.step(scene)
        return scene, scene

    return jax.lax.scan(step, world.scene(poses), length=round(1 / DT))[1]


def compiled(episode, poses):
    """A function from a batch of poses to results on the host, its program, and the seconds to trace and compile."""
    start = time.perf_counter()
    lowered = jax.jit(jax.vmap(episode)).lower(poses)
    traced = time.perf_counter()
    program = lowered.compile()
    return lambda: np.asarray(program(poses)), program, (traced - start, time.perf_counter() - traced)


def ours(poses):
    world = world_of(poses.shape[1])
    return compiled(lambda poses: scenes_after(world, poses).pose[-1], poses)


def stock_brax(poses):
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        from brax.io import mjcf
        from brax.mjx import pipeline

        count = poses.shape[1]
        limit = '<custom><numeric name="max_contact_points" data="16"/></custom>' if count > 1 else ""
        system = mjcf.loads(mjcf_of(count, 'iterations="8" ls_iterations="8"', limit))

    def episode(poses):
        start = pipeline.init(system, poses.ravel(), jnp.zeros(6 * count))
        end = jax.lax.fori_loop(
            0, round(1 / STOCK_DT), lambda _, s: pipeline.step(system, s, jnp.zeros(0)), start
        )
        return end.q.reshape(count, 7)

    return compiled(episode, poses)


def c_mujoco(poses):
    samples, count, _ = poses.shape
    model = mujoco.MjModel.from_xml_string(mjcf_of(count))
    start = np.hstack([np.zeros((samples, 1)), poses.reshape(samples, -1), np.zeros((samples, 6 * count))])

    def run():
        states, _ = mujoco.rollout.rollout(model, mujoco.MjData(model), start, nstep=round(1 / STOCK_DT))
        return states[:, -1, 1 : 1 + 7 * count].reshape(poses.shape)

    return run, None, (0.0, 0.0)


def timed(run):
    """The result, and the seconds of the fastest run. A first run that is long needs no other."""
    times = []
    while sum(times) < 2:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return result, min(times)


def speed():
    print(
        "| Workload | Physics | Simulated s/s | Ours is | Trace + compile | Mean end height | Mean end spread |"
    )
    print("|---|---|---|---|---|---|---|")
    for workload, poses in {"one box": one_box(1024), "pile": pile(256)}.items():
        rates, outcomes = [], []
        for name, prepare in {"impulse": ours, "stock brax": stock_brax, "C MuJoCo": c_mujoco}.items():
            run, _, (tracing, compiling) = prepare(poses)
            end, seconds = timed(run)
            rates.append(len(poses) / seconds)
            # Piles are chaotic, so the engines can agree only on average.
            height, spread = np.nanmean(end[..., 2]), np.nanmean(np.linalg.norm(end[..., :2], axis=-1))
            outcomes.append((height, spread))
            np.testing.assert_allclose(outcomes[-1], outcomes[0], rtol=0.15, atol=0.01, err_msg=name)
            print(
                f"| {workload} | {name} | {rates[-1]:,.1f} | {rates[0] / rates[-1]:.1f}× "
                f"| {tracing:.1f} + {compiling:.1f} s | {height:.3f} m | {spread:.3f} m |",
                flush=True,
            )


def scaling():
    print("| Bodies | Milliseconds per simulated second | Working memory for 128 samples | Trace + compile |")
    print("|---|---|---|---|")
    for count in (2, 5, 20, 50):
        run, program, waits = ours(scattered(128, count))
        end, seconds = timed(run)
        assert np.isfinite(end).all()
        memory = program.memory_analysis().temp_size_in_bytes
        print(
            f"| {count} | {1e3 * seconds / 128:.2f} | {memory / 1e6:.1f} MB | {sum(waits):.0f} s |",
            flush=True,
        )


def piles():
    world, poses = world_of(5), pile(4096)

    def energy(scene):
        spin = wm.pose.rotate(wm.pose.quaternion_inverse(scene.quaternion), scene.angular_velocity)
        moving = 9.81 * scene.position[..., 2] + (scene.velocity**2).sum(-1) / 2
        return (scene.mass * moving + (scene.inertia * spin**2).sum(-1) / 2).sum(-1)

    # The energy is summed outside the compiled program, where jaxlib 0.10 gets it wrong.
    scenes = jax.jit(jax.vmap(lambda poses: scenes_after(world, poses).replace(solver=None)))(poses)
    ends = np.asarray(scenes.pose[:, -1])
    energies = np.column_stack([energy(jax.vmap(world.scene)(poses)), energy(scenes)])
    model = mujoco.MjModel.from_xml_string(mjcf_of(5))
    state, deepest = mujoco.MjData(model), 0.0
    for end in ends:
        state.qpos = end.ravel()
        mujoco.mj_fwdPosition(model, state)
        deepest = max(deepest, -state.contact.dist.min(initial=0))
    print(f"Piles with NaN: {np.isnan(ends).any(axis=(1, 2)).sum()} of {len(poses)}")
    print(f"Largest gain in energy over the start: {(energies / energies[:, :1]).max() - 1:.3%}")
    print(f"Largest gain in energy in one step: {(energies[:, 1:] / energies[:, :-1]).max() - 1:.3%}")
    print(f"Deepest overlap at the end, according to MuJoCo: {1e3 * deepest:.2f} mm", flush=True)

    def outcome(values):
        end = jax.lax.fori_loop(0, round(1 / DT), lambda _, scene: world.step(scene), world.scene(**values))
        return end.position.sum()

    poses = pile(256)
    defaults = {"velocity": 0.0, "mass": 4.0, "friction": 0.5, "restitution": 0.0, "scale": 1.0}
    slopes = jax.jit(jax.vmap(lambda poses: jax.grad(outcome)({"poses": poses, **defaults})))(poses)
    finite = np.all([np.isfinite(x).reshape(len(poses), -1).all(axis=1) for x in slopes.values()], axis=0)
    sizes = np.quantile(np.abs(slopes["poses"]).max(axis=(1, 2)), [0.5, 0.99, 1])
    print(f"Piles with finite gradients: {finite.sum()} of {len(poses)}")
    print(f"Their largest entry by pose, as median, 99th percentile and maximum: {sizes}")


if __name__ == "__main__":
    sections = {"speed": speed, "scaling": scaling, "piles": piles}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="section", help=", ".join(sections))
    for section in parser.parse_args().sections or sections:
        sections[section]()
