"""Find the 6D poses of known meshes in cluttered RGB-D frames, with no masks, detector or trained weights."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import numpyro
from pydantic import Field, PositiveInt

import worldmodel as wm
from worldmodel.perception import RestingPose, SensorNoise

from .bop import Estimate, Objects, alone, depth_of, read_frame, reduced
from .bop.simulated import write_dataset

METHOD = wm.SMC(256, moves=1, retries=0)  # it searches the frame by itself, so few moves are left to make
PICTURED = 4


def episode(render: wm.Renderer, index: np.ndarray, prior: RestingPose, color: bool) -> None:
    """One object, among things that the world leaves out. If it does not show, its pose stays unknown."""
    pose = numpyro.sample("pose", prior)
    numpyro.sample("frame", SensorNoise(render, alone(render.world, index, pose), color=color))


def find(key: jax.Array, objects: Objects, number: int, frame: np.ndarray, camera: wm.Camera) -> wm.Posterior:
    prior, color = RestingPose.seen_in(objects.bodies[number], frame, camera), frame.ndim == 3
    args = objects.renderer(camera, color), np.array(objects.index[number]), prior, color
    try:
        return wm.infer(episode, {"frame": frame}, METHOD, key=key, args=args, progress=False)
    except wm.inference.InferenceError as error:  # its islands chose different poses, which halves the score
        return error.posterior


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
    objects, found, figures, shown = Objects(dataset), [], dict[str, np.ndarray](), list[np.ndarray]()
    for image in dataset.images[:images]:
        start, camera, estimates = time.perf_counter(), reduced(image.camera), list[Estimate]()
        frame = read_frame(image, camera)
        for number, count in image.targets.items():
            for instance in range(count):
                key, own = jax.random.split(key)
                rest = objects.without(frame, camera, estimates[len(estimates) - instance :])
                posterior = find(own, objects, number, rest, camera)
                estimate, (guess,) = (
                    objects.estimate(number, posterior.draws["pose"]),
                    posterior.diagnostics["searched"]["pose"],
                )
                # If it probably does not show, the draws lie anywhere, and the search's best is the better guess.
                estimates.append(
                    estimate._replace(pose=np.array(guess)) if guess and estimate.score < 0.15 else estimate
                )
        found.append((image, estimates, time.perf_counter() - start))
        if len(figures) < PICTURED:
            scores = ", ".join(f"{each.score:.2f} for object {each.object_id}" for each in estimates)
            figures[f"Scene {image.scene_id}, image {image.image_id}: {scores}"] = objects.outlined(
                frame, camera, estimates
            )
            drawn = np.ma.masked_equal(objects.depth(camera, estimates), 0).min(axis=0)
            shown = shown or [depth_of(frame)[None], np.where(drawn.mask, depth_of(frame), drawn)[None]]

    metrics, files = objects.results(found)
    notes = [
        f"{metrics['confident']} of {metrics['targets']} objects were found with a score above one half.",
        "The posterior is that of the last object.",
    ]
    return wm.Result(
        metrics, posterior=posterior, frames=(shown[0], shown[1]), figures=figures, files=files, notes=notes
    )
