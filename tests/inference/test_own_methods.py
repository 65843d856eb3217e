import pickle
import re
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from exact_models import DECAY, PROCESS, SENSOR, drifting, enumerate_switching, kalman, readings, switching
from scipy import stats

import worldmodel as wm
from worldmodel.inference import InferenceError, Problem

KEY = jax.random.key(0)
PAGE = Path(__file__).parents[2] / "docs/writing-a-method.md"


@pytest.fixture(scope="module")
def documented():
    """The methods that the docs define."""
    first, _, second = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    names = {}
    exec(first + second[: second.index("print(")], names)
    return names


def test_the_documented_method_matches_the_kalman_filter_and_its_saved_result_forecasts(documented, tmp_path):
    ys = readings(5)
    ys[2] = np.nan
    mean, covariance, _ = kalman(ys)
    wm.infer(drifting, {"y": ys}, documented["metropolis"], key=KEY).save(tmp_path / "posterior.h5")
    posterior = wm.Posterior.load(tmp_path / "posterior.h5")
    draws = np.stack([posterior.draws["x"][:, -1], posterior.draws["drift"]])
    np.testing.assert_allclose(draws.mean(axis=1), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.015)
    assert repr(posterior).startswith("Posterior from metropolis, 1000 draws")
    assert 0.1 < posterior.diagnostics["acceptance"] < 0.6

    mean, covariance, _ = kalman([*ys, np.nan, np.nan])
    ahead = wm.forecast(drifting, posterior, 2, samples=1000, key=KEY).records["x"][:, 1]
    np.testing.assert_allclose([ahead.mean(), ahead.std()], [mean[0], covariance[0, 0] ** 0.5], atol=0.09)


def test_discrete_sites_and_the_evidence(documented):
    ys = np.array([1.2, 0.8, -0.3, 1.0])
    regimes, _, log_evidence = enumerate_switching(ys)
    posterior = wm.infer(switching, {"y": ys}, documented["importance_sampling"], key=KEY)
    np.testing.assert_allclose(np.bincount(posterior.draws["regime"]) / 1000, regimes, atol=0.05)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.03)


def test_the_densities_up_to_each_step_are_exact():
    ys = readings(4)
    problem = Problem.of(drifting, {"y": ys})
    latents = problem.sample_prior(KEY)
    x, drift = np.asarray(latents["x"]), float(latents["drift"])
    prior = stats.norm.logpdf(drift) + stats.norm(DECAY * np.r_[0, x[:-1]] + drift, PROCESS).logpdf(x).sum()
    assert jax.jit(Problem.log_prior)(problem, latents) == pytest.approx(prior, rel=1e-5)
    expected = np.r_[0, stats.norm(x, SENSOR).logpdf(ys).cumsum()]
    traced = jax.vmap(partial(problem.log_likelihood, latents))(jnp.arange(5))
    np.testing.assert_allclose(traced, expected, rtol=1e-5)
    np.testing.assert_allclose(
        [problem.log_likelihood(latents, n) for n in (0, 2)], expected[[0, 2]], rtol=1e-5
    )
    np.testing.assert_allclose(
        jax.grad(problem.log_likelihood)(latents)["x"], (ys - x) / SENSOR**2, rtol=1e-4
    )


def test_a_gap_that_later_steps_read_needs_a_key_and_is_then_integrated_out(documented):
    def walk():
        drift = numpyro.sample("drift", dist.Normal())
        wm.rollout(lambda y, t: numpyro.sample("y", dist.Normal(y + drift, 1)), 0.0, 2)

    observed = {"y": [np.nan, 3.0]}
    problem = Problem.of(walk, observed)
    assert problem.log_prior({"drift": 0.0}) == pytest.approx(stats.norm.logpdf(0))
    with pytest.raises(ValueError, match="Give it key="):
        jax.jit(problem.log_likelihood)({"drift": 0.0})
    posterior = wm.infer(walk, observed, documented["importance_sampling"], key=KEY)
    assert posterior.log_evidence == pytest.approx(stats.norm(0, 6**0.5).logpdf(3), abs=0.03)
    assert posterior.draws["drift"].mean() == pytest.approx(1, abs=0.06)


def test_a_value_outside_its_support_has_no_density():
    def model():
        numpyro.sample(
            "y", dist.Normal(jnp.sqrt(numpyro.sample("x", dist.Uniform())), 1, validate_args=False)
        )

    problem = Problem.of(model, {"y": 0.0})
    assert jax.jit(problem.log_prior)({"x": -1.0}) == jax.jit(problem.log_likelihood)({"x": -1.0}) == -np.inf


@pytest.mark.parametrize(
    ("latents", "steps", "message"),
    [
        ({"drift": 0.0}, None, "no value for 'x'"),
        ({"drift": np.zeros(5), "x": np.zeros((5, 2))}, None, "use jax.vmap"),
        ({"drift": 0.0, "x": np.zeros(2)}, 3, "from 0 to 2, not 3"),
    ],
)
def test_wrong_arguments_to_a_density_are_refused(latents, steps, message):
    with pytest.raises(ValueError, match=message):
        Problem.of(drifting, {"y": [0, 1]}).log_likelihood(latents, steps)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"drift": np.zeros(3)}, r"must return Posterior\(draws\), not a dict"),
        (wm.Posterior({"drif": np.zeros(3)}), "Did you mean 'drift'"),
        (wm.Posterior({"x": np.zeros((3, 12))}), r"3 draws have shape \(3, 2\)"),
        (wm.Posterior({"drift": np.zeros(3)}, steps=1), "1 steps, but 2 were observed"),
    ],
)
def test_a_result_that_does_not_fit_the_problem_is_refused(result, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wm.infer(drifting, {"y": [0, 1]}, lambda problem, key: result, key=KEY)


def test_infer_raises_a_methods_warnings_and_its_own():
    def stuck(problem, key, value):
        return wm.Posterior({"drift": [0, value]}, diagnostics={"warnings": ["It is stuck."]})

    with pytest.warns(UserWarning, match="stuck|not finite") as caught:
        posterior = wm.infer(drifting, {"y": [0, 1]}, partial(stuck, value=np.nan), key=KEY)
    assert len(caught) == 2
    assert (posterior.diagnostics["method"], posterior.steps) == ("stuck", 2)


def test_an_inference_error_survives_pickling():
    error = pickle.loads(pickle.dumps(InferenceError("they disagree", wm.Posterior({"x": jnp.arange(3)}))))
    assert str(error) == "they disagree"
    assert error.posterior.draws["x"].tolist() == [0, 1, 2]
