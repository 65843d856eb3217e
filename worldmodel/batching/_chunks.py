"""Map a function over a batch of any size: in chunks of one compiled shape, on every core or device.

XLA makes poor use of several cores within one program of many small operations. So on the CPU each core gets
a thread, which runs whole chunks by itself. With several devices, each chunk is split evenly between them.
"""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from .. import _checks as checks
from ._host_errors import original_errors

# Samples for each device. On the CPU a small chunk stays in cache; an accelerator needs many to be busy.
CPU_CHUNK = 64
ACCELERATOR_FACTOR = 64
CHUNK_BYTES = 2**28  # of results, for each device


class ChunkedMap:
    """`fn(sample, shared)` over a batch of samples, remembering what it has compiled."""

    def __init__(self, fn: Callable[[Any, Any], Any]) -> None:
        self._fn = jax.jit(fn)  # so that finding the results' shapes and compiling share one trace
        self._results: dict[Hashable, Any] = {}
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def __call__(
        self, samples: Any, shared: Any, *, chunk: int | None = None, per_core: int = CPU_CHUNK
    ) -> Any:
        """The results for all samples, stacked in NumPy arrays."""
        total = _length(samples)
        chunk = (
            self.chunk_size(samples, shared, total, per_core)
            if chunk is None
            else checks.count("chunk", chunk)
        )
        results = jax.tree.map(
            lambda leaf: np.empty((total, *leaf.shape), leaf.dtype), self.result(samples, shared)
        )
        starts, data = range(0, total, chunk), to_data(samples)
        pieces = (jax.tree.map(itemgetter(slice(start, start + chunk)), data) for start in starts)
        for start, found in zip(starts, self.stream(samples, pieces, shared, chunk), strict=True):
            for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                result[start : start + chunk] = leaf
        return results

    def stream(self, like: Any, pieces: Iterable[Any], shared: Any, chunk: int) -> Generator[Any, None, None]:
        """The results for each piece in turn, computed a little ahead.

        A piece holds at most `chunk` samples of the same kind as those in `like`, as `to_data` gives them.
        """
        devices = _devices()[:chunk]
        mesh = Mesh(devices, ("batch",))
        padded = math.ceil(chunk / len(devices)) * len(devices)
        program = self._compiled(like, shared, padded, mesh)
        everywhere = NamedSharding(mesh, jax.P())
        shared = jax.tree.map(
            lambda leaf: leaf if _is_small(leaf) else jax.device_put(leaf, everywhere), shared
        )
        x64 = jax.enable_x64.value  # a thread does not inherit it

        def run(piece: Any) -> Any:
            size = _length(piece)
            # Padding repeats a real sample, so it cannot fail where the batch would not.
            rows = np.minimum(np.arange(padded), size - 1)
            with original_errors(), jax.enable_x64(x64):
                found = program(jax.tree.map(itemgetter(rows), piece), shared)
                return jax.tree.map(lambda leaf: np.asarray(leaf)[:size], found)

        workers = _workers(devices)
        pool = _pool(workers, os.getpid())
        pending: deque[Future[Any]] = deque()
        try:
            for piece in pieces:
                pending.append(pool.submit(run, piece))
                if len(pending) > 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])

    def result(self, samples: Any, shared: Any) -> Any:
        """The shapes and dtypes of one sample's result."""
        signature = _signature(samples, shared)
        if signature not in self._results:
            self._results[signature] = self._fn.eval_shape(_shaped(samples, ()), shared)
        return self._results[signature]

    def chunk_size(self, samples: Any, shared: Any, total: int, per_core: int = CPU_CHUNK) -> int:
        """A chunk that keeps every worker busy and fits in memory. Few sizes occur, so few are compiled.

        `per_core` is how many samples suit one core of a CPU.
        """
        devices = _devices()
        result = self.result(samples, shared)
        sample_bytes = max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(result)))
        fits = 2 ** int(math.log2(max(1, CHUNK_BYTES / sample_bytes)))
        share = 2 ** math.ceil(math.log2(max(1, total / _workers(devices) / len(devices))))
        preferred = per_core * (1 if devices[0].platform == "cpu" else ACCELERATOR_FACTOR)
        return min(min(preferred, fits, share) * len(devices), 2 ** math.ceil(math.log2(total)))

    def _compiled(self, samples: Any, shared: Any, size: int, mesh: Mesh) -> Any:
        signature = _signature(samples, shared), size, mesh
        if signature not in self._programs:
            samples = _shaped(samples, (size,))
            shared = jax.tree.map(lambda leaf: _like(jax.typeof(leaf)), shared)

            def batch(data: Any, shared: Any) -> Any:
                return jax.vmap(self._fn, (0, None))(jax.tree.map(_restore_key, samples, data), shared)

            split = (jax.P("batch"), jax.P())
            if mesh.size > 1:
                batch = jax.shard_map(batch, mesh=mesh, in_specs=split, out_specs=split[0], check_vma=False)
            data = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if _is_key(leaf) else leaf, samples
            )
            shardings = tuple(NamedSharding(mesh, spec) for spec in split)
            lowered = jax.jit(batch, in_shardings=shardings).lower(data, shared)
            self._programs[signature] = lowered.compile(_compiler_options(mesh))
        return self._programs[signature]


def to_data(samples: Any) -> Any:
    """Samples in NumPy, which slices them without compiling anything. Keys become their raw data."""
    return jax.tree.map(
        lambda leaf: np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf), samples
    )


def _signature(samples: Any, shared: Any) -> Hashable:
    """All that a trace depends on. A sampler asks for it hundreds of times a second, so it is kept cheap."""
    (rows, row_tree), (common, common_tree) = jax.tree.flatten(samples), jax.tree.flatten(shared)
    types = *((leaf.shape[1:], leaf.dtype) for leaf in rows), *map(jax.typeof, common)
    return row_tree, common_tree, types, jax.enable_x64.value


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Threads last from call to call, but do not survive a fork."""
    return ThreadPoolExecutor(workers, "worldmodel-chunks")


def _compiler_options(mesh: Mesh) -> dict[str, Any]:
    """On the CPU, jaxlib 0.10 can get a sum of sums wrong when it hands both to YNNPACK. Products are safe."""
    if mesh.devices.flat[0].platform == "cpu" and jax.__version_info__ < (0, 12):
        return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}
    return {}


def _is_small(leaf: Any) -> bool:
    """Passing it with every chunk costs less than one `device_put`."""
    return not isinstance(leaf, jax.Array) and getattr(leaf, "nbytes", 0) < 2**16


def _length(samples: Any) -> int:
    return len(jax.tree.leaves(samples)[0])


def _devices() -> list[Any]:
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def _workers(devices: list[Any]) -> int:
    if devices[0].platform != "cpu":
        return 2  # one copies results or renders on the host while the other computes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // len(devices))


def _shaped(samples: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(batch + leaf.shape[1:], jax.typeof(leaf).dtype), samples
    )


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _restore_key(original: Any, data: Any) -> Any:
    return jax.random.wrap_key_data(data, dtype=original.dtype) if _is_key(original) else data
