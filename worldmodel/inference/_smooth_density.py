"""A problem's density as a differentiable function of one unconstrained vector, and initial points for it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._runtime.chunks import ChunkedMap
from .._runtime.fingerprints import fingerprint
from .._runtime.programs import Key, Program
from ._conditioning import Data, Structure
from ._probes import keyed
from ._problem import Problem
from ._scoring import PRNG_KEY, Scorer
from ._sites import Site

TRIES = 32  # draws from the prior, for each start


class SmoothDensity:
    """Make one for each run of a method. `key` stands for the density and its gradient in the program cache."""

    def __init__(self, structure: Structure, rows: int, data: Data) -> None:
        self._structure, self._rows = structure, rows
        like = jax.eval_shape(self._draw, jax.random.key(0), data)
        self._unflatten = ravel_pytree(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))[1]
        self._draws = ChunkedMap(lambda key, data: ravel_pytree(self._draw(key, data))[0])
        self._runs = ChunkedMap(lambda sample, data: self._run(sample[0], sample[1], data))
        self.log_joint = jax.jit(lambda free, data: self._run(free, 0, data)[0])
        self._slope = jax.grad(lambda free, data: self._run(free, 0, data)[1])
        self.key = self._gradient_key(data)

    @staticmethod
    def of(problem: Problem, method: str) -> "SmoothDensity":
        if not problem._latents:
            raise ValueError("every site is observed, so there is nothing to infer")
        for site in problem._latents:
            if site.kind == "discrete":
                raise ValueError(f"{method} needs gradients, and the site {site.name!r} is discrete: use SMC")
        return SmoothDensity(problem._structure, problem.steps, problem._data)

    def starts(self, data: Data, key: Array, count: int) -> np.ndarray:
        """The best of `TRIES` draws for each start, once it is clear that there is a gradient to follow."""
        keys = jax.random.split(key, count * TRIES)
        free = self._draws(keys, data)
        log_joint, likelihood = self.scores(free, data)
        if not np.array_equal(log_joint, self.scores(free, data, first_seed=len(free))[0], equal_nan=True):
            self._refuse_noise(data)
        if not np.isfinite(log_joint).any():
            raise ValueError(
                "the density is not finite at any draw from the prior: the observations are impossible, or give NaN"
            )
        order = np.argsort(np.nan_to_num(-log_joint, nan=np.inf).reshape(count, TRIES), axis=1)
        best = order[:, 0] + TRIES * np.arange(count)
        best = np.where(np.isfinite(log_joint[best]), best, np.nanargmax(log_joint))
        if np.ptp(likelihood[np.isfinite(likelihood)]) and not np.any(
            Program(self._slope)(free[best[0]], data)
        ):
            raise ValueError(
                "the observations depend on the latents, but their gradient is zero, so this method would return the "
                "prior. Look for a stop_gradient or a hard threshold, or use SMC."
            )
        return free[best]

    def scores(self, free: np.ndarray, data: Data, first_seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        seeds = first_seed + np.arange(len(free), dtype=np.int32)
        return self._runs((free, seeds), data, chunk=TRIES)[:2]

    def values(self, free: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        return self._runs((free, np.arange(len(free), dtype=np.int32)), data, chunk=TRIES)[2]

    def impossible(self, free: np.ndarray, data: Data) -> list[str]:
        """The sites whose observed values have no density at one point."""

        def flags(scorer: Scorer) -> dict[str, Array]:
            return {site.name: ~jnp.isfinite(site.log_prob) for site in scorer.observed}

        @jax.jit
        def run(free: Array, data: Data) -> dict[str, Array]:
            structure, latents, key = self._structure, self._unflatten(free), jax.random.key(0)
            scorer, rollout = structure.start(data, latents, key, unconstrained=True)
            if rollout is None or not self._rows:
                return flags(scorer)
            _, rows = structure.steps(rollout, data, self._rows, latents, key, flags, unconstrained=True)
            return flags(scorer) | dict(rows)

        return [name for name, flag in run(free, data).items() if flag.any()]

    def _gradient_key(self, data: Data) -> Key:
        free = self._draws.result(jax.random.split(jax.random.key(0), 1), data)
        try:
            return (fingerprint(jax.make_jaxpr(jax.value_and_grad(self.log_joint))(free, data)),)
        except (TypeError, ValueError, NotImplementedError) as error:
            stock = any(sign in str(error) for sign in ("while_loop", "Linearization failed", "custom_vmap"))
            cause = (
                "something in it, such as mjx, has no reverse mode. Use physics='impulse'."
                if stock
                else error
            )
            raise ValueError(
                f"NUTS and SVI need the episode's gradient, and SMC does not. Here it has none: {cause}"
            ) from error

    def _refuse_noise(self, data: Data) -> None:
        structure, observed = self._structure, data.static | data.series
        names = [name for name in structure.model.sites if name not in structure.blank(0)]
        causes = {
            name: f"a gap that was not observed in {name!r}"
            if name in observed
            else f"{name!r}, which is not observed and is too large to infer"
            for name in names
        }
        causes[PRNG_KEY] = (
            f"noise that is not a site: from {PRNG_KEY}, a param's random initialiser, a blocked site, or the rows "
            "past those that a handler gives"
        )
        if found := keyed(structure, data, self._rows, list(causes)):
            raise ValueError(
                f"the density depends on {', and on '.join(causes[name] for name in found)}. "
                "NUTS and SVI cannot integrate that out: use SMC."
            )

    def _run(self, free: Array, seed: Array | int, data: Data) -> tuple[Array, Array, dict[str, Array]]:
        """The log joint density, the log likelihood, and the latents' values. Only the values may use the seed."""
        key = jax.random.key(seed)
        latents = self._unflatten(free)
        scorer, rollout = self._structure.start(data, latents, key, unconstrained=True)
        outside, inside = self._structure.derived

        def results(scorer: Scorer, derived: list[Site]) -> tuple[Array, Array, dict[str, Array]]:
            return (
                scorer.prior,
                scorer.likelihood,
                scorer.values | {site.name: scorer.derived[site.name] for site in derived},
            )

        prior, likelihood, values = results(scorer, outside)
        if rollout is not None and self._rows:
            _, (priors, likelihoods, rows) = self._structure.steps(
                rollout, data, self._rows, latents, key, partial(results, derived=inside), unconstrained=True
            )
            prior, likelihood, values = prior + priors.sum(), likelihood + likelihoods.sum(), values | rows
        return prior + likelihood, likelihood, values

    def _draw(self, key: Array, data: Data) -> dict[str, Array]:
        return self._structure.draw(data, self._rows, key, lambda scorer: scorer.free, unconstrained=True)
