"""The network's density in the units of the latents and the observations."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._sites import Layout
from . import layers, warps
from .layers import Conditioner, Encoder, Factors, image_axes


class Encoded(NamedTuple):
    """The network's encoding of an observation, and the regression's guess of the coordinates and the angles."""

    encoding: Any
    guess: Array
    angles: Array


class Density:
    """The density of a layout's coordinates given observations, as plain functions of the scaling and weights.

    The network models only what is left after a linear regression on the observations that are not images, in units
    of its deviation. A posterior that is nearly normal then needs almost no training. Heavy-tailed numbers are
    warped first, and masked entries are set to 0. An angle is measured from a regression's guess of its direction,
    which puts the seam where the posterior is likely to be least.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._factors = layout, Factors.of(layout)
        self._conditioner = Conditioner(self._factors)
        self._angles = np.array([i for _, at in layout.of_kind("circular") for i in at.flat], int)

    def fit_scaling(
        self,
        observed: dict[str, np.ndarray],
        values: np.ndarray,
        masks: dict[str, np.ndarray],
        circular: Iterable[str],
    ) -> dict[str, Any]:
        """`masks` and `circular` are of the observed sites."""
        layout, real, observed = self._layout, self._factors.real, dict(observed)
        scaling: dict[str, Any] = {"masks": masks, "warps": {}, "circular": dict.fromkeys(circular, True)}
        for name, value in observed.items():
            if name not in scaling["circular"] and (warp := _fit_warp(value)):
                scaling["warps"][name] = warp
            if name in scaling["circular"] | scaling["warps"]:
                observed[name] = np.asarray(jax.jit(jax.vmap(partial(_prepared, scaling, name)))(value))
        mean = {name: value.mean(axis=0, dtype=np.float32) for name, value in observed.items()}
        sd = {}
        for name, value in observed.items():
            variance = value[:1024].var(axis=0, dtype=np.float32)
            # All of an image's pixels share a scale, or those that show only noise would count as much as the rest.
            sd[name] = np.sqrt(
                np.where(variance > 0, variance, 1)
                if not image_axes(variance.shape)
                else variance.mean() or np.float32(1)
            )
        features = np.column_stack(
            [
                np.ones(len(values)),
                *(
                    ((value - mean[name]) / sd[name]).reshape(len(value), -1)
                    for name, value in _plain(observed, 1)
                ),
            ]
        )
        slopes = np.zeros((features.shape[1], layout.size))
        used = features.shape[1] if 20 * features.shape[1] <= len(features) else 1

        heavy = warps.is_heavy(values) & np.isin(np.arange(layout.size), np.setdiff1d(real, self._angles))
        if heavy.any():
            scaling["latent_warp"] = warps.fit(values, heavy)
        directions = np.zeros((features.shape[1], len(self._angles)), complex)
        if len(self._angles):
            targets = np.exp(1j * values[:, self._angles])
            directions[:used] = np.linalg.lstsq(features[:, :used], targets, rcond=1e-4)[0]
            scaling["directions"] = np.stack([directions.imag, directions.real])
        warped = jax.jit(jax.vmap(partial(self._warped, scaling)))
        vectors = np.asarray(warped(np.angle(features @ directions), values)[0])

        slopes[:used, real] = np.linalg.lstsq(features[:, :used], vectors[:, real], rcond=1e-4)[0]
        spread = np.ones(layout.size)
        spread[real] = (vectors - features @ slopes)[:, real].std(axis=0)

        low, high = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
        for site, at in layout.of_kind("bounded", "pose"):
            at = at[..., :3] if site.kind == "pose" else at
            low[at], high[at] = values[:, at].min(axis=0), values[:, at].max(axis=0)
        for site, at in layout.of_kind("discrete"):
            slopes[0, at] = site.bounds[0] if site.bounds else 0
        fixed = real[np.ptp(vectors[:, real], axis=0) == 0]
        slopes[:, fixed], spread[fixed] = 0, 0
        slopes[0, fixed] = vectors[0, fixed]
        return scaling | {
            "mean": mean,
            "sd": sd,
            "slopes": slopes,
            "spread": spread,
            "low": low,
            "high": high,
        }

    def init(self, key: Array, observed: dict[str, Array]) -> dict[str, Any]:
        encoder_key, conditioner_key = jax.random.split(key)
        encoding, encoder = Encoder().init_with_output(encoder_key, observed)
        conditioner = self._conditioner.init(
            conditioner_key, encoding, jnp.ones(self._layout.size), jnp.arange(1)
        )
        return {"encoder": encoder, "conditioner": conditioner}

    def encode(self, scaling: Any, weights: Any, observed: dict[str, Array]) -> Encoded:
        scaled = {
            name: (_prepared(scaling, name, value) - scaling["mean"][name]) / scaling["sd"][name]
            for name, value in observed.items()
        }
        features = jnp.concatenate([jnp.ones(1), *(value.ravel() for _, value in _plain(scaled, 0))])
        regress = partial(jnp.matmul, features, precision="highest")
        angles = jnp.arctan2(*regress(scaling["directions"])) if len(self._angles) else jnp.zeros(0)
        return Encoded(Encoder().apply(weights["encoder"], scaled), regress(scaling["slopes"]), angles)

    def log_prob(self, scaling: Any, weights: Any, encoded: Encoded, vector: Array) -> Array:
        (encoding, guess, angles), spread, factors = encoded, scaling["spread"], self._factors
        vector, log_jacobian = self._warped(scaling, angles, vector)
        varies, safe = spread > 0, jnp.where(spread > 0, spread, 1)
        latents = jnp.where(varies, (vector - guess) / safe, 0)
        outputs: Any = self._conditioner.apply(
            weights["conditioner"], encoding, latents, jnp.arange(factors.total)
        )
        discrete, real, rotations = layers.log_density(factors, outputs, latents)
        return (
            discrete.sum()
            + jnp.where(varies[factors.real], real, 0).sum()
            + rotations.sum()
            - jnp.log(safe).sum()
            + log_jacobian
        )

    def draw(self, scaling: Any, weights: Any, encoded: Encoded, key: Array) -> Array:
        (encoding, guess, angles), spread = encoded, scaling["spread"]

        def outputs_of(latents: Array, which: Array) -> Any:
            return self._conditioner.apply(
                weights["conditioner"], encoding, jnp.where(spread > 0, latents, 0), which
            )

        vector = guess + spread * layers.draw(self._factors, outputs_of, key, jnp.zeros(self._layout.size))
        vector = warps.inverse(scaling.get("latent_warp"), vector)
        return vector.at[self._angles].set(warps.to_angle(vector[self._angles], angles))

    def _warped(self, scaling: Any, angles: Array, vector: Array) -> tuple[Array, Array]:
        """The coordinates that the network models, and the log Jacobian of the map to them."""
        vector, log_slopes = warps.forward(scaling.get("latent_warp"), vector)
        free, angle_log_slopes = warps.from_angle(vector[self._angles], angles)
        return vector.at[self._angles].set(free), jnp.sum(log_slopes) + angle_log_slopes.sum()


def _fit_warp(samples: np.ndarray) -> warps.Warp | None:
    if image_axes(samples.shape[1:]):
        # Pixels share a warp, and get one only if whole images differ widely in size, not for a few bright pixels.
        pixels = samples[:1024].reshape(min(len(samples), 1024), -1)
        heavy = warps.is_heavy(np.abs(pixels).max(axis=1))
        samples = np.random.default_rng(0).choice(pixels.ravel(), warps.MAX_SAMPLES)
        heavy &= warps.is_heavy(samples)
    else:
        heavy = warps.is_heavy(samples)
    return warps.fit(samples, heavy) if heavy.any() else None


def _prepared(scaling: Any, name: str, value: Array) -> Array:
    if name in scaling["masks"]:
        value = jnp.where(scaling["masks"][name], value, 0)
    if name in scaling["circular"]:
        return jnp.stack([jnp.cos(value), jnp.sin(value)], axis=-1)
    return jnp.asarray(warps.forward(scaling["warps"].get(name), value)[0])


def _plain(observed: dict[str, Any], leading: int) -> list[tuple[str, Any]]:
    return [
        (name, value) for name, value in sorted(observed.items()) if not image_axes(value.shape[leading:])
    ]
