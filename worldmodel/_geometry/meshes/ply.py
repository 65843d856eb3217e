"""PLY, after Turk's "The PLY Polygon File Format" (1994), with MeshLab's convention for textures.

trimesh's reader refuses a binary file whose faces differ in size, and splits concave faces wrongly.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..._runtime.files import decode
from .parts import Part, SideFiles, triangulated

TYPES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
TYPES |= {"double": "f8", **{np.dtype(code).name: code for code in (*TYPES.values(), "f8", "i8", "u8", "f2")}}
BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
COLOR_NAMES = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"))
UV_NAMES = (("texture_u", "texture_v"), ("u", "v"), ("s", "t"))


class Property(NamedTuple):
    """`length` is the type of a list's length, and `None` for a single value."""

    name: str
    dtype: np.dtype
    length: np.dtype | None = None


class Element(NamedTuple):
    name: str
    rows: int
    properties: list[Property]


Columns = dict[str, np.ndarray]
"""An element's values by property. A list's values are concatenated, with their lengths under "NAME length"."""


def read_ply(content: bytes, side_files: SideFiles) -> list[Part]:
    if not content.startswith(b"ply"):  # a text file that an editor has saved again
        content = decode(content).lstrip().encode()
    end = re.search(rb"[\r\n]\s*end_header[ \t]*(\r\n|\n|\r)", content)
    if not content.startswith(b"ply") or end is None:
        raise ValueError("it has no header, which runs from 'ply' to 'end_header'")
    header = decode(content[: end.start()])
    encoding, elements = _read_header(header)
    tables = _read_body(content[end.end() :], elements, encoding == "ascii")

    vertex, face = tables.get("vertex", {}), tables.get("face", {})
    name = "vertex_index" if "vertex_index" in face else "vertex_indices"
    if f"{name} length" not in face:
        return []
    if (vertices := _stacked(vertex, (("x", "y", "z"),))) is None:
        raise ValueError("its vertices have no x, y and z")
    corners, sizes = face[name].astype(int), face[f"{name} length"]

    def at_corners(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values.take(corners, axis=0, mode="clip")

    uv = face["texcoord"].reshape(-1, 2) if len(face.get("texcoord", ())) == 2 * len(corners) else None
    uv = at_corners(_stacked(vertex, UV_NAMES)) if uv is None else uv
    textures = [side_files.image(file) for file in re.findall(r"(?i)comment\s+TextureFile\s+(.*\S)", header)]
    if uv is not None and textures and all(texture is not None for texture in textures):
        chosen = face.get("texnumber", np.zeros(len(sizes))).clip(0, len(textures) - 1)
        parts = []
        for number, texture in enumerate(textures):
            kept = (chosen == number).repeat(sizes)
            part = triangulated(vertices, corners[kept], sizes[chosen == number], uv=np.nan_to_num(uv[kept]))
            parts.append(part._replace(texture=texture))
        return parts

    colors = at_corners(_colors(vertex))
    if colors is None and (colors := _colors(face)) is not None:
        colors = colors.repeat(sizes, axis=0)
    return [triangulated(vertices, corners, sizes, colors)]


def _read_header(header: str) -> tuple[str, list[Element]]:
    encoding, elements = "ascii", list[Element]()

    def dtype(name: str) -> np.dtype:
        return np.dtype(BYTE_ORDERS[encoding] + TYPES[name])

    for number, line in enumerate(header.splitlines(), start=1):
        try:
            match line.split():
                case ["format", name, *_] if name in BYTE_ORDERS:
                    encoding = name
                case ["element", name, rows] if int(rows) >= 0:
                    elements.append(Element(name, int(rows), []))
                case ["property", "list", length, kind, name] if dtype(length).kind != "f":
                    elements[-1].properties.append(Property(name, dtype(kind), dtype(length)))
                case ["property", kind, name]:
                    elements[-1].properties.append(Property(name, dtype(kind)))
                case ["format" | "element" | "property", *_]:
                    raise ValueError
        except (ValueError, LookupError):
            raise ValueError(f"line {number} is malformed: {line[:80]}") from None
    return encoding, [element for element in elements if element.rows and element.properties]


def _read_body(body: bytes, elements: list[Element], is_text: bool) -> dict[str, Columns]:
    tables, offset = {}, 0
    lines = filter(bytes.strip, body.rstrip(b"\x1a\0").splitlines() if is_text else ())
    for name, rows, properties in elements:
        try:
            if is_text:
                tables[name] = _read_text_element(lines, rows, properties)
            else:
                tables[name], offset = _read_element(body, offset, rows, properties)
        except (ValueError, IndexError, OverflowError) as error:
            raise ValueError(
                f"its data does not hold the {rows:,} {name} rows that its header states ({error})"
            ) from None
    if any(lines) if is_text else body[offset:].strip(b"\0\x1a\r\n "):
        raise ValueError("it holds more data than its header states")
    return tables


def _read_text_element(lines: Iterator[bytes], rows: int, properties: list[Property]) -> Columns:
    """Each line is a row. Numbers past the last property, which MeshLab can write, are ignored."""
    numbers, is_list = array("d"), [each.length is not None for each in properties]
    for line in islice(lines, rows):
        words, used = line.split(), 0
        for has_length in is_list:
            used += 1 + int(words[used]) if has_length else 1
        if len(words) < used:
            raise ValueError("a row is too short")
        numbers.extend(map(float, words[:used]))
    double = np.dtype(float)
    stored = [Property(name, double, None if length is None else double) for name, _, length in properties]
    columns, _ = _read_element(numbers.tobytes(), 0, rows, stored)
    with np.errstate(all="ignore"):
        return columns | {name: columns[name].astype(dtype) for name, dtype, _ in properties}


def _read_element(body: bytes, offset: int, rows: int, properties: list[Property]) -> tuple[Columns, int]:
    """Reads each run of rows whose lists have equal lengths as one structured array. Returns the next offset too."""
    runs, most = [], rows
    while rows:
        layout, lengths = _row_layout(body, offset, properties)
        fitting = max((len(body) - offset) // layout.itemsize, 1)
        run = np.frombuffer(body, layout, min(most, rows, fitting), offset)
        for name in lengths:
            run = run[: np.append(run[name] != run[name][0], True).argmax()]
        runs.append(run)
        offset, rows, most = offset + run.nbytes, rows - len(run), 8 * len(run)
    columns = {name: np.concatenate([run[name].ravel() for run in runs]) for name in layout.names or ()}
    return columns | {name: columns[name].astype(int) for name in lengths}, offset


def _row_layout(body: bytes, offset: int, properties: list[Property]) -> tuple[np.dtype, list[str]]:
    """The type of the row at `offset`, and the names of its fields that are lengths."""
    fields: list[tuple] = []
    for name, dtype, length in properties:
        count = 1
        if length is not None:
            count = int(np.frombuffer(body, length, 1, offset)[0])
            fields.append((f"{name} length", length))
            offset += length.itemsize
        fields.append((name, dtype, (count,)))
        offset += count * dtype.itemsize
    return np.dtype(fields), [field[0] for field in fields if field[0].endswith(" length")]


def _stacked(columns: Columns, spellings: tuple[tuple[str, ...], ...]) -> np.ndarray | None:
    names = next((names for names in spellings if columns.keys() >= set(names)), None)
    return None if names is None else np.column_stack([columns[name] for name in names])


def _colors(columns: Columns) -> np.ndarray | None:
    """From 0 to 1. Files have bytes, 16-bit integers, or floats in either range."""
    if (colors := _stacked(columns, COLOR_NAMES)) is None:
        return None
    brightest = (
        1 if colors.dtype.kind == "f" and colors.max() <= 1.5 else 255 if colors.max() <= 255 else 65535
    )
    return np.nan_to_num(colors / brightest)
