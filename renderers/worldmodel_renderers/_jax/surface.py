"""Depth, normal and colour of the surface that a ray was found to hit, with their gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .. import _formulas as formulas
from .._formulas import HUGE, ONE, SKY, ZERO, Vector, along, dot, times
from .._protocol import Setup, View
from ..shapes import Mesh
from ..shapes._base import face_planes
from .screen import take, vectors
from .triangles import Triangles
from .visibility import Hits

GRAZING = 1e-3
"""Depth's gradient grows without bound as a ray turns parallel to a surface. It is capped at this cosine."""


class Surface(NamedTuple):
    """Where nothing is hit, these are 0, 0 and the sky. XLA drops whichever is not used."""

    depth: Float[Array, "*pixels"]
    normals: Float[Array, "*pixels 3"]
    color: Float[Array, "*pixels 3"]


def surface(setup: Setup, triangles: Triangles | None, view: View, ray: Vector, hits: Hits) -> Surface:
    found, on_floor = ~(hits.depth >= HUGE), hits.label < 0
    # The floor is one more body, after the rest.
    body = jnp.where(on_floor, len(setup.shapes), hits.label)
    pose = take(jnp.concatenate([view.pose, view.world[None]]), body)
    axes, origin = formulas.placement(jnp.moveaxis(pose, (-2, -1), (0, 1)))
    shrink = take(1 / jnp.append(view.scale, ONE), body)
    origin, direction = times(origin, shrink), times(formulas.unrotate(axes, ray), shrink)

    # The hit must stay on the surface as the ray moves in the body's frame, which gives depth its derivative.
    depth = jnp.where(found, hits.depth, ONE)
    point = along(origin, direction, depth)
    tangent_plane = jax.lax.stop_gradient(_normal(setup, triangles, hits, body, point))
    tangent_plane = formulas.facing(jnp, tangent_plane, jax.lax.stop_gradient(direction))
    approach = jnp.maximum(-dot(tangent_plane, direction), GRAZING * shrink)
    depth += _only_its_gradient(dot(tangent_plane, point) / jax.lax.stop_gradient(approach))

    point = along(origin, direction, depth)
    normal = formulas.facing(jnp, formulas.rotate(axes, _normal(setup, triangles, hits, body, point)), ray)
    grey = formulas.floor_grey(jnp, point, formulas.floor_blur(jnp, depth, direction[2], setup.fy))
    albedo = take(jnp.concatenate([view.color, jnp.ones((1, 3), jnp.float32)]), body)
    albedo *= jnp.where(on_floor, grey, ONE)[..., None]
    if triangles is not None and {"color", "rgb"} & set(setup.channels):
        albedo *= _mesh_color(triangles, hits, point)
    light = (vectors(field[None], 0) for field in (view.light_direction, view.light_color, view.ambient))
    color = formulas.lit(jnp, (albedo[..., 0], albedo[..., 1], albedo[..., 2]), normal, *light)
    return Surface(
        jnp.where(found, depth, ZERO),
        jnp.stack([jnp.where(found, part, ZERO) for part in normal], axis=-1),
        jnp.stack([jnp.where(found, part, sky) for part, sky in zip(color, SKY, strict=True)], axis=-1),
    )


@jax.custom_jvp
def _only_its_gradient(value: Array) -> Array:
    """Zero, for which `value` need not even be computed, with the derivative of `value`."""
    # XLA folds this away. Plain zeros would lose the batch axis that the derivative has, under grad of vmap.
    return jnp.where(False, value, ZERO)


_only_its_gradient.defjvp(lambda primals, tangents: (_only_its_gradient(primals[0]), tangents[0]))


def _normal(setup: Setup, triangles: Triangles | None, hits: Hits, body: Array, point: Vector) -> Vector:
    """In the body's frame, of any length and on either side."""
    kinds = [type(shape) for shape in setup.shapes]
    size = vectors(np.array([*map(formulas.half_extents, setup.shapes), (0, 0, 0)], np.float32), body)
    normal: Vector = ZERO, ZERO, ONE
    for kind in dict.fromkeys(kinds):
        if triangles is not None and kind is Mesh:
            new = vectors(
                np.concatenate([face_planes(mesh) for mesh in triangles.meshes.values()]), hits.face
            )
        else:
            new = formulas.RAY_CASTERS[kind].normal(jnp, point, size)
        chosen = take(np.array([*(other is kind for other in kinds), False]), body)
        x, y, z = (jnp.where(chosen, part, old) for part, old in zip(new, normal, strict=True))
        normal = x, y, z
    return normal


def _mesh_color(triangles: Triangles, hits: Hits, point: Vector) -> Float[Array, "*pixels 3"]:
    """White, except on meshes with colours of their own."""
    meshes, corners = triangles.meshes, vectors(triangles.faces, hits.face)
    weights = formulas.barycentric(jnp, point, *(vectors(triangles.vertices, index) for index in corners))

    def blend(tables: list[np.ndarray]) -> Array:
        table = np.concatenate(tables, dtype=np.float32)
        a, b, c = (
            take(table, index) * weight[..., None] for index, weight in zip(corners, weights, strict=True)
        )
        return a + b + c

    color = jnp.ones((*hits.face.shape, 3), jnp.float32)
    if any(mesh.colors is not None for mesh in meshes.values()):
        colors = blend([np.ones_like(m.vertices) if m.colors is None else m.colors for m in meshes.values()])
        color = jnp.where((hits.label == take(triangles.body, hits.face))[..., None], colors, ONE)
    if any(mesh.texture is not None for mesh in meshes.values()):
        uv = blend([m.vertices[:, :2] if m.uv is None else m.uv for m in meshes.values()])
        for body, mesh in meshes.items():
            if mesh.texture is not None:
                color *= jnp.where((hits.label == body)[..., None], _sample(mesh.texture, uv), ONE)
    return color


def _sample(texture: np.ndarray, uv: Float[Array, "*pixels 2"]) -> Float[Array, "*pixels 3"]:
    height, width, _ = texture.shape
    x, y = uv[..., 0] * width - 0.5, (1 - uv[..., 1]) * height - 0.5
    left, top, texels = jnp.floor(x), jnp.floor(y), jnp.asarray(texture.reshape(-1, 3))
    color = jnp.zeros((*x.shape, 3), jnp.float32)
    for row, vertical in ((top, top + 1 - y), (top + 1, y - top)):
        for col, horizontal in ((left, left + 1 - x), (left + 1, x - left)):
            index = row.astype(jnp.int32) % height * width + col.astype(jnp.int32) % width
            color += take(texels, index) * (vertical * horizontal / 255)[..., None]
    return color
