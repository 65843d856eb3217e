"""What is known about a world before it runs: its convex parts, and the body that each belongs to."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from .formulas.shapes import Hull

# Faces whose unit normals differ by less than this are one face.
COPLANAR = 1e-4

# Each patch of a face with many corners leans this far towards its first corner, which decides between them.
LEAN = 1e-2


class Kind(enum.IntEnum):
    """In a pair, the part of the earlier kind is `a`."""

    SPHERE = enum.auto()
    CAPSULE = enum.auto()
    CYLINDER = enum.auto()
    HULL = enum.auto()
    BOX = enum.auto()


class Part(NamedTuple):
    """A convex piece of a body. A hull has `vertices`, in the part's own frame."""

    body: int
    kind: Kind
    vertices: NDArray[np.floating] | None = None


class Layout:
    """The parts of a world, in order of their kinds.

    Args:
        parts: At least one for each body that can touch anything.
        fixed: For each body, whether it never moves. Two such bodies are not tested against each other.
        floor: Whether there is one.

    Attributes:
        order: Where each part was in the list that was given.
        corners: How many points each part has against the floor.
        hull_box: Half the edges of the box around each part's hull, and `hull_bound` the radius of the ball.
    """

    def __init__(self, parts: Sequence[Part], fixed: Sequence[bool], floor: bool) -> None:
        self.order = np.argsort([part.kind for part in parts], kind="stable")
        parts = [parts[i] for i in self.order]
        self.fixed, self.floor = np.array(fixed, bool), floor
        self.body = np.array([part.body for part in parts])
        self.kind = np.array([part.kind for part in parts])
        self.hulls = [_NO_HULL if part.vertices is None else _hull_of(part.vertices) for part in parts]
        self.hull_box = np.array([np.abs(hull.vertices).max(axis=0) for hull in self.hulls])
        self.hull_bound = np.array([np.linalg.norm(hull.vertices, axis=1).max() for hull in self.hulls])
        counts = {Kind.SPHERE: 1, Kind.CAPSULE: 2, Kind.CYLINDER: 8, Kind.BOX: 8}
        self.corners = np.array(
            [counts.get(part.kind, len(hull.vertices)) for part, hull in zip(parts, self.hulls, strict=True)]
        )


_NO_HULL = Hull(np.zeros((1, 3)), np.zeros((1, 3)), np.zeros((4, 3)))


def _hull_of(vertices: NDArray[np.floating]) -> Hull:
    hull = ConvexHull(vertices)
    outwards = hull.equations[:, :3]
    face_of = (np.linalg.norm(outwards[:, None] - outwards, axis=-1) < COPLANAR).argmax(axis=1)
    normals, patches = [], []
    for face in np.unique(face_of):
        normal, corners = outwards[face], hull.points[np.unique(hull.simplices[face_of == face])]
        spokes = corners - corners.mean(axis=0)
        angles = np.arctan2(spokes @ np.cross(normal, spokes[0]), spokes @ spokes[0])
        corners, spokes, count = corners[np.argsort(angles)], spokes[np.argsort(angles)], len(corners)
        if count <= 4:
            normals.append(normal)
            patches.append(corners[np.arange(4) % count])
            continue
        for first, spoke in enumerate(spokes):
            normals.append(normal + LEAN * spoke / np.linalg.norm(spoke))
            patches.append(_largest_quadrilateral(np.roll(corners, -first, axis=0), normal))
    return Hull(hull.points[hull.vertices], np.array(normals), np.concatenate(patches))


def _largest_quadrilateral(
    corners: NDArray[np.floating], normal: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Within a convex polygon, among those that share its first corner."""
    offsets = corners - corners[0]
    areas = np.cross(offsets[:, None], offsets) @ normal  # of each triangle with the first corner
    third = 2 + np.argmax((areas.max(axis=0) + areas.max(axis=1))[2:-1])
    second, fourth = 1 + areas[1:third, third].argmax(), third + 1 + areas[third, third + 1 :].argmax()
    return corners[np.array([0, second, third, fourth])]
