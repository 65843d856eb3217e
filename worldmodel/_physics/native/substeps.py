"""One island through one interval, in substeps of its own. `formulas.timing` describes a substep."""

from ..formulas.bodies import Twist, accelerated, at_rest, drift, plus, tumbling_limit
from ..formulas.contacts import Impulse, harmless_share, relative_velocity
from ..formulas.operations import Scalar, dot, maximum, minimum
from ..formulas.separation import Separation
from ..formulas.timing import (
    CLOSED_GAP,
    MAX_SUBSTEP,
    MAX_SUBSTEPS,
    OVERRUN,
    curving_of,
    impact_limit,
    impact_resolution,
    joins_impact,
    landing_speed,
    landing_time,
    may_bounce,
    mean_bias,
    pull_of,
    rebound_speed,
    recovery_bias,
    remembered_force,
    resting_speed,
    shortest_substep,
    sliding_limit,
    time_to_close,
    turning_limit,
)
from ..formulas.vectors import length, ratio, zero
from .collisions import (
    BOUNDED,
    FLOOR,
    LISTED,
    LISTED_IN_PART,
    approach,
    examine,
    first_bound,
    may_touch,
    size_of_pair,
    slots_of,
)
from .compiler import inlined, inner
from .solver import solve
from .workspace import Island, Region, Workspace, side_of, update_places, update_rates

# An island sleeps through the rest of an interval once no body is faster than this share of what the applied forces
# would give it in a substep. A ball rolls off a slope of 0.03°.
STILL = 2e-4

# A factor on the tolerance of step 3 where step 1 follows, which corrects most of its error.
MIDWAY = 10.0

# Turns the tolerance on speed into one on displacement.
RECOVERY_TIME = 0.3  # seconds


@inner
def advance(w: Workspace, island: Island, duration: Scalar) -> bool:
    """Move the island's bodies on. Tells whether a part left its region, which then grows to hold it."""
    update_places(w, island)
    update_rates(w, island)
    for index in range(island.first_pair, island.last_pair):
        pair = w.pairs[index]
        w.separations[index], w.stages[index], w.touching[index] = first_bound(w, pair), BOUNDED, False
        for slot in range(slots_of(w, pair.a, pair.b)):
            w.forces[pair.slot + slot] = zero()
    resolution = impact_resolution(float(island.last_body - island.first_body))
    left, last, contacts, strayed, fresh = duration, 0.0, 0, False, False

    for count in range(MAX_SUBSTEPS):
        shortest = shortest_substep(left, count, MAX_SUBSTEPS)
        soonest = maximum(shortest, resolution)
        if contacts > 0:  # there was a bounce
            update_rates(w, island)
        contacts = _list(w, island, maximum(soonest, landing_time(last)), 1.0, contacts)
        if count == 0:
            _guess_forces(w, island)
        if contacts > 0:
            if may_bounce(count, MAX_SUBSTEPS) and _bounce(w, island, contacts, soonest, last, fresh):
                fresh = False
                continue
            _stop_closing(w, contacts, last, MIDWAY if count > 0 and left > 0.0 else 1.0)
        if left == 0.0:
            break

        update_rates(w, island)
        last, contacts = _choose_duration(w, island, left, soonest, contacts)
        last = maximum(last, shortest)
        if not last < left * (1.0 - 1e-6):
            last = left
        was_still = _is_still(w, island, last)
        contacts = _first_kick(w, island, last, contacts)
        if not _recover(w, island, last, contacts) and was_still and _is_still(w, island, last):
            for index in range(island.first_body, island.last_body):
                w.twists[w.members[index]] = at_rest()
            break
        strayed |= _move(w, island, last)
        left, contacts, fresh = left - last, 0, True
    return strayed


@inner
def _list(w: Workspace, island: Island, horizon: Scalar, pulled: Scalar, contacts: int) -> int:
    for index in range(island.first_pair, island.last_pair):
        if w.stages[index] < LISTED and may_touch(w, index, horizon, pulled):
            contacts = examine(w, index, horizon, pulled, contacts)
    return contacts


@inlined
def _guess_forces(w: Workspace, island: Island) -> None:
    """Share the upper body's weight evenly among each pair's closed contacts."""
    for index in range(island.first_pair, island.last_pair):
        if w.stages[index] < LISTED:
            continue
        pair, normal, closed = w.pairs[index], w.separations[index].normal, 0
        a, b, gap = w.bodies[w.owners[pair.a]], w.bodies[w.owners[pair.b]], CLOSED_GAP * size_of_pair(w, pair)
        weight = pull_of(
            normal, a.acceleration * ratio(1.0, a.inverse_mass), b.acceleration * ratio(1.0, b.inverse_mass)
        )
        for point in range(w.first_contacts[index], w.last_contacts[index]):
            closed += w.contacts[point].gap < gap
        for point in range(w.first_contacts[index], w.last_contacts[index]):
            if w.contacts[point].gap < gap:
                w.forces[w.links[point].slot] = normal * (weight / closed)


@inlined
def _closing(w: Workspace, index: int) -> Scalar:
    contact, link = w.contacts[index], w.links[index]
    return -dot(contact.normal, relative_velocity(contact, w.twists[link.a], w.twists[link.b]))


@inner
def _bounce(w: Workspace, island: Island, contacts: int, soonest: Scalar, last: Scalar, fresh: bool) -> bool:
    """One round of bounces, if any contact is due one.

    Twists that are `fresh` from a substep first get a round of the resting contacts alone, so that a body which is
    struck is not taken to be falling.
    """
    elastic = False
    for index in range(contacts):
        elastic |= w.contacts[index].material.restitution > 0.0
    if not elastic:
        return False

    rows, bounces = 0, False
    for index in range(contacts):
        contact, pair, closing = w.contacts[index], w.pairs[w.links[index].pair], _closing(w, index)
        early = maximum(closing, 0.0) * soonest if contact.material.restitution > 0.0 else 0.0
        if contact.gap < CLOSED_GAP * contact.size + early:
            a, b = side_of(w, pair.a), side_of(w, pair.b)
            resting = resting_speed(contact, curving_of(contact, a, b), a, b, last)
            if joins_impact(contact, closing, resting, a, b):
                rebound = rebound_speed(contact, closing, resting)
                bounces |= rebound > 0.0
                if not (fresh and closing > resting):
                    w.rows[rows], w.biases[index], rows = index, contact.normal * -rebound, rows + 1
                    w.impulses[index] = Impulse(zero(), zero())
    if not bounces:
        return False

    for index in range(island.first_body, island.last_body):
        w.saved_twists[w.members[index]] = w.twists[w.members[index]]
    solve(w, w.twists, rows, 1.0, 1.0)
    before, after = 0.0, 0.0
    for row in range(rows):
        index = w.rows[row]
        contact, link, impulse = w.contacts[index], w.links[index], w.impulses[index].linear
        before += dot(impulse, relative_velocity(contact, w.saved_twists[link.a], w.saved_twists[link.b]))
        after += dot(impulse, relative_velocity(contact, w.twists[link.a], w.twists[link.b]))
        w.touching[link.pair] = True
    share = harmless_share(before, after)
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        w.twists[body] = plus(w.twists[body], plus(w.saved_twists[body], w.twists[body], -1.0), 1.0 - share)
    return True


@inlined
def _stop_closing(w: Workspace, contacts: int, last: Scalar, looseness: Scalar) -> None:
    rows = 0
    for index in range(contacts):
        contact, link = w.contacts[index], w.links[index]
        speed = landing_speed(contact, last)
        if speed < 1.0 + 2.0 * _closing(w, index) or speed == 0.0:
            w.rows[rows], w.biases[index] = index, contact.normal * speed
            w.impulses[index] = Impulse(w.forces[link.slot] * (0.5 * last), zero())
            w.touching[link.pair] |= speed == 0.0
            rows += 1
    solve(w, w.twists, rows, 1.0, looseness)


@inner
def _choose_duration(
    w: Workspace, island: Island, left: Scalar, soonest: Scalar, contacts: int
) -> tuple[Scalar, int]:
    """The length of the substep. It lists the pairs that may touch within it, and gives the new count of contacts."""
    duration = left
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        duration = minimum(duration, tumbling_limit(w.bodies[body], w.frames[body], w.twists[body]))

    # Pairs that touch come first. They shorten the substep, and so spare a look at others.
    for touching in (True, False):
        for index in range(island.first_pair, island.last_pair):
            if (w.stages[index] >= LISTED) != touching:
                continue
            if not touching and may_touch(w, index, duration, 1.0):
                contacts = examine(w, index, duration, 1.0, contacts)
            if w.stages[index] >= LISTED:
                duration = minimum(duration, _pair_limit(w, index, soonest))
    return duration, contacts


@inner
def _pair_limit(w: Workspace, index: int, soonest: Scalar) -> Scalar:
    """The longest substep that a listed pair allows. It leaves what the first kick needs to know of its contacts."""
    pair, impact = w.pairs[index], MAX_SUBSTEP
    a, b = side_of(w, pair.a), side_of(w, pair.b)
    turning = minimum(turning_limit(a.shape, w.sweeps[pair.a]), turning_limit(b.shape, w.sweeps[pair.b]))
    w.turning[index] = turning
    for point in range(w.first_contacts[index], w.last_contacts[index]):
        contact, closing = w.contacts[point], _closing(w, point)
        curving = curving_of(contact, a, b)
        w.curvings[point], w.closings[point] = curving, closing
        impact = minimum(impact, impact_limit(contact, closing, curving, a, b))
        if w.kinds[pair.b] != FLOOR:
            impact = minimum(impact, sliding_limit(contact, a, b, turning))

    distance, (closing, pull) = maximum(w.separations[index].distance, 0.0), approach(w, index)
    if w.stages[index] == LISTED_IN_PART:
        impact = minimum(impact, time_to_close(distance + OVERRUN * size_of_pair(w, pair), closing, pull))
    return maximum(time_to_close(distance, closing, pull), minimum(turning, maximum(impact, soonest)))


@inner
def _first_kick(w: Workspace, island: Island, duration: Scalar, contacts: int) -> int:
    """Make the twists the means over the substep. A pair that this pushes together is listed, and the kick redone."""
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        w.saved_twists[body] = w.twists[body] = accelerated(w.twists[body], w.bodies[body], 0.5 * duration)

    while contacts > 0:
        for index in range(contacts):
            link = w.links[index]
            w.rows[index] = index
            w.biases[index] = mean_bias(w.contacts[index], w.curvings[index], duration, w.turning[link.pair])
            w.impulses[index] = Impulse(w.forces[link.slot] * (0.5 * duration), zero())
        solve(w, w.twists, contacts, 1.0, 1.0)
        update_rates(w, island)
        solved, contacts = contacts, _list(w, island, duration, 0.0, contacts)
        if contacts == solved:
            break
        for index in range(island.first_body, island.last_body):
            w.twists[w.members[index]] = w.saved_twists[w.members[index]]
        update_rates(w, island)
        for index in range(solved, contacts):
            if index == w.first_contacts[w.links[index].pair]:
                _pair_limit(w, w.links[index].pair, 0.0)

    for index in range(contacts):
        link, impulse = w.links[index], w.impulses[index].linear
        w.forces[link.slot] = remembered_force(w.forces[link.slot], impulse, w.closings[index], duration)
        w.touching[link.pair] |= dot(impulse, impulse) > 0.0
    return contacts


@inlined
def _recover(w: Workspace, island: Island, duration: Scalar, contacts: int) -> bool:
    """Find the displacements that undo overlaps, if there are any."""
    for index in range(island.first_body, island.last_body):
        w.corrections[w.members[index]] = at_rest()
    overlaps = False
    for index in range(contacts):
        overlaps |= w.contacts[index].gap < -0.5 * CLOSED_GAP * w.contacts[index].size
    if overlaps:
        for index in range(contacts):
            contact, link = w.contacts[index], w.links[index]
            velocity = relative_velocity(contact, w.twists[link.a], w.twists[link.b]) + w.biases[index]
            w.biases[index] = recovery_bias(contact, velocity, duration, 0.25 * CLOSED_GAP * contact.size)
            w.impulses[index] = Impulse(zero(), zero())
        solve(w, w.corrections, contacts, 0.0, RECOVERY_TIME)
    return overlaps


@inlined
def _is_still(w: Workspace, island: Island, duration: Scalar) -> bool:
    for index in range(island.first_part, island.last_part):
        part = w.pieces[index]
        body, twist = w.bodies[w.owners[part]], w.twists[w.owners[part]]
        squared = (
            dot(twist.linear, twist.linear) + dot(twist.angular, twist.angular) * w.forms[part].bound ** 2
        )
        if not squared <= dot(body.acceleration, body.acceleration) * (STILL * duration) ** 2:
            return False
    return island.last_part > island.first_part


@inner
def _move(w: Workspace, island: Island, duration: Scalar) -> bool:
    """Free motion, and the second half of the applied forces."""
    for index in range(island.first_pair, island.last_pair):
        pair, old = w.pairs[index], w.separations[index]
        travel = approach(w, index)[0] * duration + _displacement(w, pair.a) + _displacement(w, pair.b)
        w.separations[index], w.stages[index] = (
            Separation(old.normal, old.distance - travel, old.point),
            BOUNDED,
        )
    for index in range(island.first_body, island.last_body):
        body = w.members[index]
        w.poses[body], twist = drift(
            w.bodies[body], w.poses[body], w.twists[body], w.corrections[body], duration
        )
        w.twists[body] = accelerated(twist, w.bodies[body], 0.5 * duration)
    update_places(w, island)

    strayed = False
    for index in range(island.first_part, island.last_part):
        part = w.pieces[index]
        region = w.regions[part]
        offset = w.poses[w.owners[part]].position + w.placements[part].position - region.center
        if dot(offset, offset) > region.radius**2:
            w.regions[part], strayed = Region(region.center, 1.25 * length(offset), region.before), True
    return strayed


@inlined
def _displacement(w: Workspace, part: int) -> Scalar:
    """The furthest that undoing overlaps moves a point of a part."""
    correction: Twist = w.corrections[w.owners[part]]
    if dot(correction.linear, correction.linear) == 0.0:
        return 0.0
    arm = w.forms[part].bound + length(w.placements[part].position)
    return length(correction.linear) + length(correction.angular) * arm
