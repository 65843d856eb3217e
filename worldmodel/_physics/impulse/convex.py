"""Contacts of hulls and cylinders, which are known only by their support points.

The normal is the direction in which two cores overlap least. It is found by the method of Gilbert, Johnson and
Keerthi (GJK), aimed at a target that is kept just outside the cores' Minkowski difference, above the best
normal so far. That works alike for shapes that are apart, touching or overlapped. For a deep overlap it finds
a way out that is shortest only among its neighbours.

Support points in directions slightly off the normal then outline the patch with which each shape touches.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .patches import Patch, overlap
from .primitives import ball_at, on_floor
from .shapes import Manifold, Separation, Shape, with_nearest
from .vectors import (
    TINY,
    Frame,
    Scalar,
    Vector,
    constant,
    cross,
    dot,
    frame_around,
    length,
    one_hot,
    ratio,
    sign,
    to_local,
    unit,
)

MAX_ITERATIONS = 32

# How far off the normal a patch reaches when the shapes are still, in radians.
PATCH_ANGLE = 0.03

# Three points of the Minkowski difference `b - a`, newest first. Components 3 to 5 are their points on `a`.
Triangle = Float[Array, "6 3 pairs lanes"]


class _Search(NamedTuple):
    triangle: Triangle
    direction: Vector  # to try next
    normal: Vector  # the best so far
    depth: Scalar  # of the overlap along `normal`
    going: Bool[Array, "pairs lanes"]
    iteration: Array


def convex_separation(a: Shape, b: Shape, wanted: Bool[Array, "pairs lanes"]) -> Separation:
    """Between any two shapes. Pairs that are not `wanted` get only a first guess."""
    clearance = 0.05 * jnp.minimum(a.bound, b.bound)
    found = _search(*jax.lax.stop_gradient((a, b, clearance)), wanted)

    # The search is not differentiated. Its last step is repeated on points that move with the shapes.
    on_a = _attached(found.triangle[3:], a)
    on_b = _attached(found.triangle[:3] + found.triangle[3:], b)
    triangle = jnp.concatenate([on_b - on_a, on_a])
    target = found.normal * jnp.maximum(found.depth + jax.lax.stop_gradient(clearance), 0.0)
    _, nearest, direction = _nearest(triangle[:, 0], triangle[:, jnp.array([1, 2, 2])], target)
    normal = _moving_like(found.normal, direction)
    depth = _moving_like(found.depth, dot(found.normal, nearest[:3]))
    return Separation(normal, -depth - a.radius - b.radius, nearest[3:] - a.radius * normal)


def convex_manifold(a: Shape, b: Shape, apart: Separation, turn: Scalar) -> Manifold:
    """Where the patches overlap, and the nearest point. The shapes `turn` against each other in a substep."""
    frame, size = frame_around(apart.normal), jnp.minimum(a.bound, b.bound)
    widen = 2e-3 * size * _around(frame)
    on_a = _patch(a, frame, -1, turn) - (a.radius * apart.normal)[:, None]
    on_b = _patch(b, frame, 1, turn) + (b.radius * apart.normal)[:, None]
    point, normal, gap = overlap(Patch(on_a, on_a + widen), Patch(on_b, on_b + widen), frame)

    # A patch of a curved surface is not quite flat, but no part of it can be nearer than the nearest point.
    return with_nearest(Manifold(point, normal, jnp.maximum(gap, apart.distance)), apart, size)


def convex_on_floor(a: Shape, turn: Scalar) -> Manifold:
    up = jnp.broadcast_to(constant([0, 0, 1], a.half), a.half.shape)
    lowest = a.support(-up)
    patch = on_floor(_patch(a, frame_around(up), -1, turn), a.radius)
    return with_nearest(patch, Separation(up, lowest[2], lowest), a.bound)


def _search(a: Shape, b: Shape, clearance: Scalar, wanted: Array) -> _Search:
    def support(direction: Vector) -> Float[Array, "6 pairs lanes"]:
        on_a = a.support(-direction)
        return jnp.concatenate([b.support(direction) - on_a, on_a])

    def improve(last: _Search) -> _Search:
        point = support(last.direction)
        depth = dot(last.direction, point[:3])
        normal = jnp.where(depth < last.depth, last.direction, last.normal)
        least = jnp.minimum(depth, last.depth)
        target = normal * jnp.maximum(least + clearance, 0.0)

        first = last.iteration == 0
        triangle, nearest, direction = _nearest(
            point, jnp.where(first, point[:, None], last.triangle), target
        )
        # The triangle bounds the target's distance from above and the normal from below. They meet at the end.
        unsure = length(target - nearest[:3]) - jnp.maximum(clearance, -least) > 2e-5 * clearance
        new = (triangle, direction, normal, least, unsure)
        kept = (jnp.where(last.going | first, x, old) for x, old in zip(new, last, strict=False))
        triangle, direction, normal, least, unsure = kept
        return _Search(triangle, direction, normal, least, unsure & last.going, last.iteration + 1)

    def unfinished(search: _Search) -> Array:
        return (search.iteration == 0) | (search.going.any() & (search.iteration < MAX_ITERATIONS))

    # If `b` is a box, this is already the answer for whatever rests on one of its faces.
    guess = ball_at(a.position, a.radius, b).normal
    triangle, depth = jnp.zeros((6, 3, *clearance.shape)), jnp.full(clearance.shape, jnp.inf)
    return jax.lax.while_loop(
        unfinished, improve, _Search(triangle, guess, guess, depth, wanted, jnp.array(0))
    )


def _nearest(new: Array, old: Triangle, target: Vector) -> tuple[Triangle, Array, Vector]:
    """Of the three triangles that join `new` to a side of `old`, the nearest to the target.

    Also returns its nearest point, and the direction from there to the target.
    """
    following = jnp.roll(old, -1, axis=1)
    u, v, to_target = old - new[:, None], following - new[:, None], (target - new[:3])[:, None]
    face = cross(u[:3], v[:3])
    area = dot(face, face)
    has_area = area > 1e-8 * dot(u[:3], u[:3]) * dot(v[:3], v[:3]) + TINY
    area = jnp.where(has_area, area, 1.0)
    s, t = dot(cross(to_target, v[:3]), face) / area, dot(cross(u[:3], to_target), face) / area
    inside = has_area & (s >= 0) & (t >= 0) & (s + t <= 1)

    along = jnp.clip(ratio(dot(to_target, u[:3]), dot(u[:3], u[:3])), 0, 1)
    step = jnp.where(inside, s * u + t * v, along * u)
    left = to_target - step[:3]
    # A face's own normal is far more precise than the short way from it to the target.
    direction = jnp.where(inside, face * sign(dot(face, to_target)), left)

    best = one_hot(-dot(left, left) * jnp.where(inside, 1 - 1e-5, 1.0))
    second, third, step, direction = (dot(best, x.swapaxes(0, 1)) for x in (old, following, step, direction))
    return jnp.stack([new, second, third], axis=1), new + step, unit(direction)


def _attached(points: Array, shape: Shape) -> Array:
    """The same points, with the derivatives that they have as part of the shape."""
    local = to_local(shape.frame, points - shape.position[:, None]) / shape.bound
    return shape.place(jax.lax.stop_gradient(local) * shape.bound)


def _moving_like(value: Array, model: Array) -> Array:
    return value + (model - jax.lax.stop_gradient(model))


def _around(frame: Frame) -> Float[Array, "3 4 pairs lanes"]:
    return jnp.stack([frame[1], frame[2], -frame[1], -frame[2]], axis=1)


def _patch(shape: Shape, frame: Frame, side: int, turn: Scalar) -> Float[Array, "3 4 pairs lanes"]:
    """Four points of the core, around the one furthest along `side` times the normal.

    The faster the shape turns, the wider they spread, so as to hold the corners that are about to touch.
    """
    out, around = to_local(shape.frame, side * frame[0])[:, None], to_local(shape.frame, _around(frame))
    corners = shape.corner(out + jnp.minimum(PATCH_ANGLE + 2 * turn, 0.7) * around)
    # A cylinder on its side must touch along one line, or it would roll like a prism.
    on_cap = jnp.abs(out[2]) > 0.9
    return shape.place(corners + shape.rim(jnp.where(on_cap, around, out)))
