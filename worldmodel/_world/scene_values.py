"""Turn the values given to `World.scene` into a scene, with defaults from the bodies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from worldmodel_renderers.shapes import Mesh

from .._geometry.bodies import Body
from .._geometry.bodies.body import WATER_DENSITY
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
}


def build_scene(bodies: Sequence[Body], given: dict[str, Any], solver: Any, linkage: Linkage | None) -> Scene:
    names, count = tuple(body.name for body in bodies), len(bodies)
    _check_fields(given, names, linkage)

    def value(field: str, default: Any) -> jax.Array:
        default = jnp.asarray(default, bool if field == "present" else float)
        return _per_body(field, given[field], default, names) if field in given else default

    scale = value("scale", np.ones(count))
    own_mass = np.array([body.mass or WATER_DENSITY * body.volume for body in bodies])
    grows = np.array([body.mass is None for body in bodies])
    mass = value("mass", own_mass * jnp.where(grows, scale**3, 1))
    moments = np.array([body._solid.moments for body in bodies])
    pose = value("pose", np.tile(np.eye(7)[3], (count, 1)))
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
    if linkage is None:
        return scene
    rest = {"joint_position": linkage.rest_position, "joint_velocity": np.zeros(linkage.velocities)}
    joints = {
        name: checked_array(name, given.get(name, at_rest), at_rest.shape) for name, at_rest in rest.items()
    }
    return linkage.place(scene.replace(**joints))


def checked_array(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    """`value` as floats of exactly this shape."""
    array = _floats(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape} but this world needs {shape}")
    return jnp.asarray(array)


def _check_fields(given: dict[str, Any], names: tuple[str, ...], linkage: Linkage | None) -> None:
    if linkage is not None:
        if invalid := [name for name in given if name not in linkage.settable]:
            raise ValueError(
                f"{invalid[0]} cannot be set for a loaded model: use {', '.join(linkage.settable)}"
            )
        return
    if invalid := [name for name in given if name.startswith("joint")]:
        raise ValueError(f"{invalid[0]} was given, but a world of free bodies has no joints")
    poses = given.get("pose", {})
    if isinstance(poses, Mapping) and set(poses) < set(names):
        raise ValueError(
            f"every body needs a pose, but there is none for {[n for n in names if n not in poses]}"
        )


def _per_body(field: str, given: PerBody, default: jax.Array, names: tuple[str, ...]) -> jax.Array:
    if not isinstance(given, Mapping):
        return _checked_value(field, field, given, default.shape).astype(default.dtype)
    for name, one in given.items():
        if name not in names:
            raise ValueError(
                f"{field} names the body {name!r}, which does not exist. {checks.choices(name, names)}"
            )
        checked = _checked_value(field, f"{field} of {name!r}", one, default.shape[1:])
        default = default.at[names.index(name)].set(checked.astype(default.dtype))
    return default


def _checked_value(field: str, label: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = _floats(label, value)
    if field == "inertia" and array.shape == shape[:-1]:  # the same moment about every axis
        array = array[..., None].repeat(3, axis=-1)
    if array.shape != shape and (array.ndim or field == "pose"):
        scalar = ", one scalar, or a dict by body name" if shape else ""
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
