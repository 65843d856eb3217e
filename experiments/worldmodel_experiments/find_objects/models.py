"""What the search needs to know of a mesh, worked out once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import ndimage
from scipy.spatial import ConvexHull, KDTree
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

import worldmodel as wm

from .drawing import draw
from .geometry import Cloud, dot, matrices, moved
from .voting import PairTable, pair_table

# Lengths are fractions of the object's diameter, here and throughout the search.
SPACING = 0.06  # of the points that vote
GRID = 0.025  # of the table of nearest points
REACH = 0.12  # the farthest that a point is pulled to the surface
TOLERANCE = 0.1  # a pose that is off by less is correct


@dataclass(frozen=True)
class Model:
    """An object to find, in its body's frame.

    Attributes:
        symmetric: Poses at which it fills the same space count as one.
        center: Of its bounds.
        radius: Of a ball about `center` that holds it.
        surface: Dense points of all that can be seen from outside.
        sparse: Fewer of them, in random order.
        nearest: (6, X, Y, Z) the nearest point of `surface` that faces each `side`, on a grid from `corner`.
        resting: (n, 3) which way is up, for each way in which it can lie on a table.
    """

    body: wm.Body
    symmetric: bool
    colored: bool
    vertices: np.ndarray
    center: np.ndarray
    radius: float
    diameter: float
    surface: Cloud
    sparse: Cloud
    nearest: np.ndarray
    corner: np.ndarray
    resting: np.ndarray
    pairs: PairTable

    @classmethod
    def of(cls, body: wm.Body, symmetric: bool = False) -> Self:
        """From a body that `Body.mesh` made."""
        vertices = np.array(body.shape.vertices, float)  # type: ignore[union-attr]
        colored = any(getattr(body.shape, name) is not None for name in ("colors", "texture"))
        center = (vertices.min(axis=0) + vertices.max(axis=0)) / 2
        radius = np.linalg.norm(vertices - center, axis=1).max()
        extremes = np.unique([(vertices @ way).argmax() for way in _directions(1000)])
        diameter = pdist(vertices[extremes]).max()

        seen = _seen_from_all_sides(body, center, radius)
        surface, sparse = seen.thinned(0.02 * diameter), seen.thinned(SPACING * diameter)
        sparse = sparse.take(np.random.default_rng(0).permutation(len(sparse.points)))
        corner = vertices.min(axis=0) - REACH * diameter
        nearest = _nearest(surface, corner, 2 * (center - corner), GRID * diameter)
        resting = resting_directions(vertices[extremes], np.array(body.center_of_mass))
        pairs = pair_table(sparse, SPACING * diameter, diameter)
        return cls(
            body, symmetric, colored, vertices, center, radius, diameter,
            surface, sparse, nearest, corner, resting, pairs,
        )  # fmt: skip

    def errors(self, poses: np.ndarray, reference: np.ndarray, most: int | None = None) -> np.ndarray:
        """The mean distance of its vertices from where `reference` has them, or from the nearest if symmetric.

        These are the benchmark's ADD and ADD-S. `most` makes do with about so many vertices.
        """
        vertices = self.vertices[:: len(self.vertices) // most + 1] if most else self.vertices
        there = moved(np.linalg.inv(poses) @ reference, vertices)
        if self.symmetric:
            return KDTree(self.vertices).query(there)[0].mean(axis=-1)
        return np.linalg.norm(there - vertices, axis=-1).mean(axis=-1)


def resting_directions(vertices: np.ndarray, center_of_mass: np.ndarray) -> np.ndarray:
    """Up in a body's frame, wherever a tilt of a few degrees would raise its centre of mass. Lowest first."""
    planes = ConvexHull(vertices - center_of_mass, qhull_options="QJ").equations
    planes = planes[np.argsort(-planes[:, 3])]
    ups = -planes[:, :3]
    has_lower_neighbour = np.tril(ups @ ups.T > np.cos(np.radians(6)), -1).any(axis=1)
    # It stands on a face only if its centre of mass is over that face.
    feet = planes[:, 3:] * ups
    stands = (feet @ planes[:, :3].T + planes[:, 3] < -0.002 * planes[:, 3:]).all(axis=1)
    return ups[stands & ~has_lower_neighbour] if stands.any() else ups[:1]


def _directions(count: int) -> np.ndarray:
    """Evenly spread, along a spiral."""
    z, angle = np.linspace(-1, 1, count), np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z])


def _seen_from_all_sides(body: wm.Body, center: np.ndarray, radius: float) -> Cloud:
    """Rendering leaves out a mesh's inner faces, and gives outward normals however it is wound."""
    turns = Rotation.create_group("I").as_matrix()[::2]
    poses = matrices(turns, np.array([0, 0, 4 * radius]) - turns @ center)
    camera = wm.Camera(80, 80, 150, 150, 39.5, 39.5, near=radius, far=8 * radius)
    (which, _, _), seen = draw(body, camera, poses)
    back = turns[which].mT
    points = dot(back, (seen.points - poses[which, :3, 3])[:, None])
    return Cloud(points, dot(back, seen.normals[:, None]), seen.colors)


def _nearest(surface: Cloud, corner: np.ndarray, size: np.ndarray, step: float) -> np.ndarray:
    cells = ((surface.points - corner) / step).astype(int)
    grids = np.full((6, *np.ceil(size / step).astype(int)), -1, np.int32)
    for grid, facing in zip(grids, np.hstack([surface.normals, -surface.normals]).T, strict=True):
        (chosen,) = np.nonzero(facing >= min(0.25, facing.max()))
        grid[tuple(cells[chosen].T)] = chosen
        grid[...] = grid[tuple(ndimage.distance_transform_edt(grid < 0, None, False, True))]
    return grids
