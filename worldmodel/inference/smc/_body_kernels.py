"""Metropolis–Hastings proposals that carry a body from one mode of a scene's posterior to another."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from jaxtyping import Array

from ... import pose
from ..._geometry.symmetry import CUBE_ROTATIONS
from ._cues import BEHIND, GROUP, POINTS
from ._kernels import Group, Proposed
from ._space import Block, Space, unit

SCATTER = 0.4  # radii, about where a body's origin should be
# The shares of redraws that take all of the position from the data, all but the height, and none of it.
FROM_DATA = np.array([0.6, 0.2, 0.2])


@dataclass(frozen=True)
class Swap:
    """Two items exchange all their values, in every site that has one for each."""

    _share: ClassVar = 0.3
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, table) for table in space.items if len(table) > 1]

    def _propose(self, space: Space, group: Group) -> Proposed:
        def swap(table: np.ndarray) -> Array:
            at = jnp.asarray(table)[_pairs(group, len(table))]
            old = group.points[_each(at), at]
            return group.points.at[_each(at), at].set(
                jnp.where(group.active[at].all(axis=0)[None], old[::-1], old)
            )

        swaps = [partial(swap, table) for table in space.items if len(table) > 1]
        return group.symmetric(jax.lax.switch(group.variant, swaps))


@dataclass(frozen=True)
class Exchange:
    """Two bodies change places, each with its long axis where the other's was, and spun any way about that.

    A body that covers another's pixels lies along them, so this gives the right one a fair start.
    """

    _share: ClassVar = 1.5
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, space.poses[: space.current])] if space.current > 1 else []

    def _propose(self, space: Space, group: Group) -> Proposed:
        pair = _pairs(group, space.current)
        at, axes = jnp.asarray(space.poses)[pair], group.cues.long_axis[pair]
        old, uniform = group.points[_each(at), at], group.uniform[_each(at), at]
        flip = _spin(np.eye(3)[0], 0.5 * (uniform[..., 0] < 0.5))
        turns = (
            old[::-1, :, 3:],
            axes[::-1],
            _spin(np.eye(3)[2], uniform[..., 1]),
            flip,
            pose.quaternion_inverse(axes),
        )
        # It is their visible surfaces that should change places.
        radii, ray = group.cues.radius[pair], group.cues.rays.mean(axis=0)[None, None]
        positions = old[::-1, :, :3] + BEHIND * (radii - radii[::-1])[..., None] * ray
        new = pose.make(positions, unit(reduce(pose.quaternion_multiply, turns)))
        return group.symmetric(
            group.points.at[_each(at), at].set(jnp.where(group.active[at].all(axis=0)[None], new, old))
        )


@dataclass(frozen=True)
class Turn:
    """One body turns in place: by quarter turns, which nearly keep a box's look, about one of its axes, or any way."""

    _share: ClassVar = 1.0
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, at[3:]) for at in space.poses[: space.current]]

    def _propose(self, space: Space, group: Group) -> Proposed:
        at, way = jnp.asarray(space.poses[:, 3:])[group.variant], group.choices[0][:, None]
        quarters = jnp.asarray(CUBE_ROTATIONS.as_quat(scalar_first=True), float)[group.pick(1, GROUP)]
        spin = _spin(jnp.eye(3)[group.pick(1, 3)], group.choices[2])
        turn = jnp.where(way < 0.5, quarters, jnp.where(way < 0.8, spin, unit(group.normal[:, at])))
        return group.symmetric(
            group.points.at[:, at].set(unit(pose.quaternion_multiply(group.points[:, at], turn)))
        )


@dataclass(frozen=True)
class Symmetries:
    """Bodies turn by rotations that leave them looking the same, so that all those modes get their share."""

    _share: ClassVar = 0.3
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, space.poses[: space.current, 3:])] if space.current else []

    def _propose(self, space: Space, group: Group) -> Proposed:
        at, seen = space.poses[: space.current, 3:], group.cues
        uniform, spins = group.uniform[:, at], seen.spins[None, :, None]
        turn = seen.turns[np.arange(len(at))[None], (uniform[..., 0] * GROUP).astype(int) % GROUP]
        turn = jnp.where(
            spins == 1, pose.quaternion_multiply(turn, _spin(np.eye(3)[2], uniform[..., 1])), turn
        )
        turn = jnp.where(spins == 3, unit(group.normal[:, at]), turn)
        # Some turn only a few bodies, in case the prior or a texture tells one's symmetric poses apart.
        turns = group.active[at][None] & (uniform[..., 2:3] < 0.3 + 1.4 * group.choices[0][:, None, None])
        old = group.points[:, at]
        return group.symmetric(
            group.points.at[:, at].set(jnp.where(turns, unit(pose.quaternion_multiply(old, turn)), old))
        )


@dataclass(frozen=True)
class Redraw:
    """One body goes to just behind an observed point that the particles do not explain, or anywhere in its prior.

    This is data-driven MCMC, as in Tu and Zhu (2002). The proposal is a mixture whose density is known, and its broad
    part makes the way back possible. A body may have been lifted or have fallen since its pose was drawn, so the points
    are also tried less the way that it has travelled, and with any height.
    """

    _share: ClassVar = 1.5
    _is_local: ClassVar = True

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, at) for at in space.poses[: space.current]]

    def _propose(self, space: Space, group: Group) -> Proposed:
        at, seen = jnp.asarray(space.poses)[group.variant], group.cues
        radius, free = seen.radius[group.variant], group.active[at[:3]][None]
        travelled = (np.arange(POINTS) % 2)[:, None] * seen.travel[group.variant][None]
        centers = seen.points + BEHIND * radius * seen.rays - travelled
        mean, spread = group.mean[at[:3]][None], jnp.where(free, group.spread[at[:3]][None], 1)
        shares = jnp.where(seen.found, FROM_DATA, np.array([0.0, 0, 1]))
        from_data = np.array([[True, True, True], [True, True, False], [False, False, False]])

        def log_density(position: Array) -> Array:
            near = norm.logpdf(position[:, None], centers[None], SCATTER * radius)
            broad = norm.logpdf(position, mean, spread)[:, None]
            each = jnp.where(from_data[:, None, None], near[None], broad[None])
            each = jnp.where(free[None, None], each, 0).sum(axis=-1)
            return logsumexp(each + jnp.log(shares)[:, None, None], axis=(0, 2))

        way = (group.choices[0][:, None] > jnp.cumsum(shares)[None, :2]).sum(axis=1)
        old, noise = group.points[:, at], group.normal[:, at]
        near = centers[group.pick(1, POINTS)] + SCATTER * radius * noise[:, :3]
        position = jnp.where(jnp.asarray(from_data)[way], near, mean + spread * noise[:, :3])
        position = jnp.where(free, position, old[:, :3])
        rotation = jnp.where(group.choices[2][:, None] < 0.5, unit(noise[:, 3:]), old[:, 3:])
        moved = group.points.at[:, at].set(pose.make(position, rotation))
        return moved, log_density(old[:, :3]) - log_density(position)


@dataclass(frozen=True)
class Nudge:
    """What `Redraw` does, for a body that plain numbers place, such as a position or the kicks of process noise.

    They change by what would take the body to an unexplained point, or by the opposite, which makes the move symmetric.
    """

    _share: ClassVar = 3.0
    _is_local: ClassVar = False

    def _variants(self, space: Space) -> list[Block]:
        return [_block(space, space.vectors)] if len(space.vectors) else []

    def _propose(self, space: Space, group: Group) -> Proposed:
        size = jnp.where(group.choices[1] < 0.5, -1, 1) * (0.7 + 0.6 * group.choices[2])
        steps = size[:, None] * group.cues.nudges[group.pick(0, POINTS)] * group.mask[:, space.vectors]
        return group.symmetric(group.points.at[:, space.vectors].add(steps))


def _pairs(group: Group, count: int) -> Array:
    """(2, particles): two different numbers below `count`."""
    first = group.pick(0, count)
    return jnp.stack([first, (first + 1 + group.pick(1, count - 1)) % count])


def _each(at: Array) -> np.ndarray:
    return np.arange(at.shape[1])[None, :, None]


def _block(space: Space, at: np.ndarray) -> Block:
    return Block(np.isin(np.arange(space.size), at))


def _spin(axis: Array | np.ndarray, share: Array) -> Array:
    return pose.quaternion_from_rotation_vector(
        2 * jnp.pi * share[..., None] * jnp.broadcast_to(axis, (*share.shape, 3))
    )
