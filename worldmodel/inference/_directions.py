"""Unconstrained forms of angles and unit vectors.

No bijection covers a circle or a sphere without a seam. So each is the direction of an unconstrained vector,
whose norm has a prior of its own. `log_abs_det_jacobian` includes that prior.
"""

from typing import Any

import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import ParameterFreeTransform

RADIAL_SCALE = 0.15  # the deviation of the norm's logarithm


class ToSphere(ParameterFreeTransform):
    domain = constraints.real_vector
    codomain: Any = constraints.sphere

    def __call__(self, x: Any) -> Array:
        return jnp.asarray(x / jnp.linalg.norm(x, axis=-1, keepdims=True))

    def _inverse(self, y: Any) -> Array:
        return jnp.asarray(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Array:
        # A volume in n dimensions is r^n d(log r) times an area of the unit sphere.
        log_norm = jnp.log(jnp.linalg.norm(x, axis=-1))
        return jnp.asarray(norm.logpdf(log_norm, scale=RADIAL_SCALE) - x.shape[-1] * log_norm)


class ToAngle(ToSphere):
    codomain = constraints.circular

    def __call__(self, x: Any) -> Array:
        return jnp.arctan2(x[..., 1], x[..., 0])

    def _inverse(self, y: Any) -> Array:
        return jnp.stack([jnp.cos(y), jnp.sin(y)], axis=-1)
