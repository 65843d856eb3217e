"""What an ensemble of landings says of one toss."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from .paths import at_times, median_path
from .tosses import Toss

LEVEL = 0.9

# The share of the ensemble's spread that is added in every direction, as its narrow side is the least sure.
ROUNDING = 0.1


@dataclass(frozen=True)
class Prediction:
    """A toss's predicted poses at `time`, and the mean and covariance of its resting place on the table."""

    toss: Toss
    time: np.ndarray
    path: np.ndarray
    rest: np.ndarray
    covariance: np.ndarray

    @classmethod
    def of(cls, toss: Toss, paths: np.ndarray, dt: float) -> Self:
        """From paths of shape (ensemble, steps, 7). Of the toss's landing, it reads only the times."""
        steps = np.arange(paths.shape[1]) * dt
        time = toss.landing.time if toss.landed else toss.landing.time[0] + steps
        ends = paths[:, -1, :2].astype(float)
        covariance = np.cov(ends.T)
        covariance += (ROUNDING * np.trace(covariance) + 1e-12) * np.eye(2)
        return cls(
            toss, time, at_times(median_path(paths), steps, time - time[0]), ends.mean(axis=0), covariance
        )

    def miss(self) -> float:
        """How far away the cube really came to rest, in standard deviations of the ensemble."""
        offset = self.toss.landing.pose[-1, :2] - self.rest
        return math.sqrt(offset @ np.linalg.solve(self.covariance, offset))

    def ellipse(self, scale: float) -> tuple[np.ndarray, float]:
        """The region's long and short radius, and the long one's angle from x in degrees."""
        variances, axes = np.linalg.eigh(self.covariance)
        return scale * np.sqrt(variances[::-1]), math.degrees(math.atan2(axes[1, 1], axes[0, 1])) % 180


def region_scale(known: Sequence[Prediction]) -> float:
    """The miss that a new toss stays within with the probability `LEVEL`: the conformal quantile of known ones."""
    return sorted(prediction.miss() for prediction in known)[math.ceil(LEVEL * (len(known) + 1)) - 1]
