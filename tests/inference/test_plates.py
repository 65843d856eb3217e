"""Rollouts inside a plate: recordings that share parameters, of different lengths and at irregular times."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from exact_models import DECAY, PROCESS, SENSOR, drifting
from numpyro import handlers
from numpyro.infer.util import log_density
from scipy import stats

import worldmodel as wm

KEY = jax.random.key(0)
NAN = np.nan

# As many steps as recordings, so that a mix-up of the two axes changes no shape.
YS = np.array([[0.9, 0.2, 1.5], [1.4, 1.1, NAN], [2.6, NAN, NAN]], np.float32)
SEEN = ~np.isnan(YS)


def walks(count=3, mask=True, subsample_size=None):
    drift = numpyro.sample("drift", dist.Normal(0, 1))

    def step(x, t):
        x = numpyro.sample("x", dist.Normal(DECAY * x + drift, PROCESS))
        numpyro.sample("y", dist.Normal(x, SENSOR))
        return x

    with numpyro.plate("recordings", count, subsample_size) as chosen, handlers.mask(mask=mask):
        wm.rollout(step, jnp.zeros(len(chosen)), 3)


def exact(ys):
    """The mean and deviation of the drift and then of each x, and the log evidence. All are jointly normal."""
    steps, count = ys.shape
    decay = np.kron(np.tril(DECAY ** np.subtract.outer(np.arange(steps), np.arange(steps))), np.eye(count))
    root = np.block([[1, np.zeros(ys.size)], [decay.sum(axis=1, keepdims=True), PROCESS * decay]])
    prior, seen = root @ root.T, 1 + np.flatnonzero(~np.isnan(ys))
    readings, values = prior[np.ix_(seen, seen)] + SENSOR**2 * np.eye(len(seen)), ys.ravel()[seen - 1]
    gain = prior[:, seen] @ np.linalg.inv(readings)
    evidence = stats.multivariate_normal(cov=readings).logpdf(values)
    return gain @ values, np.diag(prior - gain @ prior[seen]) ** 0.5, evidence


def assert_near(draws, mean, deviation):
    np.testing.assert_allclose((draws.mean(axis=0) - mean) / deviation, 0, atol=0.15)
    np.testing.assert_allclose(draws.std(axis=0), deviation, rtol=0.15)


@pytest.mark.parametrize(
    ("method", "masked"),
    [(wm.SMC(), False), (wm.SMC(), True), (wm.NUTS(750, warmup=300, chains=2), True), (wm.SVI(), False)],
    ids=["SMC-NaN", "SMC-mask", "NUTS-mask", "SVI-NaN"],
)
def test_recordings_of_different_lengths_share_a_parameter(method, masked):
    ys, args = (np.nan_to_num(YS, nan=50), (3, SEEN)) if masked else (YS, (3, True, 2))
    posterior = wm.infer(walks, {"y": ys}, method, key=KEY, args=args)
    assert posterior.steps == 3  # so it was taken apart
    mean, deviation, evidence = exact(YS)
    assert_near(
        np.column_stack([posterior.draws["drift"], posterior.draws["x"].reshape(-1, 9)]), mean, deviation
    )
    if not isinstance(method, wm.NUTS):
        assert posterior.log_evidence == pytest.approx(evidence, abs=0.3)

    futures = wm.forecast(walks, posterior, 2, samples=2048, key=KEY, args=args)
    mean, deviation, _ = exact(np.vstack([YS, np.full((2, 3), NAN)]))
    assert_near(futures.records["x"].reshape(-1, 6), mean[-6:], deviation[-6:])


def test_a_filter_takes_a_frame_of_every_recording():
    live = wm.SMC().start(walks, key=KEY)
    for row in YS[:2]:
        live.update({"y": row})
    mean, deviation, _ = exact(YS[:2])
    assert_near(live.posterior().draws["drift"], mean[0], deviation[0])


def test_many_recordings_are_not_taken_for_an_image():
    problem = wm.inference.Problem.of(walks, {"y": np.zeros((2, 300))}, (300,))
    assert jax.eval_shape(problem.sample_prior, KEY)["x"].shape == (2, 300)


def test_each_recording_draws_its_own_noise():
    x = wm.simulate(walks, jax.random.split(KEY, 4000))["x"]
    assert x.shape == (4000, 3, 3)
    np.testing.assert_allclose(np.cov(x[:, 0].T), 1 + PROCESS**2 * np.eye(3), atol=0.08)


def test_numpyros_density_is_the_sum_over_masked_recordings():
    x = np.linspace(0, 2, 9, dtype=np.float32).reshape(3, 3)
    found, trace = log_density(handlers.condition(walks, {"y": YS}), (3, SEEN), {}, {"drift": 0.5, "x": x})
    moves = stats.norm(DECAY * np.vstack([np.zeros(3), x[:-1]]) + 0.5, PROCESS).logpdf(x)
    readings = stats.norm(x, SENSOR).logpdf(YS)
    assert found == pytest.approx(stats.norm.logpdf(0.5) + (moves + readings)[SEEN].sum(), rel=1e-5)
    assert [(frame.name, frame.dim) for frame in trace["y"]["cond_indep_stack"]] == [("recordings", -1)]


def test_plates_inside_and_around_a_step_nest_and_a_subsample_is_scaled_once():
    def model():
        def step(carry, t):
            with numpyro.plate("sensors", 5):
                numpyro.sample("y", dist.Normal(), obs=numpyro.subsample(jnp.ones((5, 6)), event_dim=0))

        with numpyro.plate("recordings", 6, subsample_size=2):
            wm.rollout(step, None, 4)

    found, trace = log_density(handlers.seed(model, KEY), (), {}, {})
    assert trace["y"]["value"].shape == (4, 5, 2)
    assert found == pytest.approx(4 * 5 * 6 * stats.norm.logpdf(1), rel=1e-5)


def test_a_mask_with_the_wrong_number_of_rows_is_refused():
    with pytest.raises(ValueError, match="mask around the rollout has 2 rows for the site 'x'"):
        wm.simulate(walks, KEY[None], args=(3, SEEN[:2]))


def test_a_forecast_does_not_repeat_the_rows_that_an_episode_is_conditioned_on():
    model = handlers.condition(drifting, {"y": np.full(3, 9.0)})
    posterior = wm.Posterior({"drift": np.zeros(1, np.float32), "x": np.zeros((1, 3), np.float32)}, steps=3)
    records = wm.forecast(model, posterior, 2, samples=1024, key=KEY, args=(3,)).records
    assert_near(records["y"][:, 0], 0, np.hypot(PROCESS, SENSOR))


WORLD = wm.World([wm.Body.box("box", size=(0.2, 0.2, 0.1))], dt=0.1)
SPEEDS = np.array([1.5, 2.5], np.float32)
TIMES = np.array([[0, 0], [0.1, 0.02], [0.13, 0.12], [0.22, 0.12], [0.3, 0.19]], np.float32)


def slides(intervals):
    friction = numpyro.sample("friction", dist.Uniform(0.1, 0.45))

    def start(speed):
        pose = wm.pose.make(jnp.array([[0, 0, 0.05]]))
        return WORLD.scene(pose, friction=friction, velocity={"box": jnp.array([speed, 0, 0])})

    def step(scenes, t):
        numpyro.sample("x", dist.Normal(scenes.position[:, 0, 0], 0.01))
        return jax.vmap(lambda scene, dt: WORLD.step(scene, dt=dt))(scenes, intervals[t])

    with numpyro.plate("recordings", 2):
        wm.rollout(step, jax.vmap(start)(SPEEDS), 5)


def test_boxes_seen_at_irregular_times_slide_as_coulomb_says_forwards_and_backwards():
    def distance(friction, times):
        return SPEEDS * times - friction * 9.81 * times**2 / 2

    args = (np.diff(TIMES, axis=0, append=TIMES[-1:]),)
    record = wm.unstack(wm.simulate(slides, KEY[None], args))[0]
    box = record["scene"]["box"]
    np.testing.assert_allclose(box["position"][..., 0], distance(record["friction"], TIMES), atol=2e-4)
    assert box["friction"].shape == (2,)

    xs = distance(0.3, TIMES)
    xs[3:, 1] = NAN
    posterior = wm.infer(slides, {"x": xs}, wm.SMC(512), key=KEY, args=args)
    assert_near(posterior.draws["friction"], 0.3, 0.01 / np.linalg.norm(9.81 * TIMES[~np.isnan(xs)] ** 2 / 2))
    future = wm.forecast(slides, posterior, 1, key=KEY, args=args).records["scene"]["box"]["position"]
    np.testing.assert_allclose(future[:, 0, :, 0].mean(axis=0), distance(0.3, TIMES[-1]), atol=2e-3)


def test_a_part_of_a_step_is_right_at_every_length():
    dts = jnp.array([0, 1e-7, 2e-6, 1e-4, 0.03, 0.1, -0.01, 0.11, NAN])
    step = jax.jit(jax.vmap(lambda scene, dt: WORLD.step(scene, dt=dt), (None, 0)))
    falling, sliding = (
        step(WORLD.scene(wm.pose.make(jnp.array([[0, 0, z]])), friction=0.3, velocity=[[2, 0, 0]]), dts)
        for z in (1, 0.05)
    )
    np.testing.assert_allclose(falling.position[:6, 0, 2], 1 - 9.81 * dts[:6] ** 2 / 2, atol=2e-6)
    np.testing.assert_allclose(sliding.velocity[:6, 0, 0], 2 - 0.3 * 9.81 * dts[:6], atol=1e-3)
    np.testing.assert_allclose(sliding.velocity[:6, 0, 2], 0, atol=1e-3)
    assert np.isnan(falling.pose[6:]).all()


def test_an_interval_that_cannot_be_stepped_is_refused():
    scene = WORLD.scene(wm.pose.make(jnp.zeros((1, 3))))
    with pytest.raises(ValueError, match=r"dt is 0\.2, but must be from 0 to the world's dt of 0\.1"):
        WORLD.step(scene, dt=0.2)
    with pytest.raises(ValueError, match="only with physics='impulse', not 'spring'"):
        wm.World(WORLD.bodies, physics="spring").step(scene, dt=0.01)


def test_calibrate_simulates_all_of_a_subsampled_plate():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("readings", 40, subsample_size=5):
            numpyro.sample("y", dist.Normal(mean, 1))

    report = wm.calibrate(model, ["y"], wm.SMC(512), trials=3, key=jax.random.key(0))
    np.testing.assert_allclose(np.median(report.widths["mean"]), 3.29 / np.sqrt(41), rtol=0.15)
