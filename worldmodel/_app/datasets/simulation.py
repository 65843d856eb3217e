"""Bring a folder to hold the data set that was asked for, with this process or with Dask's workers."""

import math
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..._runtime import checks
from ...store import _writing
from ...store._manifest import FORMAT_VERSION, MANIFEST, Manifest, shard_path
from ..cluster import task_runner
from ..config import load_config
from .crew import Crew, Recipe
from .shards import MAX_EPISODES, Simulator, Written, explained_if_full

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

    recipe = Recipe(config, tuple(overrides), loaded.resolved, loaded.files)
    with task_runner(scheduler, workers) as run:
        here = scheduler is None and workers is None
        with closing(Crew(run, recipe, loaded if here else None)) as crew:
            if overwrite or not (folder / MANIFEST).exists():
                planned = _plan(crew, request)
                with explained_if_full(folder):
                    _writing.start(folder, planned, overwrite=overwrite)
                _writing.check_folder(
                    folder, request, overwrite=False
                )  # another writer may have been quicker
            manifest = Manifest.read(folder)
            mine = range(index, manifest.shards, jobs)
            written = _complete(crew, folder, manifest, mine, verify, progress)
    if written.busy:
        raise FileExistsError(
            f"another process is writing {shard_path(folder, min(written.busy))}. This one has written "
            f"{written.simulated:,} other episodes. If that one fails, run the same command again."
        )
    missing = sum(not shard_path(folder, shard).exists() for shard in range(manifest.shards))
    share = sum(len(manifest.episodes_in(shard)) for shard in mine)
    return Outcome(share, written.simulated, written.diverged, manifest.shards, missing)


def _plan(crew: Crew, request: dict[str, Any]) -> Manifest:
    episode_bytes, versions = crew.ask(Simulator.survey)
    fits = 2 ** int(math.log2(max(1, SHARD_BYTES / episode_bytes)))
    shard_size = request.get("shard_size", min(SHARD_SIZE, fits))
    _check_shard_count(request["episodes"], shard_size)
    most = min(shard_size, 2 ** math.ceil(math.log2(request["episodes"])))
    chunk_size = crew.ask(partial(Simulator.chunk_size, most=most))
    return Manifest(**request | {"shard_size": shard_size}, chunk_size=chunk_size, versions=versions)


def _complete(
    crew: Crew,
    folder: Path,
    manifest: Manifest,
    mine: range,
    verify: bool,
    progress: Callable[[int, int], None],
) -> Written:
    _writing.remove_leftovers(folder)
    finished = {shard for shard in mine if shard_path(folder, shard).exists()}
    damaged = set()
    for shard, damage in crew.run(partial(_writing.find_damage, folder, manifest, thorough=verify), finished):
        if damage:
            warnings.warn(f"{damage}, so it is written again", stacklevel=2)
            damaged.add(shard)
    shards = [shard for shard in mine if shard not in finished or shard in damaged]
    if not shards:
        return Written()

    total = sum(len(manifest.episodes_in(shard)) for shard in shards)
    episode_bytes, versions = crew.ask(Simulator.survey)
    _warn_of_changes(folder, manifest.versions, versions)
    _warn_if_tight(folder, total * episode_bytes)
    write = partial(
        crew.write, folder, manifest, damaged=damaged, progress=lambda count: progress(count, total)
    )
    first = write(shards)
    # The writers of those that were busy have had time to finish, or to die.
    return replace(first, busy=[]) + write(first.busy) if first.busy else first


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


def _warn_of_changes(folder: Path, then: dict[str, str], now: dict[str, str]) -> None:
    changed = [name for name in now if then.get(name, now[name]) != now[name]]
    if changed:
        changes = "; ".join(f"{name} was {then[name]} and is now {now[name]}" for name in changed)
        warnings.warn(f"new shards of {folder} may round differently: {changes}", stacklevel=2)


def _warn_if_tight(folder: Path, needed: int) -> None:
    """It is no error, since a file system may compress, and room can be made while the run goes on."""
    if needed > (free := shutil.disk_usage(folder).free):
        warnings.warn(
            f"this will take {needed / 1e9:,.3g} GB, and {folder} has {free / 1e9:,.3g} GB free", stacklevel=2
        )
