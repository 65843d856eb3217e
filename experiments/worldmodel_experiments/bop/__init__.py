"""What `find_objects` and `track` share. A data set's meshes are one world, so one compiled program serves them all."""

from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import ndimage

import worldmodel as wm
from worldmodel.perception import Estimate, best_pose


class Objects:
    def __init__(self, dataset: wm.recordings.BopDataset) -> None:
        self.dataset, self.renderer = dataset, lru_cache(8)(self._renderer)
        self.world = wm.World(list(map(dataset.body, dataset.meshes)), floor=False)
        self.index = {number: np.array(index) for index, number in enumerate(dataset.meshes)}

    def estimate(self, number: int, draws: np.ndarray) -> Estimate:
        body = self.dataset.body(number)
        return Estimate(body, *best_pose(body, draws, symmetric=number in self.dataset.symmetric))

    def _renderer(self, camera: wm.Camera, hues: bool = False) -> wm.Renderer:
        hues = hues and any(getattr(body.shape, "colors", None) is not None for body in self.world.bodies)
        channels = ("depth", "segmentation", "rgb")[: 2 + hues]
        return wm.renderer(self.world, camera, channels=channels, max_triangles=1200)


def alone(world: wm.World, index: Any, pose: Any) -> wm.Scene:
    count = len(world.bodies)
    return world.scene(jnp.broadcast_to(pose, (count, 7)), present=jnp.arange(count) == index)


def reduced(camera: wm.Camera, pixels: int = 80_000) -> wm.Camera:
    """Little is lost, as neighbouring pixels share their errors."""
    return camera.subsampled(max(1, round((camera.width * camera.height / pixels) ** 0.5)))


def without(frame: np.ndarray, camera: wm.Camera, estimates: list[Estimate]) -> np.ndarray:
    """The frame with holes in its depth where these are, in which to look for another instance."""
    for each in estimates:
        frame = frame.copy()
        np.atleast_3d(frame)[ndimage.binary_dilation(each.depth(camera) > 0, iterations=2), -1] = 0
    return frame
