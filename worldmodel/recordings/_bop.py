"""Data sets in the layout of the Benchmark for 6D Object Pose Estimation (bop.felk.cvut.cz)."""

import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._runtime import checks
from .._runtime.files import read_text
from ._calibration_files import finite_numbers, unique_keys
from ._frames import read_frames
from ._lens import Lens, camera_matrix, pinhole

TARGETS = "test_targets_bop19.json"
MAX_BYTES = 200_000_000
MAX_INSTANCES = 1000
MILLIMETRE = 0.001


@dataclass(frozen=True)
class BopImage:
    """One test image. Its pixels and annotations are read only when asked for.

    Attributes:
        scene_id: The number of its scene.
        image_id: Its number in that scene.
        camera: At the origin, so that poses are in the camera's frame.
        targets: How many instances to find, by object id.
    """

    scene_id: int
    image_id: int
    camera: Camera
    targets: dict[int, int]
    _depth: Path = field(repr=False)
    _depth_scale: float = field(repr=False)
    _skewed: Lens | None = field(repr=False, compare=False)

    def depth(self) -> np.ndarray:
        """(H, W) metres, with 0 for missing."""
        return self._without_skew(read_frames(self._depth, scale=self._depth_scale)[0])

    def rgb(self) -> np.ndarray | None:
        """(H, W, 3) uint8, or None if the data set has no colour."""
        file = _image_file(self._depth.parents[1] / "rgb", self.image_id)
        if file is None:
            return None
        rgb = read_frames(file)[0]
        if rgb.shape != (self.camera.height, self.camera.width, 3):
            size = f"{self.camera.width} × {self.camera.height}"
            raise ValueError(f"{file} has shape {rgb.shape}, but must be colour of the depth's size, {size}")
        return self._without_skew(rgb)

    def frame(self, camera: Camera | None = None) -> np.ndarray:
        """Depth, after any colour, as `SensorNoise` takes it. It is resampled to a `camera`, such as a smaller one."""
        if not isinstance(camera, Camera | None):
            raise TypeError(f"frame takes a camera, such as image.camera.subsampled(2), not {camera!r:.60}")
        resampled, rgb = partial((camera or self.camera).resample, source=self.camera), self.rgb()
        depth = resampled(self.depth())
        return depth if rgb is None else np.dstack([resampled(rgb) / 255, depth])

    def annotations(self) -> dict[int, np.ndarray] | None:
        """The poses (instances, 7) of each annotated object, or None if the image is not annotated."""
        file = self._depth.parents[1] / "scene_gt.json"
        if not file.is_file():
            return None
        poses: dict[int, list[np.ndarray]] = {}
        with _reading(file, f"image {self.image_id}"):
            if (entries := _by_id(_json(file)).get(self.image_id)) is None:
                return None
            for entry in entries:
                turn = Rotation.from_matrix(_numbers(entry, "cam_R_m2c", 9).reshape(3, 3))
                position = MILLIMETRE * _numbers(entry, "cam_t_m2c", 3)
                pose = np.append(position, turn.as_quat(scalar_first=True))
                poses.setdefault(_id(entry["obj_id"]), []).append(pose)
        return {number: np.array(found) for number, found in poses.items()}

    def _without_skew(self, image: np.ndarray) -> np.ndarray:
        return image if self._skewed is None else self._skewed.undistort(image[None], self.camera)[0]


@dataclass(frozen=True)
class BopDataset:
    """What `read_bop` gives.

    Attributes:
        images: Those that have targets, in order.
        meshes: The file of each object that is a target, by its id. They are in millimetres.
        symmetric: The objects for which `models_info.json` lists a symmetry.
    """

    images: tuple[BopImage, ...]
    meshes: dict[int, Path]
    symmetric: frozenset[int]
    _bodies: dict[int, Body] = field(default_factory=dict, repr=False, compare=False)

    def body(self, object_id: int) -> Body:
        """An object's mesh in metres, named by its id."""
        if object_id not in self.meshes:
            raise ValueError(f"object {object_id!r} is not among the targets, which are {list(self.meshes)}")
        if object_id not in self._bodies:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*(inside out|surface is open)")  # as most scans are
                self._bodies[object_id] = Body.mesh(str(object_id), self.meshes[object_id], MILLIMETRE)
        return self._bodies[object_id]


def read_bop(folder: str | os.PathLike[str], *, split: str | None = None) -> BopDataset:
    """The test targets of a BOP data set, in metres. Every file that they need is checked to be there.

    Args:
        folder: It holds `test_targets_bop19.json`, `models` and `test`.
        split: The folder of scenes, if it is not `test` and there are several such as `test_kinect`.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    if not (folder / TARGETS).is_file():
        inner = next(folder.glob(f"*/{TARGETS}"), None)
        hint = f"Did you mean {inner.parent}?" if inner else "It comes in a BOP data set's base archive."
        raise FileNotFoundError(f"{folder} has no {TARGETS}. {hint}")
    targets = _targets(folder / TARGETS)

    # Where there is a choice, the benchmark itself uses CAD models and the Primesense sensor.
    models = _subfolder(folder, "models", "models_cad", "models_reconst", "models_eval")
    wanted = sorted(
        {number for images in targets.values() for counts in images.values() for number in counts}
    )
    meshes = {number: models / f"obj_{number:06}.ply" for number in wanted}
    for number, file in meshes.items():
        if not file.is_file():
            raise FileNotFoundError(f"object {number} is a target, but there is no mesh {file}")

    others = [path.name for path in folder.glob("test_*") if path.is_dir()]
    names = [split] if split else ["test", "test_primesense", *(others if len(others) == 1 else [])]
    scenes = _subfolder(folder, *names)
    images = [image for n in sorted(targets) for image in _images(scenes / f"{n:06}", n, targets[n])]
    return BopDataset(tuple(images), meshes, _symmetric(models / "models_info.json"))


def _targets(file: Path) -> dict[int, dict[int, dict[int, int]]]:
    """The number of instances by scene, image and object."""
    with _reading(file):
        entries = _json(file)
        if not isinstance(entries, list) or not entries:
            raise ValueError("it must be a list of at least one target")
    targets: dict[int, dict[int, dict[int, int]]] = {}
    for place, entry in enumerate(entries, 1):
        with _reading(file, f"target {place}"):
            scene, image, number = (_id(entry[key]) for key in ("scene_id", "im_id", "obj_id"))
            count = checks.count("inst_count", _id(entry["inst_count"]), MAX_INSTANCES)
            if targets.setdefault(scene, {}).setdefault(image, {}).setdefault(number, count) != count:
                raise ValueError(f"object {number} of that image is listed before, with another inst_count")
    return targets


def _images(scene: Path, scene_id: int, targets: dict[int, dict[int, int]]) -> Iterator[BopImage]:
    file = scene / "scene_camera.json"
    with _reading(file):
        cameras = _by_id(_json(file))
    for image_id, counts in sorted(targets.items()):
        if (depth := _image_file(scene / "depth", image_id)) is None:
            raise FileNotFoundError(f"there is no depth image {scene / 'depth' / f'{image_id:06}.png'}")
        with _reading(depth), Image.open(depth) as image:
            width, height = image.size
        with _reading(file, f"image {image_id}"):
            if image_id not in cameras:
                raise ValueError("it is a target, but has no camera")
            matrix = camera_matrix(_numbers(cameras[image_id], "cam_K", 9))
            camera = pinhole(matrix, width, height)
            scale = MILLIMETRE * checks.positive(
                "depth_scale", _numbers(cameras[image_id], "depth_scale", 1).item()
            )
        yield BopImage(
            scene_id, image_id, camera, counts, depth, scale, Lens(matrix) if matrix[0, 1] else None
        )


def _symmetric(file: Path) -> frozenset[int]:
    if not file.is_file():
        return frozenset()
    with _reading(file):
        kinds = "symmetries_discrete", "symmetries_continuous"
        return frozenset(number for number, info in _by_id(_json(file)).items() if any(map(info.get, kinds)))


def _subfolder(folder: Path, *names: str) -> Path:
    for name in names:
        if (folder / name).is_dir():
            return folder / name
    there = sorted(path.name for path in folder.iterdir() if path.is_dir())
    raise FileNotFoundError(
        f"{folder} has no folder {names[0]}. Its folders are: {', '.join(there) or 'none'}."
    )


def _image_file(folder: Path, image_id: int) -> Path | None:
    files = (folder / f"{image_id:06}.{suffix}" for suffix in ("png", "jpg", "tif"))
    return next((file for file in files if file.is_file()), None)


def _json(file: Path) -> Any:
    return json.loads(read_text(file, MAX_BYTES), object_pairs_hook=unique_keys)


def _by_id(mapping: Any) -> dict[int, Any]:
    if not isinstance(mapping, dict):
        raise ValueError("it must be a mapping whose keys are ids")
    return {_id(key): value for key, value in mapping.items()}


def _numbers(entry: dict[str, Any], key: str, count: int) -> np.ndarray:
    if (numbers := finite_numbers(entry[key], key)).size != count:
        raise ValueError(f"{key} has {numbers.size} numbers, but needs {count}")
    return numbers


def _id(value: Any) -> int:
    digits = str(value).removesuffix(".0")
    if not digits.isdecimal():
        raise ValueError(f"{value!r} is not a whole number")
    return int(digits)


@contextmanager
def _reading(file: Path, part: str = "") -> Iterator[None]:
    """Names the file, and the part of it, in whatever goes wrong."""
    where = f"{file}, {part}" if part else file
    try:
        yield
    except FileNotFoundError:
        raise
    except KeyError as error:
        raise ValueError(f"{where}: {error.args[0]} is missing") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{file}, line {error.lineno}: this is not JSON: {error.msg}") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"{where}: {error}") from None
    except (TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{where}: this is not laid out as BOP's format says ({error})") from None
