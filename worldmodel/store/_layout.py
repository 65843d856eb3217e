"""Where a shard's arrays are in its file, and how to read one episode's, checked, without h5py.

h5py holds a global lock, cannot share an open file with forked processes, and is slow to open one for each episode.
So it is asked once where the small arrays and two tables are. Those are at the same offsets in every shard of a data
set that has the same number of episodes, and one of the tables gives the offsets of the compressed chunks.
"""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import h5py
import numpy as np
from isal import isal_zlib

from .._runtime import hdf5
from .._runtime.files import write_at
from ._compression import Chunk, decode

CHECKSUM = np.dtype("<u4")
INDEX_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u4"), ("filter_mask", "<u4"), ("checksum", CHECKSUM)])


class ChecksumError(Exception):
    """A row or a chunk is cut short, or does not match its checksum."""


class Selection(NamedTuple):
    """Part of an episode.

    Attributes:
        keys: The top-level entries to read, or `None` for all.
        cut: The paths of those datasets of which only `steps` are read.
        steps: Consecutive ones, or a single one, which leaves no time axis.
    """

    keys: tuple[str, ...] | None = None
    cut: Collection[str] = ()
    steps: int | slice = 0

    def of(self, record: dict[str, Any]) -> dict[str, Any]:
        return record if self.keys is None else {key: record[key] for key in self.keys}


@dataclass(frozen=True)
class Contiguous:
    """An uncompressed dataset, whose rows are at known offsets. `shape` is that of one row."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> Self:
        if (offset := dataset.id.get_offset()) is None and dataset.size:
            raise OSError(f"{dataset.name} is not a plain array")
        return cls(dataset.name, dataset.shape[1:], dataset.dtype, offset or 0)

    def read(self, descriptor: int, row: int, part: range | None = None) -> np.ndarray:
        """A row, or a part of a row that has one axis."""
        array = np.empty(self.shape if part is None else len(part), self.dtype)
        start = row * math.prod(self.shape) + (0 if part is None else part.start)
        _read_at(descriptor, self.offset + start * self.dtype.itemsize, array, self.name)
        return array

    def write(self, descriptor: int, row: int, rows: np.ndarray) -> None:
        offset = self.offset + row * math.prod(self.shape) * self.dtype.itemsize
        write_at(descriptor, offset, rows.reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Chunked:
    """A compressed dataset. `shape` is that of one episode's row, and a chunk holds `length` steps of one row."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    length: int

    @property
    def chunks(self) -> int:
        """How many each episode has."""
        return -(-self.shape[0] // self.length)


@dataclass(frozen=True)
class Layout:
    """A shard's arrays, and its two tables, which have a row for each episode and list arrays in order of path.

    Attributes:
        record: The record's structure, with a `Contiguous` or a `Chunked` in the place of each array.
        checksums: Has a column for each contiguous array.
        index: Has an `INDEX_ENTRY` for each chunk. It is `None` if nothing is compressed.
        columns: Each array's first column in its table, by path.
    """

    record: dict[str, Any]
    checksums: Contiguous
    index: Contiguous | None
    columns: dict[str, int]

    @classmethod
    def of(cls, file: h5py.File) -> Self:
        record = hdf5.read(file, array_of)
        columns, checksums, chunks = {}, 0, 0
        for array in sorted(arrays_in(record), key=lambda array: array.name):
            if isinstance(array, Chunked):
                columns[array.name], chunks = chunks, chunks + array.chunks
            else:
                columns[array.name], checksums = checksums, checksums + 1
        index = Contiguous.of(file[hdf5.CHUNK_INDEX]) if chunks else None
        return cls(record, Contiguous.of(file[hdf5.CHECKSUMS]), index, columns)

    def read(self, descriptor: int, row: int, episode: int, selection: Selection) -> Any:
        """That part of one episode's record."""
        expected = self.checksums.read(descriptor, row).tolist()

        def read(array: Contiguous | Chunked) -> Any:
            steps = selection.steps if array.name in selection.cut else slice(None)
            if isinstance(array, Chunked):
                if isinstance(steps, int):
                    return self._read_steps(descriptor, row, episode, array, range(steps, steps + 1))[0]
                return self._read_steps(descriptor, row, episode, array, range(array.shape[0])[steps])
            whole = array.read(descriptor, row)
            if checksum(whole, episode) != expected[self.columns[array.name]]:
                raise ChecksumError(f"{array.name} of episode {episode:,} does not match its checksum")
            if array.name in selection.cut:
                return whole[steps].copy()
            return whole if whole.ndim else whole[()]

        return map_arrays(read, selection.of(self.record))

    def _read_steps(
        self, descriptor: int, row: int, episode: int, array: Chunked, steps: range
    ) -> np.ndarray:
        assert self.index is not None
        out, first = np.empty((len(steps), *array.shape[1:]), array.dtype), self.columns[array.name]
        columns = range(first + steps[0] // array.length, first + steps[-1] // array.length + 1)
        entries = self.index.read(descriptor, row, columns).tolist()
        for column, (offset, size, filter_mask, expected) in zip(columns, entries, strict=True):
            problem = f"{array.name} of episode {episode:,} does not match its checksum"
            if size > 2 * array.length * out[0].nbytes + 1024 or offset > 2**62:
                raise ChecksumError(problem)
            chunk = Chunk(_read_at(descriptor, offset, np.empty(size, np.uint8), array.name), filter_mask)
            if chunk_checksum(chunk, episode, column) != expected:
                raise ChecksumError(problem)
            start = (column - first) * array.length - steps.start  # in `out`
            decode(chunk, array.length, max(-start, 0), out[max(start, 0) : start + array.length])
        return out


def array_of(dataset: h5py.Dataset) -> Contiguous | Chunked:
    if dataset.dtype.kind not in "biufc":
        raise OSError(f"{dataset.name} is not an array of numbers")
    if dataset.chunks is None:
        return Contiguous.of(dataset)
    return Chunked(dataset.name, dataset.shape[1:], dataset.dtype, dataset.chunks[1])


def checksum(array: Any, episode: int) -> int:
    """CRC-32, seeded with the episode's number so that a valid row in the wrong place fails too."""
    return isal_zlib.crc32(array, episode)


def chunk_checksum(chunk: Chunk, episode: int, column: int) -> int:
    """Of the stored bytes, after their column in the index and their filter mask."""
    return checksum(chunk.data, checksum(np.array([column, chunk.filter_mask], CHECKSUM), episode))


def map_arrays(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """`jax.tree.map` for records, so that a data loader's processes need not import JAX."""
    if type(tree) is dict:
        return {key: map_arrays(function, tree[key], *[other[key] for other in others]) for key in tree}
    if type(tree) in (list, tuple):
        return type(tree)(map_arrays(function, *items) for items in zip(tree, *others, strict=True))
    return None if tree is None else function(tree, *others)


def arrays_in(tree: Any) -> list[Any]:
    arrays: list[Any] = []
    map_arrays(arrays.append, tree)
    return arrays


def _read_at(descriptor: int, offset: int, array: Any, name: str) -> Any:
    done = os.preadv(descriptor, [array], offset)
    while done < array.nbytes:  # one call gives 2 GB at most
        if not (count := os.preadv(descriptor, [array.reshape(-1).view(np.uint8)[done:]], offset + done)):
            raise ChecksumError(f"it ends within {name}")
        done += count
    return array
