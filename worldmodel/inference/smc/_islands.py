"""Independent populations, carried from one step of the episode to the next."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .._conditioning import Data
from .._progress import Report
from ._assimilation import Assimilation, Island, Plan
from ._checks import CLEAR_GAP, Diagnosis
from ._guides import Guide, Search
from ._residuals import Misfit
from ._runner import Runner
from ._state import State, Task
from ._target import EXACT

NEGLIGIBLE = 5.0  # in a step's log evidence, behind the best island
LAGGED_REST = 4  # steps without retries, after they have failed


@dataclass
class Islands:
    """Populations that have taken in `time` steps. Lists are replaced and never changed, so a copy can go its own way.

    Attributes:
        guides: What `search` found, as `Data` holds it.
        misfits: Steps that no island explained, each with the best log likelihood that it had then.
        retry_from: The step from which retries are worth making again.
        retried_at: The last step at which they were allowed.
    """

    runner: Runner
    plan: Plan
    seed: int
    search: Search | None = None
    guides: dict[str, Guide] = field(default_factory=dict)
    time: int = 0
    islands: list[Island] = field(default_factory=list)
    diagnosis: Diagnosis = field(init=False)
    misfits: list[tuple[Misfit, float]] = field(default_factory=list)
    retry_from: int = 0
    retried_at: int = 0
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
        """Take in the steps up to `time`."""
        if self.search is not None and (not self.islands or time > self.time):
            self._guide(self.search, data, time)
        work = self._assimilation(data, time, final, report)
        work.first_try()
        # A misfit that outlasted its retries is put down to the model, until more steps set the islands apart.
        is_due = not self.lagged and work.diagnosis.is_split and (final or time >= 2 * self.retried_at)
        if time >= self.retry_from or is_due:
            work.retry_with_lag() if self.lagged else work.retry()
            self.retried_at = time
        diagnosis, best = work.diagnosis, int(work.diagnosis.scores.argmax())
        if diagnosis.scores[best] == -np.inf:
            reached = int(work.islands[0][-1].time)
            raise ValueError(
                f"what is observed {f'by step {reached - 1} ' if reached else ''}is impossible, or gives "
                "NaN, for every particle. Check that the values lie in their supports, and that every scale is "
                "positive. In images, allow for some outliers, as in DepthNoise(..., outliers=0.01)."
            )
        best, lost = self._lost(work)
        self.islands = [work.islands[best if gone else index] for index, gone in enumerate(lost)]
        if self._searches_steps and self.time == 0 < time:
            # It compiles, which a live camera's second frame should not have to wait for.
            self.runner.look(np.zeros(2, np.uint32), self.states[0], data, time + 1)
        self.diagnosis, self.time = diagnosis, time
        self.retries += work.retries
        self.simulated_steps += work.simulated_steps
        if misfit := diagnosis.misfits[best]:
            self.misfits = [*self.misfits, (misfit, self.fit(misfit.step))]
        if not (diagnosis.is_poor if self.lagged else diagnosis.failed(final=False)):
            self.retry_from = time
        elif time >= self.retry_from:
            self.retry_from = time + LAGGED_REST if self.lagged else self.plan.length + 1

    def predicted(self, data: Data) -> list[State]:
        """Every island's states, with `particles.latest` as the episode's state after the last step."""
        work = self._assimilation(data, self.time + 1)
        states = work.run(self.states, Task(self.time + 1, False, 0, predict=True))
        self.simulated_steps += work.simulated_steps
        return states

    def fit(self, step: int | None) -> float:
        """The best log likelihood of a step, or of the static part. It is NaN once that is frozen."""
        age = -1 if step is None else self.time - 1 - step
        if age >= self.runner.sampler.space.window:
            return np.nan
        return max(
            float(np.asarray(island[-1].particles.terms)[:, age, EXACT].max()) for island in self.islands
        )

    @property
    def _searches_steps(self) -> bool:
        return self.search is not None and bool(self.runner.sampler.space.step.of_kind("pose"))

    def _lost(self, work: Assimilation) -> tuple[int, np.ndarray]:
        """The best island, and a mask of those that it replaces."""
        scores = work.diagnosis.scores
        if not (self.lagged and self._searches_steps):
            is_behind = self.lagged & (scores < scores.max() - CLEAR_GAP)
            return int(scores.argmax()), is_behind | (scores == -np.inf)
        # A search hands them narrow modes, which have the highest density even where they have little mass.
        now = np.array([island[-1].log_evidence for island in work.islands], float)
        gains = now - [0 if state is None else float(state.log_evidence) for state in work.before]
        best = int(np.where(scores > -np.inf, gains, -np.inf).argmax())
        # Within one mode the evidence of a few particles is noisy, and an island that is kept is a second opinion.
        is_elsewhere = abs(scores - scores[best]) > CLEAR_GAP
        return best, (is_elsewhere & (gains < gains[best] - NEGLIGIBLE)) | (scores == -np.inf)

    def _guide(self, search: Search, data: Data, time: int) -> None:
        """All islands share one search, which starts from the best of them."""
        space = self.runner.sampler.space
        if self.islands and not self._searches_steps:
            return
        best = self.islands[int(self.diagnosis.scores.argmax())][-1] if self.islands else None
        found, rows = self.runner.guides(search, self._rng(), best, data, time), space.window + 2
        for name in found.keys() & space.step.indices.keys():
            old = self.guides.get(name) or jax.tree.map(lambda row: np.stack([row] * rows), found[name])
            buffers = jax.tree.map(np.copy, old)
            for buffer, row in zip(buffers, found[name], strict=True):
                buffer[(time - 1) % rows] = row
            found[name] = buffers
        self.guides = self.guides | found

    def _assimilation(self, data: Data, *settings: Any) -> Assimilation:
        before: list[State | None] = [island[-1] for island in self.islands] or [None] * self.plan.islands
        data = data._replace(guides=jax.device_put(self.guides)) if self.guides else data
        return Assimilation(self.runner, self.plan, self._rng(), data, before, *settings)

    def _rng(self) -> np.random.Generator:
        rng = np.random.default_rng(self.seed)
        self.seed = int(rng.integers(2**63))
        return rng
