"""The compiled entry point: a whole step of each sample in a batch."""

from typing import Any

import numpy as np
from numba import types

from ..formulas.bodies import Body, Pose, at_rest
from ..formulas.operations import vector
from ..formulas.packing import (
    BODY_COLUMNS,
    MOTION,
    PART_COLUMNS,
    is_present,
    read_body,
    read_form,
    read_materials,
    read_motion,
    read_placement,
)
from ..formulas.shapes import FLOOR_BOUND, Form, Hull, Placement
from ..formulas.vectors import Quaternion, frame_of, zero
from ..layout import Kind
from .collisions import FLOOR, HULL
from .compiler import Rows, inlined, kernel, vectors_at
from .islands import step_interval
from .workspace import PAIR_POINTS, Island, Workspace, lay_out, update_places, update_rates

CYLINDER = int(Kind.CYLINDER)

# The columns of `parts`. Each of a hull's three tables takes two: where it starts among `hulls`, and its length.
OWNER, KIND, CORNERS, VERTICES, NORMALS, PATCHES, BOX, BOUND = 0, 1, 2, 3, 5, 7, 9, 12

SIGNATURE = (
    *[types.Array(types.float64, 2, "C")] * 4,
    types.Array(types.boolean, 3, "C"),
    types.Array(types.boolean, 2, "C"),
    types.Array(types.uint8, 1, "C"),
    types.int64,
    types.int64,
    types.boolean,
)


@kernel
def step_batch(
    parts: Any,
    hulls: Any,
    given: Any,
    motion: Any,
    touched: Any,
    on_floor: Any,
    memory: Any,
    room: int,
    intervals: int,
    floor: bool,
) -> tuple[int, int]:
    """Fill in `motion`, `touched` and `on_floor` for each row of `given`.

    Gives the number of samples done, and the bytes of `memory` that it takes to have `room` for this many pairs. It
    stops early if it has too few bytes, or meets too many pairs.
    """
    bodies, count = on_floor.shape[1], len(parts)
    points = PAIR_POINTS * room
    for part in range(count):
        points += int(parts[part, CORNERS])
    start = np.int64(memory.ctypes.data)
    w, end = lay_out(start, (bodies + 1, count + 1, room, points))
    if end - start > len(memory):
        return 0, end - start

    for sample in range(len(given)):
        _load(w, parts, np.int64(hulls.ctypes.data), given[sample], bodies)
        for _ in range(intervals):
            duration = given[sample, 0] / intervals
            if not step_interval(w, bodies, count, room, floor, duration, touched[sample], on_floor[sample]):
                return sample, end - start
        for body in range(bodies):
            pose, twist, row = w.poses[body], w.twists[body], motion[sample, MOTION * body :]
            row[3] = pose.quaternion.w
            for axis in range(3):
                row[axis], row[4 + axis] = pose.position[axis], pose.quaternion.v[axis]
                row[7 + axis], row[10 + axis] = twist.linear[axis], twist.angular[axis]
    return len(given), end - start


@inlined
def _load(w: Workspace, parts: Any, hulls: Any, given: Any, bodies: int) -> None:
    count, upright = len(parts), Quaternion(1.0, zero())
    for body in range(bodies):
        row = given[1 + BODY_COLUMNS * body :]
        w.bodies[body], w.present[body] = read_body(row), is_present(row)
        w.poses[body], w.twists[body] = read_motion(row)
    for part in range(count):
        row, known = given[1 + BODY_COLUMNS * bodies + PART_COLUMNS * part :], parts[part]
        hull = Hull(_rows(hulls, known, VERTICES), _rows(hulls, known, NORMALS), _rows(hulls, known, PATCHES))
        box = vector(known[BOX], known[BOX + 1], known[BOX + 2])
        w.owners[part], w.kinds[part], w.corners[part] = (
            int(known[OWNER]),
            int(known[KIND]),
            int(known[CORNERS]),
        )
        w.forms[part] = read_form(row, known[KIND] == CYLINDER, known[KIND] == HULL, hull, box, known[BOUND])
        w.local_placements[part] = read_placement(row)
        w.materials[part], w.floor_materials[part] = read_materials(row)

    w.bodies[bodies], w.present[bodies] = Body(0.0, vector(1.0, 1.0, 1.0), zero()), False
    w.poses[bodies], w.twists[bodies] = Pose(zero(), upright), at_rest()
    w.owners[count], w.kinds[count] = bodies, FLOOR
    w.forms[count] = Form(zero(), zero(), 0.0, 0.0, 1.0, FLOOR_BOUND, False, False, w.forms[0].hull)
    w.local_placements[count] = Placement(zero(), frame_of(upright))

    # Bodies that are in no island are never updated again.
    fixed, pieces = 0, 0
    for body in range(bodies + 1):
        if w.bodies[body].inverse_mass == 0.0:
            w.members[fixed], fixed = body, fixed + 1
            w.saved_twists[body] = w.corrections[body] = at_rest()
    for part in range(count + 1):
        if w.bodies[w.owners[part]].inverse_mass == 0.0:
            w.pieces[pieces], pieces = part, pieces + 1
    update_places(w, Island(0, fixed, 0, pieces, 0, 0))
    update_rates(w, Island(0, fixed, 0, pieces, 0, 0))


@inlined
def _rows(hulls: int, known: Any, column: int) -> Rows:
    return Rows(vectors_at(hulls + 32 * int(known[column])), int(known[column + 1]))
