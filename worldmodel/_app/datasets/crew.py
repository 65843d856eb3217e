"""Whoever simulates for a command: this process, or Dask's workers."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ...store._manifest import Manifest
from ..cluster import Run
from ..config import LoadedConfig, load_config
from .shards import Simulator, Written

Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Recipe:
    """How a worker builds the episode, and what it must then find."""

    config: str
    overrides: tuple[str, ...]
    resolved: dict[str, Any]
    files: dict[str, str]
    command: str = field(default_factory=lambda: uuid.uuid4().hex)


class Crew:
    """Given the `loaded` config it works in this process, and otherwise on the workers behind `run`."""

    def __init__(self, run: Run, recipe: Recipe, loaded: LoadedConfig | None) -> None:
        self.run, self._recipe, self._loaded = run, recipe, loaded
        self._own: Simulator | None = None

    def ask(self, question: Callable[[Simulator], Answer]) -> Answer:
        """A worker answers if there are any, since this machine may not have their kind of device."""
        if self._loaded is None:
            return next(self.run(partial(_on_worker, self._recipe), [question]))[1]
        self._own = self._own or Simulator(self._loaded)
        return question(self._own)

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        shards: list[int],
        damaged: set[int],
        progress: Callable[[int], None],
    ) -> Written:
        """This process streams from one shard into the next. A worker takes one at a time."""
        if self._loaded is not None:
            return self.ask(lambda simulator: simulator.write(folder, manifest, shards, damaged, progress))
        written = Written()
        for _, part in self.run(partial(_write_on_worker, self._recipe, folder, manifest, damaged), shards):
            written += part
            progress(part.simulated)
        return written

    def close(self) -> None:
        if self._own:
            self._own.close()


# A worker keeps the last command's episode, so that it compiles once however many shards it writes.
_kept: dict[str, Simulator] = {}


def _on_worker(recipe: Recipe, task: Callable[[Simulator], Answer]) -> Answer:
    if recipe.command not in _kept:
        while _kept:
            _kept.popitem()[1].close()
        loaded = load_config(recipe.config, recipe.overrides)
        edited = [file for file, digest in loaded.files.items() if recipe.files.get(file, digest) != digest]
        if edited or loaded.resolved != recipe.resolved:
            raise ValueError(
                f"a worker finds {edited[0] if edited else recipe.config} different from what this command "
                "read. Was it edited meanwhile, or is worldmodel installed elsewhere on that machine?"
            )
        _kept[recipe.command] = Simulator(loaded)
    return task(_kept[recipe.command])


def _write_on_worker(
    recipe: Recipe, folder: Path, manifest: Manifest, damaged: set[int], shard: int
) -> Written:
    return _on_worker(recipe, lambda simulator: simulator.write(folder, manifest, [shard], damaged))
