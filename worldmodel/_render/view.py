"""From a scene in the world's frame to the view that a renderer takes, in the camera's.

Each view is also sent to NumPyro's handlers as a message, from which inference learns which bodies were drawn.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int
from numpyro.primitives import _PYRO_STACK, apply_stack
from scipy.spatial.transform import Rotation

from worldmodel_renderers import View
from worldmodel_renderers.shapes._base import tessellate

from .. import pose as poses
from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._geometry.scene import Scene
from .._geometry.symmetry import Symmetry
from . import frame


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Light:
    """One distant light, which casts shadows if the renderer has `shadows=True`.

    Any field may differ from sample to sample.

    Attributes:
        direction: Towards the light, in the world's frame. Its length does not matter.
        color: What it adds to a white surface that faces it: one number, or red, green and blue.
        ambient: What a white surface shows without it, likewise.
    """

    direction: ArrayLike | tuple[float, float, float] = (0.35, -0.45, 0.82)
    color: ArrayLike | tuple[float, float, float] = 0.6
    ambient: ArrayLike | tuple[float, float, float] = 0.45


@partial(jax.jit, static_argnames="mount")
def view_of(
    scene: Scene, camera_pose: Float[Array, "7"], light: Light, corner: Int[Array, "2"], mount: int | None
) -> tuple[View, Bool[Array, ""]]:
    """The view, with everything in it finite, and whether the scene and the camera were valid."""
    finite = _is_pose(scene.pose) & jnp.isfinite(scene.scale) & (scene.scale >= 0)
    placed = _is_pose(camera_pose)
    pose, camera_pose = _normalized(scene.pose), _normalized(camera_pose)
    if mount is not None:
        camera_pose, placed = poses.compose(pose[mount], camera_pose), placed & finite[mount]

    # The world's origin is treated as one more body. Subtracting before turning keeps a scene precise far
    # from that origin.
    everything = jnp.concatenate([pose, poses.make()[None]])
    back = poses.quaternion_inverse(camera_pose[3:])
    position = poses.rotate(back, everything[:, :3] - camera_pose[None, :3])
    matrices = poses.to_matrix(poses.make(position, poses.quaternion_multiply(back, everything[:, 3:])))

    direction = _triple("direction", light.direction, single=False)
    direction = jnp.where(direction.any(), direction, jnp.array([0.0, 0.0, 1.0]))
    present = scene.present & finite & placed & (scene.scale > 0)
    view = View(
        pose=_float32(matrices[:-1]),
        scale=_float32(jnp.where(present, scene.scale, 1)),
        present=present,
        color=_float32(scene.color),
        world=_float32(matrices[-1]),
        light_direction=_float32(poses.rotate(back, direction / jnp.linalg.norm(direction))),
        light_color=_float32(_triple("color", light.color)),
        ambient=_float32(_triple("ambient", light.ambient)),
        corner=corner,
    )
    return view, placed & jnp.all(finite | ~scene.present)


def extrapolated(scene: Scene, seconds: float) -> Scene:
    """The scene after each body has kept its velocities for a while."""
    turn = poses.quaternion_from_rotation_vector(scene.angular_velocity * seconds)
    position = scene.position + scene.velocity * seconds
    return scene.replace(pose=poses.make(position, poses.quaternion_multiply(turn, scene.quaternion)))


@dataclass(frozen=True)
class RenderCall:
    """The bodies that were drawn, their poses in the world, and the camera that saw them."""

    bodies: tuple[Body, ...]
    poses: Float[Array, "bodies 7"]
    size: tuple[int, int]
    camera: Camera
    view: View

    @property
    def symmetries(self) -> list[Symmetry]:
        return [Symmetry.of(body.shape) for body in self.bodies]

    @property
    def radii(self) -> Float[Array, " bodies"]:
        """The radius of the sphere that has each body's volume."""
        return self.view.scale * np.cbrt([3 * body._solid.volume / (4 * np.pi) for body in self.bodies])

    @property
    def long_axes(self) -> np.ndarray:
        """For each body, a quaternion that turns z into the axis about which its inertia is least."""
        solids = [body._solid for body in self.bodies]
        axes = [
            Rotation.from_quat(s.axes, scalar_first=True).as_matrix()[:, np.argmin(s.moments)] for s in solids
        ]
        return np.array(
            [Rotation.align_vectors(axis, (0, 0, 1))[0].as_quat(scalar_first=True) for axis in axes]
        )

    def in_bounds(self, points: Float[Array, "points 3"]) -> Bool[Array, "points bodies"]:
        """Whether each point lies in each body's own bounding box, which is made a hundredth larger."""
        vertices = [tessellate(body.shape).vertices for body in self.bodies]
        low, high = (np.array([[end(each, axis=0) for each in vertices]]) for end in (np.min, np.max))
        offsets = points[:, None] - self.poses[None, :, :3]
        local = poses.rotate(poses.quaternion_inverse(self.poses[None, :, 3:]), offsets)
        return (abs(local / self.view.scale[None, :, None] - (low + high) / 2) < 0.505 * (high - low)).all(
            axis=-1
        )

    def back_project(self, depth: Float[Array, "height width"]) -> tuple[Array, Array]:
        """The point that each pixel sees, and the direction in which it looks, in the world's frame."""
        rotation, origin = self.view.world[:3, :3], self.view.world[:3, 3]
        rays = frame.points(self.camera, self.view.corner, jnp.ones_like(depth)).reshape(-1, 3)
        points = (rays * depth.reshape(-1, 1) - origin[None]) @ rotation
        return points, rays @ rotation / jnp.linalg.norm(rays, axis=1, keepdims=True)


def notify_handlers(call: RenderCall) -> None:
    if _PYRO_STACK:
        apply_stack({"type": "view", "value": call})


def _is_pose(pose: Array) -> Array:
    return jnp.all(abs(pose) < 1e15, axis=-1) & (jnp.sum(pose[..., 3:] ** 2, axis=-1) > 1e-30)


def _normalized(pose: Array) -> Array:
    pose = jnp.where(_is_pose(pose)[..., None], pose, jnp.broadcast_to(poses.make(), pose.shape))
    return poses.make(pose[..., :3], pose[..., 3:] / jnp.linalg.norm(pose[..., 3:], axis=-1, keepdims=True))


def _triple(name: str, value: Any, single: bool = True) -> Array:
    array = jnp.asarray(value, float)
    if array.shape != (3,) and not (single and array.shape == ()):
        allowed = "one number or three" if single else "three numbers"
        raise ValueError(f"a light's {name} must be {allowed}, but has shape {array.shape}")
    return jnp.nan_to_num(jnp.broadcast_to(array, (3,)))


def _float32(array: Array) -> Array:
    array = array.astype(jnp.float32)
    return jnp.where(jnp.isfinite(array), array, 0)
