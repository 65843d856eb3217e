"""Read stored episodes, or frames and clips of them: one at a time in any order, or in shuffled batches."""

import itertools
import operator
import os
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, overload

import h5py
import numpy as np

from .._runtime import checks, hdf5
from ._layout import ChecksumError, Layout, Selection, arrays_in, map_arrays
from ._manifest import Manifest, shard_path
from ._shard import open_shard

BATCHES_AHEAD = 2


def open(folder: str | os.PathLike[str], keys: Iterable[str] | None = None) -> "Episodes":
    """The episodes that `worldmodel simulate` wrote to `folder`. With `keys`, only those of each are read."""
    return Episodes(Path(folder), keys)


class _Shards:
    """Reads any part of any episode of a data set, and keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder.resolve(), Manifest.read(folder)
        self._layouts: dict[int, Layout] = {}  # by the number of episodes in a shard

    def read(self, episode: int, selection: Selection) -> Any:
        shard, row = divmod(episode, self.manifest.shard_size)
        path, episodes = self._written(shard), self.manifest.episodes_in(shard)
        with path.open("rb", buffering=0) as raw:
            # Shards of one length are laid out alike, and the checksums would show it if one were not.
            if layout := self._layouts.get(len(episodes)):
                with suppress(ChecksumError):
                    return layout.read(raw.fileno(), row, episode, self._checked(selection, layout.record))

            with open_shard(path, episodes) as file:
                if file.attrs["format_version"] == 1:  # chunked, with HDF5's own checksums
                    steps, datasets = selection.steps, self._datasets(file, selection)
                    return map_arrays(
                        lambda d: d[row, steps] if d.name in selection.cut else d[row], datasets
                    )
                layout = Layout.of(file)
                record = layout.read(raw.fileno(), row, episode, self._checked(selection, layout.record))
            self._layouts[len(episodes)] = layout
            return record

    def shapes(self, keys: tuple[str, ...]) -> dict[str, Any]:
        """These entries of the record, with `_Shape` in the place of each array."""
        with open_shard(self._written(0), self.manifest.episodes_in(0)) as file:
            return map_arrays(_Shape, self._datasets(file, Selection(keys)))

    def _datasets(self, file: h5py.File, selection: Selection) -> dict[str, Any]:
        record = hdf5.read(file, lambda dataset: dataset)
        return self._checked(selection, record).of(record)

    def _written(self, shard: int) -> Path:
        if not (path := shard_path(self.folder, shard)).exists():
            raise FileNotFoundError(
                f"{path} has not been written: run the same simulate command again to finish it"
            )
        return path

    def _checked(self, selection: Selection, record: dict[str, Any]) -> Selection:
        for key in selection.keys or ():
            if key not in record:
                raise ValueError(
                    f"the episodes in {self.folder} have no {key!r}. {checks.choices(key, record)}"
                )
        return selection


class _Shape:
    """A dataset's path, and the shape of one episode's row."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self.name, self.shape = dataset.name, dataset.shape[1:]


class _Samples(Sequence[dict[str, Any]]):
    """A lazy sequence with the same number of items for each episode, in order of episode."""

    _noun: str
    _shards: _Shards
    _per_episode: int

    @abstractmethod
    def _read(self, index: int) -> dict[str, Any]: ...

    def __len__(self) -> int:
        return self._shards.manifest.episodes * self._per_episode

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return self._read(self._in_range(index))

    def batch(self, indices: Iterable[int]) -> dict[str, Any]:
        """These items, stacked in this order. A boolean mask picks those where it is true."""
        chosen = np.asarray(
            indices if hasattr(indices, "shape") or not np.iterable(indices) else list(indices)
        )
        if chosen.ndim != 1:
            raise TypeError(f"batch takes a flat list of indices or a mask, not {indices!r:.60}")
        if chosen.dtype == bool:
            if len(chosen) != len(self):
                raise ValueError(
                    f"the mask has {len(chosen)} values, but there are {len(self)} {self._noun}s"
                )
            chosen = np.flatnonzero(chosen)
        records = [self[index] for index in chosen.tolist()]
        if not records:
            raise ValueError(f"no {self._noun} was picked, and a batch needs at least one")
        stacked: dict[str, Any] = map_arrays(lambda *rows: np.array(rows), *records)
        return stacked

    def batches(self, size: int, *, seed: int | None = None) -> Iterator[dict[str, Any]]:
        """One pass over all items, in stacked batches that are read while you use the one before.

        With a `seed` the order is shuffled over the whole data set. The last batch may be smaller.
        """
        checks.count("size", size)
        order = iter(range(len(self))) if seed is None else self._shuffled(np.random.default_rng(seed))

        def read_ahead() -> Iterator[dict[str, Any]]:
            pending: deque[Future[dict[str, Any]]] = deque()
            with ThreadPoolExecutor(1, "worldmodel-store") as reader:
                while indices := list(itertools.islice(order, size)):
                    pending.append(reader.submit(self.batch, indices))
                    if len(pending) > BATCHES_AHEAD:
                        yield pending.popleft().result()
                while pending:
                    yield pending.popleft().result()

        return read_ahead()

    def _shuffled(self, random: np.random.Generator) -> Iterator[int]:
        """Rounds that each take one item of every episode, since a list of all the frames may not fit in memory."""
        count, each = self._shards.manifest.episodes, self._per_episode
        episodes = random.permutation(count)
        # Each episode goes through the same random cycle of its items, from a random place in it.
        cycle, places = random.permutation(each), random.integers(each, size=count)
        for done in range(each):
            yield from episodes * each + cycle[(places[episodes] + done) % each]
            random.shuffle(episodes)

    def _in_range(self, index: Any) -> int:
        noun = self._noun
        if isinstance(index, str):
            raise TypeError(
                f"pick one {noun} first, as in {noun}s[0][{index!r}], or use worldmodel.stack({noun}s)"
            )
        if isinstance(index, list | tuple) or np.ndim(index):
            raise TypeError(f"an index is one number or a slice: for several, use {noun}s.batch(indices)")
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no {noun} {index}: {self._shards.folder} holds {len(self)}")
        return operator.index(index) % len(self)


class Episodes(_Samples):
    """A lazy sequence of the same dicts that `unstack` gives, each checked as it is read.

    It keeps no file open, so threads and a data loader's processes can share it.
    """

    _noun, _per_episode = "episode", 1

    def __init__(self, folder: Path, keys: Iterable[str] | None = None) -> None:
        self._shards, self._selection = _Shards(folder), Selection(None if keys is None else _names(keys))

    @property
    def manifest(self) -> dict[str, Any]:
        """How the episodes were made: the resolved config, the seed, the packages' versions and so on."""
        return self._shards.manifest.to_json()

    def frames(self, keys: Iterable[str], *, whole: Iterable[str] = ()) -> "Clips":
        """Every step of every episode. It is like `clips` of length 1, without their time axis."""
        return Clips(self._shards, _names(keys), _names(whole), None, 1)

    def clips(
        self, keys: Iterable[str], length: int, *, stride: int = 1, whole: Iterable[str] = ()
    ) -> "Clips":
        """Every run of `length` consecutive steps of an episode, each read without the rest of that episode.

        Args:
            keys: Entries of the record whose first axis is time. In "scene", what never changes comes as it is.
            stride: The steps from the start of one clip to that of the next.
            whole: Entries that come uncut with each clip, such as a label of the whole episode.
        """
        counts = checks.count("length", length), checks.count("stride", stride)
        return Clips(self._shards, _names(keys), _names(whole), *counts)

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self._shards.folder}>"

    def _read(self, index: int) -> Any:
        return self._shards.read(index, self._selection)


class Clips(_Samples):
    """A lazy sequence of the frames or clips that `Episodes.frames` and `Episodes.clips` give."""

    def __init__(
        self, shards: _Shards, keys: tuple[str, ...], whole: tuple[str, ...], length: int | None, stride: int
    ) -> None:
        if both := set(keys) & set(whole):
            raise ValueError(f"{min(both)!r} is in both keys and whole, but can be read only one way")
        shapes = shards.shapes(keys + whole)
        arrays = [array for key in keys for array in _time_series(key, shapes[key])]
        steps = _common_length(arrays)
        if (length or 1) > steps:
            raise ValueError(f"a clip cannot have {length or 1:,} steps, since an episode has {steps:,}")
        self._shards, self._length, self._stride = shards, length, stride
        self._noun, self._per_episode = "clip" if length else "frame", (steps - (length or 1)) // stride + 1
        self._selection = Selection(keys + whole, frozenset(array.name for array in arrays))

    def locate(self, index: int) -> tuple[int, int]:
        """The episode that an item is from, and its first step."""
        episode, clip = divmod(self._in_range(index), self._per_episode)
        return episode, clip * self._stride

    def __repr__(self) -> str:
        """Grain compares it, to refuse a checkpoint of other data."""
        span = f" of {self._length} steps, every {self._stride}," if self._length else ""
        keys = ", ".join(self._selection.keys or ())
        return f"<{len(self)} {self._noun}s{span} with {keys} in {self._shards.folder}>"

    def _read(self, index: int) -> Any:
        episode, start = self.locate(index)
        steps = start if self._length is None else slice(start, start + self._length)
        return self._shards.read(episode, self._selection._replace(steps=steps))


def _names(keys: Iterable[str]) -> tuple[str, ...]:
    return (keys,) if isinstance(keys, str) else tuple(keys)


def _time_series(key: str, entry: Any) -> list[_Shape]:
    """The arrays of an entry of the record that have time as their first axis."""
    if key != "scene":
        return arrays_in(entry)
    from .._geometry.scene_dict import AXES  # it imports JAX

    arrays = ((name, array) for body in entry.values() for name in body for array in arrays_in(body[name]))
    return [array for name, array in arrays if len(array.shape) > AXES.get(name, 1)]


def _common_length(arrays: list[_Shape]) -> int:
    advice = "To get an entry uncut with each item, name it in `whole`"
    if not arrays:
        raise ValueError("keys must name an entry that has time as its first axis")
    for array in arrays:
        if not array.shape:
            raise ValueError(f"{array.name} is one number, so it has no steps. {advice}")
        if array.shape[0] != arrays[0].shape[0]:
            raise ValueError(
                f"{arrays[0].name} has {arrays[0].shape[0]:,} steps, but {array.name} has {array.shape[0]:,}. {advice}"
            )
    return int(arrays[0].shape[0])
