"""Read a mesh file as people really have them, and say what had to be made up."""

import codecs
import io
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

import numpy as np
import trimesh
from numpy.typing import NDArray

from worldmodel_renderers.shapes import Mesh

from ..._runtime import checks
from .mesh_colors import merged_colors
from .mesh_sizes import MAX_TRIANGLES, check_size, wrong_count
from .winding import wind_outwards

FORMATS = ("obj", "ply", "stl", "glb", "gltf")
TURN_TO_Z_UP = {"z": np.eye(3), "y": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])}


def read_mesh(path: Path, scale: float, *, up: str, center: bool) -> tuple[Mesh, list[str]]:
    """The file's triangles as one mesh in metres, and remarks for the user on any fallback."""
    if up not in TURN_TO_Z_UP:
        raise ValueError(f"up must be 'z' or 'y', not {up!r}")
    parts, missing = _read_parts(path)
    remarks = [f"{name!r} is missing, so a plain colour is used in its place." for name in missing]

    starts = np.cumsum([0] + [len(part.vertices) for part in parts])
    faces = np.concatenate([part.faces + start for part, start in zip(parts, starts, strict=False)])
    vertices = np.concatenate([part.vertices for part in parts])
    used, faces = np.unique(faces, return_inverse=True)  # stray vertices would swell the hull
    if not np.isfinite(vertices[used]).all():
        raise ValueError(f"{path} has vertices that are not finite")
    vertices, faces = scale * vertices[used] @ TURN_TO_Z_UP[up].T, faces.reshape(-1, 3)
    if not np.ptp(vertices, axis=0).any():
        raise ValueError(f"{path} has no size: all of its vertices are at one point")
    if center:
        vertices -= (vertices.min(axis=0) + vertices.max(axis=0)) / 2

    outwards = wind_outwards(vertices, faces)
    if outwards is None:
        remarks.append("the surface is open, so its volume and inertia are those of its convex hull.")
    elif turned := (outwards != faces).any(axis=1).sum():
        remarks.append(f"{turned:,} of its {len(faces):,} faces were inside out, and have been turned round.")
    mesh = Mesh(
        vertices.astype(np.float32),
        (faces if outwards is None else outwards).astype(np.int32),
        outwards is not None,
        *merged_colors(parts, used),
    )
    return mesh, remarks + _remarks_on_frame(vertices, scale)


def _read_parts(path: Path) -> tuple[list[trimesh.Trimesh], list[str]]:
    """Every instance of a mesh in the file, in place, and the names of side files that were not found."""
    kind = path.suffix[1:].lower()
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if file.suffix[1:].lower() in FORMATS]
        hint = f" {checks.choices(path.name, sorted(beside)[:20])}" if beside else ""
        raise FileNotFoundError(f"there is no mesh file {path}.{hint}")
    if kind not in FORMATS:
        raise ValueError(f"{path} is not a kind of mesh file that can be read: use {', '.join(FORMATS)}")
    check_size(path, kind)

    side_files = _SideFiles(path)
    try:
        with _silenced("trimesh"):
            content = io.BytesIO(_as_utf8(path.read_bytes(), kind))
            scene = trimesh.load_scene(content, kind, resolver=side_files, process=False)
    except Exception as error:  # trimesh's parsers raise whatever they trip over
        cause = f"it needs {side_files.missing[0]!r}, which is missing" if side_files.missing else repr(error)
        raise ValueError(f"{path} cannot be read as {kind.upper()}: {cause}") from error

    placed = [
        (scene.geometry[name], matrix) for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry)
    ]
    placed = [
        (part, matrix) for part, matrix in placed if isinstance(part, trimesh.Trimesh) and len(part.faces)
    ]
    triangles = sum(len(part.faces) for part, _ in placed)
    if not 0 < triangles <= MAX_TRIANGLES:
        raise wrong_count(path, triangles)
    if any(part.faces.min() < 0 or part.faces.max() >= len(part.vertices) for part, _ in placed):
        raise ValueError(f"{path} has faces that name vertices which it does not hold")
    return [part.copy().apply_transform(matrix) for part, matrix in placed], side_files.missing


def _as_utf8(content: bytes, kind: str) -> bytes:
    """Text as Windows tools save it, in the one encoding that trimesh reads."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16").encode()
    content = content.removeprefix(codecs.BOM_UTF8)
    if kind in ("obj", "mtl"):
        content = content if b"\n" in content else content.replace(b"\r", b"\n")
        try:
            content.decode()
        except UnicodeDecodeError:
            return content.decode("latin-1").encode()
    return content


class _SideFiles(trimesh.resolvers.FilePathResolver):
    """Finds the materials and textures that a file names, and notes those that it cannot find."""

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
            return _as_utf8(content, "mtl") if written.suffix.lower() == ".mtl" else content
        if name not in self.missing:
            self.missing.append(name)
        raise FileNotFoundError(name)


def _remarks_on_frame(vertices: NDArray[np.float64], scale: float) -> list[str]:
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    size, offset = (high - low).max(), np.linalg.norm(low + high) / 2
    remarks = []
    if size >= (10 if scale == 1 else 100):
        remarks.append(f"the mesh is {size:.0f} m across. If the file is in millimetres, give scale=0.001.")
    if offset > size:
        remarks.append(
            f"the mesh lies {offset:.3g} m from the file's origin, which is the point that a pose places. "
            "Give center=True to move the origin to the mesh's middle."
        )
    return remarks


@contextmanager
def _silenced(logger: str) -> Iterator[None]:
    """trimesh logs a traceback for a missing texture, which we report in one line."""
    log = logging.getLogger(logger)
    level = log.level
    log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)
