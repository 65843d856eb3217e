"""Every mesh as one table of triangles, and the triangle that each pixel sees."""

from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._formulas import HUGE, ONE, Vector, along, column, cross, dot, minus, rotate
from .._protocol import Setup, View
from ..shapes import Mesh
from .screen import clipped, least, project, ray_through, rectangles, take, vectors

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
            np.repeat(np.array(list(meshes), np.int32), [len(mesh.faces) for mesh in meshes.values()]),
        )

    def in_camera(self, view: View) -> Float[Array, "vertices 3"]:
        """Where every vertex is."""
        placed = []
        for body, mesh in self.meshes.items():
            pose, (x, y, z) = view.pose[body], jnp.asarray(mesh.vertices.T, jnp.float32)
            turned = rotate((column(pose, 0), column(pose, 1), column(pose, 2)), (x, y, z))
            placed.append(jnp.stack(along(column(pose, 3), turned, view.scale[body]), axis=-1))
        return jnp.concatenate(placed)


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
    culls = take(_seen_from_outside(setup, triangles, view), triangles.body)
    shown = take(view.present, triangles.body) & (towards | ~culls)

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
        side = cross(along(p, q, ONE), minus(q, p))
        inside &= dot(side, ray) * jnp.sign(offset) >= -EDGE_TOLERANCE * jnp.sqrt(dot(side, side))
    depth = offset / dot(normal, ray)
    # Seen edge on, a triangle's plane says little about its depth.
    depth = jnp.clip(depth, *(pick(pick(a[2], b[2]), c[2]) for pick in (jnp.minimum, jnp.maximum)))
    return jnp.where(inside & (depth >= setup.near) & (depth <= setup.far), depth, HUGE)
