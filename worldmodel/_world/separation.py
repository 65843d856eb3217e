"""Lift sampled bodies out of the floor and of one another."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import pose
from .._geometry.bodies import Body
from .._geometry.scene import Scene

# Boxes that overlap by less than this are only touching, as in a stack placed by hand.
TOUCHING = 1e-5


def lift_apart(bodies: Sequence[Body], scene: Scene, floor: bool) -> Float[Array, "bodies 7"]:
    """Poses in which each movable body is at the lowest free height at or above its own."""
    axes = pose.rotation_matrix(scene.quaternion)  # row i is the world's axis i in the body's frame
    both_ways = jnp.stack([-axes, axes], axis=1)
    reach = jnp.stack(
        [
            jnp.stack([collider._support(jnp, directions) for collider in body._colliders]).max(axis=0)
            for body, directions in zip(bodies, both_ways, strict=True)
        ]
    )
    reach *= scene.scale[:, None, None]
    low, high = scene.position - reach[:, 0], scene.position + reach[:, 1]
    overlap = (low[:, None] < high[None] - TOUCHING) & (low[None] < high[:, None] - TOUCHING)
    in_line = overlap[..., :2].all(axis=-1)
    fixed, order = np.array([body.fixed for body in bodies]), jnp.arange(len(bodies))

    def place(lifts: Array, i: Array) -> tuple[Array, None]:
        blocks = in_line[i] & scene.present & (fixed | (order < i))
        # The lifts between `under` and `over` would put this body inside a body that is already placed.
        under, over = low[:, 2] + lifts - high[i, 2], high[:, 2] + lifts - low[i, 2]
        least = jnp.where(floor & (low[i, 2] < -TOUCHING), -low[i, 2], 0)
        tries = jnp.maximum(jnp.append(over, 0), least)[:, None]
        clashes = blocks[None] & (tries > under[None] + TOUCHING) & (tries < over[None] - TOUCHING)
        lift = jnp.where(clashes.any(axis=1), jnp.inf, tries[:, 0]).min()
        return lifts.at[i].set(jnp.where(scene.present[i], lift, 0)), None

    lifts, _ = jax.lax.scan(place, jnp.zeros_like(low[:, 2]), order[~fixed])
    return scene.pose.at[:, 2].add(lifts)
