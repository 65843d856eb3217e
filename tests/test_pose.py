"""Against SciPy's rotations, on seeded random poses and the awkward ones."""

import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel import pose

AWKWARD = Rotation.from_rotvec([(0, 0, 0), (1e-7, 0, 0), *(np.pi * np.eye(3)), (2.2, -2.2, 0)])
ROTATIONS = Rotation.concatenate([AWKWARD, Rotation.random(200, rng=0)])
QUATERNIONS = ROTATIONS.as_quat(scalar_first=True)
POSITIONS, POINTS = np.random.default_rng(0).normal(size=(2, len(ROTATIONS), 3))
POSES = np.concatenate([POSITIONS, QUATERNIONS], axis=1)


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_poses_act_as_their_matrices():
    matrices = np.asarray(pose.to_matrix(POSES))
    close(matrices[:, :3, :3], ROTATIONS.as_matrix())
    close(pose.apply(POSES, POINTS), ROTATIONS.apply(POINTS) + POSITIONS)
    close(pose.to_matrix(pose.compose(POSES, POSES[::-1])), matrices @ matrices[::-1])
    close(pose.to_matrix(pose.inverse(POSES)), np.linalg.inv(matrices))
    close(pose.to_matrix(pose.from_matrix(matrices)), matrices)


def test_rotation_vectors_and_angles():
    close(
        pose.rotation_matrix(pose.quaternion_from_rotation_vector(ROTATIONS.as_rotvec())),
        ROTATIONS.as_matrix(),
    )
    close(pose.rotation_vector(-QUATERNIONS[6:]), ROTATIONS[6:].as_rotvec())
    close(pose.angle_between(QUATERNIONS, -QUATERNIONS[7]), (ROTATIONS.inv() * ROTATIONS[7]).magnitude())


def test_gradients_at_the_identity():
    round_trip = jax.jacrev(lambda v: pose.rotation_vector(pose.quaternion_from_rotation_vector(v)))
    close(round_trip(np.zeros(3)), np.eye(3))
    close(jax.grad(pose.angle_between)(QUATERNIONS[0], QUATERNIONS[0]), 0)


@pytest.mark.parametrize("eye", [(0, -1.6, 1.1), (3, 1, -2), (0.5, 0.2, 4)])
def test_look_at_puts_the_target_on_the_axis_and_up_at_the_top(eye):
    target = (0.5, 0.2, 0.1)
    camera = wm.Camera.look_at(eye, target, 64, 48, fov=90)
    to_camera = pose.inverse(np.array(camera.pose))
    close(pose.apply(to_camera, np.array(target)), (0, 0, np.linalg.norm(np.subtract(eye, target))))
    close((camera.fx, camera.fy, camera.cx, camera.cy), (24, 24, 31.5, 23.5))
    up = (0, 1, 0) if eye[:2] == target[:2] else (0, 0, 1)
    x, y, _ = pose.rotate(to_camera[3:], np.array(up))
    assert abs(x) < 1e-6 > y
