import pytest

import worldmodel as wm

EDGE = 0.1048


@pytest.mark.optimized
def test_a_simulated_cube_is_recovered_and_its_tosses_predicted(experiment, tmp_path):
    metrics = experiment(
        "cube_toss", "parameters={tosses: 32, ensemble: 32}", "method={particles: 32, moves: 4}"
    )
    assert metrics["friction"] == pytest.approx(0.3, abs=0.05)
    assert metrics["restitution"] == pytest.approx(0.35, abs=0.12)
    assert metrics["gravity"] == pytest.approx(9.81, abs=0.1)
    assert metrics["position_error_percent"] < 20
    assert metrics["region_coverage"] >= 5 / 8
    draws = wm.Posterior.load(tmp_path / "out/posterior.h5").draws
    for name, truth in {
        "friction": 0.3,
        "restitution": 0.35,
        "size": EDGE,
        "center_of_mass_x": 0.004,
    }.items():
        assert abs(draws[name].mean() - truth) < 3 * draws[name].std(), name
    predicted = wm.recordings.read_tracks(tmp_path / "out/predictions.csv")
    assert list(predicted) == [str(number) for number in range(3, 32, 4)]
    assert all(track.pose[-1, 2] == pytest.approx(EDGE / 2, abs=0.01) for track in predicted.values())


def test_tracks_in_other_units_are_named(refusal, tmp_path):
    (tmp_path / "mm.csv").write_text("t,x,y,z,qw,qx,qy,qz\n0,0,0,60,1,0,0,0\n0.1,0,0,52,1,0,0,0\n")
    assert "give positions in metres" in refusal("cube_toss", f"data.train={tmp_path}/mm.csv")
