"""The convex shapes that stand in for a mesh in collisions."""

import json
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Mesh, Sphere

from ..._runtime.cache import Cache

CONVEX_PARTS = Cache("convex-parts")

# The cost of a contact grows with these.
MAX_CORNERS = 64
MAX_PARTS = 32

# A hull is good enough once nothing sticks out by more than this share of its diagonal.
TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Hull:
    """A convex polyhedron in its body's frame: corners, and triangles that wind outwards."""

    vertices: NDArray[np.float64]
    faces: NDArray[np.int32]

    def __repr__(self) -> str:
        return f"Hull({len(self.vertices)} vertices)"


Collider = Box | Sphere | Capsule | Cylinder | Hull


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


def convex_parts(mesh: Mesh) -> tuple[Hull, ...]:
    """Hulls whose union follows a concave mesh. CoACD takes a while to find them, so they are cached."""
    try:
        import coacd
    except ImportError as error:
        raise ImportError("concave=True needs CoACD: install worldmodel with its `concave` extra") from error

    settings = {"threshold": 0.05, "max_convex_hull": MAX_PARTS, "seed": 0}
    recipe = repr((version("coacd"), settings)).encode() + mesh.vertices.tobytes() + mesh.faces.tobytes()
    if (stored := CONVEX_PARTS.get(recipe)) is None:
        coacd.set_log_level("error")
        found = coacd.run_coacd(coacd.Mesh(mesh.vertices.astype(float), mesh.faces), **settings)
        stored = json.dumps([vertices.tolist() for vertices, _ in found]).encode()
        CONVEX_PARTS.put(recipe, stored)
    return tuple(simple_hull(np.array(part)) for part in json.loads(stored))


def _thickened(points: NDArray[np.float64]) -> NDArray[np.float64]:
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred).eigenvectors.T
    widths = np.ptp(centred @ axes.T, axis=0)
    least = 2 * TOLERANCE * widths.max()
    for axis in axes[widths < least / 100]:
        points = np.concatenate([points - least / 2 * axis, points + least / 2 * axis])
    return points
