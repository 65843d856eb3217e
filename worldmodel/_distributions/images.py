"""What a sensor reads, given the true image.

A pixel that is NaN in an observed image was not observed, and is not scored.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro.distributions import Distribution, constraints

from .._runtime import checks

# In a mixture, a normal's exponent is clipped to minus this, just above where float32 underflows.
EXPONENT_RANGE = 80.0

SUSPECT_DEPTH = 100.0  # metres, which is where a camera ends by default


class DepthNoise(Distribution):
    """A noisy depth image. Pixels are drawn independently, and the last two axes of `depth` are one event.

    Each pixel goes down this list until one case applies:

    1. With the probability `missing`, it reads 0.
    2. With the probability `outliers`, it reads anything from 0 to `max_depth`.
    3. With the probability `clutter`, it sees something that the model leaves out: anywhere in front of the
       true surface, or out to `max_depth` where there is none.
    4. It reads the true depth with normal noise of deviation `sigma`. With nothing to hit, it reads 0.

    So `log_prob` sums a probability for each pixel that reads 0 and a density for each other. Each of those
    values is a scalar or broadcasts to `depth`, so noise can grow with range.

    Where the model is not exactly right, neighbouring pixels share one error, and counting each as fresh
    evidence makes a posterior far too narrow. `redundancy` is how many pixels count as one: it divides
    `log_prob`, which is then no longer a normalised density, and does not change samples.
    """

    arg_constraints: ClassVar = {
        "sigma": constraints.positive,
        "outliers": constraints.unit_interval,
        "missing": constraints.unit_interval,
        "clutter": constraints.unit_interval,
        "max_depth": constraints.positive,
        "redundancy": constraints.positive,
    }
    pytree_data_fields = ("depth", "sigma", "outliers", "missing", "clutter", "max_depth", "redundancy")
    pytree_aux_fields = ("_faults",)
    support = constraints.independent(constraints.real, 2)
    _skips_nan = True

    def __init__(
        self,
        depth: Any,
        sigma: ArrayLike,
        *,
        outliers: ArrayLike = 0.0,
        missing: ArrayLike = 0.0,
        clutter: ArrayLike = 0.0,
        max_depth: ArrayLike = 10.0,
        redundancy: ArrayLike = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        _check_image(depth, 2, "DepthNoise needs an image, such as render(scene).depth")
        self.depth, self.sigma, self.max_depth, self.redundancy = depth, sigma, max_depth, redundancy
        self.outliers, self.missing, self.clutter = outliers, missing, clutter
        _check_plain_numbers(self)
        # Cases whose probability is a constant 0 are left out of the program.
        self._faults = tuple(
            name for name in ("outliers", "missing", "clutter") if not _is_zero(getattr(self, name))
        )
        shape = jnp.broadcast_shapes(*(jnp.shape(getattr(self, name)) for name in self.pytree_data_fields))
        super().__init__(shape[:-2], shape[-2:], validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch height width"]:
        noise_key, fault_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, self.shape(sample_shape))
        depth, sigma, outliers, missing, clutter, max_depth, _ = _parameters(self, noise.ndim)
        reading = jnp.where(depth == 0, 0, depth + sigma * noise)
        if not self._faults:
            return reading
        # One draw picks the case, and the normal draw that a fault does not need gives its value.
        case, anywhere = jax.random.uniform(fault_key, noise.shape), norm.cdf(noise)
        in_front = anywhere * jnp.where(depth == 0, max_depth, depth)
        reading = jnp.where(case >= (1 - missing) * (1 - outliers) * (1 - clutter), in_front, reading)
        reading = jnp.where(case >= (1 - missing) * (1 - outliers), anywhere * max_depth, reading)
        return jnp.where(case >= 1 - missing, 0, reading)

    def log_prob(self, value: Any) -> Float[Array, "*batch"]:
        _check_size("depth", jnp.shape(value), self.event_shape)
        rank = max(jnp.ndim(value), len(self.shape()))
        depth, sigma, outliers, missing, clutter, max_depth, redundancy = _parameters(self, rank)
        seen, value = _without_gaps(value, rank)
        reads, sound = seen & (value != 0), (1 - missing) * (1 - outliers)

        # These depend on the observed image alone, so a batch of predictions shares them.
        def anywhere(reach: Array, chance: Array) -> Array:
            return jnp.where((value > 0) & (value <= reach), chance / reach, 0)

        peak = jnp.where(reads, sound * (1 - clutter) / (sigma * math.sqrt(2 * math.pi)), 0)
        faults = jnp.where(reads, anywhere(max_depth, (1 - missing) * outliers), jnp.where(seen, missing, 1))
        blank = jnp.where(seen & ~reads, sound * (1 - clutter), anywhere(max_depth, sound * clutter))

        hit, distance = depth != 0, (value - depth) ** 2 * (0.5 / sigma**2)
        if set(self._faults) <= {"missing"}:
            pixels = jnp.where(hit, jnp.log(peak + faults), jnp.log(faults + blank)) - jnp.where(
                reads, distance, 0
            )
        else:
            in_front = anywhere(jnp.where(hit, depth, 1), sound * clutter) if "clutter" in self._faults else 0
            pixels = jnp.log(jnp.where(hit, peak * _gaussian(distance) + faults + in_front, faults + blank))
        if jnp.ndim(self.redundancy):
            return (pixels / redundancy).sum(axis=(-2, -1))
        return pixels.sum(axis=(-2, -1)) / self.redundancy

    @staticmethod
    def _unit_warning(observed: np.ndarray) -> str | None:
        """In the wrong unit, nearly every pixel would pass for an outlier, and a wrong answer would look right."""
        if not observed.any() or 0 < (middle := np.median(observed[observed != 0])) < SUSPECT_DEPTH:
            return None
        return (
            f"the median depth is {middle:.4g}, but depth is metres in front of the camera. "
            "If it is in millimetres, multiply it by 0.001."
        )


class ColorNoise(Distribution):
    """A noisy colour image, from 0 to 1. The last three axes of `color` are one event.

    With the probability `outliers` a pixel is any colour at all. Otherwise each of its channels has normal noise
    of deviation `sigma`. `redundancy` is as for `DepthNoise`.
    """

    arg_constraints: ClassVar = {
        "sigma": constraints.positive,
        "outliers": constraints.unit_interval,
        "redundancy": constraints.positive,
    }
    pytree_data_fields = ("color", "sigma", "outliers", "redundancy")
    pytree_aux_fields = ("_exact",)
    support = constraints.independent(constraints.real, 3)
    _skips_nan = True

    def __init__(
        self,
        color: Any,
        sigma: ArrayLike,
        *,
        outliers: ArrayLike = 0.0,
        redundancy: ArrayLike = 1.0,
        validate_args: bool | None = None,
    ) -> None:
        _check_image(color, 3, "ColorNoise needs an image, such as render(scene).color")
        _check_floats(color)
        if any(jnp.ndim(value) for value in (sigma, outliers, redundancy)):
            raise ValueError("sigma, outliers and redundancy of ColorNoise must be scalars")
        self.color, self.sigma, self.outliers, self.redundancy = color, sigma, outliers, redundancy
        _check_plain_numbers(self)
        self._exact = _is_zero(outliers)
        super().__init__(jnp.shape(color)[:-3], jnp.shape(color)[-3:], validate_args=validate_args)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*batch height width 3"]:
        noise_key, fault_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, self.shape(sample_shape))
        color, sigma, outliers, _ = _parameters(self, noise.ndim)
        stray = jax.random.uniform(fault_key, (*noise.shape[:-1], 1)) < outliers
        return jnp.where(stray, norm.cdf(noise), color + sigma * noise)

    def log_prob(self, value: Any) -> Float[Array, "*batch"]:
        _check_size("color", jnp.shape(value), self.event_shape)
        _check_floats(value)
        rank = max(jnp.ndim(value), len(self.shape()))
        seen, value = _without_gaps(value, rank)
        distance = ((value - _parameters(self, rank)[0]) ** 2).sum(axis=-1) / (2 * self.sigma**2)
        stray = jnp.where(((value >= 0) & (value <= 1)).all(axis=-1), self.outliers, 0)
        peak = (1 - self.outliers) / (self.sigma * math.sqrt(2 * math.pi)) ** 3
        pixels = jnp.log(peak) - distance if self._exact else jnp.log(peak * _gaussian(distance) + stray)
        return jnp.where(seen.all(axis=-1), pixels, 0).sum(axis=(-2, -1)) / self.redundancy


def _gaussian(distance: Array) -> Array:
    return jnp.exp(-jnp.minimum(distance, EXPONENT_RANGE))


def _parameters(distribution: Distribution, rank: int) -> list[Array]:
    names: Any = type(distribution).pytree_data_fields
    values = (jnp.asarray(getattr(distribution, name), float) for name in names)
    return [jax.lax.broadcast_to_rank(value, rank) if value.ndim else value for value in values]


def _without_gaps(image: ArrayLike, rank: int) -> tuple[Array, Array]:
    image = jax.lax.broadcast_to_rank(jnp.asarray(image, float), rank)
    seen = ~jnp.isnan(image)
    return seen, jnp.where(seen, image, 0)


def _is_zero(value: Any) -> bool:
    return isinstance(value, int | float) and value == 0


def _check_plain_numbers(distribution: Distribution) -> None:
    for name, allowed in distribution.arg_constraints.items():
        if isinstance(value := getattr(distribution, name), int | float):
            label = f"{name} of {type(distribution).__name__}"
            if allowed is constraints.positive:
                checks.positive(label, value)
            else:
                checks.number(label, value, 0, 1)


def _check_image(image: Any, axes: int, need: str) -> None:
    if image is None:
        raise ValueError(f"{need}, not None: ask the renderer for it in `channels`")
    if not hasattr(image, "shape") or len(image.shape) < axes:
        found = f"shape {image.shape}" if hasattr(image, "shape") else f"a {type(image).__name__}"
        raise ValueError(f"{need}, not {found}")


def _check_size(name: str, shape: tuple[int, ...], event: tuple[int, ...]) -> None:
    if shape[-len(event) :] != event:
        raise ValueError(f"{name} has shape {shape} but the camera is {event[1]} × {event[0]}")


def _check_floats(color: Any) -> None:
    if not jnp.issubdtype(color.dtype, jnp.floating):
        raise ValueError(
            f"ColorNoise takes colours from 0 to 1, not {color.dtype}: use the channel 'color', or divide by 255"
        )
