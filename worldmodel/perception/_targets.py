"""A body to search for: its surface, and its pictures at many poses.

Poses here are (n, 4, 4) matrices from a frame at the middle of the body's bounds to the camera's.
"""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from worldmodel_renderers import Setup
from worldmodel_renderers._protocol import Images, empty_views
from worldmodel_renderers._raster import Raster
from worldmodel_renderers.shapes import Shape
from worldmodel_renderers.shapes._base import decimate

from ._evidence import NO_RGB, log_ratios, tally
from ._features import Features, Lens
from ._shapes import extent_of

TRIANGLES, ROUGH_TRIANGLES = 1200, 400
ACROSS, WINDOW = 28, 72  # pixels: the least that a large body is reduced to, and the side of its picture
BATCH = 256


class Target:
    """`color` multiplies the shape's own colours, and is None if its colour is not known."""

    def __init__(self, shape: Shape, scale: float, color: tuple[float, ...] | None) -> None:
        extent = extent_of(shape)
        self.center = scale * extent.center
        self.diameter, self.size = scale * extent.diameter, scale * extent.size
        fine = decimate(shape, TRIANGLES)
        self._shapes, self._scale, self._color = (fine, decimate(fine, ROUGH_TRIANGLES)), scale, color
        self._raster = lru_cache(maxsize=32)(self._new_raster)

    @cached_property
    def surface(self) -> tuple[np.ndarray, np.ndarray]:
        """Points and normals in random order. Rendering leaves out inner faces, and does not mind the winding."""
        turns, side, distance = Rotation.create_group("I").as_matrix(), 32, 4 * self.diameter
        lens = (3.2 * side, 3.2 * side, (side - 1) / 2, (side - 1) / 2)
        images = self.draw(matrices(turns, np.array([0, 0, distance])), lens, side, ("depth", "normals"))
        hit = view, rows, columns = np.nonzero(images["depth"])
        points = np.column_stack([columns - lens[2], rows - lens[3], np.full(len(rows), lens[0])])
        points = points * images["depth"][hit][:, None] / lens[0] - (0, 0, distance)
        chosen = np.random.default_rng(0).permutation(len(view))[:1000]
        back = turns[view[chosen]].mT
        points, normals = (
            (back @ each[chosen, :, None])[..., 0] for each in (points, images["normals"][hit])
        )
        return points, normals

    def draw(
        self,
        poses: np.ndarray,
        lens: Lens,
        side: int,
        channels: tuple[str, ...],
        corners: np.ndarray | int = 0,
        rough: bool = False,
    ) -> Images:
        """Square windows of a camera's image, unshaded."""
        raster, setup = self._raster(lens, side, channels, rough)
        poses = poses @ matrices(np.eye(3), -self.center)
        return draw_alone(raster, setup, poses, self._scale, self._color or 1, corners)

    def sums(self, seen: Features, poses: np.ndarray, rough: bool = False) -> np.ndarray:
        """The `tally` of this body alone at each pose. A `rough` one has fewer triangles and no hues."""
        (fx, fy, cx, cy), (x, y, z) = seen.lens, poses[:, :3, 3].T
        z = np.maximum(z, self.diameter / 2)
        strides = np.maximum(fx * self.diameter / z // ACROSS, 1).astype(int)
        corners = np.column_stack([fy * y / z + cy, fx * x / z + cx]) / strides[:, None] - WINDOW / 2
        colored = self._color is not None and seen.hues.size > 0 and not rough
        channels, found = ("depth", "segmentation", "rgb")[: 2 + colored], []
        order = np.argsort(strides, kind="stable")
        for stride in np.unique(strides).tolist():
            same, lens = order[strides[order] == stride], (fx / stride, fy / stride, cx / stride, cy / stride)
            for batch in np.array_split(same, len(same) // BATCH + 1):
                at = corners[batch].clip(-1e6, 1e6).astype(np.int32)
                images = self.draw(poses[batch], lens, WINDOW, channels, at, rough)
                depth, labels, rgb = images["depth"], images["segmentation"], images.get("rgb", NO_RGB)
                sizes = np.full((len(batch), 1), self.size)
                found.append(tally(seen, depth, labels, rgb, sizes, np.array([colored]), at, stride))
        return np.concatenate(found)[order.argsort()]

    def log_ratios(self, seen: Features, poses: np.ndarray, rough: bool = False) -> np.ndarray:
        return log_ratios(self.sums(seen, poses, rough))

    def _new_raster(
        self, lens: Lens, side: int, channels: tuple[str, ...], rough: bool
    ) -> tuple[Raster, Setup]:
        setup = Setup((self._shapes[rough],), False, side, side, *lens, 0.01 * self.diameter, 1e3, channels)
        return Raster(setup), setup


def draw_alone(
    raster: Raster, setup: Setup, poses: np.ndarray, scale: float = 1, color: Any = 1, corners: Any = 0
) -> Images:
    """The only shape of `setup`, unshaded, at each of these matrices from its own frame to the camera's."""
    views, images = empty_views(len(poses), 1), setup.empty(len(poses))
    for field in views:
        field[:] = 0
    views.pose[:, 0], views.corner[:], views.scale[:], views.color[:] = poses, corners, scale, color
    views.present[:], views.ambient[:] = True, 1
    raster.render_batch(views, images)
    return images


def pose_matrices(poses: np.ndarray) -> np.ndarray:
    """Of those of the poses (n, 7) that are finite."""
    poses = poses[np.isfinite(poses).all(axis=1)].astype(float)
    return matrices(Rotation.from_quat(poses[:, 3:], scalar_first=True).as_matrix(), poses[:, :3])


def matrices(rotations: np.ndarray, positions: np.ndarray) -> np.ndarray:
    poses = np.zeros((*np.broadcast_shapes(rotations.shape[:-2], positions.shape[:-1]), 4, 4))
    poses[..., :3, :3], poses[..., :3, 3], poses[..., 3, 3] = rotations, positions, 1
    return poses


def displaced(poses: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """After steps (..., 6): a shift, and a rotation vector about the body's middle, in the camera's axes."""
    turns = Rotation.from_rotvec(steps[..., 3:].reshape(-1, 3)).as_matrix().reshape(*steps.shape[:-1], 3, 3)
    return matrices(turns @ poses[..., :3, :3], poses[..., :3, 3] + steps[..., :3])
