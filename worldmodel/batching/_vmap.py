"""`vmap` for real batches: of any size, with any arguments, on every core or device."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime import checks
from .._runtime.arguments import is_tracing
from .._runtime.axes import argument_axes
from .._runtime.chunks import CPU_CHUNK, ChunkedMap, Devices, shaped, spread
from .._runtime.fingerprints import Fingerprint, fingerprint
from .._runtime.host_errors import deferred_errors
from .._runtime.programs import Work
from .._runtime.samples import Result, Sample, split_call
from .._runtime.threads import default_devices
from ._named_axis import ACROSS_CHUNKS, ACROSS_DEVICES, BatchAxis, axis_operations
from ._resident import run_resident


def vmap(
    fn: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    *,
    chunk: int | None = None,
    devices: int | Sequence[Any] | None = None,
    axis_name: Hashable = None,
    memory: int | None = None,
) -> Callable[..., Any]:
    """Like `jax.jit(jax.vmap(fn))`, but in chunks that fit in memory, on every core or device.

    Only arrays are mapped. Anything else, such as a string, a flag or a Python number, reaches `fn` as it is, and
    a new value compiles again. `fn` is traced at every call, and compiled only if its trace is new.

    Args:
        fn: A function of one sample. If it is a pytree, such as a network, all samples share its arrays.
        in_axes: The batch axis of every array, or `None` where all samples share one. It can also be a tuple with
            an entry for each argument, or a dict by argument name in which the rest have axis 0. An entry can
            be a prefix of its argument, in which a dict by field name stands for a class.
        out_axes: The batch axis of the result, or a prefix of the result.
        chunk: How many samples run as one batch. By default it is chosen to suit the device and `memory`.
        devices: The devices to run on, or how many. The results then stay on them, as JAX arrays. By default all
            devices are used and the results come back to the host, as NumPy arrays.
        axis_name: Names the whole batch, for `jax.lax.axis_index`, `psum`, `pmax`, `pmean` and the like.
        memory: The bytes that running chunks may take on each device, if `chunk` is not given.
    """
    if not callable(fn):
        raise TypeError(f"vmap needs a function, not {type(fn).__name__}")
    if chunk is not None and memory is not None:
        raise ValueError("give chunk or memory, not both: memory is used to choose the chunk")
    options = Options(
        chunk=None if chunk is None else checks.count("chunk", chunk),
        devices=() if devices is None else _checked_devices(devices),
        axis_name=axis_name,
        memory=None if memory is None else checks.count("memory", memory),
    )

    @functools.wraps(fn, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        axes = argument_axes(fn, in_axes, args, kwargs)
        sample, rows, shared = split_call(fn, args, kwargs, axes, out_axes)
        return mapper(sample, rows, shared, options)(rows, shared).joined()

    return mapped


@dataclass(frozen=True)
class Options:
    """The keywords of `vmap`, how many samples suit one core, and what the program is for."""

    chunk: int | None = None
    devices: Devices = ()
    axis_name: Hashable = None
    memory: int | None = None
    per_core: int = CPU_CHUNK
    work: Work = Work.ANY


def mapper(
    sample: Sample, rows: list[Any], shared: list[Any], options: Options
) -> Callable[[list[Any], list[Any]], Result]:
    """A function that maps `sample` over any rows and shared arrays that are shaped like these."""
    if is_tracing():
        return lambda rows, shared: _inline(sample, rows, shared, options)
    return CompiledMap(sample, rows, shared, options)


class CompiledMap:
    """A call that has been traced, and the program that suits what it does with the named axis."""

    def __init__(self, sample: Sample, rows: list[Any], shared: list[Any], options: Options) -> None:
        fn, name, size = jax.jit(lambda rows, shared: sample(rows, shared)), options.axis_name, len(rows[0])
        self.trace = _trace(fn, shaped(rows, ()), shared, name, max(size, 1))
        self._options, self._devices = options, options.devices or default_devices()
        operations = self.trace.operations
        self._has_collectives = bool(size) and not ACROSS_CHUNKS.issuperset(operations)
        if self._has_collectives and options.chunk is not None and options.chunk < size:
            raise _needs_whole_batch(operations, name, size, f"chunk={options.chunk} runs them in turn")
        # Only as one batch on one device does `jax.vmap` itself give the axis its true size and order.
        is_whole = self._has_collectives and (
            min(size, len(self._devices)) == 1 or not ACROSS_DEVICES.issuperset(operations)
        )
        self._is_indexed = is_indexed = name is not None and not is_whole
        self._devices = self._devices[:1] if is_whole else self._devices

        def one(rows: list[Any], shared: list[Any]) -> Result:
            return (
                BatchAxis(name, size, rows[-1]).run(fn, rows[:-1], shared) if is_indexed else fn(rows, shared)
            )

        def program(*parts: str) -> ChunkedMap:
            def chosen(rows: list[Any], shared: list[Any]) -> list[Any]:
                result = one(rows, shared)
                return [array for part in parts for array in getattr(result, part)]

            axis = None if name is None else (size, is_whole)
            return ChunkedMap(
                chosen, name, key=(self.trace.fingerprint, name, axis, parts), work=options.work
            )

        self._stacked, self._common = program("stacked"), program("common")
        self._both = program("stacked", "common")

    def __call__(self, rows: list[Any], shared: list[Any]) -> Result:
        result, options, size = self.trace.result, self._options, len(rows[0])
        if size == 0:
            if result.common:
                raise ValueError("the batch is empty, so it has no result for out_axes=None")
            xp: Any = jnp if options.devices else np
            return result._replace(
                stacked=[xp.zeros((0, *like.shape), like.dtype) for like in result.stacked]
            )
        rows = [*rows, np.arange(size, dtype=np.int32)] if self._is_indexed else rows
        if self._has_collectives:
            arrays = self._all_at_once(rows, shared)
            stacked, common = arrays[: len(result.stacked)], arrays[len(result.stacked) :]
        else:
            stacked = result.stacked and _in_chunks(self._stacked, rows, shared, options)
            common = result.common and _in_chunks(self._common, [row[:1] for row in rows], shared, options)
        return Result(result.structure, stacked, [array[0, ...] for array in common])

    def _all_at_once(self, rows: list[Any], shared: list[Any]) -> list[Any]:
        size, options = len(rows[0]), self._options
        mesh, padded = spread(size, self._devices)
        with deferred_errors():
            needed = self._both.bytes_needed(rows, shared, padded, mesh)
            if options.memory is not None and needed > options.memory:
                reason = f"they take {needed:,} bytes on each device and memory is {options.memory:,}"
                raise _needs_whole_batch(self.trace.operations, options.axis_name, size, reason)
            arrays = run_resident(self._both, rows, shared, size, self._devices)
        return arrays if options.devices else [np.array(array) for array in arrays]


class Trace(NamedTuple):
    """The shapes of one sample's result, what the function does with the named axis, and its fingerprint."""

    result: Result
    operations: tuple[str, ...]
    fingerprint: Fingerprint


def _trace(fn: Callable[..., Result], rows: Any, shared: Any, axis_name: Hashable, size: int) -> Trace:
    """Trace a sample, and check that the results said to be common to all samples are."""
    named = [] if axis_name is None else [(axis_name, size)]
    program, result = jax.make_jaxpr(fn, axis_env=named, return_shape=True)(rows, shared)
    batch = [jax.ShapeDtypeStruct((size, *row.shape), row.dtype) for row in rows]

    def is_common(part: slice) -> bool:
        mapped = jax.vmap(lambda *args: fn(*args).common[part], (0, None), None, axis_name=axis_name)
        try:
            jax.eval_shape(mapped, batch, shared)
        except ValueError:
            return False
        return True

    if result.common and not is_common(slice(None)):
        paths = [path for path, position in result.structure.axes if position is None]
        path = next(path for index, path in enumerate(paths) if not is_common(slice(index, index + 1)))
        raise ValueError(f"out_axes gives None for {path}, but it differs between samples")
    operations = tuple(axis_operations(program.jaxpr, axis_name)) if named else ()
    return Trace(result, operations, fingerprint(program, len(result.stacked)))


def _in_chunks(mapped: ChunkedMap, rows: list[Any], shared: list[Any], options: Options) -> list[Any]:
    """Run samples that do not depend on one another, a chunk at a time."""
    size, devices = len(rows[0]), options.devices
    chunk = options.chunk
    if not devices:
        return mapped(rows, shared, chunk=chunk, per_core=options.per_core, memory=options.memory)
    if chunk is None:
        preferred = max(mapped.chunk_size(rows, shared, size, options.per_core, devices), len(devices))
        chunk = mapped.fitted(rows, shared, preferred, options.memory, devices)
    return run_resident(mapped, rows, shared, chunk, devices)


def _inline(sample: Sample, rows: list[Any], shared: list[Any], options: Options) -> Result:
    """Under another transformation the map is part of its program, and the chunks are a loop in that."""
    size, name = len(rows[0]), options.axis_name

    def fn(rows: list[Any]) -> Result:
        return sample(rows, shared)

    chunk = min(options.chunk or size, size)
    operations: tuple[str, ...] = ()
    if chunk < size or jax.tree.leaves(sample.out_axes.join([]), is_leaf=lambda axis: axis is None) != [0]:
        operations = _trace(lambda rows, _: fn(rows), shaped(rows, ()), (), name, size).operations
    if chunk == size:
        result = jax.vmap(fn, axis_name=name)(rows)
    elif not ACROSS_CHUNKS.issuperset(operations):
        raise _needs_whole_batch(operations, name, size, f"chunk={chunk} runs them in turn")
    else:

        def one(index: jax.Array) -> Result:
            own = [jnp.asarray(row)[index] for row in rows]
            return BatchAxis(name, size, index).run(fn, own) if operations else fn(own)

        indices = np.minimum(np.arange(math.ceil(size / chunk) * chunk, dtype=np.int32), size - 1)
        chunks = jax.lax.map(jax.vmap(one), indices.reshape(-1, chunk))
        result = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2)[:size], chunks)
    return result._replace(common=[leaf[0] for leaf in result.common])


def _needs_whole_batch(operations: Sequence[str], name: Hashable, size: int, reason: str) -> ValueError:
    operation = next(each for each in operations if each not in ACROSS_CHUNKS)
    return ValueError(
        f"the function uses {operation} over the axis {name!r}, which needs all {size:,} samples at once, but "
        f"{reason}. Let them run together, or return each sample's value and reduce the results."
    )


def _checked_devices(devices: Any) -> Devices:
    if not isinstance(devices, jax.Device) and not np.iterable(devices):
        available = default_devices()
        return tuple(available[: checks.count("devices", devices, len(available))])
    chosen = (devices,) if isinstance(devices, jax.Device) else tuple(devices)
    if (
        not chosen
        or not all(isinstance(each, jax.Device) for each in chosen)
        or len(set(chosen)) < len(chosen)
    ):
        raise ValueError(
            f"devices must be a number, or some of jax.devices() with none twice, not {devices!r}"
        )
    return chosen
