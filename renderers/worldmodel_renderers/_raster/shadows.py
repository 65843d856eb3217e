"""Exact shadows of a distant light: a sample is dark if the ray from it towards the light meets a body.

Everything here is in the light's frame, whose z points at the light, so those rays are all vertical. A primitive is
ray cast. For a mesh, the samples below it are sorted into a grid, and each triangle is tested against those in the
cells that it covers. That is an irregular z-buffer (Johnson, Lee, Burns and Mark, 2005), which unlike a shadow map
has no resolution of its own.
"""

from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float32, UInt32

from .._formulas import (
    HUGE,
    ONE,
    TINY,
    ZERO,
    Value,
    Vector,
    along,
    box_span,
    capsule_span,
    column,
    cross,
    cylinder_span,
    dot,
    minus,
    rotate,
    times,
    unit,
    unrotate,
)
from .._protocol import View
from .compiler import inlined, inner, xp
from .frames import row_of
from .tables import BOX, CYLINDER, MESH, Bodies

GROUP = 32
"""Neighbouring samples share a bounding rectangle, so that most are passed over together."""

MOST_CELLS = 256
"""Along each side of the grid."""

Axes = tuple[Vector, Vector, Vector]
Rectangle = tuple[Value, Value, Value, Value]
"""The least and the greatest x, and then y."""


class Receivers(NamedTuple):
    """One thread's samples, and its working memory for shadows.

    Attributes:
        cosines: Of the angle between each sample's normal and the light, and 0 if the light does not reach it.
        below: The samples that one body may shade.
        in_order: Those samples, sorted by their cell of the grid.
        starts: Where each cell's samples begin in `in_order`.
    """

    points: Float32[np.ndarray, "3 samples"]
    cosines: Float32[np.ndarray, " samples"]
    rectangles: Float32[np.ndarray, "groups 4"]
    below: UInt32[np.ndarray, " samples"]
    in_order: UInt32[np.ndarray, " samples"]
    starts: UInt32[np.ndarray, " cells+1"]
    vertices: Float32[np.ndarray, "3 vertices"]

    @classmethod
    def of(cls, samples: int, bodies: Bodies) -> Self:
        return cls(
            np.empty((3, samples), np.float32),
            np.empty(samples, np.float32),
            np.empty((-(-samples // GROUP), 4), np.float32),
            np.empty(samples, np.uint32),
            np.empty(samples, np.uint32),
            np.empty(MOST_CELLS**2 + 1, np.uint32),
            np.empty((3, np.diff(bodies.first_vertex).max(initial=0)), np.float32),
        )


@inlined
def light_axes(direction: Vector) -> Axes:
    """The axes of the light's frame, in the camera's."""
    x = unit(xp, cross((ZERO, ONE, ZERO) if abs(direction[0]) > 0.5 else (ONE, ZERO, ZERO), direction))
    return x, cross(direction, x), direction


@inner
def cast_shadows(
    bodies: Bodies, views: View, frame: int, light: Axes, receivers: Receivers, count: int
) -> None:
    """Set to 0 the cosine of each of the first `count` samples that a body shades."""
    _bound_groups(receivers.points, receivers.rectangles, count)
    for body in range(len(bodies.kind)):
        if not views.present[frame, body]:
            continue
        pose, scale, kind = views.pose[frame, body], views.scale[frame, body], bodies.kind[body]
        axes = (
            unrotate(light, column(pose, 0)),
            unrotate(light, column(pose, 1)),
            unrotate(light, column(pose, 2)),
        )
        position, size = unrotate(light, column(pose, 3)), times(row_of(bodies.size, body), scale)
        if kind == MESH:
            vertices = bodies.first_vertex[body], bodies.first_vertex[body + 1]
            outline = _place_vertices(bodies.vertices, vertices, axes, scale, position, receivers.vertices)
        else:
            half = size[0], size[1], size[2] + (ZERO if kind == BOX else size[0])
            x, y, _ = rotate((_positive(axes[0]), _positive(axes[1]), _positive(axes[2])), half)
            outline = position[0] - x, position[0] + x, position[1] - y, position[1] + y
        below = receivers.below[: _find_below(outline, receivers, count)]
        if kind != MESH:
            _shade_by_solid(kind, size, axes, position, below, receivers.points, receivers.cosines)
        elif len(below):
            faces = bodies.faces[bodies.first_face[body] : bodies.first_face[body + 1]]
            _shade_by_mesh(faces, bodies.closed[body], outline, below, receivers)


@inner
def _bound_groups(points: np.ndarray, rectangles: np.ndarray, count: int) -> None:
    for group in range((count + GROUP - 1) // GROUP):
        outline = HUGE, -HUGE, HUGE, -HUGE
        for sample in range(np.uint64(group * GROUP), np.uint64(min(group * GROUP + GROUP, count))):
            outline = _widened(outline, points[0, sample], points[1, sample])
        rectangles[group, 0], rectangles[group, 1], rectangles[group, 2], rectangles[group, 3] = outline


@inner
def _place_vertices(
    vertices: np.ndarray,
    span: tuple[int, int],
    axes: Axes,
    scale: Value,
    position: Vector,
    placed: np.ndarray,
) -> Rectangle:
    outline = HUGE, -HUGE, HUGE, -HUGE
    for k in range(span[1] - span[0]):
        x, y, z = along(position, rotate(axes, _point(vertices, span[0] + k)), scale)
        placed[0, k], placed[1, k], placed[2, k] = x, y, z
        outline = _widened(outline, x, y)
    return outline


@inner
def _find_below(outline: Rectangle, receivers: Receivers, count: int) -> int:
    """List in `below` the samples within `outline` that are still lit, and count them."""
    (left, right, low, high), rectangles, found = outline, receivers.rectangles, 0
    for group in range((count + GROUP - 1) // GROUP):
        apart = (rectangles[group, 0] > right) | (rectangles[group, 1] < left)
        if apart | (rectangles[group, 2] > high) | (rectangles[group, 3] < low):
            continue
        for sample in range(group * GROUP, min(group * GROUP + GROUP, count)):
            x, y, _ = _point(receivers.points, sample)
            receivers.below[found] = sample
            found += (
                (x >= left) & (x <= right) & (y >= low) & (y <= high) & (receivers.cosines[sample] > ZERO)
            )
    return found


@inner
def _shade_by_solid(
    kind: int,
    size: Vector,
    axes: Axes,
    position: Vector,
    below: np.ndarray,
    points: np.ndarray,
    cosines: np.ndarray,
) -> None:
    ray = axes[0][2], axes[1][2], axes[2][2]
    for sample in below:
        origin = unrotate(axes, minus(_point(points, sample), position))
        if kind == BOX:
            enter, leave = box_span(xp, origin, ray, size)
        elif kind == CYLINDER:
            enter, leave = cylinder_span(xp, origin, ray, size)
        else:  # a sphere is a capsule with no shaft
            enter, leave = capsule_span(xp, origin, ray, size)
        if (enter <= leave) & (leave > ZERO):
            cosines[sample] = ZERO


@inner
def _shade_by_mesh(
    faces: np.ndarray, closed: bool, outline: Rectangle, below: np.ndarray, receivers: Receivers
) -> None:
    points, cosines, _, _, in_order, starts, vertices = receivers
    # A row is about as tall as a triangle. Narrow cells cost little, since a triangle visits a row's cells as one run.
    width, height = (
        min(int(2 * np.sqrt(len(below))), MOST_CELLS),
        min(int(np.sqrt(len(faces) / 4)) + 1, MOST_CELLS),
    )
    columns, rows = _grid_axis(outline[0], outline[1], width), _grid_axis(outline[2], outline[3], height)
    for cell in range(width * height + 1):
        starts[cell] = 0
    for sample in below:
        starts[_cell(rows, points[1, sample]) * width + _cell(columns, points[0, sample])] += 1
    for cell in range(width * height):
        starts[cell + 1] += starts[cell]
    for sample in below:
        cell = _cell(rows, points[1, sample]) * width + _cell(columns, points[0, sample])
        starts[cell] -= 1
        in_order[starts[cell]] = sample

    for face in range(len(faces)):
        i, j, k = row_of(faces, face)
        a, b, c = _point(vertices, i), _point(vertices, j), _point(vertices, k)
        if cross(minus(b, a), minus(c, a))[2] < ZERO:
            if closed:  # a ray that enters it leaves it again, by a face that is turned to the light
                continue
            b, c = c, b
        left, right, low, high = _widened(_widened((a[0], a[0], a[1], a[1]), b[0], b[1]), c[0], c[1])
        first, last = _cell(columns, left), _cell(columns, right)
        for row in range(_cell(rows, low), _cell(rows, high) + 1):
            for place in range(starts[row * width + first], starts[row * width + last + 1]):
                sample = in_order[place]
                x, y, z = _point(points, sample)
                # Two triangles give their shared edge exactly opposite weights, so no light leaks between them.
                weights = cross((a[0] - x, b[0] - x, c[0] - x), (a[1] - y, b[1] - y, c[1] - y))
                inside = (weights[0] >= ZERO) & (weights[1] >= ZERO) & (weights[2] >= ZERO)
                hit = inside & (dot(weights, (a[2] - z, b[2] - z, c[2] - z)) > ZERO)
                cosines[sample] *= np.float32(not hit)


@inlined
def _grid_axis(low: Value, high: Value, cells: int) -> Vector:
    """Where it starts, its cells to the metre, and its last cell."""
    return low, np.float32(cells) / xp.maximum(high - low, TINY), np.float32(cells - 1)


@inlined
def _cell(axis: Vector, x: Value) -> int:
    return int(xp.minimum(xp.maximum((x - axis[0]) * axis[1], ZERO), axis[2]))


@inlined
def _widened(outline: Rectangle, x: Value, y: Value) -> Rectangle:
    left, right, low, high = outline
    return xp.minimum(left, x), xp.maximum(right, x), xp.minimum(low, y), xp.maximum(high, y)


@inlined
def _point(table: np.ndarray, index: Value) -> Vector:
    return table[0, np.uint64(index)], table[1, np.uint64(index)], table[2, np.uint64(index)]


@inlined
def _positive(a: Vector) -> Vector:
    return abs(a[0]), abs(a[1]), abs(a[2])
