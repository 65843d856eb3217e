import csv
import math

import jax
import numpy as np
import pytest

import worldmodel as wm
from worldmodel_experiments.search.room import Room


def test_informed_views_find_the_ball_sooner_than_random_ones(experiment, tmp_path):
    metrics = experiment("search", "parameters={scenes: 5, cells: 36}")
    assert metrics["informed_correct"] == metrics["random_correct"] == 1
    assert 1 <= metrics["informed_views"] <= 0.7 * metrics["random_views"]

    rows = list(csv.DictReader((tmp_path / "out/views.csv").read_text().splitlines()))
    assert np.mean([int(row["random"]) for row in rows]) == metrics["random_views"]
    assert wm.Posterior.load(tmp_path / "out/posterior.h5").draws["place"].std(axis=0).max() < 0.1
    assert (tmp_path / "out/report.html").read_text().count("data:image/") == 4


def test_a_view_that_tells_two_equal_guesses_apart_is_worth_one_bit():
    world = wm.World([wm.Body.sphere("ball", 0.1), wm.Body.box("wall", (3, 0.05, 1), fixed=True)])
    behind, in_front = (wm.Camera.look_at((0, y, 0.3), (0, 0, 0.1), 32, 16) for y in (-3, 2))
    with wm.renderer(world, behind) as render:
        room = Room(render, extent=0.5, cells=12, sigma=0.01, outliers=0.01)
        belief = np.full(144, -np.inf)
        belief[[0, -1]] = math.log(0.5)
        views = np.array([behind.pose, in_front.pose])
        information = room.information(np.array([(0, -1.0, 0)]), belief, views, jax.random.key(0))
    assert information.tolist() == pytest.approx([0, math.log(2)], abs=0.04)


@pytest.mark.parametrize(
    ("override", "message"),
    [("bodies.ball=null", "a sphere to find"), ("parameters.cells=8", "more than the ball's radius")],
)
def test_mistakes_are_named(refusal, override, message):
    assert message in refusal("search", override)
