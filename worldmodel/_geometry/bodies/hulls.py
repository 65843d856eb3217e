"""Colliders: the convex shapes that a body collides as. Each is an exact primitive or a convex hull."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from worldmodel_renderers.shapes._base import Primitive, tessellate
from worldmodel_renderers.shapes._exact import Exact

# The cost of a contact grows with this.
MAX_CORNERS = 64

# A hull is good enough once nothing sticks out by more than this share of its diagonal.
TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Hull:
    """A convex polyhedron in its body's frame: corners, and triangles that wind outwards.

    It has `_support` and `_signed_distance`, as the exact primitives do.
    """

    vertices: NDArray[np.float64]
    faces: NDArray[np.int32]

    def __repr__(self) -> str:
        return f"Hull({len(self.vertices)} vertices)"

    def _support(self, xp: ModuleType, directions: Any) -> Any:
        return xp.matmul(directions, self.vertices.T, precision="highest").max(axis=-1)

    def _signed_distance(self, xp: ModuleType, point: Any) -> Any:
        """From outside, the nearest point is on an edge, or on a face that `point` lies straight above."""
        corners = self.vertices[self.faces]
        edges = np.roll(corners, -1, axis=1) - corners
        offsets, heights = point[None, None] - corners, self.heights(point)
        along = xp.clip((offsets * edges).sum(axis=-1) / (edges**2).sum(axis=-1), 0, 1)
        to_edges = xp.linalg.norm(offsets - along[..., None] * edges, axis=-1).min()
        inwards = np.cross(self._normals()[:, None], edges)
        above = ((offsets * inwards).sum(axis=-1) > 0).all(axis=1) & (heights > 0)
        outside = xp.minimum(to_edges, xp.where(above, heights, np.inf).min())
        return xp.where(heights.max() > 0, outside, heights.max())

    def heights(self, point: Any) -> Any:
        """How far a point lies above each face's plane."""
        return ((point[None] - self.vertices[self.faces[:, 0]]) * self._normals()).sum(axis=1)

    def _normals(self) -> np.ndarray:
        a, b, c = np.moveaxis(self.vertices[self.faces], 1, 0)
        normals = np.cross(b - a, c - a)
        return normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), np.finfo(float).tiny)


Collider = Exact | Hull


@functools.lru_cache(maxsize=1024)
def collider_of(shape: Primitive) -> Collider:
    """The shape itself if the solvers have it as a primitive, and otherwise the convex hull of its triangles."""
    if type(shape) in get_args(Exact):
        return shape  # type: ignore[return-value]
    return simple_hull(tessellate(shape).vertices)


def exact_hull(points: NDArray[np.floating]) -> Hull:
    """The convex hull of `points`. Flat or straight ones are first given a little thickness."""
    hull = ConvexHull(_thickened(np.asarray(points, float)))
    a, b, c = np.moveaxis(hull.points[hull.simplices], 1, 0)
    outwards = np.einsum("ij,ij->i", np.cross(b - a, c - a), hull.equations[:, :3]) > 0
    faces = np.where(outwards[:, None], hull.simplices, hull.simplices[:, ::-1])
    used, faces = np.unique(faces, return_inverse=True)
    return Hull(hull.points[used], faces.reshape(-1, 3).astype(np.int32))


def simple_hull(points: NDArray[np.floating]) -> Hull:
    """A hull of at most `MAX_CORNERS` of the points, grown by always adding the one that sticks out most."""
    full = exact_hull(points)
    corners = full.vertices
    size = np.linalg.norm(np.ptp(corners, axis=0))

    # Four corners that are far from lying in one plane.
    chosen = [int(np.argmax(np.linalg.norm(corners - corners.mean(axis=0), axis=1)))]
    rest = corners - corners[chosen[0]]
    for _ in range(3):
        chosen.append(int(np.argmax(np.linalg.norm(rest, axis=1))))
        direction = rest[chosen[-1]] / np.linalg.norm(rest[chosen[-1]])
        rest = rest - np.outer(rest @ direction, direction)

    while len(chosen) < MAX_CORNERS:
        planes = ConvexHull(corners[chosen]).equations
        outside = (corners @ planes[:, :3].T + planes[:, 3]).max(axis=1)
        if outside.max() <= TOLERANCE * size / 2:
            break
        chosen.append(int(np.argmax(outside)))
    return exact_hull(corners[chosen])


def _thickened(points: NDArray[np.float64]) -> NDArray[np.float64]:
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors.T
    widths = np.ptp(centred @ axes.T, axis=0)
    least = 2 * TOLERANCE * widths.max()
    for axis in axes[widths < least / 100]:
        points = np.concatenate([points - least / 2 * axis, points + least / 2 * axis])
    return points
