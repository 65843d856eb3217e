import math

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.stats import entropy

import worldmodel as wm

KEY = jax.random.key(0)


def test_a_gaussian_channel_has_shannons_capacity():
    draws, noises = {"signal": np.random.default_rng(0).normal(size=2000)}, np.array([0.2, 1, 5])

    def of_noise(noise):
        return wm.queries.expected_information(
            lambda draw: dist.Normal(draw["signal"], noise), draws, key=KEY
        )

    assert jax.jit(jax.vmap(of_noise))(noises) == pytest.approx(np.log1p(noises**-2) / 2, abs=0.04)


def test_a_binary_channel_loses_the_entropy_of_its_errors():
    found = jax.jit(wm.queries.expected_information, static_argnums=0)(
        lambda bit: dist.Bernoulli(0.1 + 0.8 * bit), np.arange(2000) % 2, key=KEY
    )
    assert found == pytest.approx(math.log(2) - entropy([0.1, 0.9]), abs=0.03)


def test_an_image_that_tells_four_equal_guesses_apart_is_worth_two_bits():
    def of_contrast(contrast):
        def sensor(guess):
            return wm.DepthNoise(
                1 + contrast * (np.arange(16).reshape(4, 4) // 4 == guess), 0.01, outliers=0.01
            )

        return wm.queries.expected_information(sensor, np.arange(16) % 4, key=KEY)

    assert jax.jit(jax.vmap(of_contrast))(np.array([0, 0.5])) == pytest.approx([0, math.log(4)], abs=1e-3)


@pytest.mark.parametrize(
    ("sensor", "draws", "message"),
    [
        (dist.Normal, wm.Posterior({"x": np.zeros(4)}), r"such as posterior.sample\(key, 64\)"),
        (dist.Normal, np.zeros(10_000), "from 2 to 8,192 draws, not 10,000"),
        (abs, np.zeros(4), "must return the distribution of the reading"),
    ],
)
def test_mistakes_are_named(sensor, draws, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wm.queries.expected_information(sensor, draws, key=KEY)
