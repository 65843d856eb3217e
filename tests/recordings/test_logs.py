"""Joint logs as people really save them read the same as clean ones, or the error names the cause."""

import numpy as np
import pytest

from worldmodel.recordings import Log, read_logs, to_csv

CLEAN = """\
segment,t,slide,swing,slide_rate,swing_rate,motor
a,0.0,0.1,3.0,0.5,-2.0,1.5
a,0.02,0.11,2.96,0.4,-2.5,1.5
b,0.0,-0.2,0.25,0.0,0.0,-1.0
"""
HEADER, *ROWS = CLEAN.splitlines()
VALUES = np.loadtxt(ROWS, delimiter=",", usecols=range(1, 7))


@pytest.fixture
def read(tmp_path):
    def read(content, joints=("slide", "swing"), actuators=("motor",)):
        (tmp_path / "log.csv").write_text(content)
        return read_logs(tmp_path / "log.csv", joints, actuators)

    return read


def flat(logs):
    return np.vstack([np.column_stack([x.time, x.position, x.velocity, x.control]) for x in logs.values()])


SAVED = {
    "clean": CLEAN,
    "a title, semicolons and decimal commas": "Run 4\n\n" + CLEAN.replace(",", ";").replace(".", ","),
    "other column order": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "other spellings": "\n".join(
        ["Segment,Time [s],SLIDE,Swing (rad),slide rate,Swing-Rate,Motor (N)", *ROWS]
    ),
    "rows out of order": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0]]),
    "a control only where it changes": CLEAN.replace("-2.5,1.5", "-2.5,"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_forms_read_the_same(read, content):
    logs = read(content)
    assert list(logs) == ["a", "b"]
    np.testing.assert_allclose(flat(logs), VALUES)


def test_units_are_converted(read):
    content = CLEAN.replace(",t,slide,swing,", ",t (ms),slide [mm],swing (deg),")
    np.testing.assert_allclose(flat(read(content)), VALUES * [1e-3, 1e-3, np.pi / 180, 1, 1, 1])


def test_only_times_and_joints_are_needed(read):
    with pytest.warns(UserWarning, match="control of motor, so it is 0"):
        found = flat(read("t,slide,swing\n0,1,2\n1,,3"))
    np.testing.assert_equal(found, [[0, 1, 2, np.nan, np.nan, 0], [1, np.nan, 3, np.nan, np.nan, 0]])


@pytest.mark.parametrize("header", ["t,knee,knee", "t,knee,knee_control", "t,Knee (rad),Knee (N m)"])
def test_an_actuator_may_have_its_joints_name(read, header):
    log = read(f"{header}\n0,1,2", ["knee"], ["knee"])["0"]
    assert (log.position.item(), log.control.item()) == (1, 2)


def test_names_that_differ_only_slightly_stay_apart(read):
    log = read("t,Arm,arm[1],arm[0],arm\n0,1,2,3,4", ["arm[0]", "arm[1]", "arm"], ["Arm"])["0"]
    assert (log.position.tolist(), log.control.item()) == ([[3, 2, 4]], 1)


def test_a_misspelt_actuator_is_not_silently_zero(read):
    with pytest.warns(UserWarning, match="control of motor, so it is 0.*not read: motr"):
        read(CLEAN.replace("motor", "motr"))


MISTAKES = {
    "no column for swing": CLEAN.replace("swing,", "pole,"),
    "two columns for slide": CLEAN.replace("slide_rate", "Slide"),
    r"unit of 'swing \(turns\)'": CLEAN.replace("swing,", "swing (turns),"),
    "no row under its header": HEADER,
    "line 3: t is empty": CLEAN.replace("0.02", ""),
    "lines 2 and 4: .* column `segment`": "\n".join(line.partition(",")[2] for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize(("cause", "content"), MISTAKES.items(), ids=MISTAKES)
def test_the_error_names_the_file_and_the_cause(read, cause, content):
    with pytest.raises(ValueError, match=rf"log\.csv.*{cause}"):
        read(content)


def test_what_is_written_reads_back_and_is_never_a_formula(read):
    rows = {"a,b": [[0.1, np.nan], [0.2, 1e-9]], "=1+1": [0, 1], "-7": [0, 1]}
    logs = read(to_csv(["segment", "t", "knee"], rows), ["knee"], [])
    assert list(logs) == ["a,b", "'=1+1", "-7"]
    np.testing.assert_equal(flat(logs)[:2, :2], rows["a,b"])


def irregular():
    time, angle = np.array([5, 5.1, 5.25, 5.5, 5.6, 5.7]), np.array([3.0, 3.1, 3.25, np.nan, 3.6, 3.7])
    wrapped = np.angle(np.exp(1j * angle))[:, None]
    return Log(time, wrapped, np.full((6, 1), np.nan), np.arange(6.0)[:, None]), angle


def test_a_wrapped_angle_with_a_gap_is_made_continuous_and_given_rates():
    log, angle = irregular()
    np.testing.assert_allclose(log.unwrapped([True], near=[-2]).position[:, 0], angle - 2 * np.pi)
    np.testing.assert_allclose(log.with_rates().velocity[:, 0], [1, 1, 1, np.nan, 1, 1])
    assert [each.time.tolist() for each in log.pieces(0.7)] == [[5, 5.1, 5.25, 5.5, 5.6]]


def test_fixed_steps_get_the_mean_control_and_the_first_row_within_them():
    log, _ = irregular()
    positions, delays, controls = log.stepped(0.2, 5)
    np.testing.assert_equal(positions[:, 0], [*log.position[[0, 2, 3, 4], 0], np.nan])
    np.testing.assert_allclose(delays, [0, 0.05, 0.1, 0, 0], atol=1e-12)
    np.testing.assert_allclose(controls[:, 0], [0.5, 1.75, 2.5, 4.5, 5])
