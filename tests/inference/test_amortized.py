from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from scipy import stats

import worldmodel as wm

KEY = jax.random.key(0)


def mirrored():
    """The sign of `value` cannot be seen, so its posterior has two modes."""
    value = numpyro.sample("value", dist.Uniform(-2, 2))
    numpyro.sample("size", dist.Normal(jnp.abs(value), 0.1))
    numpyro.sample("hint", dist.Normal(numpyro.sample("kind", dist.Bernoulli(0.5)), 0.7))
    pose = numpyro.sample("pose", wm.UniformPose((0, 0, 0.5), (1, 1, 0.5)))
    numpyro.sample("axis", dist.Normal(wm.pose.rotate(pose[3:], jnp.eye(3)[2]), 0.2).to_event(1))


SEEN = {"size": 1.0, "hint": 0.9, "axis": np.array([1.0, 0, 0])}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "network.h5"
    wm.infer(mirrored, SEEN, wm.Amortized(4000, epochs=25), key=KEY).network.save(path)
    return wm.PosteriorNetwork.load(path)


@pytest.mark.optimized
def test_a_loaded_network_gives_both_modes_a_rotation_and_a_discrete_value(network):
    draws = wm.infer(mirrored, SEEN, network, key=KEY).sample(KEY, 3000)
    assert (draws["value"] > 0).mean() == pytest.approx(0.5, abs=0.08)
    np.testing.assert_allclose(np.quantile(np.abs(draws["value"]), (0.16, 0.84)), (0.9, 1.1), atol=0.05)
    odds = stats.norm(1, 0.7).pdf(0.9) / stats.norm(0, 0.7).pdf(0.9)
    assert draws["kind"].mean() == pytest.approx(odds / (1 + odds), abs=0.08)
    axes = wm.pose.rotate(draws["pose"][:, 3:], np.eye(3)[2])
    assert np.median(axes[:, 0]) > 0.9
    assert (draws["pose"][:, 2] == 0.5).all()
    assert 0 <= draws["pose"][:, 0].min() < 0.02


@pytest.mark.long
def test_as_a_proposal_it_saves_stages_and_keeps_the_evidence(network):
    helped, alone = (
        wm.infer(mirrored, SEEN, wm.SMC(2048, moves=8, proposal=p), key=KEY) for p in (network, None)
    )
    assert helped.diagnostics["stages"] < alone.diagnostics["stages"]
    hint = stats.norm((0, 1), 0.7).pdf(0.9).mean()
    axis = stats.norm(0, 0.2).pdf(0) / (4 * np.pi)
    assert helped.log_evidence == pytest.approx(np.log(0.5 * hint * axis), abs=0.1)


def test_another_shape_of_observation_is_refused(network):
    with pytest.raises(ValueError, match="trained on observations shaped"):
        wm.infer(mirrored, {"size": 1.0}, network, key=KEY)


def test_it_learns_from_the_first_frames_of_a_video():
    def video():
        speed = numpyro.sample("speed", dist.Uniform(0, 2))

        def step(x, t):
            stripe = jnp.exp(-((jnp.arange(16) - x) ** 2) / 4)
            numpyro.sample("frame", dist.Normal(jnp.tile(stripe, (16, 1)), 0.2).to_event(2))
            numpyro.deterministic("x", x)
            return x + speed

        wm.rollout(step, 3.0, 10)

    truth = wm.unstack(wm.simulate(video, KEY[None]))[0]
    posterior = wm.infer(video, {"frame": truth["frame"][:5]}, wm.Amortized(1000, epochs=30), key=KEY)
    assert abs(posterior.draws["speed"].mean() - truth["speed"]) < 3 * posterior.draws["speed"].std() < 0.4
    futures = wm.forecast(video, posterior, 2, key=KEY).records
    np.testing.assert_allclose(futures["x"][:, 0], 3 + 5 * futures["speed"], rtol=1e-5)


def awkward(mask):
    """Independent parts in one model, because training is slow."""
    numpyro.sample("count", dist.Poisson(jnp.exp(numpyro.sample("log_rate", dist.Normal(0, 4)))))
    numpyro.sample("near", dist.Normal(numpyro.sample("wild", dist.Cauchy()), 1))
    numpyro.sample("compass", dist.VonMises(numpyro.sample("heading", dist.VonMises(0, 0.1)), 4))
    part = numpyro.sample("part", dist.Uniform(0, numpyro.sample("whole", dist.Uniform())))
    numpyro.sample("ruler", dist.Normal(part, 0.2))
    drift = numpyro.sample("drift", dist.Normal())

    def step(_, t):
        jitter = jax.random.normal(numpyro.prng_key())
        with handlers.mask(mask=mask[t]):
            numpyro.sample("y", dist.Normal(drift + jitter, 1))

    wm.rollout(step, None, 5)


AWKWARD = {"count": 4, "near": 2, "compass": 3.1, "ruler": 0.7, "y": [1, -1e6, 2]}
MASK = np.array([True, False, True, True, True])
LINE, UNIT = np.linspace(-np.pi, np.pi, 2001), np.linspace(1e-4, 1 - 1e-4, 2001)

# A site, a function of it, a grid, and the posterior's density there.
EXACT = [
    ("log_rate", None, LINE, lambda x: stats.norm(0, 4).pdf(x) * stats.poisson(np.exp(x)).pmf(4)),
    ("wild", None, 3 * LINE, lambda x: stats.cauchy.pdf(x) * stats.norm(x).pdf(2)),
    ("heading", lambda x: x % (2 * np.pi), LINE, lambda x: np.exp(0.1 * np.cos(x) + 4 * np.cos(3.1 - x))),
    ("part", None, UNIT, lambda x: -np.log(x) * stats.norm(x, 0.2).pdf(0.7)),
    ("drift", None, 2 * LINE, stats.norm(0.75, 0.5**0.5).pdf),
]


@pytest.fixture(scope="module")
def awkward_network(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "network.h5"
    jax.config.update("jax_disable_most_optimizations", False)  # training runs for longer than it compiles
    wm.infer(awkward, AWKWARD, wm.Amortized(20_000, epochs=12), key=KEY, args=[MASK]).network.save(path)
    jax.config.update("jax_disable_most_optimizations", True)
    return wm.PosteriorNetwork.load(path)


@pytest.fixture(scope="module")
def awkward_draws(awkward_network):
    return wm.infer(awkward, AWKWARD, awkward_network, key=KEY, args=[MASK]).sample(KEY, 4000)


def assert_close(draws, grid, density):
    mean = np.average(grid, weights=density)
    sd = np.average((grid - mean) ** 2, weights=density) ** 0.5
    assert abs(draws.mean() - mean) < 0.3 * sd
    assert 0.8 < draws.std() / sd < 1.25


@pytest.mark.parametrize(("site", "function", "grid", "density"), EXACT, ids=[case[0] for case in EXACT])
def test_exact_answers(awkward_draws, site, function, grid, density):
    function = function or np.asarray
    assert_close(function(awkward_draws[site]), function(grid), density(grid))


def test_draws_respect_bounds_that_depend_on_another_latent(awkward_draws):
    assert (awkward_draws["part"] <= awkward_draws["whole"]).all()


def test_as_a_proposal_its_density_is_that_of_its_draws(awkward_network):
    """Importance sampling from it then gives the evidence."""
    problem = wm.inference.Problem.of(awkward, AWKWARD, [MASK])
    shown, blank = problem._data.static | problem._data.series, problem.sample_prior(KEY)

    def log_weight(key):
        latents, log_density = awkward_network._propose(shown, blank, key, True)
        noise = jax.random.fold_in(key, 1000)
        return problem.log_prior(latents) + problem.log_likelihood(latents, key=noise) - log_density

    with numpyro.validation_enabled(False):
        log_weights = jax.jit(jax.vmap(log_weight))(jax.random.split(KEY, 8000))
    evidence = [
        *(np.trapezoid(density(grid), grid) for _, _, grid, density in EXACT[:4]),
        1 / (4 * np.pi**2 * np.i0(0.1) * np.i0(4)),
        stats.multivariate_normal([0, 0], [[3, 1], [1, 3]]).pdf([1, 2]),
    ]
    assert jax.nn.logsumexp(log_weights) - np.log(8000) == pytest.approx(np.log(evidence).sum(), abs=0.15)


def test_a_network_refuses_another_mask(awkward_network):
    with pytest.raises(ValueError, match="trained with another mask on 'y'"):
        wm.infer(awkward, AWKWARD, awkward_network, key=KEY, args=[~MASK])


@pytest.mark.optimized
def test_cond_scan_a_subsampled_plate_and_the_warning_for_redundancy():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("depth", wm.DepthNoise(jnp.ones((1, 1)), 0.1, redundancy=10))
        cond(
            x > 0,
            lambda _: numpyro.sample("sign", dist.Normal(1.0, 1.0)),
            lambda _: numpyro.sample("sign", dist.Normal(-1.0, 1.0)),
            None,
        )
        with numpyro.plate("n", 3, subsample_size=1):
            numpyro.sample("all", dist.Normal(x, 2))
        scan(lambda _, on: (None, numpyro.sample("y", dist.Normal(x, 1).mask(on))), None, jnp.arange(2) < 1)

    with pytest.warns(UserWarning, match="redundancy of 'depth'"):
        posterior = wm.infer(
            model,
            {"depth": [[1]], "sign": 1, "all": [1, 1, 1], "y": [-1, 9]},
            wm.Amortized(4000, epochs=15),
            key=KEY,
        )
    density = stats.norm.pdf(LINE) * stats.norm(np.sign(LINE)).pdf(1) * stats.norm(LINE).pdf(-1)
    assert_close(posterior.draws["x"], LINE, density * stats.norm(LINE, 2).pdf(1) ** 3)


def weighted(latent=nullcontext, observed=nullcontext, prior=None):
    def model():
        with latent():
            x = numpyro.sample("x", prior or dist.Normal())
        with observed():
            numpyro.sample("y", dist.Normal(x.sum(), 1).expand([2]))

    return model


def stepping(likelihood, scale=1):
    def model():
        x = numpyro.sample("x", dist.Normal())

        def step(y, t):
            with handlers.scale(scale=scale):
                return numpyro.sample("y", likelihood(x, y, t))

        wm.rollout(step, 0.0, 2)

    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (weighted(observed=lambda: handlers.scale(scale=0.1)), "'y' is scaled by 0.1"),
        (weighted(latent=lambda: handlers.scale(scale=3)), "'x' is scaled by 3"),
        (weighted(prior=dist.Normal().mask(False)), "'x' is masked"),
        (weighted(prior=dist.ImproperUniform(dist.constraints.real, (), ())), "'x' .*proper"),
        (weighted(prior=dist.ProjectedNormal(np.ones(3))), "'x' has a support"),
        (weighted(prior=dist.Poisson(3.0)), "at most 96 values, which 'x' is not"),
        (stepping(lambda x, y, t: dist.Normal(x), scale=2), "'y' is scaled by 2"),
        (stepping(lambda x, y, t: dist.Normal(x).mask(x > 0)), "mask or scale of 'y' depends on other sites"),
        (stepping(lambda x, y, t: dist.Normal(x + y).mask(t > 0)), "depend on the masked entries of 'y'"),
    ],
)
def test_what_simulations_cannot_show_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        wm.infer(model, {"y": [0, 1]}, wm.Amortized(100, epochs=1), key=KEY)
