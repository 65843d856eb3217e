"""Independent populations side by side, and trying again where they fail.

One population cannot tell that it has missed a mode, because its particles all agree. So several take in each step on
their own, and are then checked. See Vergé et al. (2015), "On parallel implementation of sequential Monte Carlo methods:
the island particle model".
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._runtime.arguments import is_key
from .._conditioning import Data
from .._progress import Report
from ._checks import CLEAR_DISAGREEMENT, CLEAR_GAP, Verdict
from ._residuals import Misfit
from ._runner import Runner
from ._state import COLD, Orders, State
from ._target import BASE, EXACT

PATIENCE = 3  # tries that find no better fit, or that are only for a slight disagreement
RETRY_MOVES, LAGGED_MOVES = 30, 5  # the least that a retry allows in a stage, before its effort
LAGGED_RETRIES = 2
LAGGED_REST = 4  # steps without retries, after they have failed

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
class Islands:
    """Populations that have taken in `time` steps. Lists are replaced and never changed, so a copy can go its own way.

    Attributes:
        misfits: Steps that no island explained, each with the best log likelihood that it had then.
        retry_from: The step from which retries are worth making again.
    """

    runner: Runner
    plan: Plan
    seed: int
    time: int = 0
    islands: list[Island] = field(default_factory=list)
    verdict: Verdict = field(default_factory=lambda: Verdict(np.zeros(1), [], np.zeros(0), np.zeros(0)))
    misfits: list[tuple[Misfit, float]] = field(default_factory=list)
    retry_from: int = 0
    retries: int = 0
    simulated_steps: int = 0

    @property
    def lagged(self) -> bool:
        return self.runner.sampler.target.lagged

    @property
    def states(self) -> list[State]:
        """Every island's, in turn."""
        return [state for island in self.islands for state in island]

    def advance(self, data: Data, time: int, final: bool, report: Report | None = None) -> None:
        """Take in the steps up to `time`, and try again with more effort until the checks pass or that is spent."""
        before: list[State | None] = [island[-1] for island in self.islands] or [None] * self.plan.islands
        islands = self._run(before, data, Orders(time, final, self.plan.moves), report)
        verdict, stalled = self._judge(islands, data, time), 0
        for attempt, moves, effort in self._tries() if time >= self.retry_from else ():
            failed, is_slight = self._failed(verdict, final), not (verdict.unfit or verdict.is_split)
            if not failed or stalled >= PATIENCE + verdict.is_split or (is_slight and attempt > PATIENCE):
                break
            starts = [self._restart(i, attempt, verdict, before, islands[i][-1], data) for i in failed]
            tried, self.retries = list(islands), self.retries + 1
            again = self._run(starts, data, Orders(time, final, moves, effort), report)
            for index, island in zip(failed, again, strict=True):
                tried[index] = _with_evidence(island, islands[index][-1])
            new = self._judge(tried, data, time)
            # Tries that find nothing better say that the model is at fault.
            is_better = new.scores.max() > verdict.scores.max() + 3 * CLEAR_GAP
            stalled = 0 if is_better or not all(new.misfits) else stalled + 1
            worse = [i for i in (failed if self.lagged else new.unfit) if new.scores[i] < verdict.scores[i]]
            islands = [islands[index] if index in worse else island for index, island in enumerate(tried)]
            verdict = self._judge(islands, data, time) if worse else new
        self._settle(islands, verdict, time)

    def predicted(self, data: Data) -> list[State]:
        """Every island's states, with `particles.latest` as the episode's state after the last step."""
        return self._carry_out(self.states, data, Orders(self.time + 1, False, 0, predict=True), None)

    def fit(self, step: int | None) -> float:
        """The best log likelihood of a step, or of the static part. It is NaN once that is frozen."""
        age = -1 if step is None else self.time - 1 - step
        if age >= self.runner.sampler.space.window:
            return np.nan
        return max(
            float(np.asarray(island[-1].particles.terms)[:, age, EXACT].max()) for island in self.islands
        )

    def _tries(self) -> list[tuple[int, int, int]]:
        """The number of each, its moves, and its effort. A filter with a lag has little time for them."""
        moves, retries = self.plan.moves, self.plan.retries
        if self.lagged:
            return [
                (n, max(moves, LAGGED_MOVES), 2**n) for n in range(1, min(retries, LAGGED_RETRIES, moves) + 1)
            ]
        return [(n, max(moves, RETRY_MOVES), 2 ** (n // 2)) for n in range(1, retries + 1)]

    def _failed(self, verdict: Verdict, final: bool) -> list[int]:
        """The islands to try again. Slight disagreement can wait for the last step, as later moves may mend it."""
        everyone = list(range(self.plan.islands))
        if self.lagged:
            # Their frozen steps differ, so only the fit can be judged. One that fits will replace the others.
            return everyone if verdict.is_doubtful or verdict.unfit == everyone else []
        disagree = verdict.is_split or (final and verdict.disagreement >= 1)
        return verdict.unfit or (everyone if disagree else [])

    def _restart(
        self, index: int, attempt: int, verdict: Verdict, before: list[State | None], now: State, data: Data
    ) -> State | None:
        """Where an island starts again, or None for the prior. The cheapest cure comes first."""
        if not self.lagged and index not in verdict.unfit and (attempt == 1 or not verdict.is_split):
            return _unmixed(now)
        if self.lagged or (self.islands and attempt <= 2 + (index not in verdict.unfit)):
            # Islands that start from the same particles can agree on one wrong mode, so only a misfit borrows.
            borrows = attempt > 1 and (self.lagged or verdict.misfits[index])
            return before[int(verdict.scores.argmax()) if borrows else index]
        # The cause may lie in an earlier step, and may be only a few of the bodies.
        poses = self.runner.sampler.space.poses[: len(verdict.suspects[index])]
        disputed = verdict.distances[poses].max(axis=1) >= CLEAR_DISAGREEMENT
        doubtful = verdict.suspects[index] if verdict.misfits[index] else disputed
        is_stuck = now.impossible or (verdict.misfits[index] and attempt % 4 == 0)
        if doubtful.any() and not doubtful.all() and not is_stuck:
            return self._redrawn(now, poses[doubtful], poses[~doubtful], data)
        return None

    def _redrawn(self, state: State, doubtful: np.ndarray, sound: np.ndarray, data: Data) -> State:
        """Some poses from the prior, to be tempered again while the others are held: a block Gibbs update by SMC."""
        prior = np.asarray(
            self.runner.init(self._keys(1)[0], data, _arrays(Orders(0, False, 0))).particles.point
        )
        state = jax.tree.map(lambda leaf: leaf if is_key(leaf) else np.array(leaf), _unmixed(state))
        static = doubtful[self.runner.sampler.space.age[doubtful] < 0]
        state.particles.point[:, static] = prior[:, static]
        state.particles.terms[..., BASE] = -np.inf  # so that any first move is accepted, and scores them
        state.held[:], state.held[sound] = False, True
        state.new[:], state.tuning.fit.weights[:] = True, 0
        state.log_evidence[...] = np.nan
        return state._replace(temperature=np.zeros_like(state.temperature), stage=np.zeros_like(state.stage))

    def _settle(self, islands: list[Island], verdict: Verdict, time: int) -> None:
        if verdict.scores.max() == -np.inf:
            reached = int(islands[0][-1].time)
            raise ValueError(
                f"what is observed {f'by step {reached - 1} ' if reached else ''}is impossible, or gives "
                "NaN, for every particle. Check that the values lie in their supports, and that every scale is "
                "positive. In images, allow for some outliers, as in DepthNoise(..., outliers=0.01)."
            )
        best = int(verdict.scores.argmax())
        lost = verdict.scores == -np.inf
        if self.lagged:
            lost |= verdict.scores < verdict.scores[best] - CLEAR_GAP
        self.islands = [islands[best if gone else index] for index, gone in enumerate(lost)]
        self.verdict, self.time = verdict, time
        if misfit := verdict.misfits[best]:
            self.misfits = [*self.misfits, (misfit, self.fit(misfit.step))]
        if not self._failed(verdict, final=False):
            self.retry_from = time
        elif time >= self.retry_from:
            self.retry_from = time + LAGGED_REST if self.lagged else self.plan.length + 1

    def _run(
        self, starts: Sequence[State | None], data: Data, orders: Orders, report: Report | None
    ) -> list[Island]:
        """From each state, or from the prior."""
        keys, given = self._keys(len(starts)), _arrays(orders)
        states = [
            start or self.runner.init(key, data, given) for start, key in zip(starts, keys, strict=True)
        ]
        rounds = [self._carry_out(states, data, orders, report)]
        for _ in range(1, self.plan.rounds if orders.final else 1):
            rounds.append(
                self._carry_out(list(map(_unmixed, rounds[-1])), data, orders._replace(final=False), report)
            )
        return list(map(list, zip(*rounds, strict=True)))

    def _carry_out(
        self, states: list[State], data: Data, orders: Orders, report: Report | None
    ) -> list[State]:
        def show(states: list[State]) -> None:
            if report is not None:
                report(
                    *self._progress(
                        min(states, key=lambda state: (int(state.time), float(state.temperature)))
                    )
                )

        starts = [state._replace(orders=_arrays(orders)) for state in states]
        ends = self.runner.run(self._keys(len(states)), starts, data, show)
        for start, end in zip(starts, ends, strict=True):
            self.simulated_steps += (int(end.counts.rendered) - int(start.counts.rendered)) % 2**32
        return ends

    def _judge(self, islands: list[Island], data: Data, time: int) -> Verdict:
        leader = next((island[-1] for island in islands if not island[-1].impossible), islands[0][-1])
        surveys = [[self.runner.survey(state, leader, data) for state in island] for island in islands]
        return Verdict.of(surveys, time, self.plan.length)

    def _progress(self, state: State) -> tuple[float, str]:
        time, effort, length = max(int(state.time), 1), int(state.orders.effort), self.plan.length
        # Stages raise the temperature by about equal factors, and without a lag later steps cost more.
        within = float(np.clip(1 + np.log10(float(state.temperature) / COLD + 1e-9) / 3, 0, 1)) * (
            int(state.time) >= 0
        )
        share = ((time - 1 + 0.9 * within) / max(length, 1)) ** (1 if self.lagged else 1.5)
        status = f"{f'frame {time} of {length}, ' if length else ''}stage {int(state.stage)}"
        return share, status + (f", trying again with {effort}× the moves" if effort > 1 else "")

    def _keys(self, count: int) -> np.ndarray:
        rng = np.random.default_rng(self.seed)
        self.seed = int(rng.integers(2**63))
        return rng.integers(2**32, size=(count, 2), dtype=np.uint32)


def _with_evidence(island: Island, old: State) -> Island:
    """Tempering some poses again gives no evidence, so take the old mode to be as wide as the new one."""
    if not np.isnan(island[-1].log_evidence):
        return island
    now, then = (
        np.asarray(each.particles.terms)[..., [BASE, EXACT]].sum(axis=(1, 2)).mean()
        for each in (island[-1], old)
    )
    return [state._replace(log_evidence=np.asarray(old.log_evidence) + (now - then)) for state in island]


def _unmixed(state: State) -> State:
    """The same particles, with a stage's moves owed."""
    owed = jnp.ones_like(state.tuning.correlation)
    return state._replace(sweep=jnp.zeros_like(state.sweep), tuning=state.tuning._replace(correlation=owed))


def _arrays(orders: Orders) -> Orders:
    arrays: Orders = jax.tree.map(np.asarray, orders)
    return arrays
