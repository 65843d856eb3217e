"""The broad phase: which parts may touch during an interval, and the islands of bodies that this joins.

Each part gets a ball that it should stay within, and pairs are found by sweep and prune. A part that is struck may
leave its ball. The ball then grows, and if that makes a new pair, the islands concerned are stepped again.
"""

from typing import Any

import numpy as np

from ..formulas.operations import Scalar, dot, minimum
from ..formulas.vectors import length, rotate
from .collisions import slots_of
from .compiler import Table, inlined, inner
from .substeps import advance
from .workspace import Island, Pair, Region, Touch, Workspace, root_of

# As a share of a part's size, how far beyond its free flight its region reaches.
MARGIN = 0.02


@inner
def step_interval(
    w: Workspace,
    bodies: int,
    parts: int,
    room: int,
    floor: bool,
    duration: Scalar,
    touched: Any,
    on_floor: Any,
) -> bool:
    """Move all bodies on, and mark those that touch. Gives false if there is no `room` for the pairs."""
    for body in range(bodies + 1):
        w.start_poses[body], w.start_twists[body], w.pending[body] = w.poses[body], w.twists[body], True
    for part in range(parts):
        w.regions[part] = _region(w, part, duration)

    pairs, noted, again = 0, 0, True
    while again:
        found = _find_pairs(w, parts, room, floor)
        if found < 0:
            return False
        if found == pairs > 0:
            break
        pairs, again = found, False
        islands = _form_islands(w, bodies, parts, pairs)
        _rewind(w, bodies, islands)
        noted = _forget_touches(w, noted)
        for label in range(islands):
            island = w.islands[label]
            if w.pending[w.members[island.first_body]]:
                again |= advance(w, island, duration)
                noted = _note_touches(w, island, noted)
        for body in range(bodies):
            w.pending[body] = False
    for index in range(noted):
        a, b = w.touches[index].a, w.touches[index].b
        if b == bodies:
            on_floor[a] = True
        else:
            touched[a, b] = touched[b, a] = True
    return True


@inlined
def _note_touches(w: Workspace, island: Island, noted: int) -> int:
    for index in range(island.first_pair, island.last_pair):
        if w.touching[index]:
            w.touches[noted], noted = Touch(w.owners[w.pairs[index].a], w.owners[w.pairs[index].b]), noted + 1
    return noted


@inlined
def _forget_touches(w: Workspace, noted: int) -> int:
    """Those of bodies that are about to be stepped again."""
    kept = 0
    for index in range(noted):
        touch = w.touches[index]
        if not (w.pending[touch.a] or w.pending[touch.b]):
            w.touches[kept], kept = touch, kept + 1
    return kept


@inlined
def _region(w: Workspace, part: int, duration: Scalar) -> Region:
    body, offset = w.owners[part], w.local_placements[part].position
    pose, twist = w.poses[body], w.twists[body]
    center = pose.position + rotate(pose.quaternion, offset) + twist.linear * (0.5 * duration)
    flight = (0.6 * length(twist.linear) + 0.5 * duration * length(w.bodies[body].acceleration)) * duration
    swing = minimum(length(twist.angular) * duration, 2.0) * length(offset)
    margin = MARGIN * w.forms[part].bound
    return Region(center, flight + swing + margin, -np.inf)


@inlined
def _find_pairs(w: Workspace, parts: int, room: int, floor: bool) -> int:
    """Fill `w.found`, and mark the bodies of new pairs as pending."""
    count, listed = 0, 0
    for part in range(parts):
        if w.present[w.owners[part]]:
            w.lows[part] = w.regions[part].center[0] - w.regions[part].radius - w.forms[part].bound
            w.order[listed], listed = part, listed + 1
            if floor and w.bodies[w.owners[part]].inverse_mass != 0.0:
                w.found[count], count = part * (parts + 1) + parts, count + 1
    _sort(w.order, w.lows, listed)

    for first in range(listed):
        a = w.order[first]
        here, bound, owner = w.regions[a], w.forms[a].bound, w.owners[a]
        high = here.center[0] + here.radius + bound
        for second in range(first + 1, listed):
            b = w.order[second]
            if not w.lows[b] < high:
                break
            there, other = w.regions[b], w.owners[b]
            offset, bounds = here.center - there.center, bound + w.forms[b].bound
            if not dot(offset, offset) < (bounds + here.radius + there.radius) ** 2 or owner == other:
                continue
            if w.bodies[owner].inverse_mass == 0.0 and w.bodies[other].inverse_mass == 0.0:
                continue
            if count == room:
                return -1
            w.found[count], count = min(a, b) * (parts + 1) + max(a, b), count + 1
            if not length(offset) < bounds + here.before + there.before:
                w.pending[owner] = w.pending[other] = True
    for part in range(parts):
        region = w.regions[part]
        w.regions[part] = Region(region.center, region.radius, region.radius)
    return count


@inner
def _sort(order: Table[int], keys: Table[Scalar], count: int) -> None:
    """Shell's sort of indices by their keys. numba's own sorts allocate."""
    stride = 1
    while stride < count // 3:
        stride = 3 * stride + 1
    while stride > 0:
        for start in range(stride, count):
            index, place = order[start], start
            while place >= stride and keys[order[place - stride]] > keys[index]:
                order[place], place = order[place - stride], place - stride
            order[place] = index
        stride //= 3


@inlined
def _form_islands(w: Workspace, bodies: int, parts: int, pairs: int) -> int:
    """Group the bodies, parts and pairs by island, each in order of index, and give the number of islands.

    A fixed body at rest is in no island, so it joins none together.
    """
    for body in range(bodies + 1):
        twist = w.start_twists[body]
        still = dot(twist.linear, twist.linear) + dot(twist.angular, twist.angular) == 0.0
        w.roots[body] = body if w.present[body] and not (still and w.bodies[body].inverse_mass == 0.0) else -1
    for index in range(pairs):
        w.ranks[index] = index
        a, b = divmod(int(w.found[index]), parts + 1)
        a, b = root_of(w, w.owners[a]), root_of(w, w.owners[b])
        if a >= 0 and b >= 0:
            w.roots[max(a, b)] = min(a, b)
    _sort(w.ranks, w.found, pairs)

    count = 0
    for body in range(bodies + 1):
        root = root_of(w, body)
        if root == body:
            w.labels[body], count = count, count + 1
        else:
            w.labels[body] = w.labels[root] if root >= 0 else -1

    # A counting sort. The first pass counts each island's members, and the second puts them in place.
    for label in range(count):
        w.islands[label] = Island(0, 0, 0, 0, 0, 0)
    for placing in (False, True):
        for body in range(bodies):
            if w.labels[body] >= 0:
                place = _grow(w, w.labels[body], 1, 0, 0).last_body
                if placing:
                    w.members[place] = body
        for part in range(parts):
            if w.labels[w.owners[part]] >= 0:
                place = _grow(w, w.labels[w.owners[part]], 0, 1, 0).last_part
                if placing:
                    w.pieces[place] = part
        slot = 0
        for index in range(pairs):
            a, b = divmod(int(w.found[w.ranks[index]]), parts + 1)
            place = _grow(w, max(w.labels[w.owners[a]], w.labels[w.owners[b]]), 0, 0, 1).last_pair
            if placing:
                w.pairs[place], slot = Pair(a, b, slot), slot + slots_of(w, a, b)
        if not placing:
            body, part, pair = 0, 0, 0
            for label in range(count):
                sizes, w.islands[label] = w.islands[label], Island(body, body, part, part, pair, pair)
                body, part, pair = body + sizes.last_body, part + sizes.last_part, pair + sizes.last_pair
    return count


@inlined
def _grow(w: Workspace, label: int, bodies: int, parts: int, pairs: int) -> Island:
    """Lengthen an island's ranges, and give it as it was."""
    old = w.islands[label]
    w.islands[label] = Island(
        old.first_body,
        old.last_body + bodies,
        old.first_part,
        old.last_part + parts,
        old.first_pair,
        old.last_pair + pairs,
    )
    return old


@inlined
def _rewind(w: Workspace, bodies: int, islands: int) -> None:
    """Put each island that has a pending body back at the start of the interval, with all of its bodies pending."""
    for label in range(islands):
        island, pending = w.islands[label], False
        for index in range(island.first_body, island.last_body):
            pending |= w.pending[w.members[index]]
        for index in range(island.first_body, island.last_body if pending else 0):
            body = w.members[index]
            w.poses[body], w.twists[body], w.pending[body] = w.start_poses[body], w.start_twists[body], True
    for body in range(bodies + 1):
        w.pending[body] &= w.labels[body] >= 0
