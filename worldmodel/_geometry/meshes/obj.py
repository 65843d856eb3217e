"""Wavefront OBJ and MTL, after appendix B1 of the Advanced Visualizer manual.

trimesh's reader loses objects whose indices are relative, and splits concave faces wrongly.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ..._runtime.files import decode
from .parts import Part, SideFiles, triangulated, wrapped

# The options that may come before a texture's file name. Each has one word, or up to three numbers.
MAP_OPTION = re.compile(r"-(\w+)\s+((?:[-+.\d][-+.\deE]*\s+){1,3}|\S+\s+)")


@dataclass
class Material:
    tint: np.ndarray | None = None
    texture: str | None = None
    options: dict[str, list[str]] = field(default_factory=dict)


def read_obj(content: bytes, side_files: SideFiles) -> list[Part]:
    """A part for each material."""
    vertices, colors, uv = array("d"), array("d"), array("d")
    # For each material: the corners' vertices, their texture coordinates, and the polygons' sizes.
    groups = defaultdict[str, tuple[array, array, array]](lambda: (array("q"), array("q"), array("q")))
    libraries: list[str] = []
    material, colored = "", False
    for number, keyword, rest in _statements(content):
        words = rest.partition("#")[0].split()
        try:
            if keyword == "v":
                x, y, z, *extra = map(float, words)
                vertices.extend((x, y, z))
                colors.extend(extra[:3] if len(extra) >= 3 else (np.nan,) * 3)
                colored |= len(extra) >= 3
            elif keyword == "vt":
                uv.extend(map(float, (words[0], words[1] if words[1:] else 0)))
            elif keyword == "f":
                corners, corner_uv, sizes = groups[material]
                sizes.append(len(words))
                for word in words:
                    vertex, _, others = word.partition("/")
                    coordinate = others.partition("/")[0]
                    corners.append(_index(vertex, len(vertices) // 3))
                    corner_uv.append(_index(coordinate, len(uv) // 2) if coordinate else -1)
            elif keyword == "usemtl":
                material = _name(rest)
            elif keyword == "mtllib":
                libraries += re.split(r"(?i)(?<=\.mtl)\s+", _name(rest))
            elif keyword == "surf":
                raise NotImplementedError(f"line {number} has a free-form surface: export it as polygons")
        except (ValueError, IndexError, OverflowError):
            raise ValueError(f"line {number} is malformed: {keyword} {rest[:80]}") from None

    materials: dict[str, Material] = {}
    for library in dict.fromkeys(libraries):
        with suppress(FileNotFoundError):
            materials |= _read_mtl(side_files.get(library), library)
    rgb = _vertex_colors(colors) if colored else None
    tables = np.reshape(vertices, (-1, 3)), rgb, np.reshape(uv, (-1, 2))
    return [
        _part(*tables, group, materials.get(name, Material()), side_files) for name, group in groups.items()
    ]


def _statements(content: bytes) -> Iterator[tuple[int, str, str]]:
    """Each statement's line number, its keyword in lower case, and the rest of it."""
    continued = ""
    for number, line in enumerate(decode(content).splitlines(), start=1):
        line = continued + line.strip("\ufeff\x1a \t")
        continued = line[:-1] + " " if line.endswith("\\") and "#" not in line else ""
        if not continued and (words := line.split(maxsplit=1)):
            yield number, words[0].lower(), words[-1] if words[1:] else ""


def _name(text: str) -> str:
    """A name may hold spaces and '#', as in 'Material #25', so only a '#' between spaces starts a comment."""
    return " ".join(re.split(r"\s#(?:\s|$)", text)[0].split()).strip('"')


def _index(word: str, defined: int) -> int:
    """Indices count from 1, and negative ones count back from the last that was defined so far."""
    index = int(word)
    return index - 1 if index >= 0 else defined + index


def _vertex_colors(numbers: array) -> np.ndarray:
    """A common extension, from 0 to 1 or from 0 to 255. A vertex without one is white."""
    colors = np.reshape(numbers, (-1, 3))
    return np.nan_to_num(colors / (255 if (colors > 1.5).any() else 1), nan=1)


def _read_mtl(content: bytes, name: str) -> dict[str, Material]:
    materials, material = {}, Material()
    for number, keyword, rest in _statements(content):
        if keyword == "newmtl":
            material = materials[_name(rest)] = Material()
        elif keyword == "kd" and not rest.startswith(("spectral", "xyz")):
            try:
                material.tint = np.broadcast_to(np.array(rest.partition("#")[0].split()[:3], float), 3)
            except ValueError:
                raise ValueError(f"line {number} of {name} is malformed: Kd {rest[:80]}") from None
        elif keyword == "map_kd" and rest:
            while option := MAP_OPTION.match(rest):
                material.options[option[1]], rest = option[2].split(), rest[option.end() :]
            material.texture = _name(rest)
    return materials


def _part(
    vertices: np.ndarray,
    colors: np.ndarray | None,
    uv: np.ndarray,
    group: tuple[array, array, array],
    material: Material,
    side_files: SideFiles,
) -> Part:
    corners, corner_uv, sizes = map(np.asarray, group)
    colors = None if colors is None else colors.take(corners, axis=0, mode="clip")
    texture = side_files.image(material.texture) if material.texture else None
    if texture is None or (corner_uv < 0).all():
        return triangulated(vertices, corners, sizes, colors)._replace(tint=material.tint)
    if corner_uv.max() >= len(uv):
        raise ValueError(f"a face uses texture coordinate {corner_uv.max() + 1}, but there are {len(uv):,}")

    scale, offset = (
        np.array([*material.options.get(option, ()), default, default][:2], float)
        for option, default in (("s", 1), ("o", 0))
    )
    part = triangulated(
        vertices, corners, sizes, colors, np.nan_to_num(uv[corner_uv.clip(0)] * scale + offset)
    )
    part = part._replace(texture=texture, tint=material.tint)
    if material.options.get("clamp") == ["on"]:
        part = wrapped(wrapped(part, 0, mirrored=False), 1, mirrored=False)
    return part
