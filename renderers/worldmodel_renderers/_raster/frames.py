"""The first pass: the nearest surface at each pixel, for a run of frames."""

import numpy as np

from .._formulas import times
from .._protocol import View
from .compiler import inlined, inner, kernel
from .solids import draw_floor, draw_solid
from .tables import MESH, Bodies, Canvas, Lens, MeshScratch
from .triangles import draw_mesh


@kernel
def draw_frames(
    lens: Lens,
    bodies: Bodies,
    floor: bool,
    views: View,
    canvases: Canvas,
    is_still: np.ndarray,
    depths: np.ndarray,
    meshes: MeshScratch | None,
) -> None:
    """Draw once what is the same in every frame, copy it from frame to frame, and add the rest to each."""
    frames = len(views.pose)
    shared = _find_still(views, floor, is_still)
    for frame in range(frames):
        canvas, window = canvas_of(canvases, frame), window_of(lens, views, frame)
        for still in (True, False):
            if still and (frame == 0 or not shared):
                draw_floor(window, views.world[frame], floor, canvas)
            for body in range(len(bodies.kind)):
                if views.present[frame, body] and is_still[body] == still and (frame == 0 or not still):
                    pose, scale = views.pose[frame, body], views.scale[frame, body]
                    if meshes is not None and bodies.kind[body] == MESH:
                        draw_mesh(window, bodies, body, pose, scale, canvas, meshes)
                    elif bodies.kind[body] != MESH:
                        size = times(row_of(bodies.size, body), scale)
                        draw_solid(window, bodies.kind[body], size, pose, body, canvas, depths)
            if still and shared and frame + 1 < frames:
                following = canvas_of(canvases, frame + 1)
                _copy(canvas.depth, following.depth)
                _copy(canvas.label, following.label)
                if len(canvases.face) > 1:
                    _copy(canvas.face, following.face)


@inlined
def canvas_of(canvases: Canvas, frame: int) -> Canvas:
    """One frame's images. An image that is not needed afterwards has one frame, which is reused."""
    depth, label, face = canvases
    return Canvas(depth[frame % len(depth)], label[frame % len(label)], face[frame % len(face)])


@inlined
def window_of(lens: Lens, views: View, frame: int) -> Lens:
    top, left = views.corner[frame, 0], views.corner[frame, 1]
    return Lens(lens.fx, lens.fy, lens.cx, lens.cy, lens.near, lens.far, top, left)


@inlined
def row_of(table: np.ndarray, row: int) -> tuple:
    return table[row, 0], table[row, 1], table[row, 2]


@inner
def _find_still(views: View, floor: bool, still: np.ndarray) -> bool:
    """Mark the bodies that are the same in every frame, and say whether there are any."""
    any_still = False
    for body in range(len(still)):
        same = True
        for frame in range(len(views.pose)):
            same = (
                views.present[frame, body]
                and views.scale[frame, body] == views.scale[0, body]
                and views.corner[frame, 0] == views.corner[0, 0]
                and views.corner[frame, 1] == views.corner[0, 1]
                and _equal(views.pose[frame, body], views.pose[0, body])
                and (not floor or _equal(views.world[frame], views.world[0]))
            )
            if not same:
                break
        still[body] = same
        any_still |= same
    return any_still


@inner
def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    same = True
    for row in range(3):
        for col in range(4):
            same &= a[row, col] == b[row, col]
    return same


@inner
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for row in range(source.shape[0]):
        for col in range(source.shape[1]):
            target[row, col] = source[row, col]
