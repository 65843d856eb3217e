import numpy as np
import pytest

import worldmodel as wm

pytestmark = pytest.mark.optimized


def test_informed_views_find_the_ball_sooner_than_random_ones(experiment, tmp_path):
    three_screens = (f"bodies.screen{number}=null" for number in (4, 5, 6))
    small = (
        "camera.width=48",
        "camera.height=16",
        "parameters={scenes: 3, extent: 0.8, cells: 24, stations: 6}",
    )
    metrics = experiment("search", *three_screens, *small)
    assert metrics["informed_correct"] == metrics["random_correct"] == metrics["random_useful_correct"] == 1
    assert 1 <= metrics["informed_views"] <= 0.7 * metrics["random_views"]

    views = np.genfromtxt(tmp_path / "out/views.csv", delimiter=",", names=True)
    assert views["random"].mean() == metrics["random_views"]
    assert wm.Posterior.load(tmp_path / "out/posterior.h5").draws["place"].std(axis=0).max() < 0.1


@pytest.mark.parametrize(
    ("override", "message"),
    [("bodies.ball=null", "a sphere to find"), ("parameters.cells=8", "more than the ball's radius")],
)
def test_mistakes_are_named(refusal, override, message):
    assert message in refusal("search", override)
