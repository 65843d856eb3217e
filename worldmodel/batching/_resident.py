"""Run the chunks of a batch that stays on its devices, with no trip through the host.

Each device holds one unbroken stretch of the batch, and a chunk takes a few samples from every stretch. So nothing
moves between devices, and the function's own program is the same for a batch of any size.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from ._arguments import is_key
from ._chunks import DEVICE_AXIS, ChunkedMap, Devices, spread
from ._host_errors import original_errors


def run_resident(mapped: ChunkedMap, samples: Any, shared: Any, chunk: int, devices: Devices) -> Any:
    """The results for all samples, stacked in JAX arrays on `devices`."""
    total = len(jax.tree.leaves(samples)[0])
    mesh, padded = spread(chunk, devices)
    program = mapped.compiled(samples, shared, padded, mesh)
    grid = (mesh.size, math.ceil(total / padded), padded // mesh.size)
    stretches = jax.tree.map(partial(_stretches, grid=grid, mesh=mesh), samples)
    shared = jax.device_put(shared, NamedSharding(mesh, jax.P()))
    results = None
    with original_errors():
        for step in range(grid[1]):
            # Waiting keeps the memory of one chunk from being taken by several.
            found = jax.block_until_ready(program(_take(stretches, step, mesh), shared))
            results = _put(_blank(found, grid, mesh) if results is None else results, found, step)
    return _joined(results, total, mesh)


def _stretches(array: Any, grid: tuple[int, ...], mesh: Mesh) -> jax.Array:
    """The samples by device, step and place. Copies of the last one fill the end."""
    array = jax.random.key_data(array) if is_key(array) else array
    if padding := math.prod(grid) - len(array):
        xp: Any = jnp if isinstance(array, jax.Array) else np
        array = xp.concatenate([array, xp.broadcast_to(array[-1:], (padding, *array.shape[1:]))])
    return jax.device_put(array.reshape(*grid, *array.shape[1:]), _by_device(mesh))


@partial(jax.jit, static_argnames="mesh")
def _take(stretches: Any, step: int, mesh: Mesh) -> Any:
    chunk = jax.tree.map(lambda leaf: jax.lax.collapse(leaf[:, step], 0, 2), stretches)
    return jax.lax.with_sharding_constraint(chunk, _by_device(mesh))


def _blank(found: Any, grid: tuple[int, ...], mesh: Mesh) -> Any:
    return jax.tree.map(
        lambda leaf: jnp.zeros(grid + leaf.shape[1:], leaf.dtype, device=_by_device(mesh)), found
    )


@partial(jax.jit, donate_argnames="results")
def _put(results: Any, found: Any, step: int) -> Any:
    return jax.tree.map(
        lambda whole, part: whole.at[:, step].set(part.reshape(whole[:, 0].shape)), results, found
    )


@partial(jax.jit, static_argnames=("total", "mesh"))
def _joined(results: Any, total: int, mesh: Mesh) -> Any:
    # JAX cannot split an array unevenly, so then each device gets all of it.
    placement = NamedSharding(mesh, jax.P()) if total % mesh.size else _by_device(mesh)
    rows = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 3)[:total], results)
    return jax.lax.with_sharding_constraint(rows, placement)


def _by_device(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P(DEVICE_AXIS))
