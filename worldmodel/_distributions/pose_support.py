"""The set of poses as a NumPyro constraint, and its unconstrained form for gradient-based samplers.

No three numbers cover all rotations smoothly. So a rotation is an unconstrained 4-vector, whose direction is the
quaternion, with a prior that keeps its norm near 1.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logit
from jax.scipy.stats import norm
from jaxtyping import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from .. import pose

# The standard deviation of the norm's logarithm.
RADIAL_SCALE = 0.1


class Poses(constraints.Constraint):
    """A finite position, within bounds if they are given, and a quaternion of unit length."""

    event_dim = 1

    def __init__(self, low: Any = None, high: Any = None) -> None:
        self.low, self.high = low, high

    def __call__(self, value: Any) -> Any:
        unit = jnp.abs(jnp.linalg.norm(value[..., 3:], axis=-1) - 1) < 1e-2  # allows for three decimals
        if self.low is None:
            return unit & jnp.isfinite(value).all(axis=-1)
        position, low, high = jnp.broadcast_arrays(value[..., :3], self.low, self.high)
        return unit & ((position >= low) & (position <= high)).all(axis=-1)

    def feasible_like(self, prototype: Any) -> Any:
        return jnp.broadcast_to(
            pose.make() if self.low is None else pose.make(self.low), jnp.shape(prototype)
        )

    def tree_flatten(self) -> Any:
        return (self.low, self.high), (("low", "high"), {})


class _UnconstrainedToPose(Transform):
    """From an unconstrained 7-vector to a pose. `log_abs_det_jacobian` includes the prior on the quaternion's norm."""

    domain = constraints.real_vector

    def __init__(self, poses: Poses) -> None:
        self.poses = poses

    @property
    def codomain(self) -> Poses:  # type: ignore[override]
        return self.poses

    def __call__(self, x: Any) -> Array:
        position = x[..., :3]
        if self.poses.low is not None:
            position, low, high = jnp.broadcast_arrays(position, self.poses.low, self.poses.high)
            position = jnp.clip(low + (high - low) * jax.nn.sigmoid(position), low, high)
        return pose.make(position, x[..., 3:] / jnp.linalg.norm(x[..., 3:], axis=-1, keepdims=True))

    def _inverse(self, y: Any) -> Array:
        if self.poses.low is None:
            return jnp.asarray(y)
        position, low, high = jnp.broadcast_arrays(y[..., :3], self.poses.low, self.poses.high)
        share = jnp.where(high > low, (position - low) / jnp.where(high > low, high - low, 1), 0.5)
        return pose.make(logit(jnp.clip(share, 1e-6, 1 - 1e-6)), y[..., 3:])

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        # The volume element in four dimensions is r³ dr = r⁴ d(log r) times the area element of the unit sphere.
        log_length = jnp.log(jnp.linalg.norm(x[..., 3:], axis=-1))
        radial = norm.logpdf(log_length, scale=RADIAL_SCALE) - 4 * log_length
        if self.poses.low is None:
            return radial
        # A coordinate that is held fixed is left with the logistic density.
        free, low, high = jnp.broadcast_arrays(x[..., :3], self.poses.low, self.poses.high)
        slope = jnp.log(jnp.where(high > low, high - low, 1)) - jax.nn.softplus(free) - jax.nn.softplus(-free)
        return radial + slope.sum(axis=-1)

    def tree_flatten(self) -> Any:
        return (self.poses,), (("poses",), {})


biject_to.register(Poses, _UnconstrainedToPose)
