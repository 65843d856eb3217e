"""Undistortion, against OpenCV's own functions and against scenes whose images are known exactly."""

import json

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from worldmodel.recordings import read_camera, read_frames

SIZE = WIDTH, HEIGHT = 96, 72
K = np.array([[70, 0, 47.2], [0, 72, 36.4], [0, 0, 1]])
P = np.array([[55, 0, 46, -3], [0, 56, 35, 0], [0, 0, 1, 0]])
R = Rotation.from_rotvec([0.03, -0.05, 0.02]).as_matrix()
COEFFICIENTS = [-0.2, 0.05, 0.004, -0.006, 0.01, 0.03, -0.01, 0.004, 0.01, -0.004, 0.008, 0.003, 0.04, -0.06]
LENSES = {
    "radial and tangential": ("plumb_bob", COEFFICIENTS[:4]),
    "plumb bob": ("plumb_bob", COEFFICIENTS[:5]),
    "rational": ("rational_polynomial", COEFFICIENTS[:8]),
    "thin prism": (None, COEFFICIENTS[:12]),
    "tilted": (None, COEFFICIENTS),
    "fisheye": ("equidistant", [-0.04, 0.02, -0.01, 0.003]),
    "ideal fisheye": ("equidistant", [0.0] * 4),
}
ROW, COLUMN = np.indices((HEIGHT, WIDTH))


@pytest.fixture
def undistort(tmp_path):
    def undistort(raw, **fields):
        calibration = tmp_path / "camera.json"
        calibration.write_text(
            json.dumps({"width": WIDTH, "height": HEIGHT, **fields}, default=np.ndarray.tolist)
        )
        np.save(tmp_path / "raw.npy", raw)
        frames = read_frames(tmp_path / "raw.npy", calibration=calibration)
        return frames[0], read_camera(calibration, undistorted=True)

    return undistort


@pytest.mark.parametrize("stereo", [False, True])
@pytest.mark.parametrize(("model", "coefficients"), LENSES.values(), ids=LENSES)
def test_colour_is_what_opencv_gives(undistort, model, coefficients, stereo):
    waves = [
        np.sin(COLUMN / 2),
        np.sin(ROW / 2),
        np.cos((ROW + COLUMN) / 3),
    ]  # a tenth of a pixel is 6 levels
    raw = np.rint(128 + 120 * np.stack(waves, axis=-1)).astype(np.uint8)
    found, _ = undistort(
        raw, K=K, D=coefficients, distortion_model=model, **({"R": R, "P": P} if stereo else {})
    )

    module = cv2.fisheye if model == "equidistant" else cv2
    target = (R, P[:, :3].astype(float)) if stereo else (np.eye(3), K)
    u, v = module.initUndistortRectifyMap(K, np.array(coefficients), *target, SIZE, cv2.CV_32FC1)
    inside = (u >= 0) & (u <= WIDTH - 1) & (v >= 0) & (v <= HEIGHT - 1)
    outside = (u < -0.51) | (u > WIDTH - 0.49) | (v < -0.51) | (v > HEIGHT - 0.49)
    assert inside.mean() > 0.6
    np.testing.assert_allclose(
        found[inside], cv2.remap(raw, u, v, cv2.INTER_LINEAR)[inside].astype(int), atol=2
    )
    assert not found[outside].any()


def test_depth_is_never_blended_across_an_edge_or_a_hole(undistort):
    raw = np.random.default_rng(0).choice(np.float32([0, 1, 3]), (HEIGHT, WIDTH))
    found, _ = undistort(raw, K=K, D=COEFFICIENTS[:5])
    u, v = cv2.initUndistortRectifyMap(K, np.array(COEFFICIENTS[:5]), None, K, SIZE, cv2.CV_32FC1)
    np.testing.assert_array_equal(found, cv2.remap(raw, u, v, cv2.INTER_NEAREST), strict=True)


def test_rectified_depth_is_along_the_rectified_axis(undistort):
    found, camera = undistort(np.full((HEIGHT, WIDTH), 2.0), K=K, D=COEFFICIENTS[:5], R=R, P=P)
    rays = np.stack([(COLUMN - camera.cx) / camera.fx, (ROW - camera.cy) / camera.fy, np.ones(ROW.shape)], -1)
    points = (rays * found[..., None])[found > 0] @ R  # back in the raw camera's frame
    assert len(points) > 4000
    np.testing.assert_allclose(points[:, 2], 2, rtol=1e-6)


@pytest.mark.parametrize("fisheye", [False, True])
def test_skew_is_removed(undistort, fisheye):
    skewed, ray = K + np.array([[0, 14, 0], [0, 0, 0], [0, 0, 0]]), np.array([0.1, 0.4, 1])
    lens = {"distortion_model": "equidistant", "D": [0.0] * 4} if fisheye else {}
    if fisheye:
        u, v = cv2.fisheye.distortPoints(ray[None, None, :2], K, np.zeros(4), alpha=14 / K[0, 0]).ravel()
    else:
        u, v, _ = skewed @ ray
    spot = np.exp(-((COLUMN - u) ** 2 + (ROW - v) ** 2) / 4)
    found, _ = undistort(np.stack([spot] * 3, axis=-1), K=skewed, **lens)
    centre = [np.average(axis, weights=found[..., 0]) for axis in (COLUMN, ROW)]
    np.testing.assert_allclose(centre, (K @ ray)[:2], atol=0.1)


def test_a_polynomial_that_turns_back_does_not_mirror_the_image(undistort):
    found, camera = undistort(np.ones((HEIGHT, WIDTH)), K=K, D=[-1, 0, 0, 0, 0])
    radius = np.hypot((COLUMN - camera.cx) / camera.fx, (ROW - camera.cy) / camera.fy)
    turning_point = 3**-0.5  # of r - r³
    assert found[radius < turning_point - 0.02].all()
    assert not found[radius > turning_point + 0.02].any()


@pytest.mark.parametrize(
    ("lens", "message"),
    [
        ({"D": [0.1, 0, 0, 0]}, "may be a fisheye's.*distortion_model"),
        ({"k1": 0.1, "k2": 0, "k3": 0, "k4": 0}, "may be a fisheye's"),
        ({"distortion_model": "fov", "D": [0.9]}, "model is 'fov'"),
        (
            {"model": "Inverse Brown Conrady", "coeffs": [0.1, 0, 0, 0, 0]},
            "only Brown-Conrady and equidistant",
        ),
    ],
)
def test_a_lens_that_is_not_known_is_never_guessed(undistort, tmp_path, lens, message):
    with pytest.raises(ValueError, match=f"camera.json: .*{message}"):
        undistort(np.ones((HEIGHT, WIDTH)), K=K, **lens)
    with pytest.warns(UserWarning, match=message):
        read_camera(tmp_path / "camera.json")
