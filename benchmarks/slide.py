"""Infer a sliding box's friction and speed from 20 depth frames: is the posterior calibrated, and how fast is it?

calibration   over truths drawn from the prior, with the right model
wrong-model   with pyrender, mjx and a real camera's faults, explained by raster, impulse and SensorNoise
speed         against the same sampler over stock brax and a pyrender loop
memory        the peak with 128 and with 2,048 particles (Linux only)
nuts          through contact, from observed positions, against the posterior of the closed-form slide
"""

import argparse
import os
import re
import time
from pathlib import Path

os.environ.setdefault("PJRT_NPROC", "8")  # batched stock mjx can hang with fewer threads

import inference_models as models
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

import worldmodel as wm

METHOD = wm.SMC(128)
TRUTH = {"friction": 0.3, "speed": 1.8}


def calibration(options, truth=None, sensor=None):
    episode = models.slide(sensor=sensor)
    found = wm.calibrate(
        episode, ["depth"], METHOD, trials=options.trials, truth=truth, key=jax.random.key(options.seed)
    )
    print(found)
    for name, (low, high) in (("friction", models.FRICTION), ("speed", models.SPEED)):
        share = np.median(found.widths[name]) / (high - low)
        print(f"{name}: the median 90 % interval is {share:.1%} of the prior's range")


def wrong_model(options):
    calibration(options, models.slide("mjx", "pyrender", models.faulty), wm.perception.SensorNoise)


def speed(options):
    from peers import hand_written

    seconds = []
    for name, episode in (("worldmodel", models.slide()), ("stock brax and pyrender", hand_written.slide())):
        depth = wm.simulate(handlers.substitute(episode, TRUTH), jax.random.key(0)[None])["depth"][0]
        warm_up = wm.SMC(METHOD.particles, moves=0).start(episode, key=jax.random.key(0))
        warm_up.update({"depth": depth[0]})
        print(f"{name}: compiled at {time.strftime('%X')}", flush=True)
        start = time.perf_counter()
        posterior = wm.infer(episode, {"depth": depth}, METHOD, key=jax.random.key(options.seed))
        seconds.append(time.perf_counter() - start)
        for site, value in TRUTH.items():
            np.testing.assert_allclose(posterior.draws[site].mean(), value, rtol=0.02)
        print(f"{name}: {seconds[-1]:.1f} s, {posterior.diagnostics['moves']} sweeps", flush=True)
    print(f"{seconds[1] / seconds[0]:.0f}× faster")


def memory(options):
    def megabytes(field):
        return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    episode = models.slide()
    depth = wm.simulate(handlers.substitute(episode, TRUTH), jax.random.key(0)[None])["depth"][0]
    for particles in (128, 128, 2048, 2048):  # the first of each compiles
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        wm.infer(episode, {"depth": depth}, wm.SMC(particles, moves=1), key=jax.random.key(options.seed))
        frames = particles * depth.nbytes / 1e6
        print(
            f"{particles} particles: a peak of {megabytes('VmHWM'):.0f} MB; their frames are {frames:.0f} MB"
        )


def nuts(options):
    world, times, noise = wm.World([wm.Body.box("box", (0.2, 0.2, 0.2))]), 0.04 * np.arange(8), 0.01

    def episode():
        friction = numpyro.sample("friction", dist.Uniform(*models.FRICTION))
        speed = numpyro.sample("speed", dist.Uniform(*models.SPEED))

        def step(scene, t):
            numpyro.sample("x", dist.Normal(scene.position[0, 0] - models.START[0], noise))
            return world.step(scene)

        start = world.scene(jnp.array([models.START]), friction=friction, velocity=speed * jnp.eye(1, 3))
        wm.rollout(step, start, len(times))

    design = np.stack([-9.81 * times**2 / 2, times], axis=1)  # it is still sliding at the end
    spreads = noise * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    method, start = wm.NUTS(200, warmup=150, chains=2), time.perf_counter()
    posterior = wm.infer(episode, {"x": design @ [*TRUTH.values()]}, method, key=jax.random.key(options.seed))
    print(f"{time.perf_counter() - start:.0f} s with compiling, {posterior.diagnostics}")
    for (name, exact), spread in zip(TRUTH.items(), spreads, strict=True):
        draws = posterior.draws[name]
        print(f"{name}: {draws.mean():.3f} ± {draws.std():.3f}, exactly {exact} ± {spread:.3f}")


if __name__ == "__main__":
    parts = {
        part.__name__.replace("_", "-"): part for part in (memory, calibration, wrong_model, speed, nuts)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="SensorNoise was tuned on seed 100")
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)
