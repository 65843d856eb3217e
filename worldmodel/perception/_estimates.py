"""One answer from a posterior over a pose, and its error as the BOP benchmark measures it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes._base import tessellate

from .._geometry.bodies import Body
from .._geometry.symmetry import Symmetry
from ..queries._motion import _checked_poses, _symmetry
from ._shapes import extent_of

TOLERANCE = 0.1  # of the diameter: a pose that is off by less is correct
CENTERS, VERTICES = 12, 40


def diameter(body: Body) -> float:
    """The greatest distance between two of its points."""
    return float(extent_of(body.shape).diameter)


def pose_error(body: Body, poses: ArrayLike, reference: ArrayLike, *, symmetric: bool = False) -> np.ndarray:
    """The mean distance of the body's vertices from where `reference` has them, in metres.

    That is ADD. For a primitive, or with `symmetric`, each is measured to the nearest vertex, which is ADD-S.
    """
    poses, reference = np.broadcast_arrays(_checked_poses(poses), _checked_poses(reference))
    errors = _errors(body, poses.reshape(-1, 7), reference.reshape(-1, 7), symmetric, 2000)
    return errors.reshape(poses.shape[:-1]) * extent_of(body.shape).diameter


def best_pose(body: Body, draws: ArrayLike, *, symmetric: bool = False) -> tuple[np.ndarray, float]:
    """From draws (n, 7), the mean of their main mode, and the probability that it is correct.

    A pose is correct if its `pose_error` is under a tenth of the body's `diameter`. Copies of the mode's central
    draw do not count towards that probability, which is one half if there are no other draws.
    """
    if isinstance(draws, Mapping):
        raise TypeError(f"best_pose takes the draws of one site, not a dict of {', '.join(draws)}")
    symmetry, draws, extent = _symmetry(body), _checked_poses(draws), extent_of(body.shape)
    if draws.ndim != 2:
        raise ValueError(
            f"draws has shape {draws.shape}, but best_pose takes draws of one body's pose, (n, 7)"
        )
    turns = Rotation.from_quat(draws[:, 3:], scalar_first=True)
    middles = (draws[:, :3] + turns.apply(extent.center)) / extent.diameter
    crowds = (cdist(middles, middles[:512]) < TOLERANCE).sum(axis=1)
    crowded = np.flatnonzero(crowds >= crowds.max() / 2)
    centers = crowded[np.linspace(0, len(crowded) - 1, CENTERS).astype(int)]

    def near(pose: np.ndarray, middle: np.ndarray, symmetric: bool) -> np.ndarray:
        (close,) = np.nonzero(np.linalg.norm(middles - middle, axis=1) < 3 * TOLERANCE)
        return close[_errors(body, pose[None], draws[close], symmetric, VERTICES) < TOLERANCE]

    center = max(centers, key=lambda index: len(near(draws[index], middles[index], symmetric)))
    # Of a mesh's symmetric copies, only those that are turned alike can be averaged.
    same = near(draws[center], middles[center], False)
    quaternion = symmetry.mean(draws[same, 3:])
    offset = Rotation.from_quat(quaternion, scalar_first=True).apply(extent.center)
    pose = np.append(extent.diameter * middles[same].mean(axis=0) - offset, quaternion)
    # Copies of one draw, which resampling makes, are no evidence for it.
    others = (draws != draws[center]).any(axis=1)
    if not others.any():
        return pose, 0.5
    return pose, float(others[near(pose, middles[center], symmetric)].sum() / others.sum())


def _errors(body: Body, poses: np.ndarray, references: np.ndarray, symmetric: bool, most: int) -> np.ndarray:
    vertices = tessellate(body.shape).vertices
    some = vertices[:: len(vertices) // most + 1]
    back, turns = (
        Rotation.from_quat(each[:, 3:].copy(), scalar_first=True).as_matrix() for each in (poses, references)
    )
    there = (some @ turns.mT + (references - poses)[:, None, :3]) @ back
    if symmetric or _symmetry(body) != Symmetry():
        distances = KDTree(vertices[:: len(vertices) // (25 * most) + 1]).query(there)[0]
    else:
        distances = np.linalg.norm(there - some, axis=-1)
    errors: np.ndarray = distances.mean(axis=1) / extent_of(body.shape).diameter
    return errors
