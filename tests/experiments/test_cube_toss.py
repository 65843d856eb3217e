import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel_experiments.cube_toss.outputs import regions
from worldmodel_experiments.cube_toss.predictions import Prediction
from worldmodel_experiments.cube_toss.tosses import Toss, cut, fit_flights, start_state

pytestmark = pytest.mark.optimized

EDGE = 0.1048


def test_a_simulated_cube_is_recovered_and_its_tosses_predicted(experiment, tmp_path):
    metrics = experiment(
        "cube_toss", "parameters={tosses: 32, ensemble: 32}", "method={particles: 32, moves: 4}"
    )
    assert metrics["friction"] == pytest.approx(0.3, abs=0.05)
    assert metrics["restitution"] == pytest.approx(0.35, abs=0.12)
    assert metrics["position_error_percent"] < 20
    assert metrics["region_coverage"] >= 5 / 8
    predicted = wm.recordings.read_tracks(tmp_path / "out/predictions.csv")
    assert list(predicted) == [str(number) for number in range(3, 32, 4)]
    assert all(track.pose[-1, 2] == pytest.approx(EDGE / 2, abs=0.01) for track in predicted.values())


def flight(rng, gravity, center):
    """In closed form: the centre of mass on a parabola, and a constant spin."""
    time, spin, velocity = np.arange(60) / 150, rng.normal(0, 6, 3), rng.normal(0, 0.3, 3)
    rotations = Rotation.from_rotvec(np.outer(time, spin)) * Rotation.random(rng=rng)
    path = np.array([0, 0, 0.3]) + np.outer(time, velocity) - np.outer(gravity * time**2 / 2, (0, 0, 1))
    poses = np.hstack([path - rotations.apply(center), rotations.as_quat(scalar_first=True)])
    return wm.recordings.Track(time, poses), spin


def test_flights_give_gravity_the_centre_of_mass_and_the_spin():
    rng, center = np.random.default_rng(0), np.array([0.004, -0.003, 0.001])
    tracks, spins = zip(*(flight(rng, 9.7, center) for _ in range(12)), strict=True)
    tosses = [cut("", track, EDGE) for track in tracks]
    gravity, found = fit_flights(tosses, 9.81, EDGE)
    np.testing.assert_allclose([gravity, *found], [9.7, *center], atol=1e-4)
    np.testing.assert_allclose(start_state(tosses[0].flight, gravity, found)[10:], spins[0], atol=1e-3)
    for toss in tosses:
        assert toss.landing.pose[0, 2] > EDGE * 3**0.5 / 2 >= toss.landing.pose[1, 2]


def test_a_name_is_never_a_formula():
    named = [
        Prediction(Toss(name, None, None), None, None, np.zeros(2), np.eye(2)) for name in ("=1+1", "-7")
    ]
    assert [row.split(",")[0] for row in regions(named, 1).splitlines()[1:]] == ["'=1+1", "-7"]


def test_tracks_in_other_units_are_named(refusal, tmp_path):
    (tmp_path / "mm.csv").write_text("t,x,y,z,qw,qx,qy,qz\n0,0,0,60,1,0,0,0\n0.1,0,0,52,1,0,0,0\n")
    assert "give positions in metres" in refusal("cube_toss", f"data.train={tmp_path}/mm.csv")
