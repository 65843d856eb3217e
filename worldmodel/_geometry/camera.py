"""The pinhole camera."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

from worldmodel_renderers._formulas import Intrinsics, project, unproject

from .._runtime import checks

MAX_IMAGE_SIDE = 16_384


@dataclass(frozen=True)
class Camera:
    """A pinhole camera in OpenCV's convention: x right, y down, z forward.

    The centre of the pixel in row i, column j is at u = j, v = i, so a calibration from OpenCV or BOP drops
    in unchanged. `pose` is camera-to-world. It sees depths from `near` to `far` metres. With `mount`, the
    body of that name carries it, and `pose` is in the body's frame.
    """

    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    pose: tuple[float, ...] = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0)
    _: KW_ONLY
    near: float = 0.01
    far: float = 100.0
    mount: str | None = None

    def __post_init__(self) -> None:
        # Plain Python values keep a camera hashable, and so usable as a static argument.
        plain = {
            **{name: checks.count(name, getattr(self, name), MAX_IMAGE_SIDE) for name in ("width", "height")},
            **{name: checks.positive(name, getattr(self, name)) for name in ("fx", "fy", "near", "far")},
            **{name: checks.number(name, getattr(self, name)) for name in ("cx", "cy")},
            "pose": _unit_pose(self.pose),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)
        if self.near >= self.far:
            raise ValueError(f"near ({self.near:g}) must be less than far ({self.far:g})")

    @classmethod
    def look_at(
        cls,
        eye: Sequence[float],
        target: Sequence[float],
        width: int,
        height: int,
        fov: float = 45.0,
        *,
        near: float = 0.01,
        far: float = 100.0,
    ) -> Self:
        """An upright camera at `eye` with `target` in the middle of its image.

        `fov` is the vertical field of view in degrees. Looking straight down, the image's top is towards +y.
        """
        position = np.array(checks.triple("eye", eye))
        forward = np.array(checks.triple("target", target)) - position
        if not forward.any():
            raise ValueError(f"eye and target are both {tuple(eye)}, so the camera has no direction")
        if not 0 < checks.number("fov", fov) < 180:
            raise ValueError(f"fov must be between 0 and 180 degrees, not {fov!r}")
        if fov < math.pi:
            warnings.warn(f"fov is in degrees, and {fov:g} is very narrow: is it in radians?", stacklevel=2)
        if (distance := np.linalg.norm(forward)) > checks.positive("far", far):
            warnings.warn(
                f"the target is {distance:g} m away, but the camera sees only to far={far:g}", stacklevel=2
            )
        forward /= distance
        right = np.cross(forward, (0, 0, 1)) if forward[:2].any() else np.array([1.0, 0.0, 0.0])
        right /= np.linalg.norm(right)
        rotation = Rotation.from_matrix(np.column_stack([right, np.cross(forward, right), forward]))
        pose = (*position, *rotation.as_quat(scalar_first=True))

        width = checks.count("width", width, MAX_IMAGE_SIDE)
        height = checks.count("height", height, MAX_IMAGE_SIDE)
        focal = height / 2 / math.tan(math.radians(fov) / 2)
        return cls(width, height, focal, focal, (width - 1) / 2, (height - 1) / 2, pose, near=near, far=far)

    def resized(self, width: int, height: int) -> Self:
        """The same view in another number of pixels."""
        x = checks.count("width", width, MAX_IMAGE_SIDE) / self.width
        y = checks.count("height", height, MAX_IMAGE_SIDE) / self.height
        cx, cy = (self.cx + 0.5) * x - 0.5, (self.cy + 0.5) * y - 0.5
        return replace(self, width=width, height=height, fx=self.fx * x, fy=self.fy * y, cx=cx, cy=cy)

    def subsampled(self, stride: int) -> Self:
        """The camera of `image[::stride, ::stride]`."""
        stride = checks.count("stride", stride)
        lens: Any = {name: getattr(self, name) / stride for name in ("fx", "fy", "cx", "cy")}
        return replace(self, width=-(-self.width // stride), height=-(-self.height // stride), **lens)

    def resample(self, image: np.ndarray, source: "Camera") -> np.ndarray:
        """An image from `source`, as this camera would have seen it from there. What lies outside it is NaN."""
        if np.shape(image)[:2] != (source.height, source.width):
            raise ValueError(
                f"the image has shape {np.shape(image)}, but its camera is {source.width} × {source.height}"
            )
        columns = np.rint(source.project(self.unproject(np.arange(self.width), 0))[:, 0]).astype(int)
        rows = np.rint(source.project(self.unproject(0, np.arange(self.height)))[:, 1]).astype(int)
        found = np.take(np.take(image, rows, 0, mode="clip"), columns, 1, mode="clip").astype(np.float32)
        found[(rows < 0) | (rows >= source.height)] = found[:, (columns < 0) | (columns >= source.width)] = (
            np.nan
        )
        return found

    def project(self, points: Any) -> Any:
        """The pixel coordinates u, v (..., 2) of points (..., 3) in the camera's frame, in NumPy or JAX as given."""
        xp = _namespace(points)
        x, y, z = xp.moveaxis(xp.asarray(points), -1, 0)
        return xp.stack(project(self, (x, y, z)), axis=-1)

    def unproject(self, u: Any, v: Any) -> Any:
        """The points (..., 3) at a depth of 1, in the camera's frame, that project to column `u` and row `v`."""
        xp = _namespace(u, v)
        camera = Intrinsics(*np.array([self.fx, self.fy, self.cx, self.cy])) if xp is np else self
        return xp.stack(xp.broadcast_arrays(*unproject(camera, xp.asarray(u), xp.asarray(v))), axis=-1)


def _namespace(*values: Any) -> Any:
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def _unit_pose(pose: Sequence[float]) -> tuple[float, ...]:
    array = np.array(pose, float)
    if array.shape != (7,) or not np.isfinite(array).all() or not array[3:].any():
        raise ValueError(
            f"a camera's pose is a position and a quaternion w, x, y, z: 7 finite numbers, not {pose!r}"
        )
    array[3:] /= np.linalg.norm(array[3:])
    return tuple(array.tolist())
