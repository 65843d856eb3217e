"""A trained network, with all that it needs to answer an observation."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._runtime.array_files import read_arrays, write_arrays
from ..._runtime.chunks import ChunkedMap
from .._conditioning import Observations
from .._posterior import Posterior
from .._problem import Problem
from .._sites import Layout, Site
from .density import Density
from .survey import Survey

DRAWS = 1024
BOUND_ROUNDS = 8


class PosteriorNetwork:
    """What `Amortized` trains, found in `posterior.network`.

    Pass it to `infer` as the method, to answer a new observation of the same shape in milliseconds, or to `SMC` as
    its `proposal`, to correct what it gets wrong.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        scaling: dict[str, Any],
        weights: dict[str, Any],
        training: dict[str, Any],
    ) -> None:
        self._layout, self._scaling = Layout(sites), jax.tree.map(jnp.asarray, scaling)
        self._weights, self._training = jax.tree.map(jnp.asarray, weights), training
        self._density = Density(self._layout)
        self._draw = jax.jit(self._draw_batch)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an HDF5 file."""
        notes = {"sites": [asdict(site) for site in self._layout.sites], "training": self._training}
        write_arrays(
            Path(path), "network", notes, {"scaling": self._scaling, "weights": self._weights}, overwrite
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open what `save` wrote. It runs no code from the file."""
        with read_arrays(Path(path), "network") as (notes, arrays):
            sites = [
                Site(s["name"], tuple(s["shape"]), s["dtype"], s["kind"], s["bounds"] and tuple(s["bounds"]))
                for s in notes["sites"]
            ]
            scaling = {"masks": {}, "warps": {}, "circular": {}} | arrays["scaling"]  # not in version 1
            return cls(sites, scaling, arrays["weights"], notes["training"])

    def __repr__(self) -> str:
        sites = ", ".join(site.name for site in self._layout.sites)
        return f"<PosteriorNetwork of {sites}, given {', '.join(self._scaling['mean'])}>"

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        observed = self._checked(problem._data.static | problem._data.series)
        self._check_sites({site.name: site.shape for site in problem._latents})
        survey = Survey(problem)
        masks, warnings = survey.check(problem)
        for name in masks.keys() | self._scaling["masks"].keys():
            if not np.array_equal(masks.get(name, True), self._scaling["masks"].get(name, True)):
                raise ValueError(
                    f"the network was trained with another mask on {name!r}: train one for this mask"
                )
        # The prior's support can be found only from all that it depends on.
        has_support = (
            survey.dependent_support
            and len(self._layout.sites) == len(problem._latents)
            and not problem._needs_key("prior", problem.steps)
        )
        sample = partial(self._sample, observed, problem if has_support else None)
        draws, kept = sample(key, DRAWS)
        if not kept >= 0.5:
            warnings.append(
                f"{1 - kept:.0%} of the network's draws fell outside the prior. This observation is unlike those that "
                "it was trained on, so do not trust its answer."
            )
        diagnostics = {"method": "Amortized", **self._training, "acceptance": kept, "warnings": warnings}
        return Posterior._of(
            problem,
            draws,
            None,
            diagnostics,
            network=self,
            _sampler=lambda key, n: sample(key, n)[0],
        )

    def _propose(
        self, shown: Observations, values: Mapping[str, Array], key: Array, draw: bool
    ) -> tuple[dict[str, Array], Array]:
        """The values of its sites, given or drawn anew, and their log density."""
        observed, layout = self._checked(shown), self._layout
        self._check_sites({name: value.shape for name, value in values.items()})
        encoded = self._density.encode(self._scaling, self._weights, observed)
        vector = (
            self._density.draw(self._scaling, self._weights, encoded, key) if draw else layout.vector(values)
        )
        proposed, log_jacobian = layout.values(vector)
        log_density = self._density.log_prob(self._scaling, self._weights, encoded, vector)
        return proposed if draw else {name: values[name] for name in proposed}, log_density - log_jacobian

    def _sample(
        self, observed: dict[str, Any], prior: Problem | None, key: Array, n: int
    ) -> tuple[dict[str, np.ndarray], float]:
        """Draws, and the share accepted: those within the bounds seen in training and the support of `prior`."""
        low, high = (np.asarray(self._scaling[end]) for end in ("low", "high"))
        batches: list[np.ndarray] = []
        inside: list[Any] = []
        while sum(map(np.sum, inside)) < n and len(batches) < BOUND_ROUNDS * -(-n // DRAWS):
            batches.append(np.asarray(self._draw(self._scaling, self._weights, observed, key, len(batches))))
            inside.append(((batches[-1] >= low) & (batches[-1] <= high)).all(axis=1))
            if prior is not None:
                inside[-1] &= _log_priors(prior, self._layout.batch_values(batches[-1])) > -np.inf
        vectors, kept = np.concatenate(batches), np.concatenate(inside)
        chosen = vectors[np.argsort(~kept, kind="stable")[:n]].clip(low, high)
        return self._layout.batch_values(chosen), float(kept.mean())

    def _draw_batch(
        self, scaling: Any, weights: Any, observed: dict[str, Array], key: Array, batch: Array
    ) -> Array:
        encoded = self._density.encode(scaling, weights, observed)
        keys = jax.random.split(jax.random.fold_in(key, batch), DRAWS)
        return jax.vmap(partial(self._density.draw, scaling, weights, encoded))(keys)

    def _checked(self, observed: Observations) -> dict[str, Any]:
        trained = {
            name: mean.shape[:-1] if name in self._scaling["circular"] else mean.shape
            for name, mean in self._scaling["mean"].items()
        }
        if (given := {name: seen.value.shape for name, seen in observed.items()}) != trained:
            raise ValueError(f"the network was trained on observations shaped {trained}, not {given}")
        return without_gaps(observed)

    def _check_sites(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        for site in self._layout.sites:
            if shapes.get(site.name) != site.shape:
                raise ValueError(
                    f"the network learned {site.name!r} of shape {site.shape}, but the latents here are {dict(shapes)}"
                )


def _log_priors(problem: Problem, draws: dict[str, np.ndarray]) -> Any:
    return ChunkedMap(lambda latents, data: replace(problem, _data=data).log_prior(latents))(
        draws, problem._data
    )


def without_gaps(observed: Observations) -> dict[str, Any]:
    for name, (_, seen) in observed.items():
        if seen is not None:
            raise ValueError(
                f"{name!r} has gaps, or fewer rows than another site, which a network cannot take: use SMC"
            )
    return {name: seen.value for name, seen in observed.items()}
