"""Screen-space tools: projection into the window, bounding rectangles, and a z-buffer over many small items.

The z-buffer, `least`, concatenates the pixels of the items' rectangles, and loops over them in fixed strides. Its
work is proportional to the rectangles' area, and its memory to items plus pixels.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _formulas as formulas
from .._formulas import HUGE, TINY, Vector, along, minus
from .._protocol import Setup, View

STRIDE = 2048
"""How many pixels one iteration of `least` tests."""

VALUES_IN_GROUP = 2**24


def take(table: Any, index: Any) -> Array:
    """Rows of a table, by indices that are known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def vectors(table: Any, index: Any) -> Vector:
    rows = take(table, index)
    return rows[..., 0], rows[..., 1], rows[..., 2]


def pixel_grid(height: int, width: int) -> tuple[Array, Array]:
    """Rows and columns that broadcast to an image."""
    return jnp.arange(height, dtype=jnp.int32)[:, None], jnp.arange(width, dtype=jnp.int32)[None, :]


def pixel_rays(setup: Setup, view: View) -> Vector:
    return ray_through(setup, view, *pixel_grid(setup.height, setup.width))


def ray_through(setup: Setup, view: View, row: Array, col: Array) -> Vector:
    """The ray, with z = 1, through a point of the window."""
    u, v = (col + view.corner[1]).astype(jnp.float32), (row + view.corner[0]).astype(jnp.float32)
    return formulas.unproject(setup, u, v)


def project(setup: Setup, view: View, point: Vector) -> tuple[Array, Array]:
    """The row and column of the window at which a point beyond the near plane is seen."""
    col, row = formulas.project(setup, (point[0], point[1], jnp.maximum(point[2], setup.near)))
    return row - view.corner[0], col - view.corner[1]


def clipped(setup: Setup, start: Vector, end: Vector) -> Vector:
    """`start`, or where the line from there to `end` comes through the near plane."""
    short, rise = setup.near - start[2], end[2] - start[2]
    return along(
        start, minus(end, start), jnp.where(short > 0, short / jnp.maximum(rise, short.clip(TINY)), 0)
    )


def rectangles(
    setup: Setup, corners: list[tuple[Array, tuple[Array, Array]]], shown: Array, margin: float
) -> Int[Array, "items 4"]:
    """The top, left, height and width of the pixels around each item's corners, each a (counts, (row, column))."""
    bounds = []
    for axis, size in enumerate((setup.height, setup.width)):
        low = reduce(jnp.minimum, (jnp.where(counts, at[axis], HUGE) for counts, at in corners))
        high = reduce(jnp.maximum, (jnp.where(counts, at[axis], -HUGE) for counts, at in corners))
        start, stop = jnp.ceil(low - margin).clip(0, size), (jnp.floor(high + margin) + 1).clip(0, size)
        bounds.append((start, jnp.where(shown, jnp.maximum(stop - start, 0), 0)))
    (top, height), (left, width) = bounds
    return jnp.stack([top, left, height, width], axis=-1).astype(jnp.int32)


def least(
    setup: Setup,
    value_at: Callable[[Array, Array, Array], Array],
    rectangles: Int[Array, "items 4"],
    layers: int,
    layer: Int[np.ndarray, " items"],
) -> tuple[Float[Array, "layers height width"], Int[Array, "layers height width"]]:
    """At each pixel, the least `value_at(item, row, column)` of the items around it, and an item that has it."""
    areas = rectangles[:, 2] * rectangles[:, 3]
    ends = jnp.cumsum(areas, dtype=jnp.int32)
    shape = layers, setup.height, setup.width
    countable = jnp.sum(areas, dtype=jnp.float32) < 2e9

    def advance(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, values, items = state
        position = start + jnp.arange(STRIDE, dtype=jnp.int32)
        item = jnp.minimum(
            jnp.searchsorted(ends, position, side="right", method="scan_unrolled"), len(ends) - 1
        )
        top, left, height, width = jnp.unstack(take(rectangles, item), axis=-1)
        within = position - take(ends, item) + height * width
        row, col = top + jax.lax.div(within, width.clip(1)), left + jax.lax.rem(within, width.clip(1))
        value = jnp.where(position < ends[-1], value_at(item, row, col), HUGE)
        pixel = jnp.where(value < HUGE, (take(layer, item) * setup.height + row) * setup.width + col, 0)

        before = take(values, pixel)
        values = values.at[pixel].min(value, mode="promise_in_bounds")
        # Items come in order, so a winner's index is above that of any winner from an earlier iteration.
        won = (value <= before) & (value == take(values, pixel)) & (value < HUGE)
        return start + STRIDE, values, items.at[pixel].max(jnp.where(won, item, 0), mode="promise_in_bounds")

    # Made like `ends`, so that under shard_map they vary over the same devices from the first iteration.
    size = math.prod(shape)
    empty = jnp.int32(0), jnp.full_like(ends, HUGE, jnp.float32, size), jnp.full_like(ends, 0, shape=size)
    _, values, items = jax.lax.while_loop(lambda state: countable & (state[0] < ends[-1]), advance, empty)
    return jnp.where(countable, values, jnp.nan).reshape(shape), items.reshape(shape)


def in_groups(function: Callable[..., Any], values: int, *args: Any) -> Any:
    """`function(*args)`, without gradients. It holds about `values` numbers, so `vmap` maps it in small groups."""
    # A CPU is fastest with one frame in its cache, and an accelerator with as many as it can hold.
    group = 1 if jax.default_backend() == "cpu" else max(VALUES_IN_GROUP // values, 1)

    @jax.custom_batching.custom_vmap
    def batch(frames: tuple) -> Any:
        return jax.lax.map(lambda frame: function(*frame), frames, batch_size=group if group > 1 else None)

    @batch.def_vmap
    def merge_axes(outer: int, mapped: list, frames: tuple) -> tuple[Any, Any]:
        frames = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (outer, *x.shape)), frames, *mapped
        )
        inner = jax.tree.leaves(frames)[0].shape[1]
        merged = batch(jax.tree.map(lambda x: x.reshape(outer * inner, *x.shape[2:]), frames))
        result = jax.tree.map(lambda x: x.reshape(outer, inner, *x.shape[1:]), merged)
        return result, jax.tree.map(lambda _: True, result)

    alone = jax.tree.map(lambda x: jax.lax.stop_gradient(x)[None], args)
    return jax.tree.map(lambda x: x[0], batch(alone))
