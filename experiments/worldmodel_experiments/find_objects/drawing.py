"""One body at many poses."""

from dataclasses import replace

import jax
import numpy as np

import worldmodel as wm

from .geometry import Cloud, to_poses

BATCH = 32  # frames in each call, so that little is compiled anew
UNLIT = wm.Light(color=0.0, ambient=1.0)


def draw(
    body: wm.Body,
    camera: wm.Camera,
    poses: np.ndarray,
    window: tuple[int, int] | None = None,
    corners: np.ndarray | None = None,
) -> tuple[np.ndarray, Cloud]:
    """For each pixel that the body covers, (3, n) the index of the pose, the row and the column, and what it shows."""
    corners = np.zeros((len(poses), 2), int) if corners is None else corners
    world = wm.World([replace(body, name="object")], floor=False)
    scene, where, shown = world.scene(wm.pose.make()[None]), [], []
    with wm.renderer(world, camera, channels=("depth", "normals", "color"), window=window) as render:
        many = jax.vmap(lambda pose, corner: render(scene.replace(pose=pose), light=UNLIT, corner=corner))
        size = BATCH if len(poses) > 8 else 1
        for start in range(0, len(poses), size):
            batch = np.arange(start, start + size).clip(max=len(poses) - 1)
            frames = jax.device_get(many(to_poses(poses[batch])[:, None], corners[batch]))
            which, *within = hit = np.nonzero(frames.depth[: len(poses) - start])
            rows, columns = corners[start + which].T + within
            where.append([start + which, rows, columns])
            shown.append(
                [
                    frames.depth[hit][:, None] * rays(camera, rows, columns),
                    frames.normals[hit],
                    frames.color[hit],
                ]
            )
    return np.hstack(where), Cloud(*np.hstack(shown))


def rays(camera: wm.Camera, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The points at a depth of 1."""
    return camera.unproject(columns, rows).astype(np.float32)
