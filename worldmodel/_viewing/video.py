"""Write frames as an MP4, through PyAV, or as a GIF, through Pillow."""

import io
import os
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from numpy.typing import ArrayLike
from PIL import Image

from .._render.painting import PAINTERS
from .._runtime import checks
from .._runtime.extras import require
from .._runtime.files import write_file

Rgb = UInt8[np.ndarray, "height width 3"]

MIN_FPS, MAX_MP4_FPS = 0.01, 1000
MAX_GIF_FPS = 50  # browsers play anything quicker at 10 frames a second
RATE_FACTOR = 10  # x264's measure of loss: 0 is none, and its default is 23
BT601 = 6  # FFmpeg's number for the matrix by which it converts RGB. Without the tag, players guess from the size.


def save_video(
    frames: ArrayLike | Iterable[ArrayLike],
    path: str | os.PathLike[str],
    fps: float = 25,
    *,
    lossless: bool = False,
) -> None:
    """Write frames to a file that ends in .mp4 or .gif, replacing any that is there.

    Args:
        frames: Colour, (frames, height, width, 3), as bytes or as floats from 0 to 1. Or (frames, height, width):
            depth as floats or 16-bit integers, labels as signed integers, or grey as bytes or flags.
        lossless: Make an MP4 that decodes to the same bytes. Few players but FFmpeg's and VLC can show it.
    """
    if isinstance(frames, str | os.PathLike):
        raise TypeError("save_video takes the frames first, and then the path")
    path = Path(path)
    fps = checks.number(f"fps for {path.name}", fps, MIN_FPS, max_fps(path))
    if lossless and _is_gif(path):
        raise ValueError("a GIF has only 256 colours, so it cannot be lossless: write an .mp4")
    write_video(_painted(frames), path, fps, lossless)


def max_fps(path: Path) -> int:
    """It raises if the path is no video's, or if what writes that format is not installed."""
    if _is_gif(path):
        return MAX_GIF_FPS
    if path.suffix.lower() != ".mp4":
        raise ValueError(f"a video's name must end in .mp4 or .gif, but {path} does not")
    require("av", "video", "writing an MP4")
    return MAX_MP4_FPS


def write_video(images: Iterable[Rgb], path: Path, fps: float, lossless: bool = False) -> None:
    content = gif(images, fps) if _is_gif(path) else _mp4(images, fps, lossless)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, content)


def gif(images: Iterable[Rgb], fps: float) -> bytes:
    frames, file = list(map(Image.fromarray, images)), io.BytesIO()
    # A GIF counts hundredths of a second. Rounding each frame's end, and not its length, keeps the rate.
    ends = np.floor(np.arange(len(frames) + 1) * 100 / fps + 0.5)
    for frame, hundredths in zip(frames, np.diff(ends), strict=True):
        frame.info["duration"] = 10 * int(hundredths)
    frames[0].save(file, "gif", save_all=True, append_images=frames[1:], loop=0)
    return file.getvalue()


def _mp4(images: Iterable[Rgb], fps: float, lossless: bool) -> bytes:
    import av

    frames = (av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24") for image in images)
    file, first = io.BytesIO(), next(frames)
    codec, rate_factor = ("libx264rgb", 0) if lossless else ("libx264", RATE_FACTOR)
    with av.open(file, "w", format="mp4") as container:
        stream: Any = container.add_stream(
            codec, Fraction(fps).limit_denominator(1001), {"crf": str(rate_factor)}
        )
        encoder = stream.codec_context
        encoder.width, encoder.height = first.width, first.height
        if lossless:
            encoder.pix_fmt = "rgb24"
        else:
            # Every player shows 4:2:0, which has one colour for each 2 × 2 pixels and so needs even sides.
            encoder.pix_fmt = "yuv444p" if first.width % 2 or first.height % 2 else "yuv420p"
            encoder.colorspace = BT601
        for frame in chain([first], frames, [None]):  # None flushes the encoder
            container.mux(stream.encode(frame))
    return file.getvalue()


def _is_gif(path: Path) -> bool:
    return path.suffix.lower() == ".gif"


def _painted(frames: ArrayLike | Iterable[ArrayLike]) -> UInt8[np.ndarray, "frames height width 3"]:
    """One scale serves all frames of depth, so that the video does not flicker."""
    video = _stacked(frames)
    if video.ndim == 4 and video.shape[-1] == 1:
        video = video[..., 0]
    if video.ndim == 3:
        if video.dtype in (np.uint8, bool):
            return np.repeat((video * np.uint8(255 if video.dtype == bool else 1))[..., None], 3, axis=-1)
        return PAINTERS["segmentation" if video.dtype.kind == "i" else "depth"](video)
    if video.dtype.kind in "iu":
        if not 0 <= video.min() <= video.max() <= 255:
            raise ValueError(f"integer colours go from 0 to 255, not from {video.min()} to {video.max()}")
        return video.astype(np.uint8, copy=False)
    if (brightest := video.max(where=np.isfinite(video), initial=0)) > 2:  # noise can pass 1 by a little
        raise ValueError(
            f"float colours go from 0 to 1, but these reach {brightest:g}: divide by 255, or give bytes"
        )
    return PAINTERS["color"](video)


def _stacked(frames: ArrayLike | Iterable[ArrayLike]) -> np.ndarray:
    shapes = "(frames, height, width, 3) or (frames, height, width)"
    try:
        video = np.asarray(list(frames) if isinstance(frames, Iterator) else frames)
    except ValueError:
        raise ValueError("all frames must have the same shape") from None
    if video.dtype.kind not in "biuf":
        raise TypeError(
            f"frames must be an array {shapes}, such as record['depth'] or frame.rgb, not a {type(frames).__name__}"
        )
    if video.ndim == 3 and video.shape[-1] == 3:
        raise ValueError(f"frames has shape {video.shape}, which is one colour image: give {shapes}")
    if not video.size or not (video.ndim == 3 or (video.ndim == 4 and video.shape[-1] in (1, 3))):
        raise ValueError(
            f"frames has shape {video.shape}, but must hold some images of one episode: {shapes}"
        )
    return video
