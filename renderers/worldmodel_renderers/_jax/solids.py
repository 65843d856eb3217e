"""The primitives, ray cast exactly, each only in the tiles that cover its rectangle of the screen."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _formulas as formulas
from .._formulas import HUGE
from .._protocol import Setup, View
from ..shapes import Box, Capsule, Cylinder, Sphere
from .screen import pixel_grid, project, ray_through, rectangles

SPANS = {
    Box: formulas.box_span,
    Sphere: formulas.sphere_span,
    Capsule: formulas.capsule_span,
    Cylinder: formulas.cylinder_span,
}

Pair = tuple[Float[Array, "height width"], Int[Array, "height width"]]
"""Depths and labels."""


class Solids(NamedTuple):
    """What the loop over a frame's primitives reads. It is two tables, since a turn pays for each array it slices.

    Attributes:
        geometry: The three axes, the camera's position in the body's frame, and the size.
        tiles: The first tile's row and column, the tiles across and in all, the kind of shape, and the label.
    """

    geometry: Float[Array, "solids 5 3"]
    tiles: Int[Array, "solids 6"]


def place_solids(setup: Setup, view: View) -> Solids | None:
    """The tables for one view, if the world has primitives."""
    bodies = np.flatnonzero([type(shape) in SPANS for shape in setup.shapes])
    if not len(bodies):
        return None
    shapes, pose = [setup.shapes[body] for body in bodies], view.pose[bodies]
    size = np.array([formulas.half_extents(shape) for shape in shapes], np.float32) * view.scale[bodies, None]
    axes, position = pose[:, :3, :3].mT, pose[:, :3, 3]
    eye = -jnp.sum(axes * position[:, None], axis=2)

    # A bounding box along the camera's axes. Every round shape lies within a capsule.
    box_reach = jnp.sum(abs(axes) * size[:, :, None], axis=1)
    capsule_reach = abs(axes[:, 2]) * size[:, 2:] + size[:, :1]
    reach = jnp.where(np.array([[isinstance(shape, Box)] for shape in shapes]), box_reach, capsule_reach)
    ends = (position - reach).T, (position + reach).T
    ahead = ends[1][2] >= setup.near
    corners = [(ahead, project(setup, view, (side[0], side[1], end[2]))) for side in ends for end in ends]
    top, left, height, width = rectangles(setup, corners, view.present[bodies], margin=0.01).T

    rows, cols = _tile(setup)
    across, down = -(-width // cols), -(-height // rows)
    kind = np.array([_kinds(setup).index(type(shape)) for shape in shapes])
    return Solids(
        jnp.concatenate([axes, eye[:, None], size[:, None]], axis=1),
        jnp.stack([top, left, across, across * down, kind, bodies], axis=1, dtype=jnp.int32),
    )


def add_solids(setup: Setup, view: View, solids: Solids, images: Pair) -> Pair:
    """Draw the primitives over `images`, wherever they are nearer."""
    rows, cols = _tile(setup)

    def add_tile(solid: Solids, tile: Array, images: Pair) -> Pair:
        top, left, across, _, kind, label = solid.tiles
        top = jnp.minimum(top + jax.lax.div(tile, across) * rows, setup.height - rows)
        left = jnp.minimum(left + jax.lax.rem(tile, across) * cols, setup.width - cols)

        at: dict[str, Any] = {"start_indices": (top, left), "allow_negative_indices": False}
        old, old_label = (jax.lax.dynamic_slice(image, slice_sizes=(rows, cols), **at) for image in images)

        # The depth test is in here so that the labels do not read the depths, which XLA would then copy.
        def where_nearer(shape: type) -> Array:
            x, y, z, eye, size = (tuple(row) for row in solid.geometry)
            row, col = pixel_grid(rows, cols)
            ray = formulas.unrotate((x, y, z), ray_through(setup, view, top + row, left + col))
            span = SPANS[shape](jnp, eye, ray, size)
            return formulas.first_seen(jnp, span, setup.near, jnp.minimum(old, setup.far))

        new = jax.lax.switch(kind, [partial(where_nearer, shape) for shape in _kinds(setup)])
        return (
            jax.lax.dynamic_update_slice(images[0], jnp.minimum(new, old), **at),
            jax.lax.dynamic_update_slice(images[1], jnp.where(new < HUGE, label, old_label), **at),
        )

    def add_solid(images: Pair, solid: Solids) -> tuple[Pair, None]:
        return jax.lax.fori_loop(jnp.int32(0), solid.tiles[3], partial(add_tile, solid), images), None

    # Under shard_map, the images must vary over the same devices as the solids from the first turn on.
    zero = jnp.zeros_like(solids.tiles[0, 0])
    images = images[0] + zero, images[1] + zero
    # Backwards, so that a tie goes to the lower label.
    return jax.lax.scan(add_solid, images, solids, reverse=True)[0]


def _kinds(setup: Setup) -> list[type]:
    return [kind for kind in SPANS if any(isinstance(shape, kind) for shape in setup.shapes)]


def _tile(setup: Setup) -> tuple[int, int]:
    """A third of the image, so that most bodies take one tile: a turn costs as much as a thousand pixels."""
    rows, cols = (min(side, 16 * -(-side // 48)) for side in (setup.height, setup.width))
    return rows, cols
