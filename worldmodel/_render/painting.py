"""Channels as RGB bytes, for people to look at. Each function takes any leading axes."""

from collections.abc import Callable

import numpy as np

from .._world.scene_values import PALETTE


def depth_colors(depth: np.ndarray) -> np.ndarray:
    """Near is light and far is dark. Pixels without a reading are black."""
    measured = np.isfinite(depth) & (depth != 0)
    near, far = np.percentile(depth[measured], (1, 90)) if measured.any() else (0, 1)
    grey = np.where(measured, np.interp(depth, (near, far), (255, 50)), 0)
    return grey.astype(np.uint8)[..., None].repeat(3, axis=-1)


def label_colors(labels: np.ndarray) -> np.ndarray:
    colors = (255 * np.array(PALETTE)).astype(np.uint8)[labels.astype(int) % len(PALETTE)]
    return np.where(labels[..., None] < 0, 0, colors)


def vector_colors(vectors: np.ndarray) -> np.ndarray:
    """Each of up to three components is one primary colour, and zero is grey."""
    vectors = np.nan_to_num(vectors)
    vectors = np.concatenate([vectors, np.zeros((*vectors.shape[:-1], 3 - vectors.shape[-1]))], axis=-1)
    return _as_bytes(0.5 + vectors / (2 * abs(vectors).max() or 1))


def _as_bytes(shares: np.ndarray) -> np.ndarray:
    return (255 * np.nan_to_num(shares).clip(0, 1)).round().astype(np.uint8)


PAINTERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "rgb": np.asarray,
    "color": _as_bytes,
    "depth": depth_colors,
    "segmentation": label_colors,
    "normals": vector_colors,
    "points": vector_colors,
    "flow": vector_colors,
}
