import pytest

import worldmodel as wm


def test_simulated_links_are_fitted_and_their_hinge_predicted(experiment, tmp_path):
    small = "parameters={tosses: 16, ensemble: 8, impact: 0.005}"
    metrics = experiment("hinged_toss", small, "method.iterations=2", "camera.width=32", "camera.height=24")
    assert metrics["position_error_percent"] < 80  # of a link, while friction varies by 15 % between tosses
    assert metrics["region_coverage"] >= 3 / 4
    assert metrics["rotation_error_degrees"] < 50  # a rotation at random is 126° off
    assert metrics["hinge_error_degrees"] < 65  # and an angle 90°
    predicted = wm.recordings.read_tracks(tmp_path / "out/predictions.csv", joints=["hinge"])
    assert list(predicted) == ["3", "7", "11", "15"]
    assert metrics["gravity"] == pytest.approx(9.81, abs=0.3)
