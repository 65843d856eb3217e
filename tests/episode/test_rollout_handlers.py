"""NumPyro's handlers and samplers, on a chain whose moments and density are known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from numpyro.infer.util import log_density
from scipy import stats

import worldmodel as wm

KEY = jax.random.key(0)


def chain(steps=10):
    return wm.rollout(lambda x, t: numpyro.sample("x", dist.Normal(0.5 * x, 1)), 0.0, steps)


def chain_density(x):
    return stats.norm(0.5 * np.append(0, x[:-1])).logpdf(x).sum()


def sites(model, *args):
    return handlers.trace(handlers.seed(model, KEY)).get_trace(*args)


def test_each_step_draws_fresh_noise_and_keys_repeat():
    keys = jax.random.split(KEY, 10_000)
    with jax.checking_leaks():
        first, second = (wm.simulate(chain, keys)["x"] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert first[:, 9].var() == pytest.approx(4 / 3, rel=0.04)
    assert np.corrcoef(first[:, 8], first[:, 9])[0, 1] == pytest.approx(0.5, abs=0.03)


def test_plain_vmap_and_a_longer_loop_give_the_same_draws():
    keys = jax.random.split(KEY, 4)
    simulated = wm.simulate(chain, keys)["x"]
    np.testing.assert_allclose(
        jax.vmap(lambda key: handlers.seed(chain, key)())(keys), simulated[:, -1], atol=1e-6
    )
    np.testing.assert_allclose(wm.simulate(chain, keys, args=(12,))["x"][:, :10], simulated, atol=1e-6)


@pytest.mark.parametrize("rows", [10, 4])
def test_only_the_observed_rows_are_scored(rows):
    x = np.linspace(-1, 2, rows, dtype=np.float32)
    conditioned = handlers.condition(chain, {"x": x})
    for model in (conditioned, handlers.seed(conditioned, KEY)):
        density, trace = log_density(model, (), {}, {})
        assert density == pytest.approx(chain_density(x), rel=1e-5)
        np.testing.assert_array_equal(trace["x"]["value"][:rows], x)


def test_a_scoped_name_is_conditioned():
    x = np.ones(10, np.float32)
    model = handlers.condition(handlers.scope(chain, "left"), {"left/x": x})
    assert log_density(model, (), {}, {})[0] == pytest.approx(chain_density(x), rel=1e-5)


@pytest.mark.parametrize(("push", "total"), [(2.0, 6), (np.array([1.0, 2.0, 4.0]), 7)])
def test_do_intervenes(push, total):
    def model():
        return wm.rollout(lambda x, t: x + numpyro.sample("push", dist.Normal()), 0.0, 3)

    assert handlers.seed(handlers.do(model, {"push": push}), KEY)() == total


def test_plates_and_scales_inside_a_step_and_replay_around_it():
    def model():
        def step(carry, t):
            with numpyro.plate("n", 3), handlers.scale(scale=2.0):
                numpyro.sample("x", dist.Normal(t, 1))

        wm.rollout(step, None, 4)

    drawn = sites(model)
    density, replayed = log_density(handlers.replay(model, drawn), (), {}, {})
    np.testing.assert_array_equal(replayed["x"]["value"], drawn["x"]["value"])
    assert density == pytest.approx(
        2 * stats.norm(np.arange(4)[:, None]).logpdf(drawn["x"]["value"]).sum(), rel=1e-5
    )
    assert drawn["x"]["fn"].sample(KEY, (5,)).shape == (5, 4, 3)


def counts(seen=None):
    def step(carry, t):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("count", dist.Poisson(rate), obs=None if seen is None else seen[t])

    wm.rollout(step, None, 3)


@jax.numpy_rank_promotion("allow")  # the guide needs it
def test_numpyros_own_samplers_find_a_conjugate_posterior():
    seen = jnp.array([0, 3, 8])
    exact = (2 + np.asarray(seen)) / 2
    mcmc = MCMC(NUTS(counts), num_warmup=300, num_samples=1500, progress_bar=False)
    mcmc.run(KEY, seen)
    np.testing.assert_allclose(mcmc.get_samples()["rate"].mean(axis=0), exact, rtol=0.08)
    np.testing.assert_allclose(
        Predictive(counts, mcmc.get_samples())(KEY)["count"].mean(axis=0), exact, rtol=0.12
    )

    guide = AutoNormal(counts)
    fit = SVI(counts, guide, numpyro.optim.Adam(0.01), Trace_ELBO(16)).run(
        KEY, 1000, seen, progress_bar=False
    )
    draws = guide.sample_posterior(KEY, fit.params, sample_shape=(4000,))
    np.testing.assert_allclose(draws["rate"].mean(axis=0), exact, rtol=0.1)


def test_a_parameter_inside_a_step_is_one_value():
    def model():
        return wm.rollout(lambda x, t: x + numpyro.param("speed", 1.0), 0.0, 3)

    assert sites(model)["speed"]["value"] == 1
    assert handlers.substitute(model, {"speed": 5.0})() == 15


@pytest.mark.parametrize("shape", [(11,), (4, 2)])
def test_values_of_the_wrong_shape_are_refused(shape):
    with pytest.raises(ValueError, match=r"values given for 'x' have shape .* 1 to 10 rows of shape \(\)"):
        sites(handlers.condition(chain, {"x": np.zeros(shape)}))
