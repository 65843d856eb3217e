"""The log density of one site, under masks, scales and gaps."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints

from .._distributions.poses import NormalPose, rotation_log_prob

GAUSSIANS = (dist.MultivariateNormal, dist.LowRankMultivariateNormal)

# The deviation of the normal distribution, in unconstrained coordinates, that stands in for an improper one.
STAND_IN_SCALE = 2.0


class Factors(NamedTuple):
    """A site's density as a product of independent factors, each raised to a power.

    Attributes:
        base: The distribution of one factor, or of a batch of them.
        shape: Of the batch of all factors.
        power: Scale times mask, for each factor. It is None if there is neither.
        masks: Those that were found.
    """

    base: Distribution
    shape: tuple[int, ...]
    power: Array | None
    masks: list[Any]

    @classmethod
    def of(cls, msg: dict[str, Any], value: Any = None) -> "Factors":
        fn, scale, masks = msg["fn"], msg["scale"], []
        given = jnp.shape(value)[: max(jnp.ndim(value) - fn.event_dim, 0)] if value is not None else ()
        shape = jnp.broadcast_shapes(msg["kwargs"]["sample_shape"] + fn.batch_shape, given, np.shape(scale))
        power = None if scale is None else jnp.broadcast_to(scale, shape)
        while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
            if isinstance(fn, dist.MaskedDistribution) and fn._mask is not True:
                masks.append(fn._mask)
                power = jnp.where(jnp.broadcast_to(fn._mask, shape), 1.0 if power is None else power, 0.0)
            elif isinstance(fn, dist.Independent):
                shape += fn.event_shape[: fn.reinterpreted_batch_ndims]
                power = None if power is None else _spread(power, shape)
            fn = fn.base_dist
        return cls(fn, shape, power, masks)

    @property
    def is_switched_off(self) -> bool:
        """Whether it has `mask(False)`, which is NumPyro's way to write a flat prior."""
        return any(mask is False for mask in self.masks)

    @property
    def proper(self) -> Distribution:
        """The base, or if that cannot be sampled, a distribution with its support that can."""
        if not isinstance(self.base, dist.ImproperUniform):
            return self.base
        transform = dist.biject_to(self.base.support)
        shape = transform.inverse_shape(self.base.shape())
        normal = dist.Normal(jnp.zeros(shape), STAND_IN_SCALE).to_event(
            len(shape) - len(self.base.batch_shape)
        )
        return dist.TransformedDistribution(normal, transform)

    def log_prob(self, value: Array, seen: Array | None = None) -> Array:
        """The log density of the observed entries, with the others marginalised out."""
        base, power = self.base, self.power
        if power is None and seen is None:
            return jnp.broadcast_to(supported_log_prob(base, value), self.shape).sum()
        value = jnp.broadcast_to(value, self.shape + base.event_shape)
        if power is not None:
            counted = _spread(power > 0, value.shape)
            seen = counted if seen is None else counted & jnp.broadcast_to(seen, value.shape)
        assert seen is not None
        terms = _marginal(base, value, seen)
        return jnp.sum(terms if power is None else power * jnp.where(power > 0, terms, 0))

    def filled(self, value: Array, seen: Array, drawn: Array) -> Array:
        """The value, with its gaps drawn given the rest of it. `drawn` is a draw of the whole."""
        if isinstance(self.base, GAUSSIANS):
            covariance, among_seen = _covariances(self.base, seen)
            errors = jnp.where(seen, value - drawn, 0)[..., None]
            drawn += (covariance @ jnp.linalg.solve(among_seen, errors))[..., 0]
        return jnp.where(seen, value, drawn)

    def inseparable(self) -> tuple[slice, ...] | None:
        """The entries of a factor that have no marginal density unless all or none of them are seen."""
        if not self.base.event_dim or isinstance(self.base, GAUSSIANS) or _skips_nan(self.base):
            return None
        return (slice(3, 7),) if isinstance(self.base, NormalPose) else (slice(None),) * self.base.event_dim


def supported_log_prob(fn: Distribution, value: Array) -> Array:
    """`fn.log_prob`, which is minus infinity outside the support even with NumPyro's validation off."""
    value = jnp.asarray(value)
    log_prob = jnp.asarray(fn.log_prob(value))
    if fn.support is None or constraints.is_dependent(fn.support) or _skips_nan(fn) or 0 in fn.event_shape:
        return log_prob
    inside = jnp.asarray(fn.support(value))
    inside = inside.all(axis=tuple(range(fn.support.event_dim - fn.event_dim, 0)))
    inside, log_prob = jnp.broadcast_arrays(inside, log_prob)
    return jnp.where(inside, log_prob, -jnp.inf)


def _marginal(base: Distribution, value: Array, seen: Array) -> Array:
    if _skips_nan(base):
        return jnp.asarray(base.log_prob(jnp.where(seen, value, jnp.nan)))
    if isinstance(base, GAUSSIANS):
        # A gap becomes an independent standard normal at 0, whose density is then taken out again.
        errors = jnp.where(seen, value - jnp.broadcast_to(base.loc, value.shape), 0)
        normal = dist.MultivariateNormal(jnp.zeros(value.shape), _covariances(base, seen)[1])
        return normal.log_prob(errors) + (~seen).sum(axis=-1) * math.log(2 * math.pi) / 2
    if isinstance(base, NormalPose):
        loc = jnp.broadcast_to(base.loc, value.shape)
        value, scale = jnp.where(seen, value, loc), jnp.broadcast_to(base.position_scale, loc[..., :3].shape)
        position = jax.scipy.stats.norm.logpdf(value[..., :3], loc[..., :3], scale)
        rotation = rotation_log_prob(value[..., 3:], loc[..., 3:], base.rotation_scale)
        return jnp.where(seen[..., :3], position, 0).sum(axis=-1) + jnp.where(seen[..., 3], rotation, 0)
    whole = seen.all(axis=tuple(range(-base.event_dim, 0)))
    if 0 in base.event_shape:  # a factor, whose mask shows only in its power
        return jnp.broadcast_to(base.log_prob(value), whole.shape)
    if base.support is not None:
        with suppress(NotImplementedError):  # a value inside the support keeps NaN out of the gradient
            value = jnp.where(_spread(whole, value.shape), value, base.support.feasible_like(value))
    return jnp.where(whole, supported_log_prob(base, value), 0)


def _covariances(base: Any, seen: Array) -> tuple[Array, Array]:
    """The covariance, and the same with the rows and columns of the gaps taken from the identity."""
    shape = (*seen.shape, seen.shape[-1])
    covariance, identity = (jnp.broadcast_to(m, shape) for m in (base.covariance_matrix, jnp.eye(shape[-1])))
    return covariance, jnp.where(seen[..., None] & seen[..., None, :], covariance, identity)


def _skips_nan(fn: Distribution) -> bool:
    return getattr(fn, "_skips_nan", False)


def _spread(values: Array, shape: tuple[int, ...]) -> Array:
    """Repeat along new last axes."""
    return jnp.broadcast_to(jnp.expand_dims(values, range(values.ndim, len(shape))), shape)
