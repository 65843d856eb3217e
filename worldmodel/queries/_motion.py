"""Queries about motion, in NumPy: contacts, poses over time, rest, and summaries of poses up to symmetry."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation, Slerp

from .._geometry.bodies import Body
from .._geometry.symmetry import Symmetry
from .._runtime import checks
from .._world import World
from ._records import Record, body_in, index_of

# A time may be past the last row by this fraction of a step, to allow for rounding.
ROUNDING = 1e-4


def collides(world: World, first: str, second: str | None = None) -> Callable[[Record], bool]:
    """The event that `first` touches `second`, or by default any other body, between frames too."""
    time = collision_time(world, first, second)
    return lambda record: time(record) < math.inf


def collision_time(world: World, first: str, second: str | None = None) -> Callable[[Record], float]:
    """Seconds from row 0 to the end of the step in which the bodies first touch. Infinite if they never do."""
    index_of(world, first)
    if first == second:
        raise ValueError(f"a collision needs two different bodies, not {first!r} twice")
    others = slice(None) if second is None else [index_of(world, second)]

    def query(record: Record) -> float:
        touching = np.atleast_2d(body_in(record, first)["touched"])[:, others].any(axis=1)
        return float(touching.argmax() * world.dt) if touching.any() else math.inf

    return query


def pose_at(world: World, body: str, time: float) -> Callable[[Record], np.ndarray]:
    """The body's pose `time` seconds after row 0. It is interpolated linearly between rows."""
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


def rotation_error(body: Body, poses: ArrayLike, reference: ArrayLike) -> np.ndarray:
    """The least angle, in radians, by which the body must turn at `poses` to look as it does at `reference`."""
    turns = _symmetry(body).rotation_vectors(
        _checked_poses(poses)[..., 3:], _checked_poses(reference)[..., 3:]
    )
    return np.linalg.norm(turns, axis=-1)


def mean_pose(body: Body, poses: ArrayLike) -> np.ndarray:
    """The mean of draws (n, 7) of one body's pose, up to the body's symmetry."""
    poses = _checked_poses(poses)
    if poses.ndim != 2:
        raise ValueError(
            f"poses has shape {poses.shape}, but mean_pose takes draws of one body's pose, (n, 7)"
        )
    return np.append(poses[:, :3].mean(axis=0), _symmetry(body).mean(poses[:, 3:]))


def _symmetry(body: Body) -> Symmetry:
    if not isinstance(body, Body):
        raise TypeError(f"body must be a Body, one of world.bodies, not {body!r}")
    return Symmetry.of(body.shape)


def _checked_poses(poses: ArrayLike) -> np.ndarray:
    poses = np.array(poses, float)
    if poses.shape[-1:] != (7,):
        raise ValueError(f"a pose is 7 numbers along the last axis, but the shape is {poses.shape}")
    return poses


def _poses(record: Record, body: str) -> np.ndarray:
    values = body_in(record, body)
    return np.atleast_2d(np.concatenate([values["position"], values["quaternion"]], axis=-1, dtype=float))
