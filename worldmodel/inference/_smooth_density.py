"""A problem's density as a differentiable function of one unconstrained vector, and where to start on it."""

from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from ..batching._chunks import ChunkedMap
from ._conditioning import Data, Structure
from ._problem import Problem
from ._scoring import Scorer
from ._sites import Site

TRIES = 32  # draws from the prior, for each start


class SmoothDensity:
    def __init__(self, structure: Structure, rows: int, data: Data) -> None:
        self._structure, self._rows = structure, rows
        like = jax.eval_shape(self._draw, jax.random.key(0), data)
        self._unflatten = ravel_pytree(jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), like))[1]
        self._draws = ChunkedMap(lambda key, data: ravel_pytree(self._draw(key, data))[0])
        self._runs = ChunkedMap(self._run)
        self._slope = jax.jit(jax.grad(lambda free, data: self._run(free, data)[1]))
        self.log_joint = jax.jit(lambda free, data: self._run(free, data)[0])

    @staticmethod
    def of(problem: Problem, method: str) -> "SmoothDensity":
        structure = problem._structure
        if not problem._latents:
            raise ValueError("every site is observed, so there is nothing to infer")
        for site in problem._latents:
            if site.kind == "discrete":
                raise ValueError(f"{method} needs gradients, and the site {site.name!r} is discrete: use SMC")
            if structure.whole and site.name in structure.model.looped:
                raise ValueError(
                    f"{method} cannot infer {site.name!r} when something after its rollout is observed: use SMC"
                )
        density: SmoothDensity = structure.program(
            "density", problem.steps, build=lambda: SmoothDensity(structure, problem.steps, problem._data)
        )
        return density

    def starts(self, data: Data, key: Array, count: int) -> np.ndarray:
        """The best of `TRIES` draws for each start, once it is clear that there is a gradient to follow."""
        keys = jax.random.split(key, count * TRIES)
        try:
            self._slope.eval_shape(self._draws.result(keys, data), data)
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
        free = self._draws(keys, data)
        log_joint, likelihood = self.scores(free, data)
        if not np.isfinite(log_joint).any():
            raise ValueError(
                "the density is not finite at any draw from the prior. Either the observations are impossible, or the "
                "episode goes on to use an image or a gap that was not observed, which only SMC can fill in."
            )
        order = np.argsort(np.nan_to_num(-log_joint, nan=np.inf).reshape(count, TRIES), axis=1)
        best = order[:, 0] + TRIES * np.arange(count)
        best = np.where(np.isfinite(log_joint[best]), best, np.nanargmax(log_joint))
        if np.ptp(likelihood[np.isfinite(likelihood)]) and not np.any(self._slope(free[best[0]], data)):
            raise ValueError(
                "the observations depend on the latents, but their gradient is zero, so this method would return the "
                "prior. Look for a stop_gradient or a hard threshold, or use SMC."
            )
        return free[best]

    def scores(self, free: np.ndarray, data: Data) -> tuple[np.ndarray, np.ndarray]:
        return self._runs(free, data, chunk=TRIES)[:2]

    def values(self, free: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        return self._runs(free, data, chunk=TRIES)[2]

    def _run(self, free: Array, data: Data) -> tuple[Array, Array, dict[str, Array]]:
        """The log joint density, the log likelihood, and the latents' values."""
        latents = self._unflatten(free)
        scorer, rollout = self._structure.start(data, latents, None, unconstrained=True)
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
                rollout, data, self._rows, latents, None, partial(results, derived=inside), unconstrained=True
            )
            prior, likelihood, values = prior + priors.sum(), likelihood + likelihoods.sum(), values | rows
        return prior + likelihood, likelihood, values

    def _draw(self, key: Array, data: Data) -> dict[str, Array]:
        def unconstrained(scorer: Scorer) -> dict[str, Any]:
            return {
                name: dist.biject_to(scorer.supports[name]).inv(value)
                for name, value in scorer.values.items()
            }

        return self._structure.draw(data, self._rows, key, unconstrained)
