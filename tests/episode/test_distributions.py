"""Samplers and densities must agree with each other, integrate to one, and match closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

import worldmodel as wm

KEY = jax.random.key(0)
LOC = np.array([1, 2, 3, 0.5, -0.5, 0.5, 0.5])


def test_uniform_poses_fill_the_box_and_every_rotation():
    prior = wm.UniformPose((-1, 0, 0.5), (1, 3, 0.5))
    poses = np.asarray(prior.sample(KEY, (20_000,)))
    assert stats.kstest(poses[:, 1], stats.uniform(0, 3).cdf).pvalue > 0.01
    assert (poses[:, 2] == 0.5).all()
    angles = Rotation.from_quat(poses[:, 3:], scalar_first=True).magnitude()
    assert stats.kstest(angles, lambda angle: (angle - np.sin(angle)) / np.pi).pvalue > 0.01
    np.testing.assert_allclose(prior.log_prob(poses), -np.log(6 * 2 * np.pi**2), rtol=1e-6)
    assert prior.log_prob(LOC) == -np.inf
    assert prior.expand([3]).to_event(1).sample(KEY, (2,)).shape == (2, 3, 7)


@pytest.mark.parametrize("scale", [0.01, 0.5, 2.0, 30.0])
def test_the_normal_poses_density_is_that_of_its_samples(scale):
    normal = wm.NormalPose(LOC, (0.1, 0.2, 0.3), scale)
    # The density depends on the angle alone, and the rotations at one angle have an area of 4π sin²(θ/2).
    angles = np.linspace(0, min(np.pi, 8 * scale), 2001)
    turns = Rotation.from_quat(LOC[3:], scalar_first=True) * Rotation.from_rotvec(
        np.outer(angles, (0.6, 0, 0.8))
    )
    poses = wm.pose.make(LOC[:3], turns.as_quat(scalar_first=True))
    density = np.exp(normal.log_prob(poses) - stats.norm(0, (0.1, 0.2, 0.3)).logpdf(0).sum())
    cdf = np.cumsum(density * 4 * np.pi * np.sin(angles / 2) ** 2) * angles[1]
    assert cdf[-1] == pytest.approx(1, abs=2e-3)

    drawn = normal.sample(KEY, (20_000,))
    found = wm.pose.angle_between(drawn[:, 3:], LOC[3:])
    assert stats.kstest(found, lambda angle: np.interp(angle, angles, cdf)).pvalue > 0.01
    np.testing.assert_allclose(drawn[:, :3].std(axis=0), (0.1, 0.2, 0.3), rtol=0.02)
    np.testing.assert_allclose(
        normal.log_prob(drawn.at[:, 3:].multiply(-1)), normal.log_prob(drawn), atol=1e-4
    )


def test_a_small_rotation_scale_is_a_deviation_in_radians():
    drawn = wm.NormalPose(wm.pose.make(), 1.0, 0.05).sample(KEY, (20_000,))
    np.testing.assert_allclose(wm.pose.rotation_vector(drawn[:, 3:]).std(axis=0), 0.05, rtol=0.02)


@pytest.mark.parametrize("depth", [0.0, 1.5])
@pytest.mark.parametrize(("outliers", "missing", "clutter"), [(0, 0, 0), (0, 0.1, 0), (0.2, 0.1, 0.3)])
def test_depth_noise_is_a_normalised_mixture_that_its_samples_follow(depth, outliers, missing, clutter):
    pixel = wm.DepthNoise(
        jnp.full((1, 1), depth), 0.1, outliers=outliers, missing=missing, clutter=clutter, max_depth=3
    )
    readings = np.linspace(0, 4, 8001)
    chances = np.exp(np.array(pixel.log_prob(readings[:, None, None])))
    chances[1:] *= readings[1]
    assert chances.sum() == pytest.approx(1, abs=3e-3)
    assert chances[0] == pytest.approx(
        missing + (depth == 0) * (1 - missing) * (1 - outliers) * (1 - clutter)
    )
    drawn = np.sort(pixel.sample(KEY, (50_000,)).ravel())
    np.testing.assert_allclose(
        np.searchsorted(drawn, readings, "right") / len(drawn), chances.cumsum(), atol=0.01
    )


def test_depth_noise_scores_whole_images_with_finite_gradients():
    depth = jnp.array([[1.0, 2.0, 0.0]])
    seen = jnp.array([[1.02, 1.9, 0.0]])

    def score(depth):
        return wm.DepthNoise(depth, 0.01 + 0.02 * jax.lax.stop_gradient(depth)).log_prob(seen)

    assert score(depth) == pytest.approx(stats.norm((1, 2), (0.03, 0.05)).logpdf((1.02, 1.9)).sum(), rel=1e-4)
    np.testing.assert_allclose(jax.grad(score)(depth), [[0.02 / 0.03**2, -0.1 / 0.05**2, 0]], rtol=1e-4)
    with pytest.raises(ValueError, match=r"depth has shape \(10, 48, 64\) but the camera is 64 × 64"):
        wm.DepthNoise(jnp.ones((64, 64)), 0.01).log_prob(jnp.ones((10, 48, 64)))


@pytest.mark.parametrize("outliers", [0, 0.1])
def test_gaps_are_not_scored_and_redundancy_divides(outliers):
    def score(depth, seen, **options):
        return wm.DepthNoise(depth, 0.1, outliers=outliers, **options).log_prob(seen)

    depth, seen = jnp.array([[1.0, 2.0, 0.0]]), jnp.array([[1.1, jnp.nan, jnp.nan]])
    assert score(depth, seen) == pytest.approx(score(depth[:, :1], seen[:, :1]))
    assert score(depth, seen, redundancy=4) == pytest.approx(score(depth, seen) / 4)
    assert jax.grad(score)(depth, seen)[0, 1:].tolist() == [0, 0]


@pytest.mark.parametrize("outliers", [0, 0.3])
def test_colour_noise_is_the_mixture_that_it_samples(outliers):
    color = jnp.array([[(0.2, 0.5, 0.9), (0.5, 0.5, 0.5)]])
    noise = wm.ColorNoise(color, 0.05, outliers=outliers)
    seen = np.array([[(0.3, 0.5, 0.8), (np.nan, 0, 0)]])
    exact = (1 - outliers) * stats.norm(color[0, 0], 0.05).pdf(seen[0, 0]).prod() + outliers
    assert noise.log_prob(seen) == pytest.approx(np.log(exact), rel=1e-4)
    drawn = noise.sample(KEY, (20_000,))[:, 0, 1]
    np.testing.assert_allclose(drawn.var(axis=0), (1 - outliers) * 0.05**2 + outliers / 12, rtol=0.05)
    with pytest.raises(ValueError, match="use the channel 'color'"):
        wm.ColorNoise(color.astype(jnp.uint8), 0.05)
