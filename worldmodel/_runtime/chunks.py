"""Map a function over a batch of any size: in chunks of one compiled shape, on every core or device.

XLA makes poor use of several cores within one program of many small operations. So on the CPU each core gets
a thread, which runs whole chunks by itself. With several devices, each chunk is split evenly between them.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from . import checks
from .arguments import is_key
from .fingerprints import fingerprint
from .host_errors import original_errors
from .programs import Executable, Key, Work, cached, compiled, gc_paused
from .threads import default_devices, map_in_order, worker_count

# Samples for each device. On the CPU a small chunk stays in cache; an accelerator needs many to be busy.
CPU_CHUNK = 64
ACCELERATOR_FACTOR = 64
CHUNK_BYTES = 2**28  # of results, for each device
CPU_MEMORY = 2**31  # the budget for all running chunks together, where the device does not state its memory
LONG_ROW = 256  # NumPy copies rows of this many numbers as fast in any order

DEVICE_AXIS = "worldmodel_devices"

Devices = Sequence[Any]


class ChunkedMap:
    """`fn(sample, shared)` over a batch of samples. Make one for each task: it sees what `fn` reads when first used.

    Args:
        axis_name: Names the samples of one chunk on one device. `DEVICE_AXIS` names the devices, if there are several.
        key: Stands for all that `fn` computes, to save tracing it. By default it is the fingerprint of its trace.
    """

    def __init__(
        self,
        fn: Callable[[Any, Any], Any],
        axis_name: Hashable = None,
        *,
        key: Key | None = None,
        work: Work = Work.ANY,
    ) -> None:
        # A new function, which JAX has never traced. Under `jit`, fingerprinting and compiling share one trace.
        self._fn = jax.jit(lambda sample, shared: fn(sample, shared))
        self._axis_name, self._key, self._work = axis_name, key, work
        self._traces: dict[Hashable, tuple[Key, Any]] = {}
        self._programs: dict[Hashable, Executable] = {}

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
        total = _length(samples)
        if chunk is None:
            chunk = self.fitted(samples, shared, self.chunk_size(samples, shared, total, per_core), memory)
        size = checks.count("chunk", chunk)
        starts, data = range(0, total, size), to_data(samples)
        run, workers = self.runner(samples, shared, size)
        results = jax.tree.map(
            lambda leaf: np.empty((total, *leaf.shape), leaf.dtype), self.result(samples, shared)
        )

        def fill(start: int) -> None:  # on the thread that ran the chunk, so that all cores share the copying
            found = run(jax.tree.map(itemgetter(slice(start, start + size)), data))
            for whole, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
                whole[start : start + size] = leaf

        list(map(fill, starts) if len(starts) == 1 else map_in_order(fill, starts, workers))
        return results

    def runner(self, like: Any, shared: Any, chunk: int) -> tuple[Callable[[Any], Any], int]:
        """A function of one piece, and how many threads should call it.

        A piece holds at most `chunk` samples of the same kind as those in `like`, as `to_data` gives them.
        """
        devices = default_devices()[:chunk]
        mesh, padded = spread(chunk, devices)
        program, tree = (
            self.compiled(like, shared, padded, mesh),
            jax.tree.structure(self.result(like, shared)),
        )
        everywhere = NamedSharding(mesh, jax.P())
        shared = [
            leaf if _is_small(leaf) else jax.device_put(leaf, everywhere) for leaf in jax.tree.leaves(shared)
        ]
        calls = itertools.count()

        def run(piece: Any) -> Any:
            nonlocal shared
            if (size := _length(piece)) < padded:
                # Padding repeats a real sample, so it cannot fail where the batch would not.
                piece = jax.tree.map(itemgetter(np.minimum(np.arange(padded), size - 1)), piece)
            with original_errors():
                if next(calls) == 1:  # it is being used again, so even small arrays are worth placing
                    shared = jax.device_put(shared, everywhere)
                return jax.tree.unflatten(
                    tree, [_on_host(leaf)[:size] for leaf in program(jax.tree.leaves(piece), shared)]
                )

        return run, worker_count(devices)

    def result(self, samples: Any, shared: Any) -> Any:
        """The shapes and dtypes of one sample's result."""
        return self._trace(samples, shared)[1]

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
        share = 2 ** math.ceil(math.log2(max(1, total / worker_count(devices) / len(devices))))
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
            needed = self.bytes_needed(samples, shared, padded, mesh) * worker_count(devices[:chunk])
            each = padded // mesh.size
            if needed <= budget or (each == 1 and memory is None):
                return chunk
            if each == 1:
                raise ValueError(f"memory is {memory:,} bytes, but one sample at a time needs {needed:,}")
            chunk = 2 ** int(math.log2(max(1, each * budget / needed))) * mesh.size

    def bytes_needed(self, samples: Any, shared: Any, size: int, mesh: Mesh) -> int:
        """What one chunk's temporaries and results take on each device."""
        return self.compiled(samples, shared, size, mesh).working_bytes

    def compiled(self, samples: Any, shared: Any, size: int, mesh: Mesh) -> Executable:
        """The program for `size` samples, split evenly over `mesh`.

        It takes the leaves of `to_data(samples)` and those of `shared`, and gives the leaves of the results.
        For `Work.EPISODES`, `_on_host` turns each of those into an array.
        """
        known = _signature(samples, shared), size, mesh
        if known not in self._programs:
            key = self._trace(samples, shared)[0] if self._key is None else (*self._key, known[0])
            self._programs[known] = cached(
                (*key, self._axis_name, self._work, size, mesh),
                lambda: self._compile(shaped(samples, (size,)), shared, mesh),
            )
        return self._programs[known]

    def _trace(self, samples: Any, shared: Any) -> tuple[Key, Any]:
        """A key for `fn` on arguments of these types, and the types of its result."""
        if (types := _signature(samples, shared)) not in self._traces:
            args = shaped(samples, ()), jax.tree.map(_type_of, shared)
            if self._key is None:
                with gc_paused():
                    traced = self._fn.trace(*args)
                    key: Key = fingerprint(traced.jaxpr), len(jax.tree.leaves(samples))
                self._traces[types] = key, traced.out_info
            else:
                key = *self._key, types
                self._traces[types] = key, cached(key, lambda: self._fn.eval_shape(*args))
        return self._traces[types]

    def _compile(self, samples: Any, shared: Any, mesh: Mesh) -> Any:
        (rows, row_tree), (common, common_tree) = jax.tree.flatten(samples), jax.tree.flatten(shared)

        def batch(data: list[Any], common: list[Any]) -> list[Any]:
            mapped = jax.vmap(self._fn, (0, None), axis_name=self._axis_name)
            samples = jax.tree.unflatten(row_tree, map(_restore_key, rows, data))
            return jax.tree.leaves(mapped(samples, jax.tree.unflatten(common_tree, common)))

        split = (jax.P(DEVICE_AXIS), jax.P())
        if mesh.size > 1:
            batch = jax.shard_map(batch, mesh=mesh, in_specs=split, out_specs=split[0], check_vma=False)
        data = [jax.eval_shape(jax.random.key_data, row) if is_key(row) else row for row in rows]
        args, device = (data, list(map(_type_of, common))), mesh.devices.flat[0]
        if self._work is Work.EPISODES and device.platform == "cpu":
            batch = _leaving_time_first(batch, args)
        jitted = jax.jit(batch, in_shardings=tuple(NamedSharding(mesh, spec) for spec in split))
        return compiled(jitted, args, device, self._work)


class _TimeFirst(NamedTuple):
    """A result whose batch axis is still its second, as a loop stacked it."""

    array: Any


def _leaving_time_first(batch: Callable[..., list[Any]], args: Any) -> Callable[..., list[Any]]:
    """`batch` without the swap of axes that ends a mapped loop of images. The copy to the host does that for free."""
    batch = jax.jit(batch)
    program = batch.trace(*args).jaxpr.jaxpr
    swapped = [
        equation.outvars[0]
        for equation in program.eqns
        if equation.primitive is jax.lax.transpose_p
        and equation.params["permutation"][:2] == (1, 0)
        and math.prod(equation.outvars[0].aval.shape[2:]) >= LONG_ROW
    ]
    return lambda *args: [
        _TimeFirst(leaf.swapaxes(0, 1)) if variable in swapped else leaf  # XLA cancels the two swaps
        for variable, leaf in zip(program.outvars, batch(*args), strict=True)
    ]


def _on_host(result: Any) -> np.ndarray:
    return np.asarray(result.array).swapaxes(0, 1) if isinstance(result, _TimeFirst) else np.asarray(result)


def to_data(samples: Any) -> Any:
    """Samples in NumPy, which slices them without compiling anything. Keys become their raw data."""
    return jax.tree.map(lambda leaf: np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf), samples)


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


def _signature(samples: Any, shared: Any) -> Hashable:
    """The structure and types of the arguments, whatever the number of samples."""
    (rows, row_tree), (common, common_tree) = jax.tree.flatten(samples), jax.tree.flatten(shared)
    types = *((leaf.shape[1:], leaf.dtype) for leaf in rows), *map(jax.typeof, common)
    return row_tree, common_tree, types, jax.enable_x64.value


def _is_small(leaf: Any) -> bool:
    """Passing it with one chunk costs less than a `device_put`."""
    return not isinstance(leaf, jax.Array) and getattr(leaf, "nbytes", 0) < 2**16


def _length(samples: Any) -> int:
    return len(jax.tree.leaves(samples)[0])


def shaped(samples: Any, batch: tuple[int, ...]) -> Any:
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(batch + leaf.shape[1:], jax.typeof(leaf).dtype), samples
    )


def _type_of(leaf: Any) -> jax.ShapeDtypeStruct:
    found = jax.typeof(leaf)
    return jax.ShapeDtypeStruct(found.shape, found.dtype, weak_type=found.weak_type)


def _restore_key(original: Any, data: Any) -> Any:
    return jax.random.wrap_key_data(data, dtype=original.dtype) if is_key(original) else data
