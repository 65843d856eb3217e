import numpy as np
import pytest

from worldmodel_experiments.collision.scores import brier, calibration_error

pytestmark = pytest.mark.optimized


def test_forecasts_beat_the_base_rate_and_constant_velocity(experiment, tmp_path):
    metrics = experiment("collision", "parameters={episodes: 24, futures: 32}", "method.moves=5")
    assert metrics["brier"] < min(metrics["brier_base_rate"], metrics["brier_constant_velocity"])
    assert metrics["uncertain_share"] > 0.15
    chances, _, _, touched = np.loadtxt(tmp_path / "out/forecasts.csv", delimiter=",", skiprows=1).T
    assert np.mean((chances - touched) ** 2) == pytest.approx(metrics["brier"])


def test_scores_of_a_case_worked_by_hand():
    chances, happened = np.array([0.05, 0.05, 0.75, 0.75]), np.array([False, False, True, False])
    assert calibration_error(chances, happened) == pytest.approx((0.05 + 0.25) / 2)
    assert brier(chances, happened) == pytest.approx((2 * 0.05**2 + 0.25**2 + 0.75**2) / 4)


def test_it_needs_two_bodies(refusal):
    assert "two bodies, not 1" in refusal("collision", "bodies.ball=null")
