"""One population of sequential Monte Carlo, as pure functions of a pytree.

The particles take in one step of the episode at a time (Chopin 2002, "A sequential particle filter method for static
models"). With p as the density of all that came before and of the new latents, the new observation comes in along

    p · R^τ                    for τ from 0 to 1, and then
    p · R^(2 - τ) · L^(τ - 1)  for τ from 1 to 2,

where L is its likelihood and R is the same with heavy tails. So the path ends at the exact posterior. Each rise of τ
keeps a set share of the particles effective (Del Moral, Doucet and Jasra 2006, "Sequential Monte Carlo samplers"). They
are then resampled, and moved by Metropolis–Hastings until they have forgotten which were copies.

`step` replays the model once for each particle, and holds the only copy of it, because physics is slow to compile.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.ess import log_ess
from blackjax.smc.resampling import systematic
from blackjax.smc.solver import dichotomy
from jax.scipy.special import logsumexp
from jaxtyping import Array

from .._conditioning import Data
from ._kernels import Kernel
from ._schedule import GROUPS, Schedule, Sweep, Tuning
from ._sightings import Sightings, look
from ._space import SEEDS, Chart
from ._summary import SWEEPS, Normal, Samples
from ._target import BASE, EXACT, ROBUST, Particle, Target, Window

EFFECTIVE_SHARE = 0.5
MAX_STAGES = 300  # for one step
FINAL_MOVES = 3  # times as many as in a stage
START_MOVES = 4  # likewise, before a lag freezes the episode's start for good
LONG_SWEEP_EVERY = 3
RELEASE = 0.12  # the temperature by which bodies have found their pixels
COLD = 2.0


class Settings(NamedTuple):
    """What the compiled sampler depends on, besides the model and the kernels.

    Attributes:
        count, chunk: How many particles there are, and how many are replayed at once.
        ahead: How many steps are taken in together with the static part.
        seeded: Whether the density depends on the particles' seeds.
        correlations: The autocorrelations at which moves stop: after a stage, and at the end.
    """

    count: int
    chunk: int
    ahead: int
    seeded: bool
    correlations: tuple[float, float]


class Orders(NamedTuple):
    """What a driver may change between steps.

    Attributes:
        until: How many of the episode's steps to take in.
        final: Whether the draws are wanted then, so that the last moves should be thorough.
        effort: A factor on the moves, which also makes stages finer.
        predict: Only run the next step, for the state before it, and leave its observation out.
    """

    until: Any
    final: Any
    moves: Any
    effort: Any = 1
    predict: Any = False


class Counts(NamedTuple):
    stages: Any
    sweeps: Any
    replays: Any
    rendered: Any  # steps of the episode, over all particles
    least_effective: Any
    acceptance: Any


class State(NamedTuple):
    """The particles, and all that has been learned about how to move them.

    Attributes:
        time: How many of the episode's steps have been taken in. It is -1 before the first replay.
        new: Which parts of the particles' terms are being tempered.
        held: Coordinates that stay as they are while the temperature is low.
        stage, sweep: How many stages this step has had, and how many sweeps this stage.
        impossible: What was observed has no density at any particle.
        mean, spread: Of each coordinate when it was drawn.
        summaries, samples: Of the static parameters: from before each step in the window, and after the newest.
        key: Turns the particles' seeds into the model's random draws.
    """

    particles: Particle
    time: Array
    temperature: Array
    new: Array
    held: Array
    stage: Array
    sweep: Array
    impossible: Array
    log_evidence: Array
    mean: Array
    spread: Array
    summaries: Normal
    samples: Samples
    tuning: Tuning
    sightings: Sightings
    reference: Array
    orders: Orders
    counts: Counts
    key: Array


class Sampler:
    """`init` and `step` for one model."""

    def __init__(self, target: Target, kernels: Sequence[Kernel], settings: Settings) -> None:
        self.target, self.space, self._schedule = target, target.space, Schedule(target.space, kernels)
        self.count, self._chunk, self.ahead, self._seeded, self._correlations = settings
        self._alternates = target.lagged and target.space.window > 1 and target.space.step.size > 0

    def init(self, key: Array, data: Data, orders: Orders) -> State:
        space, (key, seed_key) = self.space, jax.random.split(key)
        seeds = jax.random.randint(seed_key, (self.count,), 0, SEEDS).astype(float)
        particles = self._map(lambda seed: self.target.draw(seed, data, key), seeds)
        size, parts, zero = particles.parameters.shape[1], particles.terms.shape[1], jnp.zeros((), int)
        return State(
            particles=particles,
            time=zero - 1,
            temperature=jnp.array(COLD, float),
            new=jnp.zeros(parts, bool),
            held=jnp.zeros(space.size, bool),
            stage=zero,
            sweep=zero,
            impossible=jnp.array(False),
            log_evidence=jnp.zeros(()),
            mean=jnp.zeros(space.size),
            spread=jnp.zeros(space.size),
            summaries=Normal(jnp.zeros((parts, size)), *jnp.zeros((2, parts, size, size))),
            samples=Samples.of(particles.parameters),
            tuning=self._schedule.start(),
            sightings=Sightings.none(space),
            reference=jnp.zeros((len(space.poses), 4)).at[:, 0].set(1),
            orders=Orders(*(jnp.asarray(each, jnp.result_type(each)) for each in orders)),
            counts=Counts(
                zero,
                zero,
                zero,
                jnp.zeros((), jnp.uint32),
                jnp.array(self.count, float),
                jnp.array(jnp.nan, float),
            ),
            key=key,
        )

    def run(self, key: Array, state: State, data: Data, most: Any) -> State:
        """Step until the orders are met, at most so many times. Splitting a run into several changes nothing."""

        def once(counted: tuple[Array, State]) -> tuple[Array, State]:
            count, state = counted
            return count + 1, self.step(jax.random.fold_in(key, state.counts.replays), state, data)

        return jax.lax.while_loop(
            lambda now: (now[0] < most) & ~self.done(now[1]), once, (jnp.array(0), state)
        )[1]

    def step(self, key: Array, state: State, data: Data) -> State:
        """Take in the next step of the episode, or make one sweep of moves. Then temper as far as needs no moves."""
        propose_key, accept_key, temper_key = jax.random.split(key, 3)
        extend = self._settled(state) | state.orders.predict
        proposers, deciders, phase = (
            [self._propose, self._grow],
            [self._move, self._adopt],
            extend.astype(int),
        )
        if self.target.learns:
            proposers, deciders = (
                [*proposers, partial(self._redraw_parameters, data)],
                [*deciders, self._learn],
            )
            phase = jnp.where(self._mixed(state) & ~extend, 2, phase)
        state, sweep = jax.lax.switch(phase, proposers, propose_key, state)
        # A step that is leaving the window is replayed once more, for the state after it.
        rows = jnp.minimum(state.time, self.space.window + extend)
        old, anchor = state.particles, state.particles.anchor
        if self._alternates:
            short = (phase == 0) & self._is_short(state)
            rows, anchor = jax.tree.map(partial(jnp.where, short), (1, old.latest), (rows, anchor))
        window = Window(state.time, rows, extend, _summary(state, rows))
        found = self._map(
            lambda start: self.target.replay(*start, window, data, state.key), (sweep.points, anchor)
        )
        if self._alternates:
            found = jax.tree.map(partial(jnp.where, short), old.with_newest_step(found), found)
        state = _counted(state, replays=1, rendered=self.count * jnp.maximum(rows, 1))
        state = jax.lax.switch(phase, deciders, accept_key, state, sweep, found)

        stages = state.counts.stages
        state = jax.lax.while_loop(
            lambda state: (
                self._mixed(state) & (state.temperature < COLD) & ~(state.impossible | state.orders.predict)
            ),
            lambda state: self._temper(jax.random.fold_in(temper_key, state.stage), state),
            state,
        )

        def survey(state: State) -> State:
            some = jax.tree.map(lambda leaf: leaf[:: self.count // GROUPS], state.particles)
            rescore = partial(self.target.scorers, time=state.time, data=data, key=state.key)
            seen = look(
                self.space, rescore, state.sightings, some, state.spread * self.active(state), temper_key
            )
            state = _counted(state, rendered=GROUPS)
            state, best = (
                state._replace(sightings=seen),
                state.particles.point[self.log_density(state).argmax()],
            )
            return state._replace(reference=self.chart(state).centered(self.space, best))

        return jax.lax.cond(state.counts.stages > stages, survey, lambda state: state, state)

    def done(self, state: State) -> Array:
        return state.impossible | (
            (state.orders.predict | self._settled(state)) & (state.time >= state.orders.until)
        )

    def log_density(self, state: State, particles: Particle | None = None) -> Array:
        """Of the present target, less a constant."""
        terms = (state.particles if particles is None else particles).terms
        exact = jnp.where(state.new, jnp.maximum(state.temperature - 1, 0), 1)
        robust = jnp.where(state.new, 1 - jnp.abs(state.temperature - 1), 0)
        weights = jnp.stack([jnp.ones_like(exact), robust, exact], axis=1)[None]
        return jnp.where(weights > 0, weights * terms, 0).sum(axis=(1, 2))

    def draws(self, particles: Particle, rows: slice) -> tuple[dict[str, Array], dict[str, Array]]:
        """The static sites' values, and those of some of the window's steps in the order of time."""
        space, target, (static, steps) = self.space, self.target, self.space.split(particles.point)

        def values(layouts: Any, *vectors: Array) -> dict[str, Array]:
            return layouts[0].values(vectors[0])[0] | layouts[1].values(vectors[1])[0]

        outside = jax.vmap(partial(values, (space.static, target.static_derived)))(
            static, particles.derived[0]
        )
        inside = jax.vmap(jax.vmap(partial(values, (space.step, target.step_derived))))
        return outside, inside(steps[:, rows][:, ::-1], particles.derived[1][:, rows][:, ::-1])

    def chart(self, state: State) -> Chart:
        space, seen = self.space, state.sightings
        static = int((space.age[space.poses[:, 0]] < 0).sum())
        # An older step's pose is of the same body as the newest step's.
        current = np.append(
            np.arange(static), np.resize(np.arange(static, space.current), len(space.poses) - static)
        )
        current = current.astype(int)
        return Chart(state.reference, seen.turns[current], seen.spins[current])

    def active(self, state: State) -> Array:
        """The coordinates that may move."""
        space = self.space
        static = (space.age < 0) & (space.parameters | (state.time <= space.window))
        in_window = (space.age >= 0) & (space.age < jnp.minimum(state.time, space.window))
        held = state.held & (state.temperature < RELEASE)
        return (
            (static | in_window)
            & ~held
            & ((state.spread > 0) | space.discrete)
            & (self._seeded | ~space.seeds)
        )

    def _is_short(self, state: State) -> Array:
        """With a lag, most sweeps move only the newest step, which needs no physics."""
        return (state.time > self.space.window) & (state.counts.sweeps % LONG_SWEEP_EVERY > 0)

    def _settled(self, state: State) -> Array:
        """Whether the newest step has been taken in."""
        learned = (state.time < 0) | (state.samples.sweeps >= SWEEPS * self.target.learns)
        return self._mixed(state) & (state.temperature == COLD) & learned

    def _mixed(self, state: State) -> Array:
        """Whether this stage has had enough moves."""
        space, orders, active = self.space, state.orders, self.active(state)
        last = orders.final & (state.time >= orders.until) & (state.temperature == COLD)
        most = orders.moves * orders.effort * jnp.where(last, FINAL_MOVES, 1)
        most *= jnp.where(self.target.lagged & (state.time <= space.window), START_MOVES, 1)
        watched = active & (space.age <= 0) & (self.chart(state).free(space) | space.discrete | space.seeds)
        correlation = jnp.sqrt(
            (state.tuning.correlation**2 * watched[None]).sum() / (GROUPS * watched.sum().clip(1))
        )
        enough = jnp.where(last, self._correlations[1], self._correlations[0]) ** orders.effort
        return (
            (state.time < 0)
            | (state.sweep >= most)
            | (correlation <= enough)
            | ~self._schedule.can_move(active)
        )

    def _grow(self, key: Array, state: State) -> tuple[State, Sweep]:
        """Make room for a new step. Its latents are drawn when it is replayed."""
        space, points, first = self.space, state.particles.point, state.time < 0
        time, ages = jnp.where(first, self.ahead, state.time + 1), np.arange(len(state.new))
        state = state._replace(time=time, new=jnp.where(first, (ages < time) | (ages == ages[-1]), ages == 0))
        if space.window:
            seeds = jax.random.randint(key, (self.count, space.window + 1), 0, SEEDS).astype(float)
            rows = jnp.zeros((*seeds.shape, space.step_size)).at[..., -1].set(seeds)
            begun = points.at[:, space.static_size :].set(rows.reshape(self.count, -1))
            points = jnp.where(first, begun, space.aged(points, rows[:, 0]))
            mean, spread, correlation = (
                space.aged(x, jnp.zeros((*x.shape[:-1], space.step_size)))
                for x in (state.mean, state.spread, state.tuning.correlation)
            )
            state = state._replace(
                mean=mean, spread=spread, tuning=state.tuning._replace(correlation=correlation)
            )
        if self.target.learns:
            summaries = jax.tree.map(
                lambda older, newest: jnp.roll(older, 1, axis=0).at[0].set(newest),
                state.summaries,
                state.samples.summary(),
            )
            state = state._replace(summaries=summaries, samples=Samples.of(state.particles.parameters))
        return state, Sweep(points, jnp.zeros(self.count), jnp.zeros(GROUPS, int))

    def _adopt(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        space = self.space
        if self.target.lagged:
            found = self._slide(state, found)
        drawn = jnp.where(space.age < 0, state.new[-1], state.new[space.age])
        finite = jnp.isfinite(found.point)
        mean = found.point.mean(axis=0, where=finite)
        varies = found.point.max(axis=0, where=finite, initial=-jnp.inf) > found.point.min(
            axis=0, where=finite, initial=jnp.inf
        )
        spread = jnp.where(varies, found.point.std(axis=0, where=finite), 0)
        if len(at := space.poses[:, 3:]):
            likeness = ((found.point[1:, at] * found.point[:-1, at]).sum(axis=-1) ** 2).mean(axis=0)
            spread = spread.at[at].set(jnp.sqrt(jnp.maximum(2 * (1 - likeness) / 3, 1e-10))[:, None])
        return state._replace(
            particles=found,
            temperature=jnp.zeros(()),
            held=jnp.zeros_like(state.held),
            stage=0 * state.stage,
            sweep=jnp.full_like(state.sweep, 2**30),  # the last step's moves are over
            mean=jnp.where(drawn, mean, state.mean),
            spread=jnp.where(drawn, spread, state.spread),
        )

    def _slide(self, state: State, found: Particle) -> Particle:
        """Drop the step that has left the window, and score the parameters by the summary that includes it."""
        window, slides = self.space.window, state.time > self.space.window
        static = jnp.zeros((self.count, 3))
        if self.target.learns:
            static = static.at[:, BASE].set(
                _summary(state, window).log_density(found.parameters, found.log_volume)
            )
        terms = found.terms.at[:, window].set(0).at[:, -1].set(static)
        return found._replace(anchor=found.second, terms=jnp.where(slides, terms, found.terms))

    def _propose(self, key: Array, state: State) -> tuple[State, Sweep]:
        rows, active = jnp.minimum(state.time, self.space.window), self.active(state)
        if self._alternates:
            active &= (self.space.age == 0) | ~self._is_short(state)
        prior, points = (state.mean, state.spread), state.particles.point
        tuning, sweep = self._schedule.propose(
            key, state.tuning, points, self.chart(state), state.sightings, prior, active, rows
        )
        return state._replace(tuning=tuning), sweep

    def _redraw_parameters(self, data: Data, key: Array, state: State) -> tuple[State, Sweep]:
        draws = _summary(state, jnp.minimum(state.time, self.space.window)).matched_draws(key, self.count)
        points = jax.vmap(lambda *each: self.target.with_parameters(*each, data, state.key))(
            state.particles.point, draws
        )
        return state, Sweep(points, jnp.zeros(self.count), jnp.zeros(GROUPS, int))

    def _learn(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        summary = _summary(state, jnp.minimum(state.time, self.space.window))
        back, there = (
            summary.log_density(each.parameters, each.log_volume) for each in (state.particles, found)
        )
        new, accept = self._metropolis(key, state, found, back - there)
        return state._replace(particles=new, samples=state.samples.after(new.parameters, accept))

    def _metropolis(
        self, key: Array, state: State, found: Particle, log_ratio: Array
    ) -> tuple[Particle, Array]:
        old, gain = state.particles, self.log_density(state, found) - self.log_density(state) + log_ratio
        accept = (jnp.log(jax.random.uniform(key, gain.shape)) < gain) & (found.point != old.point).any(
            axis=1
        )
        return jax.tree.map(
            lambda a, b: jnp.where(jnp.expand_dims(accept, range(1, a.ndim)), a, b), found, old
        ), accept

    def _move(self, key: Array, state: State, sweep: Sweep, found: Particle) -> State:
        old, chart = state.particles, self.chart(state)
        new, accept = self._metropolis(key, state, found, sweep.log_ratio)
        before, after = jnp.split(chart.coordinates(self.space, jnp.vstack([old.point, new.point])), 2)
        counts = state.counts
        acceptance = jnp.where(counts.sweeps, 0.9 * counts.acceptance + 0.1 * accept.mean(), accept.mean())
        return state._replace(
            particles=new,
            sweep=state.sweep + 1,
            tuning=self._schedule.learn(state.tuning, sweep.variants, before, after, accept),
            counts=counts._replace(sweeps=counts.sweeps + 1, acceptance=acceptance),
        )

    def _temper(self, key: Array, state: State) -> State:
        """Raise the temperature by one stage, and resample."""
        terms = jnp.where(state.new[None, :, None], state.particles.terms, 0).sum(axis=1)
        first_leg = state.temperature < 1
        gains = jnp.where(first_leg, terms[:, ROBUST], terms[:, EXACT] - terms[:, ROBUST])
        possible = jnp.isfinite(gains) & jnp.isfinite(self.log_density(state))
        best = gains.max(where=possible, initial=-jnp.inf)
        gains, end = jnp.where(possible, gains - best, -jnp.inf), jnp.where(first_leg, 1.0, COLD)
        wanted = jnp.log(possible.sum()) + np.log(EFFECTIVE_SHARE) / jnp.sqrt(state.orders.effort)
        most = jnp.log(end - state.temperature)
        least = jnp.minimum(most, jnp.log(jnp.maximum(2e-6 * state.temperature, 1e-30)))
        log_rise = dichotomy(
            lambda log_rise: log_ess(jnp.exp(log_rise) * gains) - wanted, least, most, 1e-2, 30
        )
        log_rise = jnp.where(state.stage >= MAX_STAGES, most, jnp.where(jnp.isnan(log_rise), least, log_rise))
        temperature = jnp.where(
            log_rise == most, end, jnp.minimum(state.temperature + jnp.exp(log_rise), end)
        )
        rise = temperature - state.temperature

        log_total, effective = logsumexp(rise * gains), jnp.exp(log_ess(rise * gains))
        chosen = systematic(key, jnp.exp(rise * gains - log_total), self.count)
        chosen = jnp.where(
            possible[chosen], chosen, gains.argmax()
        )  # rounding can pick a last one of no weight
        distinct = (1 + (jnp.diff(chosen) != 0).sum()) / self.count
        correlation = 1 - distinct * (1 - state.tuning.correlation.mean(axis=0, keepdims=True))
        return state._replace(
            particles=jax.tree.map(lambda leaf: leaf[chosen], state.particles),
            temperature=temperature,
            stage=state.stage + 1,
            sweep=jnp.where(
                distinct > 0.95, jnp.minimum(state.sweep, state.orders.moves * state.orders.effort), 0
            ),
            impossible=~possible.any(),
            log_evidence=state.log_evidence + rise * best + log_total - np.log(self.count),
            tuning=state.tuning._replace(
                correlation=jnp.repeat(correlation, GROUPS, axis=0), fit=state.tuning.fit.resampled()
            ),
            counts=state.counts._replace(
                stages=state.counts.stages + (distinct < 1),
                least_effective=jnp.minimum(state.counts.least_effective, effective),
            ),
        )

    def _map(self, fn: Any, particles: Any) -> Any:
        """In chunks whose images stay in cache."""
        if self._chunk >= self.count:
            return jax.vmap(fn)(particles)
        return jax.lax.map(fn, particles, batch_size=self._chunk)


def _summary(state: State, rows: Array | int) -> Normal:
    """From before the newest so many steps."""
    summary: Normal = jax.tree.map(lambda each: each[jnp.maximum(rows - 1, 0)], state.summaries)
    return summary


def _counted(state: State, **more: Any) -> State:
    totals = {name: getattr(state.counts, name) for name in more}
    totals = {name: total + jnp.asarray(more[name], total.dtype) for name, total in totals.items()}
    return state._replace(counts=state.counts._replace(**totals))
