"""Jumps between the modes that several populations have found, which give each mode its right share.

A mixture q of Student-t distributions is fitted to an archive of particles, each component in a chart about its own
centre. A block of coordinates is drawn anew from q, and accepted with the ratio π(x') q(x) / π(x) q(x'). See
Sminchisescu and Welling (2011), "Generalized darting Monte Carlo".

In the chart of a component, a rotation is r exp(u) g, and only r exp(u) is drawn. The symmetry g is read in the chart
of a component that is picked by its responsibility for x, and is kept, so that the way back is a move of the same kind.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import logsumexp
from jaxtyping import Array, Bool, Float

from ... import pose
from ._fit import fitted_coordinates
from ._kernels import Proposed
from ._space import Chart, Points, Space, unit

COMPONENTS = 16
DEGREES = 10  # of freedom
NEIGHBORS = 24  # and two more for each dimension
MOST_GROWTH = 3  # passes in which a component takes in the rest of its mode


class Component(NamedTuple):
    """`root` is the Cholesky factor of the covariance, and is the identity outside the block."""

    reference: Float[Array, "poses 4"]
    mean: Float[Array, " fitted"]
    root: Float[Array, "fitted fitted"]


def dart(
    key: Array,
    space: Space,
    chart: Chart,
    points: Points,
    archive: Points,
    block: Bool[Array, " size"],
    spread: Float[Array, " size"],
) -> Proposed:
    """New values of a block, which holds all of a rotation or none of it. `spread` is the prior's deviation."""
    at, count = fitted_coordinates(space), len(points)
    block &= np.isin(np.arange(space.size), at)
    quaternions, turned = space.poses[:, 3:], block[space.poses[:, 4:]].all(axis=1)
    free = (block.at[space.poses[:, 4:]].set(turned[:, None]) & chart.free(space))[at]
    center_key, from_key, to_key, normal_key, scale_key = jax.random.split(key, 5)

    def coordinates(reference: Array, points: Points) -> Points:
        return chart._replace(reference=reference).coordinates(space, points)

    def fit(center: Array, passes: Array) -> Component:
        values = coordinates(center[quaternions], jnp.vstack([center, archive]))[:, at]
        return Component(center[quaternions], *_local_normal(values[1:], values[0], free, spread[at], passes))

    def log_density(component: Component, coordinates: Points) -> Array:
        volumes = chart.log_volumes(coordinates[:, space.poses[:, 4:]])
        distances = _squared_distances(coordinates[:, at], component.mean, component.root, free)
        log_t = -(DEGREES + free.sum()) / 2 * jnp.log1p(distances / DEGREES)
        found = log_t - jnp.log(jnp.diag(component.root)).sum() - volumes.sum(axis=1, where=turned[None])
        return jnp.where(jnp.isfinite(found), found, -jnp.inf)

    def seen_by_all(points: Points) -> tuple[Array, Array]:
        each = jax.vmap(coordinates, (0, None))(mixture.reference, points)
        return each, jax.lax.map(lambda pair: log_density(*pair), (mixture, each))

    centers = jax.random.choice(center_key, archive, (COMPONENTS,), replace=False)
    # On the CPU, batched LAPACK calls wait for XLA's own threads, and two at once can deadlock. So this is no vmap.
    mixture = jax.lax.map(lambda each: fit(*each), (centers, jnp.arange(COMPONENTS) % (MOST_GROWTH + 1)))
    charted, before = seen_by_all(points)
    source = jax.random.categorical(from_key, before, axis=0)
    goal = jax.tree.map(lambda each: each[jax.random.randint(to_key, (count,), 0, COMPONENTS)], mixture)
    noise = jax.random.normal(normal_key, (count, len(at), 1))
    noise *= jnp.sqrt(DEGREES / jax.random.chisquare(scale_key, DEGREES, (count, 1, 1)))
    old = charted[source, np.arange(count)]
    new = old.at[:, at].set(jnp.where(free[None], goal.mean + (goal.root @ noise)[..., 0], old[:, at]))

    start, end = (
        pose.quaternion_multiply(reference, pose.quaternion_from_rotation_vector(u[:, space.poses[:, 4:]]))
        for reference, u in ((mixture.reference[source], old), (goal.reference, new))
    )
    symmetry = pose.quaternion_multiply(pose.quaternion_inverse(start), points[:, quaternions])
    rotations = unit(pose.quaternion_multiply(end, symmetry))
    moved = new.at[:, quaternions].set(jnp.where(turned[None, :, None], rotations, points[:, quaternions]))
    # Past the edge of a chart, the same rotation has other coordinates, and so another density.
    inside = (jnp.isfinite(chart.log_volumes(new[:, space.poses[:, 4:]])) | ~turned[None]).all(axis=1)
    log_ratio = logsumexp(before, axis=0) - logsumexp(seen_by_all(moved)[1], axis=0)
    return moved, jnp.where(inside & jnp.isfinite(log_ratio), log_ratio, -jnp.inf)


def _local_normal(
    values: Float[Array, "archive fitted"], center: Array, free: Array, spread: Array, passes: Array
) -> tuple[Array, Array]:
    """The mean and root covariance of a centre's neighbours. Each pass adds those that the last fit makes likely."""
    size, eye = free.sum(), jnp.eye(len(free))

    def fit(near: Array) -> tuple[Array, Array]:
        mean = values.mean(axis=0, where=near[:, None])
        offsets = jnp.where(near[:, None] & free[None], values - mean[None], 0)
        covariance = offsets.T @ offsets / (near.sum() - size / 2).clip(1)
        floor = jnp.where(free, 1e-4 * jnp.diag(covariance) + (1e-7 * spread) ** 2, 1)
        return mean, jnp.linalg.cholesky(covariance + eye * floor[None])

    def grow(_: Array, normal: tuple[Array, Array]) -> tuple[Array, Array]:
        return fit(_squared_distances(values, *normal, free) < 1.5 * size + 5 * jnp.sqrt(2 * size))

    distances = jnp.where(free[None], (values - center[None]) / spread[None], 0) ** 2
    nearest = distances.sum(axis=1).argsort().argsort() < NEIGHBORS + 2 * size
    normal: tuple[Array, Array] = jax.lax.fori_loop(0, passes, grow, fit(nearest))
    return normal


def _squared_distances(values: Array, mean: Array, root: Array, free: Array) -> Array:
    """Mahalanobis's."""
    offsets = jnp.where(free[None], values - mean[None], 0)
    return (solve_triangular(root, offsets.T, lower=True) ** 2).sum(axis=0)
