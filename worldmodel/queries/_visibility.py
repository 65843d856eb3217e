"""How much of a body a camera sees."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._geometry.scene import Scene
from .._render import Renderer
from ._records import Record, body_in, index_of


def visibility(
    render: Renderer, body: str, camera_pose: ArrayLike | None = None
) -> Callable[[Record], Float[Array, "*rows"]]:
    """For each row, the share of the body's pixels that no other body hides. It is 0 out of the picture."""
    if not isinstance(render, Renderer):
        raise TypeError(f"visibility takes what wm.renderer gives first, not a {type(render).__name__}")
    world, index = render.world, index_of(render.world, body)
    if "segmentation" not in render.channels:
        raise ValueError(
            f"visibility needs the channel 'segmentation', but the renderer has {render.channels}"
        )

    def share(scene: Scene) -> Array:
        def pixels(present: Array) -> Array:
            labels = render(scene.replace(present=present), camera_pose).segmentation
            return jnp.count_nonzero(labels == index)

        alone = scene.present & (np.arange(len(world.bodies)) == index)
        seen, whole = jax.vmap(pixels)(jnp.stack([scene.present, alone]))
        return seen / jnp.maximum(whole, 1)

    @jax.jit
    def shares(scenes: Record) -> Array:
        position = scenes[body]["position"]
        if position.ndim == 1:
            return share(world.restore(scenes))
        return jax.lax.map(
            lambda t: share(world.restore(scenes, t)), jnp.arange(len(position)), batch_size=32
        )

    def query(record: Record) -> Array:
        body_in(record, body)
        return shares(record["scene"])

    return query
