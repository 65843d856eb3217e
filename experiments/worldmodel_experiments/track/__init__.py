"""Follow bodies through a video: the targets of a BOP data set, or bodies that slide on a floor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import jax
from pydantic import Field, PositiveFloat

import worldmodel as wm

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
    with wm.renderer(world, camera) as render:
        if data.depth is None:
            return sliding.run(
                key, render, method, starts, *sliding.simulated(key, render, starts, frames, noise)
            )
        video = wm.recordings.read_frames(data.depth, scale=data.scale, calibration=data.camera)
        if video.ndim != 3:
            raise ValueError(f"{data.depth} holds colour, but track needs depth")
        if data.camera is not None:
            real = wm.recordings.read_camera(
                data.camera, width=video.shape[2], height=video.shape[1], undistorted=True
            )
            video = wm.stack([camera.resample(frame, real) for frame in video])
        return sliding.run(key, render, method, starts, video, {})
