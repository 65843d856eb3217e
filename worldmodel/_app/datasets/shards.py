"""What one process does towards a data set: compile the episode once, and stream its records into shards."""

import errno
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..._episode.simulation import batched_episode, by_body
from ..._runtime import hdf5
from ...store import _writing
from ...store._locking import Draft
from ...store._manifest import Manifest, shard_path
from ..config import LoadedConfig

MAX_EPISODES = 2**32  # the number of keys that one seed gives
PACKAGES = ("worldmodel", "jax", "jaxlib", "numpyro", "brax", "mujoco", "numba", "numpy", "trimesh", "h5py")


@dataclass
class Written:
    """Counts of episodes, and the shards that were left to another process because it had them."""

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

    def survey(self) -> tuple[int, dict[str, str]]:
        """The bytes in a record, and what it is made with."""
        size = sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(self._like))
        return size, {name: version(name) for name in PACKAGES} | {"device": jax.devices()[0].device_kind}

    def chunk_size(self, most: int) -> int:
        """As for an endless batch, so that the chunk, and with it the rounding, does not depend on the cores."""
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

        Three things overlap: later chunks are computed, this one is written, and the last shard is flushed.
        """
        written = Written()
        claimed: deque[tuple[Draft, range]] = deque()  # in the order in which their chunks will come

        def keys() -> Iterator[np.ndarray]:
            for shard in shards:
                try:
                    draft = Draft(shard_path(folder, shard))
                except BlockingIOError:
                    written.busy.append(shard)
                    continue
                if draft.path.exists() and shard not in damaged:
                    draft.close()
                    continue
                claimed.append((draft, manifest.episodes_in(shard)))
                yield from _keys_in_chunks(manifest, shard)

        def counted(pieces: Iterable[Any]) -> Iterator[Any]:
            for piece in pieces:
                yield by_body(piece)
                written.simulated += len(piece["diverged"])
                written.diverged += int(piece["diverged"].sum())
                progress(len(piece["diverged"]))

        def publish(draft: Draft) -> None:
            with draft:
                if Manifest.read(folder) != manifest:
                    raise FileExistsError(f"{folder} was overwritten with another run meanwhile")
                draft.publish()

        stream = self._run.stream(self._keys, keys(), self._shared, manifest.chunk_size)
        flushing: Future[None] | None = None
        try:
            with explained_if_full(folder), ThreadPoolExecutor(1) as flusher, closing(stream) as results:
                for first in results:
                    draft, episodes = claimed[0]
                    rest = itertools.islice(results, len(episodes[:: manifest.chunk_size]) - 1)
                    pieces = itertools.chain([first], rest)
                    _writing.write_shard(draft, episodes, self._like, counted(pieces))
                    earlier, flushing = flushing, flusher.submit(publish, claimed.popleft()[0])
                    if earlier:
                        earlier.result()
                if flushing:
                    flushing.result()
        finally:
            for draft, _ in claimed:
                draft.close()
        return written


@contextmanager
def explained_if_full(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"there is no room to write in {folder} ({error.strerror}). Finished shards are kept: "
            "make room, and run the same command again to go on from here."
        ) from None


def _keys_in_chunks(manifest: Manifest, shard: int) -> Iterator[np.ndarray]:
    episodes = manifest.episodes_in(shard)
    for start in episodes[:: manifest.chunk_size]:
        numbers = np.arange(start, start + manifest.chunk_size).astype(np.uint32)
        yield np.asarray(_key_data(np.uint32(manifest.seed), numbers))[: episodes.stop - start]


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def _key_data(seed: jax.Array, episode: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.key(seed), episode))
