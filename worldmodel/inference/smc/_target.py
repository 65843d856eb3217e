"""The density that SMC samples: the model, replayed over a particle's window of steps.

Images are scored inside the loop and never leave it, so memory does not grow with particles × frames × pixels.
With a lag, the window starts from each particle's own state, and a summary stands in for the static part.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.distributions import Delta

from .._conditioning import Data, Structure, with_nan
from .._densities import Factors
from .._directions import RADIAL_SCALE
from .._scoring import Scorer
from .._sites import Layout, transform_to
from ._residuals import robust_likelihood
from ._space import Space, parameter_sites
from ._summary import Normal

# The columns of a part's terms: the log density that it was first drawn from, and the rest, robust and exact.
BASE, ROBUST, EXACT = range(3)


class Window(NamedTuple):
    """What all particles share in one replay.

    Attributes:
        time: How many steps have been taken in.
        rows: How many of the newest to replay.
        extend: Draw the newest step's latents anew.
        summary: Of the static parameters, given the steps before the window.
    """

    time: Array
    rows: Array
    extend: Array
    summary: Normal


class Particle(NamedTuple):
    """A point, and what a replay found there. In a population, each array's first axis is the particle.

    Attributes:
        anchor: The episode's state before the window, once the window has left the episode's start.
        second, latest: Its state before the window's second step, and before its newest.
        terms: A row for each step, newest first, and a last row for the static part.
        parameters, log_volume: The static parameters, unconstrained, as `Normal.log_density` takes them.
        derived: The deterministic sites: static, and of each step.
    """

    point: Float[Array, " size"]
    anchor: list[Array]
    second: list[Array]
    latest: list[Array]
    terms: Float[Array, "parts 3"]
    parameters: Float[Array, " parameters"]
    log_volume: Array
    derived: tuple[Array, Array]

    def with_newest_step(self, other: "Particle") -> "Particle":
        """For a population, after a replay of that step alone."""
        derived = self.derived[0], self.derived[1].at[:, 0].set(other.derived[1][:, 0])
        return self._replace(
            point=other.point, terms=self.terms.at[:, 0].set(other.terms[:, 0]), derived=derived
        )


class Target:
    """Scores one particle.

    The series in `data` may be a ring buffer, as step t is read from row t mod its length. The proposal is given the
    first `shown` rows.
    """

    def __init__(
        self, structure: Structure, window: int, lagged: bool, shown: int, proposal: Any, step_proposal: Any
    ) -> None:
        self.structure, self.lagged, self._shown = structure, lagged, shown
        self._proposal, self._step_proposal = proposal, step_proposal
        self.space = Space(Layout(structure.static), Layout(structure.per_step), window)
        self.static_derived, self.step_derived = map(Layout, structure.derived)
        self.learns = lagged and bool(self.space.parameters.any())
        self._parameters = [site.name for site in parameter_sites(structure.static)] if lagged else []

    def draw(self, seed: Array, data: Data, key: Array) -> Particle:
        """A particle with static latents from the proposal or the prior, not yet scored."""
        space, key = self.space, _key(key, seed)
        blank = space.static.values(jnp.zeros(space.static.size))[0]
        proposed, _ = self._propose(data, blank, key, True)
        redraw = {name: True for name in blank if name not in proposed}
        scorer, rollout = self.structure.start(data, blank | proposed, key, redraw=redraw, guides=data.guides)
        point = (
            jnp.zeros(space.size)
            .at[: space.static_size]
            .set(jnp.append(_coordinates(space.static, scorer.values, key), seed))
        )
        state = self.structure.model.state(rollout.carry) if rollout and space.window else []
        rows = len(space.split(point)[1])
        derived = jnp.zeros(self.static_derived.size), jnp.zeros((rows, self.step_derived.size))
        anchor = state if self.lagged else []
        return Particle(
            point, anchor, anchor, state, jnp.zeros((rows + 1, 3)), *self._unconstrained(scorer), derived
        )

    def replay(self, point: Array, anchor: list[Array], window: Window, data: Data, key: Array) -> Particle:
        space, slid = self.space, window.time > window.rows
        static, rows = space.split(point)
        values, log_jacobian = space.static.values(static)
        scorer, rollout = self.structure.start(data, values, _key(key, static[-1]), guides=data.guides)
        first = _terms(scorer, log_jacobian, *self._propose(data, values, _key(key, static[-1]), False))
        parameters, log_stretch = self._unconstrained(scorer)
        log_volume = jnp.where(jnp.isfinite(scorer.prior), log_jacobian - log_stretch, -jnp.inf)
        if self.lagged:
            stand_in = window.summary.log_density(parameters, log_volume) if self.learns else 0
            first = jnp.where(slid, jnp.zeros(3).at[BASE].set(stand_in), first)
        terms = jnp.zeros((len(rows) + 1, 3)).at[-1].set(first)
        derived = jnp.zeros((len(rows), self.step_derived.size))
        state = self.structure.model.state(rollout.carry) if rollout and space.window else []
        if self.lagged:
            state = jax.tree.map(partial(jnp.where, slid), anchor, state)
        second = state if self.lagged else []

        @jax.jit
        def one_step(age: Array, vector: Array, state: list[Array]) -> tuple[Any, list[Array]]:
            fresh = window.extend & (age == 0)
            scorer, proposed, state = self._step(
                rollout, vector, state, window.time - 1 - age, fresh, data, key
            )
            drawn = _coordinates(space.step, scorer.values, _key(key, vector[-1]))
            vector = vector.at[:-1].set(jnp.where(fresh, drawn, vector[:-1]))
            found = _terms(scorer, space.step.values(vector)[1], *proposed)
            return (vector, found, self.step_derived.vector(scorer.derived)), state

        def older_step(*args: Any) -> tuple[Any, list[Array]]:
            (vector, *scored), state = one_step(*args)
            if (
                self.lagged and space.window == 1
            ):  # the step is leaving the window, so it need not be rendered
                scored = list(map(jnp.zeros_like, scored))
            return (vector, *scored), state

        def body(index: Array, so_far: Any) -> Any:
            (rows, terms, derived), state, second = so_far
            age = window.rows - 1 - index
            # Scoring does not need the state after the newest step, and physics is costly.
            found, state = jax.lax.cond(
                age > 0, older_step, lambda *args: (one_step(*args)[0], args[2]), age, rows[age], state
            )
            second = jax.tree.map(partial(jnp.where, index == 0), state, second) if self.lagged else []
            return (
                [x.at[age].set(row) for x, row in zip((rows, terms, derived), found, strict=True)],
                state,
                second,
            )

        if space.window:
            start = [rows, terms, derived], state, second
            (rows, terms, derived), state, second = jax.lax.fori_loop(0, window.rows, body, start)
        outside = self.static_derived.vector(scorer.derived)
        return Particle(
            jnp.append(static, rows), anchor, second, state, terms, parameters, log_volume, (outside, derived)
        )

    def with_parameters(self, point: Array, parameters: Array, data: Data, key: Array) -> Array:
        """A point with other static parameters, which are given unconstrained."""
        layout, start = self.space.static, 0
        values = layout.values(point)[0]
        scorer, _ = self.structure.start(data, values, _key(key, point[layout.size]))
        for name in self._parameters:
            transform = transform_to(scorer.supports[name])
            shape = transform.inverse_shape(values[name].shape)
            values[name] = transform(parameters[start : (start := start + math.prod(shape))].reshape(shape))
        at = np.flatnonzero(self.space.parameters)
        return point.at[at].set(layout.vector(values)[at])

    def scorers(self, particle: Particle, time: Array, data: Data, key: Array) -> list[Scorer]:
        """The static part and any newest step, scored again for what a replay does not keep."""
        static, rows = self.space.split(particle.point)
        scorer, rollout = self.structure.start(
            data, self.space.static.values(static)[0], _key(key, static[-1])
        )
        if not self.space.window:
            return [scorer]
        return [
            scorer,
            self._step(rollout, rows[0], particle.latest, jnp.maximum(time - 1, 0), False, data, key)[0],
        ]

    def _step(
        self, rollout: Any, vector: Array, state: list[Array], t: Array, fresh: Any, data: Data, key: Array
    ) -> tuple[Scorer, tuple[dict[str, Array], Array], list[Array]]:
        key, values = _key(key, vector[-1]), self.space.step.values(vector)[0]
        guides = {name: guide for name, guide in (data.guides or {}).items() if name in values}
        row, guides = row_of((data.series, guides), t)
        proposed: tuple[dict[str, Array], Array] = {}, jnp.zeros(())
        if self._step_proposal is not None:
            carry = self.structure.model.with_state(rollout.carry, state)
            proposed = run_proposal(partial(self._step_proposal, carry, with_nan(row)), values, key, fresh)
        redraw = {name: fresh for name in values if name not in proposed[0]}
        scorer, state = self.structure.step(
            rollout, state, t, values | proposed[0], row, key, redraw=redraw, guides=guides
        )
        return scorer, proposed, state

    def _propose(
        self, data: Data, values: dict[str, Array], key: Array, draw: bool
    ) -> tuple[dict[str, Array], Array]:
        if self._proposal is None:
            return {}, jnp.zeros(())
        shown = data.static | jax.tree.map(lambda series: series[: self._shown], data.series)
        if hasattr(self._proposal, "_propose"):
            proposed: tuple[dict[str, Array], Array] = self._proposal._propose(shown, values, key, draw)
            return proposed
        return run_proposal(partial(self._proposal, with_nan(shown)), values, key, draw)

    def _unconstrained(self, scorer: Scorer) -> tuple[Array, Array]:
        """A normal distribution cut off at a bound would narrow at every step, so the summary has no bounds."""
        free, log_jacobian = [jnp.zeros(0)], jnp.zeros(())
        for name in self._parameters:
            transform, value = transform_to(scorer.supports[name]), scorer.values[name]
            unconstrained = jnp.nan_to_num(
                transform.inv(value), posinf=17, neginf=-17
            )  # of a value on its bound
            log_jacobian += jnp.sum(transform.log_abs_det_jacobian(unconstrained, value))
            free.append(unconstrained.ravel())
        return jnp.concatenate(free), log_jacobian


def row_of(buffers: Any, t: Array) -> Any:
    """Step t's, from a pytree of ring buffers."""
    return jax.tree.map(lambda rows: jnp.asarray(rows)[t % len(rows)], buffers)


def _coordinates(layout: Layout, values: Mapping[str, Array], key: Array) -> Array:
    """Of values that have just been drawn. A unit vector also gets a norm, from the prior that its transform has."""
    vector = layout.vector(values)
    for index, (_, at) in enumerate(layout.of_kind("sphere")):
        noise = jax.random.normal(jax.random.fold_in(key, 2**31 + index), (*at.shape[:-1], 1))
        vector = vector.at[at].multiply(jnp.broadcast_to(jnp.exp(RADIAL_SCALE * noise), at.shape))
    return vector


def run_proposal(
    proposal: Callable[[], Any], values: Mapping[str, Array], key: Array, draw: Array | bool
) -> tuple[dict[str, Array], Array]:
    """The values of the sites that a proposal samples, drawn or as given, and their log density under it."""
    scorer = _ProposalScorer(values, {}, key, redraw=dict.fromkeys(values, draw))
    with scorer.alone():
        proposal()
    if not scorer.values:
        raise ValueError(
            "the proposal samples nothing: it must call numpyro.sample with the name of a latent"
        )
    return scorer.values, scorer.prior


class _ProposalScorer(Scorer):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            name, shape = msg["name"], msg["fn"].shape(msg["kwargs"]["sample_shape"])
            if name not in self._latents:
                raise ValueError(
                    f"the proposal samples {name!r}, but the latents there are {', '.join(self._latents)}"
                )
            if isinstance(Factors.of(msg).base, Delta) and self._latents[name].dtype.kind == "f":
                raise ValueError(
                    f"the proposal gives {name!r} a Delta, which has no density to correct it by: use a narrow Normal"
                )
            if shape != self._latents[name].shape:
                raise ValueError(
                    f"the proposal gives {name!r} the shape {shape}, not {self._latents[name].shape}"
                )
        super().process_message(msg)


def _terms(scorer: Scorer, log_jacobian: Array, proposed: Mapping[str, Array], log_proposal: Array) -> Array:
    base = sum(prior for name, prior in scorer.priors.items() if name not in proposed) + log_proposal
    excess = sum(scorer.priors[name] for name in proposed) - log_proposal
    terms = jnp.stack([base + log_jacobian, robust_likelihood(scorer) + excess, scorer.likelihood + excess])
    return jnp.where(jnp.isnan(terms), -jnp.inf, terms)  # as when a draw makes the physics diverge


def _key(key: Array, seed: Array) -> Array:
    return jax.random.fold_in(key, seed.astype(jnp.uint32))
