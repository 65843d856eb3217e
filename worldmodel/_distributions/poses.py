"""Distributions over poses.

Densities are per cubic metre of position and per unit of area on the sphere of unit quaternions, whose whole
area is 2π². A quaternion and its negative are one rotation, and have one density.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.util import validate_sample

from .. import pose
from .pose_support import Poses


class UniformPose(Distribution):
    """A position anywhere in the box from `low` to `high`, with any rotation equally likely.

    A coordinate whose bounds are equal is held at that value, and is left out of the density.
    """

    arg_constraints: ClassVar = {"low": constraints.real_vector, "high": constraints.real_vector}
    reparametrized_params: ClassVar = ["low", "high"]

    def __init__(self, low: Any, high: Any, *, validate_args: bool | None = None) -> None:
        self.low, self.high = jnp.broadcast_arrays(_vectors("low", low, 3), _vectors("high", high, 3))
        if not _traced(low, high) and np.any(np.greater(low, high)):
            raise ValueError(f"low {low} must not be above high {high} in any coordinate")
        super().__init__(self.low.shape[:-1], (7,), validate_args=validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> Poses:
        return Poses(self.low, self.high)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch 7"]:
        shape = sample_shape + self.batch_shape
        position_key, rotation_key = jax.random.split(key)
        position = jax.random.uniform(position_key, (*shape, 3), minval=self.low, maxval=self.high)
        return pose.make(position, _unit(jax.random.normal(rotation_key, (*shape, 4))))

    def log_prob(self, value: Any) -> Float[Array, "*batch"]:
        position, low, high = jnp.broadcast_arrays(value[..., :3], self.low, self.high)
        inside = ((position >= low) & (position <= high)).all(axis=-1)
        log_volume = jnp.log(jnp.where(high > low, high - low, 1)).sum(axis=-1)
        return jnp.where(inside, -log_volume - math.log(2 * math.pi**2), -jnp.inf)


class NormalPose(Distribution):
    """Poses near `loc`.

    The position is normal, with the deviation `position_scale` in metres: a scalar, or one for each of the
    world's axes. The rotation is a projected normal: a normal in four dimensions about `loc`'s quaternion,
    scaled to unit length. For a small `rotation_scale` that is a turn of so many radians, as a standard
    deviation, about each axis. For a large one it tends to uniform, and its density is exact throughout.
    """

    arg_constraints: ClassVar = {
        "loc": Poses(),
        "position_scale": constraints.independent(constraints.positive, 1),
        "rotation_scale": constraints.positive,
    }
    reparametrized_params: ClassVar = ["loc", "position_scale", "rotation_scale"]
    support = Poses()

    def __init__(
        self, loc: Any, position_scale: Any, rotation_scale: ArrayLike, *, validate_args: bool | None = None
    ) -> None:
        loc, spread = _vectors("loc", loc, 7), jnp.asarray(position_scale, float)
        if spread.shape[-1:] not in ((), (1,), (3,)):
            raise ValueError(f"position_scale has shape {spread.shape}, but its last axis is x, y and z")
        batch = jnp.broadcast_shapes(loc.shape[:-1], spread.shape[:-1], np.shape(rotation_scale))
        self.loc = jnp.broadcast_to(loc, (*batch, 7))
        self.position_scale = jnp.broadcast_to(spread, (*batch, 3))
        self.rotation_scale = jnp.broadcast_to(jnp.asarray(rotation_scale, float), batch)
        super().__init__(batch, (7,), validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch 7"]:
        shape = sample_shape + self.batch_shape
        scale = jnp.concatenate([self.position_scale, jnp.stack([self.rotation_scale / 2] * 4, -1)], axis=-1)
        center = pose.make(self.loc[..., :3], _unit(self.loc[..., 3:]))
        center, scale, noise = jnp.broadcast_arrays(center, scale, jax.random.normal(key, (*shape, 7)))
        drawn = center + scale * noise
        return pose.make(drawn[..., :3], _unit(drawn[..., 3:]))

    @validate_sample
    def log_prob(self, value: Any) -> Float[Array, "*batch"]:
        position = norm.logpdf(*jnp.broadcast_arrays(value[..., :3], self.loc[..., :3], self.position_scale))
        return position.sum(axis=-1) + rotation_log_prob(
            value[..., 3:], self.loc[..., 3:], self.rotation_scale
        )


def rotation_log_prob(quaternion: Array, center: Array, scale: Array) -> Array:
    """The density of the rotations that `center + scale / 2 * normal` gives, once scaled to unit length."""
    turn = _unit(pose.quaternion_multiply(pose.quaternion_inverse(center), quaternion))
    turn *= 2 / jnp.broadcast_to(scale, turn.shape[:-1])[..., None]
    # Integrate the normal along the line through ±q: what remains is E|r|³ for r ~ N(t, 1).
    t = turn[..., 0]
    moment = t * (t * t + 3) * erf(t / math.sqrt(2)) + 2 * (t * t + 2) * norm.pdf(t)
    return norm.logpdf(turn[..., 1:]).sum(axis=-1) + jnp.log(moment / 2)


def _vectors(name: str, value: Any, size: int) -> Array:
    array = jnp.asarray(value, float)
    if array.shape[-1:] != (size,):
        raise ValueError(f"{name} has shape {array.shape}, but its last axis must hold {size} numbers")
    return array


def _traced(*values: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _unit(vector: Array) -> Array:
    return vector / jnp.linalg.norm(vector, axis=-1, keepdims=True)
