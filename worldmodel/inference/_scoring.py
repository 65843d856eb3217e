"""Run part of a model at given values, and add up its log density."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import Delta, Distribution, ImproperUniform

from .._episode.rows import Message, Path, Source
from ._densities import Factors, supported_log_prob
from ._sites import transform_to

PRNG_KEY = "numpyro.prng_key()"  # the name of the randomness that belongs to no site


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


class Scorer(Source):
    """Gives each site its value, and keeps the terms of the density.

    A site that is neither latent nor observed is drawn from `key` and not scored. So are the gaps in an
    observation, and whatever `numpyro.prng_key` gives. With the key held fixed, they are latents whose prior is
    already accounted for.

    Attributes:
        values: The value of each latent.
        free: The same in unconstrained form, if that was asked for.
        filled: The value of each site in `observed`, with its gaps drawn.
        derived: The value of each deterministic site, and of each `Delta` that is not observed.
        priors: The log density of each latent, given those before it, under the distribution that `redraw` samples.
        likelihood: The rest of the log density: all that is observed, here or by the model itself, and what a
            scale, a mask or an improper prior adds to `priors`.
    """

    def __init__(
        self,
        latents: Mapping[str, Array],
        observed: Mapping[str, Observation],
        key: Array | None,
        *,
        redraw: Mapping[str, Array | bool] | None = None,
        unconstrained: bool = False,
        flat: Collection[str] = (),
        keys: Mapping[str, Array] | None = None,
        guides: Mapping[str, Any] | None = None,
    ) -> None:
        """
        Args:
            key: With None, a site that would be drawn is NaN.
            redraw: Whether to draw a latent anew, in place of its given value.
            unconstrained: The latents are in unconstrained form, which `priors` then refers to, scales and all.
            flat: The latents that have a flat prior where an array masks them. In the others such entries are
                padding, and keep their distribution: nothing uses them, so a flat prior would stay improper.
            keys: Used in place of `key`, by site name or for `PRNG_KEY`. For a latent, only where it is masked.
            guides: For sites of poses, proposals that are mixed with their priors. `priors` is then of the mixture.
        """
        super().__init__()
        self._latents, self._observed, self._key, self._keys = latents, observed, key, keys or {}
        self._redraw, self._unconstrained, self._flat = redraw or {}, unconstrained, flat
        self._guides = guides or {}
        self.values: dict[str, Array] = {}
        self.free: dict[str, Array] = {}
        self.filled: dict[str, Array] = {}
        self.derived: dict[str, Any] = {}
        self.priors: dict[str, Array] = {}
        self.likelihood = jnp.zeros(())
        self.observed: list[Observed] = []
        self.view: Any = None
        self._trace = get_opaque_trace_state()
        self._fns: dict[str, Distribution] = {}

    @property
    def prior(self) -> Array:
        return sum(self.priors.values(), jnp.zeros(()))

    @property
    def supports(self) -> dict[str, Any]:
        return {name: fn.support for name, fn in self._fns.items()}

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Handle a run, hidden from any handlers outside."""
        key = self._keys.get(PRNG_KEY, self._key)
        with handlers.block(), handlers.seed(rng_seed=0 if key is None else _named(key, PRNG_KEY)), self:
            yield

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "deterministic":
            self.derived[msg["name"]] = msg["value"]
        if msg["type"] == "view" and get_opaque_trace_state() == self._trace:
            self.view = msg["value"]
        if msg["type"] == "sample":
            super().process_message(msg)
            self._keep(msg)

    def fill(self, msg: Message, path: Path) -> None:
        name, notes = msg["name"], {}
        if name in self._observed:
            factors, (value, seen) = Factors.of(msg), _row(self._observed[name], path)
            msg["value"] = value if seen is None else factors.filled(value, seen, self._draw(msg, path))
            notes["observed"] = factors.log_prob(value, seen)
        elif name in self._latents and not msg["is_observed"]:
            notes = self._latent(msg, path)
        elif msg["value"] is not None:  # NumPyro scores a substituted value too
            log_prob = Factors.of(msg, msg["value"]).log_prob(msg["value"])
            notes["observed" if msg["is_observed"] else "excess"] = log_prob
        elif isinstance((factors := Factors.of(msg)).base, Delta):
            msg["value"] = point = msg["fn"](rng_key=None, sample_shape=msg["kwargs"]["sample_shape"])
            notes = {"derived": point, "excess": factors.log_prob(point)}
        else:
            msg["value"] = self._draw(msg, path)
        msg["notes"] = notes

    def _keep(self, msg: Message) -> None:
        """Add up what `fill` noted, which has a row for each step if the site is in a loop."""
        name, notes = msg["name"], msg["notes"]
        if "prior" in notes:
            self.values[name], self.priors[name] = msg["value"], notes["prior"].sum()
            self._fns[name] = msg["fn"]
        if "free" in notes:
            self.free[name] = notes["free"]
        if "derived" in notes:
            self.derived[name] = notes["derived"]
        if "excess" in notes:
            self.likelihood += notes["excess"].sum()
        if "observed" in notes:
            value, seen = self._observed.get(name, Observation(msg["value"]))
            if jnp.shape(value) != jnp.shape(msg["value"]):
                value, seen = padded(Observation(value, seen), len(msg["value"]))
            scale, log_prob = 1.0 if msg["scale"] is None else msg["scale"], notes["observed"].sum()
            self.filled[name], self.likelihood = msg["value"], self.likelihood + log_prob
            self.observed.append(Observed(name, msg["fn"], value, seen, scale, log_prob, self.view))

    def _latent(self, msg: Message, path: Path) -> dict[str, Array]:
        name, factors = msg["name"], Factors.of(msg)
        given, redraw = self._latents[name], self._redraw.get(name, False)
        given = jnp.asarray(given)[tuple(t for t, _ in path)] if path else given
        guide = None if path or factors.base.event_shape != (7,) else self._guides.get(name)

        def drawn() -> Array:
            from_prior = self._draw(msg, path)
            return guide.sample(_named(self._key, f"{name} guide"), from_prior) if guide else from_prior

        value: Any
        if msg["value"] is not None:
            value = msg["value"]
        elif isinstance(redraw, bool):
            value = drawn() if redraw else given
        else:
            value = jax.lax.cond(redraw, lambda: drawn().astype(given.dtype), lambda: given)

        power = factors.power
        if power is not None and not factors.is_switched_off and name not in self._flat:
            power = jnp.where(power > 0, power, 1)
        if isinstance(factors.base, ImproperUniform):  # only padding keeps the density of the stand-in
            power = jnp.zeros(factors.shape) if power is None else power * (factors.power == 0)

        notes = {}
        if self._unconstrained:
            try:
                transform = transform_to(factors.base.support)
            except NotImplementedError:
                raise ValueError(
                    f"the site {name!r} has a support with no unconstrained form, which gradients need"
                ) from None
            free = notes["free"] = transform.inv(value) if redraw is True else value
            value = transform(free)
        msg["value"], terms = value, supported_log_prob(factors.proper, value)
        weighted = terms if power is None else jnp.where(terms > -jnp.inf, power * terms, terms)
        if self._unconstrained:
            return notes | {"prior": weighted.sum() + jnp.sum(transform.log_abs_det_jacobian(free, value))}
        if guide:
            proposed = guide.log_prob(value, jnp.broadcast_to(terms, value.shape[:-1])).sum()
            return {
                "prior": proposed,
                "excess": jnp.broadcast_to(weighted, value.shape[:-1]).sum() - proposed,
            }
        if power is not None:
            notes["excess"] = jnp.where(terms > -jnp.inf, (power - 1) * terms, 0).sum()
        return notes | {"prior": terms.sum()}

    def _draw(self, msg: Message, path: Path) -> Array:
        name = msg["name"]
        if name not in self._keys:
            return draw(msg, path, self._key)
        drawn = draw(msg, path, self._keys[name])
        if name not in self._latents or (power := Factors.of(msg).power) is None:
            return drawn
        masked = jnp.expand_dims(power == 0, range(power.ndim, drawn.ndim))
        return jnp.where(masked, drawn, draw(msg, path, self._key))


def draw(msg: Message, path: Path, key: Array | None) -> Array:
    """A value for a site, from a key that it shares with the other sites and steps."""
    fn, shape = msg["fn"], msg["kwargs"]["sample_shape"]
    if key is None:
        return jnp.full(fn.shape(shape), jnp.nan)
    key = _named(key, msg["name"])
    for t, _ in path:
        key = jax.random.fold_in(key, t)
    if isinstance((factors := Factors.of(msg)).base, ImproperUniform):
        fn, shape = factors.proper.expand(factors.shape), ()
    return jnp.asarray(fn(rng_key=key, sample_shape=shape))


def padded(series: Observation, rows: int) -> Observation:
    """A series, with rows that were not seen added up to this many."""
    if len(series.value) == rows:
        return series
    numpy = jnp if any(isinstance(part, jax.Array) for part in series) else np
    padding = [(0, rows - len(series.value))] + [(0, 0)] * (series.value.ndim - 1)
    seen = np.ones(series.value.shape, bool) if series.seen is None else series.seen
    return Observation(numpy.pad(series.value, padding), numpy.pad(seen, padding))


def _row(observation: Observation, path: Path) -> Observation:
    if not path:
        return observation
    whole = padded(observation, path[0].steps or len(observation.value))
    row: Observation = jax.tree.map(lambda rows: jnp.asarray(rows)[tuple(t for t, _ in path)], whole)
    return row


def _named(key: Any, name: str) -> Array:
    return jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
