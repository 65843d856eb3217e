import csv

import pytest
from flax.serialization import msgpack_restore

import worldmodel as wm

pytestmark = pytest.mark.optimized


def test_the_planner_crosses_where_driving_straight_is_hit(experiment, tmp_path):
    three_balls = (f"bodies.ball{number}=null" for number in (4, 5, 6))
    metrics = experiment("navigate", *three_balls, "parameters={episodes: 1, demonstrations: 1}")
    assert (metrics["planner_success"], metrics["straight_success"]) == (1, 0)
    assert metrics["tracking_error_mm"] < 10
    assert metrics["last_loss"] < metrics["first_loss"]

    planner, *_ = csv.DictReader((tmp_path / "out/outcomes.csv").read_text().splitlines())
    steps = wm.Posterior.load(tmp_path / "out/posterior.h5").steps
    assert float(planner["arrival"]) == metrics["planner_seconds"] == pytest.approx(0.1 * steps)
    assert msgpack_restore((tmp_path / "out/policy.msgpack").read_bytes())["params"]


def test_balls_must_be_alike(refusal):
    assert "spheres of one size" in refusal("navigate", "bodies.ball2.radius=0.3")
