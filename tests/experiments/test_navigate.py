import csv

import pytest

pytestmark = pytest.mark.optimized


def test_the_planner_crosses_where_driving_straight_is_hit(experiment, tmp_path):
    metrics = experiment("navigate", "parameters={episodes: 8, demonstrations: 4, steps: 60, epochs: 8}")
    assert metrics["planner_success"] >= 7 / 8
    assert metrics["straight_success"] < metrics["policy_success"]
    assert metrics["straight_success"] <= 0.5
    assert metrics["tracking_error_mm"] < 10
    assert metrics["last_loss"] < metrics["first_loss"]

    rows = list(csv.DictReader((tmp_path / "out/outcomes.csv").read_text().splitlines()))
    assert len(rows) == 3 * 8
    assert (tmp_path / "out/report.html").read_text().count("data:image/") == 4
    assert (tmp_path / "out/policy.msgpack").stat().st_size > 100_000


@pytest.mark.parametrize(
    ("override", "message"),
    [("bodies.ball2.radius=0.3", "spheres of one size"), ("parameters.futures=500", "at most particles")],
)
def test_mistakes_are_named(refusal, override, message):
    assert message in refusal("navigate", override)
