"""Exact enumeration: score every point of a grid over the latents.

Each number in a latent site is one axis. A discrete one takes every whole value between its bounds. A continuous one
is cut into equal cells, and a cell is scored at its centre θ. That is the midpoint rule, so with V as a cell's volume,

    p(cell | y) = p(θ, y) V / p(y),    p(y) = Σ p(θ, y) V.

The result is exact for discrete latents. For continuous ones its error falls with the square of a cell's width.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import constraints

from .._runtime import checks
from .._runtime.host_errors import original_errors
from .._runtime.programs import compiled, signature
from .._runtime.threads import default_devices, map_in_order, worker_count
from ._conditioning import Data, Structure
from ._posterior import Posterior, numpy_generator
from ._probes import keyed, keys_used
from ._problem import Problem
from ._progress import bar
from ._scoring import PRNG_KEY, Scorer
from ._sites import Site
from ._weights import log_mean, or_impossible

MAX_POINTS = 2**24
CELLS = 64
KINDS = ("discrete", "real", "bounded", "circular", "positive", "nonnegative", "unit_interval")
CHUNK_NUMBERS, CHUNK_POINTS = 2**19, 2**12  # the most observed numbers of one step, and points, in one call
LEAST_ROWS = 16
# Neighbouring cells of a normal posterior have a correlation of exp(-1 / 4σ²), with σ in cells. This is σ = 0.7.
LEAST_CORRELATION = 0.6
MOST_AT_EDGE = 0.01  # of the greatest marginal probability

Bound = float | Sequence[float]
Latents = dict[str, Any]


@dataclass(frozen=True)
class Grid:
    """Enumeration, for a few latents. It finds every mode, needs no gradients, and gives the evidence.

    A draw is a cell, chosen by its probability, and then a uniform point in that cell.

    Attributes:
        cells: How many along each continuous axis: one number, or numbers by site. A site left out has 64.
        bounds: The least and greatest value by site, each a number or an array of the site's shape. By default they
            are those of its support, which must then be finite and must not depend on another latent.
        samples: How many draws to give.
    """

    cells: int | Mapping[str, int] = CELLS
    _: KW_ONLY
    bounds: Mapping[str, tuple[Bound, Bound]] | None = None
    samples: int = 4096

    def __post_init__(self) -> None:
        checks.count("samples", self.samples, MAX_POINTS)
        for cells in self.cells.values() if isinstance(self.cells, Mapping) else [self.cells]:
            checks.count("cells", cells, MAX_POINTS)
        if not isinstance(self.bounds, Mapping | None):
            raise TypeError(f"bounds must be a dict of (low, high) by site name, not {self.bounds!r}")

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        """Solve a problem. `infer` calls this."""
        rng = numpy_generator(key)
        _check_sites(problem)
        _check_no_noise(problem)
        axes = self._axes(problem)
        size = _checked_size(axes)
        latents_at = partial(_latents_at, problem._latents, axes)

        log_joint = or_impossible(_log_joint(problem, latents_at, size))
        if not np.isfinite(log_joint.max()):
            raise ValueError(
                "what is observed is impossible, or gives NaN or an infinite density, on this grid. Check that the "
                "values lie in their supports. In images, allow for outliers, as in DepthNoise(..., outliers=0.01)."
            )
        log_evidence = log_mean(log_joint) + sum(math.log(axis.cells * axis.width) for axis in axes)
        chances = np.exp(log_joint - log_joint.max())
        chances /= chances.sum()

        # Systematic resampling gives each cell its share of the draws, to within one.
        levels = (rng.random() + rng.permutation(self.samples)) / self.samples
        totals = np.cumsum(chances)
        draws = latents_at(np.searchsorted(totals / totals[-1], levels, side="right"), rng)
        diagnostics = {"method": "Grid", "points": size, "warnings": _warnings(axes, chances)}
        return Posterior._of(problem, draws | _derived(problem, draws), log_evidence, diagnostics)

    def _axes(self, problem: Problem) -> list["Axis"]:
        sites, given = {site.name: site for site in problem._latents}, self.bounds or {}
        cells = self.cells if isinstance(self.cells, Mapping) else dict.fromkeys(sites, self.cells)
        for option, values in {"cells": cells, "bounds": given}.items():
            for name in sorted(values.keys() - sites.keys()):
                raise ValueError(
                    f"{option} names {name!r}, which is not a latent. {checks.choices(name, sites)}"
                )
        supports, axes = _supports(problem), []
        for name, site in sites.items():
            least, most = supports[name]
            low, high = _checked_bounds(site, given[name]) if name in given else (least, most)
            low, high = np.maximum(low, least), np.minimum(high, most)
            if not np.isfinite([low, high]).all():
                raise ValueError(
                    f"the support of {name!r} is unbounded or depends on another latent, so Grid needs to be told "
                    f"where to look: give it bounds={{{name!r}: (low, high)}}"
                )
            if site.kind == "discrete":
                low, high = np.ceil(low), np.floor(high) + 1
                counts, most = high - low, most + 1
            else:
                counts = np.full(site.shape, cells.get(name, CELLS))
            if (low >= high).any():
                raise ValueError(f"the bounds of {name!r} hold no part of its support")
            for at in np.ndindex(site.shape):
                cut = bool(low[at] > least[at]), bool(high[at] < most[at])
                axes.append(Axis(site, low[at], (high[at] - low[at]) / counts[at], int(counts[at]), cut))
        return axes


class Axis(NamedTuple):
    """One number of a site. `cut` says whether the support goes on below the first cell, and above the last."""

    site: Site
    low: float
    width: float
    cells: int
    cut: tuple[bool, bool]


def _check_sites(problem: Problem) -> None:
    if not problem._latents:
        raise ValueError("every site is observed, so there is nothing to infer")
    for site in problem._latents:
        if site.kind not in KINDS:
            raise ValueError(
                f"Grid enumerates numbers that each lie in an interval, but the support of {site.name!r} is of the "
                f"kind {site.kind!r}. Build it from such numbers, observe it, or use SMC."
            )


def _check_no_noise(problem: Problem) -> None:
    structure, data, rows = problem._structure, problem._data, problem.steps
    has_gaps = any(each.seen is not None for each in (data.static | data.series).values())
    if (structure.hidden or has_gaps) and any(
        problem._needs_key(term, rows) for term in ("prior", "likelihood")
    ):
        others = structure.model.sites.keys() - {site.name for site in problem._latents}
        names = ", ".join(map(repr, keyed(structure, data, rows, [*sorted(others), PRNG_KEY])))
        raise ValueError(
            f"the density depends on randomness that is neither observed nor among the latents, in {names}. "
            "Grid cannot integrate that out: use SMC."
        )


def _checked_bounds(site: Site, given: Any) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.broadcast_to(np.asarray(end, float), site.shape) for end in given)
    except (TypeError, ValueError):
        low = high = np.array(np.nan)
    if not (low <= high).all():
        raise ValueError(
            f"the bounds of {site.name!r} must be a low and then a high, each a number or an array of shape "
            f"{site.shape}, not {given!r}"
        )
    return low, high


def _checked_size(axes: Sequence[Axis]) -> int:
    if (size := math.prod(axis.cells for axis in axes)) <= MAX_POINTS:
        return size
    digits = {axis.site.name: 0.0 for axis in axes}
    for axis in axes:
        digits[axis.site.name] += math.log10(axis.cells)
    factors = " times ".join(f"10^{power:.1f} for {name!r}" for name, power in digits.items())
    raise ValueError(
        f"a grid may have {MAX_POINTS:,} points at most, but this has {factors}. Use fewer cells, or SMC."
    )


def _supports(problem: Problem) -> dict[str, np.ndarray]:
    """Each latent's least and greatest values. One that is absent, or depends on other latents, is infinite."""
    structure = problem._structure
    rows = problem.steps if structure.per_step else 0
    data = problem._data if rows else problem._data._replace(series={})

    def of_scorer(scorer: Scorer) -> dict[str, list[Array]]:
        return {
            name: _ends(support, jnp.shape(scorer.values[name])) for name, support in scorer.supports.items()
        }

    @jax.jit
    def at_draw(key: Array, data: Data) -> dict[str, list[Array]]:
        return structure.draw(data, rows, key, of_scorer)

    def fixed_end(name: str, side: int, data: Data) -> Array:
        end = at_draw(jax.random.key(0), data)[name][side]
        varies = keys_used(lambda keys, data: at_draw(keys["draw"], data)[name][side], ["draw"], data)
        return jnp.full_like(end, (-np.inf, np.inf)[side]) if varies else end

    def supports(data: Data) -> dict[str, list[Array]]:
        return {site.name: [fixed_end(site.name, side, data) for side in (0, 1)] for site in problem._latents}

    return {name: np.array(ends, float) for name, ends in _program(structure, supports, data)(data).items()}


def _ends(support: Any, shape: tuple[int, ...]) -> list[Array]:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    low, high = (0, 1) if support is constraints.boolean else (-np.inf, np.inf)
    ends = getattr(support, "lower_bound", low), getattr(support, "upper_bound", high)
    return [jnp.broadcast_to(jnp.asarray(end, float), shape) for end in ends]


def _latents_at(
    sites: Sequence[Site], axes: Sequence[Axis], indices: np.ndarray, rng: np.random.Generator | None = None
) -> Latents:
    """The centres of some cells, or with `rng` a uniform point in each. The first axis changes fastest."""
    columns: dict[str, list[np.ndarray]] = {site.name: [] for site in sites}
    for site, low, width, count, _ in axes:
        indices, cell = np.divmod(indices, count)
        within = 0 if site.kind == "discrete" else 0.5 if rng is None else rng.random(len(cell))
        columns[site.name].append(low + width * (cell + within))
    return {
        site.name: np.transpose(columns[site.name]).reshape(len(indices), *site.shape).astype(site.dtype)
        for site in sites
    }


def _log_joint(problem: Problem, latents_at: Callable[[np.ndarray], Latents], size: int) -> np.ndarray:
    structure, data = problem._structure, problem._data
    if not structure.per_step:
        # The number of steps is traced and their rows are padded, so that one more frame seldom compiles anew.
        extra = max(LEAST_ROWS, 2 ** math.ceil(math.log2(max(problem.steps, 1)))) - problem.steps
        series = jax.tree.map(
            lambda rows: np.pad(rows, [(0, extra)] + [(0, 0)] * (rows.ndim - 1)), data.series
        )
        data = data._replace(series=series)

    def log_joint(latents: Latents, data: Data, steps: Array) -> Array:
        key = jax.random.key(0)  # for gaps, on which the density does not depend
        scorer, rollout = structure.start(data, latents, key)
        if rollout is None or not problem.steps:
            return scorer.prior + scorer.likelihood
        per_step = {site.name: latents[site.name] for site in structure.per_step}

        def step(t: Array, so_far: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            values, row = jax.tree.map(lambda rows: rows[t], (per_step, data.series))
            scorer, state = structure.step(rollout, so_far[1], t, values, row, key)
            return so_far[0] + scorer.prior + scorer.likelihood, state

        first = scorer.prior + scorer.likelihood, structure.model.state(rollout.carry)
        return jax.lax.fori_loop(0, steps, step, first)[0]

    steps = jnp.asarray(problem.steps) if problem.steps else None
    with bar("Grid") as report:
        pieces = []
        for piece in _in_chunks(problem, log_joint, latents_at, size, data, steps):
            pieces.append(piece)
            report(len(pieces) * len(piece) / size, f"{size:,} points")
    return np.concatenate(pieces, dtype=float)[:size]


def _derived(problem: Problem, draws: Latents) -> Latents:
    """The deterministic sites of each draw."""
    structure, count = problem._structure, len(next(iter(draws.values())))
    outside, inside = structure.derived
    if not outside and not (inside and problem.steps):
        return {}

    def values(sites: list[Site], scorer: Scorer) -> Latents:
        return {site.name: scorer.derived[site.name] for site in sites}

    def derived(latents: Latents, data: Data) -> Latents:
        key = jax.random.key(0)
        scorer, rollout = structure.start(data, latents, key)
        if rollout is None or not problem.steps:
            return values(outside, scorer)
        rows = structure.steps(rollout, data, problem.steps, latents, key, partial(values, inside))[1]
        return values(outside, scorer) | rows

    def latents_at(indices: np.ndarray) -> Latents:
        return {name: each[indices] for name, each in draws.items()}

    pieces = _in_chunks(problem, derived, latents_at, count, problem._data)
    return jax.tree.map(lambda *leaves: np.concatenate(leaves)[:count], *pieces)


def _in_chunks(
    problem: Problem,
    fn: Callable[..., Any],
    latents_at: Callable[[np.ndarray], Latents],
    size: int,
    *shared: Any,
) -> Iterator[Any]:
    """`fn(latents, *shared)` for the indices below `size`, on every core. The last chunk is padded."""
    static, series = problem._data.static.values(), problem._data.series.values()
    numbers = sum(each.value.size for each in static) + sum(each.value[0].size for each in series)
    chunk = min(2 ** int(math.log2(max(1, CHUNK_NUMBERS / max(numbers, 1)))), CHUNK_POINTS)
    batch, shared = jax.vmap(fn, (0, *[None] * len(shared))), jax.device_put(shared)
    program = _program(problem._structure, batch, latents_at(np.zeros(chunk, int)), *shared)

    def run(start: int) -> Any:
        with original_errors():
            return jax.device_get(
                program(latents_at(np.minimum(start + np.arange(chunk), size - 1)), *shared)
            )

    return map_in_order(run, range(0, size, chunk), worker_count(default_devices()[:1]))


def _program(structure: Structure, fn: Callable[..., Any], *args: Any) -> Any:
    return structure.cached("grid", fn.__name__, signature(args), build=lambda: compiled(jax.jit(fn), args))


def _warnings(axes: Sequence[Axis], chances: np.ndarray) -> list[str]:
    found, stride = [], 1
    for site, _, _, count, cut in axes:
        along, stride = chances.reshape(-1, count, stride), stride * count
        marginal = along.sum(axis=(0, 2))
        if marginal[[0, -1]].max(where=cut, initial=0) > MOST_AT_EDGE * marginal.max():
            found.append(
                f"The posterior of {site.name!r} reaches the grid's bounds, and is cut off. Widen them."
            )
        correlation = (along[:, 1:] * along[:, :-1]).sum() / (along**2).sum()
        if site.kind != "discrete" and correlation < LEAST_CORRELATION:
            found.append(
                f"The grid is too coarse for {site.name!r}: its posterior is narrower than a cell, so the spread and "
                "log_evidence are not accurate. Use more cells, or narrower bounds."
            )
    return list(dict.fromkeys(found))
