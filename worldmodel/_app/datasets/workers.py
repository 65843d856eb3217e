"""Simulate shards, in this process or on Dask workers. Each compiles the episode once, and streams its records."""

import itertools
import math
import os
import uuid
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from worldmodel_renderers._numba import in_parallel

from ... import _physics
from ..._episode.simulation import batched_episode, by_body
from ..._runtime import hdf5
from ..._runtime.files import AtomicFile, explain_full_disk
from ..._runtime.threads import map_in_order
from ...store._manifest import Manifest, shard_path
from ...store._shard import compress, write_shard
from ..cluster import TaskRunner
from ..config import LoadedConfig, load_config
from ..config.comparison import first_difference

T = TypeVar("T")

MAX_EPISODES = 2**32  # the number of keys that one seed gives
PACKAGES = ("worldmodel", "jax", "jaxlib", "numpyro", "brax", "mujoco", "numba", "numpy", "trimesh", "h5py")


@dataclass
class Written:
    """Counts of episodes, and the shards that were skipped because another process had locked them."""

    simulated: int = 0
    diverged: int = 0
    busy: list[int] = field(default_factory=list)

    def __add__(self, other: "Written") -> "Written":
        return Written(
            self.simulated + other.simulated, self.diverged + other.diverged, self.busy + other.busy
        )


class Simulator:
    """A config's episode, ready to run. Close it to free its renderer."""

    def __init__(self, config: LoadedConfig) -> None:
        with ExitStack() as stack:
            self._run, self._shared = batched_episode(stack.enter_context(config.episode()), ())
            self._keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
            self._like = jax.eval_shape(by_body, self._run.result(self._keys, self._shared))
            if list(self._like) == ["diverged"]:
                raise ValueError(
                    "the episode records nothing: it has no scene, numpyro.sample or numpyro.deterministic"
                )
            hdf5.check_storable(self._like)
            self.close = stack.pop_all().close

    def describe(self) -> tuple[int, dict[str, str]]:
        """The bytes in a record, and the versions of the packages, physics and device that compute it."""
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._like))
        others = {"physics": _physics.VERSION, "device": jax.devices()[0].device_kind}
        return size, {name: version(name) for name in PACKAGES} | others

    def chunk_size(self, most: int) -> int:
        """Chosen for the largest batch, so that neither it nor the rounding depends on the number of cores."""
        preferred = self._run.chunk_size(self._keys, self._shared, MAX_EPISODES)
        return self._run.fitted(self._keys, self._shared, min(preferred, most))

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        shards: Iterable[int],
        damaged: Collection[int] = (),
        progress: Callable[[int], None] = lambda count: None,
    ) -> Written:
        """Write those of `shards` that are missing or `damaged`, and that no other process is writing.

        While one chunk is written, later ones are computed and compressed, and the last shard is flushed.
        """
        written = Written()
        claimed: deque[tuple[AtomicFile, range]] = deque()  # in the order in which their chunks will come

        def keys() -> Iterator[np.ndarray]:
            for shard in shards:
                try:
                    target = AtomicFile(shard_path(folder, shard))
                except BlockingIOError:
                    written.busy.append(shard)
                    continue
                if target.path.exists() and shard not in damaged:
                    target.close()
                    continue
                claimed.append((target, manifest.episodes_in(shard)))
                yield from _keys_in_chunks(manifest, shard)

        def counted(pieces: Iterable[Any]) -> Iterator[Any]:
            for piece in pieces:
                yield piece
                written.simulated += len(piece["diverged"])
                written.diverged += int(piece["diverged"].sum())
                progress(len(piece["diverged"]))

        def commit(target: AtomicFile) -> None:
            with target:
                if manifest_difference(Manifest.read(folder), manifest.to_json()):
                    raise FileExistsError(f"{folder} was overwritten with another data set meanwhile")
                target.commit()
                if hasattr(os, "posix_fadvise"):  # or shards push everything else out of the page cache
                    os.posix_fadvise(target.file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        flushing: Future[None] | None = None
        try:
            with (
                explain_full_disk(folder, "Finished shards are kept"),
                ThreadPoolExecutor(1) as flusher,
                closing(self._compressed(keys(), manifest)) as results,
            ):
                for first in results:
                    target, episodes = claimed[0]
                    rest = itertools.islice(results, len(episodes[:: manifest.chunk_size]) - 1)
                    pieces = itertools.chain([first], rest)
                    write_shard(target, episodes, self._like, counted(pieces), manifest.format_version)
                    earlier, flushing = flushing, flusher.submit(commit, claimed.popleft()[0])
                    if earlier:
                        earlier.result()
                if flushing:
                    flushing.result()
        finally:
            for target, _ in claimed:
                target.close()
        return written

    def _compressed(self, chunks: Iterable[np.ndarray], manifest: Manifest) -> Generator[Any, None, None]:
        """The records for each chunk of keys. Those that wait their turn are compressed already, to save memory."""
        run, workers = self._run.runner(self._keys, self._shared, manifest.chunk_size)
        yield from map_in_order(
            lambda keys: compress(by_body(run(keys)), manifest.format_version, _map_rows), chunks, workers
        )


def _map_rows(function: Callable[[np.ndarray], Any], rows: np.ndarray) -> list[Any]:
    """On this thread and any free cores, since an accelerator has fewer workers than its machine has cores."""
    results = [None] * len(rows)

    def work(parts: Iterator[slice]) -> None:
        for part in parts:
            results[part] = map(function, rows[part])

    in_parallel(work, len(rows), least=1)
    return results


@dataclass(frozen=True)
class ConfigReference:
    """What a worker needs to load a command's config, and to check that it finds the same."""

    config: str
    overrides: tuple[str, ...]
    resolved: dict[str, Any]
    files: dict[str, str]
    command_id: str = field(default_factory=lambda: uuid.uuid4().hex)


class WorkerPool:
    """The simulators of one command: one in this process if `local` is given, or else one on each Dask worker."""

    def __init__(self, run: TaskRunner, reference: ConfigReference, local: LoadedConfig | None) -> None:
        self.run, self._reference, self._local = run, reference, local
        self._simulator: Simulator | None = None

    def call(self, method: Callable[[Simulator], T]) -> T:
        """Runs on a worker if there are any, since this machine may not have their kind of device."""
        if self._local is None:
            return next(self.run(partial(_on_worker, self._reference), [method]))[1]
        self._simulator = self._simulator or Simulator(self._local)
        return method(self._simulator)

    def write(
        self,
        folder: Path,
        manifest: Manifest,
        shards: list[int],
        damaged: set[int],
        progress: Callable[[int], None],
    ) -> Written:
        """This process streams from one shard into the next. A worker takes one at a time."""
        if self._local is not None:
            return self.call(lambda simulator: simulator.write(folder, manifest, shards, damaged, progress))
        written = Written()
        for _, part in self.run(
            partial(_write_on_worker, self._reference, folder, manifest, damaged), shards
        ):
            written += part
            progress(part.simulated)
        return written

    def close(self) -> None:
        if self._simulator:
            self._simulator.close()


# A worker keeps the last command's simulator, so that it compiles once however many shards it writes.
_simulators: dict[str, Simulator] = {}


def _on_worker(reference: ConfigReference, method: Callable[[Simulator], T]) -> T:
    if reference.command_id not in _simulators:
        while _simulators:
            _simulators.popitem()[1].close()
        loaded = load_config(reference.config, reference.overrides)
        edited = [
            file for file, digest in loaded.files.items() if reference.files.get(file, digest) != digest
        ]
        if edited or loaded.resolved != reference.resolved:
            raise ValueError(
                f"a worker finds {edited[0] if edited else reference.config} different from what this command "
                "read. Was it edited meanwhile, or is worldmodel installed elsewhere on that machine?"
            )
        _simulators[reference.command_id] = Simulator(loaded)
    return method(_simulators[reference.command_id])


def _write_on_worker(
    reference: ConfigReference, folder: Path, manifest: Manifest, damaged: set[int], shard: int
) -> Written:
    return _on_worker(reference, lambda simulator: simulator.write(folder, manifest, [shard], damaged))


def manifest_difference(stored: Manifest, request: dict[str, Any]) -> str | None:
    """How a stored data set differs from these fields of a manifest, other than in where its files are."""
    for key in ("format_version", "episodes", "seed", "shard_size", "chunk_size"):
        if key in request and getattr(stored, key) != request[key]:
            return f"{key} was {getattr(stored, key)} and is now {request[key]}"
    return first_difference(stored.config, stored.files, request["config"], request["files"])


def _keys_in_chunks(manifest: Manifest, shard: int) -> Iterator[np.ndarray]:
    episodes = manifest.episodes_in(shard)
    for start in episodes[:: manifest.chunk_size]:
        numbers = np.arange(start, start + manifest.chunk_size).astype(np.uint32)
        yield np.asarray(_key_data(np.uint32(manifest.seed), numbers))[: episodes.stop - start]


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def _key_data(seed: jax.Array, episode: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.key(seed), episode))
