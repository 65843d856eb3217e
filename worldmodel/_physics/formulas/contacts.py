"""The laws of one contact.

The normal impulse only pushes, and only as much as it takes to reach the contact's target velocity. The friction
impulse lies in a disc of radius μ times the normal one, and opposes any sliding that is left. This is Coulomb's law
itself and no convex relaxation of it, so a sliding body does not lift off. Rolling friction likewise bounds an angular
impulse, which opposes all relative turning.
"""

from typing import NamedTuple

from .bodies import Mobility, Twist
from .operations import Index, Scalar, Vector, cross, dot, maximum, minimum, sqrt, vector, where
from .vectors import TINY, Frame, across, largest, ratio, to_world

# A contact's velocity is solved to this many times its size per second, and to this share of the speeds involved.
ABSOLUTE_TOLERANCE = 2e-4
RELATIVE_TOLERANCE = 5e-5
LARGEST_SIZE = 0.1  # metres
PATIENCE = 8.0  # restarts

# Contacts that share a face may ask for slightly more than a rigid body can do. Impulse then creeps from one to another
# for hundreds of iterations, while no velocity changes. That is accepted up to this many times the tolerance.
STALL = 50.0


class Material(NamedTuple):
    friction: Scalar
    rolling_friction: Scalar
    restitution: Scalar


class Contact(NamedTuple):
    """A point at which body `a` may touch body `b`.

    Attributes:
        normal: Points from `b` to `a`.
        arm_a: From the centre of mass of `a` to the point.
        arm_b: From that of `b` to the same point, so that an impulse keeps angular momentum.
        size: That of the smaller shape.
    """

    normal: Vector
    arm_a: Vector
    arm_b: Vector
    gap: Scalar
    size: Scalar
    material: Material


class Impulse(NamedTuple):
    """On `a`, in the world frame. `b` gets the opposite."""

    linear: Vector
    angular: Vector


class Compliance(NamedTuple):
    """Bounds on the relative velocity that a unit impulse causes: along the normal, across it, and in turning."""

    normal: Scalar
    sliding: Scalar
    rolling: Scalar


def mix(a: Material, b: Material) -> Material:
    """The higher frictions and the mean restitution."""
    return Material(
        _higher(a.friction, b.friction),
        _higher(a.rolling_friction, b.rolling_friction),
        (a.restitution + b.restitution) * 0.5,
    )


def relative_velocity(contact: Contact, a: Twist, b: Twist) -> Vector:
    return (a.linear + cross(a.angular, contact.arm_a)) - (b.linear + cross(b.angular, contact.arm_b))


def kicked(twist: Twist, mobility: Mobility, linear: Vector, moment: Vector) -> Twist:
    """After an impulse with this moment about the centre of mass."""
    return Twist(twist.linear + linear * mobility.linear, twist.angular + to_world(mobility.angular, moment))


def delassus(contact: Contact, a: Mobility, b: Mobility) -> Frame:
    """The matrix that takes an impulse at the contact to the relative velocity that it causes there."""
    return Frame(
        _response(contact, a, b, vector(1.0, 0.0, 0.0)),
        _response(contact, a, b, vector(0.0, 1.0, 0.0)),
        _response(contact, a, b, vector(0.0, 0.0, 1.0)),
    )


def compliance_of(contact: Contact, matrix: Frame, a: Mobility, b: Mobility) -> Compliance:
    """Both tangents share the larger eigenvalue, or friction would not end up opposite to the sliding."""
    pushed = to_world(matrix, contact.normal)
    normal = dot(contact.normal, pushed)
    trace = matrix.x[0] + matrix.y[1] + matrix.z[2] - normal
    x, y, z, pushed = matrix.x / trace, matrix.y / trace, matrix.z / trace, pushed / trace
    squares = dot(x, x) + dot(y, y) + dot(z, z) - 2.0 * dot(pushed, pushed) + (normal / trace) ** 2
    sliding = trace * 0.5 * (1.0 + sqrt(maximum(2.0 * squares - 1.0, 0.0)))
    return Compliance(normal, sliding, _turning(a.angular) + _turning(b.angular))


def tolerance(size: Scalar, speed: Scalar) -> Scalar:
    """The error that a solve may leave in a contact's velocity."""
    return ABSOLUTE_TOLERANCE * minimum(size, LARGEST_SIZE) + RELATIVE_TOLERANCE * speed


def condition_of(mass_ratio: Scalar, stacked: Scalar) -> Scalar:
    """Roughly the condition number of a problem that has this many contacts between moving bodies."""
    return maximum(mass_ratio, 1.0) * (1.0 + stacked / 4.0) ** 2


def loosened(allowed: Scalar, restarts: Index) -> Scalar:
    """Coulomb's law can leave an iteration cycling, which shows as many restarts. A heavy stack has few."""
    return allowed * (1.0 + (restarts / PATIENCE) ** 4)


def pressed(contact: Contact, impulse: Vector, velocity: Vector, compliance: Scalar) -> Scalar:
    """The normal impulse after one projected step against the velocity that is left."""
    return maximum(0.0, dot(contact.normal, impulse - velocity * (1.0 / compliance)))


def rubbed(contact: Contact, impulse: Vector, velocity: Vector, compliance: Scalar, limit: Scalar) -> Vector:
    """The friction impulse after one projected step."""
    return shortened(across(impulse - velocity * (1.0 / compliance), contact.normal), limit)


def shortened(impulse: Vector, limit: Scalar) -> Vector:
    squared = dot(impulse, impulse)
    within = squared < limit * limit
    return impulse * where(within, 1.0, limit / sqrt(where(within, 1.0, squared) + TINY * 1e-6))


def harmless_share(before: Scalar, after: Scalar) -> Scalar:
    """How much of some impulses adds no kinetic energy, given their products with the velocities before and after.

    That is all of them, except that Newton's restitution can create energy in an oblique or multiple impact.
    """
    return where(before + after > 0.0, maximum(ratio(-2.0 * before, after - before), 0.0), 1.0)


def _higher(a: Scalar, b: Scalar) -> Scalar:
    # Equal values share the derivative.
    return (maximum(a, b) + maximum(b, a)) * 0.5


def _response(contact: Contact, a: Mobility, b: Mobility, impulse: Vector) -> Vector:
    of_a = cross(to_world(a.angular, cross(contact.arm_a, impulse)), contact.arm_a)
    of_b = cross(to_world(b.angular, cross(contact.arm_b, impulse)), contact.arm_b)
    return impulse * (a.linear + b.linear) + of_a + of_b


def _turning(tensor: Frame) -> Scalar:
    """Gershgorin's bound on the largest eigenvalue."""
    x, y, z = maximum(tensor.x, -tensor.x), maximum(tensor.y, -tensor.y), maximum(tensor.z, -tensor.z)
    return largest(x + y + z)
