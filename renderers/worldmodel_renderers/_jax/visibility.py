"""The nearest surface at each pixel. It is a discrete choice, so no gradient is taken through it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .. import _formulas as formulas
from .._formulas import HUGE
from .._protocol import Setup, View
from .groups import in_groups
from .screen import pixel_rays, take
from .solids import Solids, add_solids, place_solids
from .triangles import Triangles, nearest_faces


class Hits(NamedTuple):
    """`depth` is HUGE where nothing is hit. `label` is -1 there and on the floor. `face` holds on meshes only."""

    depth: Float[Array, "*pixels"]
    label: Int[Array, "*pixels"]
    face: Int[Array, "*pixels"]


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
