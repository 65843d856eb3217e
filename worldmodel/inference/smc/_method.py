"""`SMC`, and the same thing fed one frame at a time."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._runtime import checks
from ..._runtime.arguments import Constant
from ..._runtime.fingerprints import fingerprint
from ..._runtime.programs import Key
from .._conditioning import Data, check_names, observation, structure_of, with_nan
from .._model import model_of
from .._posterior import Posterior, numpy_generator
from .._problem import Problem
from .._progress import Report, bar
from .._scoring import Observation
from ._assimilation import FEW_FRAMES, Plan
from ._body_kernels import Exchange, Nudge, Redraw, Swap, Symmetries, Turn
from ._fit import GROUPS
from ._guides import Search
from ._islands import Islands
from ._kernels import CrankNicolson, DifferentialEvolution, DiscreteWalk, Kernel, Metropolis, RandomWalk
from ._residuals import IMAGE_SIZE
from ._results import Rows, posterior_of, window_rows
from ._runner import Runner
from ._sampler import Sampler, Settings
from ._space import parameter_sites
from ._target import Target, run_proposal

KERNELS = (
    RandomWalk(),
    DifferentialEvolution(),
    CrankNicolson(),
    DiscreteWalk(),
    Swap(),
    Exchange(),
    Turn(),
    Symmetries(),
    Redraw(),
    Nudge(),
)
MAX_PARTICLES = 10_000_000
MAX_RETRIES = 20
SMALLEST_ISLAND = 32  # from which moves can be tuned
# The autocorrelations at which moves stop, after a stage and at the end. Images are costly, so they get fewer moves.
IMAGE_CORRELATIONS, CORRELATIONS = (0.4, 0.2), (0.1, 0.03)
CHUNK_NUMBERS = 2**18  # observed numbers in one step of one chunk


@dataclass(frozen=True)
class SMC:
    """Sequential Monte Carlo. It needs no gradients, so it works through any renderer and any physics.

    Particles start from the prior and take in the observations one step at a time, by tempering and Metropolis moves.
    They run as independent islands. Where those disagree, or do not explain the data, the step is tried again with
    more effort. If they still disagree, it raises `InferenceError`.

    Attributes:
        particles: How many draws to give: by default 256 for images, 1,024 for other rollouts, and otherwise 8,192.
        moves: The most Metropolis moves in a stage, on a first try. Fewer are made once the particles have spread.
        lag: Replay only this many of the last steps, so that a frame's cost is constant. It is approximate:
            earlier steps are frozen, and what they said of static parameters is kept as a normal distribution.
        proposal: Where static latents start, in place of their prior: a `PosteriorNetwork`, or a function of the
            observed dict that samples some of those sites by name. A `PoseSearch` proposes every pose, a step's
            too, and is the default for a frame of `SensorNoise`.
        step_proposal: Likewise for the latents of a step: a function of the carry and that step's observed row.
        kernels: The moves. By default, those of `smc.KERNELS` that suit the model's sites.
        retries: How often a step may be tried again, with twice the moves at every second try.
    """

    particles: int | None = None
    _: KW_ONLY
    moves: int = 30
    lag: int | None = None
    proposal: Any = None
    step_proposal: Callable[[Any, dict[str, Array]], Any] | None = None
    kernels: Sequence[Kernel] | None = None
    retries: int = 8

    def __post_init__(self) -> None:
        if self.particles is not None and checks.count("particles", self.particles, MAX_PARTICLES) < 8:
            raise ValueError(f"particles must be at least 8, not {self.particles}")
        if self.moves != 0:
            checks.count("moves", self.moves, 100_000)
        if self.retries != 0:
            checks.count("retries", self.retries, MAX_RETRIES)
        if self.lag is not None:
            checks.count("lag", self.lag)
        for name in ("proposal", "step_proposal"):
            given = getattr(self, name)
            if not (given is None or callable(given) or (name == "proposal" and isinstance(given, Search))):
                network = ", a PoseSearch, or what PosteriorNetwork.load gives" if name == "proposal" else ""
                raise TypeError(f"{name} must be a NumPyro function{network}, not {given!r}")
        if self.kernels is not None:
            given = self.kernels if isinstance(self.kernels, Sequence) and self.kernels else [None]
            if not all(isinstance(each, Kernel) and not isinstance(each, type) for each in given):
                raise TypeError(
                    "kernels must be a list of moves, such as [smc.RandomWalk(), smc.Metropolis(proposal)], "
                    f"not {self.kernels!r}"
                )
            object.__setattr__(self, "kernels", tuple(given))

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        """Solve a problem. `infer` calls this."""
        with bar("SMC") as report:
            run = _Run(self, problem, key, problem.steps)
            data = jax.device_put(problem._data)
            for time in range(run.islands.runner.sampler.ahead, problem.steps + 1):
                run.advance(data, time, final=time == problem.steps, report=report)
            return posterior_of(run.islands, problem, run.draws, run.frozen)

    def start(
        self,
        episode: Callable[..., Any],
        observed: Mapping[str, Any] | None = None,
        *,
        key: Array,
        args: Sequence[Any] = (),
        retrace: bool = True,
    ) -> "Filter":
        """A filter to feed frame by frame.

        Args:
            observed: Any values of sites before the rollout.
            retrace: Trace the episode again for each frame, which takes up to 0.2 s, in case what it reads has changed.
        """
        return Filter(self, episode, observed or {}, key, args, retrace)

    def _sizes(self, problem: Problem, length: int) -> tuple[int, int, int]:
        """How many islands there are, how many particles each has, and how many draws are wanted."""
        if self.particles is None and _numbers(problem) >= IMAGE_SIZE:
            # Few frames are cheap to replay and leave more modes, of which a larger population loses fewer.
            return 2, 128 if length <= FEW_FRAMES else 64, 256
        draws = self.particles or (1024 if problem._structure.model.looped else 8192)
        islands = min(max(draws // 256, 2), 8)
        return islands, math.ceil(draws / islands), draws

    def _search(self, problem: Problem) -> Search | None:
        if self.proposal is not None or self.step_proposal is not None:
            return self.proposal if isinstance(self.proposal, Search) else None
        model = problem._structure.model
        observed = {*problem._data.static, *problem._data.series} | (model.names - model.sites.keys())
        return next((search for name, search in model.proposals.items() if name in observed), None)

    def _runner(self, problem: Problem, length: int) -> Runner:
        if isinstance(self.proposal, Search):  # it runs on the host, so the programs do not depend on it
            return replace(self, proposal=None)._runner(problem, length)
        sampler, key = self._sampler(problem, self._sizes(problem, length)[1], length)
        return Runner(sampler, (*key, *self._proposals_key(problem, sampler.target)))

    def _proposals_key(self, problem: Problem, target: Target) -> Key:
        """The kernels, and the fingerprint of the user's proposals as they are now."""
        kernels, structure = self.kernels or (), problem._structure
        own = [kernel.proposal for kernel in kernels if isinstance(kernel, Metropolis)]
        names = [Metropolis if isinstance(kernel, Metropolis) else Constant(kernel) for kernel in kernels]
        if not own and self.proposal is None and self.step_proposal is None:
            return tuple(names)

        def propose(key: Array, data: Data) -> Any:
            static, step = (
                {site.name: jnp.zeros(site.shape, site.dtype) for site in sites}
                for sites in (structure.static, structure.per_step if target.space.window else ())
            )
            found = [target._propose(data, static, key, True)]
            found += [run_proposal(partial(each, static | step), static | step, key, True) for each in own]
            if self.step_proposal is not None and target.space.window:
                rollout: Any = structure.start(data, static, key)[1]
                row = with_nan(jax.tree.map(lambda series: series[0], data.series))
                found.append(run_proposal(partial(self.step_proposal, rollout.carry, row), step, key, True))
            return found

        trace, shapes = jax.make_jaxpr(propose, return_shape=True)(jax.random.key(0), problem._data)
        return *names, fingerprint(trace, jax.tree.structure(shapes))

    def _sampler(self, problem: Problem, count: int, length: int) -> tuple[Sampler, Key]:
        """For at least `count` particles, and up to `length` steps. The key holds its sizes and settings."""
        structure, data = problem._structure, problem._data
        # A parameter that acts through the physics shows only in the step after.
        window = (
            length if self.lag is None else min(length, self.lag + bool(parameter_sites(structure.static)))
        )
        # A proposal has seen all the frames, so tempering from it to the first alone would waste it.
        at_once = self.proposal is not None and not structure.per_step and 0 < problem.steps <= window
        ahead = problem.steps if at_once else min(length, 1)
        chunk = max(2 ** int(math.log2(max(1, CHUNK_NUMBERS / max(_numbers(problem), 1)))), SMALLEST_ISLAND)
        unit = chunk if count > chunk else GROUPS
        count = unit * math.ceil(max(count, SMALLEST_ISLAND * bool(self.moves or self.retries)) / unit)
        seeded = structure.hidden or any(
            seen.seen is not None for seen in (data.static | data.series).values()
        )
        kernels, proposals = (
            KERNELS if self.kernels is None else self.kernels,
            (self.proposal, self.step_proposal),
        )
        settings = Settings(
            count,
            chunk,
            ahead,
            seeded,
            IMAGE_CORRELATIONS if _numbers(problem) >= IMAGE_SIZE else CORRELATIONS,
        )
        shown = max(problem.steps, 1) * (self.proposal is not None)
        sizes = window, window < length, shown
        return Sampler(Target(structure, *sizes, *proposals), kernels, settings), ("smc", sizes, settings)


class _Run:
    """Islands, and the steps that have left their window."""

    def __init__(self, method: SMC, problem: Problem, key: Array, length: int) -> None:
        runner, (islands, size, self.draws) = method._runner(problem, length), method._sizes(problem, length)
        rounds = math.ceil(self.draws / (islands * size))
        if runner.sampler.target.lagged:
            self.draws, rounds = min(self.draws, islands * size), 1
        plan = Plan(islands, rounds, method.moves, method.retries, length)
        self.islands = Islands(
            runner, plan, int(numpy_generator(key).integers(2**63)), method._search(problem)
        )
        self.frozen: list[Rows] = []

    def update_runner(self, method: SMC, problem: Problem) -> None:
        """For a filter, whose data and proposals may differ from one frame to the next."""
        runner, old = method._runner(replace(problem, steps=0), self.islands.plan.length), self.islands.runner
        if runner.key != old.key or problem._structure != old.sampler.target.structure:
            self.islands.runner = runner

    def advance(self, data: Data, time: int, final: bool, report: Report | None = None) -> None:
        islands, window = copy.copy(self.islands), self.islands.runner.sampler.space.window
        islands.advance(data, time, final, report)
        if time > window:
            self.frozen.append(window_rows(self.islands, range(window - 1, window), self.draws))
        self.islands = islands


class Filter:
    """`SMC` in progress. `SMC.start` makes one."""

    def __init__(
        self,
        method: SMC,
        episode: Callable[..., Any],
        observed: Mapping[str, Any],
        key: Array,
        args: Sequence[Any],
        retrace: bool = True,
    ) -> None:
        self._model, self._arrays = model_of(episode, args)
        check_names(self._model, observed)
        if structure_of(self._model, observed).whole or observed.keys() & self._model.within:
            raise ValueError(
                "a filter needs an episode with a rollout, and starts from values of the sites before it only: "
                "give each step's values to update"
            )
        self._static = {name: observation(self._model, name, value) for name, value in observed.items()}
        self._method, self._key, self._episode = method, key, partial(model_of, episode, args)
        self._retrace = retrace
        self._running: tuple[Problem, _Run] | None = None

    def update(self, frame: Mapping[str, Any]) -> None:
        """Take in one step's values, by site name. A site that the first frame had may be left out later."""
        self._follow_episode()
        model, method, length = self._model, self._method, self._model.steps or 0
        check_names(model, frame, "the frame")
        known = model.within if self._running is None else self._running[0]._data.series
        for name in frame.keys() - known:
            raise ValueError(f"the frame names {name!r}, but it can hold only {', '.join(known)}")
        row = {name: observation(model, name, value, one_row=True) for name, value in frame.items()}
        if self._running is None:
            rows = min(length, (method.lag or length) + 2)
            series = {
                name: Observation(np.repeat(value[None], rows, axis=0)) for name, (value, _) in row.items()
            }
            problem = Problem(
                structure_of(model, [*self._static, *row]), Data(self._arrays, self._static, series), 0
            )
            run = _Run(method, problem, self._key, length)
        else:
            problem, run = self._running
        if problem.steps == length:
            raise ValueError(f"the rollout has only {length} steps, and all have been observed")
        arrays = len(jax.tree.leaves(problem._data.series))
        series = {
            name: _stored(old, row.get(name), problem.steps) for name, old in problem._data.series.items()
        }
        problem = replace(problem, _data=problem._data._replace(series=series), steps=problem.steps + 1)
        if self._retrace or len(jax.tree.leaves(series)) > arrays:  # a first gap calls for other moves
            run.update_runner(method, problem)
        run.advance(jax.device_put(problem._data), problem.steps, final=False)
        self._running = problem, run

    def posterior(self) -> Posterior:
        """Given the frames so far."""
        return self._posterior(whole=True)

    def latest(self) -> dict[str, np.ndarray]:
        """Draws of the static sites and of the newest step's. With a lag, the cost does not grow with the frames."""
        posterior = self._posterior(whole=False)
        return {
            name: rows[:, -1] if name in posterior._looped else rows for name, rows in posterior.draws.items()
        }

    def _posterior(self, whole: bool) -> Posterior:
        if self._running is None:
            raise ValueError("the filter has had no frame yet: call update first")
        if not self._running[1].islands.lagged:  # with a lag, the frames so far are not run again
            self._follow_episode()
        problem, run = self._running
        islands = copy.copy(run.islands)
        if not islands.lagged:
            islands.advance(problem._data, problem.steps, final=True)
        posterior = posterior_of(islands, problem, run.draws, run.frozen if whole else None)
        for warning in posterior.diagnostics["warnings"]:
            warnings.warn(warning, stacklevel=3)
        return posterior

    def _follow_episode(self) -> None:
        """Take up any change in what the episode reads. Without a lag, the frames so far are then run again."""
        if not self._retrace:
            return
        model, self._arrays = self._episode()
        old = self._model
        # An episode that makes a new renderer or host function whenever it runs never has the same trace twice.
        if model == old or (
            model.fingerprint.digest == old.fingerprint.digest and self._episode()[0] != model
        ):
            model = old
        elif (model.sites, model.derived, model.state_types) != (old.sites, old.derived, old.state_types):
            raise ValueError(
                "the episode's sites or carry have changed since the filter started: start a new one"
            )
        if self._running is not None:
            problem, run = self._running
            problem = replace(problem, _data=problem._data._replace(arrays=self._arrays))
            if model is not old:
                problem = replace(
                    problem, _structure=structure_of(model, [*self._static, *problem._data.series])
                )
                if not run.islands.lagged:
                    run = _Run(self._method, replace(problem, steps=0), self._key, run.islands.plan.length)
                    for time in range(1, problem.steps + 1):
                        run.advance(jax.device_put(problem._data), time, final=False)
            self._running = problem, run
        self._model = model


def _numbers(problem: Problem) -> int:
    """How many are observed in one step and before the rollout."""
    data = problem._data
    return sum(seen.value.size for seen in data.static.values()) + sum(
        math.prod(seen.value.shape[1:]) for seen in data.series.values()
    )


def _stored(series: Observation, row: Observation | None, t: int) -> Observation:
    """A ring buffer with step t's row in it. The old one is kept, as a running program may still read it."""
    value, seen = row or (0, False)
    values, marks = series.value.copy(), series.seen
    values[t % len(values)] = value
    if seen is not None or marks is not None:
        marks = np.ones(values.shape, bool) if marks is None else marks.copy()
        marks[t % len(values)] = True if seen is None else seen
    return Observation(values, marks)
