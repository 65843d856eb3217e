"""Bodies as the models of a BOP data set: PLY files in millimetres, with their sizes and symmetries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from scipy.spatial import ConvexHull
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from worldmodel_renderers._geometry import tessellate
from worldmodel_renderers.shapes import Box, Mesh, Shape, Sphere

from ..._geometry.bodies import Body

MILLIMETRES = 1000  # in a metre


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
            colors = np.round(255 * _vertex_colors(mesh) * self._colors[index]).clip(0, 255).astype(np.uint8)
            model = trimesh.Trimesh(vertices, mesh.faces, vertex_colors=colors, process=False)
            model.export(self._folder / f"obj_{number:06}.ply", encoding="ascii", vertex_normal=True)
            self.info[number] = {"name": body.name, **_extent(vertices), **_symmetries(body.shape)}
        return self._ids[index, scale]


def _vertex_colors(mesh: Mesh) -> np.ndarray:
    colors = np.ones((len(mesh.vertices), 3)) if mesh.colors is None else mesh.colors
    if mesh.texture is None or mesh.uv is None:
        return colors
    height, width, _ = mesh.texture.shape
    rows, columns = np.floor([(1 - mesh.uv[:, 1]) * height, mesh.uv[:, 0] * width]).astype(int)
    return colors * mesh.texture[rows % height, columns % width] / 255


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
    """Those of a primitive. A mesh is taken to have none."""

    def about(*axes: Sequence[int]) -> list[dict[str, Any]]:
        return [{"axis": list(axis), "offset": [0, 0, 0]} for axis in axes]

    def flat(turn: np.ndarray) -> list[float]:
        matrix = np.eye(4)
        matrix[:3, :3] = turn
        return matrix.ravel().tolist()

    match shape:
        case Mesh():
            return {}
        case Sphere():
            return {"symmetries_continuous": about((1, 0, 0), (0, 1, 0), (0, 0, 1))}
        case Box(size):
            turns = Rotation.create_group("O").as_matrix().round()
            kept = [turn for turn in turns if np.allclose(abs(turn) @ size, size) and turn.trace() < 3]
            return {"symmetries_discrete": [flat(turn) for turn in kept]}
    return {"symmetries_continuous": about((0, 0, 1)), "symmetries_discrete": [flat(np.diag([1, -1, -1]))]}
