import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from worldmodel.queries import median_angle, median_pose, prediction_regions


def test_a_median_pose_sides_with_the_majority_whatever_the_quaternions_signs():
    upright, tipped = Rotation.from_euler("x", [[10], [100]], degrees=True).as_quat(scalar_first=True)
    poses = [[0, 0, 1, *upright], [0, 0, 1, *-upright], [0, 0, 1, *upright], [1, 0, 1, *tipped]]
    paths = np.stack([poses, poses], axis=1)
    np.testing.assert_allclose(median_pose(paths), [poses[0]] * 2, atol=2e-3)


def test_the_median_of_a_triangle_is_its_fermat_point():
    poses = [[*corner, 1, 0, 0, 0] for corner in [(-1, 0, 0), (1, 0, 0), (0, 2, 0)]]
    np.testing.assert_allclose(median_pose(poses)[:3], [0, 3**-0.5, 0], atol=1e-3)


def test_a_median_angle_goes_round_the_circle():
    assert median_angle([3.0, 3.1, 3.1 + 2 * np.pi, -3.0, 0.5, 3.1, -3.1]) == pytest.approx(3.1, abs=0.01)


def test_regions_hold_their_share_of_outcomes_even_if_the_ensembles_are_too_narrow():
    rng, shape = np.random.default_rng(0), np.array([[3, 3], [-1, 1]])
    ensembles, outcomes = 0.2 * rng.normal(size=(1000, 32, 2)) @ shape, rng.normal(size=(1000, 2)) @ shape
    regions = prediction_regions(
        ensembles[:500], list(zip(ensembles[500:], outcomes[500:], strict=True)), 0.8
    )
    inside = [region.contains(point) for region, point in zip(regions, outcomes, strict=False)]
    assert np.mean(inside) == pytest.approx(0.8, abs=0.06)
    assert np.median([region.degrees for region in regions]) == pytest.approx(45, abs=2)
    with pytest.raises(ValueError, match="at least 9 known outcomes, not 8"):
        prediction_regions(ensembles, list(zip(ensembles[:8], outcomes, strict=False)))
