"""SMC's open parts, its checks on itself, and its filter."""

import _thread
import signal
import warnings
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel.inference import InferenceError, Problem, smc
from worldmodel.inference.smc._assimilation import Assimilation, Plan

KEY = jax.random.key(0)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def weighing():
    mass = numpyro.sample("mass", dist.Normal())

    def step(carry, t):
        numpyro.deterministic("t", t)
        numpyro.sample("reading", dist.Normal(mass, 0.3))
        return carry

    wm.rollout(step, None, 2)


def test_init_and_step_run_under_jit_and_vmap():
    method, readings = wm.SMC(512), np.array([[1.0, 1.2], [-2.0, -1.5]])

    def solve(key, problem):
        def step(carry):
            return smc.step(key, carry[0], problem, method)

        first = smc.init(key, problem, method), smc.Info(False, False, 0, 0.0, 0.0, 0.0)
        state, info = jax.lax.while_loop(lambda carry: ~carry[1].done, step, first)
        return smc.draws(state, problem, method), info

    problems = wm.stack([Problem.of(weighing, {"reading": each}) for each in readings])
    draws, info = jax.jit(jax.vmap(solve))(jax.random.split(KEY), problems)
    precision = 1 + 2 / 0.09
    np.testing.assert_allclose(draws["mass"].mean(axis=1), readings.sum(axis=1) / 0.09 / precision, atol=0.04)
    np.testing.assert_allclose(draws["mass"].std(axis=1), precision**-0.5, rtol=0.15)
    assert (draws["t"] == np.array([[[0, 1]]])).all()
    exact = dist.MultivariateNormal(jnp.zeros((1, 2)), 1 + 0.09 * jnp.eye(2)[None]).log_prob(readings)
    np.testing.assert_allclose(info.log_evidence, exact, atol=0.4)


def mirrored():
    """Eight sharp modes, which no small move connects."""
    value = numpyro.sample("value", dist.Normal().expand([3]).to_event(1))
    numpyro.sample("size", dist.Normal(jnp.abs(value), 1e-3).to_event(1))


def test_islands_that_disagree_raise_with_what_they_have():
    method = wm.SMC(64, kernels=[smc.RandomWalk()], moves=1, retries=0)
    with pytest.raises(InferenceError, match=r"islands disagree about 'value'\[\d\]") as raised:
        wm.infer(mirrored, {"size": np.ones(3)}, method, key=KEY)
    assert raised.value.posterior.draws["value"].shape == (64, 3)


def test_it_spends_more_than_it_was_given_and_takes_a_move_of_ones_own():
    def flip(latents):
        both = dist.Normal(jnp.stack([latents["value"], -latents["value"]], axis=-1), 1e-4)
        numpyro.sample("value", dist.MixtureSameFamily(dist.Categorical(jnp.ones((3, 2)) / 2), both))

    method = wm.SMC(256, moves=0, kernels=[smc.RandomWalk(), smc.Metropolis(flip)])
    posterior = wm.infer(mirrored, {"size": np.ones(3)}, method, key=KEY)
    assert posterior.diagnostics["retries"] > 0
    np.testing.assert_allclose((posterior.draws["value"] > 0).mean(axis=0), 0.5, atol=0.12)
    np.testing.assert_allclose(np.abs(posterior.draws["value"]).std(axis=0), 1e-3, rtol=0.25)


def test_islands_in_different_modes_are_merged_in_the_exact_shares():
    def two_sizes():
        value = numpyro.sample("value", dist.Normal(0.3, 1))
        numpyro.sample("size", dist.Normal(jnp.abs(value), jnp.where(value > 0, 1e-4, 1e-3)))

    problem = Problem.of(two_sizes, {"size": 1.0})
    method = wm.SMC(512, kernels=[smc.RandomWalk()])
    plan, runner = Plan(2, 1, 30, 0, 0), method._runner(problem, 0)
    work = Assimilation(runner, plan, np.random.default_rng(0), problem._data, [None, None], 0, final=True)
    work.first_try()
    for sign, (state,) in zip((1, -1), work.islands, strict=True):
        kept = np.resize(np.flatnonzero(sign * state.particles.point[:, 0] > 0), 256)
        work.searches[sign < 0] = state._replace(particles=jax.tree.map(itemgetter(kept), state.particles))
    work.islands = [[state] for state in work.searches]
    work._merge()
    shares = [(state.particles.point[:, 0] > 0).mean() for (state,) in work.islands]
    np.testing.assert_allclose(shares, 1 / (1 + np.exp(-0.6)), atol=0.09)  # three standard errors


def test_readings_that_the_noise_cannot_explain_are_placed():
    with pytest.warns(UserWarning, match="does not explain 'reading' at frame 1"):
        wm.infer(weighing, {"reading": [0.0, 6.0]}, wm.SMC(64), key=KEY)


def test_with_nothing_to_infer_it_gives_the_evidence():
    posterior = wm.infer(weighing, {"mass": 0.5, "reading": [0.5]}, wm.SMC(8), key=KEY)
    exact = dist.Normal().log_prob(0.5) + dist.Normal(0, 0.3).log_prob(0)
    assert posterior.log_evidence == pytest.approx(float(exact), abs=1e-4)


@pytest.mark.parametrize("kernels", [smc.RandomWalk(), [], [smc.RandomWalk], [lambda latents: None]])
def test_what_is_not_a_list_of_moves_is_refused(kernels):
    with pytest.raises(TypeError, match="kernels must be a list of moves"):
        wm.SMC(kernels=kernels)


def test_a_proposal_with_no_density_is_refused():
    double = smc.Metropolis(lambda latents: numpyro.sample("mass", dist.Delta(2 * latents["mass"])))
    with pytest.raises(ValueError, match="gives 'mass' a Delta"):
        wm.infer(weighing, {"reading": [0.0]}, wm.SMC(kernels=[double]), key=KEY)


def test_ctrl_c_stops_it(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    calls = []

    def slow(x):
        calls.append(x)
        if len(calls) == 3:
            _thread.interrupt_main()
        return x + np.random.default_rng(0).normal(size=(len(x), 50_000)).mean(axis=1) * 0

    host = wm.host_function(slow, jax.ShapeDtypeStruct((), float), batched=True)

    def model():
        numpyro.sample("y", dist.Normal(host(numpyro.sample("x", dist.Normal())), 1e-4))

    with pytest.raises(KeyboardInterrupt):
        wm.infer(model, {"y": 0.0}, wm.SMC(64), key=KEY)
    assert len(calls) < 30  # of well over 100 in a whole run


STEPS, PROCESS, SENSOR = 60, 0.3, 0.15


def pushed():
    """`push` acts only through the carry, as friction does, and nothing is ever learned of `idle`."""
    push = numpyro.sample("push", dist.Uniform(-1, 1))
    numpyro.sample("idle", dist.Uniform(0, 1))

    def step(x, t):
        x += numpyro.sample("noise", dist.Normal(0, PROCESS))
        numpyro.sample("y", dist.Normal(x, SENSOR))
        return x + push

    wm.rollout(step, 0.0, STEPS)


@pytest.mark.optimized
@pytest.mark.long
def test_a_lag_of_one_learns_a_parameter_at_a_constant_cost():
    times, errors, widths = np.arange(STEPS), [], []
    covariance = PROCESS**2 * (np.minimum.outer(times, times) + 1) + SENSOR**2 * np.eye(STEPS)
    weights = np.linalg.solve(covariance, times)
    for seed in range(4):
        ys = np.random.default_rng(seed).multivariate_normal(0.3 * times, covariance)
        live, costs = wm.SMC(256, lag=1).start(pushed, key=jax.random.key(seed)), []
        for t, y in enumerate(ys):
            live.update({"y": y})
            if t % 20 == 19:
                costs.append((posterior := live.posterior()).diagnostics["simulated_steps"])
        assert costs[2] - costs[1] < 1.4 * (costs[1] - costs[0])
        draws, deviation = posterior.draws["push"], (weights @ times) ** -0.5
        errors.append((draws.mean() - weights @ ys * deviation**2) / deviation)
        widths.append(draws.std() / deviation)
        assert posterior.draws["idle"].std() == pytest.approx(12**-0.5, rel=0.25)
        np.testing.assert_array_equal(live.latest()["push"], draws)
        np.testing.assert_array_equal(live.latest()["noise"], posterior.draws["noise"][:, -1])
    assert np.abs(errors).max() < 1.5
    assert 0.85 < np.mean(widths) < 2  # a step says less without the steps after it


def braking():
    """Position shows a deceleration only over several steps, and only together with the kicks."""
    slowing = numpyro.sample("slowing", dist.Normal().expand([4]).to_event(1))

    def step(carry, t):
        x, v = carry
        v += jnp.where(t == 0, 20, 0.6) * numpyro.sample("kick", dist.Normal().expand([4]).to_event(1))
        numpyro.sample("y", dist.Normal(x, 1.5).to_event(1))
        return x + v - slowing / 2, v - slowing

    wm.rollout(step, (jnp.zeros(4), jnp.zeros(4)), 14)


@pytest.mark.optimized
def test_a_long_lag_covers_a_parameter_or_with_one_move_warns():
    truths, readings = map(wm.simulate(braking, jax.random.split(KEY, 8)).get, ("slowing", "y"))

    def fitted(moves):
        method = wm.SMC(128, moves=moves, lag=6, retries=0)
        with warnings.catch_warnings(action="ignore"):
            return [
                wm.infer(braking, {"y": y}, method, key=jax.random.key(i)) for i, y in enumerate(readings)
            ]

    draws = np.stack([each.draws["slowing"] for each in fitted(8)], axis=1)
    errors = (draws.mean(axis=0) - truths) / draws.std(axis=0)
    assert 0.5 < np.sqrt(np.mean(errors**2)) < 1.4
    assert "drifted apart in 'slowing'" in str([each.diagnostics["warnings"] for each in fitted(1)])


def test_a_filter_shows_its_proposal_the_first_frame():
    def near(observed):
        (reading,) = observed["reading"]
        numpyro.sample("mass", dist.Normal(reading, 0.5))

    live = wm.SMC(512, proposal=near).start(weighing, key=KEY)
    for reading in (1.0, 1.2):
        live.update({"reading": reading})
    assert live.posterior().draws["mass"].mean() == pytest.approx(2.2 / 2.09, abs=0.04)
