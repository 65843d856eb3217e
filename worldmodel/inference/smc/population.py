"""The host's half of SMC: weights, temperatures and resampling, in NumPy.

The target at any moment is the joint density of everything so far, except that the newest evidence counts only
to the power `beta`, which goes from 0 to 1. That evidence is the likelihood of the newest observations, times the
prior over the proposal for any latents that were proposed with them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from ...batching._arguments import Constant
from .._conditioning import Data, Observations
from .._posterior import Posterior, numpy_generator
from .._problem import Problem
from .._scoring import Observation
from .._weights import effective_size, largest_rise, log_mean, or_impossible, resample
from .moves import Mover
from .replay import DERIVED, EXCESS, LIKELIHOOD, PRIOR, Packed, Particle, Plan, Programs, Replayed, Span
from .space import SEEDS, Space

DISTINCT_SHARE = 0.7  # with fewer distinct particles than this, they are moved
START_FACTOR = 8  # on the moves allowed before a fixed lag freezes the episode's start for good
MAX_STAGES = 100  # for one step
CHUNK_NUMBERS = 2**18  # observed numbers in one step of one chunk, which keeps its images in cache


Normal = tuple[np.ndarray, np.ndarray]  # each coordinate's mean and deviation


@dataclass(frozen=True)
class Settings:
    """The attributes of `SMC`."""

    particles: int | None
    moves: int
    lag: int | None
    proposal: Any
    step_proposal: Any


class Cloud(NamedTuple):
    """All particles. Every array's first axis is the particle.

    Attributes:
        anchor: The state before the window's first step, once that is not the episode's first.
        replayed: The terms that the particles' latents give, and the state before the window's last step.
        family: Equal for particles that are copies of each other.
    """

    static: np.ndarray
    anchor: Packed
    replayed: Replayed
    family: np.ndarray


class Population:
    """Particles that take in a problem's steps one by one, with room to replay `capacity` of them."""

    def __init__(self, problem: Problem, settings: Settings, key: Array, capacity: int) -> None:
        structure = problem._structure
        self._problem, self._settings, self._rng = problem, settings, numpy_generator(key)
        self._key = np.asarray(jax.random.key_data(key))
        proposals = settings.proposal, settings.step_proposal
        self._programs: Programs = structure.program(
            "smc", *map(Constant, proposals), build=lambda: Programs(structure, *proposals)
        )
        self._capacity = min(capacity, settings.lag or capacity)
        self.series = jax.tree.map(
            lambda rows: np.zeros((self._capacity, *rows.shape[1:]), rows.dtype), problem._data.series
        )
        self._shown = problem._data.static | problem._data.series if settings.proposal is not None else {}

        numbers = sum(seen.value.size for seen in problem._data.static.values())
        numbers += sum(structure.model.within[name].size for name in self.series)
        self._count = settings.particles or (
            256 if numbers >= 256 else 1024 if structure.model.looped else 8192
        )
        per_core = 2 ** int(math.log2(max(1, CHUNK_NUMBERS / max(numbers, 1))))
        # With a window of one step, moves run no physics. A chunk's worth then takes less time than sharing it out.
        is_light = self._capacity == 1 and self._count <= per_core
        self._chunking = {"chunk": self._count} if is_light else {"per_core": per_core}

        self._mover, self._space = Mover(self._rng), lru_cache(8)(Space)
        self.time = self._filled = 0  # steps taken in, and how many of them are in the window
        self._frozen: list[tuple[np.ndarray, ...]] = []  # the rows that have left the window, and their terms
        self._summaries: list[Normal] = []  # of the static latents, after each row in the window
        self._summary: Normal | None = None  # and before its first
        self._last_state: tuple[int, Packed] = 0, {}  # and the time that it is of
        self._log_evidence, self._stages, self._least_effective = 0.0, 0, float(self._count)

    def begin(self, ahead: int) -> None:
        """Draw the static latents, and take in what is observed outside the rollout.

        A proposal has seen all the frames, so tempering from it to the first frame alone would waste it. If steps
        have no latents of their own, the first `ahead` of them are taken in at once.
        """
        programs = self._programs
        static = self._map(programs.draw, self._seeds(), self._plan(0, 0))
        rows = np.zeros((self._count, self._capacity, programs.step.size + 1), static.dtype)
        anchor = programs.blank_states(self._count) if self._capacity else {}
        if self._settings.proposal is not None and not programs.step.size and ahead <= self._capacity:
            self.series = self._problem._data.series if ahead else self.series
            self.time = self._filled = ahead
            rows[:, :ahead, -1] = self._seeds(ahead)
        replayed = self._map(programs.replay, Particle(static, rows, anchor), self._plan(0, self._filled))
        self._cloud = Cloud(static, anchor, replayed, np.arange(self._count))
        self._static_spread = self._space(programs.static).spread(static)
        self._step_spread = np.zeros(rows.shape[-1])
        self._temper(newest=0, with_static=True)

    def advance(self, row: Observations) -> None:
        """Take in one more step."""
        state = self._state()
        if self._filled == self._capacity:
            self._slide(state)
        self._store(row)
        cloud, index = self._cloud, self._filled
        cloud.replayed.rows[:, index, -1] = self._seeds()
        plan = self._plan(index, index + 1, resume=self.time > 0, extend=True)
        new = self._map(self._programs.replay, Particle(cloud.static, cloud.replayed.rows, state), plan)
        new.row_terms[:, :index] = cloud.replayed.row_terms[:, :index]
        self._cloud = cloud._replace(replayed=new)
        self._step_spread = self._space(self._programs.step).spread(new.rows[:, index])
        self.time, self._filled = self.time + 1, index + 1
        self._temper(newest=index, with_static=False)
        if self._settings.lag is not None:
            self._summaries.append((self._cloud.static.mean(axis=0), self._static_spread_now()))

    def posterior(self) -> Posterior:
        cloud, programs = self._cloud, self._programs
        draws = programs.static.batch_values(cloud.static)
        draws |= programs.static_derived.batch_values(cloud.replayed.static_terms[:, DERIVED:])
        if self.time:
            window = cloud.replayed.rows[:, : self._filled], cloud.replayed.row_terms[:, : self._filled]
            rows, terms = (np.concatenate(parts, axis=1) for parts in zip(*self._frozen, window, strict=True))
            draws |= programs.step.batch_values(rows)
            draws |= programs.step_derived.batch_values(terms[..., DERIVED:])
        state = programs.unpack(self._state()) if self.time else None
        problem = replace(self._problem, steps=self.time)
        return Posterior._of(problem, draws, self._log_evidence, self._diagnostics(), _state=state)

    def _temper(self, newest: int, with_static: bool) -> None:
        """Raise `beta` to 1 on the evidence of the rows from `newest` on."""

        def evidence(replayed: Replayed) -> np.ndarray:
            terms = replayed.row_terms[:, newest : self._filled, :DERIVED].sum(axis=1, dtype=float)
            terms += replayed.static_terms[:, :DERIVED] if with_static else 0
            return or_impossible(terms[:, LIKELIHOOD] + terms[:, EXCESS])

        like = Particle(self._cloud.static, self._cloud.replayed.rows, self._cloud.anchor)
        replay = self._programs.replay.prepared(like, self._plan(0, self._filled), **self._chunking)
        beta = 0.0
        for stage in range(MAX_STAGES):
            gains = evidence(self._cloud.replayed)
            if not np.isfinite(gains).any():
                raise ValueError(
                    f"what is observed {'at first' if with_static else f'at step {self.time - 1}'} is impossible, or "
                    "gives NaN, for every particle. Check the values, and that every scale is positive. If they are "
                    "images, allow for some outliers, as in DepthNoise(..., outliers=0.01)."
                )
            if not np.ptp(gains):
                self._log_evidence += (1 - beta) * gains[0]
                return
            rise = 1 - beta if stage == MAX_STAGES - 1 else largest_rise(gains, 1 - beta)
            beta = 1.0 if rise == 1 - beta else beta + rise
            self._resample(rise * gains)
            if len(np.unique(self._cloud.family)) < DISTINCT_SHARE * self._count:
                self._move(replay, evidence, withheld=1 - beta)
            if beta == 1:
                return

    def _resample(self, log_weights: np.ndarray) -> None:
        self._log_evidence += log_mean(log_weights)
        self._least_effective = min(self._least_effective, effective_size(log_weights))
        self._stages += 1
        self._cloud = jax.tree.map(itemgetter(resample(log_weights, self._rng)), self._cloud)

    def _move(
        self,
        replay: Callable[[Particle], Replayed],
        evidence: Callable[[Replayed], np.ndarray],
        withheld: float,
    ) -> None:
        """Metropolis moves on the joint density, less the share of the newest evidence that is `withheld`."""
        cloud, filled, programs = self._cloud, self._filled, self._programs
        width = cloud.static.shape[1]

        def log_target(static: np.ndarray, replayed: Replayed) -> np.ndarray:
            terms = replayed.row_terms[:, :filled, :DERIVED].sum(axis=1, dtype=float)
            terms += self._static_terms(static, replayed)
            held_back = withheld * evidence(replayed) if withheld else 0
            with np.errstate(invalid="ignore"):
                return or_impossible(terms[:, PRIOR] + terms[:, LIKELIHOOD] - held_back)

        def evaluate(vectors: np.ndarray) -> tuple[np.ndarray, Replayed]:
            static, rows = vectors[:, :width], cloud.replayed.rows.copy()
            rows[:, :filled] = vectors[:, width:].reshape(rows[:, :filled].shape)
            replayed = replay(Particle(static, rows, cloud.anchor))
            return log_target(static, replayed), replayed

        gaps = any(seen.seen is not None for seen in (self._problem._data.static | self.series).values())
        seeds_matter = self._problem._structure.hidden or gaps
        space = self._space(
            programs.static, programs.step, filled, seeds_matter=seeds_matter, slid=self._summary is not None
        )
        vectors = np.concatenate(
            [cloud.static, cloud.replayed.rows[:, :filled].reshape(self._count, -1)], axis=1
        )
        spread = np.concatenate([self._static_spread, np.tile(self._step_spread, filled)])
        current = log_target(cloud.static, cloud.replayed), cloud.replayed
        most = self._settings.moves
        if self._settings.lag is not None and self._summary is None:
            most *= START_FACTOR
        vectors, replayed, moved = self._mover.run(space, spread, vectors, current, evaluate, most)
        family = np.where(moved, cloud.family.max() + 1 + np.arange(self._count), cloud.family)
        self._cloud = Cloud(vectors[:, :width], cloud.anchor, replayed, family)

    def _static_terms(self, static: np.ndarray, replayed: Replayed) -> np.ndarray:
        """Once steps have left the window, a normal distribution stands in for them and for the prior."""
        if self._summary is None:
            return replayed.static_terms[:, :DERIVED]
        mean, spread = self._summary
        distances = np.where(spread > 0, (static - mean) / np.where(spread > 0, spread, 1), 0)
        terms = np.zeros((self._count, DERIVED))
        terms[:, PRIOR] = np.where(
            np.isfinite(replayed.static_terms[:, PRIOR]), -(distances**2).sum(axis=1) / 2, -np.inf
        )
        return terms

    def _static_spread_now(self) -> np.ndarray:
        free = self._space(self._programs.static, slid=True).real
        return np.where(free, self._cloud.static.std(axis=0, dtype=float), 0)

    def _state(self) -> Packed:
        """After the last step."""
        cloud = self._cloud
        if not self._filled:
            return cloud.replayed.state
        if self._last_state[0] == self.time:
            return self._last_state[1]
        plan = self._plan(self._filled - 1, self._filled, resume=True, finish=True)
        particles = Particle(cloud.static, cloud.replayed.rows, cloud.replayed.state)
        self._last_state = self.time, self._map(self._programs.replay, particles, plan).state
        return self._last_state[1]

    def _slide(self, state: Packed) -> None:
        """Freeze the window's first step, to make room."""
        cloud = self._cloud
        rows, row_terms = cloud.replayed.rows, cloud.replayed.row_terms
        anchor = state if self._capacity == 1 else cloud.replayed.state
        if self._capacity > 2:
            plan = self._plan(0, 1, finish=True)
            anchor = self._map(self._programs.replay, Particle(cloud.static, rows, cloud.anchor), plan).state
        self._frozen.append((rows[:, :1].copy(), row_terms[:, :1].copy()))
        replayed = cloud.replayed._replace(
            rows=np.roll(rows, -1, axis=1), row_terms=np.roll(row_terms, -1, axis=1)
        )
        self._cloud = cloud._replace(anchor=anchor, replayed=replayed)
        self.series = jax.tree.map(lambda series: np.roll(series, -1, axis=0), self.series)
        self._summary = self._summaries.pop(0)
        self._filled -= 1

    def _store(self, row: Observations) -> None:
        for name, (values, seen) in self.series.items():
            value, was_seen = row.get(name, Observation(0, False))
            if seen is None and was_seen is not None:
                self.series[name] = Observation(values, seen := np.ones(values.shape, bool))
            values[self._filled] = value
            if seen is not None:
                seen[self._filled] = True if was_seen is None else was_seen

    def _plan(self, first: int, last: int, **how: bool) -> Plan:
        data = Data(self._problem._data.arrays, self._problem._data.static, self.series)
        time = self.time - self._filled
        span = Span(time, first, last, resume=time > 0)._replace(**how)
        return Plan(data, self._shown, self._key, np.array(span, np.int32))

    def _map(self, program: Any, particles: Any, plan: Plan) -> Any:
        return program(particles, plan, **self._chunking)

    def _seeds(self, *shape: int) -> np.ndarray:
        return self._rng.integers(SEEDS, size=(self._count, *shape)).astype(np.float32)

    def _diagnostics(self) -> dict[str, Any]:
        cloud, layout = self._cloud, self._programs.static
        frozen = ("discrete",) if self._summary is None else ("discrete", "pose")
        continuous = [layout.indices[site.name] for site in layout.sites if site.kind not in frozen]
        counts = [len(np.unique(cloud.static[:, at.ravel()], axis=0)) for at in continuous]
        if any(site.kind != "discrete" for site in self._programs.step.sites) and self._filled:
            counts.append(len(np.unique(cloud.replayed.rows[:, self._filled - 1, :-1], axis=0)))
        distinct = min(counts, default=len(np.unique(cloud.family)))
        acceptance, warnings = self._mover.acceptance, []
        if distinct < 0.1 * self._count or self._least_effective < 0.02 * self._count:
            warnings.append(
                f"SMC collapsed: a site has {distinct} distinct values among {self._count} particles, and at worst "
                f"{self._least_effective:.0f} were effective. The posterior's spread is too small. Use more particles "
                "or moves, a longer lag, or a likelihood that allows for more error."
            )
        if acceptance is not None and acceptance < 0.02:
            warnings.append(
                f"SMC froze: only {acceptance:.1%} of its last moves were accepted, so its particles are not exploring."
            )
        return {
            "method": "SMC",
            "particles": self._count,
            "effective_size": self._least_effective,
            "distinct": distinct,
            "acceptance": acceptance,
            "stages": self._stages,
            "moves": self._mover.sweeps,
            "warnings": warnings,
        }
