"""What one frame says by itself: how noisy and how blurred it is, its normals, its large planes and its colours.

Inverse depth w is linear over a plane. So away from edges, the second difference w(x - L) - 2 w(x) + w(x + L) is noise,
with six times its variance once the lag L is longer than the distance over which neighbours share their errors. A long
lag gives the noise at each range, and the rise from short lags to long ones gives that distance.
"""

import math
import threading
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from cachetools import LRUCache, cached
from scipy import ndimage
from scipy.special import ndtri

from worldmodel_renderers._numba import entry_points

SAMPLES = 1500  # pixels, from which the noise and the planes are estimated
LONGEST_LAG = 0.03  # radians
RANGES = 6  # bins of depth, each with a noise of its own
MOST_PLANES, PLANE_SHARE, PLANE_TRIES = 4, 0.06, 96
PLANE_WARP = 0.006  # of the depth, by which a sensor bends a plane
GRAZING = 0.6  # the cosine below which errors along the ray grow as those across the surface stay
COLOR_LEVELS, HUE_BINS = 6, 32
CACHE_BYTES = 2**27

OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}
inline = numba.njit(inline="always", **OPTIONS)
_kernel = entry_points([Path(__file__)], OPTIONS)

Lens = tuple[float, float, float, float]
"""fx, fy, cx and cy."""


class Features(NamedTuple):
    """In the camera's frame. Without colour, `colors` and `hues` are empty.

    Attributes:
        depth: It is 0 where nothing was measured.
        noise: The deviation of each pixel's depth.
        blur: The distance in pixels over which errors are shared.
        lag: The distance in pixels over which normals are taken.
        hole_ratio: How likely a hole is on a surface, against anywhere in the frame.
        planes: (n, 6), each as a unit normal, an offset, a share of the measured pixels, and the root of its area.
        plane_size: The last of those for the plane that each pixel lies on, or 0.
        colors: Each pixel's bin in a histogram of colours.
        hues: Each pixel's `hue`, and that hue's density in the frame.
    """

    lens: Lens
    depth: np.ndarray
    noise: np.ndarray
    normals: np.ndarray
    blur: float
    lag: int
    hole_ratio: float
    planes: np.ndarray
    plane_size: np.ndarray
    colors: np.ndarray
    hues: np.ndarray


def features_of(frame: np.ndarray, lens: Any) -> Features:
    """Of depth (H, W), or of red, green, blue and depth (H, W, 4). A sampler asks about one frame many times."""
    focal = tuple(np.asarray(lens, np.float32).tolist())
    found: Features = _features(np.asarray(frame, np.float32).tobytes(), frame.shape, focal)
    return found


def _size(seen: Features) -> int:
    return 4 * seen.depth.nbytes + sum(part.nbytes for part in seen if isinstance(part, np.ndarray))


@cached(LRUCache(CACHE_BYTES, _size), condition=threading.Condition())
def _features(content: bytes, shape: tuple[int, ...], lens: Lens) -> Features:
    frame = np.frombuffer(content, np.float32).reshape(shape)
    depth = np.fmax(frame if frame.ndim == 2 else frame[..., 3], np.float32(0))
    step = max(1, round(math.sqrt(depth.size / SAMPLES)))
    measured = depth[::step, ::step] > 0
    some = tuple(step * index for index in np.nonzero(measured))

    ranges, noises, blur = _noise(depth, some, lens[0])
    lag = max(round(0.6 * blur), round(0.006 * lens[0]), 1)
    noise, normals = _noise_and_normals(depth, lens, lag, ranges, noises)
    planes = _planes(depth, noise, normals, some, lens, step)
    plane_size = _plane_sizes(depth, noise, normals, lens, lag, planes)

    # Holes beside measured pixels are the sensor's failures. The others are empty space.
    near = ndimage.maximum_filter(measured, 5)
    hole_ratio = 1.0  # a blank frame says nothing
    if near.any():
        hole_ratio = 0.9 * float(np.clip((1.01 - measured[near].mean()) / (1.01 - measured.mean()), 0.3, 1))

    colors, hues = np.zeros((0, 0), np.uint8), np.zeros((0, 0, 3), np.float32)
    if frame.ndim == 3:
        colors, hues = _colors(np.fmax(frame, np.float32(0)), plane_size)
    return Features(lens, depth, noise, normals, blur, lag, hole_ratio, planes, plane_size, colors, hues)


def _noise(
    depth: np.ndarray, some: tuple[np.ndarray, ...], focal: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """Some depths, the deviation at each, and the blur."""
    lags = np.unique(np.geomspace(1, max(LONGEST_LAG * focal, 2), 6).round().astype(int))
    bends = _second_differences(depth, *some, lags)
    bends = bends[:, bends.min(axis=0) >= 0]
    if bends.shape[1] < 10 * RANGES:
        return np.array([1.0]), np.array([0.002]), 1.0
    bends = bends[:, bends[0].argsort()[: bends.shape[1] // RANGES * RANGES]].reshape(len(bends), RANGES, -1)
    ranges, longest = bends[0, :, bends.shape[2] // 2], np.sort(bends[-1], axis=1)
    # Edges and curves add to many of the differences, so those beyond two deviations are left out, again and again.
    kept = np.full(RANGES, longest.shape[1])
    for _ in range(5):
        spreads = np.maximum(longest[range(RANGES), kept // 2] / ndtri(0.74), 2e-4 * ranges)
        kept = np.maximum((longest < 2 * spreads[:, None]).sum(axis=1), longest.shape[1] // 2)
    noises = np.minimum.accumulate(spreads[::-1])[::-1] / math.sqrt(6)
    relative = (bends[1:] / spreads[:, None])[:, bends[-1] <= longest[range(RANGES), kept - 1][:, None]]
    rise = np.maximum.accumulate(np.maximum(np.minimum(relative, 2).mean(axis=1), 0.1))
    return ranges.astype(float), noises.astype(float), float(np.interp(0.6, rise / rise[-1], lags))


def _planes(
    depth: np.ndarray, noise: np.ndarray, normals: np.ndarray, some: Any, lens: Lens, step: int
) -> np.ndarray:
    """By sample consensus in inverse depth, from triples of pixels that lie near each other."""
    (fx, fy, cx, cy), z, rng = lens, depth[some], np.random.default_rng(0)
    rays = np.column_stack([(some[1] - cx) / fx, (some[0] - cy) / fy, np.ones(len(z))]).astype(np.float32)
    slack, planes = (2.5 * noise[some] + PLANE_WARP * z) / z**2, []
    if len(z) < 50:
        return np.zeros((0, 6))
    tried = rng.integers(len(z), size=(PLANE_TRIES, 24))
    distances = ((rays[tried] - rays[tried[:, :1]]) ** 2).sum(axis=-1)
    triples = np.take_along_axis(tried, distances.argsort(axis=1)[:, [0, 1, 2]], axis=1)
    triples = triples[abs(np.linalg.det(rays[triples])) > 1e-5]
    guesses = np.linalg.solve(rays[triples], 1 / z[triples][..., None])[..., 0]
    inliers, free = abs(guesses @ rays.T - 1 / z) < slack, np.ones(len(z), bool)
    products = (rays[:, :, None] * np.column_stack([rays, 1 / z])[:, None]).reshape(-1, 12) / slack[
        :, None
    ].astype(float) ** 2
    for _ in range(MOST_PLANES if len(guesses) else 0):
        on = inliers[np.count_nonzero(inliers & free, axis=1).argmax()] & free
        if on.mean() < PLANE_SHARE / 2:
            break
        for _ in range(3):
            sums = (on @ products).reshape(3, 4)
            fit = np.linalg.solve(sums[:, :3] + 1e-9 * np.eye(3), sums[:, 3])
            on = free & (abs(rays @ fit - 1 / z) < slack * np.maximum(GRAZING * np.linalg.norm(fit) * z, 1))
        free &= ~on
        distance = 1 / (np.linalg.norm(fit) + 1e-9)
        on &= normals[some] @ (-fit * distance) > 0.6
        if on.mean() >= PLANE_SHARE:
            area = (z[on] ** 3).sum() * step**2 / (fx * fy * distance)
            planes.append([*(-fit * distance), distance, on.mean(), math.sqrt(area)])
    return np.array(planes, float).reshape(-1, 6)


@inline
def normal_at(
    depth: np.ndarray, row: int, column: int, lag: int, lens: Lens
) -> tuple[float, float, float, bool]:
    """From differences of depth on the same surface, and whether that surface ends within `lag` pixels."""
    (fx, fy, cx, cy), z, (height, width) = lens, depth[row, column], depth.shape
    most = 4 * lag * z / fx
    left, right = depth[row, max(column - lag, 0)] - z, depth[row, min(column + lag, width - 1)] - z
    up, down = depth[max(row - lag, 0), column] - z, depth[min(row + lag, height - 1), column] - z
    has_left, has_right, has_up, has_down = (
        abs(left) < most,
        abs(right) < most,
        abs(up) < most,
        abs(down) < most,
    )
    across = (has_right * right - has_left * left) / (lag * max(has_left + has_right, 1))
    along = (has_down * down - has_up * up) / (lag * max(has_up + has_down, 1))
    x, y, w = fx * across, fy * along, -z - (column - cx) * across - (row - cy) * along
    scale = 1 / math.sqrt(x * x + y * y + w * w + 1e-20)
    return x * scale, y * scale, w * scale, not (has_left and has_right and has_up and has_down)


@inline
def hue(red: float, green: float, blue: float) -> tuple[float, float]:
    """The shares of red and of blue, which shading leaves alone. Dark colours, being noisy, tend to grey."""
    scale = 1 / (red + green + blue + 0.18)
    return (red + 0.06) * scale, (blue + 0.06) * scale


@_kernel
def _second_differences(
    depth: np.ndarray, rows: np.ndarray, columns: np.ndarray, lags: np.ndarray
) -> np.ndarray:
    """For each pixel and axis: the depth, and then the size of the difference at each lag in metres, or -1."""
    found, (height, width) = np.full((1 + len(lags), 2 * len(rows)), -1, np.float32), depth.shape
    for index in range(2 * len(rows)):
        row, column, is_across = rows[index // 2], columns[index // 2], index % 2
        z = found[0, index] = depth[row, column]
        for k in range(len(lags)):
            i, j = lags[k] * (1 - is_across), lags[k] * is_across
            if i <= row < height - i and j <= column < width - j:
                before, after = depth[row - i, column - j], depth[row + i, column + j]
                if before > 0 and after > 0:
                    found[1 + k, index] = abs(z * z / before + z * z / after - 2 * z)
    return found


@_kernel
def _noise_and_normals(
    depth: np.ndarray, lens: Lens, lag: int, ranges: np.ndarray, noises: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    (height, width), at_one_metre = depth.shape, noises / ranges**2  # as triangulation's error grows
    noise, normals = np.zeros((height, width), np.float32), np.zeros((height, width, 3), np.float32)
    for row in range(height):
        for column in range(width):
            z = depth[row, column]
            if z == 0:
                continue
            k = 0
            while k < len(ranges) and ranges[k] < z:
                k += 1
            low, high = max(k - 1, 0), min(k, len(ranges) - 1)
            share = (z - ranges[low]) / (ranges[high] - ranges[low] + 1e-9) if low < high else 0.0
            noise[row, column] = (
                z * z * (at_one_metre[low] + share * (at_one_metre[high] - at_one_metre[low]))
            )
            x, y, w, _ = normal_at(depth, row, column, lag, lens)
            normals[row, column, 0], normals[row, column, 1], normals[row, column, 2] = x, y, w
    return noise, normals


@_kernel
def _plane_sizes(
    depth: np.ndarray, noise: np.ndarray, normals: np.ndarray, lens: Lens, lag: int, planes: np.ndarray
) -> np.ndarray:
    (fx, fy, cx, cy), sizes = lens, np.zeros(depth.shape, np.float32)
    for k in range(len(planes)):
        a, b, c, offset, size = planes[k, 0], planes[k, 1], planes[k, 2], planes[k, 3], planes[k, 5]
        for row in range(depth.shape[0]):
            for column in range(depth.shape[1]):
                z, slant = depth[row, column], -(a * (column - cx) / fx + b * (row - cy) / fy + c)
                if z > 0 and abs(z * slant - offset) < max(slant, GRAZING) * (
                    2.5 * noise[row, column] + PLANE_WARP * z
                ):
                    cosine = (
                        a * normals[row, column, 0]
                        + b * normals[row, column, 1]
                        + c * normals[row, column, 2]
                    )
                    if cosine > 0.7 - (noise[row, column] * fx / (lag * z)) ** 2:
                        sizes[row, column] = max(sizes[row, column], size)
    return sizes


@_kernel
def _colors(frame: np.ndarray, plane_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    height, width = plane_size.shape
    colors, hues = np.empty((height, width), np.uint8), np.empty((height, width, 3), np.float32)
    counts = np.ones((HUE_BINS + 2, HUE_BINS + 2))
    for row in range(height):
        for column in range(width):
            red = min(max(frame[row, column, 0], 0), 0.999)
            green = min(max(frame[row, column, 1], 0), 0.999)
            blue = min(max(frame[row, column, 2], 0), 0.999)
            levels = int(red * COLOR_LEVELS) * COLOR_LEVELS + int(green * COLOR_LEVELS)
            colors[row, column] = levels * COLOR_LEVELS + int(blue * COLOR_LEVELS)
            u, v = hue(red, green, blue)
            hues[row, column, 0], hues[row, column, 1] = u, v
            counts[int(u * HUE_BINS) + 1, int(v * HUE_BINS) + 1] += plane_size[row, column] == 0
    density, scale = np.empty((HUE_BINS, HUE_BINS)), HUE_BINS**2 / (9 * counts.sum())
    for i in range(HUE_BINS):
        for j in range(HUE_BINS):
            density[i, j] = scale * counts[i : i + 3, j : j + 3].sum()
    for row in range(height):
        for column in range(width):
            hues[row, column, 2] = density[
                int(hues[row, column, 0] * HUE_BINS), int(hues[row, column, 1] * HUE_BINS)
            ]
    return colors, hues
