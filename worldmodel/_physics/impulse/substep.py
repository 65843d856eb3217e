"""The two kicks of a substep: one that decides where the bodies end, and one that decides how fast.

This is a nonsmooth form of the RATTLE integrator. The first contact problem gives the *mean* velocity over the
substep, such that no gap ends below zero. The second gives the *final* velocity, such that no closed contact
is still approaching. Free fall and steady sliding come out exact. Pushing overlapped bodies apart is the
business of the first alone, so it leaves them no speed.

A bounce is timed within the substep. Its rebound sets the gap that the first problem aims for and the speed
that the second aims for, so bounce heights and their derivatives hold at any substep.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .contacts import Contacts
from .shapes import FAR
from .solver import Jacobian, PerContact, Rows, System, Twist, solve
from .vectors import Frame, Scalar, Vector, constant, cross, dot, frame_around, length, take, to_local, total

# Overlapped bodies move apart no faster than this, in m/s.
RECOVERY_SPEED = 1.0

# Contact velocities are solved to the first, in m/s, plus the second times the speed of the bodies involved.
ABSOLUTE_TOLERANCE = 5e-5
RELATIVE_TOLERANCE = 1e-3


class Bodies(NamedTuple):
    """The bodies at the start of a substep.

    Attributes:
        frame: The principal axes.
        mobility: One over the square roots of mass (three times) and inertia. Zero if the body cannot move.
        speed: That of the body's fastest point, roughly.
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
    impulse: Float[Array, "3 contacts lanes"]
    closed: Bool[Array, "contacts lanes"]


def kicks(bodies: Bodies, contacts: Contacts, guess: Rows, duration: float, sides: int) -> Kicks:
    """Solve both contact problems. `sides` is 1 if every contact is with the floor, and otherwise 2."""
    frame = frame_around(contacts.normal)
    jacobian = _jacobian(bodies, contacts, frame, sides)
    count = bodies.speed.shape[0]

    acceleration = jacobian.per_side(bodies.acceleration * (bodies.mobility[0] > 0))
    acceleration = (
        to_local(frame, acceleration) * constant([1, -1][:sides], acceleration[0]) * _moves(contacts, sides)
    )
    velocity = jacobian.velocity(bodies.twist)
    gained = duration * total(jnp.unstack(acceleration, axis=1))
    end_gap, end_speed, hits = _targets(jacobian, contacts, velocity[0], acceleration, duration, count)

    normal = constant([1, 0, 0], velocity)
    to_mean = velocity + gained / 2 - normal * (end_gap - contacts.gap) / duration
    to_final = velocity + gained - normal * end_speed
    speed = total(jnp.unstack(jacobian.per_side(bodies.speed)))
    tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * speed

    # A contact that is not expected to close still may, if another pushes its bodies.
    likely = (to_mean[0] < 0.02 + 0.1 * speed) | (guess[0] > 0)
    weight = jnp.where(contacts.gap > FAR / 2, 0.0, jnp.where(likely, 1.0, 0.05))

    def both(jacobian: Jacobian, free: Array) -> tuple[Array, Array, Array]:
        spare = ((0, free.shape[1] - 3), (0, 0), (0, 0))

        def kick(weight: PerContact, problem: tuple[Rows, Array]) -> tuple[PerContact, tuple[Array, ...]]:
            free, share = problem
            material = contacts.material
            system = System(jacobian, free, material.friction, material.rolling_friction, weight, tolerance)
            impulse = solve(system, share * jnp.pad(guess, spare), count)
            twist = jacobian.twist(impulse, count)
            slack = free[0] + jacobian._replace(blocks=jacobian.blocks[:1]).velocity(twist)[0]
            closed = (weight > 0) & ((impulse[0] > 0) | (slack < 2e-3 + tolerance))
            return closed.astype(weight.dtype), (twist, impulse[:3], closed)

        twists, impulses, closed = jax.lax.scan(kick, weight, (free, jnp.array([0.5, 1.0])))[1]
        return twists, impulses[1], closed[0]

    def with_rolling(free: Array) -> tuple[Array, Array, Array]:
        rolling = _rolling_jacobian(bodies, contacts, jacobian)
        spin = jnp.broadcast_to(rolling.velocity(bodies.twist), free.shape)
        blocks = jnp.concatenate([jacobian.blocks, rolling.blocks])
        return both(jacobian._replace(blocks=blocks), jnp.concatenate([free, spin], axis=1))

    rolls = (contacts.material.rolling_friction > 0).any()
    free = jnp.stack([to_mean, to_final])
    twists, impulse, closed = jax.lax.cond(rolls, with_rolling, lambda free: both(jacobian, free), free)
    # The impulse of an impact is no guide to the next substep.
    return Kicks(twists[0], twists[1], jnp.where(hits, 0.0, impulse), closed)


def _moves(contacts: Contacts, sides: int) -> Array:
    """Zero for the second side of a contact with the floor, and otherwise one."""
    return jnp.stack([contacts.a >= 0, contacts.a != contacts.b][:sides]).astype(float)[:, :, None]


def _jacobian(bodies: Bodies, contacts: Contacts, frame: Frame, sides: int) -> Jacobian:
    join = np.concatenate if isinstance(contacts.a, np.ndarray) else jnp.concatenate
    body = join([contacts.a, contacts.b][:sides])
    shape = (sides, *contacts.gap.shape)
    axes = take(bodies.frame * bodies.mobility[3:, None], body).reshape(3, 3, *shape)
    mobility = take(bodies.mobility[0], body).reshape(shape)

    directions = frame.swapaxes(0, 1)[:, :, None]
    angular = to_local(axes, cross(jnp.stack(contacts.arms[:sides], axis=1)[:, None], directions))
    blocks = jnp.concatenate([directions * mobility, angular]).swapaxes(0, 1)
    return Jacobian(blocks * constant([1, -1][:sides], mobility) * _moves(contacts, sides), body)


def _rolling_jacobian(bodies: Bodies, contacts: Contacts, jacobian: Jacobian) -> Jacobian:
    """Its rows are the relative angular velocity about the world's axes."""
    sides = jacobian.blocks.shape[2]
    angular = jacobian.per_side(bodies.frame * bodies.mobility[3:, None]).swapaxes(0, 1)
    angular = angular * constant([1, -1][:sides], angular[0, 0]) * _moves(contacts, sides)
    return jacobian._replace(blocks=jnp.concatenate([jnp.zeros_like(angular), angular], axis=1))


def _targets(
    jacobian: Jacobian,
    contacts: Contacts,
    velocity: PerContact,
    acceleration: Array,
    duration: float,
    count: int,
) -> tuple[PerContact, PerContact, Array]:
    """The least gap and normal velocity that each contact may end the substep with, and whether it is hit."""
    gap, approach, pull = jnp.maximum(contacts.gap, 0.0), -velocity, -acceleration[0]

    # A body that rests on something does not fall, which matters to whatever bounces on it.
    rests = (pull > length(acceleration) / 2) & (gap < pull * duration**2 / 2)
    rests &= jnp.abs(approach) < pull * duration / 2
    held = jacobian.per_side(jacobian.per_body(rests.astype(float), count)) > 0
    pull = total(jnp.unstack(jnp.where(held, 0.0, pull)))

    hits = ((approach + pull * duration / 2) * duration > gap) & ~rests.any(axis=0)
    impact = jnp.sqrt(jnp.where(hits, jnp.maximum(approach**2 + 2 * pull * gap, 1e-12), 1.0))
    left = jnp.clip(duration - 2 * gap / jnp.maximum(approach + impact, 1e-6), 0.0, duration)
    rebound, pull = contacts.material.restitution * impact, jnp.maximum(pull, 0.0)
    height = (rebound - pull * left / 2) * left

    bounces = hits & (height > 0)
    overlap_left = jnp.minimum(contacts.gap + RECOVERY_SPEED * duration, 0.0)
    end_gap = overlap_left + jnp.where(bounces, height, 0.0)
    return end_gap, jnp.where(bounces, rebound - pull * left, 0.0), hits & (impact > 0.2)
