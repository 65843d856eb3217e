"""Bring a folder to hold the data set that was asked for, with this process or with Dask's workers."""

import math
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from .. import _checks as checks
from .._cluster import task_runner
from .._config import LoadedConfig, load_config
from ..store import _writing
from ..store._manifest import FORMAT_VERSION, MANIFEST, Manifest, shard_path
from .shards import MAX_EPISODES, Simulator, Survey, Written, explained_if_full, warn_of_changes

SHARD_SIZE = 1024  # episodes, unless they would take more than SHARD_BYTES
SHARD_BYTES = 2**30
MAX_SHARDS = 10**6
MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Outcome:
    """What a command did, in episodes.

    Attributes:
        share: How many were this job's to write.
        missing: How many of the whole data set's `shards` it still lacks.
    """

    share: int
    simulated: int
    diverged: int
    shards: int
    missing: int


def simulate_to_folder(
    config: str,
    overrides: Sequence[str],
    folder: Path,
    *,
    episodes: int,
    seed: int = 0,
    overwrite: bool = False,
    job: str | None = None,
    shard_size: int | None = None,
    verify: bool = True,
    scheduler: str | None = None,
    workers: int | None = None,
    progress: Callable[[int, int], None] = lambda count, total: None,
) -> Outcome:
    """Write the shards that `folder` lacks, and write damaged ones again. `worldmodel simulate` has the details.

    `progress` is told of each step forward in episodes, and how many there are to simulate.
    """
    index, jobs = _check_numbers(episodes, seed, job, shard_size)
    if overwrite and jobs > 1:
        raise ValueError("--overwrite would make each job remove the others' shards: empty the folder first")
    loaded = load_config(config, overrides)
    asked = {"episodes": episodes, "seed": seed, "config": loaded.resolved, "files": loaded.files}
    request: dict[str, Any] = asked | {"format_version": FORMAT_VERSION}
    if shard_size is not None:
        request["shard_size"] = shard_size
    _writing.check_folder(folder, request, overwrite=overwrite)

    with ExitStack() as stack:
        run = stack.enter_context(task_runner(scheduler, workers))
        recipe = Recipe(config, tuple(overrides), loaded.resolved, loaded.files)
        here = scheduler is None and workers is None
        if here:
            stack.callback(Recipe.release)

        def survey() -> Survey:
            """On a worker if there are any, since this machine may not have their kind of device."""
            return recipe.simulator(loaded).survey() if here else next(run(Recipe.survey, [recipe]))[1]

        if overwrite or not (folder / MANIFEST).exists():
            planned = _plan(request, survey())
            with explained_if_full(folder):
                _writing.start(folder, planned, overwrite=overwrite)
            _writing.check_folder(folder, request, overwrite=False)  # another writer may have been quicker
        manifest = Manifest.read(folder)
        _writing.remove_leftovers(folder)

        mine = range(index, manifest.shards, jobs)
        finished = {shard for shard in mine if shard_path(folder, shard).exists()}
        damaged = set()
        for shard, damage in run(partial(_writing.find_damage, folder, manifest, thorough=verify), finished):
            if damage:
                warnings.warn(f"{damage}, so it is written again", stacklevel=2)
                damaged.add(shard)

        shards = [shard for shard in mine if shard not in finished or shard in damaged]
        total = sum(len(manifest.episodes_in(shard)) for shard in shards)
        if shards:
            found = survey()
            warn_of_changes(folder, manifest, found)
            _warn_if_tight(folder, total * found.episode_bytes)

        def write(shards: list[int]) -> Written:
            if here:
                return recipe.simulator().write(
                    folder, manifest, shards, damaged, lambda n: progress(n, total)
                )
            written = Written()
            for _, part in run(partial(recipe.write, folder, manifest, damaged), shards):
                written += part
                progress(part.simulated, total)
            return written

        written = write(shards) if shards else Written()
        if written.busy:  # their writers have had time to finish, or to die
            busy, written.busy = written.busy, []
            written += write(busy)
    if written.busy:
        raise FileExistsError(
            f"another process is writing {shard_path(folder, min(written.busy))}. This one has written "
            f"{written.simulated:,} other episodes. If that one fails, run the same command again."
        )
    missing = sum(not shard_path(folder, shard).exists() for shard in range(manifest.shards))
    share = sum(len(manifest.episodes_in(shard)) for shard in mine)
    return Outcome(share, written.simulated, written.diverged, manifest.shards, missing)


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to build the episode, which it then keeps compiled from one shard to the next."""

    config: str
    overrides: tuple[str, ...]
    resolved: dict[str, Any]
    files: dict[str, str]
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    _held: ClassVar[dict[str, Simulator]] = {}  # one at most

    def simulator(self, loaded: LoadedConfig | None = None) -> Simulator:
        if self.token not in self._held:
            self.release()
            loaded = loaded or load_config(self.config, self.overrides)
            edited = [file for file, digest in loaded.files.items() if self.files.get(file, digest) != digest]
            if edited or loaded.resolved != self.resolved:
                raise ValueError(
                    f"a worker finds {edited[0] if edited else self.config} different from what this command "
                    "read. Was it edited meanwhile, or is worldmodel installed elsewhere on that machine?"
                )
            self._held[self.token] = Simulator(loaded)
        return self._held[self.token]

    def survey(self) -> Survey:
        return self.simulator().survey()

    def write(self, folder: Path, manifest: Manifest, damaged: set[int], shard: int) -> Written:
        return self.simulator().write(folder, manifest, [shard], damaged)

    @classmethod
    def release(cls) -> None:
        while cls._held:
            cls._held.popitem()[1].close()


def _check_numbers(episodes: int, seed: int, job: str | None, shard_size: int | None) -> tuple[int, int]:
    """Returns the job's number, and how many jobs there are."""
    checks.count("--episodes", episodes, MAX_EPISODES)
    if not 0 <= seed <= MAX_SEED:
        raise ValueError(f"--seed must be from 0 to {MAX_SEED:,}, not {seed}")
    if shard_size is not None:
        checks.count("--shard-size", shard_size, MAX_EPISODES)
    _check_shard_count(episodes, shard_size or SHARD_SIZE)
    if job is None:
        return 0, 1
    parts = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", job.strip())
    if not parts or int(parts[1]) >= int(parts[2]):
        raise ValueError(f"--shard takes I/N with I from 0 to N - 1, such as 0/4 to 3/4, not {job!r}")
    return int(parts[1]), int(parts[2])


def _check_shard_count(episodes: int, shard_size: int) -> None:
    if episodes > shard_size * MAX_SHARDS:
        raise ValueError(
            f"{episodes:,} episodes would take over {MAX_SHARDS:,} shards: "
            f"give a --shard-size of at least {-(-episodes // MAX_SHARDS):,}"
        )


def _plan(request: dict[str, Any], survey: Survey) -> Manifest:
    fits = 2 ** int(math.log2(max(1, SHARD_BYTES / survey.episode_bytes)))
    shard_size = request.get("shard_size", min(SHARD_SIZE, fits))
    _check_shard_count(request["episodes"], shard_size)
    chunk_size = min(survey.chunk_size, shard_size, 2 ** math.ceil(math.log2(request["episodes"])))
    return Manifest(**request | {"shard_size": shard_size}, chunk_size=chunk_size, versions=survey.versions)


def _warn_if_tight(folder: Path, needed: int) -> None:
    """It is no error, since a file system may compress, and room can be made while the run goes on."""
    if needed > (free := shutil.disk_usage(folder).free):
        warnings.warn(
            f"this will take {needed / 1e9:,.3g} GB, and {folder} has {free / 1e9:,.3g} GB free", stacklevel=2
        )
