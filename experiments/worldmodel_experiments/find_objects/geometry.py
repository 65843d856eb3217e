"""Points with normals, and poses as (..., 4, 4) matrices."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from scipy.spatial.transform import Rotation


class Cloud(NamedTuple):
    """Points (n, 3) of a surface, with its unit normals and its colours from 0 to 1 at them."""

    points: np.ndarray
    normals: np.ndarray
    colors: np.ndarray

    def take(self, index: Any) -> "Cloud":
        return Cloud(*(np.ascontiguousarray(field[index], np.float32) for field in self))

    def thinned(self, spacing: float) -> "Cloud":
        """One mean point for each cube of that size, or one for each way that the surface in it faces."""
        cubes = np.floor(self.points / spacing).astype(np.int64) @ (2**43, 2**23, 2**3)
        _, group, sizes = np.unique(cubes + side(self.normals), return_inverse=True, return_counts=True)
        means = np.column_stack([np.bincount(group, column) / sizes for column in np.hstack(self).T])
        points, normals, colors = np.hsplit(means, 3)
        # A few points that have strayed over the edge of a cube would only double the work.
        enough = sizes >= 0.4 * np.median(sizes) if len(sizes) else slice(0)
        return Cloud(points, unit(normals), colors).take(enough)


def side(normals: np.ndarray) -> np.ndarray:
    """The nearest of +x, +y, +z, -x, -y and -z, from 0 to 5."""
    return np.hstack([normals, -normals]).argmax(axis=1)


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.sqrt(dot(vectors, vectors)), 1e-12)[..., None]


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", a, b)


def moved(poses: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Points (n, 3) at each of the poses: (..., n, 3)."""
    return points @ poses[..., :3, :3].mT + poses[..., None, :3, 3]


def matrices(rotations: np.ndarray, positions: np.ndarray) -> np.ndarray:
    poses = np.zeros((*positions.shape[:-1], 4, 4))
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotations, positions, 1
    return poses


# Unlike those of `wm.pose`, these two compile nothing for each new number of poses.
def to_matrices(poses: np.ndarray) -> np.ndarray:
    return matrices(Rotation.from_quat(poses[:, 3:], scalar_first=True).as_matrix(), poses[:, :3])


def to_poses(poses: np.ndarray) -> np.ndarray:
    return np.hstack([poses[:, :3, 3], Rotation.from_matrix(poses[:, :3, :3]).as_quat(scalar_first=True)])


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """By numba, and kept on disk if there is somewhere to write."""
    try:
        return numba.njit(function, cache=True, fastmath=True, error_model="numpy")
    except RuntimeError:
        return numba.njit(function, fastmath=True, error_model="numpy")
