"""A camera's intrinsics, as calibration tools and people save them."""

import codecs
import json
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from .._geometry.camera import Camera

MAX_BYTES = 1_000_000
MAX_DISTORTION = 0.5  # pixels

# Keys are compared in lower case, without spaces or punctuation.
MATRIX = ("cameramatrix", "k", "camk", "intrinsicmatrix", "intrinsics", "intrinsic", "mtx")
DISTORTION = ("distortioncoefficients", "distcoeffs", "distcoeff", "distortion", "dist", "coeffs", "d")
COEFFICIENTS = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
RECTIFIED = ("projectionmatrix", "p")
LENS = (("fx",), ("fy",), ("cx", "ppx"), ("cy", "ppy"))
SIZE = {"width": ("width", "imagewidth", "w"), "height": ("height", "imageheight", "h")}


def read_camera(
    path: str | os.PathLike[str],
    *,
    width: int | None = None,
    height: int | None = None,
    pose: Sequence[float] = (0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0),
    undistorted: bool = False,
) -> Camera:
    """A camera from OpenCV's or ROS's YAML, JSON with a matrix or fx, fy, cx and cy, or a 3 × 3 matrix as text.

    Args:
        path: The file.
        width: That of the frames. It is needed if the file has none, and must agree with it otherwise.
        height: Likewise.
        pose: Camera-to-world.
        undistorted: The frames have had the lens's distortion removed, so do not warn of it. If the file has
            ROS's projection matrix, which describes such frames, that is used.
    """
    path = Path(path)
    text = read_text(path, MAX_BYTES)
    try:
        fields = _fields(text)
        size = [_side(fields, name, given) for name, given in (("width", width), ("height", height))]
        camera = Camera(size[0], size[1], *_lens(fields, undistorted), tuple(pose))
        if not (0 < camera.cx < camera.width and 0 < camera.cy < camera.height) and width is not None:
            warnings.warn(f"{path}: the principal point is outside the image. Was it resized?", stacklevel=2)
        if camera.cx <= 1 and camera.cy <= 1 and camera.fx < 10 < camera.width:
            raise ValueError(
                "the intrinsics look like shares of the image: multiply them by its width and height"
            )
        key = _first(fields, DISTORTION)
        coefficients = fields[key] if key else [fields.get(name, 0) for name in COEFFICIENTS]
        shift = 0.0 if undistorted else _distortion(camera, _numbers(coefficients, key or "the distortion"))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    if shift > MAX_DISTORTION:
        warnings.warn(
            f"{path}: the lens's distortion moves pixels by up to about {shift:.1f}, but a Camera is a pinhole. "
            "Undistort the frames, as with cv2.undistort, and then give undistorted=True.",
            stacklevel=2,
        )
    return camera


def read_text(path: Path, most: int) -> str:
    """The text of a file of at most so many bytes, in any encoding that an editor is likely to have used."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.stat().st_size > most:
        raise ValueError(f"{path} is over {most:,} bytes, which is the most that is read")
    content = path.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if wide else "utf-8-sig", errors="replace")


def pinhole(matrix: np.ndarray) -> tuple[float, float, float, float]:
    """fx, fy, cx and cy, from the nine numbers of a camera matrix."""
    if matrix.size != 9:
        raise ValueError(f"a camera matrix has 9 numbers, not {matrix.size}")
    matrix = matrix.reshape(3, 3)
    if matrix[2, :2].any():  # Open3D and MATLAB save it by columns
        matrix = matrix.T
    (fx, skew, cx), (below, fy, cy), last = matrix.tolist()
    if below or last != [0, 0, 1] or abs(skew) > 1e-3 * abs(fx):
        raise ValueError(f"a camera matrix is [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], not {matrix.tolist()}")
    return fx, fy, cx, cy


def _fields(text: str) -> dict[str, Any]:
    text = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{MINUS SIGN}", "-").rstrip("\x1a")
    plain = re.sub(r"#.*", "", "\n".join(text.splitlines()))
    if "\0" in text or plain.lstrip().startswith("<"):
        raise ValueError("this is not YAML, JSON or a matrix as text. OpenCV writes YAML to a name in .yaml.")
    if not plain.strip():
        raise ValueError("the file is empty")
    if ":" not in plain:
        return {"k": _bare_matrix(plain)}
    try:
        tree = json.loads(text, object_pairs_hook=_unique)
    except (json.JSONDecodeError, RecursionError):
        tree = _yaml(text)
    if not isinstance(tree, dict):
        raise ValueError("this has no keys, such as camera_matrix or fx")
    return _camera_in({_simple(key): value for key, value in tree.items()})


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    for key, value in pairs:
        if mapping[key] is not value and mapping[key] != value:
            raise ValueError(f"{key} is given twice, as {value!r} and {mapping[key]!r}")
    return mapping


class _Loader(yaml.BaseLoader):
    """Reads every value as text and passes over tags, such as OpenCV's."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        return _unique([(str(self.construct_object(k)), self.construct_object(v)) for k, v in node.value])


def _yaml(text: str) -> Any:
    text = re.sub(r"%YAML.*", "", text.expandtabs(2))  # OpenCV's first line is not valid YAML
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
            raise ValueError("a calibration may not use YAML's aliases")
        return next((tree for tree in yaml.load_all(text, _Loader) if tree), None)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1} is" if mark else "this is"
        raise ValueError(f"{where} neither JSON nor YAML: {getattr(error, 'problem', error)}") from None


def _bare_matrix(text: str) -> list[str]:
    rows = [line for line in text.splitlines() if re.match(r"[\s\[(\"]*[-+]?\.?\d", line)]
    words = re.findall(r"[^\s;\[\]()\"|]+", " ".join(rows))
    if len(words) == 9 and all(re.fullmatch(r"[-+\d]+(,[-+\deE]+)?", word) for word in words):
        return [word.replace(",", ".") for word in words]
    return [piece for word in words for piece in word.split(",") if piece]


def _camera_in(fields: dict[str, Any]) -> dict[str, Any]:
    """The mapping itself, or with it the one that is nested in it and holds the intrinsics."""
    nested = {
        key: {_simple(name): item for name, item in value.items()}
        for key, value in fields.items()
        if isinstance(value, dict)
    }
    cameras = [key for key, inner in nested.items() if _first(inner, (*MATRIX, "fx"))]
    if _first({key: None for key in fields if key not in cameras}, (*MATRIX, "fx")):
        return fields
    if len(cameras) > 1:
        raise ValueError(f"this holds several cameras ({', '.join(cameras[:5])}): save one of them by itself")
    if not cameras:
        raise ValueError(
            f"there is no camera_matrix, K or fx among its keys, which are {', '.join(list(fields)[:20])}"
        )
    return {key: value for key, value in fields.items() if key != cameras[0]} | nested[cameras[0]]


def _lens(fields: dict[str, Any], undistorted: bool) -> tuple[float, float, float, float]:
    if undistorted and (key := _first(fields, RECTIFIED)) and (wide := _numbers(fields[key], key)).size == 12:
        return pinhole(wide.reshape(3, 4)[:, :3])
    if key := _first(fields, MATRIX):
        return pinhole(_numbers(fields[key], "the camera matrix"))
    fx, fy, cx, cy = (_number(fields, names) for names in LENS)
    return fx, fy, cx, cy


def _side(fields: dict[str, Any], name: str, given: int | None) -> int:
    if not _first(fields, SIZE[name]):
        if given is None:
            raise ValueError("it does not say how large the image is: give width and height")
        return given
    stored = _number(fields, SIZE[name])
    if not stored.is_integer():
        raise ValueError(f"the {name} is {stored:g}, which is not a whole number")
    if given not in (None, stored):
        raise ValueError(f"it is for images of {name} {stored:g}, but the frames' {name} is {given}")
    return int(stored)


def _distortion(camera: Camera, coefficients: np.ndarray) -> float:
    """The most pixels by which OpenCV's model moves a point of the image."""
    k1, k2, p1, p2, k3, k4, k5, k6 = np.append(coefficients, np.zeros(8))[:8]
    x, y = np.meshgrid(
        (np.linspace(0, camera.width, 9) - camera.cx) / camera.fx,
        (np.linspace(0, camera.height, 9) - camera.cy) / camera.fy,
    )
    r2 = x**2 + y**2
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2) - 1
    across = x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x**2)
    down = y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y**2)
    return float(np.hypot(camera.fx * across, camera.fy * down).max())


def _number(fields: dict[str, Any], names: Sequence[str]) -> float:
    if not (key := _first(fields, names)):
        raise ValueError(f"{names[0]} is missing")
    if (values := _numbers(fields[key], key)).size != 1:
        raise ValueError(f"{key} must be one number, not {fields[key]!r}")
    return values.item()


def _numbers(value: Any, name: str) -> np.ndarray:
    if isinstance(value, dict):
        value = value.get("data", list(value.values()))
    try:
        numbers = np.array(value, float).ravel()
    except (TypeError, ValueError, OverflowError):
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be made of finite numbers, but is {str(value)[:200]}")
    return numbers


def _first(fields: dict[str, Any], names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def _simple(key: object) -> str:
    return re.sub(r"[\W_]", "", str(key).lower())
