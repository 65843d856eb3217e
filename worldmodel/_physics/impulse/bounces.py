"""Restitution, timed within the substep.

From a contact's gap, speed of approach and acceleration follow the moment and speed of impact. The rebound for
the rest of the substep gives the gap and speed with which the contact should end it. Bounce heights and their
derivatives therefore hold at any substep, and no threshold on speed is needed to bring a ball to rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .contacts import Contacts
from .solver import Jacobian, PerContact
from .vectors import Seconds, length, total

# Overlapped bodies move apart no faster than this, in m/s.
RECOVERY_SPEED = 1.0


class Targets(NamedTuple):
    """The least speed along the normal that each contact may have, on average and at the end of a substep."""

    mean: PerContact
    final: PerContact
    impact: PerContact  # the speed at which it is hit, or zero


def targets(
    contacts: Contacts,
    jacobian: Jacobian,
    approach: PerContact,
    acceleration: Float[Array, "3 sides contacts lanes"],
    duration: Seconds,
) -> Targets:
    """`acceleration` is what each side's free fall adds to the relative one, along the normal and tangents."""
    gap, pull = jnp.maximum(contacts.gap, 0.0), -acceleration[0]

    # A body that rests on something does not fall, which matters to whatever bounces on it.
    rests = (pull > length(acceleration) / 2) & (gap < pull * duration**2 / 2)
    rests &= jnp.abs(approach) < pull * duration / 2
    held = jacobian.per_side(jacobian.per_body(rests.astype(float))) > 0
    pull = total(jnp.unstack(jnp.where(held, 0.0, pull)))

    hits = ((approach + pull * duration / 2) * duration > gap) & ~rests.any(axis=0)
    impact = jnp.sqrt(jnp.where(hits, jnp.maximum(approach**2 + 2 * pull * gap, 1e-12), 1e-30))
    left = jnp.clip(duration - 2 * gap / jnp.maximum(approach + impact, 1e-6), 0.0, duration)
    rebound, pull = contacts.material.restitution * impact, jnp.maximum(pull, 0.0)
    height = (rebound - pull * left / 2) * left

    bounces = (height > 0) & (impact > 1e-6)
    mean = jnp.minimum(-contacts.gap / duration, RECOVERY_SPEED) + jnp.where(bounces, height / duration, 0.0)
    return Targets(mean, jnp.where(bounces, rebound - pull * left, 0.0), impact)
