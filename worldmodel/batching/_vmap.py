"""`vmap` for real batches: of any size, with any arguments, on every core or device."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime import checks
from .._runtime.arguments import Constants, is_array, is_tracing, split
from .._runtime.host_errors import deferred_errors
from .._runtime.programs import Work
from .._runtime.remembered import Remembered
from ._axes import Axis, argument_axes, batch_size
from ._chunks import CPU_CHUNK, ChunkedMap, Devices, default_devices, shaped, signature, spread
from ._named_axis import ACROSS_CHUNKS, ACROSS_DEVICES, BatchAxis
from ._resident import run_resident
from ._sample import Result, Sample, Trace, inspect, move_axis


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
    a new value compiles again.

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
        return run(fn, args, kwargs, argument_axes(fn, in_axes, args, kwargs), out_axes, options)

    return mapped


@dataclass(frozen=True)
class Options:
    """The keywords of `vmap`, how many samples suit one core, and what to compile for."""

    chunk: int | None = None
    devices: Devices = ()
    axis_name: Hashable = None
    memory: int | None = None
    per_core: int = CPU_CHUNK
    work: Work = Work.ANY


def run(
    fn: Callable[..., Any], args: Any, kwargs: Any, axes: Sequence[Axis], out_axes: Any, options: Options
) -> Any:
    """Map `fn`, given an axis for each array in its arguments."""
    constants, arrays = split((fn, args, kwargs))
    axes = [Axis("fn", None)] * (len(arrays) - len(axes)) + list(axes)
    size = batch_size(axes, arrays)
    pairs = [(array, position) for array, (_, position) in zip(arrays, axes, strict=True)]
    rows = [move_axis(array, position, 0) for array, position in pairs if position is not None]
    shared = [array for array, position in pairs if position is None]
    out_axes = jax.tree.map(lambda axis: axis.item() if is_array(axis) else axis, out_axes)
    call = constants, tuple(axis.position is not None for axis in axes), split(out_axes)[0]
    if is_tracing():
        result = _inline(Sample(*call), rows, shared, options)
    else:
        programs = _programs(
            *call, options.axis_name, None if options.axis_name is None else size, options.work
        )
        result = programs.run(rows, shared, options)
    return result.form.join(result.stacked, result.common)


class _Programs:
    """The ways to run one call, and what has been compiled for each. A named axis fixes the batch's size."""

    def __init__(
        self,
        constants: Constants,
        mapped: tuple[bool, ...],
        out_axes: Constants,
        name: Hashable,
        size: int | None,
        work: Work,
    ) -> None:
        sample = Sample(constants, mapped, out_axes)
        self._name, self._traces = name, dict[Hashable, Trace]()
        self._fn = fn = jax.jit(lambda rows, shared: sample(rows, shared))
        self._host_errors: list[Exception] = []

        def indexed(rows: list[Any], shared: list[Any]) -> Result:
            return BatchAxis(name, size or 0, rows[-1]).run(fn, rows[:-1], shared)

        # A function that does not use the axis, one that only reads its index, and one whose samples confer.
        self._plain = ChunkedMap(lambda rows, shared: fn(rows, shared).stacked, work=work)
        self._indexed = ChunkedMap(lambda rows, shared: indexed(rows, shared).stacked)
        self._common = ChunkedMap(lambda rows, shared: fn(rows, shared).common, name)
        self._whole, self._split = ChunkedMap(fn, name), ChunkedMap(indexed, name)

    def run(self, rows: list[Any], shared: list[Any], options: Options) -> Result:
        size, key = len(rows[0]), signature(rows, shared)
        if key not in self._traces:
            self._traces[key] = inspect(self._fn, shaped(rows, ()), shared, self._name, max(size, 1))
        result, operations = self._traces[key]
        if size and not ACROSS_CHUNKS.issuperset(operations):
            return self._together(rows, shared, operations, options)
        if size == 0:
            if result.common:
                raise ValueError("the batch is empty, so it has no result for out_axes=None")
            xp: Any = jnp if options.devices else np
            return result._replace(
                stacked=[xp.zeros((0, *like.shape), like.dtype) for like in result.stacked]
            )
        common = []
        if result.common:
            common = [leaf[0] for leaf in _apart(self._common, [row[:1] for row in rows], shared, options)]
        if not result.stacked:
            return result._replace(common=common)
        mapped, rows = (self._indexed, _with_index(rows)) if operations else (self._plain, rows)
        return Result(result.form, _apart(mapped, rows, shared, options), common)

    def _together(
        self, rows: list[Any], shared: list[Any], operations: Sequence[str], options: Options
    ) -> Result:
        """Run all samples at once, as collectives need."""
        size, devices = len(rows[0]), options.devices or default_devices()
        if options.chunk is not None and options.chunk < size:
            raise _needs_whole_batch(operations, self._name, size, f"chunk={options.chunk} runs them in turn")
        if min(size, len(devices)) > 1 and ACROSS_DEVICES.issuperset(operations):
            mapped, rows = self._split, _with_index(rows)
        else:
            mapped, devices = self._whole, devices[:1]
        mesh, padded = spread(size, devices)
        with deferred_errors(self._host_errors):
            needed = mapped.bytes_needed(rows, shared, padded, mesh)
            if options.memory is not None and needed > options.memory:
                reason = f"they take {needed:,} bytes on each device and memory is {options.memory:,}"
                raise _needs_whole_batch(operations, self._name, size, reason)
            result = run_resident(mapped, rows, shared, size, devices)
        result = result._replace(common=[leaf[0] for leaf in result.common])
        return result if options.devices else jax.tree.map(np.array, result)


_programs = Remembered(_Programs, most=64)


def _apart(mapped: ChunkedMap, rows: list[Any], shared: list[Any], options: Options) -> list[Any]:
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
        operations = inspect(lambda rows, _: fn(rows), shaped(rows, ()), (), name, size).operations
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


def _with_index(rows: list[Any]) -> list[Any]:
    return [*rows, np.arange(len(rows[0]), dtype=np.int32)]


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
