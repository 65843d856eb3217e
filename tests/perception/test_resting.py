import jax
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel.perception import RestingPose

BRICK, CAN, BALL = (
    wm.Body.box("brick", (0.3, 0.15, 0.1)),
    wm.Body.cylinder("can", 0.05, 0.2),
    wm.Body.sphere("ball", 0.1),
)
LOW, HIGH = (-0.5, -0.4, -0.1), (0.5, 0.4, 0.4)
TABLE = np.append((0.2, -0.1, 0.7), Rotation.from_rotvec((0.4, -0.3, 1)).as_quat(scalar_first=True))


def test_its_density_is_that_of_its_samples():
    """The mean of q / p over draws from p is 1 for any density q, here a uniform one and one of poses at rest."""
    mixed, always = (
        RestingPose([BRICK, CAN, BALL], LOW, HIGH, support=TABLE, resting=each) for each in (0.5, 1)
    )

    @jax.jit
    def means(key):
        draws = mixed.sample(key, (20_000,))
        uniform = wm.UniformPose(LOW, HIGH).log_prob(wm.pose.compose(wm.pose.inverse(TABLE), draws))
        return [
            jax.numpy.exp(each - mixed.log_prob(draws)).mean(axis=0)
            for each in (uniform, always.log_prob(draws))
        ]

    np.testing.assert_allclose(means(jax.random.key(0)), 1, atol=0.025)


def test_a_brick_lies_on_a_face_and_a_can_stands_or_lies():
    draws = np.asarray(
        jax.jit(lambda key: RestingPose([BRICK, CAN], LOW, HIGH, resting=1).sample(key, (2000,)))(
            jax.random.key(0)
        )
    )
    brick, can = (
        Rotation.from_quat(draws[:, i, 3:], scalar_first=True).inv().apply((0, 0, 1)) for i in (0, 1)
    )
    assert abs(brick).max(axis=1).min() > np.cos(0.6)
    assert (draws[:, 0, 2] - abs(brick) @ (0.15, 0.075, 0.05)).std() == pytest.approx(0.03 * 0.35, rel=0.1)
    stands, lies = abs(can[:, 2]) > np.cos(0.5), abs(can[:, 2]) < np.sin(0.5)
    assert (stands | lies).mean() > 0.99
    assert 0.1 < stands.mean() < 0.5


def test_the_table_is_found_in_a_frame():
    camera = wm.Camera.look_at((0.3, -1, 0.8), (0, 0, 0), 160, 120)
    world = wm.World([BRICK])
    depth = np.asarray(wm.renderer(world, camera)(world.scene(wm.pose.make((0, 0, 0.05))[None])).depth)
    prior = RestingPose.seen_in(BRICK, depth + np.random.default_rng(0).normal(0, 0.003, depth.shape), camera)
    corners = wm.pose.apply(prior.frame, np.array([(1.0, 1, 0), (-1, 1, 0), (0, -1, 0), (0, 0, 1)]))
    np.testing.assert_allclose(corners[:, 2], (0, 0, 0, 1), atol=0.003)
    with pytest.raises(ValueError, match=r"shape \(60, 160\), but the camera is 160 × 120"):
        RestingPose.seen_in(BRICK, depth[:60], camera)


def test_the_bounds_are_of_its_middle_wherever_a_mesh_has_its_origin(tmp_path):
    trimesh.creation.box((0.2, 0.1, 0.05)).apply_translation((3, 0, 0)).export(tmp_path / "far.stl")
    with pytest.warns(UserWarning, match="center=True"):
        prior = RestingPose(wm.Body.mesh("far", tmp_path / "far.stl"), LOW, HIGH)
    draws = jax.jit(lambda key: prior.sample(key, (200,)))(jax.random.key(0))
    assert abs(np.asarray(wm.pose.apply(draws, np.array([3.0, 0, 0])))).max() < 0.501
    assert np.isfinite(jax.jit(prior.log_prob)(draws)).all()
