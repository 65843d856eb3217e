"""Run the chunks of a batch that stays on its devices, with no trip through the host.

Each device holds one contiguous shard of the batch, and a chunk takes a few samples from every shard. So nothing
moves between devices, and the function's own program is the same for a batch of any size.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from .._runtime.arguments import is_key
from .._runtime.chunks import DEVICE_AXIS, ChunkedMap, Devices, spread
from .._runtime.host_errors import original_errors


def run_resident(
    mapped: ChunkedMap, samples: list[Any], shared: list[Any], chunk: int, devices: Devices
) -> list[Any]:
    """The results for all samples, stacked in JAX arrays on `devices`."""
    total = len(samples[0])
    mesh, padded = spread(chunk, devices)
    program = mapped.compiled(samples, shared, padded, mesh)
    steps = math.ceil(total / padded)
    samples = jax.tree.map(partial(_placed, size=steps * padded, mesh=mesh), samples)
    shared = jax.device_put(shared, NamedSharding(mesh, jax.P()))

    def run(chunk: Any) -> Any:
        # Waiting keeps several chunks from each taking the memory that was meant for one.
        with original_errors():
            return jax.block_until_ready(program(chunk, shared))

    if steps == 1:
        results = run(samples)
    else:
        results = None
        for step in range(steps):
            found = run(_take(samples, step, steps, mesh))
            results = _put(results, found, step, steps, mesh)
    return results if total == steps * padded else _trimmed(results, total, mesh)


def _placed(array: Any, size: int, mesh: Mesh) -> jax.Array:
    """The array split between the devices, once copies of its last sample have brought it to `size`."""
    array = jax.random.key_data(array) if is_key(array) else array
    if len(array) < size:
        array = array[np.minimum(np.arange(size), len(array) - 1)]
    return jax.device_put(array, _by_device(mesh))


@partial(jax.jit, static_argnames=("steps", "mesh"))
def _take(samples: Any, step: int, steps: int, mesh: Mesh) -> Any:
    def take(shard: jax.Array) -> jax.Array:
        size = len(shard) // steps
        return jax.lax.dynamic_slice_in_dim(shard, step * size, size)

    return _on_each_device(take, mesh, samples)


@partial(jax.jit, static_argnames=("steps", "mesh"), donate_argnames="results")
def _put(results: Any, found: Any, step: int, steps: int, mesh: Mesh) -> Any:
    def blank(part: jax.Array) -> jax.Array:
        return jnp.zeros_like(part, shape=(steps * len(part), *part.shape[1:]))

    def put(shard: jax.Array, part: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(shard, part, step * len(part), 0)

    return _on_each_device(
        put, mesh, _on_each_device(blank, mesh, found) if results is None else results, found
    )


@partial(jax.jit, static_argnames=("total", "mesh"))
def _trimmed(results: Any, total: int, mesh: Mesh) -> Any:
    # JAX cannot split an array unevenly, so then each device gets all of it.
    placement = NamedSharding(mesh, jax.P()) if total % mesh.size else _by_device(mesh)
    return jax.lax.with_sharding_constraint(jax.tree.map(lambda leaf: leaf[:total], results), placement)


def _on_each_device(fn: Callable[..., jax.Array], mesh: Mesh, *trees: Any) -> Any:
    split = jax.P(DEVICE_AXIS)
    return jax.shard_map(
        partial(jax.tree.map, fn), mesh=mesh, in_specs=split, out_specs=split, check_vma=False
    )(*trees)


def _by_device(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, jax.P(DEVICE_AXIS))
