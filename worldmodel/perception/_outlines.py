"""Bodies that were found, drawn on the host so that a new one needs no compiling."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from worldmodel_renderers import Setup
from worldmodel_renderers._raster import Raster
from worldmodel_renderers.shapes import Shape

from .._geometry.bodies import Body
from .._geometry.camera import Camera
from ..queries._motion import _checked_poses
from ._targets import draw_alone, pose_matrices

SURE, UNSURE = (0, 255, 0), (255, 160, 0)


class Estimate(NamedTuple):
    """Where a body is taken to be, and the probability that this is correct. `best_pose` gives the last two."""

    body: Body
    pose: np.ndarray
    score: float = 1.0

    def depth(self, camera: Camera) -> np.ndarray:
        """(height, width): the body by itself, and 0 beside it."""
        if (pose := _checked_poses(self.pose)).shape != (7,) or not np.isfinite(pose).all():
            raise ValueError(f"the pose of {self.body.name!r} must be 7 finite numbers, not {pose}")
        eye, body = pose_matrices(np.array([camera.pose, pose]))
        images = draw_alone(*_raster(self.body.shape, camera), (np.linalg.inv(eye) @ body)[None])
        return np.asarray(images["depth"][0])


def outlined(frame: np.ndarray, camera: Camera, estimates: Iterable[Estimate]) -> np.ndarray:
    """A frame of `SensorNoise` as RGB bytes, with outlines: green for a score above one half, and else orange."""
    frame, size = np.nan_to_num(frame), (camera.height, camera.width)
    if frame.shape not in (size, (*size, 4)):
        raise ValueError(f"the frame has shape {frame.shape}, but the camera gives {size} or {(*size, 4)}")
    colors = frame[..., :3] if frame.ndim == 3 else np.dstack([(frame > 0) / (1 + abs(frame))] * 3)
    picture: np.ndarray = (255 * colors).astype(np.uint8)
    for estimate in estimates:
        covered = estimate.depth(camera) > 0
        picture[ndimage.binary_dilation(covered) & ~covered] = SURE if estimate.score > 0.5 else UNSURE
    return picture


@lru_cache(maxsize=32)
def _raster(shape: Shape, camera: Camera) -> tuple[Raster, Setup]:
    lens = camera.fx, camera.fy, camera.cx, camera.cy, camera.near, camera.far
    setup = Setup((shape,), False, camera.width, camera.height, *lens, ("depth",))
    return Raster(setup), setup
