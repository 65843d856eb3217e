"""Summaries and errors of paths, which are arrays of poses with time as the last axis but one."""

import numpy as np


def at_times(path: np.ndarray, times: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Poses between those of a path. Past its end, the body stays still."""
    flips = np.sum(path[1:, 3:] * path[:-1, 3:], axis=1) < 0
    signs = np.cumprod(np.append(1, np.where(flips, -1, 1)))
    smooth = np.hstack([path[:, :3], path[:, 3:] * signs[:, None]])
    poses = np.stack([np.interp(wanted, times, column) for column in smooth.T], axis=1)
    return np.hstack([poses[:, :3], _unit(poses[:, 3:])])


def median_path(paths: np.ndarray) -> np.ndarray:
    """At each time, the position and the rotation whose mean distance to the paths is least.

    It is found by Weiszfeld's iteration. Unlike a mean, it sides with the majority when paths end on different faces.
    """
    positions, quaternions = paths[..., :3], paths[..., 3:]
    position = positions.mean(axis=0)
    quaternion = np.linalg.eigh(np.einsum("nti,ntj->tij", quaternions, quaternions)).eigenvectors[..., -1]
    for _ in range(12):
        weights = 1 / (np.linalg.norm(positions - position, axis=-1) + 1e-5)
        position = np.einsum("nt,nti->ti", weights / weights.sum(axis=0), positions)
        cosines = np.einsum("nti,ti->nt", quaternions, quaternion)
        weights = np.sign(cosines) / np.sqrt(np.maximum(1 - cosines**2, 1e-5))
        quaternion = _unit(np.einsum("nt,nti->ti", weights, quaternions))
    return np.hstack([position, quaternion])


def mean_errors(predicted: np.ndarray, recorded: np.ndarray) -> tuple[float, float]:
    """The mean distance in metres, and the mean angle in degrees."""
    cosines = np.abs(np.sum(predicted[:, 3:] * recorded[:, 3:], axis=1)).clip(max=1)
    distances = np.linalg.norm(predicted[:, :3] - recorded[:, :3], axis=1)
    return float(distances.mean()), float(np.degrees(2 * np.arccos(cosines)).mean())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
