"""How a filter with a lag goes on learning static parameters, at a constant cost for each step.

A normal distribution over the unconstrained parameters stands in for their prior and for the steps that have left the
window. That is assumed-density filtering, as in Erol et al. (2017), "A nearly-black-box online algorithm for joint
parameter and state estimation in temporal models".

Fitted to resampled particles, it would narrow and drift at every step whether or not the step said anything. So each
step ends with independence Metropolis–Hastings from the old summary, whose proposals have exactly its mean and
covariance. A step that says nothing accepts them all, and changes nothing. The new summary is widened by what error is
left.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

SWEEPS = 4

Parameters = Float[Array, "particles parameters"]


class Normal(NamedTuple):
    """`root` is Cholesky's factor of the covariance, and `whitening` its inverse."""

    mean: Float[Array, "*batch parameters"]
    root: Float[Array, "*batch parameters parameters"]
    whitening: Float[Array, "*batch parameters parameters"]

    def log_density(self, parameters: Array, log_volume: Array) -> Array:
        """Less a constant. `log_volume` is that of the parameters for each unit of a particle's coordinates."""
        offset = parameters - jnp.broadcast_to(self.mean, parameters.shape)
        return log_volume - ((offset @ self.whitening.T) ** 2).sum(axis=-1) / 2

    def matched_draws(self, key: Array, count: int) -> Parameters:
        noise = jax.random.normal(key, (count, len(self.mean)))
        own = _fit(noise, 0.0)
        return self.mean[None] + (noise - own.mean[None]) @ own.whitening.T @ self.root.T


class Samples(NamedTuple):
    """The parameters after each of a step's last sweeps, and the share of their proposals that was rejected."""

    values: Float[Array, "sweeps particles parameters"]
    rejected: Array
    sweeps: Array

    @staticmethod
    def of(parameters: Parameters) -> "Samples":
        return Samples(jnp.stack([parameters] * SWEEPS), jnp.zeros(()), jnp.zeros((), int))

    def after(self, parameters: Parameters, accepted: Array) -> "Samples":
        rejected = self.rejected + (1 - accepted.mean()) / SWEEPS
        return Samples(self.values.at[self.sweeps].set(parameters), rejected, self.sweeps + 1)

    def summary(self) -> Normal:
        """The first sweep is left out, as it is nearest the resampled particles."""
        sweeps, count, size = self.values.shape
        effective = count * (1 + (sweeps - 2) * (1 - self.rejected))
        return _fit(self.values[1:].reshape(-1, size), 4 * self.rejected / effective, count)


def _fit(values: Parameters, widening: Array | float, distinct: int | None = None) -> Normal:
    """With too few distinct values for a covariance, it is diagonal."""
    mean, size = values.mean(axis=0), values.shape[1]
    covariance = (values - mean[None]).T @ (values - mean[None]) / len(values) * (1 + widening)
    variances = jnp.diag(jnp.diag(covariance) + 1e-30)
    is_full = 4 * size <= (distinct or len(values))
    root = jnp.linalg.cholesky(covariance + 1e-6 * variances if is_full else variances)
    return Normal(mean, root, solve_triangular(root, jnp.eye(size), lower=True))
