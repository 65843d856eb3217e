"""Closed-form contacts among balls, capsules, boxes and the floor.

A ball, a capsule and a box are all boxes with rounded edges, so one formula gives a point's distance to any of
them. A capsule touches as three balls on its axis. Two boxes are parted by the best of 15 separating axes.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .patches import Patch, overlap
from .shapes import FAR, Manifold, Separation, Shape, with_nearest
from .vectors import (
    TINY,
    Scalar,
    Vector,
    constant,
    cross,
    dot,
    evaluated_once,
    frame_around,
    largest,
    length,
    one_hot,
    ratio,
    roll,
    sign,
    smallest,
    to_local,
    to_world,
    unit,
)


def ball_separation(a: Shape, b: Shape, wanted: Array) -> Separation:
    """From a ball to a ball, a capsule or a box."""
    return ball_at(a.position, a.radius, b)


def ball_manifold(a: Shape, b: Shape, apart: Separation, turn: Scalar) -> Manifold:
    return Manifold(apart.point[:, None], apart.normal[:, None], apart.distance[None])


def ball_at(center: Vector, radius: Scalar, b: Shape) -> Separation:
    """From balls to the box and ball of `b`. There may be several for each pair."""
    half, origin = (jnp.expand_dims(x, range(1, center.ndim - 2)) for x in (b.half, b.position))
    local = evaluated_once(to_local(b.frame, center - origin))
    beyond = jnp.abs(local) - half
    outside = jnp.maximum(beyond, 0.0)
    deepest = largest(jnp.unstack(beyond))
    is_outside = deepest > 1e-7
    normal = to_world(b.frame, sign(local) * jnp.where(is_outside, unit(outside), one_hot(beyond)))
    distance = jnp.where(is_outside, length(outside), deepest) - radius - b.radius
    normal, distance = evaluated_once(normal), evaluated_once(distance)
    return Separation(normal, distance, center - radius * normal)


def rough_separation(a: Shape, b: Shape) -> tuple[Vector, Scalar]:
    """A likely normal between any two shapes, and their distance along it, which is never too large.

    It is the true one for a ball against a ball, a capsule or a box, and for these above the face of a box.
    """
    normal = ball_at(a.position, a.radius, b._replace(half=b.box)).normal
    extent = sum(dot(shape.box, jnp.abs(to_local(shape.frame, normal))) + shape.radius for shape in (a, b))
    return normal, dot(normal, a.position - b.position) - extent


def capsule_separation(a: Shape, b: Shape, wanted: Array) -> Separation:
    """From a capsule to a capsule or a box.

    Along the capsule's axis, the slope of the squared distance to a box rises linearly between the places where
    the axis crosses the planes of the faces. Its zero is found between two of those.
    """
    middle, reach = _axis_in(a, b)
    crossings = [ratio(face - middle, reach) for face in (-b.half, b.half)]
    ends = constant([-1, 1], middle) * jnp.ones_like(a.radius)
    knots = jnp.clip(jnp.concatenate([ends, *crossings]), -1, 1)
    points = middle[:, None] + knots * reach[:, None]
    outside = points - jnp.clip(points, -b.half[:, None], b.half[:, None])
    # A faint pull towards the middle of the box settles the cases in which a whole stretch is equally near.
    slopes = dot(reach, outside + 1e-4 * points) / (dot(reach, reach) + TINY)

    both = jnp.stack([knots, slopes], axis=1)
    low, falling = largest(jnp.unstack(jnp.where(slopes[:, None] <= 0, both, constant([-1, -FAR], knots))))
    high, rising = smallest(jnp.unstack(jnp.where(slopes[:, None] > 0, both, constant([1, FAR], knots))))
    nearest = low + (high - low) * falling / (falling - rising)
    return ball_at(_on_axis(a, nearest), a.radius, b)


def capsule_manifold(a: Shape, b: Shape, apart: Separation, turn: Scalar) -> Manifold:
    """The two ends of the stretch of the axis that lies over the nearest face, and the nearest point."""
    middle, reach = _axis_in(a, b)
    across = one_hot(jnp.abs(to_local(b.frame, apart.normal))) == 0
    limits = across & (jnp.abs(reach) > 1e-6 * a.bound)
    face = (b.half + b.radius * (b.half == 0)) * sign(reach)
    low = largest(jnp.unstack(jnp.where(limits, ratio(-face - middle, reach), -1.0)))
    high = smallest(jnp.unstack(jnp.where(limits, ratio(face - middle, reach), 1.0)))
    ends = ball_at(_on_axis(a, jnp.clip(jnp.stack([low, high]), -1, 1)), a.radius, b)

    # The ends of an axis that runs through `b` could be pushed out on opposite sides.
    skewered = apart.distance < -0.9 * (a.radius + b.radius)
    return with_nearest(
        Manifold(ends.point, ends.normal, jnp.where(skewered, FAR, ends.distance)), apart, a.radius
    )


def box_separation(a: Shape, b: Shape, wanted: Array) -> Separation:
    """Between two boxes. When they are apart, the distance may be less than the true one."""
    of_a, of_b = a.frame.swapaxes(0, 1), b.frame.swapaxes(0, 1)
    of_edges = cross(of_a[:, :, None], of_b[:, None]).reshape(3, 9, *a.radius.shape)
    axes = jnp.concatenate([of_b, of_a, of_edges], axis=1)
    size = length(axes)
    offset = a.position - b.position
    extent = sum(dot(box.half, jnp.abs(to_local(box.frame, axes))) for box in (a, b))
    distances = (jnp.abs(dot(axes, offset)) - extent) / size

    # Parallel edges give no axis, and a face wins a near tie because its normal is the steadier.
    handicap = constant([0] * 3 + [1e-5] * 3 + [1e-4] * 9, distances) * jnp.minimum(a.bound, b.bound)
    best = one_hot(jnp.where(size > 1e-2, distances - handicap, -FAR))
    axis = unit(dot(best, axes.swapaxes(0, 1)))
    return Separation(
        evaluated_once(axis * sign(dot(axis, offset))), evaluated_once(dot(best, distances)), a.position
    )


def box_manifold(a: Shape, b: Shape, apart: Separation, turn: Scalar) -> Manifold:
    size = jnp.minimum(a.bound, b.bound)
    # Boxes that are still apart may meet at edges that do not yet lie over each other.
    slack = 1e-3 * size + jnp.maximum(apart.distance, 0.0)
    faces = _face(a, apart.normal, -1, slack), _face(b, apart.normal, 1, slack)
    return overlap(*faces, frame_around(apart.normal))


def ball_on_floor(a: Shape, turn: Scalar) -> Manifold:
    return on_floor(a.position[:, None], a.radius)


def capsule_on_floor(a: Shape, turn: Scalar) -> Manifold:
    return on_floor(_on_axis(a, constant([-1, 1], a.half)), a.radius)


def box_on_floor(a: Shape, turn: Scalar) -> Manifold:
    return on_floor(_face(a, constant([0, 0, 1], a.half), -1, 0.0).corners, a.radius)


def on_floor(centers: Float[Array, "3 points pairs lanes"], radius: Scalar) -> Manifold:
    """The contacts of balls with the plane z = 0."""
    up = constant([0, 0, 1], centers)
    return Manifold(centers - radius * up, jnp.broadcast_to(up, centers.shape), centers[2] - radius)


def _axis_in(capsule: Shape, other: Shape) -> tuple[Vector, ...]:
    """The middle of a capsule's axis and the way from there to one end, in the frame of `other`."""
    middle, reach = capsule.position - other.position, capsule.frame[2] * capsule.half[2]
    return jnp.unstack(evaluated_once(to_local(other.frame, jnp.stack([middle, reach], axis=1))), axis=1)


def _on_axis(capsule: Shape, along: Array) -> Vector:
    return capsule.place(constant([0, 0, 1], along[None]) * along * capsule.half[2])


def _face(box: Shape, normal: Vector, side: int, slack: Scalar | float) -> Patch:
    """The face that looks most nearly along `side * normal`."""
    local = evaluated_once(to_local(box.frame, normal))
    out = one_hot(jnp.abs(local))
    facing = sign(dot(out, local))
    first, second = roll(out, 1), facing * roll(out, 2)
    around = first[:, None] * constant([1, -1, -1, 1], out) + second[:, None] * constant([1, 1, -1, -1], out)
    corners = (around + (side * facing * out)[:, None]) * box.half[:, None]
    return Patch(box.place(corners), box.place(corners + slack * around))
