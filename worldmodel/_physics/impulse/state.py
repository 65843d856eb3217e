"""What a step takes and gives. Shapes are those of one sample: inside the step, each has a last axis of lanes."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ... import pose


class Motion(NamedTuple):
    """Of each body's centre of mass and principal axes, in the world's coordinates."""

    position: Float[Array, "3 bodies"]
    quaternion: Float[Array, "4 bodies"]
    velocity: Float[Array, "3 bodies"]
    angular_velocity: Float[Array, "3 bodies"]


class Masses(NamedTuple):
    """How each body responds to a push. `acceleration` is from gravity and applied force, in the world frame."""

    mass: Float[Array, " bodies"]
    inertia: Float[Array, "3 bodies"]
    acceleration: Float[Array, "3 bodies"]
    moves: Bool[Array, " bodies"]


class Geometry(NamedTuple):
    """Each part's place among the principal axes of its body, and its sizes, which `Shape` explains."""

    position: Float[Array, "3 parts"]
    frame: Float[Array, "3 3 parts"]
    half: Float[Array, "3 parts"]
    disc: Float[Array, " parts"]
    radius: Float[Array, " parts"]
    scale: Float[Array, " parts"]
    present: Bool[Array, " parts"]


class Material(NamedTuple):
    """Of each part, or of each contact."""

    friction: Float[Array, " parts"]
    rolling_friction: Float[Array, " parts"]
    restitution: Float[Array, " parts"]


class Problem(NamedTuple):
    """The input of a step.

    Attributes:
        floor_material: What holds between each part and the floor.
        impulses: What every contact slot did in the last substep, or zeros.
        dt: Replaces the stepper's own, which still sets the number of substeps.
    """

    motion: Motion
    masses: Masses
    geometry: Geometry
    material: Material
    floor_material: Material
    impulses: Float[Array, "6 slots"]
    dt: Float[Array, ""] | None = None


class Result(NamedTuple):
    """The output of a step. The diagonal of `touched` says which bodies touched the floor."""

    motion: Motion
    impulses: Float[Array, "6 slots"]
    touched: Bool[Array, "bodies bodies"]


def shifted(motion: Motion, offset: Float[ArrayLike, "bodies 7"]) -> Motion:
    """The motion of other frames, which are fixed to the same bodies at the poses `offset`."""
    before = jnp.concatenate([motion.position, motion.quaternion]).T
    arm = pose.rotate(before[:, 3:], jnp.asarray(offset)[:, :3]).T
    velocity = motion.velocity + jnp.cross(motion.angular_velocity, arm, axis=0)
    quaternion = pose.quaternion_multiply(before[:, 3:], jnp.asarray(offset)[:, 3:]).T
    return Motion(motion.position + arm, quaternion, velocity, motion.angular_velocity)
