"""Every method, against the Kalman filter, enumeration and conjugate posteriors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from exact_models import DECAY, PROCESS, SENSOR, drifting, enumerate_switching, kalman, readings, switching
from numpyro import handlers
from scipy import special, stats

import worldmodel as wm

KEY = jax.random.key(0)
YS = readings(10)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def assert_is_kalmans(posterior, ys, tolerance=0.12):
    """Means within `tolerance` deviations, and deviations within that share."""
    mean, covariance, _ = kalman(ys)
    draws, spread = (
        np.stack([posterior.draws["x"][:, -1], posterior.draws["drift"]]),
        np.sqrt(np.diag(covariance)),
    )
    np.testing.assert_allclose((draws.mean(axis=1) - mean) / spread, 0, atol=tolerance)
    np.testing.assert_allclose(draws.std(axis=1), spread, rtol=tolerance)


@pytest.mark.parametrize(
    ("method", "gaps"),
    [(wm.SMC(), []), (wm.SMC(), [3, 4, 9]), (wm.NUTS(), [3, 4, 9]), (wm.SVI(), []), (wm.SVI(), [3, 4, 9])],
    ids=["SMC", "SMC-gaps", "NUTS-gaps", "SVI", "SVI-gaps"],
)
def test_the_first_frames_give_the_kalman_filters_answer(method, gaps):
    ys = np.where(np.isin(np.arange(10), gaps), np.nan, YS)
    posterior = wm.infer(drifting, {"y": ys}, method, key=KEY)
    assert posterior.draws["x"].shape[1:] == (10,)
    assert_is_kalmans(posterior, ys)
    if not isinstance(method, wm.NUTS):
        assert posterior.log_evidence == pytest.approx(kalman(ys)[2], abs=0.3)

    futures = wm.forecast(drifting, posterior, steps=3, samples=2048, key=KEY)
    mean, covariance, _ = kalman([*ys, np.nan, np.nan, np.nan])
    assert futures.records["x"][:, -1].mean() == pytest.approx(mean[0], abs=0.12)
    assert futures.records["x"][:, -1].var() == pytest.approx(covariance[0, 0], rel=0.15)


def test_the_log_evidence_is_unbiased():
    found = [wm.infer(drifting, {"y": YS}, key=jax.random.key(seed)).log_evidence for seed in range(8)]
    assert np.mean(found) == pytest.approx(kalman(YS)[2], abs=0.12)


def test_a_filter_fed_frame_by_frame_is_right_at_each():
    tracker = wm.SMC().start(drifting, key=KEY)
    ys = np.append(YS[:5], np.nan)
    for t, y in enumerate(ys):
        tracker.update({} if np.isnan(y) else {"y": y})
        assert_is_kalmans(tracker.posterior(), ys[: t + 1], 0.15)


def test_a_fixed_lag_keeps_a_static_parameter_alive_over_a_long_run():
    ys = readings(80)
    posterior = wm.infer(drifting, {"y": ys}, wm.SMC(lag=4), key=KEY, args=(80,))
    assert posterior.draws["x"].shape == (1024, 80)
    assert posterior.diagnostics["distinct"] > 500
    assert_is_kalmans(posterior, ys, 0.5)


def test_a_filter_without_moves_says_that_it_collapsed():
    def sharp():
        def step(carry, t):
            numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 0.01))
            return carry

        wm.rollout(step, None, 3)

    with pytest.warns(UserWarning, match="SMC collapsed"):
        wm.infer(sharp, {"y": np.zeros(3)}, wm.SMC(moves=0, lag=1), key=KEY)


def test_proposals_change_the_effort_and_not_the_answer():
    def near_the_data(observed):
        numpyro.sample("drift", dist.Normal((1 - DECAY) * observed["y"].mean(), 0.7))

    def at_the_reading(x, row):
        numpyro.sample("x", dist.Normal(row["y"], 1.2 * SENSOR))

    posterior = wm.infer(
        drifting, {"y": YS}, wm.SMC(proposal=near_the_data, step_proposal=at_the_reading), key=KEY
    )
    assert_is_kalmans(posterior, YS)
    assert posterior.log_evidence == pytest.approx(kalman(YS)[2], abs=0.3)


def test_a_discrete_model_matches_enumeration():
    ys = np.array([0.9, 1.4, -0.2, 0.8, 1.1, -1.3], np.float32)
    regimes, on, log_evidence = enumerate_switching(ys)
    posterior = wm.infer(switching, {"y": ys}, wm.SMC(8192), key=KEY)
    np.testing.assert_allclose(np.bincount(posterior.draws["regime"]) / 8192, regimes, atol=0.025)
    np.testing.assert_allclose(posterior.draws["on"].mean(axis=0), on, atol=0.025)
    assert posterior.log_evidence == pytest.approx(log_evidence, abs=0.08)


COUNTS = np.array([12, 3, 25])


def conjugate():
    """A simplex, a positive number, and a value whose support depends on another."""
    numpyro.sample("counts", dist.Multinomial(40, numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))))
    numpyro.sample("arrivals", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))))
    numpyro.sample("part", dist.Uniform(0, numpyro.sample("length", dist.Uniform(1, 3))))


@pytest.mark.parametrize("method", [wm.SMC(), wm.NUTS(1000)], ids=["SMC", "NUTS"])
@jax.numpy_rank_promotion("allow")  # the multinomial needs it
def test_constrained_sites_match_their_conjugate_posteriors(method):
    posterior = wm.infer(conjugate, {"counts": COUNTS, "arrivals": 9}, method, key=KEY)
    found = posterior.summary()
    np.testing.assert_allclose(found["shares"]["mean"], (COUNTS + 1) / 43, atol=0.005)
    np.testing.assert_allclose([found["rate"]["mean"], found["rate"]["sd"]], (5.5, 11**0.5 / 2), rtol=0.05)
    np.testing.assert_allclose([found["length"]["mean"], found["part"]["mean"]], (2, 1), atol=0.04)
    if isinstance(method, wm.SMC):
        exact = -np.log(special.comb(42, 2)) + stats.nbinom(2, 0.5).logpmf(9)
        assert posterior.log_evidence == pytest.approx(exact, abs=0.1)


SEEN_POSE = np.array([0.05, 0.5, 0.2, 0.5, -0.5, 0.5, 0.5], np.float32)


def placed():
    pose = numpyro.sample("pose", wm.UniformPose((0, 0, 0.2), (1, 1, 0.2)))
    numpyro.sample("seen", wm.NormalPose(pose, 0.1, 0.4))


@pytest.mark.parametrize("method", [wm.SMC(), wm.NUTS(1000)], ids=["SMC", "NUTS"])
def test_a_pose_under_a_uniform_prior_follows_its_noise(method):
    posterior = wm.infer(placed, {"seen": SEEN_POSE}, method, key=KEY)
    draws = posterior.draws["pose"]
    assert draws[:, 0].mean() == pytest.approx(stats.truncnorm(-0.5, 9.5, 0.05, 0.1).mean(), abs=0.006)
    assert (draws[:, 2] == np.float32(0.2)).all()
    expected = wm.NormalPose(SEEN_POSE, 0.1, 0.4).sample(KEY, (20_000,))
    found, wanted = (wm.pose.angle_between(poses[:, 3:], SEEN_POSE[3:]) for poses in (draws, expected))
    np.testing.assert_allclose(
        np.quantile(found, (0.1, 0.5, 0.9)), np.quantile(wanted, (0.1, 0.5, 0.9)), rtol=0.06
    )
    assert abs(posterior.summary()["pose"]["mean"][3:] @ SEEN_POSE[3:]) > 0.999


def test_the_unconstrained_form_of_a_pose_has_a_normalised_density():
    """SVI's evidence is an integral over that form, radial density and all."""
    inside = stats.norm(SEEN_POSE[0], 0.1).sf(0) * stats.norm(0, 0.1).pdf(0) / (2 * np.pi**2)
    posterior = wm.infer(placed, {"seen": SEEN_POSE}, wm.SVI(samples=8192), key=KEY)
    # One normal distribution covers q or -q, which is half of the sphere.
    assert posterior.log_evidence == pytest.approx(np.log(inside / 2), abs=0.15)


def test_a_site_after_the_rollout_can_be_observed():
    def summed():
        numpyro.sample("last", dist.Normal(drifting(3), SENSOR))

    posterior = wm.infer(summed, {"y": YS[:1], "last": YS[2]}, key=KEY)
    ys = [YS[0], np.nan, YS[2]]
    assert_is_kalmans(posterior, ys)
    assert posterior.log_evidence == pytest.approx(kalman(ys)[2], abs=0.2)


def test_an_episodes_own_handlers_are_obeyed():
    conditioned = wm.infer(handlers.condition(drifting, {"y": YS}), {}, key=KEY, args=(10,))
    assert_is_kalmans(conditioned, YS)
    scoped = wm.infer(handlers.scope(drifting, "a"), {"a/y": YS[:3]}, key=KEY, args=(3,))
    assert scoped.draws["a/drift"].mean() == pytest.approx(kalman(YS[:3])[0][1], abs=0.05)


def test_interventions_change_the_future_and_not_the_past():
    posterior = wm.infer(drifting, {"y": YS}, key=KEY)
    now = kalman(YS)[0][0]
    pushed = wm.forecast(drifting, posterior, 2, samples=1024, do={"drift": 5.0}, key=KEY)
    assert pushed.records["x"][:, 0].mean() == pytest.approx(DECAY * now + 5, abs=0.08)
    assert pushed.probability(lambda future: future["x"][1] > 5) == 1

    held = wm.forecast(drifting, posterior, 2, samples=1024, do={"x": np.array([-9.0])}, key=KEY).records
    assert (held["x"][:, 0] == -9).all()
    assert np.std(held["x"][:, 1] + 9 * DECAY - held["drift"]) == pytest.approx(PROCESS, rel=0.1)


def test_calibration_passes_a_right_model_and_fails_a_wrong_one():
    def measured(noise=0.3):
        value = numpyro.sample("value", dist.Normal(numpyro.sample("sign", dist.Bernoulli(0.5)), 1))
        numpyro.sample("y", dist.Normal(value, noise))

    options = {"method": wm.SMC(512), "trials": 200, "key": KEY}
    right = wm.calibrate(measured, ["y"], **options)
    assert right.coverage() == pytest.approx({"value": 0.9, "sign": 0.9}, abs=0.06)
    assert "not uniform" not in repr(right)
    wrong = wm.calibrate(measured, ["y"], truth=lambda: measured(0.8), **options)
    assert wrong.coverage()["value"] < 0.6
    assert "not uniform" in repr(wrong)
