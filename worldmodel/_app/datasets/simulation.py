"""Simulate a data set into a folder, or resume one. A crash loses no finished shard, and writers can share a folder."""

import json
import math
import re
import shutil
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..._runtime import checks
from ..._runtime.files import PARTIAL, AtomicFile, explain_full_disk
from ...store._manifest import MANIFEST, SHARD_PATTERN, Manifest, shard_path
from ...store._shard import find_damage
from ..cluster import task_runner
from ..config import load_config
from .workers import MAX_EPISODES, ConfigReference, Simulator, WorkerPool, Written, manifest_difference

SHARD_SIZE = 1024  # episodes, unless they would take more than SHARD_BYTES before compression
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

    `progress` is called with the number of episodes just written, and the number to simulate in all.
    """
    index, jobs = _check_numbers(episodes, seed, job, shard_size)
    if overwrite and jobs > 1:
        raise ValueError("--overwrite would make each job remove the others' shards: empty the folder first")
    loaded = load_config(config, overrides)
    request = {"episodes": episodes, "seed": seed, "config": loaded.resolved, "files": loaded.files}
    if shard_size is not None:
        request["shard_size"] = shard_size
    stored = _stored_manifest(folder, request, overwrite=overwrite)

    reference = ConfigReference(config, tuple(overrides), loaded.resolved, loaded.files)
    local = loaded if scheduler is None and workers is None else None
    with task_runner(scheduler, workers) as run, closing(WorkerPool(run, reference, local)) as pool:
        manifest = stored or _plan(pool, request)
        if stored is None or stored.files != loaded.files:
            with explain_full_disk(folder, "Finished shards are kept"):
                manifest = _write_manifest(folder, manifest, request, overwrite=overwrite)
        assigned = range(index, manifest.shards, jobs)
        written = _complete(pool, folder, manifest, assigned, verify, progress)
    if written.busy:
        raise FileExistsError(
            f"another process is writing {shard_path(folder, min(written.busy))}. This one has written "
            f"{written.simulated:,} other episodes. If that one fails, run the same command again."
        )
    missing = sum(not shard_path(folder, shard).exists() for shard in range(manifest.shards))
    share = sum(len(manifest.episodes_in(shard)) for shard in assigned)
    return Outcome(share, written.simulated, written.diverged, manifest.shards, missing)


def _stored_manifest(folder: Path, request: dict[str, Any], *, overwrite: bool) -> Manifest | None:
    """The manifest to resume from, if there is one. A folder that holds anything else is refused."""
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file, but --out names a folder")
    # Listed first, since another job may write the manifest and a shard at any moment.
    is_empty = all(path.name.endswith(PARTIAL) for path in folder.glob("*"))
    if not (folder / MANIFEST).exists():
        if not is_empty:
            raise FileExistsError(
                f"{folder} holds other files and is not a data set: choose a new or empty folder"
            )
        return None
    stored = Manifest.read(folder)
    if not overwrite and stored.format_version == 1:
        raise FileExistsError(
            f"{folder} has format version 1, which can be read but not resumed: "
            "choose another folder, or give --overwrite"
        )
    if not overwrite and (change := manifest_difference(stored, request)):
        raise FileExistsError(
            f"{folder} holds a different data set ({change}): choose another folder, or give --overwrite"
        )
    return None if overwrite else stored


def _write_manifest(folder: Path, planned: Manifest, request: dict[str, Any], *, overwrite: bool) -> Manifest:
    """If the folder has one, perhaps from a quicker job, only its paths change, for `show` and `export` to use."""
    folder.mkdir(parents=True, exist_ok=True)
    with AtomicFile(folder / MANIFEST, wait=True) as new:
        if not new.exclusive:
            raise OSError(f"{folder} is on a file system that has no locks (flock)")
        stored = _stored_manifest(folder, request, overwrite=overwrite)
        manifest = replace(stored or planned, config=request["config"], files=request["files"])
        if manifest != stored:
            if overwrite:
                _remove_shards(folder)
            new.write(json.dumps(manifest.to_json(), indent=2).encode() + b"\n")
            new.commit()
    return manifest


def _remove_shards(folder: Path) -> None:
    with ExitStack() as locks:
        for shard in (path.with_suffix("") for path in folder.glob(SHARD_PATTERN + PARTIAL)):
            try:
                locks.enter_context(AtomicFile(shard))
            except BlockingIOError:
                raise FileExistsError(
                    f"another process is writing {shard}: stop it before you overwrite"
                ) from None
        for shard in folder.glob(SHARD_PATTERN):
            shard.unlink()


def _remove_leftovers(folder: Path) -> None:
    """Remove the partial copies of files that are finished. Those of the others are taken over by their writers."""
    for path in [*folder.glob(SHARD_PATTERN + PARTIAL), *folder.glob(MANIFEST + PARTIAL)]:
        if path.with_suffix("").exists():
            with suppress(BlockingIOError):
                AtomicFile(path.with_suffix("")).close()


def _plan(pool: WorkerPool, request: dict[str, Any]) -> Manifest:
    episode_bytes, versions = pool.call(Simulator.describe)
    fits = 2 ** int(math.log2(max(1, SHARD_BYTES / episode_bytes)))
    shard_size = request.get("shard_size", min(SHARD_SIZE, fits))
    _check_shard_count(request["episodes"], shard_size)
    most = min(shard_size, 2 ** math.ceil(math.log2(request["episodes"])))
    chunk_size = pool.call(partial(Simulator.chunk_size, most=most))
    return Manifest(**request | {"shard_size": shard_size}, chunk_size=chunk_size, versions=versions)


def _complete(
    pool: WorkerPool,
    folder: Path,
    manifest: Manifest,
    assigned: range,
    verify: bool,
    progress: Callable[[int, int], None],
) -> Written:
    _remove_leftovers(folder)
    finished = {shard for shard in assigned if shard_path(folder, shard).exists()}
    damaged = set()
    for shard, damage in pool.run(partial(find_damage, folder, manifest, thorough=verify), finished):
        if damage:
            warnings.warn(f"{damage}, so it is written again", stacklevel=2)
            damaged.add(shard)
    shards = [shard for shard in assigned if shard not in finished or shard in damaged]
    if not shards:
        return Written()

    total = sum(len(manifest.episodes_in(shard)) for shard in shards)
    episode_bytes, versions = pool.call(Simulator.describe)
    _check_versions(folder, manifest.versions, versions)
    _warn_if_no_room(folder, total * episode_bytes)
    write = partial(
        pool.write, folder, manifest, damaged=damaged, progress=lambda count: progress(count, total)
    )
    first = write(shards)
    # Try the locked shards again: by now their writers may have finished or died.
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


def _check_versions(folder: Path, then: dict[str, str], now: dict[str, str]) -> None:
    if (physics := then.get("physics", "1")) != now["physics"]:  # version 1 was not recorded
        raise FileExistsError(
            f"{folder} was begun with version {physics} of the physics, and this is version {now['physics']}, whose "
            "episodes differ: finish it with the worldmodel that began it, choose another folder, or give --overwrite"
        )
    changed = [name for name in now if then.get(name, now[name]) != now[name]]
    if changed:
        changes = "; ".join(f"{name} was {then[name]} and is now {now[name]}" for name in changed)
        warnings.warn(f"new shards of {folder} may round differently: {changes}", stacklevel=2)


def _warn_if_no_room(folder: Path, needed: int) -> None:
    """It is no error, since compression may save enough, and room can be made while the run goes on."""
    if needed > (free := shutil.disk_usage(folder).free):
        warnings.warn(
            f"this takes {needed / 1e9:,.3g} GB before compression, and {folder} has {free / 1e9:,.3g} GB free",
            stacklevel=2,
        )
