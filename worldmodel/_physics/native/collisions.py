"""The narrow phase: from an island's pairs to a list of contacts.

Each pair keeps a lower bound on its distance, which shrinks as the bodies move. It is measured again only when the
bound no longer rules out a touch, and its points are listed only when the measurement does not.
"""

from ..formulas.contacts import Contact, mix
from ..formulas.operations import Scalar, dot, maximum, minimum, vector
from ..formulas.points import (
    FAR,
    Point,
    floor_point,
    misses_nearest,
    patches_of,
    point_on_edge_of_a,
    point_on_edge_of_b,
)
from ..formulas.separation import (
    Separation,
    ball_separation,
    box_separation,
    over_seam,
    search,
    separation_of,
)
from ..formulas.shapes import Shape, moved, support
from ..formulas.timing import CLOSED_GAP, MAX_TURN, closing_bound, pull_of
from ..formulas.vectors import length, unit, zero
from ..layout import Kind
from .compiler import inlined, inner
from .workspace import PAIR_POINTS, Link, Pair, Workspace, shape_of

# What is known of a pair at the present poses. The last means that its nearest points are not in the list.
BOUNDED, MEASURED, LISTED, LISTED_IN_PART = range(4)

SPHERE, HULL, BOX, FLOOR = int(Kind.SPHERE), int(Kind.HULL), int(Kind.BOX), 0


@inlined
def slots_of(w: Workspace, a: int, b: int) -> int:
    return w.corners[a] if w.kinds[b] == FLOOR else 1 if w.kinds[a] == SPHERE else PAIR_POINTS


@inlined
def first_bound(w: Workspace, pair: Pair) -> Separation:
    """From bounding balls."""
    a = w.poses[w.owners[pair.a]].position + w.placements[pair.a].position
    if w.kinds[pair.b] == FLOOR:
        return Separation(vector(0.0, 0.0, 1.0), a[2] - w.forms[pair.a].bound, zero())
    offset = a - (w.poses[w.owners[pair.b]].position + w.placements[pair.b].position)
    return Separation(unit(offset), length(offset) - w.forms[pair.a].bound - w.forms[pair.b].bound, zero())


@inlined
def size_of_pair(w: Workspace, pair: Pair) -> Scalar:
    return minimum(w.forms[pair.a].bound, w.forms[pair.b].bound)


@inlined
def approach(w: Workspace, index: int) -> tuple[Scalar, Scalar]:
    """Bounds on the speed and the acceleration with which a pair closes."""
    pair, normal = w.pairs[index], w.separations[index].normal
    a, b = w.owners[pair.a], w.owners[pair.b]
    closing = closing_bound(normal, w.twists[a], w.twists[b], w.sweeps[pair.a] + w.sweeps[pair.b])
    return closing, pull_of(normal, w.bodies[a].acceleration, w.bodies[b].acceleration)


@inlined
def may_touch(w: Workspace, index: int, horizon: Scalar, pulled: Scalar) -> bool:
    """Whether a pair may touch within `horizon`. `pulled` is 0 if the twists already allow for applied forces."""
    closing, pull = approach(w, index)
    travel = maximum((closing + pulled * pull * 0.5 * horizon) * horizon, 0.0)
    return w.separations[index].distance < travel + CLOSED_GAP * size_of_pair(w, w.pairs[index])


@inner
def examine(w: Workspace, index: int, horizon: Scalar, pulled: Scalar, count: int) -> int:
    """Add a pair's points to the contacts, unless a closer look shows that it cannot touch. Gives the new count."""
    pair = w.pairs[index]
    kind_a, kind_b = w.kinds[pair.a], w.kinds[pair.b]
    center = w.poses[w.owners[pair.a]].position
    a, b = shape_of(w, pair.a), moved(shape_of(w, pair.b), w.poses[w.owners[pair.b]].position - center)
    boxes = kind_a == BOX and kind_b == BOX

    if w.stages[index] == BOUNDED:
        if kind_b == FLOOR:
            up = vector(0.0, 0.0, 1.0)
            w.separations[index] = Separation(up, dot(up, center + support(a, -up)) - a.form.radius, zero())
        elif kind_a == SPHERE and kind_b != HULL:
            w.separations[index] = ball_separation(a, b)
        else:
            w.separations[index] = box_separation(a, b)
            if not boxes:
                if not may_touch(w, index, horizon, pulled):
                    return count
                w.separations[index] = _searched(a, b, w.separations[index])
        w.stages[index] = MEASURED
        if not may_touch(w, index, horizon, pulled):
            return count

    apart, on_seam = w.separations[index], False
    if kind_a != SPHERE and kind_b != FLOOR:
        apart, on_seam = over_seam(apart, a, b)
        w.separations[index] = apart
    w.stages[index], w.first_contacts[index] = LISTED, count
    # No turn in one substep brings a point from further away than this.
    highest = maximum(apart.distance, 0.0) + 2.0 * MAX_TURN * a.form.bound
    if kind_b == FLOOR:
        for corner in range(w.corners[pair.a]):
            point = floor_point(corner, a, center[2])
            if point.gap < highest:
                count = _add(w, index, corner, point, count)
    elif kind_a == SPHERE:
        count = _add(w, index, 0, Point(apart.point, apart.distance), count)
    else:
        highest += 2.0 * MAX_TURN * b.form.bound
        patches, least = patches_of(a, b, apart), FAR
        for edge in range(8):
            point = point_on_edge_of_a(edge, patches) if edge < 4 else point_on_edge_of_b(edge - 4, patches)
            if point.gap < highest:
                count, least = _add(w, index, edge, point, count), minimum(least, point.gap)
        if misses_nearest(least, patches):
            if boxes or on_seam:
                w.stages[index] = LISTED_IN_PART
            else:
                count = _add(w, index, 8, Point(apart.point, apart.distance), count)
    w.last_contacts[index] = count
    return count


@inner
def _searched(a: Shape, b: Shape, guess: Separation) -> Separation:
    return separation_of(search(a, b, guess.normal), a, b)


@inlined
def _add(w: Workspace, index: int, slot: int, point: Point, count: int) -> int:
    pair = w.pairs[index]
    a, b = w.owners[pair.a], w.owners[pair.b]
    on_floor = w.kinds[pair.b] == FLOOR
    material = w.floor_materials[pair.a] if on_floor else mix(w.materials[pair.a], w.materials[pair.b])
    arm_b = point.position + (w.poses[a].position - w.poses[b].position)
    normal = w.separations[index].normal
    w.contacts[count] = Contact(normal, point.position, arm_b, point.gap, size_of_pair(w, pair), material)
    w.links[count] = Link(a, b, index, pair.slot + slot)
    w.has_response[count] = False
    return count + 1
