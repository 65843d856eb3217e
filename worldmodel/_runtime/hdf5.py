"""Nested dicts, lists and tuples of arrays as HDF5 groups and datasets."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import h5py
import numpy as np

FORMAT_VERSION = 1

# HDF5 checks a whole block whenever any of it is read.
BLOCK_BYTES = 2**16

# No key is escaped to this name, so it is free for a dataset that is not part of the tree.
CHECKSUMS = "%checksums"

_SEQUENCES = {"list": list, "tuple": tuple}

MakeDataset = Callable[[h5py.Group, str, tuple[int, ...], np.dtype], h5py.Dataset]


def new_file(path: Path | IO[bytes], version: int = FORMAT_VERSION) -> h5py.File:
    # This version of HDF5's format is the first that has checksums on all of its own structures.
    file = h5py.File(path, "w", libver=("v110", "v110"), locking=False)
    file.attrs["format_version"] = version
    return file


def check_version(version: Any, path: Path, newest: int = FORMAT_VERSION) -> None:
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


def in_checked_blocks(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    """A dataset that HDF5 itself checks as it reads."""
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if not row_bytes:
        return group.create_dataset(name, shape, dtype)
    block = (min(shape[0], max(1, BLOCK_BYTES // row_bytes)), *shape[1:])
    return group.create_dataset(name, shape, dtype, chunks=block, fletcher32=True)


def in_one_piece(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
    """A dataset whose bytes have their place in the file at once, so that they can be written without HDF5."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return group.create_dataset(name, shape, dtype, dcpl=properties, fill_time="never")


def create(group: h5py.Group, tree: Any, rows: int, make: MakeDataset = in_checked_blocks) -> Any:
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
        return {_unescape(name): read(child, leaf) for name, child in node.items() if name != CHECKSUMS}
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
