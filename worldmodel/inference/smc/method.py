"""`SMC`, and the same thing fed one frame at a time."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from jaxtyping import Array

from ... import _checks as checks
from .._conditioning import Data, check_names, observation, structure_of
from .._model import model_of
from .._posterior import Posterior
from .._problem import Problem
from .._scoring import Observation
from .population import Population, Settings

MAX_PARTICLES = 10_000_000


@dataclass(frozen=True)
class SMC:
    """Sequential Monte Carlo. It needs no gradients, so it works through any renderer and any physics.

    Particles start from the prior and take in the observations one step at a time. Each step's evidence comes in
    by as many stages as keep half of the particles effective. After a stage they are resampled, and Metropolis
    moves spread them out again. Those moves replay the steps so far, which keeps static parameters alive.

    Attributes:
        particles: By default 256 for images, 1,024 for other rollouts, and 8,192 for other models.
        moves: The most Metropolis moves in a stage. Fewer are made once the particles have spread.
        lag: Replay only this many of the last steps, so that a frame's cost is constant. It is approximate:
            earlier steps are frozen, and what they said of static parameters is kept as a normal distribution.
            Until the first step is frozen, eight times as many moves are allowed.
        proposal: Where static latents start, in place of their prior: a `PosteriorNetwork`, or a function of the
            observed dict that samples some of those sites by name.
        step_proposal: Likewise for the latents of a step: a function of the carry and that step's observed row.
    """

    particles: int | None = None
    _: KW_ONLY
    moves: int = 30
    lag: int | None = None
    proposal: Any = None
    step_proposal: Callable[[Any, dict[str, Array]], Any] | None = None

    def __post_init__(self) -> None:
        if self.particles is not None and checks.count("particles", self.particles, MAX_PARTICLES) < 8:
            raise ValueError(f"particles must be at least 8, not {self.particles}")
        if self.moves != 0:
            checks.count("moves", self.moves)
        if self.lag is not None:
            checks.count("lag", self.lag)

    def start(
        self,
        episode: Callable[..., Any],
        observed: Mapping[str, Any] | None = None,
        *,
        key: Array,
        args: Sequence[Any] = (),
    ) -> "Filter":
        """A filter to feed frame by frame. `observed` holds any values of sites before the rollout."""
        return Filter(self, episode, observed or {}, key, args)

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        population = Population(problem, self._settings(), key, capacity=problem.steps)
        population.begin(ahead=problem.steps)
        for t in range(population.time, problem.steps):
            population.advance(
                {
                    name: Observation(value[t], None if seen is None else seen[t])
                    for name, (value, seen) in problem._data.series.items()
                }
            )
        return population.posterior()

    def _settings(self) -> Settings:
        return Settings(self.particles, self.moves, self.lag, self.proposal, self.step_proposal)


class Filter:
    """`SMC` in progress. `SMC.start` makes one."""

    def __init__(
        self,
        method: SMC,
        episode: Callable[..., Any],
        observed: Mapping[str, Any],
        key: Array,
        args: Sequence[Any],
    ) -> None:
        self._model, self._arrays = model_of(episode, args)
        check_names(self._model, observed)
        if structure_of(self._model, observed).whole or observed.keys() & self._model.within:
            raise ValueError(
                "a filter needs an episode with a rollout, and starts from values of the sites before it only: "
                "give each step's values to update"
            )
        self._static = {name: observation(self._model, name, value) for name, value in observed.items()}
        self._method, self._key = method, key
        self._population: Population | None = None

    def update(self, frame: Mapping[str, Any]) -> None:
        """Take in one step's values, by site name. A site that the first frame had may be left out later."""
        model = self._model
        check_names(model, frame, "the frame")
        known = model.within if self._population is None else self._population.series
        for name in frame.keys() - known:
            raise ValueError(f"the frame names {name!r}, but it can hold only {', '.join(known)}")
        row = {name: observation(model, name, value, one_row=True) for name, value in frame.items()}
        if self._population is None:
            series = {
                name: Observation(value[None], None if seen is None else seen[None])
                for name, (value, seen) in row.items()
            }
            problem = Problem(
                structure_of(model, [*self._static, *row]), Data(self._arrays, self._static, series), 1
            )
            population = Population(problem, self._method._settings(), self._key, capacity=model.steps or 0)
            population.begin(ahead=0)
            self._population = population
        if self._population.time == model.steps:
            raise ValueError(f"the rollout has only {model.steps} steps, and all have been observed")
        self._population.advance(row)

    def posterior(self) -> Posterior:
        """Given the frames so far."""
        if self._population is None:
            raise ValueError("the filter has had no frame yet: call update first")
        posterior = self._population.posterior()
        for warning in posterior.diagnostics["warnings"]:
            warnings.warn(warning, stacklevel=2)
        return posterior
