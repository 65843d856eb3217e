"""How one sample lies in one vector: the duration, a row for each body, then a row for each part.

One array crosses the host boundary in a fraction of the time that ten take.

| Row | Columns |
|---|---|
| Body | position 3, quaternion 4, velocity 3, angular velocity 3, mass, inertia 3, acceleration 3, moves, present |
| Part | position 3, quaternion 4, half 3, disc, radius, scale, material 3, material against the floor 3 |

A body's pose is that of its centre of mass and principal axes, and a part's is relative to those. The result is the
first `MOTION` columns of each body's row.
"""

from typing import Any

from .bodies import Body, Pose, Twist
from .contacts import Material
from .operations import Flag, Scalar, Vector, vector, where
from .shapes import Form, Hull, Placement, extents
from .vectors import Quaternion, frame_of, normalized, zero

MOTION, BODY_COLUMNS, PART_COLUMNS = 13, 22, 19


def read_motion(row: Any) -> tuple[Pose, Twist]:
    return _pose(row), Twist(_vector(row, 7), _vector(row, 10))


def read_body(row: Any) -> Body:
    """The mass of a body that does not move may be anything, zero included."""
    moves = row[20] > 0.0
    free = Body(1.0 / where(moves, row[13], 1.0), _vector(row, 14), _vector(row, 17))
    return where(moves, free, Body(0.0, vector(1.0, 1.0, 1.0), zero()))


def is_present(row: Any) -> Flag:
    return row[21] > 0.0


def read_placement(row: Any) -> Placement:
    pose = _pose(row)
    return Placement(pose.position, frame_of(pose.quaternion))


def read_form(
    row: Any, is_cylinder: Flag, is_hull: Flag, hull: Hull, hull_box: Vector, hull_bound: Scalar
) -> Form:
    half, disc, radius, scale = _vector(row, 7), row[10], row[11], row[12]
    box, bound = extents(half, disc, radius, hull_box * scale, hull_bound * scale)
    return Form(half, box, disc, radius, scale, bound, is_cylinder, is_hull, hull)


def read_materials(row: Any) -> tuple[Material, Material]:
    """The part's own, and what holds between it and the floor."""
    return Material(row[13], row[14], row[15]), Material(row[16], row[17], row[18])


def _vector(row: Any, start: int) -> Vector:
    return vector(row[start], row[start + 1], row[start + 2])


def _pose(row: Any) -> Pose:
    return Pose(_vector(row, 0), normalized(Quaternion(row[3], _vector(row, 4))))
