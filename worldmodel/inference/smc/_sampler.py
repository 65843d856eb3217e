"""One population of sequential Monte Carlo, as pure functions of a pytree.

The particles take in one step of the episode at a time, as in Chopin (2002), "A sequential particle filter method for
static models". Each step is tempered in. After each stage the particles are moved by Metropolis–Hastings, until they
have forgotten which were copies.

`step` replays the model once for each particle, whatever phase it is in, because physics is slow to compile and so
should appear only once. A phase is a function that says which points to replay, and one that takes in the result.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._conditioning import Data
from ._cues import Cues, find_cues
from ._darting import dart
from ._factored import Donors, count_bodies, with_donated_body
from ._fit import GROUPS, Fit
from ._kernels import Kernel
from ._schedule import Schedule, Sweep
from ._space import SEEDS, Chart
from ._state import COLD, Counts, State, Task
from ._summary import SWEEPS, Normal, Samples
from ._target import BASE, EXACT, Particle, Target, Window
from ._tempering import temper

MOVE, EXTEND, LEARN, DONATE = range(4)
FINAL_MOVES = 3  # times as many as in a stage
START_MOVES = 4  # likewise, before a lag freezes the episode's start for good
LONG_SWEEP_EVERY = 3  # with a lag, the others move only the newest step, which needs no physics
DONATIONS = 2  # for each body, after a step
RELEASE = 0.12  # the temperature by which bodies have found their pixels


class Settings(NamedTuple):
    """What the compiled sampler depends on, besides the model and the kernels.

    Attributes:
        particles, chunk: How many particles there are, and how many are replayed at once.
        ahead: How many steps are taken in together with the static part.
        seeded: Whether the density depends on the particles' seeds.
        correlations: The autocorrelations at which moves stop: after a stage, and at the end.
    """

    particles: int
    chunk: int
    ahead: int
    seeded: bool
    correlations: tuple[float, float]


class Sampler:
    """`init` and `step` for one model."""

    def __init__(self, target: Target, kernels: Sequence[Kernel], settings: Settings) -> None:
        self.target, self.space, self._schedule = target, target.space, Schedule(target.space, kernels)
        self.count, self._chunk, self.ahead, self._seeded, self._correlations = settings
        self._alternates = target.lagged and target.space.window > 1 and target.space.step.size > 0

    def init(self, key: Array, data: Data, task: Task) -> State:
        space, (key, seed_key) = self.space, jax.random.split(key)
        seeds = jax.random.randint(seed_key, (self.count,), 0, SEEDS).astype(float)
        particles = self._map(lambda seed: self.target.draw(seed, data, key), seeds)
        size, parts = particles.parameters.shape[1], particles.terms.shape[1]
        never, zero = jnp.zeros((), int), jnp.zeros(())
        return State(
            particles=particles,
            time=never - 1,
            temperature=zero + COLD,
            new=jnp.zeros(parts, bool),
            held=jnp.zeros(space.size, bool),
            stage=never,
            sweep=never,
            impossible=jnp.array(False),
            log_evidence=zero,
            mean=jnp.zeros(space.size),
            spread=jnp.zeros(space.size),
            summaries=Normal(jnp.zeros((parts, size)), *jnp.zeros((2, parts, size, size))),
            samples=Samples.of(particles.parameters),
            donors=Donors.of(particles) if count_bodies(space, particles) else None,
            tuning=self._schedule.start(),
            cues=Cues.none(space),
            reference=jnp.zeros((len(space.poses), 4)).at[:, 0].set(1),
            task=Task(*(jnp.asarray(each, jnp.result_type(each)) for each in task)),
            counts=Counts(never, never, never, never.astype(jnp.uint32), zero + self.count, zero + jnp.nan),
            key=key,
        )

    def run(self, key: Array, state: State, data: Data, most: Any) -> State:
        """Step until the task is done, at most so many times. Splitting a run into several changes nothing."""
        last = state.counts.replays + most
        return jax.lax.while_loop(
            lambda state: (state.counts.replays < last) & ~self.done(state),
            lambda state: self.step(jax.random.fold_in(key, state.counts.replays), state, data),
            state,
        )

    def step(self, key: Array, state: State, data: Data) -> State:
        """Take in the next step of the episode, or make one sweep of moves. Then temper as far as needs no moves."""
        propose_key, accept_key, temper_key = jax.random.split(key, 3)
        phases: dict[int, tuple[Any, Any]] = {
            MOVE: (self._propose_move, self._move),
            EXTEND: (self._propose_step, self._extend),
        }
        phase, anchor = jnp.array(MOVE), state.particles.anchor
        if self.target.learns:
            phases[LEARN] = partial(self._propose_parameters, data), self._learn
            phase = jnp.where(self._mixed(state), LEARN, phase)
        if state.donors is not None:
            points, donated = with_donated_body(propose_key, self.space, state.particles, state.donors)
            phases[DONATE] = lambda key, state: (state, Sweep.to(points)), self._donate
            phase = jnp.where(self._mixed(state) & self._awaits_donors(state), DONATE, phase)
        phase = jnp.where(self._settled(state) | state.task.predict, EXTEND, phase)
        if state.donors is not None:
            anchor = jax.tree.map(partial(jnp.where, phase == DONATE), donated, anchor)
        index, (proposers, acceptors) = (
            (phase > np.array(list(phases))).sum(),
            zip(*phases.values(), strict=True),
        )
        state, sweep = jax.lax.switch(index, proposers, propose_key, state)
        state, found = self._replay(state, sweep.points, anchor, phase, data)
        state = jax.lax.switch(index, acceptors, accept_key, state, sweep, found)

        def may_temper(state: State) -> Array:
            return self._mixed(state) & (state.temperature < COLD) & ~(state.impossible | state.task.predict)

        stages = state.counts.stages
        state = jax.lax.while_loop(
            may_temper, lambda s: temper(jax.random.fold_in(temper_key, s.stage), s), state
        )
        return jax.lax.cond(
            state.counts.stages > stages, partial(self._update_cues, temper_key, data), lambda s: s, state
        )

    def dart(self, key: Array, state: State, archive: Array, block: Array, data: Data) -> State:
        """One sweep of jumps of a block, between the modes of an archive of particles."""
        propose_key, accept_key = jax.random.split(key)
        chart, block = self.chart(state), block & self.active(state)
        points, log_ratio = dart(
            propose_key, self.space, chart, state.particles.point, archive, block, state.spread
        )
        state, found = self._replay(state, points, state.particles.anchor, jnp.array(MOVE), data)
        particles, _ = _metropolis(accept_key, state, found, log_ratio)
        tuning = state.tuning._replace(fit=Fit.blank(self.space))
        best = particles.point[state.log_density(particles).argmax()]
        return state._replace(particles=particles, tuning=tuning, reference=chart.centered(self.space, best))

    def done(self, state: State) -> Array:
        is_settled = state.task.predict | self._settled(state)
        return state.impossible | (is_settled & (state.time >= state.task.until))

    def chart(self, state: State) -> Chart:
        return Chart(state.reference, state.cues.turns[self.space.owner], state.cues.spins[self.space.owner])

    def active(self, state: State) -> Array:
        """The coordinates that may move."""
        space = self.space
        static = (space.age < 0) & (space.parameters | (state.time <= space.window))
        in_window = (space.age >= 0) & (space.age < jnp.minimum(state.time, space.window))
        matter = ((state.spread > 0) | space.discrete) & (self._seeded | ~space.seeds)
        return jnp.asarray(static | in_window) & matter & ~(state.held & (state.temperature < RELEASE))

    def _settled(self, state: State) -> Array:
        """Whether the newest step has been taken in."""
        learned = (state.time < 0) | (state.samples.sweeps >= SWEEPS * self.target.learns)
        return self._mixed(state) & (state.temperature == COLD) & learned & ~self._awaits_donors(state)

    def _awaits_donors(self, state: State) -> Array:
        if state.donors is None:
            return jnp.array(False)
        bodies = count_bodies(self.space, state.particles)
        return (state.time > self.space.window) & (state.donors.offered < DONATIONS * bodies)

    def _mixed(self, state: State) -> Array:
        """Whether this stage has had enough moves."""
        space, task, active = self.space, state.task, self.active(state)
        last = _is_last(state)
        most = task.moves * task.effort * jnp.where(last, FINAL_MOVES, 1)
        most *= jnp.where(self.target.lagged & (state.time <= space.window), START_MOVES, 1)
        # A parameter can move only together with every step in the window, and spread that it loses is gone for good.
        most *= jnp.where(self.target.learns & (state.time > 1), max(1, space.window - 2), 1)
        watched = active & (space.age <= 0) & (self.chart(state).free(space) | space.discrete | space.seeds)
        mean_square = (state.tuning.correlation**2 * watched[None]).sum() / (GROUPS * watched.sum().clip(1))
        enough = jnp.where(last, self._correlations[1], self._correlations[0]) ** task.effort
        is_over = (state.sweep >= most) | (mean_square <= enough**2)
        return (state.time < 0) | is_over | ~self._schedule.can_move(active)

    def _is_short(self, state: State) -> Array:
        return (state.time > self.space.window) & (state.counts.sweeps % LONG_SWEEP_EVERY > 0)

    def _replay(
        self, state: State, points: Array, anchor: list[Array], phase: Array, data: Data
    ) -> tuple[State, Particle]:
        # A step that is leaving the window is replayed once more, for the state after it.
        rows = jnp.minimum(state.time, self.space.window + (phase == EXTEND))
        old = state.particles
        if self._alternates:
            if_short = partial(jnp.where, (phase == MOVE) & self._is_short(state))
            rows, anchor = jax.tree.map(if_short, (1, old.latest), (rows, anchor))
        window = Window(state.time, rows, phase == EXTEND, state.summary(rows))
        found = self._map(
            lambda start: self.target.replay(start[0], start[1], window, data, state.key), (points, anchor)
        )
        if self._alternates:
            found = jax.tree.map(if_short, old.with_newest_step(found), found)
        return state.counted(replays=1, rendered=self.count * jnp.maximum(rows, 1)), found

    def _update_cues(self, key: Array, data: Data, state: State) -> State:
        """Bring what proposals know of the scene up to date."""
        some = jax.tree.map(lambda leaf: leaf[:: self.count // GROUPS], state.particles)
        rescore = partial(self.target.scorers, time=state.time, data=data, key=state.key)
        seen = find_cues(self.space, rescore, state.cues, some, state.spread * self.active(state), key)
        state = state._replace(cues=seen).counted(rendered=GROUPS)
        best = state.particles.point[state.log_density().argmax()]
        return state._replace(reference=self.chart(state).centered(self.space, best))

    def _propose_move(self, key: Array, state: State) -> tuple[State, Sweep]:
        rows, active = jnp.minimum(state.time, self.space.window), self.active(state)
        if self._alternates:
            active &= (self.space.age == 0) | ~self._is_short(state)
        prior, points = (state.mean, state.spread), state.particles.point
        even_out = _is_last(state) & ((state.sweep == 1) | (state.counts.sweeps % 8 == 0))
        tuning, sweep = self._schedule.propose(
            key, state.tuning, points, self.chart(state), state.cues, prior, active, rows, even_out
        )
        return state._replace(tuning=tuning), sweep

    def _move(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        new, accepted = _metropolis(key, state, found, sweep.log_ratio)
        both = jnp.vstack([state.particles.point, new.point])
        before, after = jnp.split(self.chart(state).coordinates(self.space, both), 2)
        counts, share = state.counts, accepted.mean(dtype=float)
        acceptance = jnp.where(counts.sweeps, 0.9 * counts.acceptance + 0.1 * share, share)
        return state._replace(
            particles=new,
            sweep=state.sweep + 1,
            tuning=self._schedule.learn(state.tuning, sweep.variants, before, after, accepted),
            counts=counts._replace(sweeps=counts.sweeps + 1, acceptance=acceptance),
        )

    def _propose_step(self, key: Array, state: State) -> tuple[State, Sweep]:
        """Make room for a new step. Its latents are drawn when it is replayed."""
        space, points, first = self.space, state.particles.point, state.time < 0
        time, ages = jnp.where(first, self.ahead, state.time + 1), np.arange(len(state.new))
        state = state._replace(time=time, new=jnp.where(first, (ages < time) | (ages == ages[-1]), ages == 0))
        if space.window:
            seeds = jax.random.randint(key, (self.count, space.window + 1), 0, SEEDS).astype(float)
            rows = jnp.zeros((*seeds.shape, space.step_size)).at[..., -1].set(seeds)
            begun = points.at[:, space.static_size :].set(rows.reshape(self.count, -1))
            points = jnp.where(first, begun, space.aged(points, rows[:, 0]))
            tuning = state.tuning._replace(correlation=space.aged(state.tuning.correlation))
            state = state._replace(
                mean=space.aged(state.mean), spread=space.aged(state.spread), tuning=tuning
            )
        if self.target.learns:
            older = jax.tree.map(partial(jnp.roll, shift=1, axis=0), state.summaries)
            summaries = jax.tree.map(lambda rows, row: rows.at[0].set(row), older, state.samples.summary())
            state = state._replace(summaries=summaries, samples=Samples.of(state.particles.parameters))
        return state, Sweep.to(points)

    def _extend(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        drawn, (mean, spread) = state.new[self.space.age], self.space.moments(found.point)
        particles = self._slid(state, found) if self.target.lagged else found
        return state._replace(
            particles=particles,
            donors=state.donors and Donors.of(particles),
            temperature=jnp.zeros(()),
            held=jnp.zeros_like(state.held),
            stage=jnp.zeros_like(state.stage),
            sweep=jnp.full_like(state.sweep, 2**30),  # the last step's moves are over
            mean=jnp.where(drawn, mean, state.mean),
            spread=jnp.where(drawn, spread, state.spread),
        )

    def _slid(self, state: State, found: Particle) -> Particle:
        """Drop the step that has left the window, and score the parameters by the summary that includes it."""
        window, static = self.space.window, jnp.zeros((self.count, 3))
        if self.target.learns:
            static = static.at[:, BASE].set(
                state.summary(window).log_density(found.parameters, found.log_volume)
            )
        terms = found.terms.at[:, window].set(0).at[:, -1].set(static)
        return found._replace(anchor=found.second, terms=jnp.where(state.time > window, terms, found.terms))

    def _propose_parameters(self, data: Data, key: Array, state: State) -> tuple[State, Sweep]:
        draws = state.summary(jnp.minimum(state.time, self.space.window)).matched_draws(key, self.count)
        with_parameters = partial(self.target.with_parameters, data=data, key=state.key)
        return state, Sweep.to(jax.vmap(with_parameters)(state.particles.point, draws))

    def _learn(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        summary = state.summary(jnp.minimum(state.time, self.space.window))
        back, there = (summary.log_density(p.parameters, p.log_volume) for p in (state.particles, found))
        new, accepted = _metropolis(key, state, found, back - there)
        return state._replace(particles=new, samples=state.samples.after(new.parameters, accepted))

    def _donate(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        assert state.donors is not None
        gain = found.terms[:, 0, EXACT] - state.particles.terms[:, 0, EXACT]
        particles, _ = _accept(
            key, state.particles, found, jnp.where(state.log_density(found) > -jnp.inf, gain, -jnp.inf)
        )
        return state._replace(
            particles=particles, donors=state.donors._replace(offered=state.donors.offered + 1)
        )

    def _map(self, fn: Any, particles: Any) -> Any:
        """In chunks whose images stay in cache. The `batch_size` of `lax.map` fails on empty arrays."""
        if self._chunk >= self.count:
            return jax.vmap(fn)(particles)
        chunks = self.count // self._chunk
        cut = jax.tree.map(lambda leaf: leaf.reshape(chunks, self._chunk, *leaf.shape[1:]), particles)
        return jax.tree.map(
            lambda leaf: leaf.reshape(self.count, *leaf.shape[2:]), jax.lax.map(jax.vmap(fn), cut)
        )


def _is_last(state: State) -> Array:
    """Whether this is the stage whose particles will be the draws."""
    return (state.temperature == COLD) & state.task.final & (state.time >= state.task.until)


def _metropolis(key: Array, state: State, found: Particle, log_ratio: Array) -> tuple[Particle, Array]:
    return _accept(key, state.particles, found, state.log_density(found) - state.log_density() + log_ratio)


def _accept(key: Array, particles: Particle, found: Particle, gain: Array) -> tuple[Particle, Array]:
    differs = (found.point != particles.point).any(axis=1)
    accepted = differs & (jnp.log(jax.random.uniform(key, gain.shape)) < gain)

    def either(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(accepted, range(1, new.ndim)), new, old)

    return jax.tree.map(either, found, particles), accepted
