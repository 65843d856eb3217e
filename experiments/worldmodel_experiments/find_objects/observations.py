"""What can be told from a frame alone: normals, the sensor's noise, and planes such as the table."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import ndimage

import worldmodel as wm

from .drawing import rays
from .geometry import Cloud, compiled, dot, unit

PLANE_SHARE = 0.08  # of the measured pixels, at least
HUE_BINS = 32


@dataclass(frozen=True)
class Observation:
    """Images of one frame, in the camera's frame of reference.

    Attributes:
        points: (H, W, 3), with z = 0 where nothing was measured.
        noise: The deviation of depth at one metre. It is taken to grow as depth².
        planes: (n, 4) the table and the like. A point's height over one is `plane[:3] @ point + plane[3]`.
        background: (H, W) the pixels that those planes explain.
        colors: (H, W, 3) from 0 to 1.
        commonness: (H, W) the density of each pixel's `hue` among those of the foreground. None without colour.
    """

    camera: wm.Camera
    points: np.ndarray
    normals: np.ndarray
    noise: float
    planes: np.ndarray
    background: np.ndarray
    colors: np.ndarray
    commonness: np.ndarray | None

    @classmethod
    def of(cls, camera: wm.Camera, depth: np.ndarray, rgb: np.ndarray | None, diameters: list[float]) -> Self:
        """The objects' diameters say how far to smooth, and which planes are too large to be part of one."""
        sight = rays(camera, *np.indices(depth.shape))
        points = (sight * depth[..., None]).astype(np.float32)
        slopes = _slopes(points[..., 2].copy(), camera.fx, 0.04 * float(np.median(diameters)))
        across, down, level = camera.fx * slopes[..., 0], camera.fy * slopes[..., 1], slopes[..., 2]
        normals = -unit(np.dstack([across, down, level - across * sight[..., 0] - down * sight[..., 1]]))

        measured = depth > 0
        noise = 1.5 * float(np.median(abs(level[measured] - 1 / depth[measured]))) if measured.any() else 0.0
        planes, background = _planes(points, normals, noise, camera.fx, diameters)
        colors = np.zeros_like(points) if rgb is None else rgb / np.float32(255)
        commonness = None if rgb is None else _commonness(colors, measured & ~background)
        return cls(camera, points, normals.astype(np.float32), noise, planes, background, colors, commonness)

    @property
    def depth(self) -> np.ndarray:
        return self.points[..., 2]

    def every(self, stride: int) -> Self:
        """With only one row and one column in so many."""
        names = "points", "normals", "background", "colors", "commonness"
        images = {n: i[::stride, ::stride].copy() for n in names if (i := getattr(self, n)) is not None}
        height, width = images["background"].shape
        lens = {name: getattr(self.camera, name) / stride for name in ("fx", "fy", "cx", "cy")}
        return replace(self, camera=replace(self.camera, width=width, height=height, **lens), **images)

    def foreground(self, diameter: float) -> Cloud:
        """The points that may be on an object of this size, were it at least 12 pixels across."""
        near = self.depth < self.camera.fx * diameter / 12
        return Cloud(self.points, self.normals, self.colors).take((self.depth > 0) & near & ~self.background)

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows and columns at which points would be seen, and whether those are in the image."""
        camera, depth = self.camera, np.maximum(points[..., 2], 1e-6)
        rows = np.rint(points[..., 1] / depth * camera.fy + camera.cy).astype(int)
        columns = np.rint(points[..., 0] / depth * camera.fx + camera.cx).astype(int)
        inside = (rows >= 0) & (rows < camera.height) & (columns >= 0) & (columns < camera.width)
        return rows.clip(0, camera.height - 1), columns.clip(0, camera.width - 1), inside


def hue(colors: np.ndarray) -> np.ndarray:
    """The shares of red and of blue, which shading leaves alone. Dark colours, being noisy, tend to grey."""
    red, green, blue = np.moveaxis(colors + 0.06, -1, 0)
    return np.stack([red, blue], axis=-1) / (red + green + blue)[..., None]


def _commonness(colors: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    bins = (hue(colors) * HUE_BINS).astype(int) @ (HUE_BINS, 1)
    counts = np.bincount(bins[foreground], minlength=HUE_BINS**2).reshape(HUE_BINS, HUE_BINS) + 1.0
    density = ndimage.gaussian_filter(counts, 1) / counts.mean()
    return density.ravel()[bins].astype(np.float32)


def _planes(
    points: np.ndarray, normals: np.ndarray, noise: float, focal: float, diameters: list[float]
) -> tuple[np.ndarray, np.ndarray]:
    """Up to three large planes, by sample consensus, and the pixels on them."""
    rng, measured = np.random.default_rng(0), points[..., 2] > 0
    slack = 0.03 * min(diameters) + 3 * noise * points[..., 2] ** 2
    planes, background = [], np.zeros_like(measured)

    def on(plane: np.ndarray, where: tuple = (...,)) -> np.ndarray:
        near = abs(plane[..., :3] @ points[where].mT + plane[..., 3:]) < slack[where]
        return near & (plane[..., :3] @ normals[where].mT > 0.8)

    for _ in range(3):
        free = np.argwhere(measured & ~background)
        if len(free) <= PLANE_SHARE * measured.sum():
            break
        some = tuple(rng.choice(free, 3000).T)
        guesses = np.column_stack([normals[some], -dot(normals[some], points[some])])[:300]
        plane = guesses[on(guesses, some).sum(axis=1).argmax()]
        for _ in range(4):
            if len(inliers := points[some][on(plane, some)]) < 3:
                break
            _, _, axes = np.linalg.svd(inliers - inliers.mean(axis=0), full_matrices=False)
            plane = np.append(axes[2], -axes[2] @ inliers.mean(axis=0))
            plane *= np.sign(plane[3])
        pixels = measured & (abs(points @ plane[:3] + plane[3]) < slack) & (normals @ plane[:3] > 0.7)
        area = (points[pixels & ~background, 2] ** 3).sum() / (focal**2 * plane[3])
        if (pixels & ~background).sum() < PLANE_SHARE * measured.sum() or area < 2 * max(diameters) ** 2:
            break
        planes.append(plane)
        background |= pixels
    # Specks of noise on the planes are too small to be objects.
    pieces, _ = ndimage.label(measured & ~background)
    areas = np.bincount(pieces.ravel(), (points[..., 2].ravel() / focal) ** 2)
    found = np.reshape(planes, (-1, 4))
    level = (abs(points @ found[:, :3].T + found[:, 3]) < 2 * slack[..., None]).any(axis=-1)
    background |= measured & level & (areas[pieces] < (0.3 * min(diameters)) ** 2)
    return found, background


@compiled
def _slopes(depth: np.ndarray, focal: float, radius: float) -> np.ndarray:
    """Fit 1 / depth, which is linear over a plane, around each pixel: its slopes across and down, and its value."""
    height, width = depth.shape
    fits = np.zeros((height, width, 3), np.float32)
    for row in range(height):
        for column in range(width):
            z = depth[row, column]
            if z == 0:
                continue
            reach = max(2, int(radius * focal / z + 0.5))
            step = (reach + 3) // 4
            reach -= reach % step
            n = x = y = w = xx = xy = yy = xw = yw = 0.0
            for i in range(-reach, reach + 1, step):
                for j in range(-reach, reach + 1, step):
                    if not (0 <= row + i < height and 0 <= column + j < width):
                        continue
                    other = depth[row + i, column + j]
                    if other == 0 or abs(other - z) > (3 + 2 * max(abs(i), abs(j))) * z / focal:
                        continue  # it is on another surface
                    change = 1 / other - 1 / z
                    n, x, y, w = n + 1, x + j, y + i, w + change
                    xx, xy, yy, xw, yw = xx + j * j, xy + i * j, yy + i * i, xw + j * change, yw + i * change
            xx, xy, yy = xx - x * x / n + 0.1, xy - x * y / n, yy - y * y / n + 0.1
            xw, yw = xw - x * w / n, yw - y * w / n
            across, down = (yy * xw - xy * yw) / (xx * yy - xy**2), (xx * yw - xy * xw) / (xx * yy - xy**2)
            fits[row, column, 0], fits[row, column, 1] = across, down
            fits[row, column, 2] = 1 / z + (w - across * x - down * y) / n
    return fits
