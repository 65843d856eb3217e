"""Where a model's density differs from what its simulations show.

A network learns from samples, which ignore `mask`, `scale` and `redundancy`. A fixed mask on an observed site is
honoured by hiding the masked entries from the network. Any other weight is refused.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import Distribution, MaskedDistribution

from .._conditioning import Structure
from .._problem import Problem

PROBES = 8  # simulations in which masked entries are changed, to see whether anything reads them


class Survey:
    """What the network must know of a problem's sites. Use `Survey.of`, which keeps it for the next call.

    Attributes:
        dependent_support: The bounds of some latent depend on another site.
    """

    def __init__(self, structure: Structure, arrays: list[Any]) -> None:
        self._structure, key = structure, jax.random.key(0)
        program, shapes = jax.make_jaxpr(self._probe, return_shape=True)(key, arrays)
        owners = [(path[0].key, path[1].key) for path, _ in jax.tree.leaves_with_path(shapes)]

        def is_random(owner: tuple[str, str]) -> bool:
            return bool(dce_jaxpr(program.jaxpr, [other == owner for other in owners])[1][0])

        for name in shapes["weight"]:
            if is_random(("weight", name)):
                raise ValueError(
                    f"the mask or scale of {name!r} depends on other sites, which Amortized cannot simulate: use SMC"
                )
        self.dependent_support = any(is_random(("support", name)) for name in shapes["support"])
        self._values = jax.jit(lambda arrays: self._probe(key, arrays) | {"support": None})

    @classmethod
    def of(cls, problem: Problem) -> "Survey":
        structure = problem._structure
        survey: Survey = structure.program("survey", build=lambda: cls(structure, problem._data.arrays))
        return survey

    def check(self, problem: Problem) -> tuple[dict[str, np.ndarray], list[str]]:
        """For each masked observed site, which of its entries count. And warnings."""
        found = jax.device_get(self._values(problem._data.arrays))
        observed, masks = problem._data.static | problem._data.series, {}
        for name, weight in found["weight"].items():
            if name in observed and weight.ndim:
                weight = weight[: len(observed[name].value)]
            elif name in self._structure.model.within and not self._structure.whole:
                weight = weight[: problem.steps]
            if (scaled := (weight != 0) & (weight != 1)).any():
                raise ValueError(
                    f"the density of {name!r} is scaled by {weight[scaled][0]:.3g}, by handlers.scale or a subsampled "
                    "plate. Amortized learns from simulations, which ignore that: use SMC."
                )
            if not weight.all() and name not in observed:
                raise ValueError(
                    f"the latent {name!r} is masked, so Amortized cannot simulate it: give it a proper prior"
                )
            if not weight.all():
                masks[name] = weight == 1
        warnings = [
            f"The redundancy of {name!r} does not change simulations, so the network answers as if it were 1. "
            "For the wider posterior, use SMC(proposal=posterior.network)."
            for name, redundancy in found["redundancy"].items()
            if name in observed and (redundancy != 1).any()
        ]
        return masks, warnings

    def check_unread(self, problem: Problem, name: str, mask: np.ndarray, key: Array) -> None:
        """A masked entry still passes its value on, and the network would not know that value."""
        observed = problem._data.static | problem._data.series
        in_steps = {} if self._structure.whole else self._structure.model.within

        def is_read(keys: Array, arrays: list[Any]) -> Array:
            values, other = (
                {site: msg["value"] for site, msg in self._trace(key, arrays, {}).items()} for key in keys
            )
            rows = (slice(len(observed[name].value)),) if mask.ndim else ()
            mixed = (
                jnp.asarray(values[name]).at[rows].set(jnp.where(mask, values[name][rows], other[name][rows]))
            )

            def densities(value: Array) -> Array:
                terms = []
                for site, msg in self._trace(keys[0], arrays, values | {name: value}).items():
                    term = msg["fn"].log_prob(msg["value"])
                    terms.append(jnp.ravel(term[: problem.steps] if site in in_steps else term))
                return jnp.concatenate(terms)

            before, after = jax.vmap(densities)(jnp.stack([values[name], mixed]))
            return ((before != after) & ~jnp.isnan(before)).any()

        keys = jax.random.split(key, (PROBES, 2))
        if jax.jit(lambda arrays: jax.lax.map(partial(is_read, arrays=arrays), keys))(
            problem._data.arrays
        ).any():
            raise ValueError(
                f"other sites depend on the masked entries of {name!r}, which Amortized cannot simulate: use SMC"
            )

    def _trace(self, key: Array, arrays: list[Any], values: dict[str, Array]) -> dict[str, Any]:
        """The sample sites that are part of the problem."""
        model = self._structure.model
        names = model.sites if self._structure.whole else model.before | model.within
        with handlers.block(), handlers.trace() as trace, handlers.seed(rng_seed=key):
            handlers.substitute(model.run, data=values)(arrays)
        return {name: trace[name] for name in names}

    def _probe(self, key: Array, arrays: list[Any]) -> dict[str, dict[str, Any]]:
        found: dict[str, dict[str, Any]] = {"weight": {}, "support": {}, "redundancy": {}}
        latents = {site.name: site for site in (*self._structure.static, *self._structure.per_step)}
        for name, msg in self._trace(key, arrays, {}).items():
            if (weight := _weight(msg["fn"], msg["scale"])) is not None:
                found["weight"][name] = jnp.broadcast_to(weight, jnp.shape(msg["value"]))
            *_, base = _nested(msg["fn"])
            if hasattr(base, "redundancy"):
                found["redundancy"][name] = base.redundancy
            if name in latents and latents[name].kind in ("bounded", "pose"):
                found["support"][name] = jax.tree.leaves(getattr(msg["fn"], "rows", msg["fn"]).support)
        return found


def _nested(fn: Any) -> Iterator[Distribution]:
    while fn is not None:
        yield fn
        fn = getattr(fn, "base_dist", getattr(fn, "rows", None))


def _weight(fn: Any, scale: Any = None) -> Array | None:
    """The product of the masks and scales on each entry of a value, or None if there are none."""
    factors = [
        jnp.asarray(factor, float).reshape(jnp.shape(factor) + (1,) * fn.event_dim)
        for factor in (scale, fn._mask if isinstance(fn, MaskedDistribution) else None)
        if factor is not None
    ]
    if hasattr(fn, "rows"):  # a rollout's site, with a distribution for each step

        def row_weight(row: Distribution, scale: Any) -> Array | None:
            weight = _weight(row, scale)
            return None if weight is None else jnp.broadcast_to(weight, fn.shape()[1:])

        inner = jax.vmap(row_weight, axis_size=fn.shape()[0])(fn.rows, fn.weights)
    else:
        inner = _weight(fn.base_dist) if hasattr(fn, "base_dist") else None
    factors += [] if inner is None else [inner]
    return jnp.prod(jnp.stack(jnp.broadcast_arrays(*factors)), axis=0) if factors else None
