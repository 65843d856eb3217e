"""Queries about space: which points the bodies occupy, which paths are clear, and what a camera sees.

These are written in JAX, so that a planner can call them under `jit` and `vmap`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

from worldmodel_renderers.shapes import Sphere

from .. import pose
from .._geometry.bodies import Body, Collider, Hull
from .._geometry.scene import Scene
from .._render import Renderer
from .._runtime import checks
from .._world import World
from ._records import Record, bodies_in, body_in, index_of

GOLDEN = (math.sqrt(5) - 1) / 2
SEARCH_STEPS = 24  # they narrow a golden-section search to 1e-5 of its interval


class Placement(NamedTuple):
    """One body's pose, scale and presence. Any field may have a leading time axis."""

    position: Array
    quaternion: Array
    scale: Array
    present: Array

    def local(self, point: Array) -> Array:
        """A point of the world in the frame of the body's unscaled shape, at one moment."""
        return pose.rotate(pose.quaternion_inverse(self.quaternion), point - self.position) / self.scale


def occupancy(
    world: World, points: ArrayLike, *, ignore: str | Sequence[str] = ()
) -> Callable[[Record], Bool[Array, "*rows_and_points"]]:
    """Which of the `points` (..., 3) lie in a body, for each row. Its probability is an occupancy map."""
    bodies, points = _bodies(world, ignore), _coordinates("points", points)
    return lambda record: _occupancy(bodies, _values(record, bodies), points)


def clearance(
    world: World, path: ArrayLike, radius: float = 0.0, *, ignore: str | Sequence[str] = ()
) -> Callable[[Record], Float[Array, ""]]:
    """The least gap in metres between the bodies and a ball that follows `path`. It is negative if they overlap.

    Row `t` of `path` (rows, 3) is where the ball's centre is in row `t` of the record. Between rows the ball and
    the bodies move at constant velocity, and that time counts too. The floor is not an obstacle.
    """
    bodies, path = _bodies(world, ignore), _coordinates("path", path)
    radius = checks.number("radius", radius, 0)
    if path.ndim != 2 or not len(path):
        raise ValueError(f"path has shape {path.shape}, but it is one position for each row: (rows, 3)")

    def query(record: Record) -> Array:
        values = _values(record, bodies)
        rows = jnp.shape(values[0].position)[:-1]
        if rows and rows[0] < len(path):
            raise ValueError(f"the path has {len(path)} rows, but the record has only {rows[0]}")
        return _least_distance(bodies, values, path) - radius

    return query


def obstructed(
    world: World, path: ArrayLike, radius: float = 0.0, *, ignore: str | Sequence[str] = ()
) -> Callable[[Record], Bool[Array, ""]]:
    """The event that the path has no `clearance`. Its probability is the path's risk."""
    gap = clearance(world, path, radius, ignore=ignore)
    # A future that diverged has a gap of NaN, and must not count as safe.
    return lambda record: ~(gap(record) > 0)


def visibility(
    render: Renderer, body: str, camera_pose: ArrayLike | None = None
) -> Callable[[Record], Float[Array, "*rows"]]:
    """For each row, the share of the body's pixels that no other body hides. It is 0 outside the image."""
    if not isinstance(render, Renderer):
        raise TypeError(
            f"visibility takes a Renderer first, which wm.renderer makes, not a {type(render).__name__}"
        )
    world, index = render.world, index_of(render.world, body)
    if "segmentation" not in render.channels:
        raise ValueError(
            f"visibility needs the channel 'segmentation', but the renderer has {render.channels}"
        )

    def share(scene: Scene) -> Array:
        def pixels(present: Array) -> Array:
            labels = render(scene.replace(present=present), camera_pose).segmentation
            return jnp.count_nonzero(labels == index)

        alone = scene.present & (np.arange(len(world.bodies)) == index)
        seen, whole = jax.vmap(pixels)(jnp.stack([scene.present, alone]))
        return seen / jnp.maximum(whole, 1)

    @jax.jit
    def shares(scenes: Mapping[str, Any]) -> Array:
        position = scenes[body]["position"]
        if position.ndim == 1:
            return share(world.restore(scenes))
        return jax.lax.map(
            lambda t: share(world.restore(scenes, t)), jnp.arange(len(position)), batch_size=32
        )

    def query(record: Record) -> Array:
        body_in(record, body)
        return shares(bodies_in(record))

    return query


@partial(jax.jit, static_argnums=0)
def _occupancy(bodies: tuple[Body, ...], values: list[Placement], points: Array) -> Array:
    def inside(placements: list[Placement], point: Array) -> Array:
        hits = [
            placement.present & _contains(shape, placement.local(point))
            for body, placement in zip(bodies, placements, strict=True)
            for shape in body._colliders
        ]
        return jnp.stack(hits).any()

    def row(placements: list[Placement]) -> Array:
        return jax.vmap(inside, (None, 0))(placements, points.reshape(-1, 3)).reshape(points.shape[:-1])

    if values[0].position.ndim == 1:
        return row(values)
    return jax.lax.map(row, [_rows(placement, len(placement.position)) for placement in values])


def _contains(shape: Collider, point: Array) -> Array:
    """Whether the point is inside or on the surface. A hull's planes tell that far faster than its distance."""
    return (
        shape.heights(point).max() if isinstance(shape, Hull) else shape._signed_distance(jnp, point)
    ) <= 0


@partial(jax.jit, static_argnums=0)
def _least_distance(bodies: tuple[Body, ...], values: list[Placement], path: Array) -> Array:
    def steps(rows: Any) -> tuple[Any, Any]:
        """The start and the end of each step. A path of one row is one step of length 0."""
        starts, ends = (slice(None, -1), slice(1, None)) if len(path) > 1 else (slice(None),) * 2
        return jax.tree.map(lambda row: row[starts], rows), jax.tree.map(lambda row: row[ends], rows)

    distances = []
    for body, placement in zip(bodies, values, strict=True):
        before, after = steps(_rows(placement, len(path)))
        for shape in body._colliders:
            during = jax.vmap(partial(_least_during_step, shape))(before, after, *steps(path))
            distances.append(jnp.where(before.present | after.present, during, jnp.inf))
    least = reduce(jnp.minimum, distances)
    return jnp.where(jnp.isnan(least).any(), jnp.nan, least.min())


def _least_during_step(
    shape: Collider, before: Placement, after: Placement, start: Array, end: Array
) -> Array:
    """The least distance while the body goes from `before` to `after`, and a point from `start` to `end`."""
    scale = jnp.maximum(before.scale, after.scale)
    if isinstance(shape, Sphere):
        offset = start - before.position
        move = end - after.position - offset
        share = jnp.clip(-_dot(offset, move) / jnp.maximum(_dot(move, move), 1e-30), 0, 1)
        nearest = offset + share * move
        return jnp.sqrt(_dot(nearest, nearest)) - scale * shape.radius

    undo = pose.quaternion_inverse(before.quaternion)
    turn = pose.rotation_vector(pose.quaternion_multiply(after.quaternion, undo))

    def distance(share: Array) -> Array:
        now = Placement(
            before.position + share * (after.position - before.position),
            pose.quaternion_multiply(pose.quaternion_from_rotation_vector(share * turn), before.quaternion),
            scale,
            before.present,
        )
        return scale * shape._signed_distance(jnp, now.local(start + share * (end - start)))

    # The distance to a convex shape is convex along a straight line.
    return _minimum(distance)


def _minimum(function: Callable[[Array], Array]) -> Array:
    """The minimum over [0, 1] of a unimodal function, by golden-section search."""

    def narrow(state: Any, _: None) -> tuple[Any, None]:
        # `best` is the inner point nearer to `near`, and `other` the one nearer to `far`.
        near, far, best, lowest = state
        other = near + GOLDEN * (far - near)
        value = function(other)
        old, new = (other, near, best, lowest), (best, far, other, value)
        return tuple(jnp.where(value < lowest, a, b) for a, b in zip(new, old, strict=True)), None

    start = (jnp.zeros(()), jnp.ones(()), jnp.asarray(1 - GOLDEN))
    values = jax.vmap(function)(jnp.stack(start))
    (*_, lowest), _ = jax.lax.scan(narrow, (*start, values[2]), length=SEARCH_STEPS)
    return jnp.minimum(lowest, values.min())


def _dot(a: Array, b: Array) -> Array:
    """Written out, since a sum over so short an axis keeps XLA from fusing a batch."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _rows(placement: Placement, count: int) -> Placement:
    """The first `count` rows of each field, repeating those that have no time axis."""
    return Placement(
        *(
            field[:count] if field.ndim > axes else jnp.broadcast_to(field, (count, *field.shape))
            for field, axes in zip(placement, (1, 1, 0, 0), strict=True)
        )
    )


def _values(record: Record, bodies: tuple[Body, ...]) -> list[Placement]:
    entries = (body_in(record, body.name) for body in bodies)
    return [Placement(*(entry[field] for field in Placement._fields)) for entry in entries]


def _bodies(world: World, ignore: str | Sequence[str]) -> tuple[Body, ...]:
    ignored = [index_of(world, name) for name in ([ignore] if isinstance(ignore, str) else ignore)]
    bodies = tuple(body for index, body in enumerate(world.bodies) if index not in ignored)
    if not bodies:
        raise ValueError("ignore names every body, so there is nothing left to ask about")
    return bodies


def _coordinates(name: str, value: Any) -> Array:
    array = jnp.asarray(value, float)
    if array.shape[-1:] != (3,):
        raise ValueError(f"{name} must have x, y and z along its last axis, but its shape is {array.shape}")
    if not isinstance(array, Tracer) and not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, but holds NaN or infinity")
    return array
