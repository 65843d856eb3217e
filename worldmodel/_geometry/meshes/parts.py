"""The parts that a reader finds in a mesh file: how polygons become a part's triangles, and parts one mesh."""

import io
from collections.abc import Sequence
from math import ceil, sqrt
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

import mapbox_earcut
import numpy as np
import trimesh
from PIL import Image

from ..._runtime.provenance import note_read

ATLAS_SIDE = 2048
UNCOLORED = 0.7  # the grey of a part without colours, in a mesh whose other parts have some


class Part(NamedTuple):
    """Triangles with one material. All but `tint` are as in `Mesh`.

    Attributes:
        tint: The material's red, green and blue from 0 to 1, which multiply the other colours.
    """

    vertices: np.ndarray
    faces: np.ndarray
    colors: np.ndarray | None = None
    uv: np.ndarray | None = None
    texture: np.ndarray | None = None
    tint: np.ndarray | None = None


class SideFiles(trimesh.resolvers.FilePathResolver):
    """Finds the materials, textures and buffers that a file names, in its folder or below.

    Attributes:
        missing: The names that were not found, or are not readable images.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.missing: list[str] = []

    def get(self, name: str) -> bytes:
        # Files made on Windows have backslashes, full paths and any letter case.
        written = PureWindowsPath(unquote(name.strip()))
        alike = [
            file.name for file in Path(self.parent).iterdir() if file.name.lower() == written.name.lower()
        ]
        for candidate in (name, written.as_posix(), *alike):
            try:
                content = super().get(candidate)
            except (OSError, ValueError):
                continue
            # The two places in which trimesh looks.
            note_read(
                Path(self.parent, each) for each in (candidate.strip().lstrip("/"), Path(candidate).name)
            )
            return content
        self.missing.append(name)
        raise FileNotFoundError(f"it needs {name!r}, which is missing")

    def image(self, name: str) -> np.ndarray | None:
        try:
            return np.asarray(Image.open(io.BytesIO(self.get(name))).convert("RGB"))
        except OSError:
            self.missing.append(name)
            return None


def triangulated(
    vertices: np.ndarray,
    corners: np.ndarray,
    sizes: np.ndarray,
    colors: np.ndarray | None = None,
    uv: np.ndarray | None = None,
) -> Part:
    """A part from polygons, which may be concave.

    Args:
        vertices: Their positions.
        corners: The vertex at each corner of each polygon, concatenated.
        sizes: How many corners each polygon has. One with fewer than three is left out.
        colors, uv: A row for each corner. A vertex is repeated where its corners differ.
    """
    if len(wrong := corners[(corners < 0) | (corners >= len(vertices))]):
        raise ValueError(
            f"a face uses the vertex at index {wrong[0]}, but there are {len(vertices):,} vertices"
        )
    starts = np.cumsum(sizes) - sizes
    triangles = [np.empty((0, 3), int)]
    for size in np.unique(sizes[sizes >= 3]):
        polygons = starts[sizes == size, None] + np.arange(size)
        triangles.append(polygons if size == 3 else _triangles(polygons, vertices[corners[polygons]]))

    _, first, index = np.unique(corners, return_index=True, return_inverse=True)
    values = [value for value in (colors, uv) if value is not None]
    if any((value != value[first][index]).any() for value in values):
        _, first, index = np.unique(np.column_stack([corners, *values]), True, True, axis=0)
    colors, uv = (None if value is None else value[first] for value in (colors, uv))
    return Part(vertices[corners[first]], index.ravel()[np.concatenate(triangles)], colors, uv)


def _triangles(polygons: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A fan for each convex polygon, and ear clipping for the rest. All have the same number of corners."""
    points = points - points[:, :1]
    edges = np.roll(points, -1, axis=1) - points
    normals = np.cross(points, edges).sum(axis=1)  # Newell's method
    bends = np.einsum("pci,pi->pc", np.cross(edges, np.roll(edges, -1, axis=1)), normals)
    concave = (bends < 0).any(axis=1)
    if polygons.shape[1] > 4:  # a repeated corner could hide a reflex angle
        concave |= ~edges.any(axis=2).all(axis=1) & normals.any(axis=1)
    fan = [(0, k, k + 1) for k in range(1, polygons.shape[1] - 1)]
    clipped = (
        polygons[index, _clip_ears(points[index], normals[index])] for index in np.flatnonzero(concave)
    )
    return np.concatenate([polygons[~concave][:, fan].reshape(-1, 3), *clipped])


def _clip_ears(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    axis = np.abs(normal).argmax()
    flat = np.delete(points, axis, axis=1) / np.abs(points).max()
    # earcut drops a corner that is in line with its neighbours, which would leave a crack beside the next face.
    flat = np.ascontiguousarray(flat + 1e-9 * np.sin(1e3 * flat @ [(1, 2**0.5), (3**0.5, 1)]))
    triangles = mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
    a, b, c = points[triangles.T]
    return triangles if np.cross(b - a, c - a).sum(axis=0) @ normal >= 0 else triangles[:, ::-1]


def wrapped(part: Part, axis: int, mirrored: bool) -> Part:
    """Emulate a texture that is mirrored or clamped along u (0) or v (1) with one that repeats."""
    if part.uv is None or part.texture is None or (part.uv[:, axis] == part.uv[:, axis].clip(0, 1)).all():
        return part
    uv, texture, size = part.uv.copy(), part.texture[::-1], part.texture.shape[1 - axis]
    low, high = (
        (0, 2) if mirrored else (min(uv[:, axis].min(), 0) - 1 / size, max(uv[:, axis].max(), 1) + 1 / size)
    )
    count = round(min((high - low) * size, max(4 * size, ATLAS_SIDE)))
    at = low + (high - low) * (np.arange(count) + 0.5) / count
    texels = ((1 - abs(1 - at) if mirrored else at) * size).clip(0, size - 1).astype(int)
    uv[:, axis] = (uv[:, axis] - low) / (high - low)
    return part._replace(uv=uv, texture=texture.take(texels, 1 - axis)[::-1])


def merged(parts: Sequence[Part]) -> Part:
    """One part, with no tint. Several textures become one atlas."""
    starts = np.cumsum([0] + [len(part.vertices) for part in parts])
    faces = np.concatenate([part.faces + start for part, start in zip(parts, starts, strict=False)])
    whole = Part(np.concatenate([part.vertices for part in parts]), faces)
    if all(p.colors is None and p.texture is None and (p.tint is None or (p.tint == 1).all()) for p in parts):
        return whole

    parts = [_with_tint_applied(part) for part in parts]
    if any(part.colors is not None for part in parts):
        colors = [np.ones_like(part.vertices) if part.colors is None else part.colors for part in parts]
        whole = whole._replace(colors=np.concatenate(colors))
    if any(part.texture is not None for part in parts):
        uv, texture = (parts[0].uv, parts[0].texture) if len(parts) == 1 else _atlas(parts)
        whole = whole._replace(uv=uv, texture=texture)
    return whole


def _with_tint_applied(part: Part) -> Part:
    tint = np.ones(3) if part.tint is None else part.tint.clip(0, 1)
    if part.texture is not None:
        return part._replace(texture=(part.texture * tint.astype(np.float32)).round().astype(np.uint8))
    if part.colors is not None:
        return part._replace(colors=part.colors * tint)
    return part._replace(colors=np.full(part.vertices.shape, UNCOLORED if part.tint is None else tint))


def _atlas(parts: Sequence[Part]) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates in one texture that has a square cell for each part, and that texture."""
    columns = ceil(sqrt(len(parts)))
    side = max(4, ATLAS_SIDE // columns)
    atlas = np.zeros((columns * side, columns * side, 3), np.uint8)
    coordinates = []
    for index, part in enumerate(parts):
        row, column = divmod(index, columns)
        cell, uv = _cell(part, side - 2)
        # A border of one texel keeps the next cell from bleeding in. Rows count up from the bottom, like v.
        place = atlas[::-1][row * side : (row + 1) * side, column * side : (column + 1) * side]
        place[:] = np.pad(cell[::-1], ((1, 1), (1, 1), (0, 0)), mode="edge")
        coordinates.append((uv * (side - 2) + 1 + np.array([column, row]) * side) / len(atlas))
    return np.concatenate(coordinates), atlas


def _cell(part: Part, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A square image and coordinates within it. A texture that repeats is tiled, and a missing one is white."""
    if part.uv is None or part.texture is None:
        return np.full((side, side, 3), 255, np.uint8), np.full((len(part.vertices), 2), 0.5)
    low = np.floor(part.uv.min(axis=0))
    repeats = np.maximum(np.ceil(part.uv.max(axis=0)) - low, 1)
    across, down = np.minimum(repeats, side).astype(int).tolist()
    tile = Image.fromarray(part.texture).resize((ceil(side / across), ceil(side / down)))
    cell = Image.fromarray(np.tile(np.asarray(tile), (down, across, 1))).resize((side, side))
    return np.asarray(cell), (part.uv - low) / repeats
