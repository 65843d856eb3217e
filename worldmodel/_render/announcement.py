"""What a renderer tells NumPyro's handlers about each call, from which inference learns where bodies may be."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpyro.primitives import _PYRO_STACK, apply_stack
from scipy.spatial.transform import Rotation

from worldmodel_renderers import View

from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._geometry.symmetry import Symmetry
from . import frame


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
        """Of the balls that have the bodies' volumes."""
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

    def back_project(self, depth: Float[Array, "height width"]) -> tuple[Array, Array]:
        """The point that each pixel sees, and the direction in which it looks, in the world's frame."""
        rotation, origin = self.view.world[:3, :3], self.view.world[:3, 3]
        rays = frame.points(self.camera, self.view.corner, jnp.ones_like(depth)).reshape(-1, 3)
        points = (rays * depth.reshape(-1, 1) - origin[None]) @ rotation
        return points, rays @ rotation / jnp.linalg.norm(rays, axis=1, keepdims=True)


def announce(call: RenderCall) -> None:
    if _PYRO_STACK:
        apply_stack({"type": "view", "value": call})
