"""Nested dicts, lists and tuples of arrays as HDF5 groups and datasets."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np

from .files import AtomicFile, write_at

# HDF5 checks a whole chunk whenever any of it is read.
CHUNK_BYTES = 2**16

# No key is escaped to these names, so they are free for datasets that are not part of the tree.
CHECKSUMS, CHUNK_INDEX = "%checksums", "%index"

_SEQUENCES = {"list": list, "tuple": tuple}

MakeDataset = Callable[[h5py.Group, str, tuple[int, ...], np.dtype], h5py.Dataset]


class NewFile(h5py.File):
    """A file whose failed writes are reported only when asked for."""

    def __init__(self, raw: "_DeferredErrors") -> None:
        # This version of HDF5's format is the first that has checksums on all of its own structures.
        super().__init__(raw, "w", libver=("v110", "v110"))
        self._raw = raw

    def raise_write_error(self) -> None:
        if self._raw.error:
            raise self._raw.error


@contextmanager
def new_file(target: AtomicFile, version: int) -> Iterator[NewFile]:
    raw = _DeferredErrors(target.file.fileno(), "r+", closefd=False)
    try:
        with raw, NewFile(raw) as file:
            file.attrs["format_version"] = version
            yield file
    finally:
        if raw.error:  # it is the cause of any error that HDF5 met in reading back what it had written
            raise raw.error


@contextmanager
def open_file(path: Path) -> Iterator[h5py.File]:
    """Given a path, HDF5 locks the file, and refuses one that this process has open with other options."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


class _DeferredErrors(io.FileIO):
    """Holds back a failed write, as on a full disk, because HDF5 cannot close a file after one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            write_at(self.fileno(), self.tell(), memoryview(data))
        except OSError as error:
            self.error = error
        self.seek(len(data), io.SEEK_CUR)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return 0


def check_version(version: Any, path: Path, newest: int) -> None:
    if version is None:
        raise ValueError(f"{path} has no format version, so worldmodel did not write it")
    if version not in range(1, newest + 1):
        raise ValueError(
            f"{path} has format version {version}, but this worldmodel reads {newest}: upgrade it"
        )


def check_storable(tree: Any, path: str = "record") -> None:
    """Refuse what could not be read back as it was without running code."""
    if type(tree) is dict and all(isinstance(key, str) for key in tree):
        for key, value in tree.items():
            check_storable(value, f"{path}[{key!r}]")
    elif type(tree) in _SEQUENCES.values():
        for index, value in enumerate(tree):
            check_storable(value, f"{path}[{index}]")
    elif tree is not None and getattr(getattr(tree, "dtype", None), "kind", "?") not in "biufc":
        found = getattr(tree, "dtype", type(tree).__name__)
        raise ValueError(
            f"{path} is a {found}, but only arrays of numbers, in dicts, lists and tuples, can be stored"
        )


def chunked(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    """A dataset with Fletcher-32 checksums, which HDF5 verifies as it reads."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if not row_bytes:
        return group.create_dataset(name, shape, dtype)
    chunk = (min(shape[0], max(1, CHUNK_BYTES // row_bytes)), *shape[1:])
    return group.create_dataset(name, shape, dtype, chunks=chunk, fletcher32=True)


def contiguous(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    """A dataset that is allocated at once and not filled, so that rows can be written at their offsets."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return group.create_dataset(name, shape, dtype, dcpl=properties, fill_time="never")


def create(group: h5py.Group, tree: Any, rows: int, make: MakeDataset = chunked) -> Any:
    """Datasets for `rows` items shaped like `tree`, in the same structure."""
    if isinstance(tree, dict):
        return {key: _create_node(group, _escape(key), value, rows, make) for key, value in tree.items()}
    group.attrs["kind"] = type(tree).__name__
    return type(tree)(_create_node(group, str(index), value, rows, make) for index, value in enumerate(tree))


def read(node: h5py.Group | h5py.Dataset, leaf: Callable[[h5py.Dataset], Any]) -> Any:
    """The structure that `create` was given, with `leaf(dataset)` in the place of each array."""
    if isinstance(node, h5py.Dataset):
        if node.is_virtual or node.external:
            raise ValueError(f"{node.name} points into another file")
        return leaf(node)
    if any(not isinstance(node.get(name, getlink=True), h5py.HardLink) for name in node):
        raise ValueError(f"{node.name} holds a link to somewhere else")
    kind = node.attrs.get("kind", "dict")
    if kind == "dict":
        names = [name for name in node if name not in (CHECKSUMS, CHUNK_INDEX)]
        return {_unescape(name): read(node[name], leaf) for name in names}
    return (
        None
        if kind == "none"
        else _SEQUENCES[kind](read(node[str(index)], leaf) for index in range(len(node)))
    )


def _create_node(group: h5py.Group, name: str, tree: Any, rows: int, make: MakeDataset) -> Any:
    if tree is None:
        group.create_group(name).attrs["kind"] = "none"
        return None
    if isinstance(tree, dict | list | tuple):
        return create(group.create_group(name), tree, rows, make)
    return make(group, name, (rows, *tree.shape), np.dtype(tree.dtype))


def _escape(key: str) -> str:
    """A name that HDF5 takes as one plain link, whatever the user called it."""
    return re.sub(r"[%/\0]|^\.$", lambda match: f"%{ord(match[0]):02X}", key) or "%"


def _unescape(name: str) -> str:
    return "" if name == "%" else unquote(name)
