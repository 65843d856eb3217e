"""The state of a world at one moment."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ..pose import compose, make


class Labels(NamedTuple):
    """What a scene must know of a loaded model to give its sites and sensors by name.

    Attributes:
        sites: Each one's name, the index of its body or None for the world, and its pose in that frame.
        sensors: Each one's name, and the start and end of its readings in `Scene.sensor_data`.
    """

    sites: tuple[tuple[str, int | None, tuple[float, ...]], ...] = ()
    sensors: tuple[tuple[str, int, int], ...] = ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scene:
    """Everything about a world's bodies that can change or be inferred. `World.scene` builds one.

    Attributes:
        pose: Position and quaternion of each body's own frame.
        velocity: Of that frame's origin, in the world frame, in m/s.
        angular_velocity: In the world frame, in rad/s.
        mass: In kg.
        inertia: Principal moments about the centre of mass, in kg m², at the body's `scale`.
        friction: Coulomb's coefficient.
        rolling_friction: The torque that resists rolling, per unit of normal force, in metres.
        restitution: The share of its speed of approach that a body keeps in a bounce.
        scale: A factor on the body's size, about its own origin.
        color: Red, green and blue from 0 to 1. It multiplies the colours of a mesh.
        present: An absent body is not drawn, touches nothing and does not move.
        touched: Which pairs of bodies touched at any time during the last step. It is symmetric.
        touched_floor: Which bodies touched the floor during the last step.
        joint_position: MuJoCo's `qpos` for a world loaded from a model. Empty for free bodies.
        joint_velocity: MuJoCo's `qvel`, likewise.
        solver: The contact solver's warm start, which is private to the physics. `None` is always valid.
        names: The bodies' names.

    A loaded model has the fields below. Free bodies have None, unless the first two were given.

    Attributes:
        center_of_mass: In the body's own frame, in metres, at the body's `scale`.
        principal_axes: The quaternion that turns the body's x, y and z into the axes that `inertia` refers to.
        contact_force: The sum of the forces of each body's contacts, in the world frame, averaged over the last step.
        joint_damping: For each of `world.joint_names`, in N m s/rad or N s/m.
        joint_friction: The dry friction of each joint, in N m or N.
        armature: The inertia of each joint's rotor, in kg m² or kg.
        gain: For each of `world.actuator_names`: the force for a unit of its control, before its gear.
        activation: MuJoCo's `act`: the states of actuators that have dynamics of their own.
        sensor_data: MuJoCo's `sensordata`, which `sensors` gives by name.
        warm_start: MuJoCo's `qacc_warmstart`: the last accelerations, from which its solver starts.
    """

    pose: Float[Array, "bodies 7"]
    velocity: Float[Array, "bodies 3"]
    angular_velocity: Float[Array, "bodies 3"]
    mass: Float[Array, " bodies"]
    inertia: Float[Array, "bodies 3"]
    friction: Float[Array, " bodies"]
    rolling_friction: Float[Array, " bodies"]
    restitution: Float[Array, " bodies"]
    scale: Float[Array, " bodies"]
    color: Float[Array, "bodies 3"]
    present: Bool[Array, " bodies"]
    touched: Bool[Array, "bodies bodies"]
    touched_floor: Bool[Array, " bodies"]
    joint_position: Float[Array, " positions"]
    joint_velocity: Float[Array, " velocities"]
    solver: Any = field(repr=False)
    names: tuple[str, ...] = field(metadata={"static": True})
    center_of_mass: Any = None
    principal_axes: Any = None
    contact_force: Any = None
    joint_damping: Any = None
    joint_friction: Any = None
    armature: Any = None
    gain: Any = None
    activation: Any = None
    sensor_data: Any = None
    warm_start: Any = field(default=None, repr=False)
    _labels: Labels = field(default=Labels(), repr=False, metadata={"static": True})

    @property
    def position(self) -> Float[Array, "bodies 3"]:
        """The first three numbers of each pose."""
        return self.pose[..., :3]

    @property
    def quaternion(self) -> Float[Array, "bodies 4"]:
        """The last four numbers of each pose."""
        return self.pose[..., 3:]

    @property
    def sites(self) -> dict[str, Float[Array, "7"]]:
        """The pose of each of a loaded model's sites in the world, by name."""
        if not self._labels.sites:
            return {}
        names, bodies, offsets = zip(*self._labels.sites, strict=True)
        world = jnp.broadcast_to(make(), (*self.pose.shape[:-2], 1, 7))
        frames = jnp.concatenate([self.pose, world], axis=-2)[
            ..., [-1 if b is None else b for b in bodies], :
        ]
        return dict(zip(names, jnp.unstack(compose(frames, jnp.array(offsets)), axis=-2), strict=True))

    @property
    def sensors(self) -> dict[str, Float[Array, " readings"]]:
        """The readings of each of a loaded model's sensors, by name."""
        return {name: self.sensor_data[..., start:end] for name, start, end in self._labels.sensors}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields, or `position` or `quaternion`, set to new arrays, or to one scalar for all.

        No other field is updated: a new mass leaves the inertia as it was.
        """
        for name, value in changes.items():
            if name != "solver" and isinstance(value, Mapping):
                raise TypeError(
                    f"replace takes all of {name} as an array: use scene.{name}.at[index].set(value)"
                )
            if name not in ("solver", "names") and hasattr(self, name) and jnp.isscalar(value):
                changes[name] = jnp.full_like(getattr(self, name), value)
        if changes.keys() & {"position", "quaternion"}:
            old = changes.get("pose", self.pose)
            changes["pose"] = make(
                changes.pop("position", old[..., :3]), changes.pop("quaternion", old[..., 3:])
            )
        return dataclasses.replace(self, **changes)
