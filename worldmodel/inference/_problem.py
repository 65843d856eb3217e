"""What a method is given: an episode and its observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from ._conditioning import Data, Structure, condition
from ._model import model_of
from ._probes import keys_used
from ._sites import Site


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """A conditioned model as pure functions, which work under `jit`, `vmap` and `grad`. It is a pytree.

    `latents` is a dict with one value for each latent site, in the site's own support. A site in a rollout has a
    row for each observed step. `log_prior + log_likelihood` is the log posterior, up to the log evidence.

    Some randomness is not among the latents: gaps in the observations, images that are not observed, and noise from
    `numpyro.prng_key()`. It is drawn from `key`, and a density that depends on it refuses to run without one. Treat
    that key as one more latent, whose prior is already accounted for: give the same one to all three functions.

    Attributes:
        steps: How many steps were observed. It is 0 if the episode cannot be scored step by step.
    """

    _structure: Structure = field(metadata={"static": True})
    _data: Data
    steps: int = field(metadata={"static": True})

    @classmethod
    def of(cls, episode: Callable[..., Any], observed: Mapping[str, Any], args: Sequence[Any] = ()) -> Self:
        """The problem that `infer` gives its method for these arguments."""
        return cls(*condition(*model_of(episode, args), observed))

    def sample_prior(self, key: Array) -> dict[str, Array]:
        """One draw of the latents, each given the latents and observed values before it."""
        return self._structure.draw(self._jax_data, self.steps, key, attrgetter("values"))

    def log_prior(self, latents: Mapping[str, ArrayLike], *, key: Array | None = None) -> Array:
        """The log density of `sample_prior`. It is -inf outside the support."""
        return self._score("prior", latents, self.steps, key)

    def log_likelihood(
        self, latents: Mapping[str, ArrayLike], steps: int | Array | None = None, *, key: Array | None = None
    ) -> Array:
        """The log density of what is observed before the rollout and in its first `steps` steps, by default all.

        It is -inf where the model gives NaN, as a diverged simulation does. `steps` may be traced, but then all
        steps are run.
        """
        steps = self.steps if steps is None else steps
        if not isinstance(steps, jax.core.Tracer):
            if jnp.ndim(steps) or steps not in range(self.steps + 1):
                raise ValueError(f"steps must be a whole number from 0 to {self.steps}, not {steps!r}")
            steps = int(steps)
        return self._score("likelihood", latents, steps, key)

    def _score(self, term: str, latents: Mapping[str, ArrayLike], steps: Any, key: Array | None) -> Array:
        values, rows = self._checked(latents), steps if isinstance(steps, int) else self.steps
        if key is None and self._needs_key(term, rows):
            raise ValueError(
                f"log_{term} depends on randomness that is not among the latents: a gap in an observation, an image "
                "that is not observed, or numpyro.prng_key(). Give it key=, the one that sample_prior was given."
            )
        terms = self._terms(term, values, rows, jax.random.key(0) if key is None else key)
        total = jnp.where(jnp.arange(rows + 1) <= steps, terms, 0).sum()
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def _terms(self, term: str, values: dict[str, Array], rows: int, key: Array) -> Array:
        """The scorer's `term` before the rollout, and then in each of its first steps."""
        structure, data, keep = self._structure, self._jax_data, attrgetter(term)
        scorer, rollout = structure.start(data, values, key)
        if rollout is None or not rows:
            return jnp.atleast_1d(keep(scorer))
        per_step = {site.name: values[site.name] for site in structure.per_step}
        per_step, series = jax.tree.map(lambda leaf: leaf[:rows], (per_step, data.series))
        _, terms = structure.steps(rollout, data._replace(series=series), rows, per_step, key, keep)
        return jnp.append(keep(scorer), terms)

    def _needs_key(self, term: str, rows: int) -> bool:
        def terms(keys: dict[str, Array], data: Data) -> Array:
            return replace(self, _data=data)._terms(term, self._structure.blank(rows), rows, keys["key"])

        name = "needs_key", term, rows, jax.tree.structure(self._data)
        return bool(self._structure.cached(*name, build=lambda: keys_used(terms, ["key"], self._data)))

    def _checked(self, latents: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """The latents alone, so that a posterior's draws can be scored with their deterministic sites."""
        if not isinstance(latents, Mapping):
            raise TypeError(f"latents must be a dict of values by site name, not {type(latents).__name__}")
        for site in self._latents:
            if site.name not in latents:
                raise ValueError(f"latents has no value for {site.name!r}")
            if (shape := jnp.shape(latents[site.name])) != site.shape:
                raise ValueError(
                    f"{site.name!r} has shape {shape}, but one draw has shape {site.shape}. For many, use jax.vmap."
                )
        return {site.name: jnp.asarray(latents[site.name], site.dtype) for site in self._latents}

    @property
    def _jax_data(self) -> Data:
        """Outside `jit`, an episode could not index a NumPy argument with a step's `t`."""
        data: Data = jax.tree.map(jnp.asarray, self._data)
        return data

    @property
    def _latents(self) -> list[Site]:
        """Every latent, with a time axis if it is in the step."""
        return [
            *self._structure.static,
            *(site.over(self.steps) for site in self._structure.per_step if self.steps),
        ]
