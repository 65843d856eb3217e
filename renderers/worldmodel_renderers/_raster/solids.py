"""The floor and the primitives, ray cast exactly, each within its own rectangle of the screen."""

import numpy as np

from .._formulas import (
    HALF,
    HUGE,
    ONE,
    ZERO,
    Value,
    Vector,
    along,
    box_span,
    capsule_span,
    column,
    cylinder_span,
    dot,
    first_seen,
    floor_depth,
    placement,
    project,
    rotate,
    sphere_span,
    unproject,
    unrotate,
)
from .compiler import inlined, inner, xp
from .tables import BOX, CAPSULE, LANES, SPHERE, Canvas, Lens


@inlined
def ray_through(lens: Lens, row: np.float32, col: np.float32) -> Vector:
    """The ray, with z = 1, through a pixel of the window."""
    return unproject(lens, col + np.float32(lens.left), row + np.float32(lens.top))


@inlined
def wins(depth: np.float32, label: int, old_depth: np.float32, old_label: int) -> bool:
    """The depth test. A tie goes to the lower label, so the order of drawing never shows."""
    return (old_depth == ZERO) | (depth < old_depth) | ((depth == old_depth) & (label < old_label))


@inner
def draw_floor(lens: Lens, world: np.ndarray, shown: bool, canvas: Canvas) -> None:
    """Start a frame with the floor alone, or with nothing."""
    up = column(world, 2)
    height = -dot(up, column(world, 3)) if shown else ZERO
    for row in range(canvas.depth.shape[0]):
        depths = canvas.depth[row]
        for col in range(len(depths)):
            ray = ray_through(lens, np.float32(row), np.float32(np.int32(col)))
            depth = floor_depth(xp, height, dot(up, ray), lens.near, lens.far)
            depths[col] = depth if depth < HUGE else ZERO
    for row in range(canvas.label.shape[0]):
        for col in range(canvas.label.shape[1]):
            canvas.label[row, col] = -1


@inner
def draw_solid(
    lens: Lens, kind: int, size: Vector, pose: np.ndarray, label: int, canvas: Canvas, depths: np.ndarray
) -> None:
    """Cast the solid's rectangle in strips, each as one flat run: its rows alone are too short to vectorise."""
    top, bottom, left, right = _rectangle(lens, kind, size, pose, canvas.depth.shape)
    width = right - left
    if width <= 0:
        return
    rows_in_strip = (len(depths) - LANES) // width
    for first in range(top, bottom, rows_in_strip):
        rows = min(rows_in_strip, bottom - first)
        _cast(
            lens, kind, size, pose, first, left, width, depths[: (rows * width + LANES - 1) // LANES * LANES]
        )
        for row in range(rows):
            new = depths[row * width :]
            old, labels = canvas.depth[first + row, left:], canvas.label[first + row, left:]
            for col in range(width):
                seen = (new[col] < HUGE) & wins(new[col], label, old[col], labels[col])
                old[col] = new[col] if seen else old[col]
                labels[col] = label if seen else labels[col]


@inner
def _cast(
    lens: Lens, kind: int, size: Vector, pose: np.ndarray, top: int, left: int, width: int, depths: np.ndarray
) -> None:
    axes, origin = placement(pose)
    start = np.float32(top), np.float32(left), np.float32(width)
    # One loop for each kind, because a loop with a choice inside it computes every alternative.
    if kind == BOX:
        for k in range(len(depths)):
            span = box_span(xp, origin, unrotate(axes, _ray_in_run(lens, start, k)), size)
            depths[k] = first_seen(xp, span, lens.near, lens.far)
    elif kind == SPHERE:
        for k in range(len(depths)):
            span = sphere_span(xp, origin, unrotate(axes, _ray_in_run(lens, start, k)), size)
            depths[k] = first_seen(xp, span, lens.near, lens.far)
    elif kind == CAPSULE:
        for k in range(len(depths)):
            span = capsule_span(xp, origin, unrotate(axes, _ray_in_run(lens, start, k)), size)
            depths[k] = first_seen(xp, span, lens.near, lens.far)
    else:
        for k in range(len(depths)):
            span = cylinder_span(xp, origin, unrotate(axes, _ray_in_run(lens, start, k)), size)
            depths[k] = first_seen(xp, span, lens.near, lens.far)


@inlined
def _ray_in_run(lens: Lens, start: Vector, k: int) -> Vector:
    top, left, width = start
    index = np.float32(np.int32(k))
    row = np.floor((index + HALF) * (ONE / width))
    return ray_through(lens, top + row, left + index - row * width)


@inner
def _rectangle(
    lens: Lens, kind: int, size: Vector, pose: np.ndarray, shape: tuple[int, int]
) -> tuple[int, int, int, int]:
    """The rows and columns that a solid can cover. It lies within the hull of 8 points or of 2 spheres."""
    axes, _ = placement(pose)
    radius = 0.0 if kind == BOX else np.float64(size[0])
    x_low, x_high, y_low, y_high, z_low, z_high = np.inf, -np.inf, np.inf, -np.inf, np.inf, -np.inf
    for corner in range(8 if kind == BOX else 2):
        sideways = ONE if kind == BOX else ZERO
        offset = (
            sideways * (size[0] if corner & 4 else -size[0]),
            sideways * (size[1] if corner & 2 else -size[1]),
            size[2] if corner & 1 else -size[2],
        )
        x, y, z = along(column(pose, 3), rotate(axes, offset), ONE)
        across, down = _tangents(x, z, radius), _tangents(y, z, radius)
        x_low, x_high = xp.minimum(x_low, across[0]), xp.maximum(x_high, across[1])
        y_low, y_high = xp.minimum(y_low, down[0]), xp.maximum(y_high, down[1])
        z_low, z_high = xp.minimum(z_low, z - radius), xp.maximum(z_high, z + radius)
    if z_high < lens.near or z_low > lens.far:
        return 0, 0, 0, 0
    if z_low < lens.near:
        return 0, shape[0], 0, shape[1]
    low, high = project(lens, (x_low, y_low, 1.0)), project(lens, (x_high, y_high, 1.0))
    top, bottom = pixels_between(low[1] - lens.top - 0.01, high[1] - lens.top + 0.01, shape[0])
    left, right = pixels_between(low[0] - lens.left - 0.01, high[0] - lens.left + 0.01, shape[1])
    return top, bottom, left, right


@inlined
def _tangents(x: float, z: float, radius: float) -> tuple[float, float]:
    """The slopes of the two lines from the origin that touch a circle."""
    x, z = np.float64(x), np.float64(z)
    spread, inverse = radius * np.sqrt(x * x + z * z - radius * radius), 1 / (z * z - radius * radius)
    return (x * z - spread) * inverse, (x * z + spread) * inverse


@inlined
def pixels_between(low: Value, high: Value, size: int) -> tuple[int, int]:
    """The range of pixels, of `size`, whose centres lie from `low` to `high`."""
    start, stop, end = np.ceil(low), np.floor(high) + 1.0, np.float64(size)
    return int(xp.minimum(xp.maximum(start, 0.0), end)), int(xp.minimum(xp.maximum(stop, 0.0), end))
