"""The neural network: an encoder of the observations, and a density over the latents' coordinates.

The density is a product of factors, each given those before it: a mixture of normals for a real number, a mixture
of projected normals for a rotation, and a table for a discrete value. So it can have many modes, and its values and
draws are both exact. One network serves every factor, told which it is and shown only the earlier ones.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from ... import pose
from ..._distributions.poses import rotation_log_prob
from .._sites import Layout

WIDTH = 128
COMPONENTS = 16
OUTPUTS = 6 * COMPONENTS  # a rotation's component has a weight, a quaternion and a scale

MIN_IMAGE_SIDE = 16
MAX_DIRECT_ROWS = 4  # a longer sequence is shortened by convolutions over time


class Factors(NamedTuple):
    """Where the factors lie among the coordinates. The order is discrete values, real numbers, then rotations."""

    discrete: np.ndarray
    choices: np.ndarray
    real: np.ndarray
    rotations: np.ndarray

    @classmethod
    def of(cls, layout: Layout) -> "Factors":
        for site, _ in layout.of_kind("sphere"):
            raise ValueError(f"{site.name!r} has a support, the sphere, that Amortized cannot learn: use SMC")
        choices = np.zeros(layout.size, int)
        for site, at in layout.of_kind("discrete"):
            if site.bounds is None or site.bounds[1] - site.bounds[0] >= OUTPUTS:
                raise ValueError(
                    f"Amortized can learn a discrete site of at most {OUTPUTS} values, which {site.name!r} is not"
                )
            choices[at] = site.bounds[1] - site.bounds[0] + 1
        real = np.setdiff1d(np.flatnonzero(choices == 0), layout.rotations)
        return cls(np.flatnonzero(choices), choices[choices > 0], real, layout.rotations)

    @property
    def total(self) -> int:
        return len(self.discrete) + len(self.real) + len(self.rotations)

    def split(self, rows: Array) -> list[Array]:
        return jnp.split(rows, np.cumsum([len(self.discrete), len(self.real)]))


def image_axes(shape: Sequence[int]) -> int:
    """How many of the last axes make one image: 2, 3 for colour, or 0 if they make none."""
    if len(shape) >= 3 and shape[-1] <= 4 and min(shape[-3:-1]) >= MIN_IMAGE_SIDE:
        return 3
    return 2 if len(shape) >= 2 and min(shape[-2:]) >= MIN_IMAGE_SIDE else 0


class Encoder(nn.Module):
    """From one episode's standardised observations to a vector."""

    @nn.compact
    def __call__(self, observed: dict[str, Array]) -> Float[Array, " features"]:
        features = []
        for _, value in sorted(observed.items()):
            if axes := image_axes(value.shape):
                frames = value.reshape(-1, *value.shape[-axes:], *[1] * (axes == 2))
                frames = nn.silu(nn.Conv(16, (4, 4), strides=4)(frames))
                while max(frames.shape[1:3]) > 4:
                    frames = nn.silu(nn.Conv(32, (3, 3), strides=2)(frames))
                value = nn.Dense(64)(frames.reshape(len(frames), -1))
            while value.ndim > 1 and value.size > 2 * WIDTH and len(value) > MAX_DIRECT_ROWS:
                value = nn.silu(nn.Conv(64, (3,), strides=2)(value.reshape(len(value), -1)))
            features.append(value.ravel())
        return jnp.concatenate(features)


class Conditioner(nn.Module):
    """The parameters of the factors numbered `which`, from the encoding and the factors before each."""

    factors: Any

    @nn.compact
    def __call__(self, encoding: Array, latents: Array, which: Array) -> Float[Array, "which outputs"]:
        factors = self.factors
        inputs = [
            latents[factors.discrete],
            latents[factors.real],
            pose.rotation_matrix(latents[factors.rotations]).ravel(),
        ]
        owners = np.repeat(
            np.arange(factors.total),
            [1] * (factors.total - len(factors.rotations)) + [9] * len(factors.rotations),
        )
        earlier = jnp.where(owners[None] < which[:, None], jnp.concatenate(inputs)[None], 0)

        hidden = (
            nn.Dense(WIDTH)(encoding)[None] + nn.Dense(WIDTH)(earlier) + nn.Embed(factors.total, WIDTH)(which)
        )
        for _ in range(3):
            hidden += nn.Dense(WIDTH)(nn.silu(nn.Dense(WIDTH)(nn.silu(hidden))))
        # From zero, so that training starts at the plain distributions of `_normals` and `_turns`.
        weights = self.param("weights", nn.initializers.zeros, (factors.total, WIDTH, OUTPUTS))
        return jnp.einsum("fh,fho->fo", hidden, weights[which]) / 4


def log_density(factors: Factors, outputs: Float[Array, "factors outputs"], latents: Array) -> list[Array]:
    """Of each discrete value, real number and rotation."""
    tables, normals, turns = factors.split(outputs)
    chosen = latents[factors.discrete].astype(int)[:, None]
    log_weights, means, scales = _normals(normals)
    turn_weights, centers, turn_scales = _turns(turns)
    return [
        jnp.take_along_axis(_table(tables, factors.choices), chosen, axis=1)[:, 0],
        nn.logsumexp(log_weights + norm.logpdf(latents[factors.real][:, None], means, scales), axis=1),
        nn.logsumexp(
            turn_weights + rotation_log_prob(latents[factors.rotations][:, None], centers, turn_scales),
            axis=1,
        ),
    ]


def draw(factors: Factors, outputs_of: Any, key: Array, blank: Array) -> Array:
    """Draw the factors in turn. `outputs_of(latents, which)` is the conditioner."""

    def discrete(outputs: Array, index: Array, key: Array) -> Array:
        return jax.random.categorical(
            key, _table(outputs, jnp.asarray(factors.choices)[index][None])[0]
        ).astype(float)

    def real(outputs: Array, _: Array, key: Array) -> Array:
        mean, scale, noise = _component(*_normals(outputs), key)
        return mean + scale * noise

    def rotation(outputs: Array, _: Array, key: Array) -> Array:
        center, scale, noise = _component(*_turns(outputs), key)
        return (quaternion := center + scale / 2 * noise) / jnp.linalg.norm(quaternion)

    latents, first = blank, 0
    for places, sample in ((factors.discrete, discrete), (factors.real, real), (factors.rotations, rotation)):

        def step(
            latents: Array, inputs: tuple[Array, Array], first: int = first, sample: Any = sample
        ) -> tuple[Array, None]:
            index, place = inputs
            outputs = outputs_of(latents, (first + index)[None])
            return latents.at[place].set(sample(outputs, index, jax.random.fold_in(key, first + index))), None

        if len(places):
            latents, _ = jax.lax.scan(step, latents, (jnp.arange(len(places)), jnp.asarray(places)))
        first += len(places)
    return latents


def _table(outputs: Array, choices: Any) -> Array:
    return nn.log_softmax(jnp.where(np.arange(OUTPUTS)[None] < choices[:, None], outputs, -1e9))


def _normals(outputs: Array) -> tuple[Array, Array, Array]:
    """With outputs of zero, the components differ but add up to about a standard normal."""
    weights, means, scales = jnp.split(outputs[:, : 3 * COMPONENTS], 3, axis=1)
    spread = 0.5 * math.sqrt(3) * np.linspace(-1, 1, COMPONENTS)[None]
    return nn.log_softmax(weights), means + spread, 0.85 * jnp.exp(scales.clip(-12, 3))


def _turns(outputs: Array) -> tuple[Array, Array, Array]:
    """With outputs of zero, they are spread over all rotations."""
    outputs = outputs.reshape(len(outputs), COMPONENTS, 6)
    # The points of a super-Fibonacci spiral (Alexa, 2022) lie evenly on the sphere of quaternions.
    steps = np.arange(COMPONENTS) + 0.5
    inner, outer = np.sqrt(steps / COMPONENTS), np.sqrt(1 - steps / COMPONENTS)
    a, b = 2 * np.pi * steps / math.sqrt(2), 2 * np.pi * steps / 1.533751168755204
    centers = (
        outputs[..., 1:5]
        + np.stack([inner * np.sin(a), inner * np.cos(a), outer * np.sin(b), outer * np.cos(b)], axis=1)[None]
    )
    centers /= jnp.linalg.norm(centers, axis=-1, keepdims=True)
    return nn.log_softmax(outputs[..., 0]), centers, 0.7 * jnp.exp(outputs[..., 5].clip(-7, 3))


def _component(log_weights: Array, centers: Array, scales: Array, key: Array) -> tuple[Array, Array, Array]:
    """One component of the first factor, picked by weight, and standard noise for it."""
    pick_key, noise_key = jax.random.split(key)
    picked = jax.random.categorical(pick_key, log_weights[0])
    return centers[0, picked], scales[0, picked], jax.random.normal(noise_key, centers.shape[2:])
