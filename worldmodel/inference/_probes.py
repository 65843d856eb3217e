"""Find out what a problem's density depends on."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array

from .._runtime.chunks import ChunkedMap
from ._scoring import Scorer

if TYPE_CHECKING:
    from ._conditioning import Data, Structure

PROBES = 8  # draws from the prior


def keys_used(fn: Callable[[dict[str, Array], Any], Any], names: Sequence[str], shared: Any) -> list[str]:
    """The names whose keys can affect `fn(keys, shared)`. Nothing is run, so `shared` may hold shapes only."""

    def flat(keys: list[Array], shared: Any) -> Any:
        return fn(dict(zip(names, keys, strict=True)), shared)

    program = jax.make_jaxpr(flat)([jax.random.key(0)] * len(names), shared).jaxpr
    used = dce_jaxpr(program, [True] * len(program.outvars))[1]
    return [name for name, is_used in zip(names, used, strict=False) if is_used]


def keyed(structure: "Structure", data: "Data", rows: int, names: Sequence[str]) -> list[str]:
    """Of the things that are drawn from a key, those that the density may depend on."""

    def terms(keys: dict[str, Array], data: "Data") -> Any:
        return _terms(structure, data, rows, jax.random.key(0), keys=keys)

    return keys_used(terms, names, data)


def used_where_masked(structure: "Structure", data: "Data", rows: int) -> tuple[str, ...]:
    """The latents whose masked entries change the likelihood. In the others, such entries are only padding."""
    names = [
        site.name
        for site in (*structure.static, *structure.per_step)
        # NumPyro's obs_mask makes a site of this name, and never uses its masked entries.
        if structure.model.traits[site.name].is_masked and not site.name.endswith("_unobserved")
    ]
    if not names:
        return ()

    def likelihood(sample: tuple[Array, Array], data: "Data") -> Array:
        key, changed = jax.random.key(sample[0]), sample[1]
        keys = {name: jax.random.fold_in(key, changed == index) for index, name in enumerate(names)}
        redraw = dict.fromkeys(structure.blank(0), True)
        return _terms(structure, data, rows, key, keys=keys, redraw=redraw)[1]

    changed, seeds = np.mgrid[-1 : len(names), :PROBES].reshape(2, -1).astype(np.int32)
    first, *others = ChunkedMap(likelihood)((seeds, changed), data).reshape(-1, PROBES)
    same = [np.array_equal(first, other, equal_nan=True) for other in others]
    return tuple(name for name, is_same in zip(names, same, strict=True) if not is_same)


def _terms(structure: "Structure", data: "Data", rows: int, key: Array, **options: Any) -> Array:
    """The log prior and the log likelihood."""

    def keep(scorer: Scorer) -> Array:
        return jnp.stack([scorer.prior, scorer.likelihood])

    latents: Mapping[str, Array] = structure.blank(rows)
    scorer, rollout = structure.start(data, latents, key, **options)
    if rollout is None or not rows:
        return keep(scorer)
    return keep(scorer) + jnp.sum(structure.steps(rollout, data, rows, latents, key, keep, **options)[1], 0)
