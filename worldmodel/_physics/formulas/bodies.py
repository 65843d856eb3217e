"""A rigid body, and its motion between two kicks.

A body that turns freely has the energy ½ Σ mᵢ²/Iᵢ, where m is its angular momentum along the principal axes. That
splits into the energy of a ball with the middle moment of inertia, and corrections about the axes of least and
greatest moment. Each part alone is a steady turn, and the ball's commutes with the others. Composing the turns keeps
angular momentum exactly. It is exact for a body with two equal moments, and otherwise of fourth order, with Yoshida's
weights.
"""

from typing import NamedTuple

from .operations import Scalar, Vector, cross, dot, fold, maximum, minimum, row, shortcut, sqrt, vector, where
from .vectors import (
    TINY,
    Frame,
    Quaternion,
    exponential,
    multiply,
    normalized,
    rotate,
    to_local,
    to_world,
    unrotate,
    zero,
)

_OUTER = 1 / (2 - 2 ** (1 / 3))
_INNER = 1 - 2 * _OUTER
_WEIGHTS = (_OUTER / 2, _OUTER, (_OUTER + _INNER) / 2, _INNER, (_OUTER + _INNER) / 2, _OUTER, _OUTER / 2)

# How far the two corrections may turn a body in a substep, as their geometric mean, in radians.
MAX_TUMBLE = 0.11


class Body(NamedTuple):
    """What stays the same during a step.

    Attributes:
        inverse_mass: Zero for a fixed body, which keeps its velocity whatever hits it.
        inertia: The principal moments. They are all one for a fixed body.
        acceleration: From gravity and applied force.
    """

    inverse_mass: Scalar
    inertia: Vector
    acceleration: Vector


class Pose(NamedTuple):
    """Of the centre of mass and the principal axes."""

    position: Vector
    quaternion: Quaternion


class Twist(NamedTuple):
    """Linear and angular velocity, in the world frame."""

    linear: Vector
    angular: Vector


class Mobility(NamedTuple):
    """The inverses of mass and of the inertia tensor, in the world frame."""

    linear: Scalar
    angular: Frame


def at_rest() -> Twist:
    return Twist(zero(), zero())


def plus(twist: Twist, change: Twist, factor: Scalar) -> Twist:
    return Twist(twist.linear + change.linear * factor, twist.angular + change.angular * factor)


def accelerated(twist: Twist, body: Body, duration: Scalar) -> Twist:
    return Twist(twist.linear + body.acceleration * duration, twist.angular)


def mobility_of(body: Body, frame: Frame) -> Mobility:
    inverse = where(body.inverse_mass == 0.0, 0.0, 1.0) / body.inertia
    scaled = Frame(frame.x * inverse[0], frame.y * inverse[1], frame.z * inverse[2])
    tensor = Frame(
        to_world(scaled, vector(frame.x[0], frame.y[0], frame.z[0])),
        to_world(scaled, vector(frame.x[1], frame.y[1], frame.z[1])),
        to_world(scaled, vector(frame.x[2], frame.y[2], frame.z[2])),
    )
    return Mobility(body.inverse_mass, tensor)


def gyroscopic_acceleration(body: Body, frame: Frame, twist: Twist) -> Vector:
    """The rate of change of angular velocity under no torque, by Euler's equations."""
    spin = to_local(frame, twist.angular)
    return to_world(frame, cross(body.inertia * spin, spin) / body.inertia)


def tumbling_limit(body: Body, frame: Frame, twist: Twist) -> Scalar:
    """The longest substep over which `drift` is accurate."""
    momentum = body.inertia * to_local(frame, twist.angular)
    _, excess = _split(body.inertia)
    least, greatest = maximum(excess, zero()), minimum(excess, zero())
    ones = vector(1.0, 1.0, 1.0)
    size = sqrt(dot(momentum, momentum) + TINY)
    return MAX_TUMBLE / sqrt((size * dot(least, ones)) * (size * -dot(greatest, ones)) + 1e-6)


def drift(body: Body, pose: Pose, twist: Twist, correction: Twist, duration: Scalar) -> tuple[Pose, Twist]:
    """Free motion for `duration`, and a displacement by `correction` that leaves the kinetic energy as it is."""
    middle, excess = _split(body.inertia)
    momentum = body.inertia * unrotate(pose.quaternion, twist.angular)
    turned = multiply(pose.quaternion, exponential(momentum * (middle * duration)))
    least, greatest = maximum(excess, zero()), minimum(excess, zero())
    symmetric = (dot(least, least) == 0.0) | (dot(greatest, greatest) == 0.0)
    turned, momentum = shortcut(symmetric, _turn, _tumble, (turned, momentum), excess * duration)
    turned = normalized(multiply(exponential(correction.angular), turned))
    position = pose.position + (twist.linear * duration + correction.linear)
    return Pose(position, turned), Twist(twist.linear, rotate(turned, momentum / body.inertia))


def _split(inertia: Vector) -> tuple[Scalar, Vector]:
    """The inverse of the middle moment, and by how much each inverse moment exceeds it."""
    inverse = 1.0 / inertia
    x, y, z = inverse[0], inverse[1], inverse[2]
    middle = maximum(minimum(x, y), minimum(maximum(x, y), z))
    return middle, inverse - middle


def _turn(state: tuple[Quaternion, Vector], rates: Vector) -> tuple[Quaternion, Vector]:
    quaternion, momentum = state
    step = exponential(rates * momentum)
    return multiply(quaternion, step), unrotate(step, momentum)


def _tumble(state: tuple[Quaternion, Vector], rates: Vector) -> tuple[Quaternion, Vector]:
    return fold(7, _stage, state, rates)


def _stage(index: int, state: tuple[Quaternion, Vector], rates: Vector) -> tuple[Quaternion, Vector]:
    least = maximum(rates, zero())
    return _turn(state, where(index % 2 == 0, least, rates - least) * row(_WEIGHTS, index))
