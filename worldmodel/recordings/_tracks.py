"""Pose tracks in CSV, as a motion-capture system or a tag tracker gives them."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from .._runtime import checks
from ._series import (
    JOINT_RATES,
    JOINT_UNITS,
    LENGTHS,
    SECONDS,
    SPEEDS,
    SPINS,
    TIME_NAMES,
    by_name,
    split_heading,
    unit_of,
)
from ._tables import Table, read_table

POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
VELOCITY = ("vx", "vy", "vz")
ANGULAR_VELOCITY = ("wx", "wy", "wz")
COLUMNS = ("track", "t", *POSE, *VELOCITY, *ANGULAR_VELOCITY)
OTHER_NAMES = dict.fromkeys(("toss", "trial", "trackid"), "track") | dict.fromkeys(TIME_NAMES, "t")
TUM_POSITION = ("tx", "ty", "tz")  # used only if there is no x, y and z, since they may also be torques

UNITS = {
    "t": SECONDS,
    **dict.fromkeys(POSE[:3], LENGTHS),
    **dict.fromkeys(VELOCITY, SPEEDS),
    **dict.fromkeys(ANGULAR_VELOCITY, SPINS),
}

# A quaternion's length may be this far from 1, which allows for rounding to two decimals.
LENGTH_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Track:
    """The poses of one body over time, in order. Times need not be evenly spaced. `track[a:b]` gives some frames.

    Attributes:
        time: (frames,), in seconds.
        pose: (frames, 7).
        velocity: (frames, 3) in the world frame, with NaN where a cell was empty. None if the file has none.
        angular_velocity: Likewise, in radians per second.
        joint_position: (frames, joints), for a body that has joints. None if none was asked for.
        joint_velocity: Their rates, as for `velocity`.
    """

    time: np.ndarray
    pose: np.ndarray
    velocity: np.ndarray | None = None
    angular_velocity: np.ndarray | None = None
    joint_position: np.ndarray | None = None
    joint_velocity: np.ndarray | None = None

    @classmethod
    def of(cls, time: ArrayLike, coordinates: ArrayLike) -> Self:
        """From a row for each frame that holds a pose, whose quaternion is normalised, and then any joints."""
        position, quaternion, joints = np.split(np.asarray(coordinates, float), [3, 7], axis=1)
        pose = np.hstack([position, quaternion / np.linalg.norm(quaternion, axis=1, keepdims=True)])
        return cls(np.asarray(time, float), pose, joint_position=joints if joints.size else None)

    @property
    def coordinates(self) -> np.ndarray:
        """A row for each frame: the pose, and then any joints."""
        return self.pose if self.joint_position is None else np.hstack([self.pose, self.joint_position])

    def __getitem__(self, frames: slice) -> Self:
        return type(self)(**{name: rows[frames] for name, rows in vars(self).items() if rows is not None})

    def at(self, times: ArrayLike) -> Self:
        """The track at other times, interpolated linearly, and held before its first frame and after its last.

        Rotations and joints go the short way round from one frame to the next, so a joint's angle is not wrapped.
        """
        times = np.atleast_1d(np.asarray(times, float))
        fields = {name: rows for name, rows in vars(self).items() if rows is not None and name != "time"}
        flips = np.sum(self.pose[1:, 3:] * self.pose[:-1, 3:], axis=1) < 0
        signs = np.cumprod(np.append(1, np.where(flips, -1, 1)))
        fields["pose"] = np.hstack([self.pose[:, :3], self.pose[:, 3:] * signs[:, None]])
        if self.joint_position is not None:
            fields["joint_position"] = np.unwrap(self.joint_position, axis=0)
        for name, rows in fields.items():
            columns = [np.interp(times, self.time, column) for column in rows.T]
            fields[name] = np.reshape(columns, (len(columns), len(times))).T
        fields["pose"][:, 3:] /= np.linalg.norm(fields["pose"][:, 3:], axis=1, keepdims=True)
        return type(self)(times, **fields)

    def errors(self, other: "Track") -> np.ndarray:
        """For each frame of `other`: the distance to it, then the angles between the rotations and in each joint."""
        ours, theirs = self.at(other.time).coordinates, other.coordinates
        turn = 2 * np.arccos(abs(np.sum(ours[:, 3:7] * theirs[:, 3:7], axis=1)).clip(max=1))
        joints = abs(np.angle(np.exp(1j * (ours[:, 7:] - theirs[:, 7:]))))
        return np.column_stack([np.linalg.norm(ours[:, :3] - theirs[:, :3], axis=1), turn, joints])

    def final_state(self, seconds: float, acceleration: ArrayLike = (0, 0, 0)) -> np.ndarray:
        """The coordinates at the last frame, then the velocity, the angular velocity and the joints' rates.

        They come from least-squares lines through the last `seconds`, or the last two frames, less a known
        acceleration such as gravity. Recorded rates tend to lag, so only a track of one frame gives its own, or NaN.
        """
        if len(self.time) == 1:
            sizes = 3, 3, self.coordinates.shape[1] - 7
            rates = zip((self.velocity, self.angular_velocity, self.joint_velocity), sizes, strict=True)
            return np.hstack(
                [self.coordinates[0], *(np.full(n, np.nan) if x is None else x[0] for x, n in rates)]
            )
        last = self[-max(2, np.sum(self.time >= self.time[-1] - seconds)) :]
        time, rotations = last.time - last.time[-1], Rotation.from_quat(last.pose[:, 3:], scalar_first=True)
        lines = [
            last.pose[:, :3] - np.outer(time**2 / 2, np.asarray(acceleration)),
            (rotations * rotations[-1].inv()).as_rotvec(),
            np.unwrap(last.coordinates[:, 7:], axis=0),
        ]
        slopes, now = np.polyfit(time, np.hstack(lines), 1)
        rotation = Rotation.from_rotvec(now[3:6]) * rotations[-1]
        return np.hstack([now[:3], rotation.as_quat(scalar_first=True), now[6:], slopes])


def read_tracks(
    path: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None, joints: Sequence[str] = ()
) -> dict[str, Track]:
    """The tracks in a CSV file, by name, in the order in which they first appear.

    The file needs the columns t, x, y, z, qw, qx, qy and qz, and may have vx, vy, vz and wx, wy, wz. A column
    `track`, `toss` or `trial` names the track of each row. Without one there is a single track, named "0".
    Values are in SI units, unless a heading says otherwise, as "x (mm)" does.

    Args:
        columns: The file's heading for any of those that it calls something else, as in `{"x": "pos_x"}`.
        joints: Further columns that hold the body's joints. The file may also have `NAME_rate` for all of them.
    """
    joints, rates = tuple(joints), tuple(f"{joint}_rate" for joint in joints)
    fields = {
        "velocity": VELOCITY,
        "angular_velocity": ANGULAR_VELOCITY,
        "joint_position": joints,
        "joint_velocity": rates,
    }
    names = _names((*COLUMNS, *joints, *rates), columns or {})
    table = read_table(Path(path), lambda heading: split_heading(heading)[0] in names)
    places = _places(table, names, [*(columns or ()), *joints], list(fields.values()))
    numeric = [name for name in ("t", *POSE, *joints, *VELOCITY, *ANGULAR_VELOCITY, *rates) if name in places]
    units = UNITS | dict.fromkeys(joints, JOINT_UNITS) | dict.fromkeys(rates, JOINT_RATES)
    values = table.numbers([places[name] for name in numeric])
    values *= [unit_of(table, places[name], units.get(name)) for name in numeric]

    tracks, rows = {}, _rows_with_poses(table, values[:, : 8 + len(joints)])
    for name, found in by_name(table, values, rows, places.get("track"), "track").items():
        found[:, 4:8] /= np.linalg.norm(found[:, 4:8], axis=1, keepdims=True)
        more = {
            field: found[:, list(map(numeric.index, parts))]
            for field, parts in fields.items()
            if places.keys() & parts
        }
        tracks[name] = Track(found[:, 0], found[:, 1:8], **more)
    return tracks


def _names(known: Sequence[str], columns: Mapping[str, str]) -> dict[str, str]:
    """Our name for each heading that is understood."""
    for name in columns.keys() - set(known):
        raise ValueError(f"columns has the key {name!r}. {checks.choices(name, known)}")
    usual = {split_heading(name)[0]: name for name in known}
    if len(usual) < len(known):
        raise ValueError(f"each joint needs a column of its own, but these cannot all be told apart: {known}")
    given = {split_heading(heading)[0]: name for name, heading in columns.items()}
    return {heading: name for heading, name in (OTHER_NAMES | usual).items() if name not in columns} | given


def _places(
    table: Table, names: dict[str, str], asked: list[str], groups: list[tuple[str, ...]]
) -> dict[str, int]:
    """The position in the table of each column that it has. Of each group, it must have all or none."""
    places: dict[str, int] = {}
    headings = [split_heading(heading)[0] for heading in table.header]
    for place, heading in enumerate(headings):
        if (name := names.get(heading)) and places.setdefault(name, place) != place:
            both = " and ".join(repr(table.header[each]) for each in (places[name], place))
            raise ValueError(f"{table.path} has two columns for {name}: {both}")
    if places.keys().isdisjoint(POSE[:3]) and set(TUM_POSITION) <= set(headings):
        places |= {name: headings.index(heading) for name, heading in zip(POSE, TUM_POSITION, strict=False)}
    needed = ["t", *POSE, *asked, *(name for group in groups if places.keys() & group for name in group)]
    table.require(name for name in dict.fromkeys(needed) if name not in places)
    return places


def _rows_with_poses(table: Table, values: np.ndarray) -> np.ndarray:
    """Where a tracker loses the body, it leaves cells empty or writes zeros."""
    length = np.linalg.norm(values[:, 4:8], axis=1)
    whole = ~np.isnan(values).any(axis=1) & (length > 0)
    if not whole.any():
        raise ValueError(f"{table.path} has no row with a time and a whole pose")
    for row in np.flatnonzero(whole & (abs(length - 1) > LENGTH_TOLERANCE)):
        raise ValueError(
            f"{table.path}, line {table.lines[row]}: qw, qx, qy and qz must make a unit quaternion, "
            f"but its length is {length[row]:.4g}"
        )
    if not whole.all():
        warnings.warn(
            f"{table.path}: left out {(~whole).sum()} of {len(whole)} rows, which lack a time or a whole pose. "
            f"The first is on line {table.lines[whole.argmin()]}.",
            stacklevel=3,
        )
    return np.flatnonzero(whole)
