"""The flat arrays that the kernels read and write."""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float32, Int32, Int64, UInt8, UInt32

from .._formulas import half_extents
from .._protocol import Setup
from ..shapes import Box, Capsule, Cylinder, Mesh, Shape, Sphere
from ..shapes._base import face_planes

BOX, SPHERE, CAPSULE, CYLINDER, MESH = range(5)
_KINDS = {Box: BOX, Sphere: SPHERE, Capsule: CAPSULE, Cylinder: CYLINDER, Mesh: MESH}

LANES = 64
"""Vectorised loops run to a multiple of this, so that none ends in a slow scalar remainder."""


class Lens(NamedTuple):
    """The intrinsics, with the row and column of the image at which the window being drawn starts."""

    fx: np.float32
    fy: np.float32
    cx: np.float32
    cy: np.float32
    near: np.float32
    far: np.float32
    top: int = 0
    left: int = 0

    @classmethod
    def of(cls, setup: Setup) -> Self:
        return cls(*np.array([setup.fx, setup.fy, setup.cx, setup.cy, setup.near, setup.far], np.float32))


class Bodies(NamedTuple):
    """Every shape. Body i's vertices run from `first_vertex[i]` to `first_vertex[i + 1]`, and so its faces."""

    kind: Int64[np.ndarray, " bodies"]
    size: Float32[np.ndarray, "bodies 3"]
    closed: Bool[np.ndarray, " bodies"]
    first_vertex: Int64[np.ndarray, " bodies+1"]
    first_face: Int64[np.ndarray, " bodies+1"]
    vertices: Float32[np.ndarray, "3 vertices"]
    faces: UInt32[np.ndarray, "faces 3"]
    planes: Float32[np.ndarray, "4 faces"]

    @classmethod
    def of(cls, shapes: tuple[Shape, ...]) -> Self:
        meshes = _meshes(shapes)
        return cls(
            np.array([_KINDS[type(shape)] for shape in shapes], np.int64),
            np.array([half_extents(shape) for shape in shapes], np.float32).reshape(-1, 3),
            np.array([mesh.closed for mesh in meshes], bool),
            _starts([len(mesh.vertices) for mesh in meshes]),
            _starts([len(mesh.faces) for mesh in meshes]),
            _join([mesh.vertices for mesh in meshes], 3, np.float32).T.copy(),
            _join([mesh.faces for mesh in meshes], 3, np.uint32),
            _join([face_planes(mesh) for mesh in meshes], 4, np.float32).T.copy(),
        )


class Paint(NamedTuple):
    """The colours of every mesh, with vertices in the order of `Bodies`. A missing texture has no rows."""

    colors: Float32[np.ndarray, "vertices 3"]
    uv: Float32[np.ndarray, "vertices 2"]
    first_texel: Int64[np.ndarray, " bodies+1"]
    texture_size: Int64[np.ndarray, "bodies 2"]
    texels: UInt8[np.ndarray, "texels 3"]

    @classmethod
    def of(cls, shapes: tuple[Shape, ...]) -> Self:
        meshes = _meshes(shapes)
        textures = [np.empty((0, 0, 3)) if mesh.texture is None else mesh.texture for mesh in meshes]
        return cls(
            _join(
                [np.ones_like(m.vertices) if m.colors is None else m.colors for m in meshes], 3, np.float32
            ),
            _join([m.vertices[:, :2] if m.uv is None else m.uv for m in meshes], 2, np.float32),
            _starts([texture.size // 3 for texture in textures]),
            np.array([texture.shape[:2] for texture in textures], np.int64).reshape(-1, 2),
            _join(textures, 3, np.uint8),
        )


class Canvas(NamedTuple):
    """The nearest surface so far at each pixel of a frame, or of a batch. `face` holds only on meshes."""

    depth: Float32[np.ndarray, "*frames height width"]
    label: Int32[np.ndarray, "*frames height width"]
    face: Int32[np.ndarray, "*frames height width"]


BLOCK = 128
"""How many triangles go through the later stages together."""

# A record's arrays have sizes and offsets that the compiler knows, so it can tell that they do not overlap.
TRIANGLE_BLOCK = np.dtype(
    [(name, np.float32, (3, BLOCK)) for name in ("u", "v", "z")]
    + [(name, np.float32, (BLOCK,)) for name in ("top", "left")]
    + [(name, np.int32, (BLOCK,)) for name in ("face", "mask", "order")]
)


class MeshScratch(NamedTuple):
    """One thread's working memory for a mesh."""

    projected: Float32[np.ndarray, "3 vertices"]
    cells: UInt32[np.ndarray, " vertices"]
    kept: UInt32[np.ndarray, " faces"]
    block: np.ndarray


class Scratch(NamedTuple):
    """One thread's working memory. Without `meshes`, the code that draws them is not even compiled."""

    still: Bool[np.ndarray, " bodies"]
    depths: Float32[np.ndarray, " pixels"]
    meshes: MeshScratch | None

    @classmethod
    def of(cls, setup: Setup, bodies: Bodies) -> Self:
        vertices, faces = (
            np.diff(starts).max(initial=0) for starts in (bodies.first_vertex, bodies.first_face)
        )
        meshes = MeshScratch(
            np.empty((3, vertices), np.float32),
            np.empty(vertices, np.uint32),
            np.empty(faces, np.uint32),
            np.zeros(1, TRIANGLE_BLOCK),
        )
        depths = np.empty(max(setup.width, 4096) + LANES, np.float32)
        return cls(np.empty(len(setup.shapes), bool), depths, meshes if faces else None)


def _meshes(shapes: tuple[Shape, ...]) -> list[Mesh]:
    nothing = Mesh(np.empty((0, 3), np.float32), np.empty((0, 3), np.int32))
    return [shape if isinstance(shape, Mesh) else nothing for shape in shapes]


def _starts(counts: list[int]) -> np.ndarray:
    return np.cumsum([0, *counts], dtype=np.int64)


def _join(arrays: list[np.ndarray], columns: int, dtype: type) -> np.ndarray:
    rows: list[np.ndarray] = [np.reshape(array, (-1, columns)).astype(dtype) for array in arrays]
    return np.ascontiguousarray(np.concatenate([np.empty((0, columns), dtype), *rows]))
