"""Frames in the layout of the Benchmark for 6D Object Pose Estimation (bop.felk.cvut.cz).

An episode becomes one of its scenes, and a step one of that scene's images. Depth and colour are those that the
episode stored, noise and all. Masks, and images that it did not store, are drawn from its scenes.
"""

import json
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from worldmodel_renderers import Setup, View
from worldmodel_renderers._host import Batched
from worldmodel_renderers._protocol import Images, pick
from worldmodel_renderers._registry import find

from ..._render.view import Light, view_of
from ...batching import stack
from ..config import Config
from ..config.stored import world_of
from .bop_models import MILLIMETRES, Models
from .exports import Records, moments

LEAST_VISIBLE = 0.1  # of an object, for BOP to make it a target
FINEST_DEPTH = 0.1  # millimetres
NO_BOX = [-1, -1, -1, -1]


def write_bop(manifest: dict[str, Any], records: Records, out: Path) -> int:
    """Returns how many images were written. An episode that diverged is left out."""
    config = Config.model_validate(manifest["config"])
    if not config.bodies and not hasattr(config.world, "model"):
        raise ValueError("BOP needs the bodies' shapes, and this data set's config has no `bodies`")
    world, camera = world_of(config, manifest["files"]), config.camera.build()
    mount = config.renderer_options.get("mount")
    lens = {name: getattr(camera, name) for name in ("width", "height", "fx", "fy", "cx", "cy")}
    shapes = tuple(body.shape for body in world.bodies)
    channels = ("depth", "segmentation", "rgb")
    setup = Setup(shapes, world.floor, near=camera.near, far=camera.far, channels=channels, **lens)

    @jax.jit
    @jax.vmap
    def views_of(scene: dict[str, Any], camera_pose: jax.Array) -> View:
        carrier = None if mount is None else world.names.index(mount)
        return view_of(world.restore(scene), camera_pose, Light(), np.zeros(2, np.int32), carrier)[0]

    images, targets, left_out = 0, 0, 0
    mismatched: list[Any] = []
    writer: _SceneWriter | None = None
    out.mkdir()
    with closing(_FrameRenderer(setup)) as renderer, (out / "test_targets_bop19.json").open("w") as listing:
        for episode, record in records:
            if record["diverged"]:
                left_out += 1
                continue
            scenes = list(moments(record["scene"]))
            poses = _camera_poses(record.get("camera_pose", np.array(camera.pose)), len(scenes))
            views = View(*map(np.array, views_of(stack(scenes), poses)))
            writer = writer or _SceneWriter(renderer, Models(world.bodies, views.color[0], out / "models"))
            found, fits = writer.write(out / "test" / f"{episode:06}", record, views)
            images += len(scenes)
            if not fits and not mismatched:
                mismatched.append(episode)
            for image, number in found:
                target = {"scene_id": episode, "im_id": image, "obj_id": number, "inst_count": 1}
                listing.write(("," if targets else "[") + "\n" + json.dumps(target))
                targets += 1
        listing.write("\n]\n" if targets else "[]\n")
    if writer is None:
        raise ValueError("every episode diverged, so there is nothing to export")
    _write_json(out / "models" / "models_info.json", writer.models.info)
    _write_json(out / "camera.json", lens | {"depth_scale": FINEST_DEPTH})
    if left_out:
        warnings.warn(f"{left_out:,} episodes had diverged, and are left out", stacklevel=2)
    if mismatched:
        warnings.warn(
            f"the depth that episode {mismatched[0]} stored is not what the config's camera sees of its scenes, so "
            "the annotations may be wrong. An episode that moves the camera must record a site `camera_pose`.",
            stacklevel=2,
        )
    return images


class _FrameRenderer:
    """Draws a whole frame, or one body alone on a canvas that reaches an image's size past each edge."""

    def __init__(self, setup: Setup) -> None:
        self.setup, width, height = setup, setup.width, setup.height
        canvas = replace(setup, width=3 * width, height=3 * height, cx=setup.cx + width, cy=setup.cy + height)
        self._whole = Batched(find("raster"), setup, {})
        self._alone = Batched(find("raster"), replace(canvas, floor=False, channels=("segmentation",)), {})

    def frame(self, view: View) -> Images:
        return self._draw(self._whole, view)

    def silhouette(self, view: View, body: int) -> np.ndarray:
        only = np.arange(len(self.setup.shapes))[None] == body
        return self._draw(self._alone, view._replace(present=only))["segmentation"] == body

    def close(self) -> None:
        self._whole.close()
        self._alone.close()

    @staticmethod
    def _draw(backend: Batched, view: View) -> Images:
        images = backend.setup.empty(1)
        backend.render_batch(view, images)
        return {name: image[0] for name, image in images.items()}


class _SceneWriter:
    def __init__(self, renderer: _FrameRenderer, models: Models) -> None:
        self._renderer, self.models = renderer, models

    def write(self, folder: Path, record: dict[str, Any], views: View) -> tuple[list[tuple[int, int]], bool]:
        """Returns the targets, as images and objects, and whether the stored depth fits the scenes."""
        setup, steps = self._renderer.setup, len(views.pose)
        size = steps, setup.height, setup.width
        stored = {
            "depth": _stored(record, "depth", size, "f"),
            "rgb": _stored(record, "rgb", (*size, 3), "u"),
        }
        for name in ("depth", "rgb", "mask", "mask_visib"):
            (folder / name).mkdir(parents=True)

        poses: dict[Any, Any] = {}
        infos: dict[Any, Any] = {}
        cameras, targets, fitting = {}, [], 0
        for step in range(steps):
            view = pick(views, slice(step, step + 1))
            drawn = self._renderer.frame(view)
            depth, rgb = (drawn[name] if video is None else video[step] for name, video in stored.items())
            fitting += _fits(depth, drawn)
            counts, unit = _quantised(depth)
            _write_png(folder / "depth" / f"{step:06}.png", counts)
            _write_png(folder / "rgb" / f"{step:06}.png", rgb.astype(np.uint8))
            cameras[step] = {
                "cam_K": [setup.fx, 0, setup.cx, 0, setup.fy, setup.cy, 0, 0, 1],
                "depth_scale": unit,
                **_transform(view.world[0], "w2c"),
            }
            poses[step], infos[step] = [], []  # type: ignore[var-annotated]
            for place, body in enumerate(np.flatnonzero(view.present[0]).tolist()):
                number = self.models.id_of(body, float(view.scale[0, body]))
                whole, visible = self._renderer.silhouette(view, body), drawn["segmentation"] == body
                # The canvas's rays round differently, which can matter on an outline.
                mask = whole[setup.height : 2 * setup.height, setup.width : 2 * setup.width]
                mask |= visible
                for name, pixels in (("mask", mask), ("mask_visib", visible)):
                    _write_png(folder / name / f"{step:06}_{place:06}.png", pixels * np.uint8(255))
                poses[step].append({**_transform(view.pose[0, body], "m2c"), "obj_id": number})
                infos[step].append(_visibility(whole, visible, mask & (counts > 0)))
                if infos[step][-1]["visib_fract"] >= LEAST_VISIBLE:
                    targets.append((step, number))
        for name, content in (("scene_camera", cameras), ("scene_gt", poses), ("scene_gt_info", infos)):
            _write_json(folder / f"{name}.json", content)
        return targets, 2 * fitting > steps


def _camera_poses(poses: Any, steps: int) -> np.ndarray:
    if getattr(poses, "shape", None) not in ((7,), (steps, 7)):
        raise ValueError(
            f"the site camera_pose must be one pose of shape (7,), or one for each of {steps} steps"
        )
    return np.broadcast_to(poses, (steps, 7))


def _stored(record: dict[str, Any], site: str, shape: tuple[int, ...], kind: str) -> np.ndarray | None:
    """The site as a video, if it holds one image for each step."""
    value = record.get(site)
    if not isinstance(value, np.ndarray) or value.dtype.kind != kind:
        return None
    return value.reshape(shape) if shape in (value.shape, (1, *value.shape)) else None


def _fits(depth: np.ndarray, drawn: Images) -> bool:
    """Whether the bodies are where `depth` has them. Noise and outliers hardly move a median."""
    both = (drawn["segmentation"] >= 0) & (depth > 0)
    return both.sum() < 10 or abs(np.median(depth[both] / drawn["depth"][both]) - 1) < 0.03


def _quantised(depth: np.ndarray) -> tuple[np.ndarray, float]:
    """Sixteen bits, and their unit in millimetres, which is as fine as the farthest pixel allows."""
    depth = np.where(np.isfinite(depth) & (depth > 0), depth, 0).astype(float) * MILLIMETRES
    unit = FINEST_DEPTH
    while depth.max() / unit > 2**16 - 1:
        unit *= 2
    return np.round(depth / unit).astype(np.uint16), unit


def _transform(matrix: np.ndarray, name: str) -> dict[str, list[float]]:
    position = matrix[:3, 3].astype(float) * MILLIMETRES
    return {f"cam_R_{name}": matrix[:3, :3].ravel().tolist(), f"cam_t_{name}": position.tolist()}


def _visibility(whole: np.ndarray, visible: np.ndarray, measured: np.ndarray) -> dict[str, Any]:
    def box(mask: np.ndarray, top: int, left: int) -> list[int]:
        rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
        return [columns[0] - left, rows[0] - top, columns[-1] - columns[0], rows[-1] - rows[0]]

    seen, total = np.count_nonzero(visible), np.count_nonzero(whole)
    return {
        "bbox_obj": box(whole, *visible.shape) if seen else NO_BOX,
        "bbox_visib": box(visible, 0, 0) if seen else NO_BOX,
        "px_count_all": int(total),
        "px_count_valid": int(np.count_nonzero(measured)),
        "px_count_visib": int(seen),
        "visib_fract": int(seen) / max(int(total), 1),
    }


def _write_png(path: Path, pixels: np.ndarray) -> None:
    Image.fromarray(pixels).save(path, compress_level=1)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content) + "\n")
