"""Infer a sliding box's friction and speed from 20 depth frames: is the posterior calibrated, and how fast is it?

calibration   over truths drawn from the prior, with the right model
wrong-model   with frames from pyrender and physics from mjx, explained by raster and impulse
speed         against the same sampler over stock brax and a pyrender loop
"""

import argparse
import os
import time

os.environ.setdefault("PJRT_NPROC", "8")  # batched stock mjx can hang with fewer threads

import inference_models as models
import jax
import numpy as np
from numpyro import handlers

import worldmodel as wm

METHOD = wm.SMC(128)
TRUTH = {"friction": 0.3, "speed": 1.8}


def calibration(options, truth=None, redundancy=1.0):
    episode = models.slide(redundancy=redundancy)
    found = wm.calibrate(
        episode, ["depth"], METHOD, trials=options.trials, truth=truth, key=jax.random.key(options.seed)
    )
    print(found)
    for name, (low, high) in (("friction", models.FRICTION), ("speed", models.SPEED)):
        share = np.median(found.widths[name]) / (high - low)
        print(f"{name}: the median 90 % interval is {share:.1%} of the prior's range")


def wrong_model(options):
    calibration(options, models.slide(physics="mjx", renderer="pyrender"), options.redundancy)


def speed(options):
    from peers import hand_written

    seconds = []
    for name, episode in (("worldmodel", models.slide()), ("stock brax and pyrender", hand_written.slide())):
        depth = wm.simulate(handlers.substitute(episode, TRUTH), jax.random.key(0)[None])["depth"][0]
        wm.SMC(METHOD.particles, moves=0).start(episode, key=jax.random.key(0)).update(
            {"depth": depth[0]}
        )  # compiles
        start = time.perf_counter()
        posterior = wm.infer(episode, {"depth": depth}, METHOD, key=jax.random.key(options.seed))
        seconds.append(time.perf_counter() - start)
        for site, value in TRUTH.items():
            np.testing.assert_allclose(posterior.draws[site].mean(), value, rtol=0.02)
        print(f"{name}: {seconds[-1]:.1f} s, {posterior.diagnostics['moves']} sweeps", flush=True)
    print(f"{seconds[1] / seconds[0]:.0f}× faster")


if __name__ == "__main__":
    parts = {"calibration": calibration, "wrong-model": wrong_model, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--redundancy", type=float, default=100)
    options = parser.parse_args()
    for part in options.parts:
        parts[part](options)
