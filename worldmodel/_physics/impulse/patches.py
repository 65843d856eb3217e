"""Contact points between two flat patches that face each other.

Seen along the normal, two convex quadrilaterals overlap in a polygon. Each of its corners is where one of their
eight edges enters the other patch, so there is one contact point for each edge. The points keep their meaning
from one substep to the next, which lets the solver start from its last answer.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .shapes import FAR, Manifold
from .vectors import Frame, cross, evaluated_once, largest, ratio, smallest, to_local


class Patch(NamedTuple):
    """Four points of a surface, anticlockwise about the normal.

    Attributes:
        corners: They may coincide, so that the patch is an edge or a point.
        outline: The corners, moved apart a little so that they always enclose an area.
    """

    corners: Float[Array, "3 4 pairs lanes"]
    outline: Float[Array, "3 4 pairs lanes"]


def overlap(a: Patch, b: Patch, frame: Frame) -> Manifold:
    """The corners of the overlap. `frame` starts with the normal."""
    # From here on a point is (height, x, y), and an axis of two holds `a` against `b`, then `b` against `a`.
    start = to_local(frame, jnp.stack([a.corners, b.corners], axis=2))
    outline = to_local(frame, jnp.stack([b.outline, a.outline], axis=2))
    entry, inside = _entry(start, outline)
    height, x, y = jnp.unstack(evaluated_once(start + entry * (_next(start) - start)))

    other = _height(outline, x, y)
    on_a = jnp.concatenate([height[:, 0], other[:, 1]])
    gap = on_a - jnp.concatenate([other[:, 0], height[:, 1]])
    x, y, inside = (jnp.concatenate([value[:, 0], value[:, 1]]) for value in (x, y, inside))
    normal, along, across = (axis[:, None] for axis in jnp.unstack(frame))
    point = on_a * normal + x * along + y * across
    return Manifold(point, jnp.broadcast_to(normal, point.shape), jnp.where(inside, gap, FAR))


def _next(corners: Array) -> Array:
    return jnp.roll(corners, -1, axis=1)


def _entry(start: Array, outline: Array) -> tuple[Array, Array]:
    """How far along each edge it enters the other patch's outline, and whether it does."""
    side = (_next(outline) - outline)[:, :, None]

    def margin(point: Array) -> Float[Array, "sides edges 2 pairs lanes"]:
        offset = point[:, None] - outline[:, :, None]
        return side[1] * offset[2] - side[2] * offset[1]

    first = evaluated_once(margin(start))
    second = _next(first)
    crossing = ratio(first, first - second, 1e-16)
    enters = largest(jnp.unstack(jnp.where(first < 0, jnp.where(second < 0, 2.0, crossing), 0.0)))
    leaves = smallest(jnp.unstack(jnp.where(second < 0, crossing, 1.0)))
    return jnp.minimum(enters, 1.0), enters <= jnp.minimum(leaves, 1.0)


def _height(outline: Array, x: Array, y: Array) -> Array:
    """The height of the outline's plane above a point."""
    first, second, third, fourth = jnp.unstack(outline, axis=1)
    normal, middle = cross(third - first, fourth - second), (first + second + third + fourth) / 4
    slope = ratio(normal[1:], normal[0], 1e-16)
    return middle[0] - slope[0] * (x - middle[1]) - slope[1] * (y - middle[2])
