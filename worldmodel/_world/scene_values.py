"""Turn the values given to `World.scene` into a scene, with defaults from the bodies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from worldmodel_renderers.shapes import Mesh

from .. import pose as poses
from .._geometry.bodies import Body
from .._geometry.scene import Scene
from .._physics import Linkage
from .._runtime import checks

PerBody = ArrayLike | Sequence[Any] | Mapping[str, Any]

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
PALETTE = (
    (0.90, 0.62, 0.00),
    (0.34, 0.71, 0.91),
    (0.00, 0.62, 0.45),
    (0.84, 0.37, 0.00),
    (0.80, 0.47, 0.65),
    (0.00, 0.45, 0.70),
    (0.94, 0.89, 0.26),
)

ALLOWED: dict[str, tuple[str, Callable[[np.ndarray], Any]]] = {
    "pose": ("have a quaternion that is not all zeros", lambda x: x[..., 3:].any(axis=-1)),
    "mass": ("positive", lambda x: x > 0),
    "inertia": ("positive", lambda x: x > 0),
    "scale": ("positive", lambda x: x > 0),
    "friction": ("at least 0", lambda x: x >= 0),
    "rolling_friction": ("at least 0", lambda x: x >= 0),
    "restitution": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "color": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "principal_axes": ("a quaternion that is not all zeros", lambda x: x.any(axis=-1)),
    "joint_damping": ("at least 0", lambda x: x >= 0),
    "joint_friction": ("at least 0", lambda x: x >= 0),
    "armature": ("at least 0", lambda x: x >= 0),
}

MOTION = ("pose", "velocity", "angular_velocity")
JOINT_VALUES = ("joint_damping", "joint_friction", "armature")
ONLY_MODELS = ("joint_position", "joint_velocity", *JOINT_VALUES, "gain", "activation")
ONLY_FREE_BODIES = ("scale", "present", "rolling_friction")


def build_scene(bodies: Sequence[Body], given: dict[str, Any], solver: Any, linkage: Linkage | None) -> Scene:
    names, count = tuple(body.name for body in bodies), len(bodies)
    _check_fields(given, names, linkage)

    def value(field: str, default: Any) -> jax.Array:
        default = jnp.asarray(default, bool if field == "present" else float)
        return _by_name(field, given[field], default, names, "body") if field in given else default

    scale = value("scale", np.ones(count))
    own_mass = np.array([body._default_mass for body in bodies])
    grows = np.array([body.mass is None for body in bodies])
    mass = value("mass", own_mass * jnp.where(grows, scale**3, 1))
    moments = np.array([body._solid.moments for body in bodies])
    pose = value("pose", np.tile(np.eye(7)[3], (count, 1)) if linkage is None else linkage.start["pose"])
    scene = Scene(
        pose=pose.at[:, 3:].divide(jnp.linalg.norm(pose[:, 3:], axis=1, keepdims=True)),
        velocity=value("velocity", np.zeros((count, 3))),
        angular_velocity=value("angular_velocity", np.zeros((count, 3))),
        mass=mass,
        inertia=value("inertia", (mass * scale**2)[:, None] * moments),
        friction=value("friction", [body.friction for body in bodies]),
        rolling_friction=value("rolling_friction", [body.rolling_friction for body in bodies]),
        restitution=value("restitution", [body.restitution for body in bodies]),
        scale=scale,
        color=value("color", [_default_color(body, index) for index, body in enumerate(bodies)]),
        present=value("present", np.ones(count, bool)),
        touched=jnp.zeros((count, count), bool),
        touched_floor=jnp.zeros(count, bool),
        joint_position=jnp.zeros(0),
        joint_velocity=jnp.zeros(0),
        solver=solver,
        names=names,
    )
    if linkage is not None or given.keys() & {"center_of_mass", "principal_axes"}:
        axes = value("principal_axes", [body.principal_axes for body in bodies])
        scene = scene.replace(
            center_of_mass=value(
                "center_of_mass", np.array([b.center_of_mass for b in bodies]) * scale[:, None]
            ),
            principal_axes=axes / jnp.linalg.norm(axes, axis=1, keepdims=True),
        )
    return scene if linkage is None else linkage.place(_with_joints(scene, given, linkage))


def moving_fixed_bodies(bodies: Sequence[Body], given: dict[str, Any]) -> list[str]:
    """The names of the fixed bodies that are given a velocity, as far as can be told before tracing ends."""
    moving = []
    for value in (given.get(field, {}) for field in MOTION[1:]):
        for index, body in enumerate(bodies):
            own = value.get(body.name, 0) if isinstance(value, Mapping) else value
            if body.fixed and isinstance(own := _floats("velocity", own), np.ndarray):
                moving += [body.name] if (own[index] if own.ndim == 2 else own).any() else []
    return moving


def checked_array(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """`value` as floats of exactly this shape."""
    array = _floats(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape} but this world needs {shape}")
    return jnp.asarray(array)


def _with_joints(scene: Scene, given: dict[str, Any], linkage: Linkage) -> Scene:
    """The scene with the fields of a loaded model."""
    values = {field: jnp.asarray(start, float) for field, start in linkage.start.items() if field != "pose"}
    joints = tuple(joint.name for joint in linkage.joints)
    for field in given.keys() & JOINT_VALUES:
        changed = _by_name(field, given[field], values[field], joints, "joint")
        if not isinstance(given[field], Mapping) and not _floats(field, given[field]).ndim:
            # One number for all the joints is not meant to hold back a body in flight.
            changed = jnp.where(
                np.array([bool(joint.free_body) for joint in linkage.joints]), values[field], changed
            )
        values[field] = changed
    if "gain" in given:
        values["gain"] = _by_name("gain", given["gain"], values["gain"], linkage.actuator_names, "actuator")
    if "activation" in given:
        values["activation"] = _checked_value(
            "activation", "activation", given["activation"], values["activation"].shape
        )

    for field, span in (("joint_position", "positions"), ("joint_velocity", "velocities")):
        if not isinstance(state := given.get(field, {}), Mapping):
            values[field] = _checked_value(field, field, state, values[field].shape)
            continue
        for name, one in state.items():
            part = getattr(linkage.joints[_index(field, name, joints, "joint")], span)
            one = _checked_value(field, f"{field} of {name!r}", one, values[field][part].shape)
            values[field] = values[field].at[part].set(one)

    position, velocity = values["joint_position"], values["joint_velocity"]
    for joint in linkage.joints:
        if joint.free_body is None:
            continue
        index, start = scene.names.index(joint.free_body), joint.velocities.start
        has = [joint.free_body in _named(given.get(field, {}), scene.names) for field in MOTION]
        if has[0]:
            position = position.at[joint.positions].set(scene.pose[index])
        if has[1]:
            velocity = velocity.at[start : start + 3].set(scene.velocity[index])
        if has[2]:  # a free joint has it in its own frame
            quaternion = position[joint.positions][3:]
            back = poses.quaternion_inverse(quaternion / jnp.linalg.norm(quaternion))
            velocity = velocity.at[start + 3 : start + 6].set(
                poses.rotate(back, scene.angular_velocity[index])
            )
    values |= {"joint_position": position, "joint_velocity": velocity}
    return scene.replace(**values, contact_force=jnp.zeros_like(scene.velocity), _labels=linkage.labels)


def _named(given: PerBody, names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(given) if isinstance(given, Mapping) else names


def _check_model_fields(given: dict[str, Any], names: tuple[str, ...], linkage: Linkage) -> None:
    if invalid := [name for name in given if name in ONLY_FREE_BODIES]:
        raise ValueError(f"{invalid[0]} cannot be set for a loaded model")
    free = [*(joint.free_body for joint in linkage.joints if joint.free_body), *linkage.placed_by_pose]
    for field in given.keys() & MOTION:
        if links := [name for name in _named(given[field], names) if name in names and name not in free]:
            others = f" A dict by name gives it for {', '.join(free)}." if free else ""
            raise ValueError(
                f"{field} cannot be set for the link {links[0]!r}, whose joints move it: use joint_position and "
                f"joint_velocity.{others}"
            )


def _check_fields(given: dict[str, Any], names: tuple[str, ...], linkage: Linkage | None) -> None:
    if linkage is not None:
        _check_model_fields(given, names, linkage)
        return
    if invalid := [name for name in given if name in ONLY_MODELS]:
        raise ValueError(f"{invalid[0]} was given, but a world of free bodies has no joints")
    placed = given.get("pose", {})
    if isinstance(placed, Mapping) and set(placed) < set(names):
        raise ValueError(
            f"every body needs a pose, but there is none for {[n for n in names if n not in placed]}"
        )


def _by_name(field: str, given: PerBody, default: jax.Array, names: tuple[str, ...], kind: str) -> jax.Array:
    if not isinstance(given, Mapping):
        return _checked_value(field, field, given, default.shape).astype(default.dtype)
    for name, one in given.items():
        index = _index(field, name, names, kind)
        checked = _checked_value(field, f"{field} of {name!r}", one, default.shape[1:])
        default = default.at[index].set(checked.astype(default.dtype))
    return default


def _index(field: str, name: str, names: tuple[str, ...], kind: str) -> int:
    if name not in names:
        raise ValueError(
            f"{field} names the {kind} {name!r}, which does not exist. {checks.choices(name, names)}"
        )
    return names.index(name)


def _checked_value(field: str, label: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = _floats(label, value)
    if field == "inertia" and array.shape == shape[:-1]:  # the same moment about every axis
        array = array[..., None].repeat(3, axis=-1)
    if array.shape != shape and (array.ndim or field == "pose"):
        scalar = ", one scalar, or a dict by name" if shape else ""
        if field == "pose":
            scalar = ": a position and a quaternion, which worldmodel.pose.make joins"
        raise ValueError(f"{label} has shape {array.shape} but this world needs {shape}{scalar}")
    # Traced values cannot be checked. A bad one shows as a diverged episode.
    if isinstance(array, np.ndarray):
        words, allowed = ALLOWED.get(field, ("", np.isfinite))
        if not np.isfinite(array).all() or not np.all(allowed(array)):
            raise ValueError(
                f"{label} must be finite{words and ' and '}{words}, not {array.round(6).tolist()}"
            )
    return jnp.broadcast_to(array, shape)


def _floats(name: str, value: Any) -> np.ndarray | jax.Array:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value, float) if traced else np.asarray(value, float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be an array of numbers, not {value!r}") from error


def _default_color(body: Body, index: int) -> Sequence[float]:
    if body.color is not None:
        return body.color
    if isinstance(body.shape, Mesh) and (body.shape.colors is not None or body.shape.texture is not None):
        return (1.0, 1.0, 1.0)
    return PALETTE[index % len(PALETTE)]
