"""Iterative closest points, from many poses at once.

Each point of the body is paired with what the frame measured along the same ray, and a Gauss–Newton step reduces their
distances along the normals. See Rusinkiewicz and Levoy (2001), "Efficient variants of the ICP algorithm".
"""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from worldmodel_renderers._numba import entry_points

from ._evidence import BLUR_ERROR, MESH_ERROR, PLANE_SIZE
from ._features import OPTIONS, Features
from ._targets import Target, displaced

DAMPING = 0.01  # of the information that a whole surface gives along its normal

# The spread of the likelihood about a fit: its surface counts as so many measurements, and its outline alone would
# place it to these shares of the body's size and of a radian.
MEASUREMENTS, OUTLINE_SHIFT, OUTLINE_TURN = 35.0, 0.019, 0.055

_kernel = entry_points([Path(__file__)], OPTIONS)


def aligned(
    target: Target, seen: Features, poses: np.ndarray, reaches: Iterable[float], points: int
) -> np.ndarray:
    """One step for each of `reaches`, the share of the diameter beyond which a miss is ignored."""
    damping = DAMPING * np.diag(np.repeat([1, (0.3 * target.diameter) ** 2], 3))
    for reach in reaches:
        sums = _sums(target, seen, poses, reach, points)
        poses = displaced(poses, np.linalg.solve(sums[:, :6, :6] + damping, sums[:, :6, 6:])[..., 0])
    return poses


def spreads(target: Target, seen: Features, poses: np.ndarray) -> np.ndarray:
    """(n, 6, 6): the Cholesky factor of roughly the likelihood's covariance, in the steps of `displaced`."""
    sums, blur = _sums(target, seen, poses, 0.08, 500), seen.blur * poses[:, 2, 3] / seen.lens[0]
    variances = sums[:, 6, 0] + (MESH_ERROR * target.size) ** 2 + (BLUR_ERROR * blur) ** 2
    outline = np.diag(np.repeat([OUTLINE_SHIFT * target.size, OUTLINE_TURN], 3) ** -2.0)
    return np.linalg.cholesky(
        np.linalg.inv(MEASUREMENTS * sums[:, :6, :6] / variances[:, None, None] + outline)
    )


def _sums(target: Target, seen: Features, poses: np.ndarray, reach: float, count: int) -> np.ndarray:
    points, normals = (each[:count] for each in target.surface)
    sums: np.ndarray = _normal_equations(
        seen, poses, points, normals, reach * target.diameter, PLANE_SIZE * target.size
    )
    return sums


@_kernel
def _normal_equations(
    seen: Features, poses: np.ndarray, points: np.ndarray, normals: np.ndarray, reach: float, plane: float
) -> np.ndarray:
    """(poses, 7, 7), as means over the points that face the camera.

    The right-hand side is the last column, and the sensor's variance begins the last row.
    """
    (fx, fy, cx, cy), depth, measured = seen.lens, seen.depth, seen.normals
    sums, arm, normal, row = np.zeros((len(poses), 7, 7)), np.empty(3), np.empty(3), np.empty(7)
    for n in range(len(poses)):
        facing, paired = 1e-9, 1e-9
        for p in range(len(points)):
            for k in range(3):
                arm[k] = (
                    poses[n, k, 0] * points[p, 0]
                    + poses[n, k, 1] * points[p, 1]
                    + poses[n, k, 2] * points[p, 2]
                )
                normal[k] = (
                    poses[n, k, 0] * normals[p, 0]
                    + poses[n, k, 1] * normals[p, 1]
                    + poses[n, k, 2] * normals[p, 2]
                )
            x, y, z = arm[0] + poses[n, 0, 3], arm[1] + poses[n, 1, 3], arm[2] + poses[n, 2, 3]
            if z < 1e-3 or normal[0] * x + normal[1] * y + normal[2] * z > -0.15 * z:
                continue
            facing += 1
            i, j = math.floor(y / z * fy + cy + 0.5), math.floor(x / z * fx + cx + 0.5)
            if not (0 <= i < depth.shape[0] and 0 <= j < depth.shape[1]) or seen.plane_size[i, j] > plane:
                continue
            gap = depth[i, j] - z
            a, b, c = (
                normal[0] + measured[i, j, 0],
                normal[1] + measured[i, j, 1],
                normal[2] + measured[i, j, 2],
            )
            length = math.sqrt(a * a + b * b + c * c)
            if depth[i, j] == 0 or abs(gap) > 1.5 * reach or length < 1.6:
                continue
            a, b, c = a / length, b / length, c / length
            miss = a * (depth[i, j] * (j - cx) / fx - x) + b * (depth[i, j] * (i - cy) / fy - y) + c * gap
            weight = max(1 - (miss / reach) ** 2, 0.0) ** 2  # Tukey's
            row[0], row[1], row[2], row[6] = a, b, c, miss
            row[3], row[4], row[5] = arm[1] * c - arm[2] * b, arm[2] * a - arm[0] * c, arm[0] * b - arm[1] * a
            for k in range(6):
                for m in range(7):
                    sums[n, k, m] += weight * row[k] * row[m]
            sums[n, 6, 0] += seen.noise[i, j] ** 2
            paired += 1
        sums[n, :6] /= facing
        sums[n, 6] /= paired
    return sums
