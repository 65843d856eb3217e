"""Pose tracks as people really save them read the same as clean ones, or the error names the cause."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from worldmodel.recordings import Track, read_tracks

CLEAN = """\
toss,t,x,y,z,qw,qx,qy,qz,vx,vy,vz,wx,wy,wz
7,0.0,0.1,-0.2,0.3,1.0,0.0,0.0,0.0,1.5,0.0,-0.5,0.0,2.0,0.0
7,0.01,0.115,-0.2,0.295,0.6,0.0,0.8,0.0,1.5,0.0,-0.6,0.0,2.0,0.0
3,0.0,1.25,0.5,1e-1,0.0,1.0,0.0,0.0,0.0,0.25,0.0,-3.0,0.0,0.0
"""
HEADER, *ROWS = CLEAN.splitlines()
VALUES = np.loadtxt(ROWS, delimiter=",")[:, 1:]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "tracks.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_tracks(tmp_path / "tracks.csv", **options)

    return read


def by_cell(change, separator=","):
    return "\n".join(separator.join(change(line.split(","))) for line in CLEAN.splitlines())


def flat(tracks):
    return np.vstack(
        [np.column_stack([t.time, t.pose, t.velocity, t.angular_velocity]) for t in tracks.values()]
    )


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": by_cell(lambda cells: [f'"{cell.replace(".", ",")}"' for cell in cells]),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "spaces, as NumPy saves": "# " + CLEAN.replace(",", "   "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "a title in Windows-1252": ("Würfel; Versuch 2, x und y\n\n" + CLEAN).encode("cp1252"),
    "Excel's separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "other column order": by_cell(lambda cells: cells[::-1]),
    "capitals": CLEAN.upper(),
    "other names": CLEAN.replace("toss,t,", "Track ID,Time (s),").replace("qw", "q_w"),
    "more columns": by_cell(lambda cells: ["", *cells, "note", ""]),
    "blank rows and comments": CLEAN.replace("\n", "\n\n,,,\n  \n# checked, twice\n"),
    "rows out of order, one of them twice": "\n".join([HEADER, ROWS[1], ROWS[2], ROWS[0], ROWS[1]]),
    "two files joined": "\n".join([HEADER, *ROWS[:2], "\ufeff" + HEADER, ROWS[2]]),
    "names with decimals": CLEAN.replace("\n7,", "\n7.0,").replace("\n3,", "\n3.0,"),
    "typeset minus": CLEAN.replace(",-", ",−"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_saved_forms_read_the_same(read, content):
    tracks = read(content)
    assert [(name, len(track.time)) for name, track in tracks.items()] == [("7", 2), ("3", 1)]
    np.testing.assert_allclose(flat(tracks), VALUES)


def test_only_times_and_poses_are_needed(read):
    ((name, track),) = read("t,x,y,z,qw,qx,qy,qz\n2,1,2,3,0.71,0.71,0,0").items()
    assert (name, track.velocity, track.angular_velocity) == ("0", None, None)
    np.testing.assert_allclose(track.pose, [[1, 2, 3, 0.5**0.5, 0.5**0.5, 0, 0]])


def test_a_tum_trajectory_needs_no_options(read):
    text = "# ground truth trajectory\n# timestamp tx ty tz qx qy qz qw\n1305031098.6659 1.3 0.6 1.6 0.6 0 0 0.8\n"
    track = read(text)["0"]
    assert (track.time.tolist(), track.pose.tolist()) == (
        [1305031098.6659],
        [[1.3, 0.6, 1.6, 0.8, 0.6, 0, 0]],
    )


@pytest.mark.parametrize("names", [("007", "NA"), ("#1", "#2"), ("1.0", "1.1")])
def test_names_stay_text(read, names):
    assert tuple(read(CLEAN.replace("\n7,", f"\n{names[0]},").replace("\n3,", f"\n{names[1]},"))) == names


def test_units_and_headings_of_ones_own(read):
    content = CLEAN.replace(",t,x,", ",clock [ms],East (mm),").replace("wy", "wy (deg/s)")
    factors = np.ones(14)
    factors[[0, 1, 12]] = 1e-3, 1e-3, np.pi / 180
    np.testing.assert_allclose(flat(read(content, columns={"t": "clock", "x": "east"})), VALUES * factors)
    with pytest.raises(ValueError, match="no column for track"):
        read(CLEAN, columns={"track": "body"})
    with pytest.raises(ValueError, match="Did you mean 'qw'"):
        read(CLEAN, columns={"qww": "w"})


@pytest.mark.parametrize("lost", ["7,0.005" + "," * 13, "7,0.005" + ",NaN" * 13, "7,0.005" + ",0" * 13])
def test_a_lost_frame_is_left_out_with_a_warning(read, lost):
    with pytest.warns(UserWarning, match="left out 1 of 4 rows.*line 3"):
        np.testing.assert_allclose(flat(read("\n".join([HEADER, ROWS[0], lost, *ROWS[1:]]))), VALUES)


def test_a_missing_velocity_keeps_its_pose(read):
    np.testing.assert_equal(read(CLEAN.replace("-0.6", ""))["7"].velocity[1], [1.5, 0, np.nan])


def test_joints_are_read_with_the_poses(read):
    content = "t,x,y,z,qw,qx,qy,qz,Hinge (deg),hinge_rate\n0,0,0,0,1,0,0,0,90,2"
    track = read(content, joints=["hinge"])["0"]
    assert (track.joint_position.item(), track.joint_velocity.item()) == (np.pi / 2, 2)
    assert read(content)["0"].joint_position is None
    with pytest.raises(ValueError, match="no column for knee"):
        read(content, joints=["knee"])


def test_interpolation_goes_the_short_way_round(read):
    track = read("t,x,y,z,qw,qx,qy,qz,hinge\n0,0,0,0,1,0,0,0,3\n2,4,0,0,-0.6,-0.8,0,0,-3", joints=["hinge"])[
        "0"
    ]
    found = track.at([1, 5])
    np.testing.assert_allclose(found.pose, [[2, 0, 0, 0.8**0.5, 0.2**0.5, 0, 0], [4, 0, 0, 0.6, 0.8, 0, 0]])
    np.testing.assert_allclose(found.joint_position[:, 0], [np.pi, 2 * np.pi - 3])
    assert found[1:].time.tolist() == [5]


def test_the_final_state_of_a_flight_and_the_errors_of_another():
    time, velocity, spin = np.arange(-9, 1) / 150, [0.3, 0, -1], [2, -6, 3]
    rotations = Rotation.from_rotvec(np.outer(time, spin)) * Rotation.from_quat([0.6, 0, 0, 0.8])
    path = np.outer(time, velocity) + np.outer(time**2 / 2, [0, 0, -9.7])
    hinge = np.angle(np.exp(1j * (3.15 + 4 * time)))
    track = Track.of(time, np.c_[path, rotations.as_quat(scalar_first=True), hinge])
    state = track.final_state(0.03, acceleration=[0, 0, -9.7])
    np.testing.assert_allclose(state, [0, 0, 0, 0.8, 0.6, 0, 0, 3.15, *velocity, *spin, 4], atol=1e-9)
    assert np.isnan(track[:1].final_state(0.03)[8:]).all()
    other = Track.of([0], [[0, 3, 4, -1, 0, 0, 0, 3]])
    np.testing.assert_allclose(track.errors(other), [[5, 2 * np.arccos(0.8), 0.15]])


MISTAKES = {
    "is empty": "\n\n",
    "no row with a time": HEADER,
    "no column for qw": CLEAN.replace("qw", "w"),
    "no column for vz": CLEAN.replace("vz", "speed"),
    "no column for t, x, y": "\n".join(ROWS),
    "two columns for x": CLEAN.replace("vx", "X"),
    r"unit of 'x \(ft\)'": CLEAN.replace(",x,", ",x (ft),"),
    "line 3: x is '0.115 m'": CLEAN.replace("0.115", "0.115 m"),
    "line 3: x is '1e999'": CLEAN.replace("0.115", "1e999"),
    "line 4: toss is empty": CLEAN.replace("\n3,", "\n,"),
    "line 4: .* has 13 cells": CLEAN[:-9],
    "line 2: .* separate the cells by semicolons": CLEAN.replace(".", ","),
    "mixes decimal marks.*line 4: x is '1,25'": CLEAN.replace(",", ";").replace("1.25", "1,25"),
    "decimals or thousands": 't,x,y,z,qw,qx,qy,qz\n0,"1,250",0,0,1,0,0,0',
    "line 3: .* its length is 8": CLEAN.replace("0.8", "8"),
    "lines 2 and 4: .* column `track`": CLEAN.replace("toss", "throw"),
    "never closed": CLEAN + '"' + CLEAN * 1000,
    "save its table as CSV": b"PK\x03\x04....",
    "UTF-16 with no byte-order mark": CLEAN.encode("utf-16-be"),
    "not a text file": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
}


@pytest.mark.parametrize(("cause", "content"), MISTAKES.items(), ids=MISTAKES)
def test_the_error_names_the_file_and_the_cause(read, cause, content):
    with pytest.raises(ValueError, match=rf"tracks\.csv.*{cause}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"cannot read .*absent\.csv"):
        read_tracks(tmp_path / "absent.csv")


def test_real_tosses_read_as_numpy_reads_them(data):
    path = data / "cube_tosses" / "train.csv"
    tracks = read_tracks(path)
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    assert list(tracks) == [f"{toss:g}" for toss in np.unique(table[:, 0])]
    np.testing.assert_allclose(flat(tracks), table[:, 1:], atol=1e-3)
