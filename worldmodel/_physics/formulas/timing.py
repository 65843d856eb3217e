"""How long a substep is, and the velocity that each contact must reach in it.

A substep of length h is a nonsmooth form of the RATTLE integrator, for a contact with gap g, normal n, relative
velocity u, and the rate of change κ that u has as the bodies turn:

1. Half of the applied forces, and the impulses for which u + κ h/2 + n g/h obeys the contact laws, so that no gap
   ends below zero.
2. Free motion for h. Any overlap is undone by a displacement, which leaves no speed behind.
3. The other half of the forces, and the impulses for which u obeys the laws at the contacts that are now closed.

Free fall and steady sliding are exact, and rolling is of second order. A substep ends at the next impact, so Newton's
restitution acts in step 3, on the geometry of that moment. Every limit on h is continuous in the state.
"""

from typing import NamedTuple

from .bodies import Twist
from .contacts import Contact
from .operations import Flag, Index, Scalar, Vector, absolute, cross, dot, maximum, minimum, sqrt, when, where
from .shapes import Shape, rim_direction
from .vectors import TINY, across, clip, length, to_local, to_world, zero

# Seconds. A longer step is cut into equal intervals, each with its own substeps.
MAX_INTERVAL = 0.04
MAX_SUBSTEPS = 2048  # in an interval. A round of bounces counts as one.

# For bodies that may touch: the longest substep in seconds, and the furthest turn in one, in radians.
MAX_SUBSTEP = 0.02
MAX_TURN = 0.2

# As shares of a contact's size: the gap that counts as closed, and how far a substep may run past an inelastic impact.
CLOSED_GAP = 2e-4
OVERRUN = 0.02

# Between two parts in one substep: how far they slide as a share of the larger, and stray as a share of the smaller.
MAX_SLIDE = 0.1
MAX_STRAY = 0.004

# Overlapped bodies move apart no faster than this, in m/s.
RECOVERY_SPEED = 1.0

NEVER = 1e3  # seconds


class Side(NamedTuple):
    """One of a contact's parts, and the motion of its body."""

    shape: Shape
    twist: Twist
    acceleration: Vector
    gyroscopic: Vector


class Curving(NamedTuple):
    """κ, and the angular speed at which the contact runs around a cylinder's rim."""

    acceleration: Vector
    rim_speed: Scalar


def pull_of(normal: Vector, a: Vector, b: Vector) -> Scalar:
    """The most that applied forces close a gap by, in m/s². Either body may be held up by something else."""
    return maximum(-dot(normal, a), 0.0) + maximum(dot(normal, b), 0.0)


def time_to_close(gap: Scalar, closing: Scalar, pull: Scalar) -> Scalar:
    """The positive root of gap = closing t + pull t²/2, less a little, so that rounding never makes a touch of it."""
    speed = _impact_speed(gap, closing, pull)
    top, bottom = where(closing > 0.0, (2.0 * gap, speed + closing), (speed - closing, pull))
    soon = top < NEVER * bottom
    return where(soon, (1.0 - 1e-5) * top / where(soon, bottom, 1.0), NEVER)


def closing_bound(normal: Vector, a: Twist, b: Twist, sweep: Scalar) -> Scalar:
    """The fastest that two shapes near each other along a fixed direction. Tumbling can add to the sweep."""
    return dot(normal, b.linear - a.linear) + 1.2 * sweep


def turning_limit(shape: Shape, sweep: Scalar) -> Scalar:
    """The longest substep over which a part keeps its contact points."""
    return MAX_TURN / (sweep / (shape.form.bound + length(shape.position)) + MAX_TURN / NEVER)


def curving_of(contact: Contact, a: Side, b: Side) -> Curving:
    of_a = _curving(a, contact.arm_a, -contact.normal)
    of_b = _curving(b, contact.arm_b - contact.normal * contact.gap, contact.normal)
    return Curving(of_a.acceleration - of_b.acceleration, maximum(of_a.rim_speed, of_b.rim_speed))


def resting_speed(contact: Contact, curving: Curving, a: Side, b: Side, last: Scalar) -> Scalar:
    """A little more than a resting contact closes at after step 2 of a substep of length `last`."""
    forces = maximum(pull_of(contact.normal, a.acceleration, b.acceleration), 0.25 * _strongest(a, b))
    turning = maximum(-dot(contact.normal, curving.acceleration), 0.0)
    longest = minimum(MAX_SUBSTEP, sqrt(2.0 * OVERRUN * contact.size / forces))
    return 0.6 * (longest * forces + last * turning) + 1e-3 * contact.size


def rebound_speed(contact: Contact, closing: Scalar, resting: Scalar) -> Scalar:
    """Newton's law, faded out towards the resting speed so that bouncing comes to an end."""
    return contact.material.restitution * closing * _liveliness(closing, resting)


def joins_impact(contact: Contact, closing: Scalar, resting: Scalar, a: Side, b: Side) -> Flag:
    """Whether a closed contact takes part in a round of bounces.

    One that bears weight does, so a stack is struck as a whole. Any other waits until it closes in a later round, so
    an impact travels along a row of balls.
    """
    return (closing > resting) | (
        pull_of(contact.normal, a.acceleration, b.acceleration) > 0.25 * _strongest(a, b)
    )


def impact_limit(contact: Contact, closing: Scalar, curving: Curving, a: Side, b: Side) -> Scalar:
    """The longest substep that a contact allows. It ends at a bounce, and just after any other impact."""
    gap = maximum(contact.gap, 0.0)
    pull = pull_of(contact.normal, a.acceleration, b.acceleration)
    pull = maximum(pull - dot(contact.normal, curving.acceleration), 0.0)
    speed = _impact_speed(gap, closing, pull)
    bounces = when(contact.material.restitution > 0.0, _bounces, 0.0, contact, speed, curving, a, b)
    overrun = OVERRUN * contact.size
    overrun = overrun * clip(2.0 * pull * overrun / (speed * speed + TINY * 1e6), 0.2, 1.0) * (1.0 - bounces)
    return minimum(time_to_close(gap + overrun, closing, pull), _rim_limit(curving))


def sliding_limit(contact: Contact, a: Side, b: Side, turning: Scalar) -> Scalar:
    """The longest substep over which a contact between two parts keeps its normal.

    κ leaves out that the normal turns, which changes the gap by up to h² times the speeds of turning and sliding.
    """
    core_a, core_b = (
        contact.arm_a + contact.normal * a.shape.form.radius,
        contact.arm_b - contact.normal * b.shape.form.radius,
    )
    velocity = (a.twist.linear + cross(a.twist.angular, core_a)) - (
        b.twist.linear + cross(b.twist.angular, core_b)
    )
    rolling = (
        MAX_TURN
        / turning
        * (a.shape.form.radius + b.shape.form.radius + a.shape.form.disc + b.shape.form.disc)
    )
    sliding = length(across(velocity, contact.normal)) + 0.5 * rolling + 1e-6
    travel = MAX_SLIDE * maximum(a.shape.form.bound, b.shape.form.bound) / sliding
    return minimum(travel, sqrt(MAX_STRAY * contact.size * turning / (MAX_TURN * sliding)))


def shortest_substep(left: Scalar, count: Index, most: int) -> Scalar:
    """Grows from zero as an interval uses up its substeps, so that the last one ends it."""
    return left / maximum(most - 1.0 - count, 1.0) * minimum(count * (4.0 / most), 1.0) ** 2


def impact_resolution(bodies: Scalar) -> Scalar:
    """Impacts closer together than this share a substep. In a crowd there are too many to give each its own."""
    return 0.25 * MAX_SUBSTEP * clip((bodies - 8.0) / 32.0, 0.0, 1.0)


def may_bounce(count: Index, most: int) -> Flag:
    return count < 0.875 * most


def mean_bias(contact: Contact, curving: Curving, duration: Scalar, turning: Scalar) -> Vector:
    """What step 1 adds to u. κ holds only within the pair's `turning` limit."""
    gap, horizon = maximum(contact.gap, 0.0), minimum(minimum(duration, turning), _rim_limit(curving))
    return curving.acceleration * (0.5 * horizon) + contact.normal * (gap / duration)


def landing_time(last: Scalar) -> Scalar:
    """Step 3 also slows a contact that would close this soon, so that nothing jumps as a gap passes `CLOSED_GAP`."""
    return 0.05 * minimum(last, MAX_SUBSTEP) + 1e-12


def landing_speed(contact: Contact, last: Scalar) -> Scalar:
    """The speed at which step 3 lets a contact go on closing. One that may bounce keeps all of its speed."""
    gap = maximum(contact.gap - CLOSED_GAP * contact.size, 0.0)
    return gap / where(contact.material.restitution > 0.0, 1e-12, landing_time(last))


def recovery_bias(contact: Contact, mean_velocity: Vector, duration: Scalar, allowed: Scalar) -> Vector:
    """What step 2 adds to a contact's displacement, to undo any overlap beyond the `allowed` one."""
    spare = maximum(dot(contact.normal, mean_velocity), 0.0) * duration
    overlap = minimum(maximum(0.0, -contact.gap - allowed), RECOVERY_SPEED * duration)
    return contact.normal * (spare - overlap)


def remembered_force(old: Vector, impulse: Vector, closing: Scalar, duration: Scalar) -> Vector:
    """The force that later solves start from. An impact is no guide to them, nor is a very short substep."""
    force = impulse * (2.0 / duration * clip(2.0 - closing * 20.0, 0.0, 1.0))
    return old + (force - old) * minimum(duration * 1e3, 1.0) ** 2


def _rim_limit(curving: Curving) -> Scalar:
    return MAX_TURN / (curving.rim_speed + MAX_TURN / NEVER)


def _impact_speed(gap: Scalar, closing: Scalar, pull: Scalar) -> Scalar:
    return sqrt(closing * closing + 2.0 * pull * gap + TINY)


def _liveliness(speed: Scalar, resting: Scalar) -> Scalar:
    return clip(speed / resting - 1.0, 0.0, 1.0)


def _strongest(a: Side, b: Side) -> Scalar:
    return sqrt(maximum(dot(a.acceleration, a.acceleration), dot(b.acceleration, b.acceleration)) + TINY)


def _bounces(contact: Contact, speed: Scalar, curving: Curving, a: Side, b: Side) -> Scalar:
    """From 0 to 1: how surely an impact at this speed is a bounce."""
    lively = _liveliness(speed, resting_speed(contact, curving, a, b, 0.0))
    return lively * minimum(contact.material.restitution * 50.0, 1.0)


def _curving(side: Side, arm: Vector, outward: Vector) -> Curving:
    """α × r + ω × dr/dt, where the arm r follows the contact over a round surface."""
    form, spin = side.shape.form, side.twist.angular
    slide = when(form.is_cylinder, _along_rim, Curving(zero(), 0.0), side.shape, spin, arm, outward)
    rate = cross(spin, arm - outward * form.radius) + slide.acceleration
    return Curving(cross(side.gyroscopic, arm) + cross(spin, rate), slide.rim_speed)


def _along_rim(shape: Shape, spin: Vector, arm: Vector, outward: Vector) -> Curving:
    """The velocity at which a cylinder's outermost point moves over it, if the contact is at that point."""
    out = to_local(shape.frame, outward)
    way = rim_direction(out)
    radial = to_world(shape.frame, way)
    tangent = cross(shape.frame.z, radial)
    speed = dot(tangent, cross(outward, spin)) / maximum(dot(way, out), 0.02)
    speed = where(dot(arm - shape.position, radial) > 0.98 * shape.form.disc, speed, 0.0)
    return Curving(tangent * (speed * shape.form.disc), absolute(speed * out[2]))
