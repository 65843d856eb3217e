"""Find each target of a BOP video, follow it, and find it again after losing it."""

import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import worldmodel as wm
from worldmodel.perception import Estimate, SensorNoise, diameter, outlined
from worldmodel.recordings import BopImage, BopResults, read_bop

from ..bop import Objects, alone, reduced, without

METHOD = wm.SMC(32, moves=0, lag=1, retries=0)  # it searches each frame, so particles need only be weighed
PIXELS, ANIMATED, MOST_FRAMES = 35_000, 150, 100_000


def episode(render: wm.Renderer, index: np.ndarray, size: np.ndarray, color: bool) -> None:
    """Relative to the camera, an object is usually near where it last was. Now and then it is anywhere."""
    usual = 7 * size * render.camera.fx / render.camera.width  # from where it spans a seventh of the image
    ahead = wm.pose.make(usual * np.array([0, 0, 1]))
    anywhere = wm.NormalPose(ahead, usual * np.array([0.3, 0.3, 0.5]), 100)

    def step(last: jax.Array, t: jax.Array) -> jax.Array:
        jumps = dist.Categorical(jnp.where(t == 0, np.array([0, 1]), np.array([0.95, 0.05])))
        near = wm.NormalPose(last, 0.3 * size, 0.2)
        pose = numpyro.sample("pose", dist.MixtureGeneral(jumps, [near, anywhere], support=near.support))
        numpyro.sample("frame", SensorNoise(render, alone(render.world, index, pose), color=color))
        return pose

    wm.rollout(step, wm.pose.make(), MOST_FRAMES)


def follow(
    key: jax.Array, objects: Objects, images: list[BopImage], number: int, others: list[list[Estimate]]
) -> tuple[wm.Posterior, list[float]]:
    """One instance, apart from those that are among each image's `others`. Also gives each image's seconds."""
    camera, body, seconds = reduced(images[0].camera, PIXELS), objects.dataset.body(number), []
    size, color = np.float32(diameter(body)), images[0].rgb() is not None
    args = objects.renderer(camera), objects.index[number], size, color
    live = METHOD.start(episode, key=key, args=args, retrace=False)

    def read(t: int) -> np.ndarray:
        frame = without(images[t].frame(camera), camera, [each for each in others[t] if each.body is body])
        return SensorNoise.prepare(frame, camera)

    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read, 0)
        for t in range(len(images)):
            start = time.perf_counter()
            frame, upcoming = upcoming.result(), reader.submit(read, min(t + 1, len(images) - 1))
            live.update({"frame": frame})
            seconds.append(time.perf_counter() - start)
    return live.posterior(), seconds


def run(key: jax.Array, folder: Path) -> wm.Result:
    dataset, found = read_bop(folder), list[tuple[BopImage, list[Estimate], float]]()
    objects, results = Objects(dataset), BopResults(dataset)
    for images in (list(video) for _, video in groupby(dataset.images, lambda image: image.scene_id)):
        estimates, seconds = [list[Estimate]() for _ in images], np.zeros(len(images))
        for number in sorted({number for image in images for number in image.targets}):
            for instance in range(max(image.targets.get(number, 0) for image in images)):
                key, own = jax.random.split(key)
                posterior, spent = follow(own, objects, images, number, estimates)
                seconds += spent
                for t in np.flatnonzero([instance < image.targets.get(number, 0) for image in images]):
                    estimates[t].append(objects.estimate(number, posterior.draws["pose"][:, t]))
        found += zip(images, estimates, seconds.tolist(), strict=True)

    for each in found:
        results.add(*each)
    camera, shown = reduced(found[0][0].camera), found[:: -(-len(found) // ANIMATED)]
    rate = len(found[1:]) / max(sum(spent for *_, spent in found[1:]), 1e-9)
    return wm.Result(
        results.metrics() | {"frames_per_second": rate},
        posterior=posterior,
        animation=np.array([outlined(image.frame(camera), camera, known) for image, known, _ in shown]),
        files=results.files(),
        notes="An outline is green where its score is above one half. The posterior is of the last object.",
    )
