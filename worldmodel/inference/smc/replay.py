"""The compiled half of SMC: run the model for one particle. `ChunkedMap` does so for all of them.

A particle is a vector for the static latents and one for each step in a window. Each ends in a seed, from which
come the draws that are not stored. Images are scored inside the loop and never leave it, so memory does not grow
with particles × frames × pixels.

Each array that enters or leaves a compiled call costs as much as rendering several frames, so a particle's state
travels as one vector for each dtype, and a plan's numbers as one array.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ...batching._chunks import ChunkedMap
from .._conditioning import Data, Structure, with_nan
from .._scoring import Scorer
from .._sites import Layout

# The columns of a part's terms. Excess is the prior over the proposal, for the latents that were proposed. The
# values of its deterministic sites follow.
PRIOR, LIKELIHOOD, EXCESS, DERIVED = range(4)


SoFar = tuple[Array, Array, list[Array]]  # the rows' terms, the rows, and the state


Packed = dict[str, Any]  # a state's numbers, by dtype


class Particle(NamedTuple):
    static: Float[Any, " static"]
    rows: Float[Any, "window step"]
    state: Packed


class Span(NamedTuple):
    """Which steps a replay runs, and how.

    Attributes:
        time: The number of the step in the window's first row.
        first, last: Run the rows from `first` up to but not including `last`.
        resume: Start from the particle's state, and not from the episode's first carry.
        extend: Draw these rows' latents anew.
        finish: Work out the state after the last row too. Scoring does not need it, and physics is dear.
    """

    time: Any
    first: Any
    last: Any
    resume: Any
    extend: Any = False
    finish: Any = False


class Plan(NamedTuple):
    """What all particles share in one replay.

    Attributes:
        data: With the window's observations as its series.
        shown: What the proposal for the static latents is shown.
        span: The numbers of a `Span`.
    """

    data: Data
    shown: Any
    key: Any
    span: Any


class Replayed(NamedTuple):
    static_terms: Float[Any, " terms"]
    row_terms: Float[Any, "window row_terms"]
    rows: Float[Any, "window step"]
    state: Packed


class Programs:
    """`draw` gives a particle's static vector from a seed, and `replay` scores a particle."""

    def __init__(self, structure: Structure, proposal: Any, step_proposal: Callable[..., Any] | None) -> None:
        self._structure, self._proposal, self._step_proposal = structure, proposal, step_proposal
        self.static, self.step = Layout(structure.static), Layout(structure.per_step)
        self.static_derived, self.step_derived = map(Layout, structure.derived)
        self.draw, self.replay = ChunkedMap(self._draw), ChunkedMap(self._replay)

    def _draw(self, seed: Array, plan: Plan) -> Array:
        key, blank = _key(plan, seed), self.static.values(jnp.zeros(self.static.size))[0]
        proposed, _ = self._propose(plan, blank, key, True)
        redraw = {name: True for name in blank if name not in proposed}
        scorer, _ = self._structure.start(plan.data, blank | proposed, key, redraw=redraw)
        return jnp.append(self.static.vector(scorer.values), seed)

    def _replay(self, particle: Particle, plan: Plan) -> Replayed:
        structure, key = self._structure, _key(plan, particle.static[-1])
        values, log_jacobian = self.static.values(particle.static)
        scorer, rollout = structure.start(plan.data, values, key)
        static_terms = _terms(
            scorer, self.static_derived, log_jacobian, *self._propose(plan, values, key, False)
        )
        row_terms = jnp.zeros((len(particle.rows), DERIVED + self.step_derived.size))
        if rollout is None or not len(particle.rows):
            return Replayed(static_terms, row_terms, particle.rows, {})
        span = Span(*plan.span[:3], *plan.span[3:] > 0)

        @jax.jit
        def step(index: Array, so_far: SoFar) -> SoFar:
            row_terms, rows, state = so_far
            vector, seen = rows[index], jax.tree.map(itemgetter(index), plan.data.series)
            key, values = _key(plan, vector[-1]), self.step.values(vector)[0]
            proposed: dict[str, Array] = {}
            log_proposal = jnp.zeros(())
            if self._step_proposal is not None:
                carry = structure.model.with_state(rollout.carry, state)
                guide = partial(self._step_proposal, carry, with_nan(seen))
                proposed, log_proposal = _run_guide(guide, values, key, span.extend)
            redraw = {name: span.extend for name in values if name not in proposed}
            scorer, state = structure.step(
                rollout, state, span.time + index, values | proposed, seen, key, redraw=redraw
            )
            vector = vector.at[:-1].set(jnp.where(span.extend, self.step.vector(scorer.values), vector[:-1]))
            terms = _terms(scorer, self.step_derived, self.step.values(vector)[1], proposed, log_proposal)
            return row_terms.at[index].set(terms), rows.at[index].set(vector), state

        def step_as_needed(index: Array, so_far: SoFar) -> SoFar:
            def scored_only(index: Array, so_far: SoFar) -> SoFar:
                row_terms, rows, _ = step(index, so_far)
                return row_terms, rows, so_far[2]

            after: SoFar = jax.lax.cond(
                span.finish | (index < span.last - 1), step, scored_only, index, so_far
            )
            return after

        state = jax.tree.map(
            partial(jnp.where, span.resume), self.unpack(particle.state), structure.model.state(rollout.carry)
        )
        first = row_terms, particle.rows, state
        row_terms, rows, state = jax.lax.fori_loop(span.first, span.last, step_as_needed, first)
        return Replayed(static_terms, row_terms, rows, _pack(state))

    def blank_states(self, count: int) -> Packed:
        packed = jax.eval_shape(_pack, self._state_types)
        return {name: np.zeros((count, *like.shape), like.dtype) for name, like in packed.items()}

    def unpack(self, packed: Packed) -> list[Any]:
        """The leaves of one state, or of a batch of them."""
        leaves, used = [], dict.fromkeys(packed, 0)
        for like in self._state_types:
            name = like.dtype.name
            start, used[name] = used[name], used[name] + math.prod(like.shape)
            leaves.append(packed[name][..., start : used[name]].reshape(packed[name].shape[:-1] + like.shape))
        return leaves

    @property
    def _state_types(self) -> list[Any]:
        return [like for like in self._structure.model.state_types if like is not None]

    def _propose(
        self, plan: Plan, values: dict[str, Array], key: Array, draw: bool
    ) -> tuple[dict[str, Array], Array]:
        if self._proposal is None:
            return {}, jnp.zeros(())
        if hasattr(self._proposal, "_propose"):
            proposed: tuple[dict[str, Array], Array] = self._proposal._propose(plan.shown, values, key, draw)
            return proposed
        return _run_guide(partial(self._proposal, with_nan(plan.shown)), values, key, draw)


def _pack(state: Sequence[Array]) -> Packed:
    names = sorted({leaf.dtype.name for leaf in state})  # so that every process traces the same program
    return {n: jnp.concatenate([leaf.ravel() for leaf in state if leaf.dtype.name == n]) for n in names}


def _run_guide(
    guide: Callable[[], Any], values: Mapping[str, Array], key: Array, draw: Array | bool
) -> tuple[dict[str, Array], Array]:
    """The values of the sites that a proposal samples, and their log density under it."""
    scorer = _Guide(values, {}, key, redraw=dict.fromkeys(values, draw))
    with scorer.alone():
        guide()
    if not scorer.values:
        raise ValueError(
            "the proposal samples nothing: it must call numpyro.sample with the name of a latent"
        )
    return scorer.values, scorer.prior


class _Guide(Scorer):
    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample":
            name, shape = msg["name"], msg["fn"].shape(msg["kwargs"]["sample_shape"])
            if name not in self._latents:
                raise ValueError(
                    f"the proposal samples {name!r}, but the latents there are {', '.join(self._latents)}"
                )
            if shape != self._latents[name].shape:
                raise ValueError(
                    f"the proposal gives {name!r} the shape {shape}, not {self._latents[name].shape}"
                )
        super().process_message(msg)


def _terms(
    scorer: Scorer, derived: Layout, log_jacobian: Array, proposed: Mapping[str, Array], log_proposal: Array
) -> Array:
    excess = sum(scorer.priors[name] for name in proposed) - log_proposal
    return jnp.append(
        jnp.stack([scorer.prior + log_jacobian, scorer.likelihood, excess]), derived.vector(scorer.derived)
    )


def _key(plan: Plan, seed: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(plan.key), seed.astype(jnp.uint32))
