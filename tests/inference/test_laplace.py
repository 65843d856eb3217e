"""Laplace is exact for linear Gaussian models, needs no gradient of a simulation, and says when it is wrong."""

import exact_models as exact
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import worldmodel as wm

KEY = jax.random.key(0)
TIMES = np.arange(6, dtype=np.float32)


def test_a_state_space_model_with_a_gap_gives_the_kalman_filter():
    ys = exact.readings(5)
    ys[2] = np.nan
    mean, covariance, log_evidence = exact.kalman(ys)
    posterior = wm.infer(exact.drifting, {"y": ys}, wm.Laplace(8001), key=KEY)
    draws = np.stack([posterior.draws["x"][:, -1], posterior.draws["drift"]])
    np.testing.assert_allclose(np.median(draws, axis=1), mean, atol=1e-3)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.01)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=1e-3)


def test_a_plate_costs_no_more_runs_and_robust_allows_for_correlated_errors():
    calls = []

    def line(slope, offsets):
        calls.append(1)
        return offsets + slope * TIMES[:, None]

    simulator = wm.host_function(line, jax.ShapeDtypeStruct((6, 200), float))

    def lines():
        slope = numpyro.sample("slope", dist.Normal())
        with numpyro.plate("lines", 200):
            offsets = numpyro.sample("offset", dist.Normal(0, 10))
            with numpyro.plate("times", 6):
                numpyro.sample("y", dist.Normal(simulator(slope, offsets), 0.1))

    # Each line really has a slope of its own, so the mean slope is known only to their standard error.
    rng = np.random.default_rng(0)
    slopes = rng.normal(0.5, 0.2, 200)
    y = rng.normal(rng.normal(size=200) + slopes * TIMES[:, None], 0.1)
    with pytest.warns(UserWarning, match="does not explain the data"):
        plain, robust = (
            wm.infer(lines, {"y": y}, wm.Laplace(robust=each), key=KEY) for each in (False, True)
        )
    assert len(calls) < 200
    fitted = np.polyfit(TIMES, y, 1)[0]
    assert np.median(plain.draws["slope"]) == pytest.approx(fitted.mean(), abs=2e-4)
    assert plain.draws["slope"].std() == pytest.approx(0.1 / np.sqrt(y.size * TIMES.var()), rel=0.1)
    assert robust.draws["slope"].std() == pytest.approx(stats.sem(fitted), rel=0.1)


def test_a_frequency_and_its_noise_are_found_from_far_away_in_spite_of_outliers():
    def swing():
        frequency = numpyro.sample("frequency", dist.LogNormal(0, 0.5))
        noise = numpyro.sample("noise", dist.LogNormal(-2, 2))

        def step(carry, t):
            numpyro.sample("angle", dist.StudentT(3, jnp.cos(frequency * t / 40), noise))

        wm.rollout(step, None, 400)

    angles = np.cos(1.9 * np.arange(400) / 40) + 0.01 * np.random.default_rng(0).standard_t(3, 400)
    angles[::50] = 5
    found = wm.infer(swing, {"angle": angles}, wm.Laplace(), key=KEY).summary()
    assert found["frequency"]["50%"] == pytest.approx(1.9, abs=3 * found["frequency"]["sd"])
    information = 4 / 6 * np.sum((np.arange(400) / 40 * np.sin(1.9 * np.arange(400) / 40) / 0.01) ** 2)
    assert found["frequency"]["sd"] == pytest.approx(information**-0.5, rel=0.25)
    assert found["noise"]["50%"] == pytest.approx(0.01, rel=0.2)


def test_other_likelihoods_are_differentiated():
    def counts():
        numpyro.sample("count", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))))

    logs = np.log(wm.infer(counts, {"count": 48}, wm.Laplace(), key=KEY).draws["rate"])
    assert (np.median(logs), logs.std()) == pytest.approx((np.log(50 / 2), 50**-0.5), abs=0.01)


def product():
    first, second = (numpyro.sample(name, dist.Normal(1, 0.3)) for name in ("first", "second"))
    numpyro.sample("y", dist.Normal(first * second, 1e-3))


def test_a_curved_ridge_is_followed_and_reported():
    with pytest.warns(UserWarning, match="posterior is curved"):
        draws = wm.infer(product, {"y": 2.25}, wm.Laplace(), key=KEY).draws
    assert [np.median(each) for each in draws.values()] == pytest.approx([1.5, 1.5], abs=0.05)


def test_stopping_short_is_reported():
    with pytest.warns(UserWarning) as caught:  # noqa: PT030
        wm.infer(product, {"y": 9.0}, wm.Laplace(iterations=1), key=KEY)
    assert "below the peak" in str(caught[0].message)


def discrete():
    numpyro.sample("y", dist.Normal(numpyro.sample("heads", dist.Bernoulli(0.5))))


def noisy():
    mean = numpyro.sample("mean", dist.Normal()) + jax.random.normal(numpyro.prng_key())
    numpyro.sample("y", dist.Normal(mean))


def tails():
    numpyro.sample("y", dist.StudentT(numpyro.sample("df", dist.LogNormal())))


@pytest.mark.parametrize(
    ("model", "cause"), [(discrete, "discrete site 'heads'"), (noisy, "not among the latents"), (tails, "df")]
)
def test_what_it_cannot_do_is_refused(model, cause):
    with pytest.raises(ValueError, match=cause):
        wm.infer(model, {"y": 1.0}, wm.Laplace(), key=KEY)
