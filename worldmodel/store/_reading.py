"""Read stored episodes: one at a time in any order, or in shuffled batches."""

import operator
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

import numpy as np

from .._runtime import checks, hdf5
from ._manifest import Manifest, shard_path
from ._shard import ChecksumError, Layout, map_arrays, open_shard

BATCHES_AHEAD = 2


def open(folder: str | os.PathLike[str], keys: Iterable[str] | None = None) -> "Episodes":
    """The episodes that `worldmodel simulate` wrote to `folder`. With `keys`, only those of each are read."""
    return Episodes(Path(folder), keys)


class Episodes(Sequence[dict[str, Any]]):
    """A lazy sequence of the same dicts that `unstack` gives, each checked as it is read.

    It keeps no file open, so threads and a data loader's processes can share it.
    """

    def __init__(self, folder: Path, keys: Iterable[str] | None = None) -> None:
        self._folder = folder.resolve()
        self._manifest = Manifest.read(folder)
        self._keys = None if keys is None else (keys,) if isinstance(keys, str) else tuple(keys)
        self._layouts: dict[int, Layout] = {}  # by the file's size

    @property
    def manifest(self) -> dict[str, Any]:
        """How the episodes were made: the resolved config, the seed, the packages' versions and so on."""
        return self._manifest.to_json()

    def __len__(self) -> int:
        return self._manifest.episodes

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        if isinstance(index, str):
            raise TypeError(
                f"pick an episode first, as in episodes[0][{index!r}], or use worldmodel.stack(episodes)"
            )
        if isinstance(index, list | tuple) or np.ndim(index):
            raise TypeError("an index is one number or a slice: for several, use episodes.batch(indices)")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no episode {index}: {self._folder} holds {len(self)}")
        return self._read(operator.index(index) % len(self))

    def batch(self, indices: Iterable[int]) -> dict[str, Any]:
        """These episodes, stacked in this order. A boolean mask picks those where it is true."""
        chosen = np.asarray(
            indices if hasattr(indices, "shape") or not np.iterable(indices) else list(indices)
        )
        if chosen.ndim != 1:
            raise TypeError(f"batch takes a flat list of indices or a mask, not {indices!r:.60}")
        if chosen.dtype == bool:
            if len(chosen) != len(self):
                raise ValueError(f"the mask has {len(chosen)} values, but there are {len(self)} episodes")
            chosen = np.flatnonzero(chosen)
        records = [self[index] for index in chosen.tolist()]
        if not records:
            raise ValueError("no episode was picked, and a batch needs at least one")
        stacked: dict[str, Any] = map_arrays(lambda *rows: np.array(rows), *records)
        return stacked

    def batches(self, size: int, *, seed: int | None = None) -> Iterator[dict[str, Any]]:
        """One pass over all episodes, in stacked batches that are read while you use the one before.

        With a `seed` the order is shuffled over the whole data set. The last batch may be smaller.
        """
        checks.count("size", size)
        order = np.arange(len(self)) if seed is None else np.random.default_rng(seed).permutation(len(self))

        def read_ahead() -> Iterator[dict[str, Any]]:
            pending: deque[Future[dict[str, Any]]] = deque()
            with ThreadPoolExecutor(1, "worldmodel-store") as reader:
                for start in range(0, len(order), size):
                    pending.append(reader.submit(self.batch, order[start : start + size].tolist()))
                    if len(pending) > BATCHES_AHEAD:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()

        return read_ahead()

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self._folder}>"

    def _read(self, episode: int) -> Any:
        shard, row = divmod(episode, self._manifest.shard_size)
        path = shard_path(self._folder, shard)
        if not path.exists():
            raise FileNotFoundError(
                f"{path} has not been written: run the same simulate command again to finish it"
            )
        with path.open("rb", buffering=0) as raw:
            # Shards of one size are laid out alike, and the checksums would show it if one were not.
            size = os.fstat(raw.fileno()).st_size
            if size in self._layouts:
                with suppress(ChecksumError):
                    return self._layouts[size].read(raw.fileno(), row, episode, self._keys)

            with open_shard(path, self._manifest.episodes_in(shard)) as file:
                if file.attrs["format_version"] == 1:  # chunked, with HDF5's own checksums
                    record = hdf5.read(file, lambda dataset: dataset[row])
                    return {key: record[key] for key in self._wanted(record)}
                layout = Layout.of(file)
                record = layout.read(raw.fileno(), row, episode, self._wanted(layout.record))
            self._layouts[size] = layout
            return record

    def _wanted(self, record: dict[str, Any]) -> tuple[str, ...]:
        for key in self._keys or ():
            if key not in record:
                raise ValueError(
                    f"the episodes in {self._folder} have no {key!r}. {checks.choices(key, record)}"
                )
        return tuple(record) if self._keys is None else self._keys
