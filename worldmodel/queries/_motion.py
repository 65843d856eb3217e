"""Where a body is, and where it comes to rest."""

import math
from collections.abc import Callable

import numpy as np
from scipy.spatial.transform import Rotation, Slerp

from .._runtime import checks
from .._world import World
from ._records import Record, body_in, index_of

# A time that is past the last row by this share of a step has only been rounded.
ROUNDING = 1e-4


def pose_at(world: World, body: str, time: float) -> Callable[[Record], np.ndarray]:
    """The body's pose `time` seconds after row 0. Between two rows it moves and turns evenly."""
    index_of(world, body)
    row = checks.number("time", time, 0) / world.dt

    def query(record: Record) -> np.ndarray:
        poses = _poses(record, body)
        last = len(poses) - 1
        if row > last + ROUNDING:
            raise ValueError(f"time is {time:g} s, but the record's last row is at {last * world.dt:g} s")
        before, after = poses[min(math.floor(row), last)], poses[min(math.ceil(row), last)]
        if not np.isfinite([before, after]).all():
            return np.full(7, np.nan)
        turn = Slerp([0, 1], Rotation.from_quat([before[3:], after[3:]], scalar_first=True))(row % 1)
        return np.append(before[:3] + row % 1 * (after[:3] - before[:3]), turn.as_quat(scalar_first=True))

    return query


def resting_time(
    world: World, body: str, *, speed: float = 0.01, spin: float = 0.1
) -> Callable[[Record], float]:
    """Seconds from row 0 to the row from which the body stays still. Infinite if it is not still by the end.

    Still means slower than `speed` in m/s and `spin` in rad/s, for at least the last two rows. One row would not
    tell rest from the top of a bounce.
    """
    index_of(world, body)
    speed, spin = checks.positive("speed", speed), checks.positive("spin", spin)

    def query(record: Record) -> float:
        values = body_in(record, body)
        slow = np.linalg.norm(values["velocity"], axis=-1) < speed
        still = np.atleast_1d(slow & (np.linalg.norm(values["angular_velocity"], axis=-1) < spin))
        still_rows = int(np.logical_and.accumulate(still[::-1]).sum())
        return (len(still) - still_rows) * world.dt if still_rows >= 2 else math.inf

    return query


def resting_pose(
    world: World, body: str, *, speed: float = 0.01, spin: float = 0.1
) -> Callable[[Record], np.ndarray]:
    """The pose in which the body ends, if `resting_time` finds it still. Otherwise seven NaN."""
    time = resting_time(world, body, speed=speed, spin=spin)
    return lambda record: _poses(record, body)[-1] if time(record) < math.inf else np.full(7, np.nan)


def _poses(record: Record, body: str) -> np.ndarray:
    values = body_in(record, body)
    return np.atleast_2d(np.concatenate([values["position"], values["quaternion"]], axis=-1, dtype=float))
