"""Write a data set so that a crash loses nothing finished, and several writers can share a folder."""

import fcntl
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax

from .. import _hdf5
from ._manifest import MANIFEST, SHARD_PATTERN, Manifest, shard_path

UNFINISHED = ".partial"


def check_folder(folder: Path, request: dict[str, Any], *, overwrite: bool) -> None:
    """Refuse a folder that holds anything but a run of the same request."""
    if folder.exists() and not folder.is_dir():
        raise FileExistsError(f"{folder} is a file, but --out names a folder")
    if not (folder / MANIFEST).exists():
        if (
            any(not file.name.endswith(UNFINISHED) for file in folder.glob("*"))
            and not (folder / MANIFEST).exists()
        ):
            raise FileExistsError(
                f"{folder} holds other files and is not a run: choose a new or empty folder"
            )
        return
    stored = Manifest.read(folder).to_json()
    if not overwrite and (change := _first_difference({key: stored[key] for key in request}, request)):
        raise FileExistsError(
            f"{folder} holds a different run ({change}): choose another folder, or give --overwrite"
        )


def start(folder: Path, manifest: Manifest, *, overwrite: bool) -> Manifest:
    """Write the manifest unless the folder has one, and return the one that holds."""
    folder.mkdir(parents=True, exist_ok=True)
    if overwrite:
        for file in [
            *folder.glob(SHARD_PATTERN),
            *folder.glob(SHARD_PATTERN + UNFINISHED),
            folder / MANIFEST,
        ]:
            file.unlink(missing_ok=True)
    with _locked(folder / (MANIFEST + UNFINISHED), wait=True) as unfinished:
        if not (folder / MANIFEST).exists():
            unfinished.write_text(json.dumps(manifest.to_json(), indent=2) + "\n")
            _publish(unfinished, folder / MANIFEST)
    return Manifest.read(folder)


def is_finished(folder: Path, shard: int) -> bool:
    return shard_path(folder, shard).exists()


def write_shard(folder: Path, manifest: Manifest, shard: int, like: Any, pieces: Iterable[Any]) -> None:
    """Write batches of records shaped `like`, as they come. The shard gets its name only once it is whole."""
    path, episodes = shard_path(folder, shard), manifest.episodes_in(shard)
    with _locked(path.with_name(path.name + UNFINISHED), wait=False) as unfinished:
        with _hdf5.new_file(unfinished) as file:
            file.attrs["first_episode"] = episodes.start
            datasets, row = jax.tree.leaves(_hdf5.create(file, like, len(episodes))), 0
            for piece in pieces:
                leaves = jax.tree.leaves(piece)
                for dataset, leaf in zip(datasets, leaves, strict=True):
                    dataset[row : row + len(leaf)] = leaf
                row += len(leaves[0])
        _publish(unfinished, path)


@contextmanager
def _locked(path: Path, *, wait: bool) -> Iterator[Path]:
    """A scratch file that is ours alone. The system lifts the lock if this process dies."""
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                raise FileExistsError(f"another process is writing {path.with_suffix('')}") from None
            if not _is_at(file.fileno(), path):  # its last holder moved it before we had the lock
                continue
            try:
                yield path
            finally:
                if _is_at(file.fileno(), path):
                    path.unlink()
            return


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _publish(unfinished: Path, path: Path) -> None:
    with unfinished.open("rb") as file:
        os.fsync(file.fileno())
    unfinished.replace(path)


def _first_difference(stored: Any, wanted: Any, place: str = "") -> str | None:
    if not (isinstance(stored, dict) and isinstance(wanted, dict)):
        return None if stored == wanted else f"{place} was {stored!r:.40} and is now {wanted!r:.40}"
    for key in stored | wanted:
        if change := _first_difference(stored.get(key), wanted.get(key), f"{place}.{key}".lstrip(".")):
            return change
    # Bodies are numbered in their order.
    return (
        f"{place} are in another order" if place.endswith("bodies") and list(stored) != list(wanted) else None
    )
