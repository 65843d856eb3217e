"""The points at which two shapes touch, or soon may.

Against the floor, every corner of a shape is such a point. Between two shapes, each offers the flat patch that best
faces the other: a face, a square within a cylinder's cap, or a thin strip along a capsule or cylinder. Seen along the
normal, the patches overlap in a polygon. Each of its corners is where one of their eight edges enters the other
patch, so there is one point for each edge, and it moves continuously with the shapes.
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
    furthest,
    maximum,
    minimum,
    roll,
    row,
    sign,
    vector,
    when,
    where,
)
from .separation import Separation, size_of
from .shapes import Form, Shape, place, rim_direction
from .vectors import across, largest_axis, ratio, to_local, unit

# The gap of a point that is not in use, in metres.
FAR = 1e6

# Edges this close together count as the same, as a share of the smaller shape's size.
SLACK = 1e-4

Corners = tuple[Vector, Vector, Vector, Vector]


class Point(NamedTuple):
    """A point on the surface of `a`, and its gap to `b` along the pair's normal."""

    position: Vector
    gap: Scalar


class Patch(NamedTuple):
    """A convex quadrilateral on a shape's surface.

    Attributes:
        corners: Anticlockwise about the pair's normal.
        inwards: For the edge that starts at each corner, the unit vector across it and the normal. Zero if the edge
            has no length.
        slope: The gradient of the height above the patch, measured along the normal.
        faces: False if it is too steep to have a height.
    """

    corners: Corners
    inwards: Corners
    slope: Vector
    faces: Flag


class Patches(NamedTuple):
    a: Patch
    b: Patch
    apart: Separation
    slack: Scalar


def floor_point(index: Index, shape: Shape, height: Scalar) -> Point:
    """One corner against the plane z = 0, given the height of the centre of mass.

    A ball has one, a capsule two, a box eight and a hull its vertices. A cylinder has four on each rim, of which the
    first is the lowest.
    """
    form = shape.form
    signs = vector(1.0 - (index & 4) * 0.5, 1.0 - (index & 2) * 1.0, 1.0 - (index & 1) * 2.0)
    local = when(form.is_cylinder, _rim_corner, form.half * signs, shape, signs)
    local = when(form.is_hull, _vertex, local, form, index)
    position = place(shape, local) - vector(0.0, 0.0, form.radius)
    return Point(position, height + position[2])


def patches_of(a: Shape, b: Shape, apart: Separation) -> Patches:
    normal, slack = apart.normal, SLACK * size_of(a, b)
    aside = unit(across(a.position - b.position, normal))
    first, second, third, fourth = _corners(a, -normal, -aside, slack)
    on_a = _patch((fourth, third, second, first), normal)
    return Patches(on_a, _patch(_corners(b, normal, aside, slack), normal), apart, slack)


def point_on_edge_of_a(index: Index, patches: Patches) -> Point:
    # `b` is widened and `a` is narrowed, so that corners which coincide give one point.
    position, inside = _entry(index, patches.a, patches.b, patches.slack)
    gap = dot(position - patches.b.corners[0], patches.b.slope)
    return Point(position, where(inside, maximum(gap, patches.apart.distance), FAR))


def point_on_edge_of_b(index: Index, patches: Patches) -> Point:
    position, inside = _entry(index, patches.b, patches.a, -patches.slack)
    gap = dot(patches.a.corners[0] - position, patches.a.slope)
    return Point(
        position + patches.apart.normal * gap, where(inside, maximum(gap, patches.apart.distance), FAR)
    )


def misses_nearest(least_gap: Scalar, patches: Patches) -> Flag:
    """Whether the shapes are clearly nearer than any of the patches' points says."""
    return least_gap > patches.apart.distance + patches.slack


def _vertex(form: Form, index: Index) -> Vector:
    return row(form.hull.vertices, index) * form.scale


def _rim_corner(shape: Shape, signs: Vector) -> Vector:
    down = rim_direction(-vector(shape.frame.x[2], shape.frame.y[2], 0.0))
    way = where(signs[1] > 0.0, down, vector(-down[1], down[0], 0.0))
    return way * (signs[0] * shape.form.disc) + shape.form.half * signs


def _corners(shape: Shape, outward: Vector, aside: Vector, slack: Scalar) -> Corners:
    """The patch that best faces `outward`, anticlockwise about it.

    A face that no quadrilateral covers offers one with a corner towards `aside`, where the other shape is.
    """
    form, out, side = shape.form, to_local(shape.frame, outward), to_local(shape.frame, aside)
    corners = when(form.half[0] > 0.0, _box_face, _strip(form, out, slack), form, out)
    corners = when(form.is_cylinder, _cap_or_strip, corners, form, out, side, corners)
    first, second, third, fourth = when(form.is_hull, _hull_face, corners, form, out + side * 1e-2)
    lift = outward * form.radius
    return (
        place(shape, first) + lift,
        place(shape, second) + lift,
        place(shape, third) + lift,
        place(shape, fourth) + lift,
    )


def _rectangle(middle: Vector, u: Vector, v: Vector) -> Corners:
    return middle + u + v, middle - u + v, middle - u - v, middle + u - v


def _box_face(form: Form, out: Vector) -> Corners:
    axis = largest_axis(absolute(out))
    facing = sign(dot(axis, out))
    return _rectangle(
        axis * form.half * facing, roll(roll(axis)) * form.half, roll(axis) * form.half * facing
    )


def _strip(form: Form, out: Vector, slack: Scalar) -> Corners:
    way = rim_direction(out)
    return _rectangle(way * form.disc, vector(-way[1], way[0], 0.0) * (0.5 * slack), form.half)


def _cap_or_strip(form: Form, out: Vector, side: Vector, strip: Corners) -> Corners:
    facing = sign(out[2])
    middle, u = form.half * facing, rim_direction(out + side * 1e-3) * form.disc
    v = vector(-u[1], u[0], 0.0) * facing
    return where(absolute(out[2]) > 0.7, (middle + u, middle + v, middle - u, middle - v), strip)


def _hull_face(form: Form, out: Vector) -> Corners:
    patches, first = form.hull.patches, 4 * furthest(form.hull.normals, out)
    return (
        row(patches, first) * form.scale,
        row(patches, first + 1) * form.scale,
        row(patches, first + 2) * form.scale,
        row(patches, first + 3) * form.scale,
    )


def _patch(corners: Corners, normal: Vector) -> Patch:
    first, second, third, fourth = corners
    inwards = (
        unit(cross(normal, second - first)),
        unit(cross(normal, third - second)),
        unit(cross(normal, fourth - third)),
        unit(cross(normal, first - fourth)),
    )
    own = unit(cross(unit(second - first), (third - second) + (fourth - first)))
    upright = dot(own, normal)
    return Patch(corners, inwards, own * (1.0 / maximum(upright, 0.3)), upright > 0.3)


def _entry(index: Index, patch: Patch, other: Patch, slack: Scalar) -> tuple[Vector, Flag]:
    """Where an edge enters the other patch, widened by `slack`, and whether it does."""
    start, end = row(patch.corners, index), row(patch.corners, (index + 1) & 3)
    span = _within((0.0, 1.0), start, end, other.corners[0], other.inwards[0], slack)
    span = _within(span, start, end, other.corners[1], other.inwards[1], slack)
    span = _within(span, start, end, other.corners[2], other.inwards[2], slack)
    enters, leaves = _within(span, start, end, other.corners[3], other.inwards[3], slack)
    edge = end - start
    inside = (enters <= leaves) & other.faces & (dot(edge, edge) > 4.0 * slack * slack)
    return start + edge * minimum(enters, 1.0), inside


def _within(
    span: tuple[Scalar, Scalar], start: Vector, end: Vector, corner: Vector, inward: Vector, slack: Scalar
) -> tuple[Scalar, Scalar]:
    """Cuts a span of an edge down to what lies inside one side."""
    margin = where(dot(inward, inward) > 0.5, slack, 1.0)
    first, second = dot(start - corner, inward) + margin, dot(end - corner, inward) + margin
    crossing = ratio(first, first - second)
    enters = where(first < 0.0, where(second < 0.0, 2.0, crossing), 0.0)
    return maximum(span[0], enters), minimum(span[1], where(second < 0.0, crossing, 1.0))
