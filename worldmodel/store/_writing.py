"""Write a data set so that a crash loses nothing finished, and several writers can share a folder."""

import json
import os
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ._layout import Damaged, Layout, lay_out, opened, write_at
from ._locking import UNFINISHED, Draft
from ._manifest import MANIFEST, SHARD_PATTERN, Manifest, shard_path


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
    with Draft(folder / MANIFEST, wait=True) as draft:
        if overwrite:
            _clear(folder)
        if not draft.path.exists():
            os.ftruncate(draft.descriptor, 0)
            write_at(
                draft.descriptor, 0, memoryview(json.dumps(manifest.to_json(), indent=2).encode() + b"\n")
            )
            draft.publish()
    return Manifest.read(folder)


def write_shard(draft: Draft, episodes: range, like: Any, pieces: Iterable[Any]) -> None:
    """Fill a draft with batches of records shaped `like`, as they come."""
    layout, row = lay_out(draft.descriptor, like, episodes), 0
    for piece in pieces:
        count = len(piece["diverged"])
        layout.write(draft.descriptor, row, episodes[row : row + count], piece)
        row += count
    assert row == len(episodes)


def find_damage(folder: Path, manifest: Manifest, shard: int, *, thorough: bool) -> str | None:
    """What is wrong with a finished shard. Its length and structure are checked, and its data if `thorough`."""
    path, episodes = shard_path(folder, shard), manifest.episodes_in(shard)
    try:
        with opened(path, episodes) as file, path.open("rb", buffering=0) as raw:
            layout = Layout.of(file)
            for row, episode in enumerate(episodes if thorough else ()):
                layout.read(raw.fileno(), row, episode)
    except Damaged as damage:
        return damage.finding
    return None


def remove_leftovers(folder: Path) -> None:
    """Remove the drafts of files that are finished. Those of the others are used again."""
    for unfinished in [*folder.glob(SHARD_PATTERN + UNFINISHED), *folder.glob(MANIFEST + UNFINISHED)]:
        if unfinished.with_suffix("").exists():
            with suppress(BlockingIOError):
                Draft(unfinished.with_suffix("")).close()


def _clear(folder: Path) -> None:
    with ExitStack() as drafts:
        for unfinished in folder.glob(SHARD_PATTERN + UNFINISHED):
            try:
                drafts.enter_context(Draft(unfinished.with_suffix("")))
            except BlockingIOError:
                raise FileExistsError(
                    f"another process is writing {unfinished.with_suffix('')}: stop it before you overwrite"
                ) from None
        for file in [*folder.glob(SHARD_PATTERN), folder / MANIFEST]:
            file.unlink(missing_ok=True)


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
