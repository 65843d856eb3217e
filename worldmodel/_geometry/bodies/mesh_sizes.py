"""Refuse a mesh that is too large before it is parsed, which takes many times its file's size in memory."""

import re
from pathlib import Path
from typing import BinaryIO

MAX_TRIANGLES = 10_000_000
MAX_BYTES = 4 * 10**9
BLOCK = 2**20


def check_size(path: Path, kind: str) -> None:
    size = path.stat().st_size
    if size > MAX_BYTES:
        raise ValueError(f"{path} is {size:,} bytes, but a mesh file may be at most {MAX_BYTES:,}")
    if size > MAX_TRIANGLES:  # no face takes less than a byte
        with path.open("rb") as file:
            if (faces := _faces(file, kind, size)) > MAX_TRIANGLES:
                raise wrong_count(path, faces)


def wrong_count(path: Path, triangles: int) -> ValueError:
    return ValueError(f"{path} holds {triangles:,} triangles, but a mesh needs 1 to {MAX_TRIANGLES:,}")


def _faces(file: BinaryIO, kind: str, size: int) -> int:
    """At most the true number. glTF is counted once it is parsed, as only its instances can make it swell."""
    start = file.read(BLOCK)
    if kind == "ply":
        stated = re.search(rb"^element face (\d{1,20})", start, re.MULTILINE)
        return int(stated[1]) if stated else 0
    if kind == "stl" and size == 84 + 50 * (stated_count := int.from_bytes(start[80:84], "little")):
        return stated_count
    mark = {"obj": b"\nf ", "stl": b"endfacet"}.get(kind)
    if mark is None:
        return 0
    return start.count(mark) + sum(block.count(mark) for block in iter(lambda: file.read(BLOCK), b""))
