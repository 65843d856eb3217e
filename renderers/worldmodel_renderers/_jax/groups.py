"""A `vmap` rule that bounds memory, for the passes that take no gradient."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

VALUES_IN_GROUP = 2**24


def in_groups(function: Callable[..., Any], values: int, *args: Any) -> Any:
    """`function(*args)`, which holds about that many `values`. Under `vmap` it takes a few frames at a time."""
    # A CPU is fastest with one frame in its cache, and an accelerator with as many as it can hold.
    group = 1 if jax.default_backend() == "cpu" else max(VALUES_IN_GROUP // values, 1)

    @jax.custom_batching.custom_vmap
    def batch(frames: tuple) -> Any:
        return jax.lax.map(lambda frame: function(*frame), frames, batch_size=group if group > 1 else None)

    @batch.def_vmap
    def merge_axes(outer: int, mapped: list, frames: tuple) -> tuple[Any, Any]:
        frames = jax.tree.map(
            lambda x, has: x if has else jnp.broadcast_to(x, (outer, *x.shape)), frames, *mapped
        )
        inner = jax.tree.leaves(frames)[0].shape[1]
        merged = batch(jax.tree.map(lambda x: x.reshape(outer * inner, *x.shape[2:]), frames))
        result = jax.tree.map(lambda x: x.reshape(outer, inner, *x.shape[1:]), merged)
        return result, jax.tree.map(lambda _: True, result)

    alone = jax.tree.map(lambda x: jax.lax.stop_gradient(x)[None], args)
    return jax.tree.map(lambda x: x[0], batch(alone))
