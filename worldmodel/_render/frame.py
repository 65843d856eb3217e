"""What a renderer gives, and the channels that follow from other channels."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from worldmodel_renderers import View
from worldmodel_renderers._formulas import project, unproject

from .._geometry.camera import Camera
from .._runtime.notebook import pictures
from .painting import PAINTERS


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Frame:
    """The images of one scene from one camera. A channel that was not asked for is `None`.

    Attributes:
        valid: False if the camera or a body that is present had a pose or scale that was not finite. Every
            floating-point image is then NaN, and the others leave that body out.
        depth: z in metres, and 0 where nothing is hit.
        segmentation: The body's index, and -1 elsewhere, the floor included.
        rgb: Shaded colour.
        color: The same from 0 to 1, which from the `jax` renderer is unrounded and has gradients.
        normals: Unit vectors in the camera's frame, on the side that faces it, and 0 where nothing is hit.
        points: What each pixel sees, in the camera's frame, and 0 where nothing is hit.
        flow: How many pixels right and down that point has moved by the next scene. It is 0 where nothing is
            hit, and where the point ends up nearer than the near plane.
    """

    valid: Bool[Array, ""]
    depth: Float[Array, "height width"] | None = None
    segmentation: Int[Array, "height width"] | None = None
    rgb: UInt8[Array, "height width 3"] | None = None
    color: Float[Array, "height width 3"] | None = None
    normals: Float[Array, "height width 3"] | None = None
    points: Float[Array, "height width 3"] | None = None
    flow: Float[Array, "height width 2"] | None = None

    def _repr_html_(self) -> str:
        """Each channel as a picture. A batch of frames shows its first."""
        first = (0,) * np.ndim(self.valid)
        channels = {name: image for name in PAINTERS if (image := getattr(self, name)) is not None}
        which = f", first of {np.size(self.valid)}" if first else ""
        return pictures(
            {name + which: PAINTERS[name](np.asarray(image[first])) for name, image in channels.items()}
        )


DERIVED_FROM = {"color": ("rgb",), "points": ("depth",), "flow": ("depth", "segmentation")}
"""The channels that are computed from others, and those that a renderer must draw for each."""


def points(camera: Camera, corner: Int[Array, "2"], depth: Array) -> Float[Array, "height width 3"]:
    """Each pixel's ray, out to its depth."""
    rows, cols = (jax.lax.broadcasted_iota(depth.dtype, depth.shape, axis) + corner[axis] for axis in (0, 1))
    x, y, _ = unproject(camera, cols, rows)
    return jnp.stack([x * depth, y * depth, depth], axis=-1)


def flow(
    camera: Camera, now: View, later: View, depth: Array, labels: Array
) -> Float[Array, "height width 2"]:
    """Carry the point that each pixel sees along with its body, and project it again."""
    # The floor goes last, where the label -1 finds it.
    before, after = (jnp.concatenate([view.pose, view.world[None]]) for view in (now, later))
    growth = jnp.append(later.scale / now.scale, 1.0)[:, None, None]
    turn = growth * jnp.sum(after[:, :3, None, :3] * before[:, None, :3, :3], axis=-1)

    start = points(camera, now.corner, depth)
    offset = start - before[labels, :3, 3]
    end = jnp.sum(turn[labels] * offset[:, :, None, :], axis=-1) + after[labels, :3, 3]

    seen = (depth > 0) & (end[..., 2] >= camera.near)
    first, last = (
        jnp.stack(project(camera, (p[..., 0], p[..., 1], jnp.where(seen, p[..., 2], 1))), axis=-1)
        for p in (start, end)
    )
    return jnp.where(seen[..., None], last - first, 0)
