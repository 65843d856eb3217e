"""Write, open and verify one shard: an HDF5 file with a dataset for each array of the record.

Large arrays are compressed beforehand, on any thread, and h5py only places their chunks. Small arrays are contiguous,
and their rows are written at their offsets.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from .._runtime import hdf5
from .._runtime.files import AtomicFile
from ._compression import Chunk, Encoder, chunk_length
from ._layout import (
    CHECKSUM,
    INDEX_ENTRY,
    ChecksumError,
    Chunked,
    Contiguous,
    Layout,
    Selection,
    array_of,
    arrays_in,
    checksum,
    chunk_checksum,
    map_arrays,
)
from ._manifest import FORMAT_VERSION, Manifest, shard_path

UNCOMPRESSED_VERSION = 2


class DamagedShardError(ValueError):
    """A shard is not as it was written."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, str(cause))
        self.cause = f"{path} is damaged ({cause})"

    def __str__(self) -> str:
        return f"{self.cause}: run the same simulate command again to repair it"


def compress(
    records: Any, version: int = FORMAT_VERSION, map_rows: Callable[..., Iterable[Any]] = map
) -> Any:
    """Stacked records as `write_shard` takes them: each large array is a list of each episode's chunks."""

    def compressed(rows: np.ndarray) -> np.ndarray | list[list[Chunk]]:
        length = _chunk_length(rows.shape, rows.dtype, version)
        return rows if length is None else list(map_rows(Encoder.fitted(rows[0], length), rows))

    return map_arrays(compressed, records)


def write_shard(
    target: AtomicFile, episodes: range, like: Any, batches: Iterable[Any], version: int = FORMAT_VERSION
) -> None:
    """Fill a file with these episodes, from batches of records shaped `like` that `compress` gave, as they come."""
    # HDF5 writes through Python, and cannot close a file after an exception there. Ctrl-C reaches only this thread.
    with ThreadPoolExecutor(1, "worldmodel-hdf5") as thread:
        stack = ExitStack()
        try:
            file = thread.submit(stack.enter_context, hdf5.new_file(target, version)).result()
            writer = thread.submit(_Writer, file, target.file.fileno(), episodes, like, version).result()
            for batch in batches:
                thread.submit(writer.append, batch).result()
            thread.submit(writer.finish).result()
        finally:
            thread.submit(stack.close).result()


class _Writer:
    def __init__(self, file: hdf5.NewFile, descriptor: int, episodes: range, like: Any, version: int) -> None:
        def make(group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
            if (length := _chunk_length(shape, dtype, version)) is None:
                return hdf5.contiguous(group, name, shape, dtype)
            chunk = (1, length, *shape[2:])
            return group.create_dataset(name, shape, dtype, chunks=chunk, shuffle=True, compression=1)

        file.attrs["first_episode"] = episodes.start
        self._datasets = hdf5.create(file, like, len(episodes), make)
        arrays = list(map(array_of, arrays_in(self._datasets)))
        checksums = sum(isinstance(array, Contiguous) for array in arrays)
        chunks = sum(array.chunks for array in arrays if isinstance(array, Chunked))
        hdf5.contiguous(file, hdf5.CHECKSUMS, (len(episodes), checksums), CHECKSUM)
        if chunks:
            hdf5.contiguous(file, hdf5.CHUNK_INDEX, (len(episodes), chunks), INDEX_ENTRY)
        self._file, self._descriptor, self._episodes, self._layout = (
            file,
            descriptor,
            episodes,
            Layout.of(file),
        )
        self._index, self._row = np.zeros((len(episodes), chunks), INDEX_ENTRY), 0

    def append(self, batch: Any) -> None:
        episodes, layout = self._episodes[self._row : self._row + len(batch["diverged"])], self._layout
        checksums = np.empty((len(episodes), *layout.checksums.shape), CHECKSUM)

        def put(array: Contiguous | Chunked, dataset: h5py.Dataset, rows: Any) -> None:
            if isinstance(array, Chunked):
                self._put_chunks(array, dataset, rows)
                return
            rows = np.ascontiguousarray(rows, array.dtype).reshape(len(episodes), math.prod(array.shape))
            checksums[:, layout.columns[array.name]] = list(map(checksum, rows, episodes))
            array.write(self._descriptor, self._row, rows)

        map_arrays(put, layout.record, self._datasets, batch)
        layout.checksums.write(self._descriptor, self._row, checksums)
        self._file.raise_write_error()
        self._row += len(episodes)

    def finish(self) -> None:
        assert self._row == len(self._episodes)
        if self._layout.index is not None:
            _locate_chunks(self._file, self._layout, self._index)
            self._layout.index.write(self._descriptor, 0, self._index)

    def _put_chunks(self, array: Chunked, dataset: h5py.Dataset, rows: list[list[Chunk]]) -> None:
        checksums, first = self._index["checksum"], self._layout.columns[array.name]
        for row, chunks in enumerate(rows, self._row):
            for number, chunk in enumerate(chunks):
                corner = (row, number * array.length) + (0,) * (len(array.shape) - 1)
                dataset.id.write_direct_chunk(corner, chunk.data, chunk.filter_mask)
                checksums[row, first + number] = chunk_checksum(chunk, self._episodes[row], first + number)


def find_damage(folder: Path, manifest: Manifest, shard: int, *, thorough: bool) -> str | None:
    """What is wrong with a finished shard. Its length and structure are checked, and its data if `thorough`."""
    path, episodes = shard_path(folder, shard), manifest.episodes_in(shard)
    try:
        with open_shard(path, episodes) as file, path.open("rb", buffering=0) as raw:
            layout = Layout.of(file)
            if (
                thorough and layout.index is not None
            ):  # other programs find the chunks through HDF5's own index
                index = file[hdf5.CHUNK_INDEX][...]
                if (_locate_chunks(file, layout, index.copy()) != index).any():
                    raise ChecksumError("its two indexes of chunks differ")
            for row, episode in enumerate(episodes if thorough else ()):
                layout.read(raw.fileno(), row, episode, Selection())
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


def _chunk_length(shape: tuple[int, ...], dtype: np.dtype, version: int) -> int | None:
    return None if version == UNCOMPRESSED_VERSION else chunk_length(shape[1:], dtype)


def _locate_chunks(file: h5py.File, layout: Layout, index: np.ndarray) -> np.ndarray:
    """Fill in `index` with what HDF5 knows of each chunk, which is all but its checksum."""
    offsets, sizes, masks = index["offset"], index["size"], index["filter_mask"]
    for array in arrays_in(layout.record):

        def note(chunk: Any, array: Chunked = array) -> None:
            at = chunk.chunk_offset[0], layout.columns[array.name] + chunk.chunk_offset[1] // array.length
            offsets[at], sizes[at], masks[at] = chunk.byte_offset, chunk.size, chunk.filter_mask

        if isinstance(array, Chunked):
            file[array.name].id.chunk_iter(note)
    return index
