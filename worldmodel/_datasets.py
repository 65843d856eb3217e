"""Simulate a config's episodes straight into a folder."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import _checks as checks
from . import _hdf5
from ._config import LoadedConfig
from ._episode.simulation import batched_episode
from .store import _writing
from .store._manifest import Manifest

SHARD_SIZE = 1024
MAX_EPISODES = 2**32  # the number of keys that one seed gives
MAX_SEED = 2**32 - 1
PACKAGES = ("worldmodel", "jax", "jaxlib", "numpyro", "brax", "mujoco", "numba", "numpy", "trimesh", "h5py")


def simulate_to_folder(
    config: LoadedConfig,
    folder: Path,
    *,
    episodes: int,
    seed: int,
    overwrite: bool,
    progress: Callable[[int], None],
) -> tuple[int, int]:
    """Write the shards that `folder` lacks. Returns how many episodes were simulated, and how many diverged."""
    checks.count("--episodes", episodes, MAX_EPISODES)
    if not 0 <= seed <= MAX_SEED:
        raise ValueError(f"--seed must be from 0 to {MAX_SEED:,}, not {seed}")
    request: dict[str, Any] = {
        "episodes": episodes,
        "seed": seed,
        "config": config.resolved,
        "files": config.files,
    }
    _writing.check_folder(folder, request, overwrite=overwrite)

    with config.episode() as episode:
        run, shared = batched_episode(episode, ())
        keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), 1))
        like = run.result(keys, shared)
        if list(like) == ["diverged"]:
            raise ValueError(
                "the episode records nothing: it has no scene, numpyro.sample or numpyro.deterministic"
            )
        _hdf5.check_storable(like)
        chunk = min(run.chunk_size(keys, shared, episodes), SHARD_SIZE)
        versions = {name: version(name) for name in PACKAGES}
        planned = Manifest(shard_size=SHARD_SIZE, chunk_size=chunk, versions=versions, **request)
        manifest = _writing.start(folder, planned, overwrite=overwrite)
        _writing.check_folder(folder, request, overwrite=False)  # another writer may have been quicker

        shards = [shard for shard in range(manifest.shards) if not _writing.is_finished(folder, shard)]
        simulated, diverged = sum(len(manifest.episodes_in(shard)) for shard in shards), 0
        progress(episodes - simulated)

        def counted(pieces: Iterator[Any]) -> Iterator[Any]:
            nonlocal diverged
            for piece in pieces:
                yield piece
                diverged += int(piece["diverged"].sum())
                progress(len(piece["diverged"]))

        pieces = itertools.chain.from_iterable(_keys_in_chunks(manifest, shard) for shard in shards)
        with closing(run.stream(keys, pieces, shared, manifest.chunk_size)) as results:
            for shard in shards:
                chunks = len(manifest.episodes_in(shard)[:: manifest.chunk_size])
                _writing.write_shard(
                    folder, manifest, shard, like, counted(itertools.islice(results, chunks))
                )
    return simulated, diverged


def _keys_in_chunks(manifest: Manifest, shard: int) -> Iterator[np.ndarray]:
    episodes = manifest.episodes_in(shard)
    numbers = np.arange(episodes.start, episodes.start + manifest.shard_size).astype(np.uint32)
    data = np.asarray(_key_data(np.uint32(manifest.seed), numbers))[: len(episodes)]
    return (data[start : start + manifest.chunk_size] for start in range(0, len(data), manifest.chunk_size))


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def _key_data(seed: jax.Array, episode: jax.Array) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(jax.random.key(seed), episode))
