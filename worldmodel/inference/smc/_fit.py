"""For each group of particles, a running normal fit to the others.

A few dozen particles give a poor covariance in fifteen dimensions, so each fit is averaged over recent sweeps.
Correlations change slowly from stage to stage, and are remembered for longer than means and deviations are.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._space import Points, Space

GROUPS = 4
MAX_FITTED = 64  # coordinates, beyond which correlations are not modelled
KEPT = np.array([0.0, 0.75])  # the shares of the two weights that outlast a resampling


class Fit(NamedTuple):
    """`weights` counts the sweeps behind the means and variances, and behind the correlations."""

    mean: Float[Array, "*groups size"]
    variance: Float[Array, "*groups size"]
    correlation: Float[Array, "*groups fitted fitted"]
    weights: Float[Array, "*groups 2"]

    @staticmethod
    def blank(space: Space) -> "Fit":
        size, zeros = len(fitted_coordinates(space)), jnp.zeros((GROUPS, space.size))
        return Fit(zeros, zeros, jnp.zeros((GROUPS, size, size)), jnp.zeros((GROUPS, 2)))

    def updated(self, space: Space, others: Points) -> "Fit":
        """One group's fit, after another look at the other particles."""
        weights, mean = self.weights + 1, others.mean(axis=0)
        # Later sweeps count for more, as the copies have spread by then.
        fast, slow = 2 / (weights + 1)
        offsets = others - mean[None]
        variance, shift = (offsets**2).mean(axis=0), mean - self.mean
        at = fitted_coordinates(space)
        scaled = offsets[:, at] / jnp.sqrt(variance[at] + 1e-30)[None]
        return Fit(
            mean - (1 - fast) * shift,
            fast * variance + (1 - fast) * (self.variance + fast * shift**2),
            slow * jnp.nan_to_num(scaled.T @ scaled) / len(others) + (1 - slow) * self.correlation,
            weights,
        )

    def resampled(self) -> "Fit":
        return self._replace(weights=self.weights * KEPT[None])


def fitted_coordinates(space: Space) -> np.ndarray:
    return np.flatnonzero((space.real | space.turns) & (space.age < max(space.window, 0)))[:MAX_FITTED]
