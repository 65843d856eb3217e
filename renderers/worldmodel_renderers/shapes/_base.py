"""What a shape must define, and operations on triangle meshes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Quaternion = tuple[float, ...]
IDENTITY = (1.0, 0.0, 0.0, 0.0)

PRIMITIVES: dict[str, type["Primitive"]] = {}
"""Every subclass of `Primitive`, by its name in lower case, which is how a config spells it."""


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


@dataclass(frozen=True)
class MassProperties:
    """Those of a shape of uniform density, in its own frame.

    Attributes:
        volume: In m³.
        moments: Principal moments of inertia per kilogram, about the centre of mass.
        center: The centre of mass.
        axes: The quaternion that turns x, y and z into the principal axes.
    """

    volume: float
    moments: tuple[float, ...]
    center: tuple[float, ...] = (0.0, 0.0, 0.0)
    axes: Quaternion = IDENTITY


class Primitive(ABC):
    """A shape given by a few dimensions. Subclass it as a frozen dataclass, and define `_triangles`.

    A field is a length (`float`), three lengths (`tuple[float, float, float]`) or a count (`int`). `Body` checks
    that each is positive. The shape is drawn as its triangles, and collides as their convex hull.

    Attributes:
        _spins: Its continuous symmetry: 0 for none, 1 for any rotation about z, and 3 for any rotation at all.
    """

    _spins: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        PRIMITIVES[cls.__name__.lower()] = cls

    @abstractmethod
    def _triangles(self, segments: int) -> Mesh:
        """The surface, from `revolve` or `polyhedron`. A round shape has `segments` around its axis."""

    def _turns(self) -> Sequence[Quaternion]:
        """Its discrete symmetry: a group of rotations about the origin that leave it unchanged.

        SMC stores 24 for each body, so their number must divide 24. With `_spins = 1` they are the identity, and
        a half turn about x if the two ends are alike.
        """
        return (IDENTITY,)

    def _mass_properties(self) -> MassProperties:
        """Those of its triangles, unless a subclass has a closed form."""
        mesh = tessellate(self)
        return mass_properties(mesh.vertices, mesh.faces)


Shape = Primitive | Mesh


def tessellate(shape: Shape, segments: int = 64) -> Mesh:
    """Any shape as a mesh. A round one gets `segments` around its axis.

    At the default, the surface is everywhere within 0.12 % of the radius of the true one.
    """
    return shape if isinstance(shape, Mesh) else shape._triangles(segments)


def polyhedron(vertices: ArrayLike, faces: Iterable[ArrayLike]) -> Mesh:
    """A closed mesh. Each face is a convex polygon, anticlockwise seen from outside."""
    triangles = [_fans(np.array(list(same), np.int32)) for _, same in groupby(faces, np.size)]
    return Mesh(np.asarray(vertices, np.float32), np.concatenate(triangles), closed=True)


def revolve(profile: ArrayLike, segments: int) -> Mesh:
    """The surface swept about z by a line of (radius, z), which runs from the axis upwards and back to the axis."""
    profile = np.asarray(profile, float)
    angle = np.linspace(0, 2 * np.pi, segments, endpoint=False)[None, :]
    radius, z = profile[1:-1, :1], profile[1:-1, 1:]
    rings = np.stack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z), axis=-1)
    vertices = np.concatenate([[(0, 0, profile[0, 1])], rings.reshape(-1, 3), [(0, 0, profile[-1, 1])]])

    # Each pole is a ring of one repeated vertex, whose degenerate triangles are then dropped.
    indices = np.arange(len(profile) * segments) - segments + 1
    grid = indices.clip(0, len(vertices) - 1).reshape(-1, segments)
    turned = np.roll(grid, -1, axis=1)
    faces = _fans(np.stack([grid[:-1], turned[:-1], turned[1:], grid[1:]], axis=-1).reshape(-1, 4))
    return polyhedron(vertices, faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])


def _fans(polygons: np.ndarray) -> np.ndarray:
    return polygons[:, [(0, k, k + 1) for k in range(1, polygons.shape[1] - 1)]].reshape(-1, 3)


def mass_properties(vertices: NDArray[np.floating], faces: NDArray[np.integer]) -> MassProperties:
    """Of the solid inside a closed surface whose faces wind outwards."""
    import trimesh
    from scipy.spatial.transform import Rotation

    # The integrals lose precision far from the origin.
    middle = vertices.mean(axis=0, dtype=float)
    found = trimesh.triangles.mass_properties((vertices - middle)[faces])
    if not found.volume > 0:
        raise ValueError("the triangles enclose no volume: each must wind anticlockwise seen from outside")
    moments, axes = np.linalg.eigh(np.asarray(found.inertia) / found.volume)
    axes[:, 2] *= np.sign(np.linalg.det(axes))
    return MassProperties(
        float(found.volume),
        tuple(moments.tolist()),
        tuple((found.center_mass + middle).tolist()),
        tuple(Rotation.from_matrix(axes).as_quat(scalar_first=True).tolist()),
    )


def face_planes(mesh: Mesh) -> np.ndarray:
    """Each face's unit normal, and its plane's distance from the origin. Both are 0 if it has no area."""
    a, b, c = np.moveaxis(mesh.vertices[mesh.faces].astype(float), 1, 0)
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + np.finfo(float).tiny
    return np.column_stack([normals, np.sum(normals * a, axis=1)]).astype(np.float32)


def vertex_colors(mesh: Mesh) -> np.ndarray | None:
    """The mesh's colours times its texture at each vertex, or `None` if it has neither."""
    if mesh.texture is None or mesh.uv is None:
        return mesh.colors
    height, width, _ = mesh.texture.shape
    rows, columns = np.floor([(1 - mesh.uv[:, 1]) * height, mesh.uv[:, 0] * width]).astype(int)
    texels = mesh.texture[rows % height, columns % width] / np.float32(255)
    return texels if mesh.colors is None else mesh.colors * texels


def decimate(shape: Shape, triangles: int) -> Shape:
    """A mesh with at most that many triangles if its shape allows, by quadric edge collapse. Others are left alone.

    Collapsing edges breaks a UV map, so the copy has vertex colours in place of a texture.
    """
    if not isinstance(shape, Mesh) or len(shape.faces) <= triangles:
        return shape
    import fast_simplification
    from scipy.spatial import KDTree

    # Weld the seams, which would otherwise open. The library's error bounds assume a size near 1.
    welded, index = np.unique(shape.vertices.astype(float), axis=0, return_inverse=True)
    size = np.ptp(welded, axis=0).max()
    whole, wanted = (welded / size, index.ravel()[shape.faces]), max(triangles, 4)
    vertices, faces = fast_simplification.simplify(*whole, target_count=wanted, agg=3)
    # Each half step allows ten times the error. Among long, thin triangles the library finds few edges to collapse,
    # and would go on to ruin the shape.
    for aggression in np.arange(3.5, 7.5, 0.5):
        if len(faces) <= wanted:
            break
        coarser = fast_simplification.simplify(*whole, target_count=wanted, agg=aggression)
        if len(coarser[1]) > max(wanted, 0.8 * len(faces)):
            break
        vertices, faces = coarser
    vertices *= size

    if (colors := vertex_colors(shape)) is not None:
        colors = colors[KDTree(shape.vertices).query(vertices)[1]]
    return Mesh(vertices.astype(np.float32), faces.astype(np.int32), shape.closed, colors)
