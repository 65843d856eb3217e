import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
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
