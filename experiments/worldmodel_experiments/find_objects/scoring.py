"""Estimates against annotations, by the benchmark's rules. Nothing here feeds back into the search."""

from typing import NamedTuple

import numpy as np

from .drawing import draw
from .geometry import to_matrices
from .models import TOLERANCE, Model
from .observations import Observation
from .search import Estimate

VISIBLE_WITHIN = 0.015  # metres behind the measured depth, as BOP has it


class Outcome(NamedTuple):
    """For one annotated instance. Without an estimate, its error is infinite."""

    object_id: int
    truth: np.ndarray
    visible: float
    estimate: Estimate | None
    error: float
    correct: bool

    @property
    def confidence(self) -> float:
        return self.estimate.confidence if self.estimate else 0.0


def score(
    models: dict[int, Model],
    estimates: list[Estimate],
    annotations: dict[int, np.ndarray],
    seen: Observation,
) -> list[Outcome]:
    """Each instance gets one estimate of its object at most, the closest pairs first."""
    outcomes = []
    for number, model in models.items():
        if (truths := annotations.get(number)) is None:
            continue
        own = [estimate for estimate in estimates if estimate.object_id == number]
        poses = np.reshape([estimate.pose for estimate in own], (-1, 4, 4))
        errors = np.reshape(
            [model.errors(poses, truth) for truth in to_matrices(truths)], (len(truths), len(own))
        )
        pairs: dict[int, int] = {}
        for i, j in sorted(np.ndindex(errors.shape), key=lambda pair: errors[pair]):
            if i not in pairs and j not in pairs.values():
                pairs[i] = j
        (which, rows, columns), alone = draw(model.body, seen.camera, to_matrices(truths))
        depth = seen.depth[rows, columns]
        shows = (depth == 0) | (alone.points[:, 2] < depth + VISIBLE_WITHIN)
        for i, truth in enumerate(truths):
            visible = shows[which == i].sum() / max(1, (which == i).sum())
            estimate, error = (own[pairs[i]], errors[i, pairs[i]]) if i in pairs else (None, np.inf)
            outcomes.append(
                Outcome(number, truth, visible, estimate, error, bool(error < TOLERANCE * model.diameter))
            )
    return outcomes


def summary(outcomes: list[Outcome]) -> dict[str, float]:
    """Figures that have nothing to average over are left out."""
    correct = np.array([outcome.correct for outcome in outcomes], bool)
    half_visible = np.array([outcome.visible >= 0.5 for outcome in outcomes], bool)
    errors = np.array([outcome.error for outcome in outcomes])
    confidence = np.array([outcome.confidence for outcome in outcomes])
    means = {
        "recall_half_visible": correct[half_visible],
        "recall": correct,
        "mean_error_of_correct_mm": 1000 * errors[correct],
        "mean_confidence_of_correct": confidence[correct],
        "mean_confidence_of_wrong": confidence[~correct],
        "brier_score": (confidence - correct) ** 2,
    }
    counts = {"annotated": len(outcomes), "half_visible": int(half_visible.sum())}
    return counts | {name: float(values.mean()) for name, values in means.items() if len(values)}
