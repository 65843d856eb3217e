"""Which move each group of particles makes next, and when they have made enough.

For each variant of each kernel we keep a running mean of its squared jumps along each coordinate, as a share of that
between independent draws. For each group we keep the autocorrelation of each coordinate: resampling raises it, and a
move lowers it by that move's mean. Variants are mostly picked by how much of it they should remove. The means are of
past sweeps and of whole groups, so a particle's own outcome hardly affects how it is moved.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from ._body_kernels import Nudge, Symmetries
from ._cues import Cues
from ._fit import GROUPS, Fit
from ._kernels import CHOICES, Group, Kernel
from ._space import Chart, Points, Space

TARGET_ACCEPTANCE = 0.25
# The share of picks that go by fixed shares. It is high where some coordinates jump less than is easy, which is a sign
# of several modes, and low when many steps must be replayed.
LEAST_EXPLORING, MOST_EXPLORING, EASY_JUMP = 0.1, 0.85, 0.15


class Tuning(NamedTuple):
    log_scale: Float[Array, " variants"]
    jumps: Float[Array, "variants size"]
    correlation: Float[Array, "groups size"]
    fit: Fit

    def resampled(self, distinct: Array) -> "Tuning":
        """After a resampling that kept this share of the particles, and mixed up the groups."""
        correlation = 1 - distinct * (1 - self.correlation.mean(axis=0, keepdims=True))
        return self._replace(correlation=jnp.repeat(correlation, GROUPS, axis=0), fit=self.fit.resampled())


class Sweep(NamedTuple):
    """A proposal for every particle, and the variant that each group used."""

    points: Points
    log_ratio: Float[Array, " particles"]
    variants: Array

    @staticmethod
    def to(points: Points) -> "Sweep":
        return Sweep(points, jnp.zeros(len(points)), jnp.zeros(GROUPS, int))


class Schedule:
    def __init__(self, space: Space, kernels: Sequence[Kernel]) -> None:
        self._space = space
        found = [(kernel, blocks) for kernel in kernels if (blocks := kernel._variants(space))]
        self._kernels = [kernel for kernel, _ in found]
        blocks = [block for _, each in found for block in each]
        self._masks = np.array([block.mask for block in blocks]).reshape(-1, space.size)
        self._any_step = np.array([block.any_step for block in blocks])
        self._kernel = np.repeat(np.arange(len(found)), [len(each) for _, each in found])
        self._variant = np.array([index for _, each in found for index in range(len(each))])
        self._share = np.array([kernel._share for kernel in self._kernels])[self._kernel]
        self._is_local = np.array([kernel._is_local for kernel in self._kernels], bool)[self._kernel]

    def start(self) -> Tuning:
        first_jumps = 0.2 * self._masks / np.sqrt(self._masks.sum(axis=1, keepdims=True))
        return Tuning(
            jnp.full(len(self._masks), -0.7, float),
            jnp.asarray(first_jumps, float),
            jnp.zeros((GROUPS, self._space.size)),
            Fit.blank(self._space),
        )

    def can_move(self, active: Bool[Array, " size"]) -> Array:
        return self._usable(active).any()

    def propose(
        self,
        key: Array,
        tuning: Tuning,
        points: Points,
        chart: Chart,
        cues: Cues,
        prior: tuple[Array, Array],
        active: Array,
        rows: Array,
        even_out: Array | bool = False,
    ) -> tuple[Tuning, Sweep]:
        """With `even_out`, all groups turn their bodies by symmetries, if they can. No mean of jumps shows the need."""
        space, count = self._space, len(points)
        if not self._kernels:
            return tuning, Sweep.to(points)
        uniform = jax.random.uniform(key, (2 * space.size + CHOICES + 2, count), minval=1e-7)
        per_coordinate, choices, (step_uniform, pick_uniform) = jnp.split(
            uniform, [2 * space.size, len(uniform) - 2]
        )
        normal, uniform = (
            jax.scipy.special.ndtri(per_coordinate[: space.size].T),
            per_coordinate[space.size :].T,
        )

        chances = self._chances(
            tuning, active & (chart.free(space) | space.discrete | space.seeds), active, rows, cues
        )
        symmetries = self._of_kind(Symmetries) & self._usable(active)
        chances = jnp.where(even_out & symmetries.any(), symmetries[None], chances)
        totals = jnp.cumsum(chances, axis=1)
        variants = (totals < pick_uniform[:GROUPS, None] * totals[:, -1:]).sum(axis=1)

        coordinates, size = chart.coordinates(space, points), count // GROUPS

        def one(index: Array) -> tuple[Array, Array, Fit]:
            # Resampling leaves copies side by side, so few of the others are copies of a group's own particles.
            own = partial(jax.lax.dynamic_slice_in_dim, start_index=index * size, slice_size=size)
            others = jnp.roll(coordinates, -index * size, axis=0)[size:]
            variant = variants[index]
            fit = jax.tree.map(lambda each: each[index], tuning.fit).updated(space, others)
            mask = self._mask(variant, own(step_uniform), rows) & active[None]
            group = Group(
                own(points), own(coordinates), others, fit, chart, cues, jnp.asarray(self._variant)[variant],
                jnp.exp(tuning.log_scale[variant]), mask, active, *prior,
                own(normal), own(uniform), own(choices, axis=1), jax.random.fold_in(key, index),
            )  # fmt: skip
            branches = [partial(kernel._propose, space) for kernel in self._kernels]
            moved, log_ratio = jax.lax.switch(jnp.asarray(self._kernel)[variant], branches, group)
            return (
                moved,
                jnp.where(((moved == group.points) | active[None]).all(axis=1), log_ratio, -jnp.inf),
                fit,
            )

        moved, log_ratio, fit = jax.lax.map(one, jnp.arange(GROUPS))
        return tuning._replace(fit=fit), Sweep(moved.reshape(points.shape), log_ratio.ravel(), variants)

    def learn(
        self, tuning: Tuning, variants: Array, before: Points, after: Points, accepted: Array
    ) -> Tuning:
        """`before` and `after` are the particles' coordinates."""
        if not self._kernels:
            return tuning
        variance = 2 * before.var(axis=0)[None]
        jumps = jnp.where(after == before, 0, jnp.minimum((after - before) ** 2 / variance, 6))
        acceptance = accepted.reshape(GROUPS, -1).mean(axis=1)
        jumps = jnp.minimum(jumps.reshape(GROUPS, -1, jumps.shape[1]).mean(axis=1), acceptance[:, None])
        means = tuning.jumps[variants] + 0.4 * (jumps - tuning.jumps[variants])
        log_scale = (tuning.log_scale[variants] + 2 * (acceptance - TARGET_ACCEPTANCE)).clip(-14, 0.5)
        return Tuning(
            tuning.log_scale.at[variants].set(log_scale),
            tuning.jumps.at[variants].set(means),
            tuning.correlation * (1 - means * jnp.asarray(self._is_local)[variants, None]),
            tuning.fit,
        )

    def _chances(
        self, tuning: Tuning, watched: Array, active: Array, rows: Array, cues: Cues
    ) -> Float[Array, "groups variants"]:
        usable, kernel = self._usable(active), self._kernel
        usable &= ~self._of_kind(Nudge) | (cues.found & cues.nudges.any())
        # All the older steps together matter as much as the newest.
        worth = watched * jnp.where(self._space.age > 0, 1 / jnp.maximum(rows - 1, 1), 1)
        jumps = tuning.jumps * (usable & self._is_local)[:, None]
        best, need = jumps.max(axis=0), tuning.correlation**2 * worth[None]
        gains = (usable * self._is_local)[None] * ((need / jnp.sqrt(best + 0.01)[None]) @ jumps.T + 1e-9)
        greedy = (gains / gains.max(axis=1, keepdims=True).clip(1e-9)) ** 4

        # A rare jump between modes shows in no mean. So the other picks go by fixed shares, to the blocks in most need.
        wanted = usable * (self._masks @ need.mean(axis=0) / (self._masks @ worth + 0.5) ** 1.5 + 1e-3)
        shares = (
            self._share * wanted / jnp.zeros(len(self._kernels)).at[kernel].add(wanted).clip(1e-9)[kernel]
        )
        stuck = (worth * jnp.clip(1 - best / EASY_JUMP, 0, 1)).sum() / worth.sum().clip(1e-9)
        explore = jnp.minimum(LEAST_EXPLORING + 2 * stuck / jnp.maximum(rows, 1), MOST_EXPLORING)
        greedy /= greedy.sum(axis=1, keepdims=True).clip(1e-9)
        return explore * (shares / shares.sum())[None] + (1 - explore) * greedy

    def _usable(self, active: Bool[Array, " size"]) -> Bool[Array, " variants"]:
        return (self._masks & active[None]).any(axis=1)

    def _of_kind(self, kind: type) -> np.ndarray:
        return np.array([isinstance(kernel, kind) for kernel in self._kernels], bool)[self._kernel]

    def _mask(self, variant: Array, uniform: Array, rows: Array) -> Bool[Array, "particles size"]:
        space, mask = self._space, jnp.asarray(self._masks)[variant]
        if not self._any_step.any():
            return jnp.broadcast_to(mask, (len(uniform), space.size))
        every_step = jnp.append(
            mask[: space.static_size], jnp.tile(space.split(mask)[1][0], space.window + 1)
        )
        chosen = every_step[None] & (space.age[None] == (uniform * rows).astype(int)[:, None])
        return jnp.where(jnp.asarray(self._any_step)[variant], chosen, mask[None])
