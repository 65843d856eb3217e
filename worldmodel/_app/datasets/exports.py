"""Write a data set in a format that other tools read."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ... import store
from ..._geometry.scene_dict import AXES
from ..._runtime import checks
from ..._runtime.files import AtomicFile, atomic_folder
from ...store._layout import map_arrays

JSON_LINES_VERSION = 1

Records = Iterable[tuple[int, dict[str, Any]]]


def export(
    folder: Path, out: Path, kind: str, *, episodes: int | None, progress: Callable[[int, int], None]
) -> tuple[int, int]:
    """Export the first `episodes`, or all. `out` appears once it is whole. Returns the episodes and the scenes."""
    whole = store.open(folder)
    count = len(whole) if episodes is None else checks.count("--episodes", episodes, len(whole))
    if out.exists() and not (kind == "bop" and out.is_dir() and not any(out.iterdir())):
        raise FileExistsError(f"{out} exists: remove it, or choose another --out")
    if "scene" not in whole[count - 1]:
        raise ValueError(f"the episodes in {folder} have no scene, so there is nothing to export")

    def records(source: store.Episodes) -> Records:
        for number in range(count):
            yield number, source[number]
            progress(1, count)

    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    if kind == "bop":
        from .bop import write_bop

        with atomic_folder(out) as partial:
            scenes = write_bop(whole.manifest, records(whole), partial)
    else:
        dt = whole.manifest["config"]["world"]["dt"]
        scenes = _write_json_lines(records(store.open(folder, ("scene", "diverged"))), dt, out)
    return count, scenes


def moments(bodies: dict[str, dict[str, np.ndarray]]) -> Iterator[dict[str, dict[str, np.ndarray]]]:
    """Each row of a record's `"scene"`, with the values that never change repeated in each."""

    def changes(key: str, value: np.ndarray) -> bool:
        return value.ndim > AXES.get(key, 1)

    lengths = (len(value) for body in bodies.values() for key, value in body.items() if changes(key, value))
    for step in range(max(lengths, default=1)):
        yield {
            name: {key: value[step] if changes(key, value) else value for key, value in body.items()}
            for name, body in bodies.items()
        }


def _write_json_lines(records: Records, dt: float, path: Path) -> int:
    lines = 0
    with AtomicFile(path, wait=True) as file:
        if path.exists():
            raise FileExistsError(f"another process has just written {path}: choose another --out")
        for episode, record in records:
            for step, scene in enumerate(moments(record["scene"])):
                line = {
                    "format_version": JSON_LINES_VERSION,
                    "episode": episode,
                    "step": step,
                    "time": round(step * dt, 12),
                    "diverged": bool(record["diverged"]),
                    "scene": map_arrays(_plain, scene),
                }
                file.write(json.dumps(line, allow_nan=False, separators=(",", ":")).encode() + b"\n")
                lines += 1
        file.commit()
    return lines


def _plain(array: np.ndarray) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    finite = np.isfinite(array)
    return (array if finite.all() else np.where(finite, np.asarray(array, object), None)).tolist()  # type: ignore[call-overload]
