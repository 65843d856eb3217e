"""The tables that the kernel works in. It takes one sample at a time, and nothing in them outlasts it.

The floor is the last body and the last part.
"""

from typing import NamedTuple, TypeVar

from ..formulas.bodies import Body, Mobility, Pose, Twist, gyroscopic_acceleration, mobility_of
from ..formulas.contacts import Compliance, Contact, Impulse, Material
from ..formulas.operations import Flag, Index, Scalar, Vector
from ..formulas.separation import Separation
from ..formulas.shapes import Form, Placement, Shape, sweep_speed, turned
from ..formulas.timing import Curving, Side
from ..formulas.vectors import Frame, frame_of
from .compiler import Table, allocator, inlined, inner

Item = TypeVar("Item")

# The most points that two parts touch at: one for each edge of their patches, and the nearest.
PAIR_POINTS = 9


class PerBody(Table[Item]):
    pass


class PerPart(Table[Item]):
    pass


class PerPair(Table[Item]):
    pass


class PerPoint(Table[Item]):
    pass


class Pair(NamedTuple):
    """Two parts that may touch during an interval. Each of their points has a slot, counting from `slot`."""

    a: Index
    b: Index
    slot: Index


class Touch(NamedTuple):
    """Two bodies."""

    a: Index
    b: Index


class Link(NamedTuple):
    """The bodies, the pair and the slot of a contact."""

    a: Index
    b: Index
    pair: Index
    slot: Index


class Response(NamedTuple):
    """A contact's Delassus matrix, its inverse, and its bounds."""

    matrix: Frame
    inverse: Frame
    compliance: Compliance


class Region(NamedTuple):
    """A ball that a part's middle stays within during an interval. `before` is its radius at the last search."""

    center: Vector
    radius: Scalar
    before: Scalar


class Island(NamedTuple):
    """Bodies that may touch each other, as ranges of `Workspace.members`, `pieces` and `pairs`."""

    first_body: Index
    last_body: Index
    first_part: Index
    last_part: Index
    first_pair: Index
    last_pair: Index


class Workspace:
    bodies: PerBody[Body]
    present: PerBody[Flag]
    start_poses: PerBody[Pose]
    start_twists: PerBody[Twist]
    poses: PerBody[Pose]
    twists: PerBody[Twist]
    frames: PerBody[Frame]
    mobilities: PerBody[Mobility]
    gyroscopic: PerBody[Vector]
    saved_twists: PerBody[Twist]
    corrections: PerBody[Twist]
    stirred: PerBody[Index]  # the last sweep that must visit the body's contacts. Negative for a fixed body.

    # Islands
    roots: PerBody[Index]
    labels: PerBody[Index]
    pending: PerBody[Flag]  # the body's island is yet to be stepped
    islands: PerBody[Island]
    members: PerBody[Index]
    pieces: PerPart[Index]

    owners: PerPart[Index]
    kinds: PerPart[Index]
    corners: PerPart[Index]
    forms: PerPart[Form]
    materials: PerPart[Material]
    floor_materials: PerPart[Material]
    local_placements: PerPart[Placement]
    placements: PerPart[Placement]
    sweeps: PerPart[Scalar]
    regions: PerPart[Region]
    lows: PerPart[Scalar]
    order: PerPart[Index]

    found: PerPair[Scalar]  # a × (parts + 1) + b
    ranks: PerPair[Index]
    touches: PerPair[Touch]
    pairs: PerPair[Pair]
    separations: PerPair[Separation]
    stages: PerPair[Index]
    first_contacts: PerPair[Index]
    last_contacts: PerPair[Index]
    turning: PerPair[Scalar]
    touching: PerPair[Flag]

    forces: PerPoint[Vector]  # by slot
    contacts: PerPoint[Contact]
    links: PerPoint[Link]
    curvings: PerPoint[Curving]
    closings: PerPoint[Scalar]
    responses: PerPoint[Response]
    has_response: PerPoint[Flag]

    # The contact problem
    rows: PerPoint[Index]
    group: PerPoint[Index]  # the rows that are being solved together
    heads: PerBody[Index]  # with `following`, a linked list of each group's rows
    following: PerPoint[Index]
    biases: PerPoint[Vector]
    impulses: PerPoint[Impulse]
    previous: PerPoint[Impulse]
    seen: PerPoint[Vector]


lay_out = allocator(Workspace, (PerBody, PerPart, PerPair, PerPoint))


@inlined
def root_of(w: Workspace, body: int) -> int:
    """The find of union-find, on `w.roots`. It is -1 for a body that is in no set."""
    while body >= 0 and w.roots[body] != body:
        above = w.roots[body]
        if above >= 0:
            w.roots[body] = w.roots[above]
        body = above
    return body


@inlined
def shape_of(w: Workspace, part: int) -> Shape:
    """Relative to its body's centre of mass."""
    placement = w.placements[part]
    return Shape(placement.position, placement.frame, w.forms[part])


@inlined
def side_of(w: Workspace, part: int) -> Side:
    body = w.owners[part]
    return Side(shape_of(w, part), w.twists[body], w.bodies[body].acceleration, w.gyroscopic[body])


@inner
def update_places(w: Workspace, island: Island) -> None:
    """All that follows from the poses."""
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        w.frames[body] = frame_of(w.poses[body].quaternion)
        w.mobilities[body] = mobility_of(w.bodies[body], w.frames[body])
    for index in range(island.first_part, island.last_part):
        part = w.pieces[index]
        w.placements[part] = turned(w.local_placements[part], w.frames[w.owners[part]])


@inner
def update_rates(w: Workspace, island: Island) -> None:
    """All that follows from the twists."""
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        w.gyroscopic[body] = gyroscopic_acceleration(w.bodies[body], w.frames[body], w.twists[body])
    for index in range(island.first_part, island.last_part):
        part = w.pieces[index]
        w.sweeps[part] = sweep_speed(shape_of(w, part), w.twists[w.owners[part]].angular)
