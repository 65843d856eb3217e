"""Bodies that were found, drawn on the host so that a new one needs no compiling."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import ndimage

from worldmodel_renderers import Setup
from worldmodel_renderers._raster import Raster
from worldmodel_renderers.shapes import Shape

from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._runtime import checks
from ..queries._motion import _checked_poses
from ._sensor import checked_frame
from ._targets import draw_alone, pose_matrices

SURE, UNSURE = (0, 255, 0), (255, 160, 0)


@dataclass(frozen=True, eq=False)
class Estimate:
    """Where a body is taken to be, and the probability that this is correct. `best_pose` gives the last two."""

    body: Body
    pose: np.ndarray
    score: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.body, Body):
            raise TypeError(f"an Estimate takes a Body first, not a {type(self.body).__name__}")
        pose = _checked_poses(self.pose)
        if pose.shape != (7,) or not np.isfinite(pose).all():
            given = pose if pose.shape == (7,) else f"an array of shape {pose.shape}"
            raise ValueError(f"the pose of {self.body.name!r} must be 7 finite numbers, not {given}")
        object.__setattr__(self, "pose", pose)
        object.__setattr__(self, "score", checks.number("score", self.score, 0, 1))

    def depth(self, camera: Camera) -> np.ndarray:
        """(height, width): the body by itself, and 0 beside it."""
        eye, body = pose_matrices(np.array([camera.pose, self.pose]))
        images = draw_alone(*_raster(self.body.shape, camera), (np.linalg.inv(eye) @ body)[None])
        return np.asarray(images["depth"][0])


def outlined(frame: np.ndarray, camera: Camera, estimates: Iterable[Estimate]) -> np.ndarray:
    """A frame of `SensorNoise` as RGB bytes, with outlines: green for a score above one half, and else orange."""
    frame = checked_frame(frame, camera)
    colors = frame[..., :3] if frame.ndim == 3 else np.dstack([(frame > 0) / (1 + abs(frame))] * 3)
    if colors.max() > 2:
        raise ValueError("a frame's colours are from 0 to 1. If they are bytes, divide them by 255.")
    picture: np.ndarray = (255 * colors.clip(0, 1)).astype(np.uint8)
    for estimate in checked_estimates(estimates):
        covered = estimate.depth(camera) > 0
        picture[ndimage.binary_dilation(covered) & ~covered] = SURE if estimate.score > 0.5 else UNSURE
    return picture


def checked_estimates(estimates: Iterable[Estimate]) -> list[Estimate]:
    listed = list(estimates) if isinstance(estimates, Iterable) else None
    if listed is None or not all(isinstance(each, Estimate) for each in listed):
        raise TypeError("estimates must be a list, such as [Estimate(body, pose, score)]")
    return listed


@lru_cache(maxsize=32)
def _raster(shape: Shape, camera: Camera) -> tuple[Raster, Setup]:
    lens = camera.fx, camera.fy, camera.cx, camera.cy, camera.near, camera.far
    setup = Setup((shape,), False, camera.width, camera.height, *lens, ("depth",))
    return Raster(setup), setup
