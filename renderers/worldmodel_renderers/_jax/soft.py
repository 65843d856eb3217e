"""Soft outlines, which make an image a continuous function of the poses, so that silhouettes have gradients.

Each body is drawn on a layer of its own. Its opacity at a pixel follows from the signed distance to the nearest
edge on its contour: 1/2 on the outline, 1 at `softness` pixels inside, and 0 as far outside, where it shows the
surface at that edge. The layers are blended in order of depth. Where a body hides itself, the edge stays hard.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._formulas import HUGE, TINY, cross, dot, minus
from .._protocol import Setup, View
from .surface import Surface, surface
from .triangles import (
    Triangles,
    clipped,
    in_groups,
    least,
    nearest_faces,
    project,
    ray_through,
    rectangles,
    take,
    vectors,
)
from .visibility import Hits, floor_hits, pixel_grid


@dataclass(frozen=True)
class Edges:
    """Each edge's two vertices, and the two faces beside it with their third vertices. A border has one twice."""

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


def soft_surface(
    setup: Setup, triangles: Triangles, edges: Edges, softness: float, view: View
) -> tuple[Surface, Array]:
    """The blended surface, and the labels, which stay hard. Every shape of `setup` must be a mesh."""
    size = len(edges.ends) + len(setup.shapes) * setup.height * setup.width
    depth, face, distance, edge, edge_face = in_groups(
        partial(_layers, setup, triangles, edges, softness), size
    )(view)
    covered, near_edge = depth < HUGE, distance < HUGE
    row, col = (index[None] for index in pixel_grid(setup))

    distance, edge_row, edge_col, edge_depth = _closest(
        setup, view, triangles.in_camera(view), edges, edge, row, col
    )
    # A contour that lies well inside the outline is one where the body hides itself.
    reach = math.ceil(softness)
    around = jnp.pad(covered, ((0, 0), (reach, reach), (reach, reach)))
    for window in ((1, 2 * reach + 1, 1), (1, 1, 2 * reach + 1)):
        around = jax.lax.reduce_window(around, True, jax.lax.bitwise_and, window, (1, 1, 1), "VALID")
    inset = jnp.where(covered, 1, -1) * jnp.where(near_edge & ~around, jnp.minimum(distance / softness, 1), 1)
    opacity = 0.5 + inset * (1 - abs(inset) / 2)

    ray = ray_through(setup, view, jnp.where(covered, row, edge_row), jnp.where(covered, col, edge_col))
    labels = jax.lax.broadcasted_iota(jnp.int32, depth.shape, 0)
    hits = Hits(
        jnp.where(covered, depth, jax.lax.stop_gradient(edge_depth)),
        labels,
        jnp.where(covered, face, edge_face),
    )
    layers = surface(setup, triangles, view, ray, hits)
    layers = layers._replace(depth=jnp.where(covered, layers.depth, edge_depth))

    pixel_ray = ray_through(setup, view, *pixel_grid(setup))
    floor = floor_hits(setup, view, pixel_ray)
    behind = surface(setup, triangles, view, pixel_ray, floor)
    blended = _blend(
        layers, jnp.where(layers.depth < jnp.minimum(floor.depth, setup.far)[None], opacity, 0), behind
    )
    return blended, jnp.where(depth.min(axis=0) < floor.depth, depth.argmin(axis=0), -1).astype(jnp.int32)


def _layers(
    setup: Setup, triangles: Triangles, edges: Edges, softness: float, view: View
) -> tuple[Array, ...]:
    """For each body and pixel: depth and face, then the nearest contour's distance, edge and visible face."""
    points, body = triangles.in_camera(view), triangles.body[edges.faces[:, 0]]
    a, b, c, d = (vectors(points, index) for index in (*edges.ends.T, *edges.opposite.T))
    # On a contour, both faces lie to one side of the plane through the edge and the camera.
    side, normal = cross(a, minus(b, a)), cross(minus(b, a), minus(c, a))
    contour = jnp.sign(dot(side, minus(c, a))) * jnp.sign(dot(side, minus(d, a))) >= 0
    first_hides = jnp.sign(dot(normal, minus(d, a))) * jnp.sign(dot(normal, a)) >= 0

    ahead = jnp.maximum(a[2], b[2]) >= setup.near
    ends = [(ahead, project(setup, view, clipped(setup, p, q))) for p, q in ((a, b), (b, a))]

    def distance_at(edge: Array, row: Array, col: Array) -> Array:
        return _closest(setup, view, points, edges, edge, row, col)[0]

    around = rectangles(setup, ends, contour & take(view.present, body), margin=softness)
    distance, edge = least(setup, distance_at, around, len(setup.shapes), body)
    visible = take(jnp.where(first_hides, *edges.faces.T), edge)
    return *nearest_faces(setup, triangles, view, layered=True), distance, edge, visible


def _closest(
    setup: Setup, view: View, points: Array, edges: Edges, edge: Array, row: Array, col: Array
) -> tuple[Array, Array, Array, Array]:
    """The distance in pixels to an edge's closest point, and that point's row, column and depth."""
    a, b = (vectors(points, take(ends, edge)) for ends in edges.ends.T)
    a, b = clipped(setup, a, b), clipped(setup, b, a)
    (a_row, a_col), (b_row, b_col) = project(setup, view, a), project(setup, view, b)
    down, across = b_row - a_row, b_col - a_col
    length = jnp.sqrt(down**2 + across**2 + TINY)
    ahead = ((row - a_row) * down + (col - a_col) * across) / length
    aside = ((row - a_row) * across - (col - a_col) * down) / length
    fraction = jnp.clip(ahead / length, 0, 1)
    beyond = jnp.maximum(-ahead, ahead - length).clip(0)
    depth = 1 / ((1 - fraction) / a[2].clip(setup.near) + fraction / b[2].clip(setup.near))
    return jnp.sqrt(aside**2 + beyond**2 + TINY), a_row + fraction * down, a_col + fraction * across, depth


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
