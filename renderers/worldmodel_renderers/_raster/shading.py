"""The second pass: normals and colours, once for each pixel. It is compiled only if they are asked for."""

import numpy as np

from .._formulas import (
    HALF,
    ONE,
    SKY,
    ZERO,
    Value,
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
from .compiler import color_kernel, inlined, inner, xp
from .frames import canvas_of, row_of, window_of
from .solids import ray_through
from .tables import BOX, CYLINDER, MESH, Bodies, Canvas, Lens, Paint
from .textures import WHITE, bilinear


@color_kernel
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
        light = light_of(views, frame)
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
                face, pose, scale = canvas.face[row, col], views.pose[frame, body], views.scale[frame, body]
                point, normal = surface_at(bodies, body, face, pose, scale, ray, canvas.depth[row, col])
                if len(normals):
                    normals[frame, row, col, 0], normals[frame, row, col, 1], normals[frame, row, col, 2] = (
                        normal
                    )
                if len(rgb):
                    albedo = albedo_at(bodies, paint, body, face, point, row_of(views.color[frame], body))
                    store(rgb[frame, row], col, lit(xp, albedo, normal, light[0], light[1], light[2]))


@inlined
def light_of(views: View, frame: int) -> tuple[Vector, Vector, Vector]:
    return (
        row_of(views.light_direction, frame),
        row_of(views.light_color, frame),
        row_of(views.ambient, frame),
    )


@inlined
def surface_at(
    bodies: Bodies, body: int, face: int, pose: np.ndarray, scale: Value, ray: Vector, depth: Value
) -> tuple[Vector, Vector]:
    """The point of its shape where a ray hit a body, and the normal there in the camera's frame."""
    axes, origin = placement(pose)
    point = times(along(origin, unrotate(axes, ray), depth), ONE / scale)
    return point, facing(xp, rotate(axes, _normal(bodies, body, face, point)), ray)


@inlined
def albedo_at(bodies: Bodies, paint: Paint, body: int, face: int, point: Vector, color: Vector) -> Vector:
    """A body's `color`, times any that its mesh has at that point."""
    return (
        _tinted(color, _mesh_color(bodies, paint, body, face, point)) if bodies.kind[body] == MESH else color
    )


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
            store(colors, col, color if depths[col] > ZERO else SKY)


@inlined
def store(pixels: np.ndarray, col: int, color: Vector) -> None:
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
    u = dot((paint.uv[i, 0], paint.uv[j, 0], paint.uv[k, 0]), weights)
    v = dot((paint.uv[i, 1], paint.uv[j, 1], paint.uv[k, 1]), weights)
    return _tinted(color, bilinear(paint.texels, (paint.first_texel[body], height, width), u, v))
