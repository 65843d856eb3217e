"""The turning of a rigid body on which no torque acts.

Its energy splits into that of a ball with the body's middle moment of inertia, and two corrections about the
axes of least and greatest moment. Each part alone is a steady turn. Composing the turns keeps angular momentum
exactly and energy without drift, and is exact for a body that has two equal moments.
"""

import jax
import jax.numpy as jnp

from .vectors import Quaternion, Seconds, Vector, dot, frame_of, length, multiply, one_hot, to_local, unit


def turn_freely(quaternion: Quaternion, momentum: Vector, inertia: Vector, duration: Seconds) -> Quaternion:
    """The principal axes after `duration`, given the angular momentum in the world frame."""
    least = one_hot(-inertia)
    greatest = one_hot(jnp.where(least > 0, -jnp.inf, inertia))
    middle = dot(1 - least - greatest, 1 / inertia)
    excess = 1 / inertia - middle
    rates = jnp.stack([least * excess / 2, greatest * excess, least * excess / 2, middle + 0 * excess])

    def turn(quaternion: Quaternion, rate: Vector) -> tuple[Quaternion, None]:
        rotation = duration * rate * to_local(frame_of(quaternion), momentum)
        angle = length(rotation)
        step = jnp.concatenate([jnp.cos(angle / 2)[None], jnp.sin(angle / 2) / angle * rotation])
        return multiply(quaternion, step), None

    return unit(jax.lax.scan(turn, quaternion, rates)[0])
