"""What tracks and logs share: headings with units, and rows that are grouped by name and put in order of time."""

import math
import re
from collections.abc import Mapping

import numpy as np

from .._runtime import checks
from ._tables import Table

TIME_NAMES = ("t", "time", "timestamp")

SECONDS = {"s": 1.0, "sec": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
LENGTHS = {"m": 1.0, "cm": 0.01, "mm": 0.001}
ANGLES = {"rad": 1.0, "deg": math.pi / 180, "°": math.pi / 180}
SPEEDS, SPINS = ({f"{unit}/s": factor for unit, factor in units.items()} for units in (LENGTHS, ANGLES))
JOINT_UNITS, JOINT_RATES = LENGTHS | ANGLES, SPEEDS | SPINS


def split_heading(heading: str) -> tuple[str, str]:
    """A heading's name, without case or punctuation, and any unit in brackets."""
    name, *unit = re.split(r"[(\[]", heading.lower(), maxsplit=1)
    return re.sub(r"[\W_]", "", name), "".join(unit).strip(")] ")


def unit_of(table: Table, place: int, units: Mapping[str, float] | None) -> float:
    """The factor that turns a column into SI units. With no `units`, any in its heading is ignored."""
    unit = split_heading(table.header[place])[1]
    if not unit or units is None:
        return 1.0
    if unit not in units:
        raise ValueError(
            f"{table.path}: the unit of {table.header[place]!r} is not known. {checks.choices(unit, units)}"
        )
    return units[unit]


def by_name(
    table: Table, values: np.ndarray, rows: np.ndarray, place: int | None, noun: str
) -> dict[str, np.ndarray]:
    """Some rows of `values`, whose first column is time, by the name in the column at `place` or else as "0"."""
    groups: dict[str, list[int]] = {}
    for row in rows.tolist():
        if place is not None and not table.rows[row][place]:
            raise ValueError(f"{table.path}, line {table.lines[row]}: {table.header[place]} is empty")
        groups.setdefault("0" if place is None else table.rows[row][place], []).append(row)

    # A spreadsheet can turn a column of whole numbers into 1.0, 2.0 and so on.
    whole = {re.sub(r"^(\d+)[.,]0+$", r"\1", name): group for name, group in groups.items()}
    if len(whole) == len(groups) and whole.keys().isdisjoint(groups):
        groups = whole
    return {name: _in_order(table, values, np.array(group), noun) for name, group in groups.items()}


def _in_order(table: Table, values: np.ndarray, rows: np.ndarray, noun: str) -> np.ndarray:
    """A row that is given twice counts once."""
    rows = rows[np.argsort(values[rows, 0], kind="stable")]
    repeats = np.flatnonzero(np.diff(values[rows, 0]) == 0)
    for first, second in zip(rows[repeats], rows[repeats + 1], strict=True):
        if not np.array_equal(values[first], values[second], equal_nan=True):
            raise ValueError(
                f"{table.path}, lines {table.lines[first]} and {table.lines[second]}: one {noun} has two "
                f"different rows for t = {values[first, 0]:g}. Give the times more decimals or, if these are "
                f"different {noun}s, name them in a column `{noun}`."
            )
    return values[np.delete(rows, repeats)]
