"""Run part of a model at given values, and add up its log density."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import (
    Distribution,
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
    biject_to,
)
from numpyro.primitives import Messenger


class Observation(NamedTuple):
    """A site's observed value, and which of its entries were seen. `seen` is None if all were."""

    value: Any
    seen: Any = None


class Observed(NamedTuple):
    """An observed site, as it was scored.

    Attributes:
        log_prob: All that it adds to the likelihood, `scale` included.
        view: What the last renderer called before it was asked to draw, if any was.
    """

    name: str
    fn: Distribution
    value: Any
    seen: Any
    scale: Any
    log_prob: Array
    view: Any


class Scorer(Messenger):
    """Gives each site its value, and keeps the terms of the density.

    A site that is neither latent nor observed is drawn from `key` and not scored. So are the gaps in an
    observation. With the key held fixed, they are latents whose prior is already accounted for.

    Attributes:
        values: The value of each latent.
        derived: The value of each deterministic site.
        priors: The log density of each latent, given those before it.
        likelihood: The log density of all that is observed, here or by the model itself.
    """

    def __init__(
        self,
        latents: Mapping[str, Array],
        observed: Mapping[str, Observation],
        key: Array | None,
        *,
        redraw: Mapping[str, Array | bool] | None = None,
        unconstrained: bool = False,
    ) -> None:
        """
        Args:
            key: With None, whatever would be drawn is NaN, which shows whether the density depends on it.
            redraw: Whether to draw a latent anew, in place of its given value.
            unconstrained: The latents are in NumPyro's unconstrained form, which `priors` then refers to.
        """
        super().__init__()
        self._latents, self._observed, self._key = latents, observed, key
        self._redraw, self._unconstrained = redraw or {}, unconstrained
        self.values: dict[str, Array] = {}
        self.derived: dict[str, Any] = {}
        self.supports: dict[str, Any] = {}
        self.priors: dict[str, Array] = {}
        self.likelihood = jnp.zeros(())
        self.observed: list[Observed] = []
        self.view: Any = None
        self._trace = get_opaque_trace_state()

    @property
    def prior(self) -> Array:
        return sum(self.priors.values(), jnp.zeros(()))

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Handle a run, hidden from any handlers outside."""
        with handlers.block(), handlers.seed(rng_seed=0 if self._key is None else self._key), self:
            yield

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "deterministic":
            self.derived[msg["name"]] = msg["value"]
        if msg["type"] == "view" and get_opaque_trace_state() == self._trace:
            self.view = msg["value"]
        if msg["type"] != "sample":
            return
        name, fn, weight = msg["name"], msg["fn"], 1.0 if msg["scale"] is None else msg["scale"]
        if name in self._observed:
            value, seen = self._observed[name]
            msg["value"] = value if seen is None else jnp.where(seen, value, self._draw(msg))
            self._observe(name, fn, value, seen, weight)
        elif msg["is_observed"]:
            self._observe(name, fn, msg["value"], None, weight)
        elif name in self._latents:
            value, log_jacobian = self._latent(msg)
            density = jnp.where(fn.support(value), weight * fn.log_prob(value), -jnp.inf)
            self.priors[name], self.supports[name] = jnp.sum(density) + log_jacobian, fn.support
            msg["value"] = self.values[name] = value
        elif msg["value"] is None:
            msg["value"] = self._draw(msg)

    def _observe(self, name: str, fn: Distribution, value: Any, seen: Any, scale: Any) -> None:
        log_prob = jnp.sum(scale * _log_prob(fn, value, seen))
        self.likelihood += log_prob
        self.observed.append(Observed(name, fn, value, seen, scale, log_prob, self.view))

    def _latent(self, msg: dict[str, Any]) -> tuple[Array, Array | float]:
        if msg["value"] is not None:  # a rollout has already run with it
            return msg["value"], 0.0
        given, redraw = self._latents[msg["name"]], self._redraw.get(msg["name"], False)
        if self._unconstrained:
            transform = biject_to(msg["fn"].support)
            value: Any = transform(given)
            return value, jnp.sum(transform.log_abs_det_jacobian(given, value))
        if isinstance(redraw, bool):
            return self._draw(msg) if redraw else given, 0.0
        return jax.lax.cond(redraw, lambda: self._draw(msg).astype(given.dtype), lambda: given), 0.0

    def _draw(self, msg: dict[str, Any]) -> Array:
        shape = msg["kwargs"]["sample_shape"]
        if self._key is None:
            return jnp.full(msg["fn"].shape(shape), jnp.nan)
        key = jax.random.fold_in(self._key, zlib.crc32(msg["name"].encode()) >> 1)
        drawn: Array = msg["fn"](rng_key=key, sample_shape=shape)
        return drawn


def _log_prob(fn: Distribution, value: Array, seen: Array | None) -> Any:
    """Of the entries that were seen. Entries that are not independent count only if all of them were."""
    if seen is None:
        return fn.log_prob(value)
    base = fn
    while isinstance(base, Independent | ExpandedDistribution):
        base = base.base_dist
    if getattr(base.base_dist if isinstance(base, MaskedDistribution) else base, "_skips_nan", False):
        return fn.log_prob(jnp.where(seen, value, jnp.nan))
    whole = seen.all(axis=tuple(range(seen.ndim - base.event_dim, seen.ndim)))
    harmless = jnp.where(
        jnp.expand_dims(whole, range(whole.ndim, seen.ndim)), value, base.support.feasible_like(value)
    )
    return jnp.where(whole, base.expand(whole.shape).log_prob(harmless), 0)
