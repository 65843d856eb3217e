"""Reads a mesh file as one `Mesh` in metres, with a warning for each fault that had to be worked around."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import trimesh
from numpy.typing import NDArray

from worldmodel_renderers.shapes import Mesh

from ..._runtime import checks
from ..._runtime.files import decode
from ..._runtime.provenance import note_read
from .dae import read_dae
from .gltf import read_gltf
from .obj import read_obj
from .parts import Part, SideFiles, merged
from .ply import read_ply
from .winding import wind_outwards

MAX_TRIANGLES = 10_000_000
MAX_BYTES = 4 * 10**9
TURN_TO_Z_UP = {"z": np.eye(3), "y": np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])}


def read_stl(content: bytes, side_files: SideFiles) -> list[Part]:
    """trimesh takes a file for binary only if its length is exact, so padding is removed first."""
    if (length := _binary_stl_length(content)) <= len(content) and not content[length + 49 :].strip(b"\0"):
        content = content[:length]
    else:
        content = "\n".join(decode(content).splitlines()).encode()
        if content.lower().count(b"endsolid") * 2 < max(
            len(re.findall(rb"(?im)^\s*(?:end)?solid", content)), 1
        ):
            raise ValueError(
                "it is incomplete: neither as long as a binary header says, nor text with an 'endsolid'"
            )
    scene = trimesh.load_scene(io.BytesIO(content), "stl", process=False)
    return [Part(mesh.vertices, mesh.faces) for mesh in scene.geometry.values()]


READERS = {
    "obj": read_obj,
    "ply": read_ply,
    "stl": read_stl,
    "glb": read_gltf,
    "gltf": read_gltf,
    "dae": read_dae,
}


def read_mesh(path: Path, scale: float, *, up: str, center: bool) -> tuple[Mesh, list[str]]:
    """The mesh, and the warnings for the user."""
    if up not in TURN_TO_Z_UP:
        raise ValueError(f"up must be 'z' or 'y', not {up!r}")
    parts, missing = read_parts(path)
    whole = merged(parts)
    notes = [
        f"{name!r} is missing or unreadable, so a plain colour is used in its place." for name in missing
    ]

    used, faces = np.unique(whole.faces, return_inverse=True)  # unused vertices would enlarge the hull
    vertices, faces = scale * whole.vertices[used].astype(float), faces.reshape(-1, 3)
    if not (np.abs(vertices) < 1e12).all():
        raise ValueError(f"{path} has vertices that are not finite, or are over 1e12 m from the origin")
    vertices = vertices @ TURN_TO_Z_UP[up].T
    if not np.ptp(vertices, axis=0).any():
        raise ValueError(f"{path} has no size: all of its vertices are at one point")
    if center:
        vertices -= (vertices.min(axis=0) + vertices.max(axis=0)) / 2

    outwards = wind_outwards(vertices, faces)
    if outwards is None:
        notes.append("the surface is open, so its volume and inertia are those of its convex hull.")
    elif turned := (outwards != faces).any(axis=1).sum():
        notes.append(f"{turned:,} of its {len(faces):,} faces were inside out, and have been turned round.")
    mesh = Mesh(
        vertices.astype(np.float32),
        (faces if outwards is None else outwards).astype(np.int32),
        closed=outwards is not None,
        colors=None if whole.colors is None else whole.colors[used].clip(0, 1).astype(np.float32),
        uv=None if whole.uv is None else whole.uv[used].astype(np.float32),
        texture=whole.texture,
    )
    return mesh, notes + _frame_warnings(vertices, scale)


def read_parts(path: Path) -> tuple[list[Part], list[str]]:
    """The file's parts in its own frame, and the names of the side files that could not be read."""
    kind = path.suffix[1:].lower()
    if not path.is_file():
        beside = [file.name for file in path.parent.glob("*") if file.suffix[1:].lower() in READERS]
        hint = f" {checks.choices(path.name, sorted(beside)[:20])}" if beside else ""
        raise FileNotFoundError(f"there is no mesh file {path}.{hint}")
    if kind not in READERS:
        raise ValueError(f"{path} is not a kind of mesh file that can be read: use {', '.join(READERS)}")
    _check_size(path, kind)
    note_read([path])

    content, side_files = path.read_bytes(), SideFiles(path)
    if content.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the mesh itself: run `git lfs pull`")
    try:
        with _silenced("trimesh"):
            parts = [part for part in READERS[kind](content, side_files) if len(part.faces)]
    except Exception as error:  # trimesh raises whatever a malformed file happens to cause
        cause = error if isinstance(error, ValueError | OSError | NotImplementedError) else repr(error)
        raise ValueError(f"{path} cannot be read as {kind.upper()}: {cause}") from error
    if not 0 < (triangles := sum(len(part.faces) for part in parts)) <= MAX_TRIANGLES:
        raise _wrong_count(path, triangles)
    if any(part.faces.min() < 0 or part.faces.max() >= len(part.vertices) for part in parts):
        raise ValueError(f"{path} has faces that use vertices which it does not hold")
    return parts, list(dict.fromkeys(side_files.missing))


def _check_size(path: Path, kind: str) -> None:
    """Refuse a mesh that is too large before it is parsed, which takes many times its file's size in memory."""
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"{path} is {size:,} bytes, but a mesh file may be at most {MAX_BYTES:,}")
    if size <= MAX_TRIANGLES:  # no face takes less than a byte
        return
    with path.open("rb") as file:
        start, faces = file.read(2**20), 0  # a lower bound
        if kind == "ply" and (stated := re.search(rb"(?m)^element face (\d{1,20})", start)):
            faces = int(stated[1])
        elif kind == "stl" and (length := _binary_stl_length(start)) <= size:
            faces = (length - 84) // 50
        elif mark := {"obj": b"\nf ", "stl": b"endfacet"}.get(kind):
            faces = start.count(mark) + sum(
                block.count(mark) for block in iter(lambda: file.read(2**20), b"")
            )
    if faces > MAX_TRIANGLES:
        raise _wrong_count(path, faces)


def _binary_stl_length(start: bytes) -> int:
    return 84 + 50 * int.from_bytes(start[80:84], "little")


def _wrong_count(path: Path, triangles: int) -> ValueError:
    return ValueError(f"{path} holds {triangles:,} triangles, but a mesh needs 1 to {MAX_TRIANGLES:,}")


def _frame_warnings(vertices: NDArray[np.float64], scale: float) -> list[str]:
    low, high = vertices.min(axis=0), vertices.max(axis=0)
    size, offset = (high - low).max(), np.linalg.norm(low + high) / 2
    notes = []
    if size >= (10 if scale == 1 else 100):
        notes.append(f"the mesh is {size:.0f} m across. If the file is in millimetres, give scale=0.001.")
    if offset > size:
        notes.append(
            f"the mesh lies {offset:.3g} m from the file's origin, which is the point that a pose places. "
            "Give center=True to move the origin to the mesh's middle."
        )
    return notes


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
