"""Depth and colour frames, from image files or NPY."""

import os
import re
from pathlib import Path

import numpy as np
from PIL import Image

from .._runtime import checks
from ._cameras import read_lens

SUFFIXES = (".png", ".npy", ".jpg", ".jpeg", ".tif", ".tiff")
MAX_PIXELS = 2**31  # over all frames
FARTHEST = 100.0  # metres. A typical depth beyond this is taken for a mistake in units.


def read_frames(
    path: str | os.PathLike[str],
    *,
    scale: float | None = None,
    calibration: str | os.PathLike[str] | None = None,
    camera_name: str | None = None,
) -> np.ndarray:
    """Depth as (frames, H, W) float32 metres with 0 for missing, or colour as (frames, H, W, 3) uint8.

    Args:
        path: A PNG, JPEG, TIFF or NPY file, or a folder of them, in which 2.png comes before 10.png.
            An NPY file can hold many frames. The result has a frame axis even if there is one frame.
        scale: Metres per unit of depth: 0.001 for millimetres. Whole numbers need it, and floats are
            otherwise metres.
        calibration: A file that `read_camera` takes. The lens's distortion and skew are removed, so that the frames
            are those of `read_camera(calibration, undistorted=True)`. A pixel that the lens did not see is 0.
        camera_name: Which camera, if the calibration holds several.
    """
    path = Path(path)
    scale = None if scale is None else checks.positive("scale", scale)
    if camera_name is not None and calibration is None:
        raise ValueError("camera_name picks a camera from a calibration, so give calibration too")
    if not isinstance(calibration, str | os.PathLike | None):
        raise TypeError(f"calibration must be the path of a file, not a {type(calibration).__name__}")
    files = _files(path)
    parts: list[np.ndarray] = []
    for file in files:
        stored = _with_frame_axis(_load(file), file)
        if np.prod(stored.shape[:3]) * len(files) > MAX_PIXELS:
            raise ValueError(f"{path} holds over {MAX_PIXELS:,} pixels: read it in parts")
        if calibration is not None and not parts:
            lens, camera = read_lens(Path(calibration), stored.shape[2], stored.shape[1], camera_name)
        is_picture = stored.ndim == 4 or (stored.dtype == np.uint8 and scale is None)
        parts.append(_color(stored, scale, file) if is_picture else _depth(stored, scale, file))
        if parts[-1].shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"{file} is {_describe(parts[-1])}, but {files[0].name} is {_describe(parts[0])}"
            )
    frames = np.concatenate(parts)
    parts.clear()  # so that undistorting needs no more memory than reading did
    return frames if calibration is None else lens.undistort(frames, camera)


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    if not path.is_dir():
        if path.suffix.lower() not in SUFFIXES:
            raise ValueError(f"{path} is not a kind of file that holds frames: use {', '.join(SUFFIXES)}")
        return [path]
    visible = [file for file in path.iterdir() if not file.name.startswith(".")]
    files = sorted((file for file in visible if file.suffix.lower() in SUFFIXES), key=_natural_order)
    if not files:
        inner = sorted(file.name for file in visible if file.is_dir())[:10]
        hint = f" Its folders are {', '.join(inner)}." if inner else ""
        raise ValueError(f"{path} has no frames: no file in it ends in {', '.join(SUFFIXES)}.{hint}")
    if len(kinds := sorted({file.suffix.lower() for file in files})) > 1:
        raise ValueError(f"{path} mixes {' and '.join(kinds)} files: keep one sequence in a folder")
    return files


def _natural_order(file: Path) -> list[str | float]:
    """Numbers count by value. One with a single point is a time in seconds, so 1.25 is before 1.5."""
    pieces = re.split(r"((?<![\d.])\d+\.\d+(?![\d.])|\d+)", file.stem.lower())
    return [(float if "." in piece else int)(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


def _load(file: Path) -> np.ndarray:
    try:
        if file.suffix.lower() == ".npy":
            return np.lib.format.open_memmap(file, mode="r")
        with Image.open(file) as image:
            if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
                raise ValueError(f"it has {image.n_frames} pages, and each frame needs a file of its own")  # type: ignore[attr-defined]
            one_channel = image.mode in ("L", "F") or image.mode.startswith("I")
            return np.asarray(image if one_channel else image.convert("RGB"))
    except Exception as error:  # NumPy and Pillow raise errors of many kinds on a damaged file
        raise ValueError(f"{file} cannot be read as {file.suffix[1:].upper()}: {error}") from None


def _with_frame_axis(array: np.ndarray, file: Path) -> np.ndarray:
    shape = array.shape
    if array.ndim > 2 and shape[-1] == 1:
        array = array[..., 0]
    rank = 4 if array.ndim > 2 and array.shape[-1] in (3, 4) else 3
    if array.ndim not in (rank - 1, rank) or not array.size or array.dtype.kind not in "uif":
        raise ValueError(
            f"{file} holds {array.dtype} of shape {shape}, but frames are numbers: "
            "(H, W) or (frames, H, W) for depth, with a last axis of 3 for colour"
        )
    return array if array.ndim == rank else array[None]


def _depth(stored: np.ndarray, scale: float | None, file: Path) -> np.ndarray:
    if scale is None and stored.dtype.kind != "f":
        raise ValueError(
            f"{file} holds depth as whole numbers up to {stored.max()}, so it needs a scale in metres per unit: "
            "0.001 for millimetres"
        )
    measured = np.isfinite(stored) & (stored > 0)
    if stored.dtype == np.uint16:
        measured &= stored != 2**16 - 1  # how some sensors say "out of range"
    depth = np.zeros(stored.shape, np.float32)
    np.multiply(stored, scale or 1.0, out=depth, where=measured, dtype=float, casting="same_kind")
    if depth.max() > FARTHEST and (typical := np.median(depth[measured])) > FARTHEST:
        cause = f"the median depth in {file} is {typical:g}, which is hardly metres"
        if scale is None:
            raise ValueError(f"{cause}: give a scale, 0.001 for millimetres or 1 for metres")
        if scale > 1:
            checks.warn(f"{cause}. The scale multiplies, so it is 0.001 for millimetres.")
    return depth


def _color(stored: np.ndarray, scale: float | None, file: Path) -> np.ndarray:
    if scale is not None:
        raise ValueError(f"{file} is in colour, but a scale is for depth, which has one channel")
    color = np.stack([stored] * 3, axis=-1) if stored.ndim == 3 else stored[..., :3]
    brightest = 1 if color.dtype.kind == "f" else 255
    if not 0 <= color.min() <= color.max() <= brightest:
        raise ValueError(
            f"the colours in {file} run from {color.min():g} to {color.max():g}, "
            f"but as {color.dtype} they must be from 0 to {brightest}"
        )
    return np.array(np.rint(255 * color) if brightest == 1 else color, np.uint8)


def _describe(frames: np.ndarray) -> str:
    return f"{frames.shape[2]} × {frames.shape[1]} {'colour' if frames.ndim == 4 else 'depth'}"
