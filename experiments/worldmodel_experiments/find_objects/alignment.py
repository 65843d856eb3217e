"""Iterative closest points: pull many guesses at once onto the surface that was seen."""

import math
from collections.abc import Iterable

import numpy as np
from scipy.spatial.transform import Rotation

from .geometry import Cloud, compiled, matrices
from .models import GRID, Model

MIN_COSINE = 0.7  # between the normals of two points that are paired
OVERHANG = 0.4  # the weight of a miss along the surface, which stops a flat face from sliding


def align(model: Model, poses: np.ndarray, seen: Cloud, reaches: Iterable[float]) -> np.ndarray:
    """One Gauss-Newton step for each of `reaches`, the fraction of the diameter beyond which a miss is ignored."""
    # In diameters from the middle of the mesh, turns and shifts are of one size.
    size, to_center = model.diameter, matrices(np.eye(3), model.center)
    surface = (model.surface.points - model.center) / size, model.surface.normals
    grid = model.nearest, (model.corner - model.center) / size
    points, poses = seen.points / np.float32(size), poses @ to_center
    poses[:, :3, 3] /= size
    for reach in reaches:
        sums = _normal_equations(poses, points, seen.normals, *surface, *grid, model.radius / size, reach)
        steps = np.linalg.solve(sums[..., :6] + 0.02 * np.eye(6), sums[..., 6:])[..., 0]
        poses = poses @ matrices(Rotation.from_rotvec(steps[:, :3]).as_matrix(), steps[:, 3:])
    poses[:, :3, 3] *= size
    return poses @ np.linalg.inv(to_center)


@compiled
def _normal_equations(
    poses: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    own_points: np.ndarray,
    own_normals: np.ndarray,
    nearest: np.ndarray,
    corner: np.ndarray,
    radius: float,
    reach: float,
) -> np.ndarray:
    """(poses, 6, 7) for a small turn and shift in the body's frame, with the right-hand side last."""
    sums, row = np.zeros((len(poses), 6, 7)), np.empty(7)
    _, columns, rows, layers = nearest.shape

    def unturned(n: int, x: float, y: float, z: float) -> tuple[float, float, float]:
        return (
            poses[n, 0, 0] * x + poses[n, 1, 0] * y + poses[n, 2, 0] * z,
            poses[n, 0, 1] * x + poses[n, 1, 1] * y + poses[n, 2, 1] * z,
            poses[n, 0, 2] * x + poses[n, 1, 2] * y + poses[n, 2, 2] * z,
        )

    def pull(n: int, point: tuple, direction: tuple, miss: float, weight: float) -> None:
        (x, y, z), (a, b, c) = point, direction
        row[0], row[1], row[2] = y * c - z * b, z * a - x * c, x * b - y * a
        row[3], row[4], row[5], row[6] = a, b, c, miss
        for i in range(6):
            for j in range(7):
                sums[n, i, j] += weight * row[i] * row[j]

    for n in range(len(poses)):
        for p in range(len(points)):
            x, y, z = (
                points[p, 0] - poses[n, 0, 3],
                points[p, 1] - poses[n, 1, 3],
                points[p, 2] - poses[n, 2, 3],
            )
            if x * x + y * y + z * z > (radius + reach) ** 2:
                continue
            x, y, z = unturned(n, x, y, z)
            i, j, k = (x - corner[0]) / GRID, (y - corner[1]) / GRID, (z - corner[2]) / GRID
            if not (0 <= i < columns and 0 <= j < rows and 0 <= k < layers):
                continue
            u, v, w = unturned(n, normals[p, 0], normals[p, 1], normals[p, 2])
            axis, most = (0, u) if abs(u) > max(abs(v), abs(w)) else (1, v) if abs(v) > abs(w) else (2, w)
            mate = nearest[axis + 3 * (most < 0), int(i), int(j), int(k)]
            a, b, c = own_normals[mate, 0], own_normals[mate, 1], own_normals[mate, 2]
            if a * u + b * v + c * w < MIN_COSINE:
                continue
            u, v, w = x - own_points[mate, 0], y - own_points[mate, 1], z - own_points[mate, 2]
            above = a * u + b * v + c * w
            u, v, w = u - above * a, v - above * b, w - above * c
            aside = math.sqrt(u * u + v * v + w * w)
            beyond = max(0.0, aside - GRID)  # the grid alone can account for that much
            closeness = 1 - (above**2 + beyond**2) / reach**2
            if closeness > 0:
                pull(n, (x, y, z), (a, b, c), above, closeness**2)
                if beyond > 0:
                    pull(n, (x, y, z), (u / aside, v / aside, w / aside), beyond, OVERHANG * closeness**2)
    return sums
