"""Meshes, rasterised in stages that each leave less work for the next.

In small frames most triangles fall between pixel centres. Each vertex is given its cell of the pixel grid. Back
faces are dropped, and then triangles whose corners share a row or a column of cells. The rest are tested with
SIMD against the 4 × 4 pixels at their corner. None of these stages branches. Only a triangle too
large for that is filled span by span.

Two triangles evaluate their shared edge to exactly opposite values, so they leave no crack.
"""

import numpy as np

from .._formulas import (
    ONE,
    TINY,
    ZERO,
    Value,
    Vector,
    along,
    column,
    cross,
    dot,
    placement,
    project,
    rotate,
    times,
)
from .._numba import trailing_zeros
from .compiler import inlined, inner, xp
from .solids import pixels_between, wins
from .tables import BLOCK, Bodies, Canvas, Lens, MeshScratch

BEHIND = np.uint32(0xFFFFFFFF)
"""The cell of a vertex that is nearer than the near plane. Others are a row << 16 | a column."""

TILE = 4
LARGE = -1
"""The mask of a triangle that does not fit a tile. Others have a bit for each pixel that they cover."""


@inner
def draw_mesh(
    lens: Lens,
    bodies: Bodies,
    body: int,
    pose: np.ndarray,
    scale: np.float32,
    canvas: Canvas,
    scratch: MeshScratch,
) -> None:
    faces, block = bodies.faces[bodies.first_face[body] : bodies.first_face[body + 1]], scratch.block[0]
    clipped = _project(lens, bodies, body, pose, scale, canvas.depth.shape, scratch)
    kept = scratch.kept[: len(faces)]
    # With the whole of a closed mesh beyond the near plane, the camera is outside it.
    if bodies.closed[body] and not clipped:
        kept = kept[: _keep_front(bodies, body, times(placement(pose)[1], ONE / scale), kept)]
    else:
        for face in range(len(kept)):
            kept[face] = face
    kept = kept[: _keep_covering(faces, scratch.cells, kept)]
    for start in range(0, len(kept), BLOCK):
        count = min(len(kept) - start, BLOCK)
        _gather(faces, scratch.projected, kept[start : start + count], block)
        for n in range(_find_masks(lens, canvas.depth.shape, block, count)):
            k = np.uint32(block.order[n])
            if block.mask[k] == LARGE:
                a, b, c = _corner(block, 0, k), _corner(block, 1, k), _corner(block, 2, k)
                _fill_spans(lens, a, b, c, body, block.face[k], canvas)
            else:
                _fill_tile(lens, block, k, body, canvas)


@inner
def _project(
    lens: Lens,
    bodies: Bodies,
    body: int,
    pose: np.ndarray,
    scale: np.float32,
    shape: tuple[int, int],
    scratch: MeshScratch,
) -> bool:
    """Find each vertex's u, v, z and cell, and say whether any is nearer than the near plane."""
    first, count = bodies.first_vertex[body], bodies.first_vertex[body + 1] - bodies.first_vertex[body]
    xs, ys, zs = bodies.vertices[0, first:], bodies.vertices[1, first:], bodies.vertices[2, first:]
    us, vs, depths = scratch.projected[0], scratch.projected[1], scratch.projected[2]
    axes = times(column(pose, 0), scale), times(column(pose, 1), scale), times(column(pose, 2), scale)
    position = column(pose, 3)
    for k in range(count):
        x, y, z = along(position, rotate(axes, (xs[k], ys[k], zs[k])), ONE)
        # A vertex behind the camera is projected too, since u × z and v × z give it back.
        z = xp.where(abs(z) < TINY, TINY, z)
        us[k], vs[k] = project(lens, (x, y, z))
        depths[k] = z

    clipped = False
    for k in range(count):
        row, col = _cell(vs[k], lens.top, shape[0]), _cell(us[k], lens.left, shape[1])
        scratch.cells[k] = BEHIND if depths[k] < lens.near else np.uint32(row << 16 | col)
        clipped |= depths[k] < lens.near
    return clipped


@inlined
def _cell(coordinate: np.float32, start: int, size: int) -> np.int32:
    """Twice the next pixel's index, plus one exactly on its centre. Off the window, one value for each side."""
    twice = np.ceil(coordinate) + np.floor(coordinate) + np.float32(1 - 2 * start)
    return np.int32(xp.minimum(xp.maximum(twice, ZERO), np.float32(2 * size)))


@inner
def _keep_front(bodies: Bodies, body: int, eye: Vector, kept: np.ndarray) -> np.int64:
    planes, first = bodies.planes, bodies.first_face[body]
    x, y, z, offset = planes[0, first:], planes[1, first:], planes[2, first:], planes[3, first:]
    for face in range(len(kept)):
        kept[face] = dot((x[face], y[face], z[face]), eye) >= offset[face]
    count = np.uint64(0)
    for face in range(len(kept)):
        front = kept[face]
        kept[count] = face
        count += front
    return np.int64(count)


@inner
def _keep_covering(faces: np.ndarray, cells: np.ndarray, kept: np.ndarray) -> np.int64:
    count = np.uint64(0)
    for k in range(len(kept)):
        face = kept[k]
        a, b, c = cells[faces[face, 0]], cells[faces[face, 1]], cells[faces[face, 2]]
        differ = (a ^ b) | (a ^ c)
        kept[count] = face
        count += np.uint64((np.uint16(differ) != 0) & (differ >> 16 != 0))
    return np.int64(count)


@inner
def _gather(faces: np.ndarray, projected: np.ndarray, kept: np.ndarray, block: np.record) -> None:
    u, v, z = projected[0], projected[1], projected[2]
    for k in range(len(kept)):
        block.face[k] = face = kept[k]
        for corner in range(3):
            vertex = faces[face, corner]
            block.u[corner, k], block.v[corner, k], block.z[corner, k] = u[vertex], v[vertex], z[vertex]


@inner
def _find_masks(lens: Lens, shape: tuple[int, int], block: np.record, count: int) -> np.int64:
    """Give each triangle its tile and its mask, list those that cover anything in `order`, and count them."""
    first_row, first_col = np.float32(lens.top), np.float32(lens.left)
    last_row, last_col = np.float32(lens.top + shape[0] - 1), np.float32(lens.left + shape[1] - 1)
    for k in range(BLOCK):
        a, b, c = _corner(block, 0, k), _corner(block, 1, k), _corner(block, 2, k)
        left = xp.maximum(np.ceil(_least(a[0], b[0], c[0])), first_col)
        top = xp.maximum(np.ceil(_least(a[1], b[1], c[1])), first_row)
        across = xp.minimum(_most(a[0], b[0], c[0]), last_col) - left
        down = xp.minimum(_most(a[1], b[1], c[1]), last_row) - top
        mask = _row_mask(a, b, c, top, left, across, down, 0) | _row_mask(a, b, c, top, left, across, down, 1)
        mask |= _row_mask(a, b, c, top, left, across, down, 2) | _row_mask(
            a, b, c, top, left, across, down, 3
        )
        large = (xp.maximum(across, down) >= np.float32(TILE)) | (_least(a[2], b[2], c[2]) < lens.near)
        block.top[k], block.left[k], block.mask[k] = top, left, LARGE if large else mask

    listed = np.uint64(0)
    for k in range(count):
        block.order[listed] = k
        listed += np.uint64(block.mask[k] != 0)
    return np.int64(listed)


@inlined
def _row_mask(
    a: Vector,
    b: Vector,
    c: Vector,
    top: np.float32,
    left: np.float32,
    across: np.float32,
    down: np.float32,
    row: int,
) -> np.int32:
    mask = np.int32(0)
    for col in range(TILE):
        weights = _weights(a, b, c, top + np.float32(row), left + np.float32(col))
        inside = (_least(*weights) >= ZERO) | (_most(*weights) <= ZERO)
        inside &= (np.float32(col) <= across) & (np.float32(row) <= down)
        mask = np.int32(mask | 1 << TILE * row + col) if inside else mask
    return mask


@inlined
def _weights(a: Vector, b: Vector, c: Vector, v: np.float32, u: np.float32) -> Vector:
    """Twice the area between a pixel and the edge that faces each corner."""
    return cross((a[0] - u, b[0] - u, c[0] - u), (a[1] - v, b[1] - v, c[1] - v))


@inlined
def _fill_tile(lens: Lens, block: np.record, k: Value, body: int, canvas: Canvas) -> None:
    a, b, c, mask = _corner(block, 0, k), _corner(block, 1, k), _corner(block, 2, k), np.int64(block.mask[k])
    inverse_depths = ONE / a[2], ONE / b[2], ONE / c[2]
    while mask:
        bit = trailing_zeros(mask)  # type: ignore[call-arg, var-annotated]
        mask &= mask - 1
        v, u = block.top[k] + np.float32(bit // TILE), block.left[k] + np.float32(bit % TILE)
        weights = _weights(a, b, c, v, u)
        depth = (weights[0] + weights[1] + weights[2]) / dot(weights, inverse_depths)
        at = np.uint64(int(v) - lens.top), np.uint64(int(u) - lens.left)
        if (depth <= lens.far) & wins(depth, body, canvas.depth[at], canvas.label[at]):
            canvas.depth[at], canvas.label[at], canvas.face[at] = depth, body, block.face[k]


@inner
def _fill_spans(lens: Lens, a: Vector, b: Vector, c: Vector, body: int, face: int, canvas: Canvas) -> None:
    """Rasterise in homogeneous coordinates (Olano and Greer, 1997), which needs no clipping."""
    top, bottom = 0, canvas.depth.shape[0]
    if _least(a[2], b[2], c[2]) >= lens.near:
        top, bottom = pixels_between(
            _least(a[1], b[1], c[1]) - lens.top, _most(a[1], b[1], c[1]) - lens.top, bottom
        )
    a, b, c = _homogeneous(lens, a), _homogeneous(lens, b), _homogeneous(lens, c)
    volume = dot(a, cross(b, c))
    if volume == 0.0:
        return
    # Each is linear in (u, v, 1) and positive inside the triangle, and their sum is 1 / z.
    edges = times(cross(b, c), 1 / volume), times(cross(c, a), 1 / volume), times(cross(a, b), 1 / volume)
    plane = along(along(edges[0], edges[1], 1.0), edges[2], 1.0)
    limits = _limit(edges[0]), _limit(edges[1]), _limit(edges[2])
    for row in range(top, bottom):
        low, high = _narrow(
            _narrow(_narrow((-np.inf, np.inf), limits[0], row), limits[1], row), limits[2], row
        )
        left, right = pixels_between(low, high, canvas.depth.shape[1])
        depths, labels, faces = canvas.depth[row, left:], canvas.label[row, left:], canvas.face[row, left:]
        at_zero = plane[1] * row + plane[2]
        for col in range(right - left):
            depth = ONE / np.float32(plane[0] * (left + col) + at_zero)
            seen = (depth >= lens.near) & (depth <= lens.far) & wins(depth, body, depths[col], labels[col])
            depths[col] = depth if seen else depths[col]
            labels[col] = body if seen else labels[col]
            faces[col] = face if seen else faces[col]


@inlined
def _limit(edge: Vector) -> Vector:
    """An edge, moved out by a millionth of a pixel to cover rounding, in a form that needs no more division."""
    slope, rise, offset = edge
    return -1 / xp.where(abs(slope) < 1e-100, 1e-100, slope), rise, offset + 1e-6 * (abs(slope) + abs(rise))


@inlined
def _narrow(span: tuple[float, float], limit: Vector, row: int) -> tuple[float, float]:
    """The part of a span of columns that is on the inner side of an edge."""
    crossing = limit[0] * (limit[1] * row + limit[2])
    low, high = xp.where(limit[0] < 0.0, crossing, -np.inf), xp.where(limit[0] < 0.0, np.inf, crossing)
    return xp.maximum(span[0], low), xp.minimum(span[1], high)


@inlined
def _corner(block: np.record, corner: int, k: Value) -> Vector:
    return block.u[corner, k], block.v[corner, k], block.z[corner, k]


@inlined
def _homogeneous(lens: Lens, vertex: Vector) -> Vector:
    """In float64, and counted from the window's corner."""
    u, v, z = np.float64(vertex[0]), np.float64(vertex[1]), np.float64(vertex[2])
    return (u - lens.left) * z, (v - lens.top) * z, z


@inlined
def _least(a: float, b: float, c: float) -> float:
    return xp.minimum(xp.minimum(a, b), c)


@inlined
def _most(a: float, b: float, c: float) -> float:
    return xp.maximum(xp.maximum(a, b), c)
