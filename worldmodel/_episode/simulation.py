"""Run an episode for each of many keys."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers

from .._geometry.scene import Scene
from .._geometry.scene_dict import existing_bodies, scene_dict
from .._runtime import checks
from .._runtime.arguments import check_episode, checked_items, is_array, is_tracing, split
from .._runtime.axes import argument_axes, call_masked, has_parameter
from .._runtime.chunks import ChunkedMap
from .._runtime.programs import Work
from .._runtime.samples import split_call
from ..batching import vmap
from ..batching._ragged import run_ragged
from .rollouts import Scenes, first_scene
from .sites import Sites

RESERVED = ("scene", "diverged")

# No rigid body in a sound simulation moves this fast, in m/s.
RUNAWAY_SPEED = 1000.0

# From this size up, a site is worth a quicker test for NaN.
MANY_NUMBERS = 4096


def simulate(
    episode: Callable[..., Any],
    keys: Array,
    args: Sequence[Any] = (),
    *,
    in_axes: Any = None,
    chunk: int | None = None,
) -> dict[str, Any]:
    """Run `episode(*args)` once for each key, on every core or device.

    Args:
        episode: A NumPyro model. It is traced at every call, and compiled only if its trace is new.
        keys: PRNG keys, such as `jax.random.split(jax.random.key(0), 1024)`.
        args: Passed to every episode. Arrays are traced, so new weights compile nothing. Anything else,
            Python numbers included, is a constant of the compiled program.
        in_axes: For each of `args`, the axis along which it has one value for each key, or `None` if all
            episodes share it. `(0, None)` gives each episode its own row of the first argument.
        chunk: How many episodes run as one batch. By default it is chosen to suit the device and its memory.

    Returns:
        The records, stacked into NumPy arrays: every site by name, `"scene"` if the episode has one, and
        `"diverged"`, which flags an episode with a NaN, a runaway body or an impossible material.
    """
    keys = _checked_keys(keys)
    check_episode(episode, args)
    chunk = None if chunk is None else checks.count("chunk", chunk)
    call, in_axes = (episode, keys, tuple(args)), (None, 0, in_axes)
    if is_tracing():  # as under jax.grad
        records = vmap(_run_with, in_axes, chunk=chunk)(*call)
    else:
        sample, rows, shared = split_call(_run_with, call, {}, argument_axes(_run_with, in_axes, call, {}), 0)
        records = ChunkedMap(sample, work=Work.EPISODES)(rows, shared, chunk=chunk).joined()
    _warn_of(records["diverged"])
    return by_body(records)


def simulate_ragged(
    episode: Callable[..., Any],
    keys: Array,
    items: Iterable[Any],
    args: Sequence[Any] = (),
    *,
    sizes: Sequence[int] | None = None,
    chunk: int | None = None,
) -> list[dict[str, Any]]:
    """Run `episode(item, *args)` for each key and item, where the items differ in shape, as in number of bodies.

    It is to `simulate` as `batching.map_ragged` is to `vmap`. An episode with a parameter named `mask` is given
    items padded to one of a few `sizes`, and marks the padding as absent with `world.scene(..., present=mask)`.

    Returns:
        One record for each key, in order, with no padding. Its `"scene"` holds only the bodies that exist.
    """
    keys = _checked_keys(keys)
    check_episode(episode, args)
    items, impl = checked_items(items), jax.random.key_impl(keys)
    if len(keys) != len(items):
        raise ValueError(f"there are {len(keys)} keys for {len(items)} items, but each item needs one")

    def masked(pair: Any, episode: Any, args: Any, mask: Any) -> dict[str, Any]:
        key, item = jax.random.wrap_key_data(pair[0], impl=impl), pair[1]
        return by_body(run_episode(lambda: call_masked(episode, item, mask[1], args), key))

    def plain(pair: Any, episode: Any, args: Any) -> dict[str, Any]:
        return masked(pair, episode, args, (None, None))

    pairs = zip(np.asarray(jax.random.key_data(keys)), items, strict=True)
    fn: Any = masked if has_parameter(episode, "mask") else plain
    records = run_ragged(fn, pairs, (episode, tuple(args)), sizes, chunk, Work.EPISODES)
    _warn_of([record["diverged"] for record in records])
    return [each | {"scene": existing_bodies(each["scene"])} if "scene" in each else each for each in records]


def batched_episode(episode: Callable[..., Any], args: Sequence[Any]) -> tuple[ChunkedMap, list[Any]]:
    """For a long run: the episode as a map from keys' data to records, and the arrays that all episodes share."""
    check_episode(episode, args)
    constants, arrays = split(tuple(args))

    def one(key: Array, arrays: list[Any]) -> dict[str, Any]:
        return _run_with(episode, key, constants.join(arrays))

    return ChunkedMap(one, work=Work.DATA_SET), arrays


def _run_with(episode: Callable[..., Any], keys: Array, args: Sequence[Any]) -> dict[str, Any]:
    """One key's record. Errors in `in_axes` speak of these parameters, so they are named as in `simulate`."""
    return run_episode(lambda: episode(*args), keys)


def by_body(records: dict[str, Any]) -> dict[str, Any]:
    """Records with their `Scene` as a dict. Call it on the host, or XLA compiles a kernel for each array."""
    return records | {"scene": scene_dict(records["scene"])} if "scene" in records else records


def run_episode(episode: Callable[[], Any], key: Array) -> dict[str, Any]:
    """One episode's record, with its scenes still in one `Scene`."""
    with handlers.block(), (found := Sites()), (scenes := Scenes()), handlers.seed(rng_seed=key):
        returned = episode()
    return _record(found.sites, scenes.joined() or first_scene(returned))


def _record(sites: dict[str, dict[str, Any]], scenes: Scene | None) -> dict[str, Any]:
    for name in RESERVED:
        if name in sites:
            raise ValueError(f"a site cannot be named {name!r}: the record uses that name itself")
    values = {name: site["value"] for name, site in sites.items() if site["type"] != "param"}
    values, diverged = jax.tree.map(jnp.asarray, values), jnp.array(False)
    for value in jax.tree.leaves(values):
        diverged |= _has_nan(value)
    if scenes is not None:
        values["scene"] = scenes.replace(solver=None)
        diverged |= ~(jnp.abs(scenes.velocity) < RUNAWAY_SPEED).all()
        diverged |= ~(jnp.isfinite(scenes.pose).all() & jnp.isfinite(scenes.angular_velocity).all())
        diverged |= (scenes.friction < 0).any() | ((scenes.restitution < 0) | (scenes.restitution > 1)).any()
    return values | {"diverged": diverged}


def _has_nan(value: Array) -> Array:
    if value.size < MANY_NUMBERS or not jnp.issubdtype(value.dtype, jnp.floating):
        return jnp.isnan(value).any()
    # XLA sums images three times as fast as it searches them. But infinities can sum to NaN too, so a search confirms
    # it. Under `vmap` a `cond` runs both branches, so that is a loop of at most one turn.
    value = jax.lax.stop_gradient(value)

    def search(state: tuple[Array, Array]) -> tuple[Array, Array]:
        inside, (again, _) = jax.lax.optimization_barrier((value, state))  # or XLA moves it out of the loop
        return jnp.zeros_like(again), jnp.isnan(inside).any()

    suspect = jnp.isnan(value.sum())
    return jax.lax.while_loop(lambda state: state[0], search, (suspect, suspect))[1]


def _warn_of(diverged: Any) -> None:
    if not isinstance(diverged, jax.core.Tracer) and (count := np.count_nonzero(diverged)):
        warnings.warn(
            f"{count} of {len(diverged)} episodes diverged: see their 'diverged' flag", stacklevel=3
        )


def _checked_keys(keys: Any) -> Array:
    example = "such as jax.random.split(jax.random.key(0), 1024)"
    if isinstance(keys, list | tuple) and keys and all(map(is_array, keys)):
        keys = jnp.stack(keys)
    if is_array(keys) and keys.dtype == np.uint32 and keys.shape[-1:] == (2,):
        keys = jax.random.wrap_key_data(keys)
    if not is_array(keys) or not jax.dtypes.issubdtype(keys.dtype, jax.dtypes.prng_key):
        raise TypeError(f"keys must be PRNG keys, {example}, not {type(keys).__name__}")
    if isinstance(keys, jax.core.Tracer):
        raise TypeError("simulate compiles and batches by itself: call it outside jax.jit and jax.vmap")
    if keys.ndim != 1 or not len(keys):
        raise ValueError(f"keys has shape {keys.shape}, but must hold one key for each episode, {example}")
    return keys
