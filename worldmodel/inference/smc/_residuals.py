"""Residuals of observations with normal noise: a heavy-tailed score to search by, and a test of fit.

A normal likelihood counts a pixel that is 30 deviations off as 450 nats, so early in tempering it rewards covering
the wrong thing more than it rewards a fit. The robust score has the same core and the tails of a Student-t:

    cost(d) = d up to c, and c (1 + log(d / c)) beyond, where d = z² / 2 and c = 2.

The test is Fisher's method on windows of every size. Under the model each entry's surprise, -log p, is at most
exponential, so the sum S of k of them exceeds its value with a probability below exp(-(S - k - k log(S / k))), which
is Chernoff's bound. Bonferroni's correction allows for the number of windows.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import erfc
from jaxtyping import Array
from scipy import ndimage

from ..._distributions import ColorNoise, DepthNoise
from .._scoring import Observed, Scorer

CORE = 2.0
IMAGE_SIZE = 256  # a normal site with this many numbers is treated as an image
FALSE_ALARMS = 2e-3  # the most chance that a right model is reported


class Residuals(NamedTuple):
    """One site's entries, or pixels. Everything broadcasts to `error`.

    Attributes:
        error: The reading less the prediction. Of a colour, it is the length of that.
        weight: What the log density is multiplied by. It is 0 for what was not seen.
        outliers: The chance of a reading that has nothing to do with the prediction.
        missing: The chance that the sensor gave no reading, where it gave none, and otherwise 0.
        cluttered: Whether it may show something that the model has been told it leaves out.
    """

    error: Array
    sigma: Any
    weight: Array
    outliers: Any = 0.0
    missing: Any = None
    cluttered: Any = False
    channels: int = 1

    @staticmethod
    def of(site: Observed) -> "Residuals | None":
        fn, value = site.fn, jnp.asarray(site.value)

        def spread(part: Any, event_dim: int) -> Array:
            """From the batch axes of a distribution to all the axes of the value."""
            part = jnp.asarray(part)
            return jax.lax.broadcast_to_rank(part.reshape(part.shape + (1,) * event_dim), value.ndim)

        weight = spread(site.scale, fn.event_dim) * (1.0 if site.seen is None else site.seen)
        while isinstance(fn, dist.Independent | dist.ExpandedDistribution | dist.MaskedDistribution):
            weight *= spread(fn._mask, fn.event_dim) if isinstance(fn, dist.MaskedDistribution) else 1
            fn = fn.base_dist
        if not isinstance(fn, DepthNoise | ColorNoise) and type(fn) is not dist.Normal:
            return None
        if max(len(site.fn.shape()), len(fn.shape())) > value.ndim:
            return None
        if isinstance(fn, dist.Normal):
            return Residuals(value - spread(fn.loc, 0), spread(fn.scale, 0), weight)
        weight = jnp.where(jnp.isnan(value), 0, weight) / spread(fn.redundancy, 0)
        value = jnp.nan_to_num(value)
        if isinstance(fn, ColorNoise):
            error = jnp.linalg.norm(value - spread(fn.color, 0), axis=-1)
            return Residuals(error, fn.sigma, weight.min(axis=-1), fn.outliers, channels=3)
        depth, sigma, outliers, missing, clutter = (
            spread(part, 0) for part in (fn.depth, fn.sigma, fn.outliers, fn.missing, fn.clutter)
        )
        unread = jnp.where(value == 0, missing, 0) if "missing" in fn._faults else None
        cluttered = (clutter > 0) & (value > 0) & ((value < depth) | (depth == 0))
        return Residuals(value - depth, sigma, weight, outliers, unread, cluttered)

    @property
    def is_image(self) -> bool:
        return self.error.size >= IMAGE_SIZE

    def robust_score(self) -> Array:
        distance = self.error**2 * (0.5 / self.sigma**2)
        cost = jnp.minimum(distance, CORE) + CORE * jnp.log(jnp.maximum(distance / CORE, 1))
        if self.missing is not None:
            cost = jnp.minimum(cost, -jnp.log(self.missing))
        return -(self.weight * (cost + self.channels * jnp.log(self.sigma))).sum()

    def surprise(self) -> "Surprise":
        z = jnp.abs(self.error) / self.sigma
        tail = erfc(z / np.sqrt(2)) + (self.channels == 3) * np.sqrt(2 / np.pi) * z * jnp.exp(-(z**2) / 2)
        surprise = -jnp.log(jnp.clip(tail + self.outliers, 1e-30, 1))
        excused = self.cluttered | (False if self.missing is None else self.missing > 0)
        weight = jnp.where(excused, 0, jnp.minimum(self.weight, 1)) + jnp.zeros_like(z)
        return Surprise(surprise, weight, self.error)


class Surprise(NamedTuple):
    """For each entry: -log p, how many independent entries it counts as, and its error."""

    surprise: Any
    weight: Any
    error: Any


class Misfit(NamedTuple):
    """The worst window of a site at one step. `excess` is positive if the noise cannot explain it."""

    excess: float
    site: str
    step: int | None
    place: str

    def __str__(self) -> str:
        return f"{self.site!r}{'' if self.step is None else f' at frame {self.step}'}{self.place}"


def robust_likelihood(scorer: Scorer) -> Array:
    """The log likelihood, with heavy tails on its images."""
    images = [(site, found) for site in scorer.observed if (found := Residuals.of(site)) and found.is_image]
    if not images:
        return scorer.likelihood
    exact = sum(site.log_prob for site, _ in images)
    others = jnp.where(jnp.isfinite(exact), scorer.likelihood - exact, 0)
    return others + sum(found.robust_score() for _, found in images)


def surprises(scorer: Scorer) -> dict[str, Surprise]:
    return {site.name: found.surprise() for site in scorer.observed if (found := Residuals.of(site))}


def worst_misfit(site: str, step: int | None, found: Surprise, tests: int) -> Misfit:
    """`tests` is how many times this is asked in one inference."""
    surprise, weight, error = (np.asarray(part, float) for part in found)
    weighted = np.where(weight > 0, weight * surprise, 0)
    is_image = error.ndim >= 2 and error.size >= IMAGE_SIZE
    sides = 2 ** np.arange(int(np.log2(max(error.shape[-2:]))) if is_image else 1)
    worst = _chernoff(weighted.sum(), weight.sum())
    place = f", where the errors are {np.sqrt(np.mean((weight > 0) * error**2)):.3g} as a root mean square"
    for side in sides:
        shape = (1,) * (error.ndim - 2) + (side, side) if is_image else 1
        total, count = (
            side**2 * ndimage.uniform_filter(x, shape, mode="constant") for x in (weighted, weight)
        )
        excess = _chernoff(total, count) - np.log(error.size / side)
        if excess.max(initial=-np.inf) > worst and error.size > 1:
            worst, at = excess.max(), np.unravel_index(excess.argmax(), error.shape)
            place = _describe(at, int(side), weighted, error) if is_image else _describe_entry(at, error)
    return Misfit(float(worst - np.log((len(sides) + 1) * tests / FALSE_ALARMS)), site, step, place)


def _chernoff(total: Any, count: Any) -> Any:
    count = np.maximum(count, 1e-6)
    ratio = np.maximum(total / count, 1)
    return count * (ratio - 1 - np.log(ratio))


def _describe_entry(at: tuple[Any, ...], error: np.ndarray) -> str:
    return f", where entry {list(map(int, at))} is off by {error[at]:+.3g}"


def _describe(at: tuple[Any, ...], side: int, surprise: np.ndarray, error: np.ndarray) -> str:
    """The box around the most surprising pixels of a window, and how far off they are."""
    top, left = (max(index - side // 2, 0) for index in at[-2:])
    window = (*at[:-2], slice(top, top + side), slice(left, left + side))
    rows, columns = np.nonzero(surprise[window] >= 0.7 * surprise[window].max())
    image = f" in image {list(map(int, at[:-2]))}" if at[:-2] else ""
    return (
        f"{image}, in rows {top + rows.min()} to {top + rows.max()} and columns {left + columns.min()} to "
        f"{left + columns.max()}, where pixels are off by {np.median(np.abs(error[window][rows, columns])):.3g}"
    )
