"""The information that a measurement is expected to give, for choosing which one to make.

It is the mutual information between the latents θ and the reading y. Given draws θ₁ … θₙ, and a reading yᵢ simulated
from each, the estimate is

    (1 / n) Σᵢ log [ p(yᵢ | θᵢ) / ((1 / n) Σⱼ p(yᵢ | θⱼ)) ].

Its mean is a lower bound that tightens as n grows, and it never exceeds log n. This is prior contrastive estimation,
from Foster et al. (2020), "A unified stochastic gradient approach to designing Bayesian-optimal experiments".
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float
from numpyro.distributions import Distribution

MAX_DRAWS = 8192  # every reading is scored under every draw


def expected_information(
    sensor: Callable[[Any], Distribution], draws: Any, *, key: Array
) -> Float[Array, ""]:
    """What one reading of a sensor is expected to tell of the latents, in nats. It works under `jit` and `vmap`.

    Args:
        sensor: Takes one draw, and gives the NumPyro distribution of the reading.
        draws: An array or a pytree whose first axis is the draw, such as `posterior.sample(key, 64)` or
            `futures.records`. The result is at most the log of their number, and its cost is the square.
        key: For the simulated readings. Use the same one for all the sensors that you compare.
    """
    count = _count(draws)

    def predict(draw: Any, key: Array) -> tuple[Distribution, Array]:
        if not isinstance(prediction := sensor(draw), Distribution):
            raise TypeError(
                "sensor must return the distribution of the reading, such as wm.DepthNoise(depth, sigma), "
                f"not a {type(prediction).__name__}"
            )
        return prediction, jnp.asarray(prediction.sample(key))

    predictions, readings = jax.vmap(predict)(draws, jax.random.split(key, count))

    def score(prediction: Distribution) -> Array:
        return jax.vmap(lambda reading: jnp.sum(prediction.log_prob(reading)))(readings)

    scores = jax.lax.map(score, predictions)  # one draw at a time, so that memory is not draws² × pixels
    return math.log(count) - logsumexp(scores - jnp.diag(scores)[None], axis=0).mean()


def _count(draws: Any) -> int:
    shapes: list[tuple[int, ...]] = [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(draws)]
    if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise ValueError(
            "draws must be arrays that share their first axis, such as posterior.sample(key, 64) or "
            f"futures.records, not a {type(draws).__name__} with the shapes {shapes!r:.80}"
        )
    if not 2 <= (count := shapes[0][0]) <= MAX_DRAWS:
        raise ValueError(f"expected_information takes from 2 to {MAX_DRAWS:,} draws, not {count:,}")
    return int(count)
