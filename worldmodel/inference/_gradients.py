"""NUTS and SVI, which follow the gradient of the density, through NumPyro.

Both see the latents as one unconstrained vector. They start from the best of some draws from the prior, because a
likelihood of images is flat far from the truth. Neither finds more modes than it has starts.
"""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import numpyro.infer
from jaxtyping import Array
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin

from .. import _checks as checks
from ..batching._chunks import ChunkedMap
from ..batching._host_errors import original_errors
from ._conditioning import Data
from ._posterior import Posterior
from ._problem import Problem
from ._sites import comparable
from ._smooth_density import SmoothDensity
from ._weights import effective_size, log_mean, or_impossible

MAX_DENSE = 50  # coordinates, above which their correlations are not modelled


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
        density = SmoothDensity.of(problem, "NUTS")
        start_key, key = jax.random.split(key)
        starts = density.starts(problem._data, start_key, self.chains)

        def chain(start: tuple[Array, Array], data: Data) -> tuple[Array, Array, Array]:
            kernel = numpyro.infer.NUTS(
                potential_fn=lambda free: -density.log_joint(free, data),
                dense_mass=starts.shape[1] <= MAX_DENSE,
                max_tree_depth=self.max_tree_depth,
            )

            def step(state: Any, _: None) -> tuple[Any, tuple[Array, Array, Array]]:
                state = kernel.sample(state, (), {})
                return state, (state.z, state.diverging, state.accept_prob)

            first = kernel.init(start[0], self.warmup, start[1], (), {})
            _, rows = jax.lax.scan(step, first, length=self.warmup + self.samples)
            return jax.tree.map(lambda row: row[self.warmup :], rows)

        # Unbatched, each chain stops its own trees and has a core to itself.
        chains = problem._structure.program(self, problem.steps, build=lambda: ChunkedMap(chain))
        free, diverged, acceptance = chains(
            (jax.random.split(key, self.chains), starts), problem._data, per_core=1
        )
        draws = density.values(free.reshape(-1, free.shape[-1]), problem._data)
        numbers = [
            comparable(site.kind, draws[site.name]).reshape(*diverged.shape, -1) for site in problem._latents
        ]
        diagnostics = _chain_diagnostics(np.concatenate(numbers, axis=-1), free, diverged, acceptance)
        return Posterior._of(problem, draws, None, diagnostics)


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
        density = SmoothDensity.of(problem, "SVI")
        start_key, key = jax.random.split(key)
        (start,) = density.starts(problem._data, start_key, 1)
        fit = problem._structure.program(
            self, problem.steps, build=lambda: jax.jit(partial(self._fit, density))
        )
        with original_errors():
            free, log_guide = jax.device_get(fit(key, start, problem._data))
        log_weights = or_impossible(density.scores(free, problem._data)[0] - log_guide)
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

    def _fit(self, density: SmoothDensity, key: Array, start: Array, data: Data) -> tuple[Array, Array]:
        size = len(start)

        def normal(loc: Any, log_scale: Any, shear: Any) -> dist.Distribution:
            if size > MAX_DENSE:
                return dist.Normal(loc, jnp.exp(log_scale)).to_event(1)
            return dist.MultivariateNormal(
                loc, scale_tril=jnp.exp(log_scale)[:, None] * (jnp.eye(size) + jnp.tril(shear, -1))
            )

        def guide() -> None:
            first = {
                "loc": start,
                "log_scale": jnp.full(size, -3.0),
                "shear": jnp.zeros((size, size) if size <= MAX_DENSE else 0),
            }
            numpyro.sample(
                "free", normal(**{name: numpyro.param(name, value) for name, value in first.items()})
            )

        def model() -> None:
            free: Any = numpyro.sample("free", dist.ImproperUniform(dist.constraints.real, (), (size,)))
            numpyro.factor("density", density.log_joint(free, data))

        def step_size(step: Array) -> Array:
            return self.learning_rate * (0.501 + 0.499 * jnp.cos(jnp.pi * step / self.steps))

        # A short memory, since gradients shrink by orders of magnitude on the way to a sharp peak.
        svi = numpyro.infer.SVI(
            model, guide, numpyro.optim.Adam(step_size, b2=0.95), numpyro.infer.Trace_ELBO(8)
        )
        fit_key, draw_key = jax.random.split(key)
        state, _ = jax.lax.scan(
            lambda state, _: svi.stable_update(state), svi.init(fit_key), length=self.steps
        )
        fitted = normal(**svi.get_params(state))
        free = jax.vmap(fitted.sample)(jax.random.split(draw_key, self.samples))
        return jnp.asarray(free), jnp.asarray(jax.vmap(fitted.log_prob)(free))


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
        "effective_size": effective,
        "distinct": distinct,
        "acceptance": float(acceptance.mean()),
        "r_hat": r_hat,
        "divergences": int(diverged.sum()),
        "warnings": warnings,
    }
