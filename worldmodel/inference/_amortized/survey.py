"""Where a model's density differs from what its simulations show.

A network learns from samples, which ignore `mask`, `scale` and `redundancy`. A fixed mask on an observed site is
honoured by hiding the masked entries from the network. Any other weight is refused.
"""

from collections import defaultdict
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import ImproperUniform

from ..._episode.rows import Message, Path, Source
from ..._runtime.programs import compiled, signature
from .._conditioning import Structure
from .._densities import Factors
from .._problem import Problem
from .._scoring import draw

PROBES = 8  # simulations in which masked entries are changed, to see whether anything reads them


class Survey:
    """What the network must know of a problem's sites.

    Attributes:
        dependent_support: The bounds of some latent depend on another site.
    """

    def __init__(self, problem: Problem) -> None:
        self._structure, arrays = problem._structure, problem._data.arrays
        self.dependent_support = self._structure.cached(
            "supports", build=lambda: self._find_dependence(arrays)
        )

    def _find_dependence(self, arrays: list[Any]) -> bool:
        program, shapes = jax.make_jaxpr(self._probe, return_shape=True)(jax.random.key(0), arrays)
        owners = [(path[0].key, path[1].key) for path, _ in jax.tree.leaves_with_path(shapes)]

        def is_random(owner: tuple[str, str]) -> bool:
            return bool(dce_jaxpr(program.jaxpr, [other == owner for other in owners])[1][0])

        for name in shapes["weight"]:
            if is_random(("weight", name)):
                raise ValueError(
                    f"the mask or scale of {name!r} depends on other sites, which Amortized cannot simulate: use SMC"
                )
        return any(is_random(("support", name)) for name in shapes["support"])

    def check(self, problem: Problem) -> tuple[dict[str, np.ndarray], list[str]]:
        """The mask of each observed site that has one, and any warnings."""
        arrays = problem._data.arrays
        probe = jax.jit(lambda arrays: self._probe(jax.random.key(0), arrays) | {"support": None})
        program = self._structure.cached(
            "weights", signature(arrays), build=lambda: compiled(probe, [arrays])
        )
        found = jax.device_get(program(arrays))
        observed, masks = problem._data.static | problem._data.series, {}
        for name, weight in found["weight"].items():
            if name in observed and weight.ndim:
                weight = weight[: len(observed[name].value)]
            elif name in self._structure.model.within and not self._structure.whole:
                weight = weight[: problem.steps]
            if (scaled := (weight != 0) & (weight != 1)).any():
                raise ValueError(
                    f"the density of {name!r} is scaled by {weight[scaled][0]:.3g}, but Amortized learns from "
                    "simulations, which ignore a scale: use SMC"
                )
            if name in observed and not weight.all():
                masks[name] = weight == 1
        warnings = [
            f"The redundancy of {name!r} does not change simulations, so the network answers as if it were 1. "
            "For the wider posterior, use SMC(proposal=posterior.network)."
            for name, redundancy in found["redundancy"].items()
            if name in observed and (redundancy != 1).any()
        ]
        return masks, warnings

    def check_unread(self, problem: Problem, name: str, mask: np.ndarray, key: Array) -> None:
        """Refuse a model in which other sites read masked entries, since the network does not see those."""
        rows = (slice(len(mask)),) if mask.ndim else ()
        in_steps = {} if self._structure.whole else self._structure.model.within

        def is_read(keys: Array, arrays: list[Any]) -> Array:
            simulated = jax.vmap(lambda key: self._notes(key, arrays, {})["value"])(keys)
            values, other = jax.tree.map(itemgetter(0), simulated), simulated[name][1]
            mixed = values[name].at[rows].set(jnp.where(mask, values[name][rows], other[rows]))

            def densities(value: Array) -> Array:
                terms = self._notes(keys[0], arrays, values | {name: value})["log_prob"].items()
                return jnp.hstack([jnp.ravel(t[: problem.steps] if n in in_steps else t) for n, t in terms])

            before, after = jax.vmap(densities)(jnp.stack([values[name], mixed]))
            return ((before != after) & ~jnp.isnan(before)).any()

        if jax.jit(jax.vmap(is_read, (0, None)))(
            jax.random.split(key, (PROBES, 2)), problem._data.arrays
        ).any():
            raise ValueError(
                f"other sites depend on the masked entries of {name!r}, which Amortized cannot simulate: use SMC"
            )

    def _notes(self, key: Array, arrays: list[Any], values: dict[str, Array]) -> dict[str, dict[str, Any]]:
        """One simulation of the whole episode, by kind of note and then by site."""
        with handlers.block(), handlers.seed(rng_seed=key), (notes := _Notes(self._structure, key, values)):
            self._structure.model.run(arrays)
        return notes.found

    def _probe(self, key: Array, arrays: list[Any]) -> dict[str, dict[str, Any]]:
        found = self._notes(key, arrays, {})
        return {kind: found[kind] for kind in ("weight", "support", "redundancy")}


class _Notes(Source):
    """Draws each site that has no value in `values`, and notes what the survey needs of it."""

    def __init__(self, structure: Structure, key: Array, values: dict[str, Array]) -> None:
        super().__init__()
        self._structure, self._key, self._values = structure, key, values
        self._latents = {site.name: site for site in (*structure.static, *structure.per_step)}
        model = structure.model
        self._sites = model.sites if structure.whole else model.before | model.within
        self.found: dict[str, dict[str, Any]] = defaultdict(dict)

    def fill(self, msg: Message, path: Path) -> None:
        name, factors = msg["name"], Factors.of(msg)
        if name in self._values:
            msg["value"] = self._values[name][tuple(t for t, _ in path)]
        elif msg["value"] is None:
            msg["value"] = draw(msg, path, self._key)
        if name not in self._sites:
            return
        base, power, value = factors.base, factors.power, msg["value"]
        notes = msg["notes"] = {"value": value}
        if self._values:
            notes["log_prob"] = factors.log_prob(value)
        if hasattr(base, "redundancy"):
            notes["redundancy"] = base.redundancy
        if name in self._latents:
            if isinstance(base, ImproperUniform) or factors.is_switched_off or name in self._structure.flat:
                raise ValueError(
                    f"the latent {name!r} is masked or improper, but Amortized needs a proper prior to draw"
                )
            if self._latents[name].kind in ("bounded", "pose"):
                notes["support"] = jax.tree.leaves(base.support)
            # Any other mask on a latent marks padding, which keeps its distribution.
            power = None if power is None or msg["scale"] is None else jnp.where(power > 0, power, 1)
        if power is not None:
            notes["weight"] = jnp.broadcast_to(
                power.reshape(power.shape + (1,) * base.event_dim), value.shape
            )

    def postprocess_message(self, msg: Message) -> None:
        for kind, note in (msg.get("notes") or {}).items():
            self.found[kind][msg["name"]] = note
