"""Bodies as the models of a BOP data set: PLY files in millimetres, with their sizes and symmetries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes._base import Shape, tessellate, vertex_colors

from ..._geometry.bodies import Body
from ..._geometry.symmetry import Symmetry

MILLIMETRES = 1000  # in a metre
SPHERE_DIRECTIONS = 300  # every direction is then within 9° of one of them


class Models:
    """Body `i` is object `i + 1`. BOP has no scale, so each other size of a body becomes one more object."""

    def __init__(self, bodies: Sequence[Body], colors: np.ndarray, folder: Path) -> None:
        self._bodies, self._colors, self._folder = bodies, colors, folder
        self._ids: dict[tuple[int, float], int] = {}
        self.info: dict[int, dict[str, Any]] = {}
        folder.mkdir(parents=True)
        for index in range(len(bodies)):
            self.id_of(index, 1.0)

    def id_of(self, index: int, scale: float) -> int:
        if (index, scale) not in self._ids:
            number = self._ids[index, scale] = len(self._ids) + 1
            body = self._bodies[index]
            mesh = tessellate(body.shape)
            vertices = mesh.vertices.astype(float) * scale * MILLIMETRES
            own = np.ones_like(vertices) if (own := vertex_colors(mesh)) is None else own
            colors = np.round(255 * own * self._colors[index]).clip(0, 255).astype(np.uint8)
            model = trimesh.Trimesh(vertices, mesh.faces, vertex_colors=colors, process=False)
            model.export(self._folder / f"obj_{number:06}.ply", encoding="ascii", vertex_normal=True)
            self.info[number] = {"name": body.name, **_extent(vertices), **_symmetries(body.shape)}
        return self._ids[index, scale]


def _extent(vertices: np.ndarray) -> dict[str, float]:
    corners = vertices[ConvexHull(vertices, qhull_options="QJ").vertices] if len(vertices) > 100 else vertices
    diameter = max(cdist(corners[i : i + 256], corners).max() for i in range(0, len(corners), 256))
    low, size = vertices.min(axis=0), np.ptp(vertices, axis=0)
    return {
        "diameter": float(diameter),
        **{f"min_{axis}": float(value) for axis, value in zip("xyz", low, strict=True)},
        **{f"size_{axis}": float(value) for axis, value in zip("xyz", size, strict=True)},
    }


def _symmetries(shape: Shape) -> dict[str, list[Any]]:
    """A shape's symmetry as bop_toolkit reads it: a turn about one continuous axis, after one discrete turn.

    That cannot state all the rotations of a sphere. They are approximated by any turn about z, after one that takes
    one of many evenly spread directions to z.
    """
    symmetry = Symmetry.of(shape)
    turns = _turns_to_z() if symmetry.spins == 3 else Rotation.from_quat(symmetry.turns, scalar_first=True)
    matrices = np.tile(np.eye(4), (len(turns), 1, 1))
    matrices[:, :3, :3] = turns.as_matrix().round(12)
    found = {
        "symmetries_continuous": [{"axis": [0, 0, 1], "offset": [0, 0, 0]}] if symmetry.spins else [],
        "symmetries_discrete": matrices[turns.magnitude() > 1e-9].reshape(-1, 16).tolist(),
    }
    return {key: entries for key, entries in found.items() if entries}


def _turns_to_z() -> Rotation:
    """The rotations that take each point of a Fibonacci lattice on the sphere to z."""
    index = np.arange(SPHERE_DIRECTIONS)
    azimuth, polar = index * np.pi * (3 - np.sqrt(5)), np.arccos(1 - (2 * index + 1) / SPHERE_DIRECTIONS)
    return Rotation.from_euler("zy", -np.column_stack([azimuth, polar]))
