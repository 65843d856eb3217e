"""Checks on the numbers and names that users give, with errors that say what is allowed."""

import difflib
import math
import traceback
import warnings
from collections.abc import Iterable
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the package the cause was found."""
    package = Path(__file__).parents[1]
    inside = [Path(frame.filename).is_relative_to(package) for frame in reversed(traceback.extract_stack())]
    warnings.warn(message, stacklevel=1 + inside.index(False))


def number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`."""
    result = _as_float(value)
    if not (math.isfinite(result) and low <= result <= high):
        span = f" from {low:g} to {high:g}" if math.isfinite(high) else f" of at least {low:g}"
        raise ValueError(f"{name} must be a number{span if math.isfinite(low) else ''}, not {value!r}")
    return result


def positive(name: str, value: Any) -> float:
    """`value` as a finite float above 0."""
    result = _as_float(value)
    if not 0 < result < math.inf:
        raise ValueError(f"{name} must be a positive number, not {value!r}")
    return result


def count(name: str, value: Any, most: float = math.inf) -> int:
    """`value` as an int from 1 to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
        span = f"from 1 to {most:,}" if math.isfinite(most) else "of at least 1"
        raise ValueError(f"{name} must be a whole number {span}, not {value!r}")
    return int(value)


def triple(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf
) -> tuple[float, float, float]:
    """`value` as three finite floats from `low` to `high`."""
    if isinstance(value, str) or not np.iterable(value) or len(list(value)) != 3:
        raise ValueError(f"{name} must be three numbers, not {value!r}")
    x, y, z = (number(f"each part of {name}", part, low, high) for part in value)
    return x, y, z


def choices(word: object, valid: Iterable[str]) -> str:
    """A sentence that offers the valid names, the nearest to `word` first."""
    valid = list(valid)
    nearest = difflib.get_close_matches(str(word), valid, n=1, cutoff=0.6)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}The choices are {', '.join(valid)}."


def _as_float(value: Any) -> float:
    if isinstance(value, str | bool):
        return math.nan
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
