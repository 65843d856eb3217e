"""Pose tracks in CSV, as a motion-capture system or a tag tracker gives them."""

import math
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._runtime import checks
from ._tables import Table, read_table

POSE = ("x", "y", "z", "qw", "qx", "qy", "qz")
VELOCITY = ("vx", "vy", "vz")
ANGULAR_VELOCITY = ("wx", "wy", "wz")
COLUMNS = ("track", "t", *POSE, *VELOCITY, *ANGULAR_VELOCITY)
OTHER_NAMES = {"toss": "track", "trial": "track", "trackid": "track", "time": "t", "timestamp": "t"}
TUM_POSITION = ("tx", "ty", "tz")  # used only if there is no x, y and z, since they may also be torques

_LENGTHS = {"m": 1.0, "cm": 0.01, "mm": 0.001}
_SPEEDS = {f"{unit}/s": factor for unit, factor in _LENGTHS.items()}
_SPINS = {"rad/s": 1.0, "deg/s": math.pi / 180, "°/s": math.pi / 180}
UNITS = {
    "t": {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9},
    **dict.fromkeys(POSE[:3], _LENGTHS),
    **dict.fromkeys(VELOCITY, _SPEEDS),
    **dict.fromkeys(ANGULAR_VELOCITY, _SPINS),
}

# A quaternion's length may be this far from 1, which allows for rounding to two decimals.
LENGTH_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False)
class Track:
    """The poses of one body over time, in order. Times need not be evenly spaced.

    Attributes:
        time: (frames,), in seconds.
        pose: (frames, 7).
        velocity: (frames, 3) in the world frame, with NaN where a cell was empty. None if the file has none.
        angular_velocity: Likewise, in radians per second.
    """

    time: np.ndarray
    pose: np.ndarray
    velocity: np.ndarray | None = None
    angular_velocity: np.ndarray | None = None


def read_tracks(
    path: str | os.PathLike[str], *, columns: Mapping[str, str] | None = None
) -> dict[str, Track]:
    """The tracks in a CSV file, by name, in the order in which they first appear.

    The file needs the columns t, x, y, z, qw, qx, qy and qz, and may have vx, vy, vz and wx, wy, wz. A column
    `track`, `toss` or `trial` names the track of each row. Without one there is a single track, named "0".
    Values are in SI units, unless a heading says otherwise, as "x (mm)" does.

    Args:
        columns: The file's heading for any of those that it calls something else, as in `{"x": "pos_x"}`.
    """
    names = _names(columns or {})
    table = read_table(Path(path), lambda heading: _split(heading)[0] in names)
    places = _places(table, names, asked=list(columns or ()))
    numeric = [name for name in COLUMNS[1:] if name in places]
    units = [_unit(table, name, places[name]) for name in numeric]
    values = table.numbers([places[name] for name in numeric]) * units

    groups: dict[str, list[int]] = {}
    for row in _rows_with_poses(table, values):
        name = table.rows[row][places["track"]] if "track" in places else "0"
        if not name:
            raise ValueError(f"{path}, line {table.lines[row]}: {table.header[places['track']]} is empty")
        groups.setdefault(name, []).append(row)

    # A spreadsheet can turn a column of whole numbers into 1.0, 2.0 and so on.
    whole = {re.sub(r"^(\d+)[.,]0+$", r"\1", name): rows for name, rows in groups.items()}
    if len(whole) == len(groups) and whole.keys().isdisjoint(groups):
        groups = whole

    tracks = {}
    for name, rows in groups.items():
        found = _in_order(table, values, np.array(rows))
        found[:, 4:8] /= np.linalg.norm(found[:, 4:8], axis=1, keepdims=True)
        rates = (
            found[:, [numeric.index(part) for part in parts]] if parts[0] in places else None
            for parts in (VELOCITY, ANGULAR_VELOCITY)
        )
        tracks[name] = Track(found[:, 0], found[:, 1:8], *rates)
    return tracks


def _split(heading: str) -> tuple[str, str]:
    """A heading's name, without case or punctuation, and any unit in brackets."""
    name, *unit = re.split(r"[(\[]", heading.lower(), maxsplit=1)
    return re.sub(r"[\W_]", "", name), "".join(unit).strip(")] ")


def _names(columns: Mapping[str, str]) -> dict[str, str]:
    """Our name for each heading that is understood."""
    for name in columns.keys() - set(COLUMNS):
        raise ValueError(f"columns has the key {name!r}. {checks.choices(name, COLUMNS)}")
    usual = {name: name for name in COLUMNS} | OTHER_NAMES
    given = {_split(heading)[0]: name for name, heading in columns.items()}
    return {heading: name for heading, name in usual.items() if name not in columns} | given


def _places(table: Table, names: dict[str, str], asked: list[str]) -> dict[str, int]:
    """The position in the table of each column that it has."""
    places: dict[str, int] = {}
    for place, heading in enumerate(table.header):
        if (name := names.get(_split(heading)[0])) and places.setdefault(name, place) != place:
            raise ValueError(
                f"{table.path} has two columns for {name}: {table.header[places[name]]!r} and {heading!r}"
            )
    headings = [_split(heading)[0] for heading in table.header]
    if places.keys().isdisjoint(POSE[:3]) and set(TUM_POSITION) <= set(headings):
        places |= {name: headings.index(heading) for name, heading in zip(POSE, TUM_POSITION, strict=False)}
    needed = ["t", *POSE, *asked]
    for parts in (VELOCITY, ANGULAR_VELOCITY):
        needed += parts if places.keys() & parts else ()
    if missing := [name for name in COLUMNS if name in needed and name not in places]:
        raise ValueError(
            f"{table.path} has no column for {', '.join(missing)}. "
            f"The row that is most like a header reads {', '.join(table.header)[:200]!r}."
        )
    return places


def _unit(table: Table, name: str, place: int) -> float:
    unit = _split(table.header[place])[1]
    if not unit or name not in UNITS:
        return 1.0
    if unit not in UNITS[name]:
        raise ValueError(
            f"{table.path}: the unit of {table.header[place]!r} is not known. {checks.choices(unit, UNITS[name])}"
        )
    return UNITS[name][unit]


def _rows_with_poses(table: Table, values: np.ndarray) -> list[int]:
    """Where a tracker loses the body, it leaves cells empty or writes zeros."""
    length = np.linalg.norm(values[:, 4:8], axis=1)
    whole = ~np.isnan(values[:, :8]).any(axis=1) & (length > 0)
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
    return np.flatnonzero(whole).tolist()


def _in_order(table: Table, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """One track's values by time. A row that is given twice counts once."""
    rows = rows[np.argsort(values[rows, 0], kind="stable")]
    repeats = np.flatnonzero(np.diff(values[rows, 0]) == 0)
    for first, second in zip(rows[repeats], rows[repeats + 1], strict=True):
        if not np.array_equal(values[first], values[second], equal_nan=True):
            raise ValueError(
                f"{table.path}, lines {table.lines[first]} and {table.lines[second]}: one track has two "
                f"different rows for t = {values[first, 0]:g}. Give the times more decimals or, if these are "
                "different tracks, name them in a column `track`."
            )
    return values[np.delete(rows, repeats)]
