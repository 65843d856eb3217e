"""`jax`: a renderer in pure JAX, which stays on the device and has gradients.

It first finds the surface that each pixel sees, and then differentiates only that surface. Such gradients know
nothing of silhouettes. With `softness`, outlines fade over that many pixels to each side, and have gradients too.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from .._protocol import Images, Setup, View
from ..shapes import Mesh
from ..shapes._base import tessellate
from .screen import pixel_rays
from .soft import Edges, soft_surface
from .surface import surface
from .triangles import Triangles
from .visibility import nearest

MOST_SOFTNESS = 64


class Jax:
    channels = ("depth", "segmentation", "rgb", "color", "normals")
    windows = True

    def __init__(self, setup: Setup, softness: float = 0.0) -> None:
        if not isinstance(softness, int | float | np.number) or not 0 <= softness <= MOST_SOFTNESS:
            raise ValueError(
                f"softness must be a number of pixels from 0 to {MOST_SOFTNESS}, not {softness!r}"
            )
        if softness:  # contours are found along edges
            setup = dataclasses.replace(setup, shapes=tuple(map(tessellate, setup.shapes)))
        meshes = {body: shape for body, shape in enumerate(setup.shapes) if isinstance(shape, Mesh)}
        self._setup, self._softness = setup, float(softness)
        self._triangles = Triangles.of(meshes) if meshes else None
        self._edges = Edges.of(self._triangles) if self._triangles and softness else None

    def trace(self, view: View) -> Images:
        setup, triangles = self._setup, self._triangles
        if triangles and self._edges:
            seen, labels = soft_surface(setup, triangles, self._edges, self._softness, view)
        else:
            hits = nearest(setup, triangles, view)
            seen = surface(setup, triangles, view, pixel_rays(setup, view), hits)
            labels = hits.label
        return {
            **seen._asdict(),
            "segmentation": labels,
            "rgb": jnp.round(seen.color * 255).astype(jnp.uint8),
        }
