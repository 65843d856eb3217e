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
from worldmodel.recordings import BopImage

from ..bop import Estimate, Objects, alone, read_frame, reduced

METHOD = wm.SMC(32, moves=0, lag=1, retries=0)  # it searches each frame, so particles need only be weighed
PIXELS, ANIMATED, MOST_FRAMES = 35_000, 150, 100_000


def episode(render: wm.Renderer, index: np.ndarray, diameter: np.ndarray, color: bool) -> None:
    """Relative to the camera, an object is usually near where it last was. Now and then it is anywhere."""
    usual = (
        7 * diameter * render.camera.fx / render.camera.width
    )  # the distance at which it spans a seventh of the image
    anywhere = wm.NormalPose(
        wm.pose.make(usual * np.array([0, 0, 1])), usual * np.array([0.3, 0.3, 0.5]), 100
    )

    def step(last: jax.Array, t: jax.Array) -> jax.Array:
        jumps = dist.Categorical(jnp.where(t == 0, np.array([0, 1]), np.array([0.95, 0.05])))
        near = wm.NormalPose(last, 0.3 * diameter, 0.2)
        pose = numpyro.sample("pose", dist.MixtureGeneral(jumps, [near, anywhere], support=near.support))
        numpyro.sample(
            "frame", wm.perception.SensorNoise(render, alone(render.world, index, pose), color=color)
        )
        return pose

    wm.rollout(step, wm.pose.make(), MOST_FRAMES)


def follow(
    key: jax.Array, objects: Objects, images: list[BopImage], number: int, others: list[list[Estimate]]
) -> tuple[wm.Posterior, list[float]]:
    """One instance, apart from the `others` of each image. Also gives the seconds that each image took."""
    camera, seconds = reduced(images[0].camera, PIXELS), []
    diameter, color = np.float32(wm.perception.diameter(objects.bodies[number])), images[0].rgb() is not None
    args = objects.renderer(camera), np.array(objects.index[number]), diameter, color
    live = METHOD.start(episode, key=key, args=args, retrace=False)
    with ThreadPoolExecutor(1) as reader:
        upcoming = reader.submit(read_frame, images[0], camera)
        for following, taken in zip([*images[1:], images[-1]], others, strict=True):
            start = time.perf_counter()
            frame, upcoming = upcoming.result(), reader.submit(read_frame, following, camera)
            live.update({"frame": objects.without(frame, camera, taken) if taken else frame})
            seconds.append(time.perf_counter() - start)
    return live.posterior(), seconds


def run(key: jax.Array, folder: Path) -> wm.Result:
    dataset = wm.recordings.read_bop(folder)
    objects, found = Objects(dataset), list[tuple[BopImage, list[Estimate], float]]()
    for images in (list(video) for _, video in groupby(dataset.images, lambda image: image.scene_id)):
        estimates, seconds = [list[Estimate]() for _ in images], np.zeros(len(images))
        for number in sorted({number for image in images for number in image.targets}):
            for instance in range(max(image.targets.get(number, 0) for image in images)):
                key, own = jax.random.split(key)
                others = [[each for each in known if each.object_id == number] for known in estimates]
                posterior, spent = follow(own, objects, images, number, others)
                seconds += spent
                for image, known, draws in zip(
                    images, estimates, posterior.draws["pose"].swapaxes(0, 1), strict=True
                ):
                    known += (
                        [objects.estimate(number, draws)] if instance < image.targets.get(number, 0) else []
                    )
        found += zip(images, estimates, seconds.tolist(), strict=True)

    metrics, files = objects.results(found)
    camera, shown = reduced(found[0][0].camera), found[:: -(-len(found) // ANIMATED)]
    return wm.Result(
        metrics | {"frames_per_second": len(found[1:]) / max(sum(spent for *_, spent in found[1:]), 1e-9)},
        posterior=posterior,
        animation=np.array(
            [objects.outlined(read_frame(image, camera), camera, known) for image, known, _ in shown]
        ),
        files=files,
        notes=[
            "An outline is green where its score is above one half. The posterior is that of the last object."
        ],
    )
