"""Map a function over a list of items of different shapes.

Array axes whose lengths agree in every item are one *dimension*, such as the number of bodies. Items are padded
along each dimension to one of a few lengths, and those that then have one shape run as one batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from .._runtime import checks
from .._runtime.arguments import Constants, check_args, checked_items, is_array, is_key, is_tracing, split
from .._runtime.axes import argument_axes, call_masked, has_parameter
from .._runtime.programs import Work, cached
from .._runtime.samples import split_call
from ._size_classes import checked_sizes, padded_lengths
from ._trimming import Lengths, Outline, Trimmer
from ._vmap import CompiledMap, Options

Shapes = tuple[tuple[int, ...], ...]


def map_ragged(
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    args: Sequence[Any] = (),
    sizes: Sequence[int] | None = None,
    chunk: int | None = None,
) -> list[Any]:
    """`[fn(item, *args) for item in items]`, run as a few batches on every core or device.

    If `fn` has a parameter named `mask`, the items are padded along their arrays' first axes to a few sizes, and
    the padding is cut from the results. Otherwise items are grouped by exact shape, and `fn` never sees padding.

    Args:
        fn: A function of one item. Its `mask` is a pytree like the item, with one flag for each row of each
            array, which is true for the real rows. The other rows are copies of the last real one.
        items: Arrays, or pytrees of them. Floats and lists of numbers count as arrays. Anything else reaches `fn`
            as it is, and items that differ in it are compiled apart.
        args: Passed with every item. Their arrays are traced, so new weights compile nothing.
        sizes: The lengths to pad to. By default they are some powers of two, and the greatest length.
        chunk: How many items run as one batch.

    Returns:
        The results in the items' order, in NumPy arrays.
    """
    return run_ragged(fn, items, args, sizes, chunk, Work.ANY)


def run_ragged(
    fn: Callable[..., Any],
    items: Iterable[Any],
    args: Sequence[Any],
    sizes: Any,
    chunk: int | None,
    work: Work,
) -> list[Any]:
    if not callable(fn):
        raise TypeError(f"expected a function of one item, not {type(fn).__name__}")
    items = checked_items(items)
    if is_tracing():
        raise TypeError(
            "a ragged batch is sorted and compiled on the host: map it outside jax.jit and jax.grad"
        )
    check_args(args)
    masked = has_parameter(fn, "mask")
    if sizes is not None and not masked:
        raise ValueError(
            "sizes was given, but the function has no parameter named mask, so nothing is padded"
        )
    sizes = None if sizes is None else checked_sizes(sizes)
    options = Options(chunk=None if chunk is None else checks.count("chunk", chunk), work=work)
    parts = [split(_as_arrays(item)) for item in items]

    kinds, results = defaultdict(list), dict[int, Any]()
    for index, (constants, arrays) in enumerate(parts):
        kinds[constants, tuple((array.ndim, _dtype(array)) for array in arrays)].append(index)
    batches = []
    for (constants, types), indices in kinds.items():
        layout = _Layout.of(constants, [dtype for _, dtype in types], [parts[i][1] for i in indices], masked)
        lengths = {i: layout.lengths(parts[i][1]) for i in indices}
        batches += [(layout, lengths, *group) for group in layout.groups(lengths, sizes).items()]

    for layout, lengths, padded, members in batches:
        item, mask = layout.stacked([parts[i][1] for i in members], padded)
        call = fn, item, mask, tuple(args), np.zeros(len(members))  # an item may hold no array to map over
        axes = argument_axes(_one, (None, 0, 0, None, 0), call, {})
        sample, rows, shared = split_call(_one, call, {}, axes, 0)
        mapped = CompiledMap(sample, rows, shared, options)
        stacked = mapped(rows, shared).joined()
        # The trace at the padded lengths is made at every call. While it is the same, so are the shorter outlines.
        key = mapped.trace.fingerprint, mapped.trace.result.structure, layout.dimensions, layout.masked
        outline = partial(_outline, cached(key, dict[Lengths, Outline]), layout, fn, tuple(args))
        trimmer = Trimmer(stacked, padded, {lengths[i] for i in members}, outline)
        results |= {index: trimmer.result(row, lengths[index]) for row, index in enumerate(members)}
    return [results[index] for index in range(len(parts))]


@dataclass(frozen=True)
class _Layout:
    """What some items have in common.

    Attributes:
        dimensions: For each axis of each array, the number of its dimension.
        padded: The dimensions that may be padded: those that a mask describes, and that differ between items.
    """

    constants: Constants
    dtypes: tuple[Any, ...]
    dimensions: Shapes
    padded: frozenset[int]
    masked: bool

    @classmethod
    def of(cls, constants: Constants, dtypes: list[Any], items: list[list[Any]], masked: bool) -> "_Layout":
        numbers: dict[tuple[int, ...], int] = {}
        dimensions = tuple(
            tuple(
                numbers.setdefault(each, len(numbers))
                for each in zip(*(a.shape for a in column), strict=True)
            )
            for column in zip(*items, strict=True)
        )
        leading = {axes[0] for axes in dimensions if axes and masked}
        varying = {number for lengths, number in numbers.items() if len(set(lengths)) > 1}
        return cls(constants, tuple(dtypes), dimensions, frozenset(leading & varying), masked)

    def lengths(self, arrays: Sequence[Any]) -> Lengths:
        found: dict[int, int] = {}
        for axes, array in zip(self.dimensions, arrays, strict=True):
            found.update(zip(axes, array.shape, strict=True))
        return tuple(found.values())

    def groups(self, lengths: Mapping[int, Lengths], sizes: Sequence[int] | None) -> dict[Lengths, list[int]]:
        """The items' indices, by their lengths once padded.

        A chunk waits for its slowest item, so similar lengths are put together. The longest go first, as the cores
        then finish at about the same time.
        """
        columns = [
            padded_lengths(column, sizes) if dimension in self.padded else column
            for dimension, column in enumerate(zip(*lengths.values(), strict=True))
        ]
        groups = defaultdict(list)
        for index, *padded in zip(lengths, *columns, strict=True):
            groups[tuple(padded)].append(index)
        return {
            padded: sorted(group, key=lengths.__getitem__, reverse=True) for padded, group in groups.items()
        }

    def shapes(self, lengths: Lengths) -> Shapes:
        return tuple(tuple(lengths[dimension] for dimension in axes) for axes in self.dimensions)

    def stacked(self, items: list[list[Any]], padded: Lengths) -> tuple[Any, Any]:
        """The items as one batch, and their masks."""
        arrays, masks = [], []
        for column, shape in zip(zip(*items, strict=True), self.shapes(padded), strict=True):
            arrays.append(_stack(column, shape))
            if shape:
                masks.append(np.arange(shape[0]) < np.array([[len(array)] for array in column]))
            else:
                masks.append(np.ones(len(column), bool))
        return self.constants.join(arrays), self.constants.join(masks) if self.masked else None


def _one(fn: Callable[..., Any], item: Any, mask: Any, args: Sequence[Any], _: Any) -> Any:
    return call_masked(fn, item, mask, args)


def _outline(known: dict[Lengths, Outline], layout: _Layout, fn: Any, args: Any, lengths: Lengths) -> Outline:
    """The result for an item of these lengths, found by tracing alone."""
    constants, arrays = split((fn, args))

    def one(arrays: Any, item: Any, mask: Any) -> Outline:
        fn, args = constants.join(arrays)
        return Outline.of(call_masked(fn, layout.constants.join(item), layout.constants.join(mask), args))

    if lengths not in known:
        item = list(map(jax.ShapeDtypeStruct, layout.shapes(lengths), layout.dtypes))
        masks = [jax.ShapeDtypeStruct(like.shape[:1], bool) for like in item]
        known[lengths] = jax.eval_shape(one, arrays, item, masks)
    return known[lengths]


def _stack(column: Sequence[Any], shape: tuple[int, ...]) -> Any:
    if is_key(column[0]):
        data = [np.asarray(jax.random.key_data(keys)) for keys in column]
        return jax.random.wrap_key_data(_stack(data, shape + data[0].shape[-1:]), dtype=column[0].dtype)
    stacked = np.zeros((len(column), *shape), _dtype(column[0]))
    for index, array in enumerate(map(np.asarray, column)):
        if array.shape == shape:
            stacked[index] = array
        elif array.size:
            # Copies of a real row are valid wherever it is, as zeros would not be for a quaternion.
            places = (np.minimum(np.arange(n), real - 1) for n, real in zip(shape, array.shape, strict=True))
            stacked[index] = array[np.ix_(*places)]
    return stacked


def _as_arrays(item: Any) -> Any:
    def is_numbers(node: Any) -> bool:
        if not isinstance(node, list):
            return False
        flat = all(type(each) in (int, float) for each in node)
        return flat or all(is_numbers(row) and len(row) == len(node[0]) for row in node)

    if is_array(item):
        return item
    return jax.tree.map(
        lambda node: np.array(node) if type(node) is float or is_numbers(node) else node,
        item,
        is_leaf=is_numbers,
    )


def _dtype(array: Any) -> Any:
    return array.dtype if is_key(array) else jax.dtypes.canonicalize_dtype(array.dtype)
