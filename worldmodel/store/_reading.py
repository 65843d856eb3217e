"""Read stored episodes, one at a time and in any order."""

import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, overload

import h5py

from .. import _hdf5
from ._manifest import Manifest, shard_path


def open(folder: str | os.PathLike[str]) -> "Episodes":
    """The episodes that `worldmodel simulate` wrote to `folder`."""
    return Episodes(Path(folder))


class Episodes(Sequence[dict[str, Any]]):
    """A lazy sequence of the same dicts that `unstack` gives. It keeps no file open."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._manifest = Manifest.read(folder)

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
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no episode {index}: {self._folder} holds {len(self)}")
        shard, row = divmod(operator.index(index) % len(self), self._manifest.shard_size)
        with self._shard(shard) as file:
            record: dict[str, Any] = _hdf5.read(file, lambda dataset: dataset[row])
        return record

    def __repr__(self) -> str:
        return f"<{len(self)} episodes in {self._folder}>"

    @contextmanager
    def _shard(self, shard: int) -> Iterator[h5py.File]:
        path = shard_path(self._folder, shard)
        if not path.exists():
            raise FileNotFoundError(
                f"{path} has not been written: run the same simulate command again to finish it"
            )
        try:
            with h5py.File(path, "r", locking=False) as file:
                _hdf5.check_version(file.attrs.get("format_version"), path)
                yield file
        except (OSError, KeyError, IndexError, RuntimeError) as error:
            raise ValueError(
                f"{path} is damaged ({error}): delete it, and run the same simulate command again"
            ) from None
