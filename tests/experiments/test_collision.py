import io

import jax
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._app.config.experiments import load_experiment
from worldmodel_experiments.collision import reliability

pytestmark = pytest.mark.optimized


@jax.jit
def resampled(problem, key, particles=2048):
    latents = jax.vmap(problem.sample_prior)(jax.random.split(key, particles))
    chosen = jax.random.categorical(key, jax.vmap(problem.log_likelihood)(latents), shape=(64,))
    return {name: values[chosen] for name, values in latents.items()}


def importance_sampling(problem, key):
    """Two very noisy frames say little enough for it, and it compiles far sooner than SMC."""
    return wm.Posterior(resampled(problem, key))


def test_forecasts_beat_both_baselines():
    small = "parameters={episodes: 16, watch: 2, futures: 32, depth_noise: 0.15}"
    with load_experiment("collision", [small]).episode() as experiment:
        result = experiment(method=importance_sampling)
    metrics = result.metrics
    assert metrics["brier"] < min(metrics["brier_best_estimate"], metrics["brier_constant_velocity"])
    assert metrics["uncertain_share"] > 0.15
    table = np.genfromtxt(io.StringIO(result.files["forecasts.csv"]), delimiter=",", names=True)
    assert np.mean((table["probability"] - table["touched"]) ** 2) == pytest.approx(metrics["brier"])


def test_the_reliability_of_a_case_worked_by_hand():
    bins = reliability(np.array([0.05, 0.05, 0.75, 0.75]), np.array([False, False, True, False]))
    assert bins == pytest.approx(np.array([(2, 2), (0.05, 0.75), (0, 0.5)]))


def test_it_needs_two_bodies(refusal):
    assert "two bodies, not 1" in refusal("collision", "bodies.ball=null")
