"""Where each array lies in a shard.

A shard is an HDF5 file, but HDF5 only lays it out. Rows are written and read at their offsets, which is many
times faster, works from any thread or forked process, and turns a full disk into an ordinary OSError.
"""

import io
import math
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from .._runtime import hdf5
from ._manifest import FORMAT_VERSION

CHECKSUM = np.dtype("<u4")


class Mismatch(Exception):
    """The bytes at an offset are not those that belong there."""


class Damaged(ValueError):
    """A shard is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))
        self.finding = f"{path} is damaged ({cause})"

    def __str__(self) -> str:
        return f"{self.finding}: run the same simulate command again to mend it"


@dataclass(frozen=True)
class Column:
    """One array of the record, for all of a shard's episodes. `shape` is that of one episode's row."""

    name: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    row_bytes: int

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> Self:
        offset, shape, dtype = dataset.id.get_offset(), dataset.shape[1:], dataset.dtype
        row_bytes = math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biufc" or (offset is None and row_bytes):
            raise OSError(f"{dataset.name} is not a plain array of numbers")
        return cls(dataset.name, offset or 0, shape, dtype, row_bytes)

    def read(self, descriptor: int, row: int) -> np.ndarray:
        array: Any = np.empty(self.shape, self.dtype)
        offset = self.offset + row * self.row_bytes
        done = os.preadv(descriptor, [array], offset)
        while done < self.row_bytes:  # one call gives 2 GB at most
            if not (count := os.preadv(descriptor, [array.reshape(-1).view(np.uint8)[done:]], offset + done)):
                raise Mismatch(f"it ends within {self.name}")
            done += count
        return array

    def write(self, descriptor: int, row: int, rows: np.ndarray) -> None:
        write_at(descriptor, self.offset + row * self.row_bytes, rows.reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Layout:
    """A shard's arrays, and the table of their checksums.

    Attributes:
        record: The record's structure, with a `Column` in the place of each array.
        places: Each array's column in the table. They are in order of name.
    """

    record: dict[str, Any]
    places: dict[str, int]
    checksums: Column

    @classmethod
    def of(cls, file: h5py.File) -> Self:
        names: list[str] = []
        record = hdf5.read(file, Column.of)
        map_arrays(lambda column: names.append(column.name), record)
        places = {name: place for place, name in enumerate(sorted(names))}
        return cls(record, places, Column.of(file[hdf5.CHECKSUMS]))

    def read(self, descriptor: int, row: int, episode: int, keys: tuple[str, ...] | None = None) -> Any:
        """One episode's record, or these keys of it, checked."""
        expected = self.checksums.read(descriptor, row).tolist()

        def checked(column: Column) -> Any:
            array = column.read(descriptor, row)
            if checksum(array, episode) != expected[self.places[column.name]]:
                raise Mismatch(f"{column.name} of episode {episode:,} does not match its checksum")
            return array if array.ndim else array[()]

        return map_arrays(checked, self.record if keys is None else {key: self.record[key] for key in keys})

    def write(self, descriptor: int, row: int, episodes: range, records: Any) -> None:
        """Put the stacked records of these episodes in their rows, from `row` on."""
        table = np.empty((len(episodes), len(self.places)), CHECKSUM)

        def put(column: Column, rows: np.ndarray) -> None:
            rows = np.ascontiguousarray(rows, column.dtype).reshape(len(episodes), math.prod(column.shape))
            table[:, self.places[column.name]] = list(map(checksum, rows, episodes))
            column.write(descriptor, row, rows)

        map_arrays(put, self.record, records)
        self.checksums.write(descriptor, row, table)


def checksum(array: Any, episode: int) -> int:
    """Starting from the episode's number also catches sound bytes in the wrong place."""
    return zlib.crc32(array, episode)


def lay_out(descriptor: int, like: Any, episodes: range) -> Layout:
    """Make the file a shard with room for these episodes, each shaped `like`."""
    sketch = _Sketch()
    with hdf5.new_file(sketch, FORMAT_VERSION) as file:  # type: ignore[arg-type]
        file.attrs["first_episode"] = episodes.start
        arrays: list[Any] = []
        map_arrays(arrays.append, hdf5.create(file, like, len(episodes), hdf5.in_one_piece))
        hdf5.in_one_piece(file, hdf5.CHECKSUMS, (len(episodes), len(arrays)), CHECKSUM)
    with h5py.File(sketch, "r") as file:
        layout = Layout.of(file)
    os.ftruncate(descriptor, 0)
    for offset, data in sketch.writes:
        write_at(descriptor, offset, memoryview(data))
    os.ftruncate(descriptor, sketch.size)
    return layout


@contextmanager
def opened(path: Path, episodes: range) -> Iterator[h5py.File]:
    """The shard that should hold these episodes. What goes wrong in reading it is reported as damage."""
    size = path.stat().st_size
    try:
        with h5py.File(path, "r", locking=False) as file:
            hdf5.check_version(file.attrs.get("format_version"), path, FORMAT_VERSION)
            if (first := file.attrs["first_episode"]) != episodes.start:
                raise Damaged(path, f"it starts at episode {first:,}, not {episodes.start:,}")
            if (count := len(file["diverged"])) != len(episodes):
                raise Damaged(path, f"it holds {count:,} episodes, not {len(episodes):,}")
            yield file
    except PermissionError:
        raise
    except (OSError, KeyError, IndexError, RuntimeError, Mismatch) as error:
        cut = "truncated file" in str(error) or size < 48  # the length of HDF5's superblock
        raise Damaged(path, f"it is truncated, at {size:,} bytes" if cut else error) from None


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map` for records. It spares a data loader's processes from importing JAX."""
    if type(tree) is dict:
        return {key: map_arrays(function, tree[key], *[other[key] for other in others]) for key in tree}
    if type(tree) in (list, tuple):
        return type(tree)(map_arrays(function, *items) for items in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


class _Sketch(io.RawIOBase):
    """A file in memory that is nearly all holes. HDF5 cannot recover from a failed write, and these never fail."""

    def __init__(self) -> None:
        self.writes: list[tuple[int, bytes]] = []
        self.size = self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self.size = max(self.size, self.seek(len(data), os.SEEK_CUR))
        return len(data)

    def readinto(self, buffer: Any) -> int:
        start, found = self._position, bytearray(len(buffer))
        for offset, data in self.writes:
            low, high = max(start, offset), min(start + len(found), offset + len(data))
            if low < high:
                found[low - start : high - start] = data[low - offset : high - offset]
        memoryview(buffer)[:] = found
        self.seek(len(found), os.SEEK_CUR)
        return len(found)
