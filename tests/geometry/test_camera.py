import cv2
import jax
import numpy as np

import worldmodel as wm


def test_projection_is_opencvs_and_unproject_undoes_it():
    camera, matrix = (
        wm.Camera(64, 48, 61.3, 58.9, 30.2, 25.7),
        np.array([(61.3, 0, 30.2), (0, 58.9, 25.7), (0, 0, 1)]),
    )
    points = np.random.default_rng(0).uniform((-1, -1, 1), (1, 1, 3), (20, 3))
    pixels = cv2.projectPoints(points, np.zeros(3), np.zeros(3), matrix, None)[0][:, 0]
    np.testing.assert_allclose(camera.project(points), pixels, atol=1e-12)
    np.testing.assert_allclose(camera.unproject(*pixels.T) * points[:, 2:], points, atol=1e-12)
    there_and_back = jax.jit(lambda points: camera.unproject(*camera.project(points).T))(points)
    np.testing.assert_allclose(there_and_back, points / points[:, 2:], atol=1e-6)


def test_a_resized_camera_is_one_that_was_made_at_that_size():
    large, small = (wm.Camera.look_at((1, 2, 3), (0, 0, 0), 16 * side, 12 * side) for side in (10, 3))
    points = np.random.default_rng(0).uniform((-1, -1, 1), (1, 1, 3), (20, 3))
    np.testing.assert_allclose(large.resized(48, 36).project(points), small.project(points), atol=1e-12)


def test_an_image_is_resampled_to_another_camera():
    camera, image = wm.Camera(7, 5, 10, 10, 3, 2), np.arange(35).reshape(5, 7)
    np.testing.assert_array_equal(camera.subsampled(2).resample(image, camera), image[::2, ::2])
    shifted = wm.Camera(7, 5, 10, 10, 1, 2).resample(image, camera)
    np.testing.assert_array_equal(shifted, np.hstack([image[:, 2:], np.full((5, 2), np.nan)]))
