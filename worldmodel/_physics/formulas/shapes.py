"""The one convex shape that every part is a case of."""

from typing import NamedTuple

from .operations import (
    Flag,
    Rows,
    Scalar,
    Vector,
    absolute,
    cross,
    dot,
    furthest,
    row,
    sign,
    vector,
    when,
    where,
)
from .vectors import Frame, compose, length, to_local, to_world, unit, zero

# The floor is a form of no size, with a bound that is never the smaller of a pair's.
FLOOR_BOUND = 1e9


class Hull(NamedTuple):
    """A convex polyhedron.

    Attributes:
        normals: One for each patch. A face with more than four corners has several patches.
        patches: Four corners for each normal, anticlockwise about it. A triangle repeats one.
    """

    vertices: Rows
    normals: Rows
    patches: Rows


class Form(NamedTuple):
    """The Minkowski sum of a box, a disc, a hull and a ball, most of which have no size.

    A capsule is a box that is only long, plus a ball. A cylinder is such a box plus a disc. All but the ball
    make up the *core*.

    Attributes:
        half: Half of the box's edges.
        box: Half the edges of a box that holds the core.
        disc: The radius of the disc, which lies across z.
        radius: That of the ball.
        scale: A factor on the hull.
        bound: The radius of a ball that holds the whole shape.
    """

    half: Vector
    box: Vector
    disc: Scalar
    radius: Scalar
    scale: Scalar
    bound: Scalar
    is_cylinder: Flag
    is_hull: Flag
    hull: Hull


class Placement(NamedTuple):
    position: Vector
    frame: Frame


class Shape(NamedTuple):
    """A form among the world's axes. Its position is measured from some body's centre of mass."""

    position: Vector
    frame: Frame
    form: Form


def extents(
    half: Vector, disc: Scalar, radius: Scalar, hull_box: Vector, hull_bound: Scalar
) -> tuple[Vector, Scalar]:
    """`Form.box` and `Form.bound`."""
    return half + vector(disc, disc, 0.0) + hull_box, length(
        half + vector(disc, 0.0, 0.0)
    ) + radius + hull_bound


def turned(local: Placement, frame: Frame) -> Placement:
    """A part among the world's axes, given its body's principal axes."""
    return Placement(to_world(frame, local.position), compose(frame, local.frame))


def moved(shape: Shape, shift: Vector) -> Shape:
    return Shape(shape.position + shift, shape.frame, shape.form)


def place(shape: Shape, local: Vector) -> Vector:
    return shape.position + to_world(shape.frame, local)


def support(shape: Shape, direction: Vector) -> Vector:
    """The point of the core that lies furthest along a direction."""
    form, local = shape.form, to_local(shape.frame, direction)
    point = when(form.is_hull, _hull_support, form.half * sign(local), form, local)
    return place(shape, point + when(form.is_cylinder, _rim_support, zero(), form, local))


def reach(shape: Shape, direction: Vector) -> Scalar:
    """How far the shape's bounding box, rounded by its ball, extends from its position along a unit vector."""
    return dot(shape.form.box, absolute(to_local(shape.frame, direction))) + shape.form.radius


def sweep_speed(shape: Shape, spin: Vector) -> Scalar:
    """The fastest that turning about the centre of mass moves the surface outwards.

    A ball that spins about its centre sweeps nothing, nor does a capsule or cylinder that spins about its axis.
    """
    form, speed = shape.form, length(spin)
    is_round = where(form.is_hull, False, form.half[0] == 0.0)
    tilting = where(is_round, length(cross(spin, shape.frame.z)), speed)
    return speed * length(shape.position) + tilting * (form.bound - form.radius)


def rim_direction(local: Vector) -> Vector:
    """The unit vector across z that is nearest to a direction. Along z, any will do."""
    flat = vector(local[0], local[1], 0.0)
    return unit(where(dot(flat, flat) > 1e-12, flat, vector(1.0, 0.0, 0.0)))


def _hull_support(form: Form, local: Vector) -> Vector:
    return row(form.hull.vertices, furthest(form.hull.vertices, local)) * form.scale


def _rim_support(form: Form, local: Vector) -> Vector:
    return rim_direction(local) * form.disc
