"""Every item of one batch against every item of another."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._runtime import checks
from .._runtime.arguments import is_tracing, split
from .._runtime.axes import Axis, batch_size, leaf_axes
from .._runtime.samples import Sample, move_axis, split_call
from ._vmap import Options, mapper, vmap

# By default a block is square, and its pairs hold about this many numbers between them.
BLOCK_NUMBERS = 2**22
SHORTEST_SIDE, LONGEST_SIDE = 8, 512


def pairwise(
    fn: Callable[[Any, Any], Any], xs: Any, ys: Any, *, block: int | tuple[int, int] | None = None
) -> Any:
    """`fn(x, y)` for every `x` in `xs` and `y` in `ys`, a block at a time, on every core or device.

    Whatever `fn` computes from `x` alone or `y` alone, such as a render, is done once for each block.

    Args:
        fn: A function of one pair.
        xs: A pytree whose arrays have a first axis of length n. Anything else in it reaches `fn` as it is.
        ys: Likewise, of length m.
        block: How many of `xs` and of `ys` run together, as one number or two.

    Returns:
        What `fn` returns, as NumPy arrays whose first two axes are (n, m).
    """
    if not callable(fn):
        raise TypeError(f"pairwise needs a function, not {type(fn).__name__}")
    (n, x_numbers), (m, y_numbers) = _measure("xs", xs), _measure("ys", ys)
    side = 2 ** int(math.log2(math.sqrt(BLOCK_NUMBERS / max(x_numbers, y_numbers, 1))))
    side = min(max(side, SHORTEST_SIDE), LONGEST_SIDE)
    rows, columns = _checked_block(block) if block is not None else (side if is_tracing() else None, side)
    # Cores share out the rows, so the longer batch takes that place.
    swap = m > n
    if swap:
        xs, ys, n, m = ys, xs, m, n
        rows, columns = (rows, columns) if block is None else (columns, rows)
    columns = min(columns, m)
    constants, arrays = split(ys)
    axes = leaf_axes("pairwise", 0, xs, "xs") + [Axis("ys", None)] * len(arrays)
    axes = [Axis("fn", None)] * len(split(fn)[1]) + axes

    def call(start: int) -> tuple[Sample, list[Any], list[Any]]:
        taken = np.minimum(np.arange(start, start + columns), m - 1)  # copies of the last item fill a block
        some = constants.join([array[taken] for array in arrays])
        return split_call(_row, (fn, xs, some, swap), {}, axes, 0)

    mapped = mapper(*call(0), Options(chunk=rows and max(1, min(rows, n)), per_core=side))
    starts = range(0, max(m, 1), max(columns, 1))
    forms, strips = zip(*(split(mapped(*call(start)[1:]).joined()) for start in starts), strict=True)
    tables = [_side_by_side(parts)[:, :m] for parts in zip(*strips, strict=True)]
    return forms[0].join([move_axis(table, 1, 0) if swap else table for table in tables])


def _row(fn: Callable[[Any, Any], Any], x: Any, ys: Any, swap: bool) -> Any:
    return vmap(lambda y: fn(y, x) if swap else fn(x, y))(ys)


def _side_by_side(parts: Any) -> Any:
    if len(parts) == 1:
        return parts[0]
    return (jnp if isinstance(parts[0], jax.Array) else np).concatenate(parts, axis=1)


def _measure(name: str, batch: Any) -> tuple[int, int]:
    """How many items a batch has, and how many numbers are in each."""
    arrays = split(batch)[1]
    if not arrays:
        raise ValueError(f"{name} holds no arrays: give an array or a pytree of them, such as stack(items)")
    size = batch_size(leaf_axes("pairwise", 0, batch, name), arrays, hint="")
    return size, sum(math.prod(array.shape[1:]) for array in arrays)


def _checked_block(block: Any) -> tuple[int, int]:
    sides = block if isinstance(block, tuple | list) and len(block) == 2 else (block, block)
    return checks.count("block", sides[0]), checks.count("block", sides[1])
