"""The two kicks of a substep: one that decides where the bodies end, and one that decides how fast.

This is a nonsmooth form of the RATTLE integrator. The first contact problem gives the *mean* velocity over the
substep, such that no gap ends below zero. The second gives the *final* velocity, such that no closed contact
is still approaching. Free fall and steady sliding come out exact. Pushing overlapped bodies apart is the
business of the first alone, so it leaves them no speed.

Rolling friction stays out of both problems, which keeps them small. Its torque is carried from one substep to
the next and corrected once in each, so it is exact while a body rolls and takes a few substeps to hold it still.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .bounces import targets
from .contacts import Contacts
from .shapes import FAR
from .solver import Jacobian, PerContact, System, Twist, share_within, solve
from .vectors import (
    Frame,
    Scalar,
    Seconds,
    Vector,
    add_up,
    constant,
    cross,
    dot,
    evaluated_once,
    frame_around,
    join,
    largest,
    length,
    ratio,
    take_all,
    to_local,
    to_world,
    total,
)

# The impulse along the normal and two tangents, then the angular impulse of rolling friction in the world frame.
Impulses = Float[Array, "6 contacts lanes"]

# For each side of a contact, takes a relative angular velocity to that body's twist, and back.
Axes = Float[Array, "3 3 sides contacts lanes"]

# A contact that closes faster than this, in m/s, is an impact. Its impulse is no guide to the next substep.
IMPACT_SPEED = 0.1

# A slow contact counts as closed within this gap, in metres.
CLOSED_GAP = 5e-5


class Bodies(NamedTuple):
    """The bodies at the start of a substep.

    Attributes:
        frame: The principal axes.
        mobility: One over the square roots of mass (three times) and inertia. Zero if the body cannot move.
        speed: That at which the body would have all of its energy in translation.
    """

    frame: Frame
    mobility: Twist
    twist: Twist
    acceleration: Vector
    speed: Scalar


class Kicks(NamedTuple):
    """What contacts add to the mean and the final twist of the bodies, and what each contact did."""

    mean: Twist
    final: Twist
    impulses: Impulses
    closed: Bool[Array, "contacts lanes"]


def kicks(bodies: Bodies, contacts: Contacts, last: Impulses, duration: Seconds, sides: int) -> Kicks:
    """Solve both contact problems. `sides` is 1 if every contact is with the floor, and otherwise 2."""
    jacobian, axes, acceleration, speed = _at_contacts(bodies, contacts, sides)
    in_use = contacts.gap < FAR / 2
    guess, torque = jnp.split(jnp.where(in_use, last, 0.0), 2)
    resisted = _twist_of(torque, jacobian, axes)

    velocity = evaluated_once(jacobian.velocity(bodies.twist))
    gained = evaluated_once(duration * total(jnp.unstack(acceleration, axis=1)) + jacobian.velocity(resisted))
    wanted = targets(contacts, jacobian, -velocity[0], acceleration, duration)

    # A fast contact that just fails to close must stay open, or it would stop dead and lose its bounce.
    early = (velocity[0] < -IMPACT_SPEED) & (wanted.impact < IMPACT_SPEED)
    closing_slack = jnp.where(early, 0.0, CLOSED_GAP / duration)

    # A contact that is not expected to close still may, if another pushes its bodies.
    likely = in_use & ((velocity[0] + gained[0] / 2 - wanted.mean < 0.02 + 0.1 * speed) | (guess[0] > 0))
    weight = jnp.where(likely, 1.0, 0.05 * in_use)
    unrest = jacobian.per_side(jacobian.per_body(jacobian.acts * jnp.where(likely, length(velocity), 0.0)))

    def kick(weight: PerContact, problem: tuple[Array, PerContact]) -> tuple[PerContact, tuple[Array, ...]]:
        share, target = problem
        free = velocity + share * gained - constant([1, 0, 0], gained) * target
        system = System(jacobian, free, contacts.material.friction)
        impulse = solve(system, share * guess, weight, total(jnp.unstack(unrest)))
        twist = jacobian.twist(impulse)
        slack = free[0] + jacobian.velocity(twist)[0]
        closed = (weight > 0) & ((impulse[0] > 0) | (slack < closing_slack))
        return closed.astype(weight.dtype), (twist + share * resisted, impulse, weight)

    problems = jnp.array([0.5, 1.0]), jnp.stack([wanted.mean, wanted.final])
    (mean, final), (_, impulse), (_, closed) = jax.lax.scan(kick, weight, problems)[1]

    limit = contacts.material.rolling_friction * impulse[0]
    corrected = _resist_rolling(torque, limit, impulse[0] > 0, bodies.twist + final, jacobian, axes)
    final += _twist_of(corrected - torque, jacobian, axes)
    final *= _harmless_share(final, bodies, duration)
    impulses = jnp.where(wanted.impact > IMPACT_SPEED, 0.0, jnp.concatenate([impulse, corrected]))
    return Kicks(mean, final, impulses, closed > 0)


def _at_contacts(bodies: Bodies, contacts: Contacts, sides: int) -> tuple[Jacobian, Axes, Array, PerContact]:
    """Also gives each side's part in the relative acceleration, and the speed of the bodies involved."""
    body = join([contacts.a, contacts.b][:sides])
    # A contact pushes `a` one way and `b` the other, unless it is with the floor.
    signs = join([1.0 * (contacts.a >= 0), -1.0 * (contacts.a != contacts.b)][:sides]).reshape(sides, -1, 1)
    table = bodies.frame * bodies.mobility[3:, None], bodies.mobility[0], bodies.acceleration, bodies.speed
    axes, mobility, acceleration, speed = (
        x.reshape(*x.shape[:-2], sides, *contacts.gap.shape) * signs for x in take_all(table, body)
    )

    frame = frame_around(contacts.normal)
    directions = frame.swapaxes(0, 1)[:, :, None]
    angular = to_local(axes, cross(contacts.arms[:, None, :sides], directions))
    blocks = jnp.concatenate([(directions * mobility).swapaxes(0, 1), angular.swapaxes(0, 1)], axis=1)
    jacobian = Jacobian(blocks, body, jnp.abs(signs), len(bodies.speed))
    return jacobian, axes, evaluated_once(to_local(frame, acceleration)), total(jnp.unstack(jnp.abs(speed)))


def _twist_of(torque: Vector, jacobian: Jacobian, axes: Axes) -> Twist:
    return jnp.pad(jacobian.per_body(to_local(axes, torque[:, None])), ((3, 0), (0, 0), (0, 0)))


def _resist_rolling(
    torque: Vector, limit: PerContact, pressed: Array, twist: Twist, jacobian: Jacobian, axes: Axes
) -> Vector:
    """One Jacobi iteration towards the angular impulse, up to `limit`, that stops all relative turning."""
    shares = jacobian.per_side(jacobian.per_body(jacobian.acts * pressed))
    stiffness = total(jnp.unstack(shares * largest(dot(axis, axis) for axis in jnp.unstack(axes))))
    turning = total(jnp.unstack(to_world(axes, jacobian.per_side(twist[3:])), axis=1))
    wish = torque - ratio(turning, jax.lax.stop_gradient(stiffness))
    return evaluated_once(wish * share_within(limit, dot(wish, wish)))


def _harmless_share(kick: Twist, bodies: Bodies, duration: Seconds) -> Float[Array, " lanes"]:
    """How much of the final kick adds no kinetic energy.

    That is all of it, except that Newton's restitution can create energy in an oblique or multiple impact.
    """
    free = bodies.twist[:3] + duration * ratio(bodies.acceleration, bodies.mobility[0])
    work = jnp.stack([dot(free, kick[:3]) + dot(bodies.twist[3:], kick[3:]), dot(kick, kick)])
    linear, quadratic = add_up(work, np.zeros(len(bodies.speed), np.int32), 1)[:, 0]
    gains = 2 * linear + quadratic > 1e-6 * quadratic
    return jnp.where(gains, jnp.maximum(ratio(-2 * linear, quadratic, 1e-16), 0.0), 1.0)
