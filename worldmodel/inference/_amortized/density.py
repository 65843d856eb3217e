"""The network's density in the units of the latents and the observations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._sites import Layout
from . import layers
from .layers import Conditioner, Encoder, Factors, image_axes


class Density:
    """The density of a layout's coordinates given observations, as plain functions of the scaling and weights.

    The network models only what is left after a linear regression on the observations that are not images, in units
    of its deviation. A posterior that is nearly normal then needs almost no training.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._factors = layout, Factors.of(layout)
        self._conditioner = Conditioner(self._factors)

    def fit_scaling(self, observed: dict[str, np.ndarray], vectors: np.ndarray) -> dict[str, Any]:
        layout, real = self._layout, self._factors.real
        mean = {name: value.mean(axis=0, dtype=np.float32) for name, value in observed.items()}
        sd = {}
        for name, value in observed.items():
            variance = value[:1024].var(axis=0, dtype=np.float32)
            # All of an image's pixels share a scale, or those that show only noise would be as loud as the rest.
            sd[name] = np.sqrt(
                np.where(variance > 0, variance, 1)
                if not image_axes(variance.shape)
                else variance.mean() or np.float32(1)
            )
        features = np.column_stack(
            [
                np.ones(len(vectors)),
                *(
                    ((value - mean[name]) / sd[name]).reshape(len(value), -1)
                    for name, value in _plain(observed, 1)
                ),
            ]
        )
        slopes = np.zeros((features.shape[1], layout.size))
        used = features.shape[1] if 20 * features.shape[1] <= len(features) else 1
        slopes[:used, real] = np.linalg.lstsq(features[:, :used], vectors[:, real], rcond=1e-4)[0]
        spread = np.ones(layout.size)
        spread[real] = (vectors - features @ slopes)[:, real].std(axis=0)

        low, high = np.full(layout.size, -np.inf), np.full(layout.size, np.inf)
        for site, at in layout.of_kind("bounded", "pose"):
            at = at[..., :3] if site.kind == "pose" else at
            low[at], high[at] = vectors[:, at].min(axis=0), vectors[:, at].max(axis=0)
        for site, at in layout.of_kind("discrete"):
            slopes[0, at] = site.bounds[0] if site.bounds else 0
        fixed = real[np.ptp(vectors[:, real], axis=0) == 0]
        slopes[:, fixed], spread[fixed] = 0, 0
        slopes[0, fixed] = vectors[0, fixed]
        return {"mean": mean, "sd": sd, "slopes": slopes, "spread": spread, "low": low, "high": high}

    def init(self, key: Array, observed: dict[str, Array]) -> dict[str, Any]:
        encoder_key, conditioner_key = jax.random.split(key)
        encoding, encoder = Encoder().init_with_output(encoder_key, observed)
        conditioner = self._conditioner.init(
            conditioner_key, encoding, jnp.ones(self._layout.size), jnp.arange(1)
        )
        return {"encoder": encoder, "conditioner": conditioner}

    def encode(self, scaling: Any, weights: Any, observed: dict[str, Array]) -> tuple[Any, Array]:
        """The network's encoding, and the regression's guess."""
        scaled = {
            name: (value - scaling["mean"][name]) / scaling["sd"][name] for name, value in observed.items()
        }
        features = jnp.concatenate([jnp.ones(1), *(value.ravel() for _, value in _plain(scaled, 0))])
        return Encoder().apply(weights["encoder"], scaled), jnp.matmul(
            features, scaling["slopes"], precision="highest"
        )

    def log_prob(self, scaling: Any, weights: Any, encoded: tuple[Any, Array], vector: Array) -> Array:
        (encoding, guess), spread, factors = encoded, scaling["spread"], self._factors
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
        )

    def draw(self, scaling: Any, weights: Any, encoded: tuple[Any, Array], key: Array) -> Array:
        (encoding, guess), spread = encoded, scaling["spread"]

        def outputs_of(latents: Array, which: Array) -> Any:
            return self._conditioner.apply(
                weights["conditioner"], encoding, jnp.where(spread > 0, latents, 0), which
            )

        return guess + spread * layers.draw(self._factors, outputs_of, key, jnp.zeros(self._layout.size))


def _plain(observed: dict[str, Any], leading: int) -> list[tuple[str, Any]]:
    return [
        (name, value) for name, value in sorted(observed.items()) if not image_axes(value.shape[leading:])
    ]
