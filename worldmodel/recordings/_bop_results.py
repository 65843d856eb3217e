"""Estimates for a BOP data set: the benchmark's file of results, and their errors where there are annotations."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

from .._runtime import checks
from ..perception import Estimate, diameter, pose_error
from ..perception._estimates import TOLERANCE
from ..perception._outlines import checked_estimates
from ._bop import MILLIMETRE, BopDataset, BopImage

VISIBLE_WITHIN = 0.015  # metres behind the measured depth, as BOP has it


class _Outcome(NamedTuple):
    """Of one annotated instance."""

    scene_id: int
    im_id: int
    obj_id: int
    visible: float
    score: float
    error_mm: float
    correct: bool


class BopResults:
    """Gathers what was found in a data set's images. Annotations are read only to score it."""

    def __init__(self, dataset: BopDataset) -> None:
        if not isinstance(dataset, BopDataset):
            raise TypeError(f"BopResults takes what read_bop gives, not a {type(dataset).__name__}")
        self._dataset, self._waiting = dataset, {image._depth for image in dataset.images}
        self._rows, self._outcomes, self._counts = list[str](), list[_Outcome](), Counter[str]()

    def add(self, image: BopImage, estimates: Iterable[Estimate], seconds: float = -1.0) -> None:
        """All the estimates for an image, of bodies from `dataset.body`, and the time that they took if it is known."""
        if not isinstance(image, BopImage):
            raise TypeError(f"add takes one of dataset.images first, not a {type(image).__name__}")
        if image._depth not in self._waiting:
            name = f"image {image.image_id} of scene {image.scene_id}"
            raise ValueError(f"{name} has been added before, or is of another data set")
        estimates, seconds = checked_estimates(estimates), checks.number("seconds", seconds, -1)
        for body in (each.body for each in estimates if each.body not in self._dataset._bodies.values()):
            raise ValueError(f"the body {body.name!r} did not come from this data set's `body`")
        self._outcomes += list(self._scored(image, estimates))
        self._rows += [_row(image, each, seconds) for each in estimates]
        confident = sum(each.score > 0.5 for each in estimates)
        self._counts.update(images=1, targets=sum(image.targets.values()), confident=confident)
        self._waiting.remove(image._depth)

    def files(self) -> dict[str, str]:
        """The text of `results.csv`, and of `errors.csv` if any image is annotated."""
        files = {"results.csv": ["scene_id,im_id,obj_id,score,R,t,time", *self._rows]}
        if self._outcomes:
            rows = ("{},{},{},{:.2f},{:.3f},{:.1f},{:d}".format(*each) for each in self._outcomes)
            files["errors.csv"] = [",".join(_Outcome._fields), *rows]
        return {name: "\n".join([*lines, ""]) for name, lines in files.items()}

    def metrics(self) -> dict[str, float]:
        """Counts. With annotations, also the recall, and how good the poses and the scores are."""
        counts = {name: self._counts[name] for name in ("images", "targets", "confident")}
        if not self._outcomes:
            return {**counts}
        *_, visible, scores, errors, correct = map(np.array, zip(*self._outcomes, strict=True))
        counts |= {"annotated": len(correct), "half_visible": int((visible >= 0.5).sum())}
        samples = {
            "recall_half_visible": correct[visible >= 0.5],
            "recall": correct,
            "mean_error_of_correct_mm": errors[correct],
            "mean_confidence_of_correct": scores[correct],
            "mean_confidence_of_wrong": scores[~correct],
            "brier_score": (scores - correct) ** 2,
        }
        return counts | {name: float(values.mean()) for name, values in samples.items() if len(values)}

    def _scored(self, image: BopImage, estimates: list[Estimate]) -> Iterator[_Outcome]:
        """Each annotated instance of a target gets at most one estimate."""
        annotated = {n: poses for n, poses in (image.annotations() or {}).items() if n in image.targets}
        measured = image.depth() if annotated else np.zeros(0)
        for number, truths in annotated.items():
            body, symmetric = self._dataset.body(number), number in self._dataset.symmetric
            own = [each for each in estimates if each.body == body]
            poses = np.reshape([each.pose for each in own], (-1, 1, 7))
            errors = pose_error(body, poses, truths, symmetric=symmetric).T
            paired = dict(zip(*linear_sum_assignment(errors), strict=True))
            for i, truth in enumerate(truths):
                drawn = Estimate(body, truth).depth(image.camera)
                shows = (drawn > 0) & ((measured == 0) | (drawn < measured + VISIBLE_WITHIN))
                visible = shows.sum() / max(np.count_nonzero(drawn), 1)
                score, error = (own[paired[i]].score, errors[i, paired[i]]) if i in paired else (0.0, np.inf)
                found = visible, score, error / MILLIMETRE, bool(error < TOLERANCE * diameter(body))
                yield _Outcome(image.scene_id, image.image_id, number, *found)


def _row(image: BopImage, estimate: Estimate, seconds: float) -> str:
    body, pose, score = estimate.body, estimate.pose, estimate.score
    parts = Rotation.from_quat(pose[3:], scalar_first=True).as_matrix(), np.divide(pose[:3], MILLIMETRE)
    turn, shift = (" ".join(f"{x:.8g}" for x in part.flat) for part in parts)
    return f"{image.scene_id},{image.image_id},{body.name},{score:.4f},{turn},{shift},{seconds:.4f}"
