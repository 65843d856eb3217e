"""The nearest surface at each pixel. It is a discrete choice, so no gradient is taken through it.

The floor and the primitives are ray cast, each primitive only in the tiles that cover its bounding rectangle.
Meshes are rasterised.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _formulas as formulas
from .._formulas import HUGE, RAY_CASTERS
from .._protocol import Setup, View
from ..shapes import Box
from .screen import in_groups, pixel_grid, pixel_rays, project, ray_through, rectangles, take
from .triangles import Triangles, nearest_faces

Pair = tuple[Float[Array, "height width"], Int[Array, "height width"]]
"""Depths and labels."""


class Hits(NamedTuple):
    """`depth` is HUGE where nothing is hit. `label` is -1 there and on the floor. `face` holds on meshes only."""

    depth: Float[Array, "*pixels"]
    label: Int[Array, "*pixels"]
    face: Int[Array, "*pixels"]


class Solids(NamedTuple):
    """The primitives of a frame. Two tables, because each array costs a slice per iteration.

    Attributes:
        geometry: The three axes, the camera's position in the body's frame, and the size.
        tiles: The first tile's row and column, the tiles across and in all, the kind of shape, and the label.
    """

    geometry: Float[Array, "solids 5 3"]
    tiles: Int[Array, "solids 6"]


def floor_hits(setup: Setup, view: View) -> Hits:
    shape = setup.height, setup.width
    depth = jnp.full(shape, HUGE)
    if setup.floor:
        axes, origin = formulas.placement(jax.lax.stop_gradient(view.world))
        climb = formulas.dot(axes[2], pixel_rays(setup, view))
        depth = formulas.floor_depth(jnp, origin[2], climb, setup.near, setup.far)
    return Hits(depth, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.int32))


def nearest(setup: Setup, triangles: Triangles | None, view: View) -> Hits:
    """Ray cast the floor and the primitives, and rasterise the meshes."""

    def draw(view: View, solids: Solids | None) -> Hits:
        depth, label, face = floor_hits(setup, view)
        if solids is not None:
            depth, label = add_solids(setup, view, solids, (depth, label))
        if triangles is not None:
            (new,), (face,) = nearest_faces(setup, triangles, view, layered=False)
            depth, label = jnp.minimum(new, depth), jnp.where(new < depth, take(triangles.body, face), label)
        return Hits(depth, label, face)

    values = setup.height * setup.width + (len(triangles.faces) if triangles else 0)
    return in_groups(draw, values, view, place_solids(setup, view))


def place_solids(setup: Setup, view: View) -> Solids | None:
    """The tables for one view, if the world has primitives."""
    bodies = np.flatnonzero([type(shape) in RAY_CASTERS for shape in setup.shapes])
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
            span = RAY_CASTERS[shape].span(jnp, eye, ray, size)
            return formulas.first_seen(jnp, span, setup.near, jnp.minimum(old, setup.far))

        new = jax.lax.switch(kind, [partial(where_nearer, shape) for shape in _kinds(setup)])
        return (
            jax.lax.dynamic_update_slice(images[0], jnp.minimum(new, old), **at),
            jax.lax.dynamic_update_slice(images[1], jnp.where(new < HUGE, label, old_label), **at),
        )

    def add_solid(images: Pair, solid: Solids) -> tuple[Pair, None]:
        return jax.lax.fori_loop(jnp.int32(0), solid.tiles[3], partial(add_tile, solid), images), None

    # Under shard_map, the images must vary over the same devices as the solids from the first iteration.
    zero = jnp.zeros_like(solids.tiles[0, 0])
    images = images[0] + zero, images[1] + zero
    # Backwards, so that a tie goes to the lower label.
    return jax.lax.scan(add_solid, images, solids, reverse=True)[0]


def _kinds(setup: Setup) -> list[type]:
    return [kind for kind in RAY_CASTERS if any(isinstance(shape, kind) for shape in setup.shapes)]


def _tile(setup: Setup) -> tuple[int, int]:
    """A third of the image, so that most bodies take one tile: a tile's overhead is that of 1,000 pixels."""
    rows, cols = (min(side, 16 * -(-side // 48)) for side in (setup.height, setup.width))
    return rows, cols
