import pickle
import sys
from pathlib import Path

import arviz
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.spatial.transform import Rotation

import worldmodel as wm

KEY = jax.random.key(0)
WORLD = wm.World([wm.Body.box("cube", (0.2, 0.2, 0.2)), wm.Body.box("brick", (0.3, 0.2, 0.1))])
ANYWHERE = wm.UniformPose((-1, -1, 0), (1, 1, 1))


def walk():
    level = numpyro.sample("level", dist.Normal())
    slope = numpyro.sample("slope", dist.Normal())

    def step(carry, t):
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", level + slope * t), 1))
        return carry

    wm.rollout(step, jnp.zeros(()), steps=6)


def from_prior(model, observed, count=64, **given):
    """A posterior from a method that only draws from the prior, and so costs almost nothing."""

    def method(problem, key):
        return wm.Posterior(jax.jit(jax.vmap(problem.sample_prior))(jax.random.split(key, count)) | given)

    return wm.infer(model, observed, method, key=KEY)


@pytest.mark.parametrize("method", [wm.SMC(512), wm.NUTS(200, warmup=100, chains=3)], ids=["SMC", "NUTS"])
def test_a_summary_and_a_pair_plot_of_a_saved_posterior(method, tmp_path):
    y = np.array([1, np.nan, 2, 4])
    posterior = wm.infer(walk, {"y": y}, method, key=KEY)
    posterior.save(tmp_path / "p.h5")
    data = wm.Posterior.load(tmp_path / "p.h5").to_arviz()
    chains = 3 if isinstance(method, wm.NUTS) else posterior.diagnostics["islands"]
    assert chains > 1
    np.testing.assert_array_equal(data.posterior["level"], posterior.draws["level"].reshape(chains, -1))
    assert data.posterior["mean"].dims == ("chain", "draw", "step")
    assert data.observed_data["y"].dims == ("step",)
    np.testing.assert_array_equal(data.observed_data["y"], y)

    design = np.array([[1, 0], [1, 2], [1, 3]])
    exact = np.linalg.solve(np.eye(2) + design.T @ design, design.T @ [1, 2, 4])
    summary = arviz.summary(data, var_names=["level", "slope"]).astype(float)
    np.testing.assert_allclose(summary["mean"], exact, atol=0.15)
    assert summary["r_hat"].max() < 1.05
    matplotlib.use("agg")
    arviz.plot_pair(data, var_names=["level", "slope"])
    assert any(axes.collections for axes in matplotlib.pyplot.gcf().axes)
    matplotlib.pyplot.close("all")


def test_a_filter_gives_only_the_rows_that_it_has_seen():
    running = wm.SMC(512).start(walk, key=KEY)
    for y in (1.0, np.nan, 2.0):
        running.update({"y": y})
    np.testing.assert_array_equal(running.posterior().to_arviz().observed_data["y"], [1, np.nan, 2])


@pytest.mark.parametrize("count", [400, 403])
def test_r_hat_sees_islands_that_differ(count):
    noise = np.random.default_rng(0).normal(size=4 * 128)
    thinned = np.arange(count) * len(noise) // count  # as SMC pools its islands
    draws = {"agree": noise[thinned], "differ": (noise + 3 * (np.arange(512) >= 384))[thinned]}
    data = wm.Posterior(draws | {"island": thinned // 128}, diagnostics={"islands": 4}).to_arviz()
    np.testing.assert_array_equal(data.posterior["island"], np.arange(4)[:, None].repeat(100, axis=1))
    r_hat = arviz.rhat(data, var_names=["agree", "differ"])
    assert r_hat["agree"] < 1.02
    assert r_hat["differ"] > 1.3


def test_bodies_and_axes_are_named_by_what_a_site_does_and_not_by_its_shape(tmp_path):
    def episode():
        poses = numpyro.sample("poses", ANYWHERE.expand([2]))
        friction = numpyro.sample("friction", dist.Uniform().expand([2]))
        throw = numpyro.sample("throw", dist.Normal().expand([3]))
        numpyro.sample("other", dist.Normal().expand([2, 3]))
        scene = WORLD.scene(poses[::-1], friction=friction, velocity={"brick": throw})

        def step(scene, t):
            numpyro.sample("seen/x", dist.Normal(scene.position[:, 0], 1))
            return scene

        wm.rollout(step, scene, steps=3)

    posterior = from_prior(episode, {"seen/x": np.zeros((3, 2))})
    posterior.save(tmp_path / "p.h5")
    for each in (posterior, wm.Posterior.load(tmp_path / "p.h5"), pickle.loads(pickle.dumps(posterior))):
        data = each.to_arviz()
        found, draws = data.posterior, posterior.draws
        (body,) = set(found["poses"].dims) - {"chain", "draw", "pose_axis"}
        np.testing.assert_array_equal(
            found["poses"].sel({body: "brick", "pose_axis": "y"})[0], draws["poses"][:, 0, 1]
        )
        np.testing.assert_array_equal(found["friction"].sel(body="brick")[0], draws["friction"][:, 1])
        np.testing.assert_array_equal(found["throw"].sel(axis="z")[0], draws["throw"][:, 2])
        assert found["other"].dims[2:] == ("other_dim_0", "other_dim_1")
        assert data.observed_data["seen.x"].shape == (3, 2)


def test_chains_that_differ_only_by_a_symmetry_or_a_whole_turn_agree():
    render = wm.renderer(WORLD, wm.Camera.look_at((0, -2, 1), (0, 0, 0), 4, 4))

    def snapshot():
        numpyro.sample("heading", dist.VonMises(0, 1))
        render(WORLD.scene(numpyro.sample("poses", ANYWHERE.expand([2]))))

    rng = np.random.default_rng(0)
    quarter_turns = Rotation.from_rotvec(np.outer(np.arange(400) // 200, (0, 0, np.pi / 2)))
    rotations = Rotation.from_rotvec(rng.normal((0.3, 0, 0), 0.01, (400, 3))) * quarter_turns
    quaternions = rotations.as_quat(scalar_first=True) * rng.choice([-1, 1], (400, 1))
    poses = np.hstack([rng.normal(size=(400, 3)), quaternions])[:, None].repeat(2, axis=1)
    heading = np.angle(np.exp(1j * rng.normal(np.pi, 0.1, 400)))
    given = wm.Posterior({"poses": poses, "heading": heading}, diagnostics={"chains": 2})
    data = wm.infer(snapshot, {}, lambda problem, key: given, key=KEY).to_arviz()
    r_hat = arviz.rhat(data)["poses"]
    assert r_hat.sel(body="cube").max() < 1.05
    assert r_hat.sel(body="brick").max() > 1.5  # a quarter turn does change it
    assert (
        data.posterior["poses"].sel(body="cube", pose_axis=["qw", "qx", "qy", "qz"]).std("draw").max() < 0.01
    )
    assert float(data.posterior["heading"].std()) == pytest.approx(0.1, rel=0.15)


def test_the_first_stored_format_converts():
    data = wm.Posterior.load(Path(__file__).parents[1] / "released/stored/run-1/posterior.h5").to_arviz()
    assert data.observed_data["reading"].values.tolist() == [1]
    assert float(arviz.summary(data, kind="stats").loc["mass", "mean"]) == pytest.approx(0.5, abs=0.15)


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ValueError, match="rename the site 'draw'"):
        wm.Posterior({"draw": [1.0]}).to_arviz()
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match=r"worldmodel\[arviz\]"):
        wm.Posterior({"x": [1.0]}).to_arviz()
