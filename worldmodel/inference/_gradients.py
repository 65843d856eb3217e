"""NUTS and SVI, which follow the gradient of the density, through NumPyro.

Both see the latents as one unconstrained vector. They start from the best of some draws from the prior, because a
likelihood of images is flat far from the truth. Neither finds more modes than it has starts.
"""

import time
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.infer
from jaxtyping import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from .._runtime import checks
from .._runtime.chunks import ChunkedMap
from .._runtime.host_errors import original_errors
from .._runtime.programs import Program, cached
from ._conditioning import Data
from ._posterior import Posterior
from ._problem import Problem
from ._progress import bar
from ._sites import comparable
from ._smooth_density import SmoothDensity
from ._weights import effective_size, log_mean, or_impossible

MAX_DENSE = 50  # coordinates, above which their correlations are not modelled
ELBO_DRAWS = 8
MAX_IMPOSSIBLE = 0.05  # the share of SVI's draws that may have no density

# Work is done in segments of about this many seconds, between which the bar moves and Ctrl-C acts.
SEGMENT_SECONDS = 0.3
MAX_SEGMENT = 128  # draws of NUTS


@dataclass(frozen=True)
class NUTS:
    """The No-U-Turn sampler: exact, for densities that are smooth and have one mode.

    Attributes:
        samples: Kept from each chain, after `warmup` that are not.
        max_tree_depth: A draw takes up to 2 to this power of gradients.
    """

    samples: int = 500
    _: KW_ONLY
    warmup: int = 500
    chains: int = 4
    max_tree_depth: int = 8

    def __post_init__(self) -> None:
        for name in ("samples", "warmup", "chains", "max_tree_depth"):
            checks.count(name, getattr(self, name))
        if self.samples < 4:
            raise ValueError(f"samples must be at least 4, not {self.samples}")

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        with bar("NUTS") as report:
            density = SmoothDensity.of(problem, "NUTS")
            start_key, key = jax.random.split(key)
            starts = density.starts(problem._data, start_key, self.chains)
            blank, segment = self._programs(density, starts[0], problem._data)
            states = jax.tree.map(lambda like: np.zeros((self.chains, *like.shape), like.dtype), blank)
            states = states._replace(
                z=starts, rng_key=jax.random.key_data(jax.random.split(key, self.chains))
            )
            total, pieces = self.warmup + self.samples, []
            for first, last in _segments(total, MAX_SEGMENT):
                # One chain for each core: in a batch, every chain would wait for the deepest tree.
                states, rows = segment(states, (np.int32(last - first), problem._data), per_core=1)
                pieces.append([row[:, : last - first].copy() for row in rows])
                report(last / total, "warming up" if last < self.warmup else "sampling")
            free, diverged, acceptance = (
                np.concatenate(rows, axis=1)[:, self.warmup :] for rows in zip(*pieces, strict=True)
            )
            draws = density.values(free.reshape(-1, free.shape[-1]), problem._data)
        numbers = [
            _smooth(site.kind, draws[site.name]).reshape(*diverged.shape, -1) for site in problem._latents
        ]
        diagnostics = _chain_diagnostics(np.concatenate(numbers, axis=-1), free, diverged, acceptance)
        return Posterior._of(problem, draws, None, diagnostics)

    def _programs(self, density: SmoothDensity, start: np.ndarray, data: Data) -> tuple[Any, ChunkedMap]:
        """The types of a chain's state, and a program that advances chains. At draw 0 it initialises them."""

        def begin(key: Array, start: Array, data: Data) -> tuple[Any, Any]:
            kernel = numpyro.infer.NUTS(
                potential_fn=lambda free: -density.log_joint(free, data),
                dense_mass=len(start) <= MAX_DENSE,
                max_tree_depth=self.max_tree_depth,
            )
            return kernel, kernel.init(key, self.warmup, start, (), {})

        def segment(state: Any, shared: tuple[Array, Data]) -> Any:
            count, data = shared
            kernel, fresh = begin(state.rng_key, state.z, data)

            def record(state: Any) -> list[Array]:
                return [state.z, state.diverging, state.accept_prob]

            def step(index: Array, so_far: Any) -> Any:
                state = kernel.sample(so_far[0], (), {})
                return state, jax.tree.map(
                    lambda rows, row: rows.at[index].set(row), so_far[1], record(state)
                )

            state = jax.tree.map(partial(jnp.where, state.i == 0), fresh, state)
            rows = [jnp.zeros((MAX_SEGMENT, *row.shape), row.dtype) for row in record(state)]
            return jax.lax.fori_loop(0, count, step, (state, rows))

        key = jax.random.key_data(jax.random.key(0))  # raw, since a state passes through NumPy
        name = *density.key, self
        blank = cached(name, lambda: jax.eval_shape(lambda *args: begin(*args)[1], key, start, data))
        return blank, ChunkedMap(segment, key=name)


@dataclass(frozen=True)
class SVI:
    """Variational inference: the normal distribution, in unconstrained coordinates, that is nearest the posterior.

    It is approximate, and its spread tends to be too small. It warns when importance weights show a poor fit.

    Attributes:
        steps: Of Adam, whose step size falls from `learning_rate` to almost 0.
        samples: How many draws to keep.
    """

    steps: int = 2000
    _: KW_ONLY
    learning_rate: float = 0.03
    samples: int = 2048

    def __post_init__(self) -> None:
        checks.count("steps", self.steps)
        checks.count("samples", self.samples)
        checks.positive("learning_rate", self.learning_rate)

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        with bar("SVI") as report, original_errors():
            density = SmoothDensity.of(problem, "SVI")
            start_key, fit_key, draw_key = jax.random.split(key, 3)
            (start,) = density.starts(problem._data, start_key, 1)
            fit = Program(partial(self._fit, density), (*density.key, self))
            shear = np.zeros((len(start),) * 2 if len(start) <= MAX_DENSE else 0, start.dtype)
            state = jax.device_get(self._optimizer.init((start, np.full_like(start, -3), shear)))
            for first, last in _segments(self.steps, self.steps):
                state = jax.device_get(fit(state, first, last, fit_key, problem._data))
                report(last / self.steps, "fitting")
            free, log_guide = jax.device_get(
                _guide_draws(self._optimizer.get_params(state), draw_key, self.samples)
            )
            log_weights = or_impossible(density.scores(free, problem._data)[0] - log_guide)
        if (impossible := np.isneginf(log_weights)).mean() > MAX_IMPOSSIBLE:
            names = " and ".join(map(repr, density.impossible(free[impossible.argmax()], problem._data)))
            raise ValueError(
                f"{names or 'the model'} has no density at {impossible.mean():.0%} of SVI's draws. The posterior ends "
                "at an edge, such as a bound that depends on a latent, which no normal distribution fits: use SMC."
            )
        effective = effective_size(log_weights)
        warnings = []
        if not effective >= 0.05 * self.samples:
            warnings.append(
                f"SVI's normal distribution fits the posterior poorly: only {effective:.0f} of {self.samples} "
                "draws are effective under importance weights. Use more steps, or NUTS or SMC."
            )
        diagnostics = {
            "method": "SVI",
            "elbo": float(log_weights.mean()),
            "effective_size": effective,
            "warnings": warnings,
        }
        log_evidence = log_mean(log_weights)
        return Posterior._of(problem, density.values(free, problem._data), log_evidence, diagnostics)

    @property
    def _optimizer(self) -> Any:
        def step_size(step: Array) -> Array:
            return self.learning_rate * (0.501 + 0.499 * jnp.cos(jnp.pi * step / self.steps))

        # A low b2, since gradients shrink by orders of magnitude on the way to a sharp peak.
        return numpyro.optim.Adam(step_size, b2=0.95)

    def _fit(self, density: SmoothDensity, state: Any, first: int, last: int, key: Array, data: Data) -> Any:
        def update(step: Array, state: Any) -> Any:
            def negative_elbo(guide: Any) -> tuple[Array, None]:
                free, log_guide = _guide_draws(guide, jax.random.fold_in(key, step), ELBO_DRAWS)
                return jnp.mean(log_guide - jax.vmap(density.log_joint, (0, None))(free, data)), None

            return self._optimizer.eval_and_stable_update(negative_elbo, state)[1]

        return jax.lax.fori_loop(first, last, update, state)


@partial(jax.jit, static_argnums=2)
def _guide_draws(guide: tuple[Array, Array, Array], key: Array, count: int) -> tuple[Array, Array]:
    """Draws from a normal distribution, and their log density. With no shear, its coordinates are independent."""
    loc, log_scale, shear = guide
    noise = jax.random.normal(key, (count, len(loc)))
    sheared = noise + noise @ jnp.tril(shear, -1).T if shear.size else noise
    log_density = jax.scipy.stats.norm.logpdf(noise).sum(axis=1) - log_scale.sum()
    return loc[None] + jnp.exp(log_scale)[None] * sheared, log_density


def _segments(total: int, longest: int) -> Iterator[tuple[int, int]]:
    """Ranges that cover `total`, each sized by how long the caller took over the last."""
    first, count = 0, 1
    while first < total:
        started, last = time.perf_counter(), min(first + count, total)
        yield first, last
        suited = count * SEGMENT_SECONDS / max(time.perf_counter() - started, 1e-6)
        first, count = last, max(1, int(min(suited, 4 * count, longest)))


def _smooth(kind: str, draws: np.ndarray) -> np.ndarray:
    """Draws as continuous functions of the state, for R-hat: an angle becomes its cosine and sine."""
    return (
        np.stack([np.cos(draws), np.sin(draws)], axis=-1) if kind == "circular" else comparable(kind, draws)
    )


def _chain_diagnostics(
    numbers: np.ndarray, free: np.ndarray, diverged: np.ndarray, acceptance: np.ndarray
) -> dict[str, Any]:
    """`numbers` and `free` are (chains, samples, coordinates)."""
    numbers = numbers[..., np.ptp(numbers, axis=(0, 1)) > 0]
    with np.errstate(all="ignore"):
        r_hat = float(np.nan_to_num(split_gelman_rubin(numbers), nan=np.inf).max(initial=1))
        effective = float(np.nan_to_num(effective_sample_size(numbers)).clip(0).min(initial=diverged.size))
    distinct = len(np.unique(free.reshape(diverged.size, -1), axis=0))
    warnings = []
    if distinct < 0.3 * diverged.size:
        warnings.append(
            f"NUTS froze: only {distinct} of its draws are distinct. If the density is rough, use SMC."
        )
    if r_hat > 1.05:
        warnings.append(
            f"NUTS's chains disagree (R-hat {r_hat:.2f}): they are stuck, or in different modes. Use SMC."
        )
    if effective < 100:
        warnings.append(f"NUTS has only {effective:.0f} effective draws of some site: take more samples.")
    if diverged.any():
        warnings.append(
            f"{diverged.sum()} of NUTS's draws diverged, so it may have missed part of the posterior."
        )
    return {
        "method": "NUTS",
        "chains": len(diverged),
        "effective_size": effective,
        "distinct": distinct,
        "acceptance": float(acceptance.mean()),
        "r_hat": r_hat,
        "divergences": int(diverged.sum()),
        "warnings": warnings,
    }
