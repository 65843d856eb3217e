"""The distance between two convex shapes, and the direction in which it is measured.

A ball against a primitive has a closed form. Two boxes are parted by the best of 15 separating axes. Any other pair
starts from the best axis of its bounding boxes, and improves on it by the method of Gilbert, Johnson and Keerthi (GJK).

GJK finds the point of the cores' Minkowski difference that is nearest to a target outside it. Here the target is
kept just above the best normal so far, which works alike for shapes that are apart, touching or overlapped.
"""

from typing import NamedTuple

from .operations import (
    Flag,
    Index,
    Scalar,
    Vector,
    absolute,
    cross,
    dot,
    maximum,
    minimum,
    repeat,
    roll,
    sign,
    sqrt,
    vector,
    when,
    where,
)
from .shapes import Shape, reach, rim_direction, support
from .vectors import (
    Frame,
    clip,
    compose,
    largest,
    largest_axis,
    length,
    ratio,
    to_local,
    to_world,
    unit,
    zero,
)

MAX_ITERATIONS = 40

# Following the best normal can end at a false overlap, as on the rim of two stacked coins. So while the shapes seem
# to overlap, this many iterations aim at a fixed target, which is outside if they only touch.
EXPLORING_ITERATIONS = 10

# How far the target is outside, as a share of the smaller shape's size.
CLEARANCE = 0.05

# A step in the ground that is lower than this share of the smaller shape's size is a seam, and stops nothing.
SEAM = 2e-3


class Separation(NamedTuple):
    """How far apart shapes `a` and `b` are, which is negative if they overlap.

    Attributes:
        normal: Points from `b` to `a`.
        point: The point of `a` that is nearest to `b`, if the method finds one.
    """

    normal: Vector
    distance: Scalar
    point: Vector


class Vertex(NamedTuple):
    """A point of the Minkowski difference `b - a`, and the point of `a` that it comes from."""

    point: Vector
    on_a: Vector


class Simplex(NamedTuple):
    """A triangle of the Minkowski difference, its nearest point to the target, and the way from there."""

    first: Vertex
    second: Vertex
    third: Vertex
    nearest: Vertex
    direction: Vector
    squared_distance: Scalar


class Search(NamedTuple):
    """`normal` is the best so far, and `depth` is how far the cores overlap along it."""

    simplex: Simplex
    normal: Vector
    depth: Scalar
    iterations: Index
    going: Flag


def size_of(a: Shape, b: Shape) -> Scalar:
    """The length that a pair's tolerances are shares of."""
    return minimum(a.form.bound, b.form.bound)


def ball_separation(a: Shape, b: Shape) -> Separation:
    """From a ball to any primitive."""
    offset = a.position - b.position
    frame = when(b.form.is_cylinder, _facing, b.frame, b.frame, offset)
    local = to_local(frame, offset)
    beyond = absolute(local) - b.form.box
    outside, deepest = maximum(beyond, zero()), largest(beyond)
    is_outside = deepest > 1e-6 * a.form.bound
    normal = to_world(frame, sign(local) * where(is_outside, unit(outside), largest_axis(beyond)))
    distance = where(is_outside, length(outside), deepest) - a.form.radius - b.form.radius
    return Separation(normal, distance, a.position - normal * a.form.radius)


def box_separation(a: Shape, b: Shape) -> Separation:
    """Between the bounding boxes of the cores. When they are apart, the distance may be less than the true one."""
    offset, of_a, of_b = to_local(b.frame, a.position - b.position), a.form.box, b.form.box
    axes = Frame(to_local(b.frame, a.frame.x), to_local(b.frame, a.frame.y), to_local(b.frame, a.frame.z))
    spans = Frame(absolute(axes.x), absolute(axes.y), absolute(axes.z))

    # A face wins a near tie, because its normal is the steadier.
    handicap = 1e-5 * size_of(a, b)
    faces = absolute(offset) - of_b - to_world(spans, of_a)
    best = largest(faces), largest_axis(faces)
    faces = absolute(to_local(axes, offset)) - of_a - to_local(spans, of_b) - handicap
    best = _better(best, (largest(faces), to_world(axes, largest_axis(faces))))
    best = _better(best, _edges(axes.x, spans.z * of_a[1] + spans.y * of_a[2], offset, of_b, 5 * handicap))
    best = _better(best, _edges(axes.y, spans.x * of_a[2] + spans.z * of_a[0], offset, of_b, 5 * handicap))
    best = _better(best, _edges(axes.z, spans.y * of_a[0] + spans.x * of_a[1], offset, of_b, 5 * handicap))

    normal = to_world(b.frame, unit(best[1]) * sign(dot(best[1], offset)))
    return Separation(
        normal, dot(normal, a.position - b.position) - reach(a, normal) - reach(b, normal), a.position
    )


def search(a: Shape, b: Shape, guess: Vector) -> Search:
    """The best normal of any two shapes. For a deep overlap it is the best only among its neighbours."""
    nowhere = Vertex(zero(), zero())
    start = Simplex(nowhere, nowhere, nowhere, nowhere, guess, 0.0)
    return repeat(_improve, Search(start, guess, 1e30, 0, True), a, b)


def separation_of(found: Search, a: Shape, b: Shape) -> Separation:
    distance = -found.depth - a.form.radius - b.form.radius
    return Separation(found.normal, distance, found.simplex.nearest.on_a - found.normal * a.form.radius)


def over_seam(apart: Separation, a: Shape, b: Shape) -> tuple[Separation, Flag]:
    """Measure upwards instead, if one shape's bottom is level with the other's top, and tell whether it is.

    Otherwise a body that slides from one part to the next would run into the side of that part.
    """
    found = apart, False
    axis = _most_upright(a.frame, a.position - b.position)
    found = when(dot(axis, apart.normal) < 0.7, _if_level, found, found, axis, a, b)
    axis = _most_upright(b.frame, a.position - b.position)
    return when(dot(axis, apart.normal) < 0.7, _if_level, found, found, axis, a, b)


def target_of(normal: Vector, depth: Scalar, size: Scalar) -> Vector:
    return normal * maximum(depth + CLEARANCE * size, 0.0)


def nearest_simplex(new: Vertex, first: Vertex, second: Vertex, third: Vertex, target: Vector) -> Simplex:
    """Of the three triangles that join `new` to a side of the old one, the nearest to the target."""
    best = _nearer(_triangle(new, first, second, target), _triangle(new, second, third, target))
    best = _nearer(best, _triangle(new, third, first, target))
    return Simplex(new, best.second, best.third, best.nearest, unit(best.direction), best.squared_distance)


def _facing(frame: Frame, offset: Vector) -> Frame:
    """Turned about z so that the offset has no y. In that plane a cylinder is a box."""
    x = rim_direction(to_local(frame, unit(offset)))
    return compose(frame, Frame(x, vector(-x[1], x[0], 0.0), vector(0.0, 0.0, 1.0)))


def _most_upright(frame: Frame, offset: Vector) -> Vector:
    axis = to_world(frame, largest_axis(absolute(vector(frame.x[2], frame.y[2], frame.z[2]))))
    return axis * sign(dot(axis, offset))


def _if_level(
    otherwise: tuple[Separation, Flag], axis: Vector, a: Shape, b: Shape
) -> tuple[Separation, Flag]:
    distance = dot(axis, support(a, -axis) - support(b, axis)) - a.form.radius - b.form.radius
    level = absolute(distance) < SEAM * size_of(a, b)
    return where(level, Separation(axis, distance, a.position), otherwise[0]), level | otherwise[1]


def _better(a: tuple[Scalar, Vector], b: tuple[Scalar, Vector]) -> tuple[Scalar, Vector]:
    return where(b[0] > a[0], b, a)


def _edges(
    edge: Vector, reach_of_a: Vector, offset: Vector, of_b: Vector, handicap: Scalar
) -> tuple[Scalar, Vector]:
    """The best of the three axes that are perpendicular to an edge of `a` and an edge of `b`, in the frame of `b`."""
    second = roll(absolute(edge))
    third = roll(second)
    reach_of_b = roll(of_b) * third + roll(roll(of_b)) * second
    squared = second * second + third * third
    least = vector(1e-4, 1e-4, 1e-4)
    distances = (absolute(cross(edge, offset)) - reach_of_a - reach_of_b) / sqrt(maximum(squared, least))
    distances = distances - (1.0 - sign(squared - least)) * 1e9  # parallel edges give no axis
    return largest(distances) - handicap, cross(largest_axis(distances), edge)


def _improve(last: Search, a: Shape, b: Shape) -> Search:
    old, size = last.simplex, size_of(a, b)
    on_a = support(a, -old.direction)
    new = Vertex(support(b, old.direction) - on_a, on_a)
    depth = dot(old.direction, new.point)
    improves = (depth < last.depth) & (dot(old.direction, old.direction) > 0.5)
    normal, depth = where(improves, (old.direction, depth), (last.normal, last.depth))

    exploring = (depth > 2e-3 * size) & (last.iterations < EXPLORING_ITERATIONS)
    fixed = unit(a.position - b.position) * (0.2 * CLEARANCE * size)
    target = where(exploring, fixed, target_of(normal, depth, size))
    first, second, third = where(last.iterations == 0, (new, new, new), (old.first, old.second, old.third))
    simplex = nearest_simplex(new, first, second, third, target)

    # The triangle bounds the target's distance from above and the normal from below. They meet at the end.
    unsure = length(target - simplex.nearest.point) - maximum(CLEARANCE * size, -depth) > 1e-6 * size
    going = (exploring | unsure) & (last.iterations < MAX_ITERATIONS)
    return Search(simplex, normal, depth, last.iterations + 1, going)


def _nearer(a: Simplex, b: Simplex) -> Simplex:
    return where(b.squared_distance < a.squared_distance, b, a)


def _triangle(new: Vertex, second: Vertex, third: Vertex, target: Vector) -> Simplex:
    """The nearest point to the target within the triangle, or else on its side from `new` to `second`."""
    u, v, to_target = second.point - new.point, third.point - new.point, target - new.point
    face = unit(cross(u, v))
    area = dot(face, cross(u, v))
    has_area = (area > 1e-4 * sqrt(dot(u, u) * dot(v, v) + 1e-24)) & (dot(face, face) > 0.99)
    inverse = 1.0 / where(has_area, area, 1.0)
    s, t = dot(cross(to_target, v), face) * inverse, dot(cross(u, to_target), face) * inverse
    inside = has_area & (s >= 0.0) & (t >= 0.0) & (s + t <= 1.0)

    s, t = where(inside, (s, t), (clip(ratio(dot(to_target, u), dot(u, u)), 0.0, 1.0), 0.0))
    on_a = new.on_a + (second.on_a - new.on_a) * s + (third.on_a - new.on_a) * t
    step = u * s + v * t
    left = to_target - step
    # A face's own normal is far more precise than the short way from it to the target.
    direction = where(inside, face * sign(dot(face, to_target)), left)
    squared = dot(left, left) * where(inside, 1.0 - 1e-5, 1.0)
    return Simplex(new, second, third, Vertex(new.point + step, on_a), direction, squared)
