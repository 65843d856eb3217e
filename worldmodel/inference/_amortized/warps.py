"""Monotonic maps that make heavy-tailed numbers and angles nearly normal, before they are standardised.

A heavy-tailed number becomes `asinh((x - center) / width)`, which is linear near the center and logarithmic far
from it (Johnson's SU transform). Otherwise a few huge simulations would set the scale, and all the rest look alike.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf, erfinv
from jax.scipy.stats import norm
from jaxtyping import Array

# A center and a width for each number. A width of 0 leaves the number as it is.
Warp = dict[str, Any]

MAX_SAMPLES = 10_000
ALMOST_ONE = 1 - 1e-6


def is_heavy(samples: np.ndarray) -> np.ndarray:
    """Whether the deviation is over twice that of a normal with the same quartiles."""
    samples = np.asarray(samples[:MAX_SAMPLES], float)
    low, high = np.quantile(samples, (0.25, 0.75), axis=0)
    return np.asarray((samples.std(axis=0) > 2 * (high - low) / 1.349) & (np.ptp(samples, axis=0) > 0))


def fit(samples: np.ndarray, heavy: np.ndarray) -> Warp:
    """For each heavy-tailed number, the warp under which its samples are the most likely to be normal."""
    center, width = np.zeros(heavy.shape, np.float32), np.zeros(heavy.shape, np.float32)
    for at in map(tuple, np.argwhere(heavy)):
        values = np.asarray(samples[:MAX_SAMPLES][:, *at], float)
        _, center[at], width[at] = min(
            (
                (np.log(np.arcsinh((values - c) / w).std()) + np.log(np.hypot(values - c, w)).mean(), c, w)
                for c in (0, np.median(values))
                if np.ptp(values)
                for w in np.quantile(np.abs(values - c)[values != c], (0.001, 0.01, 0.1, 0.5))
            ),
            default=(0, 0, 0),
        )
    return {"center": center, "width": width}


def forward(warp: Warp | None, value: Any) -> tuple[Any, Any]:
    """The warped value, and the log of its derivative."""
    if warp is None:
        return value, 0.0
    used, offset = warp["width"] > 0, value - warp["center"]
    width = jnp.where(used, warp["width"], 1)
    return jnp.where(used, jnp.arcsinh(offset / width), value), jnp.where(
        used, -jnp.log(jnp.hypot(offset, width)), 0
    )


def inverse(warp: Warp | None, value: Array) -> Array:
    if warp is None:
        return value
    return jnp.where(warp["width"] > 0, warp["center"] + warp["width"] * jnp.sinh(value), value)


def from_angle(angle: Array, center: Array) -> tuple[Array, Array]:
    """A number that is 0 at the center and standard normal if the angle is uniform, and the log of its derivative."""
    value = math.sqrt(2) * erfinv((_wrapped(angle - center) / math.pi).clip(-ALMOST_ONE, ALMOST_ONE))
    return value, -norm.logpdf(value) - math.log(2 * math.pi)


def to_angle(value: Array, center: Array) -> Array:
    return _wrapped(center + math.pi * erf(value / math.sqrt(2)))


def _wrapped(angle: Array) -> Array:
    return (angle + math.pi) % (2 * math.pi) - math.pi
