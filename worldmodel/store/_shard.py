"""Write, read and verify one shard: an HDF5 file with a contiguous dataset for each array of the record.

h5py creates the datasets and gives their offsets. Rows are then written and read at those offsets, because h5py holds
a global lock, cannot share an open file with forked processes, and is slow to open one for each episode.
"""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from .._runtime import hdf5
from .._runtime.files import AtomicFile, write_at
from ._manifest import FORMAT_VERSION, Manifest, shard_path

CHECKSUM = np.dtype("<u4")


class ChecksumError(Exception):
    """A row is cut short, or does not match its checksum."""


class DamagedShardError(ValueError):
    """A shard is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))
        self.cause = f"{path} is damaged ({cause})"

    def __str__(self) -> str:
        return f"{self.cause}: run the same simulate command again to repair it"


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
                raise ChecksumError(f"it ends within {self.name}")
            done += count
        return array

    def write(self, descriptor: int, row: int, rows: np.ndarray) -> None:
        write_at(descriptor, self.offset + row * self.row_bytes, rows.reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Layout:
    """A shard's arrays, and the table of their checksums.

    Attributes:
        record: The record's structure, with a `Column` in the place of each array.
        checksum_columns: Each array's column in that table, in order of name.
    """

    record: dict[str, Any]
    checksum_columns: dict[str, int]
    checksums: Column

    @classmethod
    def of(cls, file: h5py.File) -> Self:
        names: list[str] = []
        record = hdf5.read(file, Column.of)
        map_arrays(lambda column: names.append(column.name), record)
        checksum_columns = {name: place for place, name in enumerate(sorted(names))}
        return cls(record, checksum_columns, Column.of(file[hdf5.CHECKSUMS]))

    def read(self, descriptor: int, row: int, episode: int, keys: tuple[str, ...] | None = None) -> Any:
        """One episode's record, or these keys of it, checked."""
        expected = self.checksums.read(descriptor, row).tolist()

        def checked(column: Column) -> Any:
            array = column.read(descriptor, row)
            if checksum(array, episode) != expected[self.checksum_columns[column.name]]:
                raise ChecksumError(f"{column.name} of episode {episode:,} does not match its checksum")
            return array if array.ndim else array[()]

        return map_arrays(checked, self.record if keys is None else {key: self.record[key] for key in keys})

    def write(self, descriptor: int, row: int, episodes: range, records: Any) -> None:
        """Put the stacked records of these episodes in their rows, from `row` on."""
        table = np.empty((len(episodes), len(self.checksum_columns)), CHECKSUM)

        def put(column: Column, rows: np.ndarray) -> None:
            rows = np.ascontiguousarray(rows, column.dtype).reshape(len(episodes), math.prod(column.shape))
            table[:, self.checksum_columns[column.name]] = list(map(checksum, rows, episodes))
            column.write(descriptor, row, rows)

        map_arrays(put, self.record, records)
        self.checksums.write(descriptor, row, table)


def checksum(array: Any, episode: int) -> int:
    """CRC-32, seeded with the episode's number so that a valid row in the wrong place fails too."""
    return zlib.crc32(array, episode)


def write_shard(target: AtomicFile, episodes: range, like: Any, batches: Iterable[Any]) -> None:
    """Fill a file with these episodes, from batches of records shaped `like`, as they come."""
    with hdf5.new_file(target, FORMAT_VERSION) as file:
        file.attrs["first_episode"] = episodes.start
        arrays: list[Any] = []
        map_arrays(arrays.append, hdf5.create(file, like, len(episodes), hdf5.contiguous))
        hdf5.contiguous(file, hdf5.CHECKSUMS, (len(episodes), len(arrays)), CHECKSUM)
        layout = Layout.of(file)
    row = 0
    for batch in batches:
        count = len(batch["diverged"])
        layout.write(target.file.fileno(), row, episodes[row : row + count], batch)
        row += count
    assert row == len(episodes)


def find_damage(folder: Path, manifest: Manifest, shard: int, *, thorough: bool) -> str | None:
    """What is wrong with a finished shard. Its length and structure are checked, and its data if `thorough`."""
    path, episodes = shard_path(folder, shard), manifest.episodes_in(shard)
    try:
        with open_shard(path, episodes) as file, path.open("rb", buffering=0) as raw:
            layout = Layout.of(file)
            for row, episode in enumerate(episodes if thorough else ()):
                layout.read(raw.fileno(), row, episode)
    except DamagedShardError as error:
        return error.cause
    return None


@contextmanager
def open_shard(path: Path, episodes: range) -> Iterator[h5py.File]:
    """The shard that should hold these episodes. What goes wrong in reading it is reported as damage."""
    size = path.stat().st_size
    try:
        with hdf5.open_file(path) as file:
            hdf5.check_version(file.attrs.get("format_version"), path, FORMAT_VERSION)
            if (first := file.attrs["first_episode"]) != episodes.start:
                raise DamagedShardError(path, f"it starts at episode {first:,}, not {episodes.start:,}")
            if (count := len(file["diverged"])) != len(episodes):
                raise DamagedShardError(path, f"it holds {count:,} episodes, not {len(episodes):,}")
            yield file
    except PermissionError:
        raise
    except (OSError, KeyError, IndexError, RuntimeError, ChecksumError) as error:
        cut = "truncated file" in str(error) or size < 48  # the length of HDF5's superblock
        raise DamagedShardError(path, f"it is truncated, at {size:,} bytes" if cut else error) from None


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map` for records, so that a data loader's processes need not import JAX."""
    if type(tree) is dict:
        return {key: map_arrays(function, tree[key], *[other[key] for other in others]) for key in tree}
    if type(tree) in (list, tuple):
        return type(tree)(map_arrays(function, *items) for items in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)
