"""Converts between a `Scene` and the `"scene"` entry of a record, which is a plain dict by body name."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from .scene import Scene

# The number of axes that each of a body's values has at one moment. The last three may be missing.
AXES = {
    "position": 1,
    "quaternion": 1,
    "velocity": 1,
    "angular_velocity": 1,
    "present": 0,
    "mass": 0,
    "inertia": 1,
    "friction": 0,
    "rolling_friction": 0,
    "restitution": 0,
    "scale": 0,
    "color": 1,
    "touched": 1,
    "touched_floor": 0,
    "center_of_mass": 1,
    "principal_axes": 1,
    "contact_force": 1,
}
# What belongs to a whole model is kept with its first body, unless it is empty. Each has one axis.
MODEL = (
    "joint_position",
    "joint_velocity",
    "joint_damping",
    "joint_friction",
    "armature",
    "gain",
    "activation",
    "sensor_data",
    "warm_start",
)


def scene_dict(scene: Scene) -> dict[str, dict[str, Any]]:
    """The values of each body, by name. Any field of `scene` may have leading axes."""
    values = {key: value for key in (*AXES, *MODEL) if (value := getattr(scene, key)) is not None}
    columns = {key: _by_body(values[key], -1 - axes) for key, axes in AXES.items() if key in values}
    bodies = {name: {key: columns[key][index] for key in columns} for index, name in enumerate(scene.names)}
    bodies[scene.names[0]] |= {key: values[key] for key in MODEL if key in values and values[key].shape[-1]}
    return bodies


def existing_bodies(bodies: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """One episode's dict, without the bodies that are never present."""
    return {name: body for name, body in bodies.items() if body["present"].any()}


def scene_fields(
    bodies: Mapping[str, Mapping[str, Any]], names: Sequence[str], t: ArrayLike | None
) -> dict[str, Any]:
    """The array fields of the `Scene` in row `t` of a dict that `scene_dict` made."""
    if bodies and set(bodies) < set(names):
        bodies = _with_absent_bodies(bodies, names)
    if set(bodies) != set(names):
        raise ValueError(
            f"expected an episode's 'scene' dict with the bodies {list(names)}, not {list(bodies)}"
        )

    def row(name: str, key: str, axes: int) -> Any:
        value = jnp.asarray(bodies[name][key])
        if value.ndim == axes:
            return value
        if value.ndim > axes + 1:
            raise ValueError(f"{key} of {name!r} has shape {value.shape}: give one episode, not a batch")
        if t is None:
            raise ValueError(f"the scene has {len(value)} rows, so say which one with t")
        if not isinstance(t, Tracer) and not -len(value) <= np.asarray(t) < len(value):
            raise IndexError(f"t is {t}, but the scene has {len(value)} rows")
        return value[t]

    recorded = bodies[names[0]]
    values = {
        key: jnp.stack([row(name, key, AXES[key]) for name in names]) for key in AXES if key in recorded
    }
    values["pose"] = jnp.concatenate([values.pop("position"), values.pop("quaternion")], axis=-1)
    no_joints = {"joint_position": jnp.zeros(0), "joint_velocity": jnp.zeros(0)}
    return no_joints | values | {key: row(names[0], key, 1) for key in MODEL if key in recorded}


def _by_body(values: Any, axis: int) -> Sequence[Any]:
    if isinstance(values, np.ndarray):
        return [body.copy() for body in np.moveaxis(values, axis, 0)]
    return jnp.unstack(values, axis=axis)


def _with_absent_bodies(
    bodies: Mapping[str, Mapping[str, Any]], names: Sequence[str]
) -> Mapping[str, Mapping[str, Any]]:
    """Undo `existing_bodies`, if `touched` shows that the dict came from a world of this size."""
    some = next(iter(bodies.values()))
    if np.shape(some["touched"])[-1] != len(names):
        return bodies
    absent = {**some, "present": False, "touched": np.zeros(len(names), bool), "touched_floor": False}
    return {name: bodies.get(name, absent) for name in names}
