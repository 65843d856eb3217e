"""Bodies found in a depth image, from a prior a metre wide, at default settings."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm

KEY = jax.random.key(0)
CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 48, 48, 40)
BODIES = [wm.Body.box("crate", (0.25, 0.18, 0.1)), wm.Body.sphere("ball", 0.1), wm.Body.sphere("twin", 0.1)]
WORLD = wm.World(BODIES)
POSES = wm.pose.make(
    jnp.array([(0.3, 0.1, 0.3), (-0.3, -0.2, 0.4), (-0.1, 0.3, 0.25)]),
    wm.pose.quaternion_from_rotation_vector((0.5, 0.3, 0.9)),
)

pytestmark = [pytest.mark.optimized, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.fixture(scope="module")
def render():
    with wm.renderer(WORLD, CAMERA) as render:
        yield render


def snapshot(render):
    """The sites are not in the bodies' order, which inference has to work out."""
    anywhere = wm.UniformPose((-0.5, -0.5, 0.2), (0.5, 0.5, 0.5))
    balls, crate = (
        numpyro.sample("balls", anywhere.expand([2]).to_event(1)),
        numpyro.sample("crate", anywhere),
    )
    numpyro.sample("depth", wm.DepthNoise(render(WORLD.scene(jnp.vstack([crate, balls]))).depth, 0.01))


def noisy(frame):
    return wm.DepthNoise(frame.depth, 0.01).sample(KEY)


def test_bodies_are_found_and_twins_appear_both_ways_round(render, tmp_path):
    found = wm.infer(snapshot, {"depth": noisy(render(WORLD.scene(POSES)))}, key=KEY, args=(render,))
    crate, balls = found.draws["crate"], found.draws["balls"][..., :3]
    assert np.abs(crate[:, :3] - np.asarray(POSES[0, :3])).max() < 0.015
    crossed = balls[:, 0, 1] > balls[:, 1, 1]
    assert 0.25 < crossed.mean() < 0.75
    balls = np.where(crossed[:, None, None], balls[:, ::-1], balls)
    assert (np.abs(balls.mean(axis=0) - POSES[1:, :3]) < 4.5 * balls.std(axis=0)).all()
    assert balls.std(axis=0).max() < 0.005

    found.save(tmp_path / "posterior.h5")
    summary = wm.Posterior.load(tmp_path / "posterior.h5").summary()["crate"]
    assert (
        np.degrees([summary["angle"], wm.queries.rotation_error(BODIES[0], summary["mean"], POSES[0])]).max()
        < 5
    )


def test_poses_are_calibrated_up_to_symmetry(render):
    report = wm.calibrate(snapshot, ["depth"], trials=4, key=KEY, args=(render,))
    assert report.coverage()["crate"] > 0.7
    assert np.median(report.widths["crate"][:, :3]) < 0.01
    assert np.degrees(np.median(report.widths["crate"][:, 4:])) < 10


@pytest.mark.parametrize("fault", ["too small", "left out"])
def test_a_wrong_model_is_reported_where_it_is_wrong(render, fault):
    if fault == "too small":
        frame, odd = render(WORLD.scene(POSES, scale={"crate": 1.2})), 0
    else:
        fuller = wm.World([*BODIES, wm.Body.sphere("pea", 0.05)])
        frame, odd = (
            wm.renderer(fuller, CAMERA)(fuller.scene(jnp.vstack([POSES, wm.pose.make((0.2, -0.4, 0.1))]))),
            3,
        )
    # Warnings are errors here. A wrong model's posterior can also be too rough for the islands to agree on.
    with pytest.raises(
        (UserWarning, wm.inference.InferenceError), match="does not explain 'depth'"
    ) as caught:
        wm.infer(snapshot, {"depth": noisy(frame)}, wm.SMC(retries=2), key=KEY, args=(render,))
    box = re.search(r"rows (\d+) to (\d+) and columns (\d+) to (\d+)", str(caught.value))
    top, bottom, left, right = map(int, box.groups())
    assert (frame.segmentation[top - 1 : bottom + 2, left - 1 : right + 2] == odd).any()
    assert max(bottom - top, right - left) < 16


@pytest.mark.filterwarnings("ignore:The model does not explain", "ignore:SMC collapsed")
def test_a_lag_of_one_finds_a_body_again():
    world = wm.World(BODIES[1:2])
    render = wm.renderer(world, CAMERA)

    def depth(place):
        return wm.DepthNoise(
            render(world.scene(wm.pose.make(jnp.append(place, 0.1))[None])).depth, 0.01, outliers=0.01
        )

    def wandering():
        def step(place, t):
            place += 0.003 * numpyro.sample("kick", dist.StudentT(2).expand([2]).to_event(1))
            numpyro.sample("depth", depth(numpyro.deterministic("place", place)))
            return place

        wm.rollout(step, jnp.array([-0.3, 0]), 8)

    path = np.repeat([(-0.3, 0), (0.35, 0.2)], 4, axis=0)  # a jump of 200 kicks
    frames = [depth(place).sample(key) for place, key in zip(path, jax.random.split(KEY, 8), strict=True)]
    posterior = wm.infer(wandering, {"depth": np.stack(frames)}, wm.SMC(64, moves=3, lag=1), key=KEY)
    np.testing.assert_allclose(np.median(posterior.draws["place"], axis=0), path, atol=0.01)
