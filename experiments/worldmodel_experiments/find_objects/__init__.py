"""Find the 6D poses of known meshes in cluttered RGB-D frames, with no masks, detector or trained weights.

`search` is the method, and the place to start reading. Without `data.bop`, `scenes` simulates a data set.
"""

import tempfile
import time
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
from jaxtyping import Array
from matplotlib.figure import Figure
from pydantic import Field, PositiveInt

import worldmodel as wm
from worldmodel.recordings import BopDataset, BopImage, read_bop

from .geometry import to_poses
from .models import Model
from .observations import Observation
from .pictures import inferred_depth, outlined
from .scenes import write_dataset
from .scoring import score, summary
from .search import Estimate, find

PICTURED = 4  # images in the report
DRAWS = 200


@dataclass(frozen=True)
class Data:
    bop: Path | None = None


def run(
    key: Array,
    data: Data,
    scenes: Annotated[int, Field(ge=1, le=10_000)] = 3,
    images: PositiveInt | None = None,
) -> wm.Result:
    """Search the first `images` of `data.bop`, by default all, or else so many simulated `scenes`."""
    seed = int(jax.random.bits(key))
    if data.bop is not None:
        return _search(read_bop(data.bop), images, seed)
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(Path(folder), seed, scenes)
        return _search(read_bop(folder), images, seed)


def _search(dataset: BopDataset, most: int | None, seed: int) -> wm.Result:
    @lru_cache(maxsize=64)
    def model_of(number: int) -> Model:
        return Model.of(dataset.body(number), number in dataset.symmetric)

    images = dataset.images[:most]
    results = ["scene_id,im_id,obj_id,score,R,t,time"]
    errors = ["scene_id,im_id,obj_id,visible,score,error_mm,correct"]
    outcomes, confidences = [], []
    figures: dict[str, Figure] = {}
    for image in images:
        models = {number: model_of(number) for number in image.targets}
        start = time.perf_counter()
        diameters = [model.diameter for model in models.values()]
        seen = Observation.of(image.camera, image.depth(), image.rgb(), diameters)
        estimates = find(models, image.targets, seen)
        seconds = time.perf_counter() - start
        results += [_result_row(image, estimate, seconds) for estimate in estimates]
        confidences += [estimate.confidence for estimate in estimates]

        for outcome in score(models, estimates, image.annotations() or {}, seen):
            outcomes.append(outcome)
            errors.append(
                f"{image.scene_id},{image.image_id},{outcome.object_id},{outcome.visible:.2f},"
                f"{outcome.confidence:.3f},{1000 * outcome.error:.1f},{outcome.correct:d}"
            )
        if len(figures) < PICTURED:
            caption = f"Scene {image.scene_id}, image {image.image_id}: each object's id and confidence"
            figures[caption] = outlined(models, estimates, seen)
        if image is images[0]:
            frames = seen.depth[None], inferred_depth(models, estimates, seen)[None]
            posterior = _posterior(estimates, np.random.default_rng(seed))

    wanted = sum(sum(image.targets.values()) for image in images)
    confident = sum(confidence > 0.5 for confidence in confidences)
    metrics = {"images": len(images), "targets": wanted, "confident": confident}
    files = {"results.csv": results, "errors.csv": errors} if outcomes else {"results.csv": results}
    return wm.Result(
        metrics | (summary(outcomes) if outcomes else {}),
        posterior=posterior,
        frames=frames,
        figures=figures,
        files={name: "\n".join(rows) + "\n" for name, rows in files.items()},
        notes=[
            f"{confident} of {wanted} objects were found with a confidence above one half.",
            "The posterior is of the first image. It weighs distinct poses, and has no spread around each.",
        ],
    )


def _result_row(image: BopImage, estimate: Estimate, seconds: float) -> str:
    """BOP wants millimetres, and the time of the whole image on each of its rows."""
    rotation = " ".join(f"{value:.8f}" for value in estimate.pose[:3, :3].ravel())
    position = " ".join(f"{value:.3f}" for value in 1000 * estimate.pose[:3, 3])
    ids = f"{image.scene_id},{image.image_id},{estimate.object_id}"
    return f"{ids},{estimate.confidence:.9f},{rotation},{position},{seconds:.2f}"


def _posterior(estimates: list[Estimate], rng: np.random.Generator) -> wm.Posterior | None:
    draws, warnings = {}, []
    for place, estimate in enumerate(estimates):
        earlier = sum(other.object_id == estimate.object_id for other in estimates[:place])
        name = f"object {estimate.object_id}" + (f", instance {earlier + 1}" if earlier else "")
        draws[name] = rng.choice(to_poses(estimate.rivals), DRAWS, p=estimate.weights)
        if estimate.confidence < 0.5:
            warnings.append(
                f"The pose of {name} is probably wrong: its confidence is {estimate.confidence:.2f}."
            )
    diagnostics = {"method": "a search by rendering and comparing", "warnings": warnings}
    return wm.Posterior(draws, None, diagnostics, steps=0) if draws else None
