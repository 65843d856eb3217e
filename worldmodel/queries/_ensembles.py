"""Summaries of ensembles of futures: medians of poses and angles, and regions that are calibrated on real outcomes.

Where futures split, as when a die may land on either of two faces, a mean lies between them and a median sides with the
majority. The geometric median has the least mean distance to the draws. Weiszfeld's iteration finds it, by taking the
mean again and again with each draw weighted by the inverse of its distance.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._runtime import checks

ITERATIONS = 12
NEAR = 1e-5  # keeps the weight of a draw finite when the median reaches it
ROUNDING = 0.1  # the share of an ensemble's variance that is added in every direction, as its narrow side is least sure


class Region(NamedTuple):
    """An ellipse in a plane. `degrees` is the angle of its long axis from x."""

    x: float
    y: float
    long_radius: float
    short_radius: float
    degrees: float

    def contains(self, point: ArrayLike) -> bool:
        return self._distance(point) <= 1

    def _distance(self, point: ArrayLike) -> float:
        """From the centre, as a multiple of the radius in that direction."""
        x, y = np.asarray(point, float)
        offset = complex(x - self.x, y - self.y) * np.exp(-1j * math.radians(self.degrees))
        return math.hypot(offset.real / self.long_radius, offset.imag / self.short_radius)


def prediction_regions(
    ensembles: Sequence[ArrayLike], known: Sequence[tuple[ArrayLike, ArrayLike]], level: float = 0.9
) -> list[Region]:
    """For each ensemble of points (n, 2), an ellipse that holds the real outcome with the probability `level`.

    It has the shape of the ensemble's covariance. Its size comes from `known`, which has the ensembles of other
    cases of the same kind, each with its real outcome. That is conformal prediction, so it holds for a wrong model too.
    """
    rank = math.ceil(checks.number("level", level, 0.01, 0.9999) * (len(known) + 1) - 1e-9)
    if rank > len(known):
        least = math.ceil(level / (1 - level) - 1e-9)
        raise ValueError(f"a level of {level:g} needs at least {least} known outcomes, not {len(known)}")
    scale = sorted(_region(points, 1)._distance(outcome) for points, outcome in known)[rank - 1]
    return [_region(points, scale) for points in ensembles]


def median_pose(poses: ArrayLike) -> np.ndarray:
    """The position and the rotation nearest on average to draws (n, ..., 7), for each index of the other axes."""
    poses = np.asarray(poses, float)
    if poses.ndim < 2 or poses.shape[-1] != 7 or not len(poses):
        raise ValueError(f"poses has shape {poses.shape}, but median_pose takes draws of poses, (n, ..., 7)")
    positions = poses[..., :3]
    position = positions.mean(axis=0)
    for _ in range(ITERATIONS):
        weights = 1 / (np.linalg.norm(positions - position, axis=-1, keepdims=True) + NEAR)
        position = np.sum(weights * positions, axis=0) / weights.sum(axis=0)
    return np.concatenate([position, _median_axis(poses[..., 3:])], axis=-1)


def median_angle(angles: ArrayLike) -> np.ndarray:
    """The angle from -π to π that is nearest on average to draws (n, ...), going round the circle."""
    halves = np.asarray(angles, float) / 2
    if not halves.ndim or not len(halves):
        raise ValueError(
            f"angles has shape {halves.shape}, but median_angle takes draws along its first axis"
        )
    half = _median_axis(np.stack([np.cos(halves), np.sin(halves)], axis=-1))
    return np.angle((half[..., 0] + 1j * half[..., 1]) ** 2)


def _median_axis(vectors: np.ndarray) -> np.ndarray:
    """Of unit vectors that mean the same as their negatives, as quaternions do."""
    median = np.linalg.eigh(np.einsum("n...i,n...j->...ij", vectors, vectors)).eigenvectors[..., -1]
    for _ in range(ITERATIONS):
        cosines = np.sum(vectors * median, axis=-1, keepdims=True)
        median = np.sum(vectors * np.sign(cosines) / np.sqrt(np.maximum(1 - cosines**2, NEAR)), axis=0)
        median /= np.linalg.norm(median, axis=-1, keepdims=True)
    return np.where(median[..., :1] < 0, -median, median)


def _region(points: ArrayLike, deviations: float) -> Region:
    points = np.asarray(points, float)
    if points.shape[1:] != (2,) or len(points) < 2:
        raise ValueError(
            f"an ensemble has shape {points.shape}, but must be two or more points in a plane, (n, 2)"
        )
    variances, axes = np.linalg.eigh(np.cov(points.T))
    short, long = deviations * np.sqrt(variances + ROUNDING * variances.sum() + 1e-12)
    x, y = points.mean(axis=0)
    return Region(x, y, long, short, math.degrees(math.atan2(axes[1, 1], axes[0, 1])) % 180)
