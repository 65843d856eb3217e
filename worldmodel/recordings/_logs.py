"""Logs of a mechanism's joints and actuators in CSV."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from ._series import JOINT_RATES, JOINT_UNITS, SECONDS, TIME_NAMES, by_name, split_heading, unit_of
from ._tables import Table, read_table

SEGMENT_NAMES = ("segment", "trial")
ROUNDING = 0.02  # of a step: a row that is this little early belongs to it


@dataclass(frozen=True, eq=False)
class Log:
    """One stretch of a mechanism's motion, in order. Times need not be evenly spaced. `log[rows]` gives some rows.

    Attributes:
        time: (rows,), in seconds.
        position: (rows, joints), in radians or metres, with NaN where a cell was empty.
        velocity: Likewise. A joint whose rate the file lacks has only NaN.
        control: (rows, actuators). Each holds until the next row.
    """

    time: np.ndarray
    position: np.ndarray
    velocity: np.ndarray
    control: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> Self:
        return type(self)(self.time[rows], self.position[rows], self.velocity[rows], self.control[rows])

    def unwrapped(self, joints: ArrayLike, near: ArrayLike) -> Self:
        """With no jumps of a whole turn in the joints that a mask picks. Each starts within half a turn of `near`."""
        position = self.position.copy()
        for joint in np.flatnonzero(joints):
            seen = ~np.isnan(column := position[:, joint])
            column[seen] = np.unwrap(np.append(np.asarray(near)[joint], column[seen]))[1:]
        return replace(self, position=position)

    def with_rates(self) -> Self:
        """With the rates that it lacks taken from differences of the positions, the short way round."""
        velocity = self.velocity.copy()
        for rates, column in zip(velocity.T, self.position.T, strict=True):
            if (seen := ~np.isnan(column)).sum() > 1:
                slopes = np.gradient(np.unwrap(column[seen]), self.time[seen])
                rates[seen] = np.where(np.isnan(rates[seen]), slopes, rates[seen])
        return replace(self, velocity=velocity)

    def pieces(self, seconds: float) -> list[Self]:
        """Stretches of under `seconds`, each from a whole row on. One with under four whole rows is left out."""
        whole, found, start = np.flatnonzero(~np.isnan(self.position).any(axis=1)), [], 0
        times = self.time[whole]
        while start < len(whole):
            end = max(start + 1, int(np.searchsorted(times, times[start] + seconds - 1e-9)))
            found += [self[whole[start] : whole[end - 1] + 1]] if end - start >= 4 else []
            start = end
        return found

    def stepped(self, dt: float, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The log as a simulation with a fixed `dt` meets it, from its first row on.

        Returns:
            For each step: the positions in the first row that falls within it, or NaN if none does; how long after
            the step's start that row is; and the mean of the controls over the step.
        """
        time, edges = self.time - self.time[0], dt * np.arange(steps + 1)
        rows = np.searchsorted(time, edges - ROUNDING * dt)
        rows, found = rows[:-1].clip(max=len(time) - 1), np.diff(rows) > 0
        knots = np.append(time, max(time[-1], edges[-1]) + dt)
        totals = np.cumsum(np.pad(self.control * np.diff(knots)[:, None], [(1, 0), (0, 0)]), axis=0)
        means = [np.diff(np.interp(edges, knots, total)) / dt for total in totals.T]
        positions = np.where(found[:, None], self.position[rows], np.nan)
        return positions, found * (time[rows] - edges[:-1]), np.reshape(means, (len(means), steps)).T


class _Column(NamedTuple):
    """A column to look for, under any of these headings."""

    headings: tuple[str, ...]
    units: Mapping[str, float] | None = None


def read_logs(
    path: str | os.PathLike[str], joints: Sequence[str], actuators: Sequence[str] = ()
) -> dict[str, Log]:
    """The segments of a CSV log, by name, in the order in which they first appear.

    The file needs the column `t`, and one for each joint by its name. It may have `NAME_rate` for any joint, and
    a column for any actuator. An actuator that has a joint's name takes the second column of that name, or
    `NAME_control`. An empty control is the one before it, and one that was never given is 0. A column `segment`
    names the segment of each row. Without one there is a single segment, named "0".
    """
    columns = [
        _Column(TIME_NAMES, SECONDS),
        *(_Column((joint,), JOINT_UNITS) for joint in joints),
        *(_Column((f"{joint}_rate",), JOINT_RATES) for joint in joints),
        *(_Column((actuator, f"{actuator}_control")) for actuator in actuators),
        _Column(SEGMENT_NAMES),
    ]
    known = {_plain(heading) for column in columns for heading in column.headings}
    table = read_table(Path(path), lambda heading: _plain(heading) in known)
    places, count = _places(table, columns), len(joints)
    table.require(columns[index].headings[0] for index in range(1 + count) if index not in places)
    segment = places.pop(len(columns) - 1, None)

    values = np.full((len(table.rows), len(columns) - 1), np.nan)
    values[:, list(places)] = table.numbers(list(places.values()))
    for index, place in places.items():
        if table.header[place] not in columns[index].headings:  # a joint's own name may end in brackets
            values[:, index] *= unit_of(table, place, columns[index].units)
    if not len(values):
        raise ValueError(f"{path} has no row under its header")
    for row in np.flatnonzero(np.isnan(values[:, 0])):
        raise ValueError(f"{path}, line {table.lines[row]}: {table.header[places[0]]} is empty")

    absent = [name for index, name in enumerate(actuators, 1 + 2 * count) if index not in places]
    unread = [
        text for place, text in enumerate(table.header) if text and place not in (segment, *places.values())
    ]
    if absent:
        remark = f" These columns are not read: {', '.join(unread)[:200]}." if unread else ""
        warnings.warn(
            f"{path} has no column for the control of {', '.join(absent)}, so it is 0.{remark}", stacklevel=2
        )

    logs = {}
    for name, rows in by_name(table, values, np.arange(len(values)), segment, "segment").items():
        position, velocity, control = np.split(rows[:, 1:], [count, 2 * count], axis=1)
        latest = np.maximum.accumulate(np.arange(len(rows))[:, None] * ~np.isnan(control), axis=0)
        logs[name] = Log(
            rows[:, 0], position, velocity, np.nan_to_num(np.take_along_axis(control, latest, 0))
        )
    return logs


def _plain(heading: str) -> str:
    return split_heading(heading)[0]


def _places(table: Table, columns: list[_Column]) -> dict[int, int]:
    """The position in the table of each column that it has, by the column's index.

    Exact names are matched first, since a model may have two that differ only in case or punctuation.
    """
    places: dict[int, int] = {}
    forms: tuple[Callable[[str], str], ...] = (str, lambda text: text.partition("(")[0].strip(), _plain)
    for form in forms:
        for place, heading in enumerate(table.header):
            fits = [i for i, column in enumerate(columns) if form(heading) in map(form, column.headings)]
            if fits and place not in places.values():
                if (free := next((index for index in fits if index not in places), None)) is None:
                    both = f"{table.header[places[fits[0]]]!r} and {heading!r}"
                    raise ValueError(
                        f"{table.path} has two columns for {columns[fits[0]].headings[0]}: {both}"
                    )
                places[free] = place
    return places
