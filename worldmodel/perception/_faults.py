"""Simulated faults of a camera that finds depth by triangulation, as structured light and stereo do."""

import numpy as np
from scipy import ndimage
from scipy.special import ndtri

BASELINE = 0.06  # metres between the camera and its projector
BRIDGED = 0.01  # for each pixel of blur: the share of the depth up to which a step is smoothed over
FLYING, HOLES, STRAYS = 0.15, 0.01, 0.001  # shares of the pixels at an edge, and of all


def sensed_depth(
    rng: np.random.Generator, depth: np.ndarray, focal: float, sigma: float, blur: float
) -> np.ndarray:
    """Errors are even in disparity, so they are `sigma` at one metre and grow as the square of depth."""

    def field(width: float) -> np.ndarray:
        coarse = rng.normal(size=np.ceil(np.divide(depth.shape, width)).astype(int) + 2)
        smooth = ndimage.zoom(coarse, width, order=1) if width > 1 else coarse
        smooth = ndimage.uniform_filter(smooth[: depth.shape[0], : depth.shape[1]], max(round(width), 1))
        return smooth / smooth.std()

    rows, columns = np.indices(depth.shape)
    disparity = np.divide(1, depth, out=np.zeros(depth.shape), where=depth > 0)
    from_projector = columns + BASELINE * focal * disparity
    shadowed = from_projector < np.maximum.accumulate(from_projector, axis=1) - 1

    # Matching by windows makes near things fatter, rounds corners, and leaves some pixels between two surfaces.
    smooth = ndimage.gaussian_filter(disparity, 0.7 * blur)
    window = 2 * int(0.6 * blur) + 1
    nearest = ndimage.grey_dilation(disparity, window)
    fat = np.where(nearest - smooth > BRIDGED * blur * nearest, nearest, disparity)
    smooth = ndimage.gaussian_filter(fat, 0.7 * blur)
    blends = (abs(smooth - fat) < BRIDGED * blur * fat / 2) | (rng.random(depth.shape) < FLYING)
    lost = (fat == 0) | (shadowed & (fat == disparity)) | (field(4 * blur) > -ndtri(HOLES))
    ragged = [rows + 0.4 * blur * field(2 * blur), columns + 0.4 * blur * field(2 * blur)]
    disparity = ndimage.map_coordinates(
        np.where(blends, smooth, fat) * ~lost, ragged, order=0, mode="nearest"
    )

    noisy = disparity + sigma * (0.4 / blur * field(1) + 0.8 * field(2 * blur) + 0.4 * field(10 * blur))
    noisy = np.where(rng.random(depth.shape) < STRAYS, disparity * rng.uniform(0.5, 2, depth.shape), noisy)
    stepped = np.rint(noisy * blur / sigma) * sigma / blur
    return np.divide(1, stepped, out=np.zeros(depth.shape), where=(disparity > 0) & (stepped > 0))


def sensed_color(rng: np.random.Generator, color: np.ndarray, focal: float) -> np.ndarray:
    """Blurred, tinted, and a little out of line with the depth."""
    shift = np.append(rng.normal(0, 0.004 * focal, 2).round(), 0)
    color = ndimage.gaussian_filter(ndimage.shift(color, shift, order=0, mode="nearest"), (0.6, 0.6, 0))
    color = (color * rng.uniform(0.88, 1.12, 3)) ** rng.uniform(0.75, 1.25)
    return np.clip(color + rng.normal(0, 0.015, color.shape), 0, 1)
