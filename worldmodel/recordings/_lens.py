"""Lens distortion, and its removal from images.

A ray (x, y, 1), with r² = x² + y², lands on the pixel K (x', y', 1). K may have skew. The models are those of OpenCV's
calib3d module, which ROS and Kalibr use too.

Brown-Conrady, which ROS calls `plumb_bob` with 5 coefficients and `rational_polynomial` with 8:

    c  = (1 + k1 r² + k2 r⁴ + k3 r⁶) / (1 + k4 r² + k5 r⁴ + k6 r⁶)
    x' = c x + 2 p1 x y + p2 (r² + 2 x²) + s1 r² + s2 r⁴
    y' = c y + 2 p2 x y + p1 (r² + 2 y²) + s3 r² + s4 r⁴

followed by a projection onto a sensor that is tilted by τx and τy.

Equidistant, OpenCV's fisheye, with θ = atan r:

    (x', y') = (x, y) θ (1 + k1 θ² + k2 θ⁴ + k3 θ⁶ + k4 θ⁸) / r

To undistort is to look up, for each pixel of a pinhole camera, where its ray landed. No model has to be inverted.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

from .._geometry.camera import Camera

BROWN_CONRADY = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6", "s1", "s2", "s3", "s4", "taux", "tauy")
EQUIDISTANT = ("k1", "k2", "k3", "k4")


@dataclass(frozen=True, eq=False)
class Lens:
    """How a real camera forms its raw image.

    Attributes:
        matrix: K, (3, 3).
        coefficients: In the order of `BROWN_CONRADY`, or for a `fisheye` of `EQUIDISTANT`. Any left out are 0.
        rectification: ROS's R, (3, 3), which turns a ray in this camera's frame into the rectified frame.
    """

    matrix: np.ndarray
    coefficients: tuple[float, ...] = ()
    fisheye: bool = False
    rectification: np.ndarray = field(default_factory=lambda: np.eye(3))

    def project(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The pixels, u and v on the first axis, on which the rays (x, y, 1) land."""
        squared = x**2 + y**2
        scale = self._radial_scale(squared)
        rays = np.stack([scale * x, scale * y, np.ones_like(x)])
        matrix = self.matrix
        if not self.fisheye:
            _, _, p1, p2, *_, s1, s2, s3, s4, tau_x, tau_y = self._padded()
            rays[0] += 2 * p1 * x * y + p2 * (squared + 2 * x**2) + s1 * squared + s2 * squared**2
            rays[1] += 2 * p2 * x * y + p1 * (squared + 2 * y**2) + s3 * squared + s4 * squared**2
            matrix = matrix @ _tilt(tau_x, tau_y)
        pixels = np.tensordot(matrix, rays, 1)
        return pixels[:2] / pixels[2]

    def largest_shift(self, camera: Camera) -> float:
        """The most pixels by which this lens puts a ray of the image away from where `camera` does."""
        u, v = np.meshgrid(np.linspace(0, camera.width - 1, 17), np.linspace(0, camera.height - 1, 17))
        landed = self.project(*np.moveaxis(camera.unproject(u, v), -1, 0)[:2])
        return float(np.hypot(landed[0] - u, landed[1] - v).max())

    def undistort(self, frames: np.ndarray, camera: Camera) -> np.ndarray:
        """Raw depth (frames, H, W) or colour (frames, H, W, 3) as `camera` would have seen it, with 0 where unseen.

        Colour is interpolated bilinearly. Depth takes the nearest pixel, because a blend of the two sides of an edge
        would be a point in mid-air.
        """
        v, u = np.indices((camera.height, camera.width))
        rectified = np.moveaxis(camera.unproject(u, v), -1, 0)
        x, y, z = np.tensordot(self.rectification.T, rectified, 1)
        with np.errstate(all="ignore"):  # rays that land nowhere are masked below
            source = self.project(x / z, y / z)[::-1]
            seen = (z > 0) & self._is_one_to_one(np.hypot(x, y) / z)
        nearest = np.rint(source)
        seen &= (nearest >= 0).all(axis=0) & (nearest[0] < frames.shape[1]) & (nearest[1] < frames.shape[2])

        result = np.zeros((len(frames), *seen.shape, *frames.shape[3:]), frames.dtype)
        (rows, columns), source, z = nearest[:, seen].astype(int), source[:, seen], z[seen]
        for frame, out in zip(frames, result, strict=True):
            if frame.ndim == 2:
                out[seen] = frame[rows, columns] / z  # depth is along the rectified camera's axis
            else:
                channels = np.moveaxis(frame, -1, 0)
                out[seen] = np.transpose(
                    [map_coordinates(c, source, order=1, mode="nearest") for c in channels]
                )
        return result

    def _padded(self) -> np.ndarray:
        count = len(EQUIDISTANT if self.fisheye else BROWN_CONRADY)
        return np.pad(np.array(self.coefficients, float), (0, count - len(self.coefficients)))

    def _radial_scale(self, squared: np.ndarray) -> np.ndarray:
        if self.fisheye:
            radius = np.maximum(np.sqrt(squared), 1e-12)
            angle = np.arctan(radius)
            return angle * polyval(angle**2, [1, *self._padded()]) / radius
        k1, k2, _, _, k3, k4, k5, k6, *_ = self._padded()
        return polyval(squared, [1, k1, k2, k3]) / polyval(squared, [1, k4, k5, k6])

    def _is_one_to_one(self, radius: np.ndarray) -> np.ndarray:
        """Beyond where it was calibrated a polynomial can turn back, which would mirror the image into its corners."""
        grid = np.tan(np.linspace(0, 1.55, 156))
        distorted = grid * self._radial_scale(grid**2)
        # A rational model may have a pole and a zero that all but cancel, so only a lasting fall counts.
        falls = np.diff(distorted) < 0
        lasting = falls[:-2] & falls[1:-1] & falls[2:]
        return radius <= (grid[lasting.argmax()] if lasting.any() else np.inf)


def camera_matrix(numbers: np.ndarray) -> np.ndarray:
    """K as (3, 3), from its nine numbers by rows or by columns."""
    if numbers.size != 9:
        raise ValueError(f"a camera matrix has 9 numbers, not {numbers.size}")
    matrix = numbers.reshape(3, 3)
    if matrix[2, :2].any():  # Open3D and MATLAB save it by columns
        matrix = matrix.T
    if not matrix.any():
        raise ValueError("the camera matrix is all zeros, which means that the camera was never calibrated")
    if matrix[1, 0] or matrix[2].tolist() != [0, 0, 1]:
        raise ValueError(
            f"a camera matrix is [[fx, skew, cx], [0, fy, cy], [0, 0, 1]], not {matrix.tolist()}"
        )
    return matrix


def pinhole(matrix: np.ndarray, width: int, height: int) -> Camera:
    """The camera at the origin that has this matrix, without its skew."""
    (fx, _, cx), (_, fy, cy), _ = matrix.tolist()
    return Camera(width, height, fx, fy, cx, cy)


def _tilt(tau_x: float, tau_y: float) -> np.ndarray:
    """The homography onto a tilted sensor, as in a Scheimpflug camera."""
    turn = Rotation.from_euler("xy", [-tau_x, -tau_y]).as_matrix()
    return np.array([[turn[2, 2], 0, -turn[0, 2]], [0, turn[2, 2], -turn[1, 2]], [0, 0, 1]]) @ turn
