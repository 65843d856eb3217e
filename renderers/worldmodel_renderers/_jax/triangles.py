"""Every mesh as one table of triangles, and the triangle that each pixel sees.

The work is in proportion to the pixels that triangles' rectangles cover, and the memory to triangles plus
pixels. The rectangles are laid end to end, and a loop walks along them a fixed number of pixels at a time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._formulas import HUGE, ONE, TINY, Vector, along, column, cross, dot, minus, rotate, times, unit
from .._protocol import Setup, View
from ..shapes import Mesh

STRIDE = 2048
"""The pixels of rectangles that one turn of the loop tests."""

EDGE_TOLERANCE = 3e-7
"""In radians. It covers float32's rounding, so that no ray slips between two triangles."""


@dataclass(frozen=True)
class Triangles:
    """The meshes of some bodies, with `faces` as indices into all their vertices, end to end."""

    meshes: dict[int, Mesh]
    vertices: Float[np.ndarray, "vertices 3"]
    faces: Int[np.ndarray, "faces 3"]
    body: Int[np.ndarray, " faces"]

    @classmethod
    def of(cls, meshes: dict[int, Mesh]) -> Self:
        starts = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes.values())])
        return cls(
            meshes,
            np.concatenate([mesh.vertices for mesh in meshes.values()], dtype=np.float32),
            np.concatenate(
                [m.faces + s for m, s in zip(meshes.values(), starts, strict=False)], dtype=np.int32
            ),
            np.repeat(np.int32(list(meshes)), [len(mesh.faces) for mesh in meshes.values()]),
        )

    def in_camera(self, view: View) -> Float[Array, "vertices 3"]:
        """Where every vertex is."""
        placed = []
        for body, mesh in self.meshes.items():
            pose, (x, y, z) = view.pose[body], jnp.asarray(mesh.vertices.T, jnp.float32)
            turned = rotate((column(pose, 0), column(pose, 1), column(pose, 2)), (x, y, z))
            placed.append(jnp.stack(along(column(pose, 3), turned, view.scale[body]), axis=-1))
        return jnp.concatenate(placed)


def take(table: Any, index: Any) -> Array:
    """Rows of a table, by indices that are known to be in range."""
    return jnp.asarray(table).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def vectors(table: Any, index: Any) -> Vector:
    rows = take(table, index)
    return rows[..., 0], rows[..., 1], rows[..., 2]


def ray_through(setup: Setup, view: View, row: Array, col: Array) -> Vector:
    """The ray, with z = 1, through a point of the window."""
    u, v = (col + view.corner[1]).astype(jnp.float32), (row + view.corner[0]).astype(jnp.float32)
    return (
        (u - np.float32(setup.cx)) / np.float32(setup.fx),
        (v - np.float32(setup.cy)) / np.float32(setup.fy),
        ONE,
    )


def project(setup: Setup, view: View, point: Vector) -> tuple[Array, Array]:
    """The row and column of the window at which a point beyond the near plane is seen."""
    inverse = 1 / jnp.maximum(point[2], setup.near)
    row, col = point[1] * inverse * setup.fy + setup.cy, point[0] * inverse * setup.fx + setup.cx
    return row - view.corner[0], col - view.corner[1]


def clipped(setup: Setup, start: Vector, end: Vector) -> Vector:
    """`start`, or where the line from there to `end` comes through the near plane."""
    short, rise = setup.near - start[2], end[2] - start[2]
    return along(
        start, minus(end, start), jnp.where(short > 0, short / jnp.maximum(rise, short.clip(TINY)), 0)
    )


def nearest_faces(
    setup: Setup, triangles: Triangles, view: View, layered: bool
) -> tuple[Float[Array, "layers height width"], Int[Array, "layers height width"]]:
    """Each pixel's depth, or HUGE, and its face: in one layer for all bodies, or in one for each."""
    points = triangles.in_camera(view)
    a, b, c = (vectors(points, index) for index in triangles.faces.T)
    # The part beyond the near plane has its corners among the ends of the clipped edges.
    ends = [(p, q) for p, others in ((a, (b, c)), (b, (c, a)), (c, (a, b))) for q in others]
    seen = [
        (jnp.maximum(p[2], q[2]) >= setup.near, project(setup, view, clipped(setup, p, q))) for p, q in ends
    ]
    towards = dot(cross(minus(b, a), minus(c, a)), a) <= 0
    shown = take(view.present, triangles.body) & (
        towards | ~take(_seen_from_outside(setup, triangles, view), triangles.body)
    )

    def depth_at(face: Array, row: Array, col: Array) -> Array:
        corners = (vectors(points, index) for index in vectors(triangles.faces, face))
        return _hit(setup, ray_through(setup, view, row, col), *corners)

    layers = (len(setup.shapes), triangles.body) if layered else (1, np.zeros_like(triangles.body))
    return least(setup, depth_at, rectangles(setup, seen, shown, margin=2e-3), *layers)


def _seen_from_outside(setup: Setup, triangles: Triangles, view: View) -> Bool[Array, " bodies"]:
    """Which bodies are closed and wholly beyond the near plane, so that their back faces are hidden."""
    reach = np.full(len(setup.shapes), np.inf, np.float32)
    for body, mesh in triangles.meshes.items():
        if mesh.closed:
            reach[body] = np.linalg.norm(mesh.vertices, axis=1).max()
    return view.pose[:, 2, 3] - reach * view.scale > setup.near


def _hit(setup: Setup, ray: Vector, a: Vector, b: Vector, c: Vector) -> Array:
    normal = cross(minus(b, a), minus(c, a))
    offset = dot(normal, a)
    inside = offset != 0
    for p, q in ((a, b), (b, c), (c, a)):
        # This form changes only its sign when the neighbour takes the edge the other way.
        side = unit(jnp, cross(along(p, q, ONE), times(minus(q, p), 1e6)))
        inside &= dot(side, ray) * jnp.sign(offset) >= -EDGE_TOLERANCE
    depth = offset / dot(normal, ray)
    # Seen edge on, a triangle's plane says little about its depth.
    depth = jnp.clip(
        depth, jnp.minimum(jnp.minimum(a[2], b[2]), c[2]), jnp.maximum(jnp.maximum(a[2], b[2]), c[2])
    )
    return jnp.where(inside & (depth >= setup.near) & (depth <= setup.far), depth, HUGE)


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
        # Items come in order, so a winner's index is above that of any winner from an earlier turn.
        won = (value <= before) & (value == take(values, pixel)) & (value < HUGE)
        return start + STRIDE, values, items.at[pixel].max(jnp.where(won, item, 0), mode="promise_in_bounds")

    empty = jnp.int32(0), jnp.full(math.prod(shape), HUGE), jnp.zeros(math.prod(shape), jnp.int32)
    _, values, items = jax.lax.while_loop(lambda state: countable & (state[0] < ends[-1]), advance, empty)
    return jnp.where(countable, values, jnp.nan).reshape(shape), items.reshape(shape)


def in_groups(function: Callable[[View], Any], size: int) -> Callable[[View], Any]:
    """Make `vmap` take a few frames at a time, so that a function's `size` values a frame never fill memory."""
    # A CPU is fastest with one frame in its cache, and an accelerator with as many as it can hold.
    group = 1 if jax.default_backend() == "cpu" else max(2**24 // size, 1)

    @jax.custom_batching.custom_vmap
    def batch(views: View) -> Any:
        return jax.lax.map(function, views, batch_size=group if group > 1 else None)

    @batch.def_vmap
    def _(frames: int, mapped: list[View], views: View) -> tuple[Any, Any]:
        fields = [
            f if m else jnp.broadcast_to(f, (frames, *f.shape)) for f, m in zip(views, mapped[0], strict=True)
        ]
        inner = fields[0].shape[1]
        flat = batch(View(*(field.reshape(frames * inner, *field.shape[2:]) for field in fields)))
        result = jax.tree.map(lambda x: x.reshape(frames, inner, *x.shape[1:]), flat)
        return result, jax.tree.map(lambda _: True, result)

    def single(view: View) -> Any:
        result = batch(jax.tree.map(lambda field: jax.lax.stop_gradient(field)[None], view))
        return jax.tree.map(lambda x: x[0], result)

    return single
