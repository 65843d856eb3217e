"""The nearest surface at each pixel. It is a discrete choice, so no gradient is taken through it."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .. import _formulas as formulas
from .._formulas import HUGE, Vector
from .._protocol import Setup, View
from ..shapes import Box, Capsule, Cylinder, Sphere
from .triangles import Triangles, in_groups, nearest_faces, ray_through, take

SPANS = {
    Box: formulas.box_span,
    Sphere: formulas.sphere_span,
    Capsule: formulas.capsule_span,
    Cylinder: formulas.cylinder_span,
}


class Hits(NamedTuple):
    """`depth` is HUGE where nothing is hit. `label` is -1 there and on the floor. `face` holds on meshes only."""

    depth: Float[Array, "*pixels"]
    label: Int[Array, "*pixels"]
    face: Int[Array, "*pixels"]


def pixel_grid(setup: Setup) -> tuple[Array, Array]:
    """Rows and columns that broadcast to an image."""
    return jnp.arange(setup.height, dtype=jnp.int32)[:, None], jnp.arange(setup.width, dtype=jnp.int32)[
        None, :
    ]


def floor_hits(setup: Setup, view: View, ray: Vector) -> Hits:
    shape = setup.height, setup.width
    depth = jnp.full(shape, HUGE)
    if setup.floor:
        axes, origin = formulas.placement(jax.lax.stop_gradient(view.world))
        depth = formulas.floor_depth(jnp, origin[2], formulas.dot(axes[2], ray), setup.near, setup.far)
    return Hits(depth, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, jnp.int32))


def nearest(setup: Setup, triangles: Triangles | None, view: View) -> Hits:
    """Ray cast the floor and the primitives, and rasterise the meshes."""
    view = jax.lax.stop_gradient(view)
    ray = ray_through(setup, view, *pixel_grid(setup))
    depth, label, face = floor_hits(setup, view, ray)

    def add(
        kind: type, seen: tuple[Array, Array], body: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], None]:
        index, pose, size, present = body
        axes, origin = formulas.placement(pose)
        span = SPANS[kind](jnp, origin, formulas.unrotate(axes, ray), (size[0], size[1], size[2]))
        new = formulas.first_seen(jnp, span, jnp.where(present, np.float32(setup.near), HUGE), setup.far)
        return (jnp.minimum(new, seen[0]), jnp.where(new < seen[0], index, seen[1])), None

    for kind in SPANS:
        bodies = np.array([i for i, shape in enumerate(setup.shapes) if isinstance(shape, kind)], np.int32)
        if len(bodies):
            sizes = (
                np.float32([formulas.half_extents(setup.shapes[i]) for i in bodies])
                * view.scale[bodies, None]
            )
            rows = bodies, view.pose[bodies], sizes, view.present[bodies]
            # A few bodies fuse into one pass over the image. Many must not lengthen the program.
            (depth, label), _ = jax.lax.scan(
                partial(add, kind), (depth, label), rows, unroll=min(len(bodies), 6)
            )

    if triangles is not None:
        size = len(triangles.faces) + setup.height * setup.width
        (new,), (face,) = in_groups(partial(nearest_faces, setup, triangles, layered=False), size)(view)
        depth, label = jnp.minimum(new, depth), jnp.where(new < depth, take(triangles.body, face), label)
    return Hits(depth, label, face)
