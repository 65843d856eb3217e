"""Whether islands can be trusted: they must agree, and their best draws must explain the data."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.spatial.distance import cdist

from .._conditioning import Data
from ._cues import BodyFits, body_fits
from ._residuals import FALSE_ALARMS, Misfit, Surprise, surprises, worst_misfit
from ._sampler import Sampler
from ._state import State
from ._target import BASE, ROBUST

CLEAR_GAP = 10.0  # in log density, between a fit and a clearly better one
CLEAR_DISAGREEMENT = 1.6  # times what chance allows
SECOND_LOOKS = 0.1  # the most chance of one at a step that is fitted well
COARSE = 0.1  # of a coordinate's prior deviation
APART = 4.0  # of a population's own deviations, along some coordinate
SAMPLED = 128  # particles


class Statistics(NamedTuple):
    """What the checks need of one population.

    Attributes:
        coordinates: Of the static latents and the newest step, in units of their prior deviation.
        score: The particles' mean log density with heavy tails, so that one stray pixel does not decide it.
        surprises, bodies: Of the best particle. It has surprises for the static part and any newest step.
    """

    coordinates: Array
    log_densities: Array
    watched: Array
    score: Array
    surprises: list[dict[str, Surprise]]
    bodies: BodyFits


def statistics(sampler: Sampler, state: State, leader: State, data: Data) -> Statistics:
    """Its coordinates are in the leader's chart."""
    space, chart, densities = sampler.space, sampler.chart(leader), state.log_density()
    coordinates = (
        chart.coordinates(space, state.particles.point) / jnp.where(leader.spread, leader.spread, 1)[None]
    )
    watched = sampler.active(leader) & (chart.free(space) | space.discrete)
    score = state.particles.terms[..., [BASE, ROBUST]].sum(axis=(1, 2)).mean()
    best = jax.tree.map(lambda leaf: leaf[densities.argmax()], state.particles)
    scorers, current = sampler.target.scorers(best, state.time, data, state.key), space.age <= 0
    return Statistics(
        coordinates[:, current],
        densities,
        watched[current],
        jnp.where(state.impossible, -jnp.inf, score),
        list(map(surprises, scorers)),
        body_fits(scorers, state.cues),
    )


def is_new_mode(found: Statistics, known: list[Statistics]) -> bool:
    """Whether a population fits about as well as the best of some others, and has many particles far from them all."""
    if not found.score > max(each.score for each in known) - CLEAR_GAP:
        return False
    own = found.coordinates[:SAMPLED, found.watched]
    others = np.vstack([each.coordinates[:, found.watched] for each in known])
    scale = own.std(axis=0) + 1e-12
    gaps = cdist(own / scale, others / scale, "chebyshev").min(axis=1)
    return bool(np.mean(gaps > APART) > 0.25)


class Diagnosis(NamedTuple):
    """How the islands did at one step.

    Attributes:
        distances: For each coordinate and then the log density, the largest Kolmogorov–Smirnov distance between an
            island and the rest, over what chance allows.
        misfits: The worst of each island, if the noise cannot explain it.
        scores, bodies: Those of each island's `Statistics`.
        is_doubtful: Whether even the best fit is worth another look, though it may be no misfit.
    """

    distances: np.ndarray
    misfits: list[Misfit | None]
    scores: np.ndarray
    bodies: list[BodyFits]
    is_doubtful: bool

    @classmethod
    def of(cls, islands: list[list[Statistics]], time: int, length: int) -> Self:
        """Each island has one statistics for each time that its particles were drawn from."""
        latest = [stats[-1] for stats in islands]
        misfits = [_misfit(each, time, length) for each in latest]
        tables = [
            [np.column_stack([each.coordinates, each.log_densities]) for each in some] for some in islands
        ]
        values = np.nan_to_num(np.array(list(map(np.vstack, tables)), float), nan=-1e30, neginf=-1e30)
        gaps = np.ptp(values.mean(axis=1), axis=0)
        watched = np.append(latest[0].watched, gaps[-1] > 1)
        if all(misfits):  # the posterior of a wrong model is rough, and only where it lies means anything
            watched &= np.append(gaps[:-1] > COARSE, False)
        distances = watched * _distances(values) / np.clip(4.5 / np.sqrt(values.shape[1]), 0.15, 0.55)
        scores, bodies = np.array([each.score for each in latest]), [each.bodies for each in latest]
        return cls(distances, misfits, scores, bodies, _is_doubtful(latest[scores.argmax()]))

    @property
    def disagreement(self) -> float:
        return float(self.distances.max())

    @property
    def unfit(self) -> list[int]:
        """The islands that do not explain the data, or that disagree with one that explains it clearly better."""
        behind = (self.scores < self.scores.max() - CLEAR_GAP) & (self.disagreement >= CLEAR_DISAGREEMENT)
        return np.flatnonzero(behind | (self.scores == -np.inf) | list(map(bool, self.misfits))).tolist()

    @property
    def is_split(self) -> bool:
        """Whether they disagree beyond doubt, as when only some have found the fit."""
        behind = [index for index in self.unfit if self.scores[index] < self.scores.max() - CLEAR_GAP]
        return self.disagreement >= CLEAR_DISAGREEMENT or (bool(behind) and not all(self.misfits))

    @property
    def is_poor(self) -> bool:
        """Whether no island fits well."""
        return self.is_doubtful or len(self.unfit) == len(self.scores)

    def failed(self, final: bool) -> list[int]:
        """The islands to try again. Slight disagreement can wait for the last step, as later moves may mend it."""
        disagree = self.is_split or (final and self.disagreement >= 1)
        return self.unfit or (list(range(len(self.scores))) if disagree else [])


def _misfit(found: Statistics, time: int, length: int) -> Misfit | None:
    parts = list(zip((None, time - 1) if time else (None,), found.surprises, strict=False))
    tests = max(length, 1) * sum(len(sites) for _, sites in parts)
    misfits = [worst_misfit(name, step, each, tests) for step, sites in parts for name, each in sites.items()]
    return max((each for each in misfits if each.excess > 0), key=lambda each: each.excess, default=None)


def _is_doubtful(found: Statistics) -> bool:
    """A forgiving likelihood hides a lost body from the strict test, so this takes back half of its `redundancy`."""
    sites = (each._replace(weight=np.sqrt(each.weight)) for each in found.surprises[-1].values())
    return any(worst_misfit("", None, each, 1).excess > np.log(FALSE_ALARMS / SECOND_LOOKS) for each in sites)


def _distances(values: np.ndarray) -> np.ndarray:
    """For each column of (islands, particles, columns), the largest gap between an island's CDF and the others'."""
    islands, count, columns = values.shape
    pooled = values.reshape(-1, columns)
    order = pooled.argsort(axis=0)
    ends_tie = np.diff(np.take_along_axis(pooled, order, axis=0), axis=0, append=np.inf) > 0
    own = np.cumsum(order[None] // count == np.arange(islands)[:, None, None], axis=1) / count
    others = (own.sum(axis=0) - own) / (islands - 1)
    return (np.abs(own - others) * ends_tie).max(axis=(0, 1))
