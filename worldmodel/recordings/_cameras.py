"""A camera's calibration, with the meaning that OpenCV, ROS, Kalibr, RealSense, Open3D and BOP give its keys."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from .._geometry.camera import Camera
from .._runtime.files import read_text
from .._runtime.yaml_text import MAX_BYTES
from ._calibration_files import (
    MATRIX,
    Fields,
    finite_numbers,
    first_key,
    normalized,
    normalized_keys,
    parse_fields,
)
from ._lens import BROWN_CONRADY, EQUIDISTANT, Lens, camera_matrix, pinhole

MAX_SHIFT = 0.5  # pixels, by which a lens may differ from a pinhole without a warning

# Each tuple has the spellings of one key, or of one model's name, as `normalized` gives them.
INTRINSICS = (("fx",), ("fy",), ("cx", "ppx"), ("cy", "ppy"))
SIZE = {"width": ("width", "imagewidth", "w"), "height": ("height", "imageheight", "h")}
PROJECTION, RECTIFICATION = ("projectionmatrix", "p"), ("rectificationmatrix", "r")
DISTORTION = (
    *("distortioncoefficients", "distortioncoeffs", "distortionparameters", "distcoeffs", "distcoeff"),
    *("distortion", "dist", "coeffs", "d"),
)
BROWN_CONRADY_NAMES = (
    "plumbbob",
    "rationalpolynomial",
    "radtan",
    "radialtangential",
    "brownconrady",
    "opencv",
)
EQUIDISTANT_NAMES = ("equidistant", "equi", "fisheye", "opencvfisheye", "kannalabrandt", "kannalabrandt4")
OTHER_NAMES = ("inversebrownconrady", "modifiedbrownconrady", "ftheta", "fov")


class UnknownLensError(ValueError):
    """The file gives a pinhole camera, but its distortion cannot be removed."""


def read_camera(
    path: str | os.PathLike[str],
    *,
    width: int | None = None,
    height: int | None = None,
    pose: Sequence[float] = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0),
    undistorted: bool = False,
    camera_name: str | None = None,
) -> Camera:
    """The pinhole camera in a calibration: YAML, JSON, OpenCV's XML, or a 3 × 3 matrix as text.

    Args:
        path: The file.
        width: That of the frames. It is needed if the file has none, and must agree with it otherwise.
        height: Likewise.
        pose: Camera-to-world.
        undistorted: The frames are free of distortion and skew, as `read_frames(..., calibration=path)` gives them,
            so do not warn of those. If the file has ROS's projection matrix, which describes such frames, it is used.
        camera_name: Which camera, if the file holds several, such as Kalibr's "cam1".
    """
    with _reading(Path(path), camera_name) as fields:
        camera = _camera(fields, width, height, rectified=undistorted)
        if width is not None and not (0 < camera.cx < camera.width and 0 < camera.cy < camera.height):
            warnings.warn(f"{path}: the principal point is outside the image. Was it resized?", stacklevel=2)
        if not undistorted and (mismatch := _mismatch(fields, camera)):
            warnings.warn(f"{path}: a Camera is a pinhole, but {mismatch}", stacklevel=2)
    return replace(camera, pose=tuple(pose))


def read_lens(path: Path, width: int, height: int, camera_name: str | None) -> tuple[Lens, Camera]:
    """The lens that made raw frames of this size, and the camera that they are undistorted to."""
    with _reading(path, camera_name) as fields:
        return _lens(fields), _camera(fields, width, height, rectified=True)


@contextmanager
def _reading(path: Path, camera_name: str | None) -> Iterator[Fields]:
    text = read_text(path, MAX_BYTES)
    try:
        yield parse_fields(text, camera_name)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _mismatch(fields: Fields, camera: Camera) -> str | None:
    """How raw frames differ from what this camera sees, if it matters."""
    try:
        lens = _lens(fields)
    except UnknownLensError as error:
        return str(error)
    if (shift := lens.largest_shift(camera)) <= MAX_SHIFT:
        return None
    causes = ["distortion"] if lens.fisheye or any(lens.coefficients) else []
    causes += ["skew"] if lens.matrix[0, 1] else []
    return (
        f"this lens has {' and '.join(causes)}, which moves pixels by up to about {shift:.1f}. "
        "Undistort the frames with read_frames(..., calibration=this file), and give undistorted=True here."
    )


def _camera(fields: Fields, width: int | None, height: int | None, *, rectified: bool) -> Camera:
    projection = _projection(fields) if rectified else None
    matrix = _matrix(fields) if projection is None else projection
    camera = pinhole(matrix, _side(fields, "width", width), _side(fields, "height", height))
    if camera.cx <= 1 and camera.cy <= 1 and camera.fx < 10 < camera.width:
        raise ValueError(
            "the intrinsics look like fractions of the image: multiply them by its width and height"
        )
    return camera


def _matrix(fields: Fields) -> np.ndarray:
    if (model := fields.get("cameramodel")) in ("omni", "ds", "eucm"):  # Kalibr's
        raise ValueError(f"the camera model is {model!r}, but only pinhole is read")
    if key := first_key(fields, MATRIX):
        numbers = finite_numbers(fields[key], "the camera matrix")
    else:
        numbers = np.array([_number(fields, names) for names in INTRINSICS])
    if numbers.size == 4 and key in (None, "intrinsics"):  # Kalibr's are such a list
        fx, fy, cx, cy = numbers
        skew = _number(fields, ["skew"]) if "skew" in fields else 0
        numbers = np.array([fx, skew, cx, 0, fy, cy, 0, 0, 1])
    return _sensor_to_image(fields) @ camera_matrix(numbers)


def _projection(fields: Fields) -> np.ndarray | None:
    """The camera matrix of rectified frames, if the file has ROS's 3 × 4 projection matrix."""
    key = first_key(fields, PROJECTION)
    if not key or (numbers := finite_numbers(fields[key], key)).size != 12 or not numbers.any():
        return None
    return _sensor_to_image(fields) @ camera_matrix(numbers.reshape(3, 4)[:, :3])


def _lens(fields: Fields) -> Lens:
    model = _model(fields)
    names = EQUIDISTANT if model == "equidistant" else BROWN_CONRADY
    key = first_key(fields, DISTORTION)
    given = fields[key] if key else fields
    if isinstance(given, dict) and (named := normalized_keys(given)).keys() & BROWN_CONRADY:
        numbers = np.array([_number(named, [name]) if name in named else 0.0 for name in names])
        suits_both = named.keys() & BROWN_CONRADY == set(EQUIDISTANT)
    else:
        numbers = finite_numbers(given, key) if key and given else np.zeros(0)
        suits_both = len(numbers) == len(EQUIDISTANT)
    coefficients = tuple(np.trim_zeros(numbers, "b"))

    if model not in (None, "brown_conrady", "equidistant") and (coefficients or model == "ftheta"):
        raise UnknownLensError(
            f"its distortion model is {model!r:.40}, and only Brown-Conrady and equidistant are known"
        )
    if model is None and suits_both and coefficients:
        raise UnknownLensError(
            "its four distortion coefficients may be a fisheye's, or k1, k2, p1 and p2: "
            "add a key distortion_model, with the value equidistant or plumb_bob"
        )
    if len(coefficients) > len(names):
        raise ValueError(
            f"it has {len(coefficients)} distortion coefficients, but its model has {len(names)}"
        )
    return Lens(_matrix(fields), coefficients, model == "equidistant", _rectification(fields))


def _model(fields: Fields) -> str | None:
    """The distortion model that the file names: "brown_conrady", "equidistant", or its own word for another."""
    if fields.get("fisheyemodel") in (1, "1"):  # as OpenCV's calibration tutorial writes
        return "equidistant"
    for key in ("distortionmodel", "model", "cameramodel"):
        # RealSense's Python module prints a model as "distortion.brown_conrady".
        name = normalized(fields.get(key) or "").removeprefix("distortion")
        if name in BROWN_CONRADY_NAMES:
            return "brown_conrady"
        if name in EQUIDISTANT_NAMES:
            return "equidistant"
        if name in OTHER_NAMES or (
            name and key == "distortionmodel"
        ):  # the other keys may give a product's name
            return name
    return None


def _rectification(fields: Fields) -> np.ndarray:
    """Without a projection matrix beside it, an R is the camera's pose and not ROS's rectification."""
    key = first_key(fields, RECTIFICATION)
    if not key or _projection(fields) is None or not (numbers := finite_numbers(fields[key], key)).any():
        return np.eye(3)
    if numbers.size != 9 or not np.allclose((turn := numbers.reshape(3, 3)) @ turn.T, np.eye(3), atol=0.01):
        raise ValueError(f"the rectification matrix must be a 3 × 3 rotation, not {numbers.tolist()}")
    return turn


def _window(fields: Fields, axis: str, side: str) -> tuple[float, float, float]:
    """ROS's region of interest and binning along one axis: the offset, the size or else 0, and the factor."""
    region = normalized_keys(fields["roi"]) if isinstance(fields.get("roi"), dict) else {}
    offset, size, binning = (
        _number(source, [key]) if key in source else 0.0
        for source, key in ((region, f"{axis}offset"), (region, side), (fields, f"binning{axis}"))
    )
    return offset, size, max(1.0, binning)


def _sensor_to_image(fields: Fields) -> np.ndarray:
    """ROS's matrices describe the whole sensor, of which the image may be a binned region."""
    (left, _, across), (top, _, down) = _window(fields, "x", "width"), _window(fields, "y", "height")
    return np.array([[1 / across, 0, -left / across], [0, 1 / down, -top / down], [0, 0, 1]])


def _side(fields: Fields, side: str, given: int | None) -> int:
    if first_key(fields, SIZE[side]):
        stored = _number(fields, SIZE[side])
    elif isinstance(resolution := fields.get("resolution"), list) and len(resolution) == 2:  # Kalibr's
        stored = finite_numbers(resolution, "resolution")[list(SIZE).index(side)]
    elif given is None:
        raise ValueError("it does not say how large the image is: give width and height")
    else:
        return given
    if not stored.is_integer():
        raise ValueError(f"the {side} is {stored:g}, which is not a whole number")
    _, region, binning = _window(fields, "x" if side == "width" else "y", side)
    size = int((region or stored) // binning)
    if given not in (None, size):
        raise ValueError(f"it is for images of {side} {size}, but the frames' {side} is {given}")
    return size


def _number(fields: Fields, keys: Sequence[str]) -> float:
    if not (key := first_key(fields, keys)):
        raise ValueError(f"{keys[0]} is missing")
    if (values := finite_numbers(fields[key], key)).size != 1:
        raise ValueError(f"{key} must be one number, not {fields[key]!r:.80}")
    return values.item()
