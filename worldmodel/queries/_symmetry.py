"""Summaries of poses that treat alike the rotations which leave a body looking the same.

A box has 4, 8 or 24 of those, by how many of its edges are equal. A capsule or cylinder can be spun about its axis
or turned end over end, and a sphere turned any way. A mesh is taken to have none.
"""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

from .._bodies import Body

MEDOID_CANDIDATES = 64


def rotation_error(body: Body, poses: ArrayLike, reference: ArrayLike) -> np.ndarray:
    """The least angle, in radians, by which the body must turn at `poses` to look as it does at `reference`."""
    poses, reference = np.broadcast_arrays(_poses(poses), _poses(reference))
    return (
        _least_turns(body, _rotations(reference).inv() * _rotations(poses))
        .magnitude()
        .reshape(poses.shape[:-1])
    )


def mean_pose(body: Body, poses: ArrayLike) -> np.ndarray:
    """The mean of draws (n, 7) of one body's pose, once their symmetric copies have been brought together."""
    poses = _poses(poses)
    if poses.ndim != 2:
        raise ValueError(
            f"poses has shape {poses.shape}, but mean_pose takes draws of one body's pose, (n, 7)"
        )
    candidates = poses[:: max(1, len(poses) // MEDOID_CANDIDATES)]
    center = _rotations(
        candidates[np.argmin(rotation_error(body, poses, candidates[:, None]).sum(axis=1))][None]
    )[0]
    for _ in range(3):
        center = center * _least_turns(body, center.inv() * _rotations(poses)).mean()
    return np.append(poses[:, :3].mean(axis=0), center.as_quat(canonical=True, scalar_first=True))


def _least_turns(body: Body, turns: Rotation) -> Rotation:
    """For each turn of the body, the smallest one that has the same effect on how it looks."""
    if not isinstance(body, Body):
        raise TypeError(f"body must be a Body, one of world.bodies, not {body!r}")
    match body.shape:
        case Sphere():
            return Rotation.identity(len(turns))
        case Capsule() | Cylinder():
            x, y, z = turns.apply((0, 0, 1)).T
            x, y, z = np.where(z < 0, -1, 1) * (x, y, z)
            return Rotation.from_quat(np.stack([1 + z, -y, x, 0 * z], axis=1), scalar_first=True)
        case Box(size):
            group = Rotation.create_group("O")
            group = group[np.isclose(np.abs(group.apply(size)), size).all(axis=1)]
            return turns * group[np.abs(turns.inv().as_quat() @ group.as_quat().T).argmax(axis=1)]
    return turns


def _poses(poses: ArrayLike) -> np.ndarray:
    poses = np.array(poses, float)
    if poses.shape[-1:] != (7,):
        raise ValueError(f"a pose is 7 numbers along the last axis, but the shape is {poses.shape}")
    return poses


def _rotations(poses: np.ndarray) -> Rotation:
    return Rotation.from_quat(poses[..., 3:].reshape(-1, 4).copy(), scalar_first=True)
