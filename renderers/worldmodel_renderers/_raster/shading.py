"""The second pass: normals and colours, once for each pixel. It is compiled only if they are asked for."""

import numpy as np

from .._formulas import (
    HALF,
    ONE,
    SKY,
    ZERO,
    Vector,
    along,
    barycentric,
    box_normal,
    capsule_normal,
    cross,
    cylinder_normal,
    dot,
    facing,
    floor_blur,
    floor_grey,
    lit,
    minus,
    placement,
    rotate,
    times,
    unrotate,
)
from .._protocol import View
from .compiler import inlined, inner, kernel, xp
from .frames import canvas_of, row_of, window_of
from .solids import ray_through
from .tables import BOX, CYLINDER, MESH, Bodies, Canvas, Lens, Paint

WHITE = np.float32(255)


@kernel
def shade_frames(
    lens: Lens,
    bodies: Bodies,
    paint: Paint,
    views: View,
    canvases: Canvas,
    normals: np.ndarray,
    rgb: np.ndarray,
) -> None:
    """Fill `normals` and `rgb`. Either may have no frames, and is then left out. A row of `rgb` is flat."""
    for frame in range(len(views.pose)):
        canvas, window = canvas_of(canvases, frame), window_of(lens, views, frame)
        light = (
            row_of(views.light_direction, frame),
            row_of(views.light_color, frame),
            row_of(views.ambient, frame),
        )
        if len(normals):
            _floor_normals(window, views.world[frame], canvas.depth, normals[frame])
        if len(rgb):
            _floor_colors(window, views.world[frame], light, canvas.depth, rgb[frame])
        for row in range(canvas.depth.shape[0]):
            for col in range(canvas.depth.shape[1]):
                body = canvas.label[row, col]
                if body < 0:
                    continue
                ray = ray_through(window, np.float32(row), np.float32(col))
                axes, origin = placement(views.pose[frame, body])
                point = along(origin, unrotate(axes, ray), canvas.depth[row, col])
                point, face = times(point, ONE / views.scale[frame, body]), canvas.face[row, col]
                normal = facing(xp, rotate(axes, _normal(bodies, body, face, point)), ray)
                if len(normals):
                    normals[frame, row, col, 0], normals[frame, row, col, 1], normals[frame, row, col, 2] = (
                        normal
                    )
                if len(rgb):
                    albedo = row_of(views.color[frame], body)
                    if bodies.kind[body] == MESH:
                        albedo = _tinted(albedo, _mesh_color(bodies, paint, body, face, point))
                    _store(rgb[frame, row], col, lit(xp, albedo, normal, light[0], light[1], light[2]))


@inner
def _floor_normals(lens: Lens, world: np.ndarray, depth: np.ndarray, normals: np.ndarray) -> None:
    axes, origin = placement(world)
    up = times(axes[2], ONE if origin[2] > ZERO else -ONE)
    for row in range(depth.shape[0]):
        for col in range(depth.shape[1]):
            normal = times(up, ONE if depth[row, col] > ZERO else ZERO)
            normals[row, col, 0], normals[row, col, 1], normals[row, col, 2] = normal


@inner
def _floor_colors(lens: Lens, world: np.ndarray, light: tuple, depth: np.ndarray, rgb: np.ndarray) -> None:
    """Colour every pixel as floor or sky, in a loop that vectorises. Bodies are painted over it."""
    axes, origin = placement(world)
    up = times(axes[2], ONE if origin[2] > ZERO else -ONE)
    for row in range(depth.shape[0]):
        depths, colors = depth[row], rgb[row]
        for col in range(len(depths)):
            ray = unrotate(axes, ray_through(lens, np.float32(row), np.float32(np.int32(col))))
            grey = floor_grey(
                xp, along(origin, ray, depths[col]), floor_blur(xp, depths[col], ray[2], lens.fy)
            )
            color = lit(xp, (grey, grey, grey), up, light[0], light[1], light[2])
            _store(colors, col, color if depths[col] > ZERO else SKY)


@inlined
def _store(pixels: np.ndarray, col: int, color: Vector) -> None:
    pixels[3 * col] = np.int32(color[0] * WHITE + HALF)
    pixels[3 * col + 1] = np.int32(color[1] * WHITE + HALF)
    pixels[3 * col + 2] = np.int32(color[2] * WHITE + HALF)


@inlined
def _normal(bodies: Bodies, body: int, face: int, point: Vector) -> Vector:
    kind, size = bodies.kind[body], row_of(bodies.size, body)
    if kind == MESH:
        i, j, k = _corners(bodies, body, face)
        a, b, c = _vertex(bodies, i), _vertex(bodies, j), _vertex(bodies, k)
        return cross(minus(b, a), minus(c, a))
    if kind == BOX:
        return box_normal(xp, point, size)
    return cylinder_normal(xp, point, size) if kind == CYLINDER else capsule_normal(xp, point, size)


@inlined
def _corners(bodies: Bodies, body: int, face: int) -> tuple[int, int, int]:
    first, (i, j, k) = bodies.first_vertex[body], row_of(bodies.faces, bodies.first_face[body] + face)
    return first + i, first + j, first + k


@inlined
def _vertex(bodies: Bodies, index: int) -> Vector:
    return bodies.vertices[0, index], bodies.vertices[1, index], bodies.vertices[2, index]


@inlined
def _tinted(a: Vector, b: Vector) -> Vector:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inner
def _mesh_color(bodies: Bodies, paint: Paint, body: int, face: int, point: Vector) -> Vector:
    i, j, k = _corners(bodies, body, face)
    weights = barycentric(xp, point, _vertex(bodies, i), _vertex(bodies, j), _vertex(bodies, k))
    color = rotate((row_of(paint.colors, i), row_of(paint.colors, j), row_of(paint.colors, k)), weights)
    height, width = paint.texture_size[body, 0], paint.texture_size[body, 1]
    if height == 0:
        return color

    x = dot((paint.uv[i, 0], paint.uv[j, 0], paint.uv[k, 0]), weights) * np.float32(width) - HALF
    y = (ONE - dot((paint.uv[i, 1], paint.uv[j, 1], paint.uv[k, 1]), weights)) * np.float32(height) - HALF
    left, top, blend = np.floor(x), np.floor(y), (ZERO, ZERO, ZERO)
    for down in range(2):
        for across in range(2):
            texel = (
                paint.first_texel[body] + (int(top) + down) % height * width + (int(left) + across) % width
            )
            weight = (x - left if across else ONE - x + left) * (y - top if down else ONE - y + top)
            blend = along(blend, row_of(paint.texels, texel), weight / WHITE)
    return _tinted(color, blend)
