"""Signed distances from one point to the convex shapes that bodies collide as, in the shape's own frame."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

from .._geometry.bodies import Collider, Hull

Point = Float[Array, "3"]
Scalar = Float[Array, ""]

GOLDEN = (math.sqrt(5) - 1) / 2
# These narrow a search to a hundred thousandth of its interval.
NARROWINGS = 24


def signed_distance(shape: Collider, point: Point) -> Scalar:
    """The distance to the surface, which is negative inside."""
    match shape:
        case Sphere(radius):
            return jnp.linalg.norm(point) - radius
        case Capsule(radius, length):
            return jnp.linalg.norm(point.at[2].add(-jnp.clip(point[2], -length / 2, length / 2))) - radius
        case Box(size):
            return _from_slabs(jnp.abs(point) - np.array(size) / 2)
        case Cylinder(radius, length):
            return _from_slabs(jnp.stack([jnp.linalg.norm(point[:2]) - radius, abs(point[2]) - length / 2]))
        case Hull():
            return _from_hull(shape, point)


def contains(shape: Collider, point: Point) -> Bool[Array, ""]:
    """Whether the point is inside or on the surface. For a hull this is far cheaper than the distance."""
    if isinstance(shape, Hull):
        return _heights(shape, point).max() <= 0
    return signed_distance(shape, point) <= 0


def least_value(function: Callable[[Array], Scalar]) -> Scalar:
    """The minimum over [0, 1] of a function with one valley, by golden-section search."""

    def narrow(state: Any, _: None) -> tuple[Any, None]:
        # `best` is the inner point nearer to `near`, and `other` the one nearer to `far`.
        near, far, best, lowest = state
        other = near + GOLDEN * (far - near)
        value = function(other)
        old, new = (other, near, best, lowest), (best, far, other, value)
        return tuple(jnp.where(value < lowest, a, b) for a, b in zip(new, old, strict=True)), None

    start = (jnp.zeros(()), jnp.ones(()), jnp.asarray(1 - GOLDEN))
    values = jax.vmap(function)(jnp.stack(start))
    (*_, lowest), _ = jax.lax.scan(narrow, (*start, values[2]), length=NARROWINGS)
    return jnp.minimum(lowest, values.min())


def _from_slabs(beyond: Array) -> Scalar:
    """For the overlap of slabs at right angles, given how far the point lies beyond each."""
    return jnp.linalg.norm(jnp.maximum(beyond, 0)) + jnp.minimum(beyond.max(), 0)


def _from_hull(hull: Hull, point: Point) -> Scalar:
    """From outside, the nearest place is on an edge, or on a face that the point lies straight above."""
    corners = hull.vertices[hull.faces]
    edges = np.roll(corners, -1, axis=1) - corners
    offsets, heights = point[None, None] - corners, _heights(hull, point)
    along = jnp.clip((offsets * edges).sum(axis=-1) / (edges**2).sum(axis=-1), 0, 1)
    to_edges = jnp.linalg.norm(offsets - along[..., None] * edges, axis=-1).min()
    inwards = np.cross(_normals(hull)[:, None], edges)
    above = ((offsets * inwards).sum(axis=-1) > 0).all(axis=1) & (heights > 0)
    outside = jnp.minimum(to_edges, jnp.where(above, heights, jnp.inf).min())
    return jnp.where(heights.max() > 0, outside, heights.max())


def _heights(hull: Hull, point: Point) -> Float[Array, " faces"]:
    return ((point[None] - hull.vertices[hull.faces[:, 0]]) * _normals(hull)).sum(axis=1)


def _normals(hull: Hull) -> np.ndarray:
    a, b, c = np.moveaxis(hull.vertices[hull.faces], 1, 0)
    normals = np.cross(b - a, c - a)
    return normals / np.maximum(np.linalg.norm(normals, axis=1, keepdims=True), np.finfo(float).tiny)
