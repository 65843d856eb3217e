"""The sampler as pure functions, for `jit` and `vmap`. They run one population, with no checks and no retries."""

import math
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from .._problem import Problem
from .._sites import Layout
from ._guides import Search
from ._method import SMC
from ._sampler import Sampler
from ._state import State, Task


class Info(NamedTuple):
    """How far a population has come.

    Attributes:
        done: The particles are now draws from the posterior, unless it is `impossible`.
        impossible: It is done because what was observed has no density at any particle.
        time: How many of the episode's steps they have met.
        temperature: That of the newest step, from 0 to 1 with heavy tails, and then to 2 at its exact likelihood.
        acceptance: Of the recent moves.
    """

    done: Array
    impossible: Array
    time: Array
    temperature: Array
    log_evidence: Array
    acceptance: Array


def init(key: Array, problem: Problem, method: SMC | None = None) -> State:
    """One population, drawn from the prior or the method's proposal. It is a pytree."""
    task = Task(problem.steps, True, (method or SMC()).moves)
    return _whole(problem, method).init(key, problem._data, task)


def step(key: Array, state: State, problem: Problem, method: SMC | None = None) -> tuple[State, Info]:
    """Replay the model once for each particle: to take in a step, or to move. A state that is done stays as it is."""
    sampler = _whole(problem, method)
    state = sampler.run(key, state, problem._data, 1)
    found = state.impossible, state.time, state.temperature, state.log_evidence, state.counts.acceptance
    return state, Info(sampler.done(state), *found)


def draws(state: State, problem: Problem, method: SMC | None = None) -> dict[str, Array]:
    """The particles of a state that is done, by site. With a lag, a site in the step has only the last steps' rows."""
    sampler = _whole(problem, method)
    space, target, derived = sampler.space, sampler.target, state.particles.derived
    static, rows = space.split(state.particles.point)

    def values(layout: Layout, vector: Array) -> dict[str, Array]:
        return layout.values(vector)[0] if vector.ndim == 1 else jax.vmap(partial(values, layout))(vector)

    found = values(space.static, static) | values(target.static_derived, derived[0])
    if space.window:
        in_order = np.arange(space.window)[::-1]
        found |= values(space.step, rows[:, in_order]) | values(target.step_derived, derived[1][:, in_order])
    return found


def _whole(problem: Problem, method: SMC | None) -> Sampler:
    method = method or SMC()
    if isinstance(method.proposal, Search):
        raise ValueError("a PoseSearch runs on the host between steps, so it needs infer or SMC.start")
    return method._sampler(problem, math.prod(method._sizes(problem, problem.steps)[:2]), problem.steps)[0]
