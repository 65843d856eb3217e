"""Map a function over a batch of any size: in chunks of one compiled shape, on every core or device.

XLA makes poor use of several cores within one program of many small operations. So on the CPU each core gets
a thread, which runs whole chunks by itself. With several devices, each chunk is split evenly between them.
"""

import functools
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from .._runtime import checks
from .._runtime.arguments import is_key
from .._runtime.host_errors import original_errors
from .._runtime.programs import Work, compile_cached, no_collecting

# Samples for each device. On the CPU a small chunk stays in cache; an accelerator needs many to be busy.
CPU_CHUNK = 64
ACCELERATOR_FACTOR = 64
CHUNK_BYTES = 2**28  # of results, for each device
CPU_MEMORY = 2**31  # the budget for all running chunks together, where the device does not state its memory

DEVICE_AXIS = "worldmodel_devices"

Devices = Sequence[Any]


class ChunkedMap:
    """`fn(sample, shared)` over a batch of samples, remembering what it has compiled.

    `axis_name` names the samples of one chunk on one device, and `DEVICE_AXIS` the devices if there are several.
    """

    def __init__(
        self, fn: Callable[[Any, Any], Any], axis_name: Hashable = None, *, work: Work = Work.ANY
    ) -> None:
        self._axis_name, self._work = axis_name, work
        self._fn = jax.jit(fn)  # so that finding the results' shapes and compiling share one trace
        self._results: dict[Hashable, Any] = {}
        self._programs: dict[Hashable, Any] = {}
        self._bytes: dict[Any, int] = {}

    def __call__(
        self,
        samples: Any,
        shared: Any,
        *,
        chunk: int | None = None,
        per_core: int = CPU_CHUNK,
        memory: int | None = None,
    ) -> Any:
        """The results for all samples, stacked in NumPy arrays."""
        return self.prepared(samples, shared, chunk=chunk, per_core=per_core, memory=memory)(to_data(samples))

    def prepared(
        self,
        like: Any,
        shared: Any,
        *,
        chunk: int | None = None,
        per_core: int = CPU_CHUNK,
        memory: int | None = None,
    ) -> Callable[[Any], Any]:
        """The same for any batch shaped as `like` is, as `to_data` gives it, without planning each anew."""
        total = _length(like)
        if chunk is None:
            chunk = self.fitted(like, shared, self.chunk_size(like, shared, total, per_core), memory)
        size = checks.count("chunk", chunk)
        starts, result = range(0, total, size), self.result(like, shared)
        run, workers = self._runner(like, shared, size)

        def run_all(data: Any) -> Any:
            results = jax.tree.map(lambda leaf: np.empty((total, *leaf.shape), leaf.dtype), result)
            pieces = (jax.tree.map(itemgetter(slice(start, start + size)), data) for start in starts)
            done = map(run, pieces) if len(starts) == 1 else _in_order(run, pieces, workers)
            for start, found in zip(starts, done, strict=True):
                for whole, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                    whole[start : start + size] = leaf
            return results

        return run_all

    def stream(self, like: Any, pieces: Iterable[Any], shared: Any, chunk: int) -> Generator[Any, None, None]:
        """The results for each piece in turn, computed a little ahead.

        A piece holds at most `chunk` samples of the same kind as those in `like`, as `to_data` gives them.
        """
        run, workers = self._runner(like, shared, chunk)
        yield from _in_order(run, pieces, workers)

    def _runner(self, like: Any, shared: Any, chunk: int) -> tuple[Callable[[Any], Any], int]:
        """A function of one piece, and how many threads should call it."""
        devices = default_devices()[:chunk]
        mesh, padded = spread(chunk, devices)
        program = self.compiled(like, shared, padded, mesh)
        everywhere = NamedSharding(mesh, jax.P())
        shared = jax.tree.map(
            lambda leaf: leaf if _is_small(leaf) else jax.device_put(leaf, everywhere), shared
        )
        x64 = jax.enable_x64.value  # a thread does not inherit it
        calls = itertools.count()

        def run(piece: Any) -> Any:
            nonlocal shared
            if (size := _length(piece)) < padded:
                # Padding repeats a real sample, so it cannot fail where the batch would not.
                piece = jax.tree.map(itemgetter(np.minimum(np.arange(padded), size - 1)), piece)
            with original_errors(), jax.enable_x64(x64):
                if next(calls) == 1:  # it is being used again, so even small arrays are worth placing
                    shared = jax.device_put(shared, everywhere)
                return jax.tree.map(lambda leaf: np.asarray(leaf)[:size], program(piece, shared))

        return run, _workers(devices)

    def result(self, samples: Any, shared: Any) -> Any:
        """The shapes and dtypes of one sample's result."""
        key = signature(samples, shared)
        if key not in self._results:
            self._results[key] = self._fn.eval_shape(shaped(samples, ()), shared)
        return self._results[key]

    def chunk_size(
        self, samples: Any, shared: Any, total: int, per_core: int = CPU_CHUNK, devices: Devices = ()
    ) -> int:
        """A chunk that keeps every worker busy, and whose results fit in memory. Nothing is compiled.

        Few sizes occur, so few are compiled later. `per_core` is how many samples suit one core of a CPU.
        """
        devices = devices or default_devices()
        result = self.result(samples, shared)
        sample_bytes = max(1, sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(result)))
        fits = 2 ** int(math.log2(max(1, CHUNK_BYTES / sample_bytes)))
        share = 2 ** math.ceil(math.log2(max(1, total / _workers(devices) / len(devices))))
        preferred = per_core * (1 if devices[0].platform == "cpu" else ACCELERATOR_FACTOR)
        return min(min(preferred, fits, share) * len(devices), 2 ** math.ceil(math.log2(total)))

    def fitted(
        self, samples: Any, shared: Any, chunk: int, memory: int | None = None, devices: Devices = ()
    ) -> int:
        """`chunk`, made smaller until the compiler's own count of its bytes is within `memory` on each device."""
        devices = devices or default_devices()
        budget = memory or _default_memory(devices[0], len(devices))
        while True:
            mesh, padded = spread(chunk, devices)
            needed = self.bytes_needed(samples, shared, padded, mesh) * _workers(devices[:chunk])
            each = padded // mesh.size
            if needed <= budget or (each == 1 and memory is None):
                return chunk
            if each == 1:
                raise ValueError(f"memory is {memory:,} bytes, but one sample at a time needs {needed:,}")
            chunk = 2 ** int(math.log2(max(1, each * budget / needed))) * mesh.size

    def bytes_needed(self, samples: Any, shared: Any, size: int, mesh: Mesh) -> int:
        """What one chunk's temporaries and results take on each device."""
        program = self.compiled(samples, shared, size, mesh)
        if program not in self._bytes:
            counts = program.memory_analysis()
            self._bytes[program] = counts.temp_size_in_bytes + counts.output_size_in_bytes if counts else 0
        return self._bytes[program]

    def compiled(self, samples: Any, shared: Any, size: int, mesh: Mesh) -> Any:
        """The program for `size` samples, as `to_data` gives them, split evenly over `mesh`."""
        key = signature(samples, shared), size, mesh
        if key not in self._programs:
            samples = shaped(samples, (size,))
            shared = jax.tree.map(lambda leaf: _like(jax.typeof(leaf)), shared)

            def batch(data: Any, shared: Any) -> Any:
                mapped = jax.vmap(self._fn, (0, None), axis_name=self._axis_name)
                return mapped(jax.tree.map(_restore_key, samples, data), shared)

            split = (jax.P(DEVICE_AXIS), jax.P())
            if mesh.size > 1:
                batch = jax.shard_map(batch, mesh=mesh, in_specs=split, out_specs=split[0], check_vma=False)
            data = jax.tree.map(
                lambda leaf: jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf, samples
            )
            shardings = tuple(NamedSharding(mesh, spec) for spec in split)
            with no_collecting():
                lowered = jax.jit(batch, in_shardings=shardings).lower(data, shared)
            self._programs[key] = compile_cached(lowered, mesh.devices.flat[0], self._work)
        return self._programs[key]


def to_data(samples: Any) -> Any:
    """Samples in NumPy, which slices them without compiling anything. Keys become their raw data."""
    return jax.tree.map(lambda leaf: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf), samples)


def default_devices() -> list[Any]:
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def spread(chunk: int, devices: Devices) -> tuple[Mesh, int]:
    """As many of the devices as a chunk has work for, and its size once padded to divide between them."""
    used = devices[:chunk]
    return _mesh(tuple(used)), math.ceil(chunk / len(used)) * len(used)


@functools.cache
def _mesh(devices: tuple[Any, ...]) -> Mesh:
    return Mesh(devices, (DEVICE_AXIS,))


@functools.cache
def _default_memory(device: Any, devices: int) -> int:
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return limit // 2 if limit else CPU_MEMORY // devices


def signature(samples: Any, shared: Any) -> Hashable:
    """All that a trace depends on. A sampler asks for it hundreds of times a second, so it is kept cheap."""
    (rows, row_tree), (common, common_tree) = jax.tree.flatten(samples), jax.tree.flatten(shared)
    types = *((leaf.shape[1:], leaf.dtype) for leaf in rows), *map(jax.typeof, common)
    return row_tree, common_tree, types, jax.enable_x64.value


def _in_order(run: Callable[[Any], Any], pieces: Iterable[Any], workers: int) -> Generator[Any, None, None]:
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


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Threads last from call to call, but do not survive a fork."""
    return ThreadPoolExecutor(workers, "worldmodel-chunks")


def _is_small(leaf: Any) -> bool:
    """Passing it with one chunk costs less than a `device_put`."""
    return not isinstance(leaf, jax.Array) and getattr(leaf, "nbytes", 0) < 2**16


def _length(samples: Any) -> int:
    return len(jax.tree.leaves(samples)[0])


def _workers(devices: Devices) -> int:
    if devices[0].platform != "cpu":
        return 2  # one copies results or renders on the host while the other computes
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // len(devices))


def shaped(samples: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(batch + leaf.shape[1:], jax.typeof(leaf).dtype), samples
    )


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype, weak_type=array.weak_type)


def _restore_key(original: Any, data: Any) -> Any:
    return jax.random.wrap_key_data(data, dtype=original.dtype) if is_key(original) else data
