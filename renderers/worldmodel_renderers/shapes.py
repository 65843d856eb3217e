"""The shapes that a renderer is asked to draw, as plain data in metres, each in its own frame."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

__all__ = ["Box", "Capsule", "Cylinder", "Mesh", "Shape", "Sphere"]


@dataclass(frozen=True)
class Box:
    """Centred on the origin. `size` holds the full edge lengths."""

    size: tuple[float, float, float]


@dataclass(frozen=True)
class Sphere:
    """Centred on the origin."""

    radius: float


@dataclass(frozen=True)
class Capsule:
    """Centred on the origin. `length` is that of the shaft, along z, without the two caps."""

    radius: float
    length: float


@dataclass(frozen=True)
class Cylinder:
    """Centred on the origin, with its `length` along z."""

    radius: float
    length: float


@dataclass(frozen=True, eq=False)
class Mesh:
    """Triangles, with colours at the vertices, a texture, or neither.

    Attributes:
        vertices: (V, 3) positions.
        faces: (F, 3) indices into `vertices`.
        closed: The surface has no holes, and faces wind anticlockwise seen from outside, so that back
            faces are hidden from there. Otherwise both sides of a face may show.
        colors: (V, 3) red, green and blue from 0 to 1.
        uv: (V, 2) texture coordinates. (0, 0) is the image's bottom left, and they repeat past (1, 1).
        texture: (H, W, 3) image, top row first. It is given if and only if `uv` is.
    """

    vertices: NDArray[np.float32]
    faces: NDArray[np.int32]
    closed: bool = False
    colors: NDArray[np.float32] | None = None
    uv: NDArray[np.float32] | None = None
    texture: NDArray[np.uint8] | None = None

    def __repr__(self) -> str:
        return f"Mesh({len(self.vertices)} vertices, {len(self.faces)} faces)"


Shape = Box | Sphere | Capsule | Cylinder | Mesh
