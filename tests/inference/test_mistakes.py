import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from exact_models import drifting, switching

import worldmodel as wm

KEY = jax.random.key(0)


def wall():
    depth = jnp.full((2, 2), numpyro.sample("z", dist.Uniform(0.5, 2)))
    numpyro.sample("depth", wm.DepthNoise(depth, 0.5, outliers=0.01))


def through(change):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", change(x)), 0.01))

    return model


@pytest.mark.parametrize(
    ("model", "observed", "method", "message"),
    [
        (drifting, {"yy": np.zeros(3)}, None, "'yy', which is not a site. Did you mean 'y'"),
        (drifting, {"y": np.zeros(13)}, None, r"shape \(13,\), but the episode gives 1 to 12 rows"),
        (drifting, {"drift": np.zeros(2)}, None, r"in the episode it has shape \(\)"),
        (drifting, {"y": [np.inf]}, None, "use NaN"),
        (switching, {"on": [0.5]}, None, "not whole numbers"),
        (through(jnp.sin), {"mean": 0.0}, None, "it is deterministic"),
        (through(lambda x: x * jnp.nan), {"y": 0.0}, None, "impossible, or gives NaN, for every particle"),
        (switching, {"y": np.zeros(3)}, wm.NUTS(), "'regime' is discrete: use SMC"),
        (through(jax.lax.stop_gradient), {"y": 0.0}, wm.SVI(), "their gradient is zero"),
        (drifting, {"x": [0, np.nan, 1]}, wm.NUTS(), "a gap that was not observed"),
        (drifting, {"y": [0, np.nan]}, wm.Amortized(), "has gaps"),
        (drifting, {"y": [0]}, wm.Amortized(sites=["drif"]), "Did you mean 'drift'"),
        (
            drifting,
            {"y": [0]},
            wm.SMC(proposal=lambda seen: numpyro.sample("z", dist.Normal())),
            "samples 'z'",
        ),
        (drifting, {"y": [0]}, wm.SMC, "method must be"),
    ],
)
def test_a_mistake_is_named(model, observed, method, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wm.infer(model, observed, method, key=KEY)


def wall_over_time():
    wm.rollout(lambda carry, t: wall() or carry, 0.0, 3)


@pytest.mark.parametrize(("model", "shape"), [(wall, (2, 2)), (wall_over_time, (1, 2, 2))])
@pytest.mark.parametrize(
    ("value", "message"),
    [(1000, "median depth is 1000,"), (-1, "median depth is -1,"), (np.nan, "is NaN or masked")],
)
def test_depth_that_cannot_be_metres_warns(model, shape, value, message):
    with pytest.warns(UserWarning, match=f"observed for 'depth'.* {message}"):
        wm.infer(model, {"depth": np.full(shape, value)}, wm.SMC(8, moves=0), key=KEY)


def test_chains_in_different_modes_warn_in_words():
    with pytest.warns(UserWarning, match="NUTS") as caught:
        wm.infer(through(jnp.abs), {"y": 1.0}, wm.NUTS(100, warmup=100, chains=8), key=KEY)
    assert "chains disagree" in str(caught[0].message)


def test_a_saved_posterior_is_whole_and_is_not_overwritten(tmp_path):
    first, second = (wm.infer(drifting, {"y": [0.5, 1.0]}, wm.SMC(64), key=KEY) for _ in range(2))
    first.save(path := tmp_path / "posterior.h5")
    loaded = wm.Posterior.load(path)
    assert (loaded.log_evidence, loaded.diagnostics, loaded.steps) == (
        second.log_evidence,
        second.diagnostics,
        2,
    )
    np.testing.assert_equal(loaded.sample(KEY, 100), second.sample(KEY, 100))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        second.save(path)
    with pytest.raises(ValueError, match="holds a posterior, not a network"):
        wm.PosteriorNetwork.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(ValueError, match="is damaged"):
        wm.Posterior.load(path)
