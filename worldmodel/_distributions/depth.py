"""What a depth sensor reads, given the true depth."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints


class DepthNoise(Distribution):
    """A noisy depth image. Pixels are independent, and the last two axes of `depth` are one event.

    A pixel reads 0 with the probability `missing`. Otherwise it is an outlier, anywhere from 0 to `max_depth`,
    with the probability `outliers`. Otherwise it reads the true depth with normal noise of deviation `sigma`,
    reflected at 0, or it reads 0 if there is nothing to hit. So `log_prob` sums a probability for each pixel
    that reads 0 and a density for each other.

    Each of those four values is a scalar or broadcasts to `depth`, so noise can grow with range.
    """

    arg_constraints: ClassVar = {
        "sigma": constraints.positive,
        "outliers": constraints.unit_interval,
        "missing": constraints.unit_interval,
        "max_depth": constraints.positive,
    }
    pytree_data_fields = ("depth", "sigma", "outliers", "missing", "max_depth")
    pytree_aux_fields = ("_only_noise",)
    support = constraints.independent(constraints.nonnegative, 2)

    def __init__(
        self,
        depth: ArrayLike,
        sigma: ArrayLike,
        *,
        outliers: ArrayLike = 0.0,
        missing: ArrayLike = 0.0,
        max_depth: ArrayLike = 10.0,
        validate_args: bool | None = None,
    ) -> None:
        if not hasattr(depth, "shape") or len(depth.shape) < 2:
            found = f"shape {depth.shape}" if hasattr(depth, "shape") else f"a {type(depth).__name__}"
            raise ValueError(f"DepthNoise needs an image, such as render(scene).depth, not {found}")
        self.depth, self.sigma, self.max_depth = depth, sigma, max_depth
        self.outliers, self.missing = outliers, missing
        # Random numbers are most of the cost, and plain noise needs half as many.
        self._only_noise = all(isinstance(p, int | float) and p == 0 for p in (outliers, missing))
        shape = jnp.broadcast_shapes(*(jnp.shape(getattr(self, name)) for name in self.pytree_data_fields))
        super().__init__(shape[:-2], shape[-2:], validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch height width"]:
        noise_key, fault_key = jax.random.split(key)
        noise, depth, sigma, outliers, missing, max_depth = self._like(
            jax.random.normal(noise_key, self.shape(sample_shape))
        )
        reading = jnp.where(depth == 0, 0, jnp.abs(depth + sigma * noise))
        if self._only_noise:
            return reading
        # One draw picks the fault, and the normal draw that an outlier does not need gives its value.
        fault = jax.random.uniform(fault_key, noise.shape)
        reading = jnp.where(fault < missing + (1 - missing) * outliers, max_depth * norm.cdf(noise), reading)
        return jnp.where(fault < missing, 0, reading)

    def log_prob(self, value: Any) -> Float[Array, "*batch"]:
        if jnp.shape(value)[-2:] != self.event_shape:
            height, width = self.event_shape
            raise ValueError(f"depth has shape {jnp.shape(value)} but the camera is {width} × {height}")
        value, depth, sigma, outliers, missing, max_depth = self._like(value)
        hit = depth != 0
        blank = _log(missing + jnp.where(hit, 0, (1 - missing) * (1 - outliers)))
        noise = norm.logpdf(value, depth, sigma) + jax.nn.softplus(-2 * value * depth / sigma**2)
        noise = jnp.where(hit, noise + _log(1 - outliers), -jnp.inf)
        outlier = _log(jnp.where(value <= max_depth, outliers / max_depth, 0))
        # Where both are impossible, logaddexp would give a gradient of NaN even to the pixels that read 0.
        impossible = (value < 0) | (jnp.isneginf(noise) & jnp.isneginf(outlier))
        reading = _log(1 - missing) + jnp.logaddexp(jnp.where(impossible, 0, noise), outlier)
        return jnp.where(value == 0, blank, jnp.where(impossible, -jnp.inf, reading)).sum(axis=(-2, -1))

    def _like(self, image: ArrayLike) -> list[Array]:
        parameters = (jnp.asarray(getattr(self, name), float) for name in self.pytree_data_fields)
        return jnp.broadcast_arrays(image, *parameters)


def _log(probability: Array) -> Array:
    """A logarithm whose gradient at 0 is 0, not infinite."""
    return jnp.where(probability == 0, -jnp.inf, jnp.log(jnp.where(probability == 0, 1, probability)))
