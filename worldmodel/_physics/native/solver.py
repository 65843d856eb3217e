"""The impulses that satisfy all of an island's contacts at once.

The method is projected Gauss-Seidel iteration, in which a contact that can stick is solved exactly in one visit. The
first sweeps are accelerated by the secant method (Anderson's, of depth one). Later ones use Nesterov's momentum with
adaptive restarts, so that under a heavy body the work grows only as the root of the mass ratio.
"""

from ..formulas.bodies import Twist
from ..formulas.contacts import (
    STALL,
    Impulse,
    compliance_of,
    condition_of,
    delassus,
    kicked,
    loosened,
    pressed,
    relative_velocity,
    rubbed,
    shortened,
    tolerance,
)
from ..formulas.operations import Scalar, cross, dot, maximum, minimum, sqrt
from ..formulas.vectors import Frame, clip, to_world, zero
from .compiler import Table, inlined, inner
from .workspace import Response, Workspace, root_of

SECANT_SWEEPS = 16

# A problem may have no solution, as when a body is crushed. It gets more sweeps the worse it is conditioned, up to a
# number of visits to contacts.
MAX_VISITS = 50_000
MIN_SWEEPS = 50


@inner
def solve(w: Workspace, twists: Table[Twist], rows: int, grip: Scalar, unit: Scalar) -> None:
    """Find `w.impulses` of the contacts in `w.rows`, starting from those that are there, and apply them to the twists.

    Args:
        w: Each contact's velocity plus its bias obeys the contact laws at the end.
        twists: Those without any impulse.
        rows: How many contacts there are.
        grip: 1, or 0 for no friction.
        unit: A factor on the absolute tolerance. It is a duration if the twists are displacements.
    """
    # Contacts that share no moving body, even through others, are separate problems. Each iterates as long as it needs.
    for row in range(rows):
        link = w.links[w.rows[row]]
        w.roots[link.a], w.roots[link.b], w.heads[link.a], w.heads[link.b] = link.a, link.b, -1, -1
    for row in range(rows):
        link = w.links[w.rows[row]]
        if w.mobilities[link.a].linear != 0.0 and w.mobilities[link.b].linear != 0.0:
            w.roots[root_of(w, link.a)] = root_of(w, link.b)
    for row in range(rows - 1, -1, -1):
        root = _group_of(w, w.rows[row])
        w.following[row], w.heads[root] = w.heads[root], row
    for row in range(rows):
        if w.heads[_group_of(w, w.rows[row])] == row:
            count, member = 0, row
            while member >= 0:
                w.group[count], count, member = w.rows[member], count + 1, w.following[member]
            _solve_group(w, twists, count, grip, unit)


@inlined
def _group_of(w: Workspace, index: int) -> int:
    link = w.links[index]
    return root_of(w, link.a if w.mobilities[link.a].linear != 0.0 else link.b)


@inlined
def _solve_group(w: Workspace, twists: Table[Twist], rows: int, grip: Scalar, unit: Scalar) -> None:
    size, fastest, lightest, heaviest, stacked = 1e30, 0.0, 0.0, 1e300, 0
    for row in range(rows):
        index = w.group[row]
        contact, link = w.contacts[index], w.links[index]
        velocity = relative_velocity(contact, twists[link.a], twists[link.b]) + w.biases[index]
        size, fastest = minimum(size, contact.size), maximum(fastest, -dot(contact.normal, velocity))
        a, b = w.mobilities[link.a].linear, w.mobilities[link.b].linear
        if a != 0.0 and b != 0.0:
            lightest, heaviest, stacked = max(lightest, a, b), min(heaviest, a, b), stacked + 1
        w.seen[index] = zero()
        w.stirred[link.a], w.stirred[link.b] = 0 if a != 0.0 else -2, 0 if b != 0.0 else -2
    allowed, age, restarts = unit * tolerance(size, fastest / unit), 0, 0
    if fastest < 0.1 * allowed:
        for row in range(rows):
            w.impulses[w.group[row]] = Impulse(zero(), zero())
        return
    for row in range(rows):
        index = w.group[row]
        w.previous[index] = w.impulses[index]
        _apply(w, twists, index, w.impulses[index])

    condition = condition_of(lightest / heaviest, float(stacked))
    sweeps = max(int(minimum(MAX_VISITS / rows, 2 * MIN_SWEEPS * sqrt(condition))), MIN_SWEEPS)
    for sweep in range(sweeps):
        error, change, headway, secant = _sweep(w, twists, rows, grip, sweep, 0.25 * allowed**2)
        limit = loosened(allowed, restarts) ** 2
        stalled = error < STALL**2 * limit and change * condition**2 < limit
        if stalled and error > 4.0 * limit:  # in a body that should be still, it would add up
            stalled = error < 0.01 * _squared_speed(w, twists, rows)
        if not error > limit or stalled or sweep == sweeps - 1:
            return
        if sweep < SECANT_SWEEPS:
            _extrapolate(w, twists, rows, sweep, clip(secant, -0.5, 2.0) if sweep > 0 else 0.0)
            continue
        age, restarts = (0, restarts + 1) if headway < 0.0 else (age + 1, restarts)
        _extrapolate(w, twists, rows, sweep, max(age - 1, 0) / (age + 2))


@inlined
def _sweep(
    w: Workspace, twists: Table[Twist], rows: int, grip: Scalar, sweep: int, least: Scalar
) -> tuple[Scalar, ...]:
    """Visit each contact of the bodies that a squared correction above `least` has lately stirred.

    Gives the largest squared correction to a contact's velocity, the largest squared change in that since the last
    sweep, how well the corrections agree with the momentum, and the momentum that the secant method asks for.
    """
    error, change, headway, slope, spread = 0.0, 0.0, 0.0, 0.0, 0.0
    for row in range(rows):
        index = w.group[row]
        contact, link, old = w.contacts[index], w.links[index], w.impulses[index]
        if max(w.stirred[link.a], w.stirred[link.b]) < sweep:
            continue
        normal, a, b = contact.normal, twists[link.a], twists[link.b]
        velocity = relative_velocity(contact, a, b) + w.biases[index]
        if dot(normal, velocity) >= 0.0 and dot(old.linear, old.linear) == 0.0:
            continue
        if not w.has_response[index]:
            _prepare(w, index)
        response, friction = w.responses[index], grip * contact.material.friction

        new = old.linear - to_world(response.inverse, velocity)
        pressure = dot(normal, new)
        if not (pressure > 0.0 and dot(new, new) < pressure * pressure * (1.0 + friction * friction)):
            pushed, before = to_world(response.matrix, normal), dot(normal, old.linear)
            # While it slides, friction grows with the normal impulse and adds to its effect.
            along = dot(pushed, old.linear) / before if before > 0.0 else 0.0
            pressure = pressed(contact, old.linear, velocity, maximum(response.compliance.normal, along))
            left = velocity + pushed * (pressure - before)
            new = normal * pressure + rubbed(
                contact, old.linear, left, response.compliance.sliding, friction * pressure
            )
        effect = to_world(response.matrix, new - old.linear)
        difference, w.seen[index] = effect - w.seen[index], effect
        change = maximum(change, dot(difference, difference))
        correction = dot(effect, effect)
        slope, spread = slope - dot(effect, difference), spread + dot(difference, difference)
        headway += dot(effect, new - w.previous[index].linear)
        _apply(w, twists, index, Impulse(new - old.linear, zero()))

        torque, rolling = zero(), grip * contact.material.rolling_friction
        if rolling > 0.0:
            compliance = response.compliance.rolling
            turning = twists[link.a].angular - twists[link.b].angular
            torque = shortened(old.angular - turning / compliance, rolling * pressure)
            effect = (torque - old.angular) * compliance
            correction = maximum(correction, dot(effect, effect) * contact.size**2)
            headway += dot(effect, torque - w.previous[index].angular)
            _apply(w, twists, index, Impulse(zero(), torque - old.angular))
        w.impulses[index], error = Impulse(new, torque), maximum(error, correction)
        if correction > least:
            for body in link.a, link.b:
                w.stirred[body] = sweep + 1 if w.stirred[body] >= 0 else -2
    return error, change, headway, slope / (spread + 1e-300)


@inlined
def _squared_speed(w: Workspace, twists: Table[Twist], rows: int) -> Scalar:
    """That of the fastest body."""
    most = 0.0
    for row in range(rows):
        a, b = twists[w.links[w.group[row]].a].linear, twists[w.links[w.group[row]].b].linear
        most = max(most, dot(a, a), dot(b, b))
    return most


@inlined
def _extrapolate(w: Workspace, twists: Table[Twist], rows: int, sweep: int, momentum: Scalar) -> None:
    """Go further the way that the last iteration went, except at a contact that has let go."""
    for row in range(rows):
        index = w.group[row]
        now, before = w.impulses[index], w.previous[index]
        w.previous[index] = now
        stirred = max(w.stirred[w.links[index].a], w.stirred[w.links[index].b]) > sweep
        if stirred and momentum != 0.0 and dot(now.linear, now.linear) > 0.0:
            step = Impulse((now.linear - before.linear) * momentum, (now.angular - before.angular) * momentum)
            w.impulses[index] = Impulse(now.linear + step.linear, now.angular + step.angular)
            _apply(w, twists, index, step)


@inlined
def _apply(w: Workspace, twists: Table[Twist], index: int, impulse: Impulse) -> None:
    contact, link = w.contacts[index], w.links[index]
    moment = cross(contact.arm_a, impulse.linear) + impulse.angular
    twists[link.a] = kicked(twists[link.a], w.mobilities[link.a], impulse.linear, moment)
    if w.mobilities[link.b].linear != 0.0:
        moment = cross(contact.arm_b, impulse.linear) + impulse.angular
        twists[link.b] = kicked(twists[link.b], w.mobilities[link.b], -impulse.linear, -moment)


@inlined
def _prepare(w: Workspace, index: int) -> None:
    contact, link = w.contacts[index], w.links[index]
    a, b = w.mobilities[link.a], w.mobilities[link.b]
    matrix = delassus(contact, a, b)
    x, y, z = cross(matrix.y, matrix.z), cross(matrix.z, matrix.x), cross(matrix.x, matrix.y)
    factor = 1.0 / dot(x, matrix.x)
    inverse = Frame(x * factor, y * factor, z * factor)
    w.responses[index] = Response(matrix, inverse, compliance_of(contact, matrix, a, b))
    w.has_response[index] = True
