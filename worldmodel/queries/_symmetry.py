"""Summaries of poses that treat alike the rotations which leave a body looking the same."""

import numpy as np
from numpy.typing import ArrayLike

from .._geometry.bodies import Body
from .._geometry.symmetry import Symmetry


def rotation_error(body: Body, poses: ArrayLike, reference: ArrayLike) -> np.ndarray:
    """The least angle, in radians, by which the body must turn at `poses` to look as it does at `reference`."""
    turns = _symmetry(body).rotation_vectors(_poses(poses)[..., 3:], _poses(reference)[..., 3:])
    return np.linalg.norm(turns, axis=-1)


def mean_pose(body: Body, poses: ArrayLike) -> np.ndarray:
    """The mean of draws (n, 7) of one body's pose, once their symmetric copies have been brought together."""
    poses = _poses(poses)
    if poses.ndim != 2:
        raise ValueError(
            f"poses has shape {poses.shape}, but mean_pose takes draws of one body's pose, (n, 7)"
        )
    return np.append(poses[:, :3].mean(axis=0), _symmetry(body).mean(poses[:, 3:]))


def _symmetry(body: Body) -> Symmetry:
    if not isinstance(body, Body):
        raise TypeError(f"body must be a Body, one of world.bodies, not {body!r}")
    return Symmetry.of(body.shape)


def _poses(poses: ArrayLike) -> np.ndarray:
    poses = np.array(poses, float)
    if poses.shape[-1:] != (7,):
        raise ValueError(f"a pose is 7 numbers along the last axis, but the shape is {poses.shape}")
    return poses
