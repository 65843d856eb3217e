"""A problem's negative log density as a sum of squares, and its derivatives by finite differences.

An observed number y with a normal or Student's t distribution adds ρ² / 2 + log σ, times any mask or scale. With
z = (y - μ) / σ, its deviance residual is

    ρ = sign(z) √((ν + 1) log(1 + z² / ν)),

which tends to z as ν grows. Only μ and σ are differenced, so the simulation behind them needs no gradient. The other
terms, which are usually just the priors, are differentiated twice by JAX.

A plate's members are independent, so one run moves the same coordinate of every member at once. The cost of a Jacobian
then does not grow with the number of latents in the plate (Curtis, Powell and Reid 1974).
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array
from numpyro import handlers

from .._episode.loop import _Steps
from .._episode.sites import Sites
from .._runtime.chunks import ChunkedMap
from .._runtime.programs import Program
from ._conditioning import Data
from ._densities import Factors
from ._problem import Problem
from ._scoring import Scorer

NORMAL_DF = 1e12


class Residuals(NamedTuple):
    """Each has a row for each member of the plate, and a column for each of its observed numbers."""

    error: np.ndarray
    scale: np.ndarray
    df: np.ndarray
    weight: np.ndarray

    @property
    def deviance(self) -> np.ndarray:
        z = self.error / self.scale
        return np.sign(z) * np.sqrt((self.df + 1) * np.log1p(z**2 / self.df))

    @property
    def slope(self) -> np.ndarray:
        """The derivative of the deviance with respect to the error."""
        ratio = (self.error / self.scale) ** 2 / self.df + 1e-30
        return np.sqrt((1 + 1 / self.df) * ratio / np.log1p(ratio)) / (1 + ratio) / self.scale

    @property
    def spread(self) -> np.ndarray:
        """z² for a normal distribution. For any of them, its mean is 1 if the scale is right."""
        squared = (self.error / self.scale) ** 2
        return (self.df + 1) * squared / (self.df + squared)


class Point(NamedTuple):
    """Unconstrained latents, and what the episode gave for them. `others` is the log density of the other terms."""

    free: np.ndarray
    residuals: Residuals
    others: float
    log_joint: float

    def cost(self, power: float) -> float:
        """The negative log density, less a constant, with the residuals' likelihood raised to a power."""
        terms = self.residuals.deviance**2 / 2 + np.log(self.residuals.scale)
        cost = power * np.sum(self.residuals.weight * terms) - self.others
        return float(cost) if np.isfinite(cost) else np.inf


class Jacobian(NamedTuple):
    """Of the deviance at a fixed scale, and of the log scale. Each is (members, directions, numbers)."""

    deviance: np.ndarray
    log_scale: np.ndarray

    def gradients(self, at: Residuals) -> np.ndarray:
        """Each member's gradient of the cost."""
        slopes = at.weight * at.deviance, at.weight * (1 - at.spread)
        return np.sum([np.einsum("mdn,mn->md", *pair) for pair in zip(self, slopes, strict=True)], axis=0)

    def curvatures(self, at: Residuals) -> np.ndarray:
        """Each member's Gauss–Newton matrix. The log scale's part is its Fisher information once the scale fits."""
        weights = at.weight, at.weight * (1 + at.spread) * at.df / (at.df + 3)
        return np.sum([(x * weight[:, None]) @ x.mT for x, weight in zip(self, weights, strict=True)], axis=0)


class LeastSquares:
    """The first `rows` steps of a problem, as a function of one unconstrained vector.

    Attributes:
        directions: (members, directions), the coordinate that each run moves for each member of the plate. The
            `shared` ones come first. Without a plate around all that is observed, there is one member.
    """

    def __init__(self, problem: Problem, rows: int) -> None:
        self._structure, self._rows = problem._structure, rows
        self._data = problem._data._replace(series=jax.tree.map(lambda x: x[:rows], problem._data.series))
        like = jax.eval_shape(self._draw, jax.random.key(0), self._data)
        blank, self._unflatten = ravel_pytree(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), like))
        self.dtype, self._members, self._axes = blank.dtype, *self._plate()

        shared, own, start = [np.zeros(0, int)], [np.zeros((self._members, 0), int)], 0
        for name, site in sorted(like.items()):
            indices, start = start + np.arange(site.size).reshape(site.shape), start + site.size
            if name in self._axes:
                own.append(np.moveaxis(indices, self._axes[name], 0).reshape(self._members, -1))
            else:
                shared.append(indices.ravel())
        self.shared = np.concatenate(shared)
        self.directions = np.hstack([np.tile(self.shared, (self._members, 1)), *own])
        self._runs = ChunkedMap(lambda sample, data: self._run(sample[0], sample[1], data))
        self._derivatives = Program(self._other_derivatives)

    def prior_draws(self, keys: Array) -> np.ndarray:
        draws = ChunkedMap(lambda key, data: ravel_pytree(self._draw(key, data))[0])(keys, self._data)
        return np.asarray(draws, float)

    def values(self, free: np.ndarray) -> dict[str, np.ndarray]:
        """The latents and the deterministic sites. The simulation is run only if one of those needs it."""
        outside, inside = self._structure.derived
        names = {site.name for site in (*outside, *inside)}

        def keep(scorer: Scorer) -> dict[str, Array]:
            return scorer.values | {name: value for name, value in scorer.derived.items() if name in names}

        def run(free: Array, data: Data) -> dict[str, Array]:
            return {name: value for part in self._parts(free, 0, data, keep) for name, value in part.items()}

        values: dict[str, np.ndarray] = ChunkedMap(run)(free.astype(self.dtype), self._data)
        return values

    def points(self, free: np.ndarray, seed: int = 0) -> list[Point]:
        """One for each row. The seed is that of any randomness that is not among the latents."""
        samples = free.astype(self.dtype), np.full(len(free), seed, np.int32)
        found = (np.asarray(part, float) for part in self._runs(samples, self._data, chunk=1))
        return [Point(x, Residuals(*parts), *rest) for x, parts, *rest in zip(free, *found, strict=True)]

    def jacobian(self, at: Point, steps: np.ndarray, central: bool) -> Jacobian:
        """By differences of `steps` in each coordinate. The slopes are for a unit of each coordinate."""
        moves, slope = np.zeros((self.directions.shape[1], len(steps))), at.residuals.slope
        np.put_along_axis(moves, self.directions.T, steps[self.directions.T], axis=1)
        ahead = self.points(at.free + moves)
        behind = self.points(at.free - moves) if central else [at] * len(moves)

        def both(point: Point) -> np.ndarray:
            moved = point.residuals
            if not np.array_equal(moved.df, at.residuals.df):
                raise ValueError("Laplace needs an observed StudentT's df to be fixed, not inferred: use SMC")
            return np.array([slope * moved.error, np.log(moved.scale)])

        changes = np.stack(
            [both(one) - both(other) for one, other in zip(ahead, behind, strict=True)], axis=2
        )
        slopes = changes / ((1 + central) * steps[self.directions][..., None])
        return Jacobian(*np.where(np.isfinite(slopes), slopes, 0))  # a run that diverged says nothing

    def other_derivatives(self, free: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and the Hessian of the cost's other terms."""
        gradient, hessian = self._derivatives(free.astype(self.dtype), self._data)
        return -np.asarray(gradient, float), -np.asarray(hessian, float)

    def _other_derivatives(self, free: Array, data: Data) -> tuple[Array, Array]:
        # The simulation is cut out first, since JAX would differentiate it even where its result is not used.
        traced = jax.make_jaxpr(lambda free: self._run(free, 0, data)[1])(free)
        needed, _ = dce_jaxpr(traced.jaxpr, [True], instantiate=True)
        gradient = jax.grad(lambda free: jax.core.eval_jaxpr(needed, traced.consts, free)[0])
        return gradient(free), jax.jacfwd(gradient)(free)

    def _run(self, free: Array, seed: Array | int, data: Data) -> tuple[Array, Any, Any]:
        """The residuals' four arrays, the log density of the other terms, and the whole log density."""

        def keep(scorer: Scorer) -> tuple[dict[str, Array], Array, Array]:
            found, others = {}, scorer.prior
            for site in scorer.observed:
                if (parts := _location_scale(site.fn, site.scale, site.value, site.seen)) is None:
                    others += site.log_prob
                else:
                    found[site.name] = parts
            return found, others, scorer.prior + scorer.likelihood

        sites, others, totals = zip(*self._parts(free, seed, data, keep), strict=True)
        columns = [
            jnp.moveaxis(parts, self._axes.get(name, 0), 0).reshape(self._members, -1, 4)
            for found in sites
            for name, parts in found.items()
        ]
        residuals = jnp.concatenate([jnp.zeros((self._members, 0, 4)), *columns], axis=1)
        return jnp.moveaxis(residuals, 2, 0), sum(map(jnp.sum, others)), sum(map(jnp.sum, totals))

    def _parts(self, free: Array, seed: Array | int, data: Data, keep: Callable[[Scorer], Any]) -> list[Any]:
        """What `keep` takes from the part before the rollout, and from its steps if it has any."""
        structure, latents, key = self._structure, self._unflatten(free), jax.random.key(seed)
        scorer, rollout = structure.start(data, latents, key, unconstrained=True)
        if rollout is None or not self._rows:
            return [keep(scorer)]
        _, steps = structure.steps(rollout, data, self._rows, latents, key, keep, unconstrained=True)
        return [keep(scorer), steps]

    def _draw(self, key: Array, data: Data) -> dict[str, Array]:
        return self._structure.draw(data, self._rows, key, attrgetter("free"), unconstrained=True)

    def _plate(self) -> tuple[int, dict[str, int]]:
        """The size of the largest plate around all the residuals, and its axis in each site that it holds."""
        model, given = self._structure.model, self._data.static | self._data.series
        axes: dict[tuple[int, str], dict[str, int]] = {}
        observed = set()

        def survey(arrays: list[Any]) -> None:
            with handlers.block(), handlers.seed(rng_seed=0), (found := Sites()):
                model.run(arrays)
            for name, site in found.sites.items():
                if site["type"] != "sample":
                    continue
                if name not in model.sites and not site["is_observed"]:
                    raise ValueError(
                        f"Laplace cannot score the substituted site {name!r}: observe it instead"
                    )
                is_observed = name in given or site["is_observed"]
                if is_observed and _location_scale(site["fn"], None, site["value"], None) is not None:
                    observed.add(name)
                for plate in site["cond_indep_stack"]:
                    axis = jnp.ndim(site["value"]) - site["fn"].event_dim + plate.dim
                    axes.setdefault((plate.size, plate.name), {})[name] = axis

        jax.eval_shape(survey, self._data.arrays)
        largest = max((plate for plate in axes if observed <= axes[plate].keys()), default=None)
        return (1, {}) if largest is None else (largest[0], axes[largest])


def _location_scale(fn: dist.Distribution, power: Any, value: Array, seen: Array | None) -> Array | None:
    """The fields of `Residuals` along a new last axis, or None if the distribution has no such form."""
    if isinstance(fn, _Steps):
        return jax.vmap(_location_scale)(fn.rows, fn.weights, value, seen)
    factors = Factors.of({"fn": fn, "scale": power, "kwargs": {"sample_shape": ()}}, value)
    base: Any = factors.base
    if not isinstance(base, dist.Normal | dist.StudentT | dist.Cauchy):
        return None
    df = NORMAL_DF if isinstance(base, dist.Normal) else getattr(base, "df", 1.0)
    given = value, base.loc, base.scale, df, *(1.0 if x is None else x for x in (factors.power, seen))
    value, loc, scale, df, power, seen = (jnp.broadcast_to(x, factors.shape) for x in given)
    counts = power * seen > 0
    parts = jnp.where(counts, value - loc, 0), jnp.where(counts, scale, 1), df, power * seen
    return jnp.stack(parts, axis=-1, dtype=float)
