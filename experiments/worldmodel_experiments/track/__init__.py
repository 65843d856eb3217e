"""Follow bodies through a video: the targets of a BOP data set, or bodies that slide on a floor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field, PositiveFloat

import worldmodel as wm
from worldmodel.recordings import read_camera, read_frames

from . import sliding, targets


@dataclass(frozen=True)
class Data:
    """A BOP data set, or a recording of the config's bodies. With neither, a recording is simulated.

    Attributes:
        scale: Metres for each unit of `depth`.
        camera: Its intrinsics, if they are not those of the config's camera. The pose is always the config's.
    """

    bop: Path | None = None
    depth: Path | None = None
    scale: PositiveFloat | None = None
    camera: Path | None = None


def run(
    key: jax.Array,
    world: wm.World,
    camera: wm.Camera,
    method: wm.SMC,
    data: Data,
    starts: dict[str, list[float]],
    frames: Annotated[int, Field(ge=3)] = 25,
    noise: PositiveFloat = 0.005,
) -> wm.Result:
    """`starts` has bodies' rough positions or poses at first. `frames` and `noise` are for a simulated video."""
    if data.bop is not None:
        if data.depth is not None:
            raise ValueError("give either data.bop or data.depth, not both")
        return targets.run(key, data.bop)
    for name in (name for name in world.names if len(starts.get(name, ())) not in (3, 7)):
        raise ValueError(f"parameters.starts.{name} must be a position or a pose: 3 or 7 numbers")
    guess = np.array([(*starts[name], 1, 0, 0, 0)[:7] for name in world.names], np.float32)
    with wm.renderer(world, camera) as render:
        truth = {} if data.depth else sliding.simulated(key, render, guess, frames, noise)
        video = _recorded(data.depth, data, camera) if data.depth else truth["depth"]
        return sliding.run(key, render, method, guess, video, truth)


def _recorded(path: Path, data: Data, camera: wm.Camera) -> Any:
    video = read_frames(path, scale=data.scale, calibration=data.camera)
    if video.ndim != 3:
        raise ValueError(f"{path} holds colour, but track needs depth")
    if data.camera is None:
        return video
    real = read_camera(data.camera, width=video.shape[2], height=video.shape[1], undistorted=True)
    return wm.stack([camera.resample(frame, real) for frame in video])
