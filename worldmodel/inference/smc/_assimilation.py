"""Take one step of the episode into several islands, check them, and try again where they fail.

One population cannot tell that it has missed a mode, because its particles all agree. So several take in each step on
their own, and are then compared. See Vergé et al. (2015), "On parallel implementation of sequential Monte Carlo
methods: the island particle model".

A retry is another independent search. Once searches find no new mode, the islands jump between those that were found.
While each search finds a new one, the islands are left to disagree.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._runtime.arguments import is_key
from .._conditioning import Data
from .._progress import Report
from ._checks import CLEAR_DISAGREEMENT, CLEAR_GAP, Diagnosis, Statistics, is_new_mode
from ._cues import LEAST_SHOWN
from ._runner import Runner
from ._state import COLD, State, Task
from ._target import BASE, EXACT

PATIENCE = 3  # tries that find no better fit, or that are only for a slight disagreement
RETRY_MOVES, LAGGED_MOVES = 30, 5  # the least that a retry allows in a stage, before its effort
LAGGED_RETRIES = 2
FEW_FRAMES = 3  # are cheap to replay, and leave more modes than many do
FEW_PIXELS, UNUSUAL = 30, 0.05  # a body that shows in fewer, or whose fit has a smaller p-value, is ambiguous
ARCHIVE = 512  # particles
JUMPS = 16  # that are proposed for each block

Island = list[State]
"""A population, at each time that draws were taken from it. The last is the present."""


class Plan(NamedTuple):
    """`rounds` is how many times the last particles are drawn from, and `length` how many steps there may be."""

    islands: int
    rounds: int
    moves: int
    retries: int
    length: int


@dataclass
class Assimilation:
    """The work on the steps up to `time`.

    Attributes:
        before: Each island's population before this step, or None for the prior.
        searches: Every population that has taken in the step, kept or not.
    """

    runner: Runner
    plan: Plan
    rng: np.random.Generator
    data: Data
    before: Sequence[State | None]
    time: int
    final: bool = False
    report: Report | None = None
    islands: list[Island] = field(init=False)
    diagnosis: Diagnosis = field(init=False)
    searches: list[State] = field(default_factory=list)
    retries: int = 0
    simulated_steps: int = 0

    def first_try(self) -> None:
        self._keep(self._search(self.before, self.plan.moves))

    def retry(self) -> None:
        """Until the checks pass, the budget is spent, or tries stop helping."""
        moves, stalled = max(self.plan.moves, RETRY_MOVES), 0
        for attempt in range(1, self.plan.retries + 1):
            old, failed = self.diagnosis, self.diagnosis.failed(self.final)
            is_slight = not (old.unfit or old.is_split)
            if not failed or stalled >= PATIENCE + old.is_split or (is_slight and attempt > PATIENCE):
                break
            earlier, starts = list(self.searches), [self._restart(index, attempt) for index in failed]
            # In a few frames, a misfit is a missed mode, which many searches find sooner than one long search does.
            doubles_every = 4 if old.unfit and self.time <= FEW_FRAMES else 2
            again = self._search(starts, moves, 2 ** (attempt // doubles_every))
            new = self._replace(dict(zip(failed, again, strict=True)), always_if_fit=True)
            # Tries that find nothing better say that the model is at fault.
            is_better = new.scores.max() > old.scores.max() + 3 * CLEAR_GAP
            stalled = 0 if is_better or not all(new.misfits) else stalled + 1
            is_independent = attempt > 1 or bool(old.unfit) or is_slight
            disagree = self.diagnosis.failed(self.final) and self.diagnosis.disagreement >= 1
            if is_independent and disagree and not self._adds_mode(self.searches[len(earlier) :], earlier):
                self._merge()
        if self.diagnosis.is_split or self.diagnosis.unfit or not self.plan.retries:
            return
        if self.final and self.time <= FEW_FRAMES:
            self._search_ambiguous_bodies(moves)
        if len(self.searches) > len(self.islands) and self._adds_mode(self.searches, self._states()):
            self._merge()

    def retry_with_lag(self) -> None:
        """The islands' frozen steps differ, so only the fit can be judged. A filter has little time for retries."""
        for attempt in range(1, min(self.plan.retries, LAGGED_RETRIES, self.plan.moves) + 1):
            if not self.diagnosis.is_poor:
                break
            best = self.before[int(self.diagnosis.scores.argmax())]
            starts = self.before if attempt == 1 else [best] * len(self.before)
            again = self._search(starts, max(self.plan.moves, LAGGED_MOVES), 2**attempt)
            self._replace(dict(enumerate(again)), always_if_fit=False)

    def run(self, states: Sequence[State], task: Task) -> list[State]:
        starts = [state._replace(task=_arrays(task)) for state in states]
        ends = self.runner.run(self._keys(len(states)), starts, self.data, self._show)
        self._count(starts, ends)
        return ends

    def _search(self, starts: Sequence[State | None], moves: int, effort: int = 1) -> list[Island]:
        """From each state, or from the prior."""
        self.retries += bool(self.searches)
        task = Task(self.time, self.final, moves, effort)
        islands = self._sample([start or self._prior(task) for start in starts], task)
        self.searches += [island[-1] for island in islands]
        return islands

    def _sample(self, states: Sequence[State], task: Task) -> list[Island]:
        rounds = [self.run(states, task)]
        for _ in range(1, self.plan.rounds if task.final else 1):
            rounds.append(self.run(list(map(_unmixed, rounds[-1])), task._replace(final=False)))
        return list(map(list, zip(*rounds, strict=True)))

    def _restart(self, index: int, attempt: int) -> State | None:
        """Where an island starts again, or None for the prior. The cheapest cure comes first."""
        diagnosis, now = self.diagnosis, self.islands[index][-1]
        if index not in diagnosis.unfit and (attempt == 1 or not diagnosis.is_split):
            return _unmixed(now)
        if self.before[index] and attempt <= 2 + (index not in diagnosis.unfit):
            # Islands that start from the same particles can agree on one wrong mode, so only a misfit borrows.
            borrows = attempt > 1 and diagnosis.misfits[index]
            return self.before[int(diagnosis.scores.argmax()) if borrows else index]
        # The cause may lie in an earlier step, and may be only a few of the bodies.
        poses = self.runner.sampler.space.poses[: len(diagnosis.bodies[index].suspect)]
        disputed = diagnosis.distances[poses].max(axis=1) >= CLEAR_DISAGREEMENT
        doubtful = diagnosis.bodies[index].suspect if diagnosis.misfits[index] else disputed
        is_stuck = now.impossible or (diagnosis.misfits[index] and attempt % PATIENCE == 0)
        return self._redrawn(now, doubtful) if doubtful.any() and not (doubtful.all() or is_stuck) else None

    def _search_ambiguous_bodies(self, moves: int) -> None:
        """All islands can miss the same mode of a body that hardly shows, and the test of fit be too weak to tell."""
        fruitless = 0
        while self.retries < self.plan.retries:
            best = max(self._statistics(self.searches), key=lambda each: each.score).bodies
            ambiguous = (best.pixels >= LEAST_SHOWN) & ((best.pixels < FEW_PIXELS) | (best.p_value < UNUSUAL))
            # The less likely the best fit is, the longer a better one is looked for.
            if not ambiguous.any() or fruitless >= max(2, -math.log(best.p_value.min() + 1e-9) - 2):
                return
            # A body that it touches or holds up may have to change with it.
            chosen = best.neighbors[ambiguous].any(axis=0) if fruitless % 2 else ambiguous
            earlier, self.retries = list(self.searches), self.retries + 1
            starts = [self._redrawn(state, chosen) for state in self._states()]
            self.searches += self.run(starts, Task(self.time, False, moves))
            fruitless = 0 if self._adds_mode(self.searches[len(earlier) :], earlier) else fruitless + 1

    def _redrawn(self, state: State, chosen: Array | np.ndarray) -> State:
        """Some poses from the prior, to be tempered again while the others are held: a block Gibbs update by SMC."""
        space, prior = self.runner.sampler.space, self._prior(Task(0, False, 0))
        drawn, held = (space.poses[: len(chosen)][which] for which in (chosen, ~chosen))
        state = jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.array(leaf), _unmixed(state))
        static = drawn[space.age[drawn] < 0]
        state.particles.point[:, static] = np.asarray(prior.particles.point)[:, static]
        state.particles.terms[..., BASE] = -np.inf  # so that any first move is accepted, and scores them
        state.held[:], state.held[held] = False, True
        state.new[:], state.tuning.fit.weights[:] = True, 0
        state.log_evidence[...] = np.nan
        return state._replace(temperature=np.zeros_like(state.temperature), stage=np.zeros_like(state.stage))

    def _adds_mode(self, states: Sequence[State], known: Sequence[State]) -> bool:
        """Whether one of these populations fits about as well as the best known, and lies apart from them all."""
        stats = self._statistics([*known, *states])
        return any(is_new_mode(each, stats[: len(known)]) for each in stats[len(known) :])

    def _merge(self) -> None:
        """Let every island jump between the modes that have been found, and then move within them."""
        old = self._states()
        populations = [*old, *self.searches]
        stats = self._statistics(populations)
        best = max(each.score for each in stats)
        kept = [i for i, each in enumerate(stats) if i < len(old) or each.score > best - 2 * CLEAR_GAP]
        kept = [i for i in kept if stats[i].score > -np.inf]
        if len(kept) < 2:
            return
        pooled = np.vstack([populations[i].particles.point for i in kept])
        archive = self.rng.choice(pooled, ARCHIVE, replace=len(pooled) < ARCHIVE)
        distances = Diagnosis.of([[stats[i]] for i in kept], self.time, self.plan.length).distances[:-1]
        blocks = self.runner.sampler.space.blocks_around(np.flatnonzero(distances >= 1))
        states = self.runner.dart(self._keys(len(old)), old, archive, blocks * JUMPS, self.data)
        self._count(old, states)
        states = [
            _unmixed(state)._replace(log_evidence=np.asarray(state.log_evidence) * np.nan) for state in states
        ]
        merged = self._sample(states, Task(self.time, self.final, max(self.plan.moves, RETRY_MOVES)))
        self._keep(list(map(_with_evidence, merged, old)))

    def _replace(self, again: dict[int, Island], always_if_fit: bool) -> Diagnosis:
        """Put retried islands in place of the old ones, unless they are worse. Gives the diagnosis on them all."""
        old, scores = self.islands, self.diagnosis.scores
        self._keep([_with_evidence(again[i], each[-1]) if i in again else each for i, each in enumerate(old)])
        new = self.diagnosis
        if worse := [i for i in (new.unfit if always_if_fit else again) if new.scores[i] < scores[i]]:
            self._keep([old[i] if i in worse else island for i, island in enumerate(self.islands)])
        return new

    def _keep(self, islands: list[Island]) -> None:
        self.islands = islands
        self.diagnosis = Diagnosis.of(list(map(self._statistics, islands)), self.time, self.plan.length)

    def _statistics(self, states: Sequence[State]) -> list[Statistics]:
        """All are in the chart of one island, so that their coordinates can be compared."""
        leader = next((state for state in self._states() if not state.impossible), self.islands[0][-1])
        return [self.runner.statistics(state, leader, self.data) for state in states]

    def _states(self) -> list[State]:
        return [island[-1] for island in self.islands]

    def _prior(self, task: Task) -> State:
        return self.runner.init(self._keys(1)[0], self.data, _arrays(task))

    def _keys(self, count: int) -> np.ndarray:
        return self.rng.integers(2**32, size=(count, 2), dtype=np.uint32)

    def _count(self, starts: Sequence[State], ends: Sequence[State]) -> None:
        for start, end in zip(starts, ends, strict=True):
            self.simulated_steps += (int(end.counts.rendered) - int(start.counts.rendered)) % 2**32

    def _show(self, states: list[State]) -> None:
        if self.report is None:
            return
        state = min(states, key=lambda state: (int(state.time), float(state.temperature)))
        time, effort, length = max(int(state.time), 1), int(state.task.effort), self.plan.length
        # Stages raise the temperature by about equal factors, and without a lag later steps cost more.
        within = np.clip(1 + np.log10(float(state.temperature) / COLD + 1e-9) / 3, 0, 1) * (state.time >= 0)
        share = float((time - 1 + 0.9 * within) / max(length, 1))
        status = f"{f'frame {time} of {length}, ' if length else ''}stage {int(state.stage)}"
        status += f", trying again with {effort}× the moves" if effort > 1 else ""
        self.report(share ** (1 if self.runner.sampler.target.lagged else 1.5), status)


def _with_evidence(island: Island, old: State) -> Island:
    """Tempering some poses again gives no evidence, and nor does a jump. So the old mode is taken to be as wide."""
    if not np.isnan(island[-1].log_evidence):
        return island
    now, then = (
        np.asarray(each.particles.terms)[..., [BASE, EXACT]].sum(axis=(1, 2)).mean()
        for each in (island[-1], old)
    )
    return [state._replace(log_evidence=np.asarray(old.log_evidence) + (now - then)) for state in island]


def _unmixed(state: State) -> State:
    """The same particles, with a stage's moves still to make."""
    correlation = jnp.ones_like(state.tuning.correlation)
    return state._replace(
        sweep=jnp.zeros_like(state.sweep), tuning=state.tuning._replace(correlation=correlation)
    )


def _arrays(task: Task) -> Task:
    arrays: Task = jax.tree.map(np.asarray, task)
    return arrays
