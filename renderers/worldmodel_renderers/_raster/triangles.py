"""Meshes, rasterised in stages that each leave less work for the next.

In small frames most triangles fall between pixel centres. So each vertex is first given the cell of the pixel
grid that it lies in, and a triangle whose corners share a row or a column of cells is dropped without a branch.
Back faces go next. What is left is tested pixel by pixel if it is small, and filled span by span if not.

Edges are evaluated in float64 from float32 vertices, which is all but exact: neighbours leave no cracks.
"""

import numpy as np

from .._formulas import ONE, TINY, ZERO, Vector, along, column, cross, dot, rotate, times
from .compiler import inlined, inner, xp
from .solids import pixels_between, wins
from .tables import Bodies, Canvas, Lens, Scratch

BEHIND = np.uint32(0xFFFFFFFF)
"""The cell of a vertex that is nearer than the near plane. Others are a row << 16 | a column."""

SMALL = 48
"""The most pixels in the rectangle of a triangle that is tested pixel by pixel."""


@inner
def draw_mesh(
    lens: Lens,
    bodies: Bodies,
    body: int,
    pose: np.ndarray,
    scale: np.float32,
    canvas: Canvas,
    scratch: Scratch,
) -> None:
    faces = bodies.faces[bodies.first_face[body] : bodies.first_face[body + 1]]
    clipped = _project(lens, bodies, body, pose, scale, canvas.depth.shape, scratch)
    count = _keep_covering(faces, scratch.cells, scratch.kept)
    # With the whole of a closed mesh beyond the near plane, the camera is outside it.
    if bodies.closed[body] and not clipped:
        count = _keep_front(faces, scratch.projected, scratch.kept, count)

    u, v, z = scratch.projected[0], scratch.projected[1], scratch.projected[2]
    for k in range(count):
        face = scratch.kept[k]
        i, j, m = faces[face, 0], faces[face, 1], faces[face, 2]
        a = np.float64(u[i]) - lens.left, np.float64(v[i]) - lens.top, np.float64(z[i])
        b = np.float64(u[j]) - lens.left, np.float64(v[j]) - lens.top, np.float64(z[j])
        c = np.float64(u[m]) - lens.left, np.float64(v[m]) - lens.top, np.float64(z[m])
        if clipped and _least(a[2], b[2], c[2]) < lens.near:
            _fill_spans(lens, a, b, c, 0, canvas.depth.shape[0], body, face, canvas)
            continue
        top, bottom = pixels_between(_least(a[1], b[1], c[1]), _most(a[1], b[1], c[1]), canvas.depth.shape[0])
        left, right = pixels_between(_least(a[0], b[0], c[0]), _most(a[0], b[0], c[0]), canvas.depth.shape[1])
        if (bottom - top) * (right - left) > SMALL:
            _fill_spans(lens, a, b, c, top, bottom, body, face, canvas)
        else:
            _test_pixels(lens, a, b, c, (top, bottom, left, right), body, face, canvas)


@inner
def _project(
    lens: Lens,
    bodies: Bodies,
    body: int,
    pose: np.ndarray,
    scale: np.float32,
    shape: tuple[int, int],
    scratch: Scratch,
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
        us[k], vs[k], depths[k] = x * (ONE / z) * lens.fx + lens.cx, y * (ONE / z) * lens.fy + lens.cy, z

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
def _keep_covering(faces: np.ndarray, cells: np.ndarray, kept: np.ndarray) -> int:
    count = np.uint64(0)
    for face in range(len(faces)):
        a, b, c = cells[faces[face, 0]], cells[faces[face, 1]], cells[faces[face, 2]]
        differ = (a ^ b) | (a ^ c)
        kept[count] = face
        count += np.uint64((np.uint16(differ) != 0) & (differ >> 16 != 0))
    return np.int64(count)


@inner
def _keep_front(faces: np.ndarray, projected: np.ndarray, kept: np.ndarray, candidates: int) -> int:
    u, v, count = projected[0], projected[1], np.uint64(0)
    for k in range(candidates):
        face = kept[k]
        i, j, m = faces[face, 0], faces[face, 1], faces[face, 2]
        kept[count] = face
        count += np.uint64((u[j] - u[i]) * (v[m] - v[i]) <= (v[j] - v[i]) * (u[m] - u[i]))
    return np.int64(count)


@inlined
def _test_pixels(
    lens: Lens,
    a: Vector,
    b: Vector,
    c: Vector,
    rectangle: tuple[int, int, int, int],
    body: int,
    face: int,
    canvas: Canvas,
) -> None:
    top, bottom, left, right = rectangle
    for row in range(top, bottom):
        av, bv, cv = a[1] - row, b[1] - row, c[1] - row
        for col in range(left, right):
            au, bu, cu = a[0] - col, b[0] - col, c[0] - col
            on_a, on_b, on_c = bu * cv - bv * cu, cu * av - cv * au, au * bv - av * bu
            if (_least(on_a, on_b, on_c) >= 0.0) | (_most(on_a, on_b, on_c) <= 0.0):
                weighted = on_a * b[2] * c[2] + on_b * a[2] * c[2] + on_c * a[2] * b[2]
                depth = np.float32((on_a + on_b + on_c) * a[2] * b[2] * c[2] / weighted)
                at = np.uint64(row), np.uint64(col)
                if (depth <= lens.far) & wins(depth, body, canvas.depth[at], canvas.label[at]):
                    canvas.depth[at], canvas.label[at], canvas.face[at] = depth, body, face


@inner
def _fill_spans(
    lens: Lens, a: Vector, b: Vector, c: Vector, top: int, bottom: int, body: int, face: int, canvas: Canvas
) -> None:
    """Rasterise in homogeneous coordinates (Olano and Greer, 1997), which needs no clipping."""
    a, b, c = _homogeneous(a), _homogeneous(b), _homogeneous(c)
    volume = dot(a, cross(b, c))
    if volume == 0.0:
        return
    # Each is linear in (u, v, 1) and positive inside the triangle, and their sum is 1 / z.
    edges = times(cross(b, c), 1 / volume), times(cross(c, a), 1 / volume), times(cross(a, b), 1 / volume)
    plane = along(along(edges[0], edges[1], 1.0), edges[2], 1.0)
    for row in range(top, bottom):
        low, high = -np.inf, np.inf
        for slope, rise, offset in edges:
            at_zero = rise * row + offset
            if slope > 0.0:
                low = xp.maximum(low, -at_zero / slope)
            elif slope < 0.0:
                high = xp.minimum(high, -at_zero / slope)
            elif at_zero < -1e-12:
                high = -np.inf
        left, right = pixels_between(low - 1e-7, high + 1e-7, canvas.depth.shape[1])
        depths, labels, faces = canvas.depth[row, left:], canvas.label[row, left:], canvas.face[row, left:]
        at_zero = plane[1] * row + plane[2]
        for col in range(right - left):
            depth = ONE / np.float32(plane[0] * (left + col) + at_zero)
            seen = (depth >= lens.near) & (depth <= lens.far) & wins(depth, body, depths[col], labels[col])
            depths[col] = depth if seen else depths[col]
            labels[col] = body if seen else labels[col]
            faces[col] = face if seen else faces[col]


@inlined
def _homogeneous(vertex: Vector) -> Vector:
    return vertex[0] * vertex[2], vertex[1] * vertex[2], vertex[2]


@inlined
def _least(a: float, b: float, c: float) -> float:
    return xp.minimum(xp.minimum(a, b), c)


@inlined
def _most(a: float, b: float, c: float) -> float:
    return xp.maximum(xp.maximum(a, b), c)
