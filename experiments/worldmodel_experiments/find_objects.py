"""Find the 6D poses of known meshes in cluttered RGB-D frames, with no masks, detector or trained weights."""

import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import numpyro
from pydantic import Field, PositiveInt

import worldmodel as wm
from worldmodel.perception import Estimate, RestingPose, SensorNoise, outlined

from .bop import Objects, alone, reduced, without
from .bop.simulated import write_dataset

METHOD = wm.SMC(256, moves=1, retries=0)  # it searches the frame by itself, so few moves are left to make
PICTURED = 4


def episode(render: wm.Renderer, index: np.ndarray, prior: RestingPose, color: bool) -> None:
    """One object, among things that the world leaves out. If it does not show, its pose stays unknown."""
    pose = numpyro.sample("pose", prior)
    numpyro.sample("frame", SensorNoise(render, alone(render.world, index, pose), color=color))


def find(
    key: jax.Array, objects: Objects, number: int, frame: np.ndarray, camera: wm.Camera
) -> tuple[Estimate, wm.Posterior]:
    prior, color = RestingPose.seen_in(objects.dataset.body(number), frame, camera), frame.ndim == 3
    args = objects.renderer(camera, color), objects.index[number], prior, color
    try:
        posterior = wm.infer(episode, {"frame": frame}, METHOD, key=key, args=args, progress=False)
    except wm.inference.InferenceError as error:  # its islands chose different poses, which halves the score
        posterior = error.posterior
    found = objects.estimate(number, posterior.draws["pose"])
    (guess,) = posterior.diagnostics["searched"]["pose"]
    # If it probably does not show, the draws lie anywhere, and the search's best is the better guess.
    return replace(found, pose=guess) if guess and found.score < 0.15 else found, posterior


@dataclass(frozen=True)
class Data:
    bop: Path | None = None


def run(
    key: jax.Array,
    data: Data,
    scenes: Annotated[int, Field(ge=1, le=10_000)] = 3,
    images: PositiveInt | None = None,
) -> wm.Result:
    """Search the first `images` of `data.bop`, by default all, or else so many simulated `scenes`."""
    if data.bop is None:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(Path(folder), int(jax.random.bits(key)), scenes)
            return run(key, Data(Path(folder)), images=images)

    dataset = wm.recordings.read_bop(data.bop)
    objects, results, figures = Objects(dataset), wm.recordings.BopResults(dataset), dict[str, np.ndarray]()
    for image in dataset.images[:images]:
        start, camera, estimates = time.perf_counter(), reduced(image.camera), list[Estimate]()
        frame = image.frame(camera)
        for number, count in image.targets.items():
            for instance in range(count):
                key, own = jax.random.split(key)
                rest = without(frame, camera, estimates[len(estimates) - instance :])
                estimate, posterior = find(own, objects, number, rest, camera)
                estimates.append(estimate)
        results.add(image, estimates, time.perf_counter() - start)
        if not figures:
            depth = np.atleast_3d(frame)[None, ..., -1]
            drawn = np.ma.masked_equal([each.depth(camera) for each in estimates], 0).min(axis=0)
        if len(figures) < PICTURED:
            scores = ", ".join(f"{each.score:.2f} for object {each.body.name}" for each in estimates)
            caption = f"Scene {image.scene_id}, image {image.image_id}: {scores}"
            figures[caption] = outlined(frame, camera, estimates)

    return wm.Result(
        metrics := results.metrics(),
        posterior=posterior,
        frames=(depth, np.where(drawn.mask, depth, drawn)),
        figures=figures,
        files=results.files(),
        notes=f"{metrics['confident']} of {metrics['targets']} objects were found with a score above one half. "
        "The posterior is that of the last object.",
    )
