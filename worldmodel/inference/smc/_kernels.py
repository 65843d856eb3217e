"""Metropolis–Hastings proposals for any model.

A kernel proposes for one group of particles, and may take its shape from the others, as the moves of an ensemble
sampler do. It has a variant for each block of coordinates. The sampler chooses among the variants of all kernels, and
tunes a scale for each.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float

from ._cues import Cues
from ._fit import Fit, fitted_coordinates
from ._space import Block, Chart, Points, Space
from ._target import run_proposal

CHOICES = 8  # random numbers for each particle, besides those for each coordinate

Proposed = tuple[Points, Float[Array, " particles"]]
"""New points, and the log density of proposing the way back less that of the way there."""


class Group(NamedTuple):
    """All that a kernel is given.

    Attributes:
        own, others: The group's coordinates in `chart`, and those of the other particles.
        mask: The coordinates of the chosen variant that may move now.
        active: All that may.
        mean, spread: Of each coordinate when it was first drawn.
        normal, uniform, choices: Random numbers. Only one kernel runs, so all can be given the same.
    """

    points: Points
    own: Points
    others: Points
    fit: Fit
    chart: Chart
    cues: Cues
    variant: Array
    scale: Array
    mask: Bool[Array, "particles size"]
    active: Bool[Array, " size"]
    mean: Float[Array, " size"]
    spread: Float[Array, " size"]
    normal: Points
    uniform: Points
    choices: Float[Array, "choices particles"]
    key: Array

    def pick(self, choice: int, count: int) -> Array:
        """A whole number below `count` for each particle."""
        return jnp.minimum(self.choices[choice] * count, count - 1).astype(int)

    def symmetric(self, points: Points) -> Proposed:
        return points, jnp.zeros(len(points))


@runtime_checkable
class Kernel(Protocol):
    """
    Attributes:
        _share: Its weight among the picks that do not go by results.
        _is_local: Whether its jumps count towards forgetting a copy. A swap goes far, but a second one undoes it.
    """

    _share: ClassVar[float]
    _is_local: ClassVar[bool]

    def _variants(self, space: Space) -> Sequence[Block]: ...
    def _propose(self, space: Space, group: Group) -> Proposed: ...


@dataclass(frozen=True)
class RandomWalk:
    """A normal step of some of a block's coordinates, shaped like the prior, with sizes from tiny to the prior's own.

    It needs nothing of the population, so it works when that has lost its spread or has lost a body.
    """

    _share: ClassVar = 3.0
    _is_local: ClassVar = True

    def _variants(self, space: Space) -> list[Block]:
        return space.blocks(space.real | space.turns)

    def _propose(self, space: Space, group: Group) -> Proposed:
        far, size, share, twist = group.choices[:4, :, None]
        # A step's noise may have long tails, which the deviation of a few draws does not show.
        longest = np.where(space.age < 0, 1, 10)[None]
        size = jnp.where(
            far < 0.25, group.scale**size * longest ** (1 - size), group.scale * 10 ** (size - 0.5)
        )
        uniform = jnp.where(group.mask, group.uniform, 2)
        moves = group.mask & (uniform <= jnp.maximum(uniform.min(axis=1, keepdims=True), 2 * share**2))
        spread = jnp.where(space.turns[None], 6**twist, 1) * group.spread[None]
        return group.symmetric(
            space.displaced(group.points, jnp.where(moves, size * spread * group.normal, 0))
        )


@dataclass(frozen=True)
class DifferentialEvolution:
    """A step along the difference of two other particles. One in ten is whole, to jump between modes.

    From ter Braak (2006), "A Markov chain Monte Carlo version of the genetic algorithm Differential Evolution".
    """

    _share: ClassVar = 0.5
    _is_local: ClassVar = True

    def _variants(self, space: Space) -> list[Block]:
        return space.blocks(space.real | space.turns)

    def _propose(self, space: Space, group: Group) -> Proposed:
        first, second = (group.others[group.pick(choice, len(group.others))] for choice in (0, 1))
        size = jnp.where(group.choices[2] < 0.1, 1, group.scale * 4 ** (group.choices[3] - 0.5))
        steps = jnp.where(group.mask, size[:, None] * (first - second), 0)
        return group.symmetric(group.chart.shifted(space, group.points, steps))


@dataclass(frozen=True)
class CrankNicolson:
    """A step towards a fresh draw from a normal distribution that is fitted to the other particles.

    With N(m, C) as that of the block given the rest, x' = m + √(1 - s²) (x - m) + s √C ε leaves it unchanged. So a
    posterior that is nearly normal is sampled in a few sweeps, whatever its dimension. From Cotter et al. (2013),
    "MCMC methods for functions".
    """

    _share: ClassVar = 1.0
    _is_local: ClassVar = True

    def _variants(self, space: Space) -> list[Block]:
        return [block for block in space.blocks(space.real | space.turns) if not block.any_step]

    def _propose(self, space: Space, group: Group) -> Proposed:
        fit, count, at = group.fit, len(group.others), fitted_coordinates(space)
        usable = group.active & group.chart.free(space) & (fit.variance > 0)
        block, spread = group.mask[0] & usable, jnp.sqrt(jnp.where(usable, fit.variance, 1))
        own = (group.own - fit.mean[None]) / spread[None]
        size = jnp.minimum(group.scale * 3 ** (group.choices[0] - 0.5), 1)[:, None]

        # A fit to few particles is mostly noise in many dimensions, so it is given only the coordinates that are
        # clearly related to the block. A block that is too large by itself gets a diagonal one.
        likeness = jnp.abs(jnp.where(block[at][:, None], fit.correlation, 0)).max(axis=0, initial=0)
        related = block[at] | (usable[at] & (likeness > 2.0 / np.sqrt(count)))
        fitted = jnp.where(related.sum() < count, related, block[at] & (block[at].sum() < count))
        eye, inside = jnp.eye(len(at)), block[at] & fitted
        correlation = jnp.where(jnp.outer(fitted, fitted) & (eye == 0), fit.correlation, eye)
        precision = cho_solve((jnp.linalg.cholesky(correlation + 1e-5 * eye), True), eye)
        root = jnp.linalg.cholesky(jnp.where(jnp.outer(inside, inside), precision, eye))
        # Fitted variances are too small, by the share of the data that the regression on the rest used up.
        widen = 1.1 * jnp.sqrt(1 + 0.5 * fitted.sum() / count)
        pull = jnp.where(fitted[None], own[:, at], 0) @ precision
        whitened = solve_triangular(root, jnp.where(inside[None], pull, 0).T, lower=True).T
        old = (
            jnp.where(block[None], own.at[:, at].set(jnp.where(inside[None], whitened, own[:, at])), 0)
            / widen
        )

        new = jnp.where(block[None], jnp.sqrt(1 - size**2) * old + size * group.normal, 0)
        steps = (new - old).at[:, at].set(solve_triangular(root, (new - old)[:, at].T, lower=True, trans=1).T)
        goal = group.own + widen * spread[None] * steps
        points, log_volume = group.chart.carried(space, group.points, group.own, goal)
        return points, log_volume + ((new**2).sum(axis=1) - (old**2).sum(axis=1)) / 2


@dataclass(frozen=True)
class DiscreteWalk:
    """About one discrete value or seed changes: to any other if they are few, or else by a step that can be long."""

    _share: ClassVar = 2.0
    _is_local: ClassVar = True

    def _variants(self, space: Space) -> list[Block]:
        return [*space.blocks(space.discrete), *space.blocks(space.seeds)]

    def _propose(self, space: Space, group: Group) -> Proposed:
        values, uniform = group.points, jnp.where(group.mask, group.uniform, 2)
        usual = group.choices[0][:, None] / group.mask.sum(axis=1, keepdims=True).clip(1)
        changes = group.mask & (uniform <= jnp.maximum(uniform.min(axis=1, keepdims=True), usual))
        known = np.isfinite(space.high - space.low)[None]
        low, count = np.where(known, space.low, 0), np.where(known, space.high - space.low + 1, 1)
        share = jax.scipy.special.ndtr(group.normal)
        other = jnp.minimum(jnp.floor(share * (count - 1)), count - 2)
        anywhere = low + other + (low + other >= values)
        nearby = values + jnp.sign(group.normal) * jnp.floor(1 / (1 - jnp.abs(2 * share - 1)).clip(1e-4))
        far = known & ((count <= 16) | space.seeds[None] | (group.choices[1][:, None] < 0.5))
        return group.symmetric(jnp.where(changes, jnp.where(far, anywhere, nearby), values))


@dataclass(frozen=True)
class Metropolis:
    """A move of your own.

    Attributes:
        proposal: A NumPyro function that is given the latents by name, and samples new values for some of them
            under the same names. Those of a step are the newest step's. The move is corrected by its density both ways.
    """

    proposal: Callable[[dict[str, Array]], Any]

    _share: ClassVar = 3.0
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [Block((space.age <= 0) & ~space.seeds)]

    def _propose(self, space: Space, group: Group) -> Proposed:
        def read(point: Array) -> tuple[dict[str, Array], Array]:
            values, log_jacobian = space.static.values(point)
            newest, more = space.step.values(point[space.static_size :]) if space.window else ({}, 0)
            return values | newest, log_jacobian + more

        def one(key: Array, point: Array) -> tuple[Array, Array]:
            old, log_jacobian = read(point)
            drawn, there = run_proposal(partial(self.proposal, old), old, key, True)
            _, back = run_proposal(partial(self.proposal, old | drawn), old, key, False)
            moved = point
            for layout, start in ((space.static, 0), (space.step, space.static_size))[
                : 1 + bool(space.window)
            ]:
                for name in drawn.keys() & layout.indices.keys():
                    at = layout.indices[name].ravel()
                    moved = moved.at[start + at].set(layout.vector(old | drawn)[at])
            # The sampler's density is of the coordinates, and the proposal's is of the values.
            return moved, back - there + log_jacobian - read(moved)[1]

        return jax.vmap(one)(jax.random.split(group.key, len(group.points)), group.points)
