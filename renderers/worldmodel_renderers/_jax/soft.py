"""Soft outlines, which make an image a continuous function of the poses, so that silhouettes have gradients.

Each body is drawn on a layer of its own. Its opacity at a pixel follows from the signed distance to the nearest
edge on its contour: 1/2 on the outline, 1 at `softness` pixels inside, and 0 as far outside, where it shows the
surface at that edge. The layers are blended in order of depth. Where a body hides itself, the edge stays hard.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._formulas import HUGE, TINY, cross, dot, minus
from .._protocol import Setup, View
from .screen import (
    clipped,
    in_groups,
    least,
    pixel_grid,
    pixel_rays,
    project,
    ray_through,
    rectangles,
    take,
    vectors,
)
from .surface import Surface, surface
from .triangles import Triangles, nearest_faces
from .visibility import Hits, floor_hits


@dataclass(frozen=True)
class Edges:
    """Each edge's two vertices, its two faces, and their third vertices. A boundary edge repeats its face."""

    ends: Int[np.ndarray, "edges 2"]
    faces: Int[np.ndarray, "edges 2"]
    opposite: Int[np.ndarray, "edges 2"]

    @classmethod
    def of(cls, triangles: Triangles) -> Self:
        start, end, third = (np.roll(triangles.faces, -turn, axis=1).ravel() for turn in range(3))
        # A mesh repeats its vertices along texture seams, so edges are matched by position.
        place = np.unique(triangles.vertices, axis=0, return_inverse=True)[1].ravel()
        keys = np.column_stack([triangles.body.repeat(3), np.sort([place[start], place[end]], axis=0).T])
        first = np.unique(keys, axis=0, return_index=True)[1]
        last = len(keys) - 1 - np.unique(keys[::-1], axis=0, return_index=True)[1]
        sides = np.column_stack([first, last]).astype(np.int32)
        return cls(np.column_stack([start[first], end[first]]), sides // 3, third[sides])


class Layers(NamedTuple):
    """For each body and pixel. `face` is the one that is hit, or else the one beside `edge`."""

    depth: Float[Array, "bodies height width"]
    face: Int[Array, "bodies height width"]
    near_outline: Bool[Array, "bodies height width"]
    edge: Int[Array, "bodies height width"]


class Closest(NamedTuple):
    """The point of an edge that is closest to a pixel in the image, and the edge's unit direction there."""

    distance: Array
    row: Array
    col: Array
    depth: Array
    direction: tuple[Array, Array]


def soft_surface(
    setup: Setup, triangles: Triangles, edges: Edges, softness: float, view: View
) -> tuple[Surface, Array]:
    """The blended surface, and the labels, which stay hard. Every shape of `setup` must be a mesh."""
    values = len(edges.ends) + len(setup.shapes) * setup.height * setup.width
    depth, face, near_outline, edge = in_groups(
        partial(_layers, setup, triangles, edges, softness), values, view
    )
    covered = depth < HUGE
    row, col = (index[None] for index in pixel_grid(setup.height, setup.width))
    outline = _closest(setup, view, triangles.in_camera(view), edges, edge, row, col)

    # The integral of a tent filter, so that the total coverage does not depend on where the outline falls.
    inset = jnp.where(covered, 1, -1) * jnp.where(
        near_outline, jnp.minimum(outline.distance / softness, 1), 1
    )
    opacity = 0.5 + inset * (1 - abs(inset) / 2)

    ray = ray_through(setup, view, jnp.where(covered, row, outline.row), jnp.where(covered, col, outline.col))
    labels = jax.lax.broadcasted_iota(jnp.int32, depth.shape, 0)
    hits = Hits(jnp.where(covered, depth, jax.lax.stop_gradient(outline.depth)), labels, face)
    layers = surface(setup, triangles, view, ray, hits)
    layers = layers._replace(depth=jnp.where(covered, layers.depth, outline.depth))

    floor = floor_hits(setup, view)
    opacity = jnp.where(layers.depth < jnp.minimum(floor.depth, setup.far)[None], opacity, 0)
    blended = _blend(layers, opacity, surface(setup, triangles, view, pixel_rays(setup, view), floor))
    return blended, jnp.where(depth.min(axis=0) < floor.depth, depth.argmin(axis=0), -1).astype(jnp.int32)


def _layers(setup: Setup, triangles: Triangles, edges: Edges, softness: float, view: View) -> Layers:
    depth, face = nearest_faces(setup, triangles, view, layered=True)
    covered = jnp.pad(depth < HUGE, ((0, 0), (1, 1), (1, 1)))
    points, body = triangles.in_camera(view), triangles.body[edges.faces[:, 0]]
    a, b, c, d = (vectors(points, index) for index in (*edges.ends.T, *edges.opposite.T))
    # On a contour, both faces lie to one side of the plane through the edge and the camera.
    side, normal = cross(a, minus(b, a)), cross(minus(b, a), minus(c, a))
    contour = jnp.sign(dot(side, minus(c, a))) * jnp.sign(dot(side, minus(d, a))) >= 0
    first_hides = jnp.sign(dot(normal, minus(d, a))) * jnp.sign(dot(normal, a)) >= 0

    ahead = jnp.maximum(a[2], b[2]) >= setup.near
    ends = [(ahead, project(setup, view, clipped(setup, p, q))) for p, q in ((a, b), (b, a))]

    def distance_at(edge: Array, row: Array, col: Array) -> Array:
        closest, layer = _closest(setup, view, points, edges, edge, row, col), take(body, edge)

        def is_covered(row: Array, col: Array) -> Array:
            row, col = jnp.round(row).clip(-1, setup.height), jnp.round(col).clip(-1, setup.width)
            return take(covered, (layer, row.astype(jnp.int32) + 1, col.astype(jnp.int32) + 1))

        # A contour with the body on both sides is not on the outline, however close to it.
        down, across = closest.direction
        inner = is_covered(closest.row + across, closest.col - down) & is_covered(
            closest.row - across, closest.col + down
        )
        return jnp.where(inner & is_covered(row, col), HUGE, closest.distance)

    around = rectangles(setup, ends, contour & take(view.present, body), margin=softness)
    distance, edge = least(setup, distance_at, around, len(setup.shapes), body)
    beside = take(jnp.where(first_hides, *edges.faces.T), edge)
    return Layers(depth, jnp.where(depth < HUGE, face, beside), distance < softness, edge)


def _closest(
    setup: Setup, view: View, points: Array, edges: Edges, edge: Array, row: Array, col: Array
) -> Closest:
    a, b = (vectors(points, take(ends, edge)) for ends in edges.ends.T)
    a, b = clipped(setup, a, b), clipped(setup, b, a)
    (a_row, a_col), (b_row, b_col) = project(setup, view, a), project(setup, view, b)
    length = jnp.sqrt((b_row - a_row) ** 2 + (b_col - a_col) ** 2 + TINY)
    down, across = (b_row - a_row) / length, (b_col - a_col) / length
    ahead, aside = (
        (row - a_row) * down + (col - a_col) * across,
        (row - a_row) * across - (col - a_col) * down,
    )
    along, beyond = jnp.clip(ahead, 0, length), jnp.maximum(-ahead, ahead - length).clip(0)
    depth = length / ((length - along) / a[2].clip(setup.near) + along / b[2].clip(setup.near))
    distance = jnp.sqrt(aside**2 + beyond**2 + TINY)
    return Closest(distance, a_row + along * down, a_col + along * across, depth, (down, across))


def _blend(layers: Surface, opacity: Float[Array, "bodies height width"], behind: Surface) -> Surface:
    """Each layer shows as far as it is opaque and those in front of it are not."""
    depth, index = jax.lax.stop_gradient(layers.depth), jnp.arange(len(opacity))[:, None, None]

    def pass_through(light: Array, layer: Array) -> tuple[Array, None]:
        hides = (depth[layer][None] < depth) | ((depth[layer][None] == depth) & (layer < index))
        return light * jnp.where(hides, 1 - opacity[layer][None], 1), None

    shares, _ = jax.lax.scan(jax.checkpoint(pass_through), opacity, index.ravel())

    def mix(front: Array, back: Array) -> Array:
        weights = shares.reshape(shares.shape + (1,) * (front.ndim - shares.ndim))
        return jnp.sum(weights * front, axis=0) + (1 - weights.sum(axis=0)) * back

    return jax.tree.map(mix, layers, behind)
