import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from exact_models import enumerate_switching, switching
from scipy import special, stats

import worldmodel as wm
from worldmodel._app.config.experiments import load_experiment
from worldmodel.inference import Grid

KEY = jax.random.key(0)


def coin():
    bias = numpyro.sample("bias", dist.Beta(2, 3))
    numpyro.deterministic("odds", bias / (1 - bias))
    numpyro.sample("heads", dist.Binomial(20, bias))


def cart():
    speed = numpyro.sample("speed", dist.Normal(0, 1))

    def step(x, t):
        numpyro.sample("x", dist.Normal(x, 0.5))
        return x + speed

    wm.rollout(step, 0.0, 30)


def test_a_coin_has_the_beta_posterior_and_the_beta_binomial_evidence():
    posterior = wm.infer(coin, {"heads": 14}, Grid(), key=KEY)
    assert stats.kstest(posterior.draws["bias"], stats.beta(16, 9).cdf).statistic < 0.004
    assert posterior.log_evidence == pytest.approx(stats.betabinom(20, 2, 3).logpmf(14), abs=1e-4)
    assert posterior.draws["odds"] == pytest.approx(np.exp(special.logit(posterior.draws["bias"])), rel=1e-4)
    assert posterior.diagnostics["warnings"] == []


def test_discrete_sites_before_and_in_a_rollout_are_enumerated_exactly():
    ys = np.array([0.9, -0.2, 1.1, -1.3])
    regimes, on, log_evidence = enumerate_switching(ys)
    posterior = wm.infer(switching, {"y": ys}, Grid(samples=100_000), key=KEY)
    assert posterior.diagnostics["points"] == 3 * 2**4
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-5)
    assert np.bincount(posterior.draws["regime"]) / 100_000 == pytest.approx(regimes, abs=2e-4)
    assert posterior.draws["on"].mean(axis=0) == pytest.approx(on, abs=3e-4)


def test_bounds_can_come_from_arguments_or_depend_on_another_latent():
    def nested(reach):
        top = numpyro.sample("top", dist.Uniform(1, reach).to_event(1))
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Uniform(0, top[0])), 0.1))

    reach = np.array([2.0, 4.0])
    with pytest.raises(ValueError, match="support of 'x' is unbounded or depends on another latent"):
        wm.infer(nested, {"y": 0.5}, Grid(), key=KEY, args=(reach,))
    posterior = wm.infer(nested, {"y": 0.5}, Grid({"top": 16}, bounds={"x": (0, 2)}), key=KEY, args=(reach,))
    # x lies well below every top, where its density is 1 / top.
    assert posterior.log_evidence == pytest.approx(np.log(np.log(2)), abs=1e-3)
    assert posterior.draws["top"].mean(axis=0) == pytest.approx([1 / np.log(2), 2.5], abs=0.02)


@pytest.mark.parametrize("xs", [[0.1, 0.7], [0.1, 0.7, 1.5, 2.0]])
def test_a_rollout_has_the_posterior_of_linear_regression_and_can_be_forecast(xs):
    times = np.arange(len(xs))
    variance = 1 / (1 + times @ times / 0.25)
    mean = variance * times @ xs / 0.25
    posterior = wm.infer(cart, {"x": xs}, Grid(1024, bounds={"speed": (-5, 5)}), key=KEY)
    assert stats.kstest(posterior.draws["speed"], stats.norm(mean, variance**0.5).cdf).statistic < 0.005
    evidence = stats.multivariate_normal(cov=np.outer(times, times) + 0.25 * np.eye(len(xs)))
    assert posterior.log_evidence == pytest.approx(evidence.logpdf(xs), abs=1e-4)
    if len(xs) == 4:
        later = wm.forecast(cart, posterior, 2, samples=2048, key=KEY).records["x"][:, 1]
        assert stats.kstest(later, stats.norm(5 * mean, (25 * variance + 0.25) ** 0.5).cdf).pvalue > 0.01


def test_it_is_calibrated():
    report = wm.calibrate(cart, ["x"], Grid(256, bounds={"speed": (-5, 5)}), trials=100, steps=3, key=KEY)
    assert stats.kstest(report.ranks["speed"], "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Grid(8, bounds={"speed": (-5, 5)}), "too coarse for 'speed'"),
        (Grid(bounds={"speed": (-1, 0.8)}), "'speed' reaches the grid's bounds"),
    ],
)
def test_a_grid_that_does_not_hold_the_posterior_warns(method, message):
    with pytest.warns(UserWarning, match=message):
        wm.infer(cart, {"x": [0.1, 0.7, 1.5]}, method, key=KEY)


def with_prior(prior):
    return lambda: numpyro.sample("y", dist.Normal(jnp.sum(numpyro.sample("x", prior))))


def with_noise():
    x = numpyro.sample("x", dist.Uniform())
    numpyro.sample("y", dist.Normal(x + jax.random.uniform(numpyro.prng_key())))


@pytest.mark.parametrize(
    ("episode", "options", "message"),
    [
        (
            with_prior(dist.Uniform().expand([5])),
            {},
            r"16,777,216 points at most, but this has 10\^9.0 for 'x'",
        ),
        (with_prior(wm.UniformPose((0, 0, 0), (1, 1, 1))), {}, "'x' is of the kind 'pose'"),
        (with_noise, {}, r"neither observed nor among the latents, in 'numpyro.prng_key\(\)'"),
        (with_prior(dist.Uniform()), {"cells": {"z": 4}}, "cells names 'z', which is not a latent"),
        (with_prior(dist.Uniform()), {"bounds": {"x": (1, 0)}}, "a low and then a high"),
        (with_prior(dist.Uniform()), {"bounds": {"x": (2, 3)}}, "no part of its support"),
        (with_prior(dist.Uniform()), {"cells": 0}, "cells must be a whole number"),
    ],
)
def test_what_it_cannot_enumerate_is_refused_by_name(episode, options, message):
    with pytest.raises(ValueError, match=message):
        wm.infer(episode, {"y": 0.0}, Grid(**options), key=KEY)


def test_an_impossible_observation_is_an_error():
    with pytest.raises(ValueError, match="impossible"):
        wm.infer(coin, {"heads": 21}, Grid(), key=KEY)


def test_a_config_can_name_it():
    loaded = load_experiment("collision", ["method=null", "method={name: Grid, bounds: {friction: [0, 1]}}"])
    assert loaded.function.keywords["method"] == Grid(bounds={"friction": (0, 1)})
