"""From islands to a posterior, and what to say of it."""

import copy
from typing import Any

import jax
import numpy as np

from ..._geometry.symmetry import Symmetry
from .._posterior import InferenceError, Posterior
from .._problem import Problem
from .._weights import log_mean
from ._checks import CLEAR_GAP
from ._islands import Islands
from ._space import parameter_sites
from ._state import State

DRIFTED = 2.0  # the deviation of the islands' means, over that within an island

Rows = dict[str, np.ndarray]


def posterior_of(islands: Islands, problem: Problem, count: int, frozen: list[Rows] | None) -> Posterior:
    """`count` draws. It raises if the islands clearly disagree.

    Args:
        frozen: The steps that have left the window. With None they are left out, as is the state that a forecast needs.
    """
    sampler, states = islands.runner.sampler, islands.states
    points, derived = _pooled(
        [(state.particles.point, state.particles.derived[0]) for state in states], count
    )
    draws = sampler.space.static.batch_values(points) | sampler.target.static_derived.batch_values(derived)
    last, islands = None, copy.copy(islands)  # so that looking does not change what follows
    if islands.time:
        rows = [*(frozen or ()), window_rows(islands, range(min(islands.time, sampler.space.window)), count)]
        draws |= {name: np.concatenate([each[name] for each in rows], axis=1) for name in rows[0]}
    if islands.time and frozen is not None:
        last = _pooled([state.particles.latest for state in islands.predicted(problem._data)], count)

    log_evidence = log_mean(np.array([state.log_evidence for state in states], float))
    diagnostics = _diagnostics(islands, points)
    symmetries = _symmetries(islands, states[0])
    posterior = Posterior._of(problem, draws, log_evidence, diagnostics, _state=last, _symmetries=symmetries)
    if islands.diagnosis.is_split and not islands.lagged:
        raise InferenceError(" ".join(diagnostics["warnings"]), posterior)
    return posterior


def window_rows(islands: Islands, ages: range, count: int) -> Rows:
    """The sites of some of the window's steps, in the order of time."""
    sampler, states = islands.runner.sampler, islands.states
    points, derived = _pooled(
        [(state.particles.point, state.particles.derived[1]) for state in states], count
    )
    rows, derived = (np.asarray(each)[:, ages[::-1]] for each in (sampler.space.split(points)[1], derived))
    return sampler.space.step.batch_values(rows) | sampler.target.step_derived.batch_values(derived)


def _pooled(parts: list[Any], count: int) -> Any:
    """The populations' particles in turn, thinned evenly."""

    def pool(*leaves: Any) -> np.ndarray:
        return np.concatenate(leaves)[np.arange(count) * sum(map(len, leaves)) // count]

    return jax.tree.map(pool, *parts)


def _symmetries(islands: Islands, state: State) -> dict[str, list[Symmetry]]:
    """Of the body that each pose places."""
    space, seen = islands.runner.sampler.space, jax.device_get(state.cues)
    found = (
        Symmetry(tuple(map(tuple, np.unique(turns, axis=0).tolist())), int(spins))
        for turns, spins in zip(seen.turns, seen.spins, strict=True)
    )
    sites = [*space.static.of_kind("pose"), *(space.step.of_kind("pose") if space.window else ())]
    return {site.name: [next(found) for _ in range(site.size // 7)] for site, _ in sites}


def _diagnostics(islands: Islands, points: np.ndarray) -> dict[str, Any]:
    space, count = islands.runner.sampler.space, len(points)
    counts = jax.device_get([island[-1].counts for island in islands.islands])
    sites = parameter_sites(space.static.sites) if islands.time > space.window else space.static.sites
    columns = [space.static.indices[site.name].ravel() for site in sites if site.kind != "discrete"]
    columns.append(np.flatnonzero((space.age == 0) & space.real))
    varies = np.asarray(islands.islands[0][-1].spread) > 0
    distinct = min(
        (len(np.unique(points[:, at], axis=0)) for at in columns if varies[at].any()), default=count
    )
    effective = count * np.mean([each.least_effective for each in counts]) / islands.runner.sampler.count
    warnings = [*_misfit(islands), *_disagreement(islands), *_drifted(islands)]
    if distinct < 0.1 * count or (effective < 0.02 * count and not warnings):
        warnings.append(
            f"SMC collapsed: a site has {distinct} distinct values among {count} particles, and at worst "
            f"{effective:.0f} were effective. The posterior's spread is too small. Use more particles "
            "or moves, a longer lag, or a likelihood that allows for more error."
        )
    moved = [float(each.acceptance) for each in counts if each.sweeps]
    searched = {name: guide.best() for name, guide in islands.guides.items() if name in space.static.indices}
    return {
        "method": "SMC",
        "particles": count,
        "islands": islands.plan.islands,
        "effective_size": float(effective),
        "distinct": distinct,
        "acceptance": sum(moved) / len(moved) if moved else None,
        "stages": max(int(each.stages) for each in counts),
        "moves": max(int(each.sweeps) for each in counts),
        "disagreement": islands.diagnosis.disagreement,
        "retries": islands.retries,
        "simulated_steps": islands.simulated_steps,
        **({"searched": searched} if searched else {}),
        "warnings": warnings,
    }


def _disagreement(islands: Islands) -> list[str]:
    diagnosis = islands.diagnosis
    if islands.lagged or (diagnosis.disagreement < 1 and not diagnosis.is_split):
        return []
    about = "how well the data can be explained"
    if diagnosis.distances[:-1].max() >= 1:
        about = islands.runner.sampler.space.name(int(diagnosis.distances[:-1].argmax()))
    return [
        f"SMC's {islands.plan.islands} islands disagree about {about} after {islands.retries} retries, so this "
        "posterior may be wrong. Use more particles or retries, a proposal, or a likelihood that allows for more error."
    ]


def _drifted(islands: Islands) -> list[str]:
    """With a lag, islands learn static parameters apart, and too few moves leave each sure of its own value."""
    space = islands.runner.sampler.space
    if not islands.runner.sampler.target.learns:
        return []
    values = np.array([island[-1].particles.point for island in islands.islands])[..., space.parameters]
    apart = values.mean(axis=1).var(axis=0, ddof=1) > DRIFTED**2 * values.var(axis=1).mean(axis=0) + 1e-30
    return [
        f"SMC's islands have drifted apart in {space.name(int(at))}, so its spread is probably too small. "
        "Use more moves or particles, or a shorter lag."
        for at in np.flatnonzero(space.parameters)[apart][:1]
    ]


def _misfit(islands: Islands) -> list[str]:
    # A later step may have led the moves to a better fit of an earlier one.
    misfits = [misfit for misfit, then in islands.misfits if not islands.fit(misfit.step) > then + CLEAR_GAP]
    if not misfits:
        return []
    frames = sorted({misfit.step for misfit in misfits if misfit.step is not None})
    more = f" {len(frames)} frames fit poorly, from frame {frames[0]} on." if len(frames) > 1 else ""
    return [
        f"The model does not explain {max(misfits, key=lambda misfit: misfit.excess)}, which is more than its noise "
        f"allows.{more} Something may be left out of it or be the wrong size, or the noise may be set too low."
    ]
