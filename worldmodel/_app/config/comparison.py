"""Whether stored output came from the config at hand, so that a data set or a sweep may resume."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..._runtime.yaml_text import KeyPath

Digests = dict[str, str]  # the SHA-256 of files, by absolute path


def first_difference(old: Any, old_files: Digests, new: Any, new_files: Digests) -> str | None:
    """The first way in which two resolved configs differ, in words.

    Files are compared by name and content, so a project that has moved to another path is still the same. A folder
    has no digest, and is the same if it has stayed where it was or moved along with one of the files.
    """
    old_paths, new_paths = (
        {(Path(path).name, digest): path for path, digest in files.items()}
        for files in (old_files, new_files)
    )
    if added := new_paths.keys() - old_paths.keys():
        return f"{new_paths[min(added)]} has changed, or was not used before"
    if dropped := old_paths.keys() - new_paths.keys():
        return f"{old_paths[min(dropped)]} is no longer used"
    moves = {_without_common_ending(old_paths[key], new_paths[key]) for key in old_paths}

    def is_same(before: Any, now: Any) -> bool:
        if not (isinstance(before, str) and isinstance(now, str)):
            return bool(before == now)
        (before, old_function), (now, new_function) = _split_function(before), _split_function(now)
        if before in old_files:
            return old_function == new_function and old_files[before] == new_files.get(now)
        return old_function == new_function and (
            before == now or _without_common_ending(before, now) in moves
        )

    return _walk(old, new, is_same, ())


def _walk(old: Any, new: Any, is_same: Callable[[Any, Any], bool], path: KeyPath) -> str | None:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return (
            None
            if is_same(old, new)
            else f"{'.'.join(map(str, path))} was {old!r:.80} and is now {new!r:.80}"
        )
    for key in old | new:
        if change := _walk(old.get(key), new.get(key), is_same, (*path, key)):
            return change
    is_reordered = path == ("bodies",) and list(old) != list(new)  # their order numbers them
    return "the bodies are in another order" if is_reordered else None


def _split_function(value: str) -> tuple[str, str]:
    """The two parts of `file.py:function`. Any other text is its own first part."""
    file, _, function = value.rpartition(":")
    return (file, function) if file.endswith(".py") else (value, "")


def _without_common_ending(old: str, new: str) -> tuple[str, str]:
    """Where a project was and where it is now, given the two paths of something in it."""
    before, now = old.split("/"), new.split("/")
    while len(before) > 1 and len(now) > 1 and before[-1] == now[-1]:
        del before[-1], now[-1]
    return "/".join(before), "/".join(now)
