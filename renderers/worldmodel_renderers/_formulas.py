"""The pinhole projection, ray intersections, normals and shading, written once for NumPy, JAX and numba.

Each function is free of branches, and may take as `xp` a module with `where`, `sqrt`, `minimum`, `maximum` and
`floor`. With `jax.numpy` it handles a whole image; compiled by numba it handles one pixel in a vectorised loop.
Vectors are tuples of three components. Constants are float32, because numba widens whatever meets a literal.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .shapes import Box, Capsule, Cylinder, Shape, Sphere

Value = Any
Vector = tuple[Value, Value, Value]
Span = tuple[Value, Value]
"""The depths at which a ray enters and leaves a convex solid. It misses if the first is the larger."""

ZERO, HALF, ONE, TWO = np.array([0, 0.5, 1, 2], np.float32)
TINY, HUGE = np.array([1e-12, 1e30], np.float32)

SKY = tuple(np.array([0.80, 0.87, 0.95], np.float32))
FLOOR_GREY, FLOOR_CONTRAST, FLOOR_TILE = np.array([0.72, 0.05, 0.25], np.float32)


class Intrinsics(NamedTuple):
    """Of a pinhole camera in OpenCV's convention. The two functions below take anything with these fields."""

    fx: Value
    fy: Value
    cx: Value
    cy: Value


def project(camera: Any, point: Vector) -> tuple[Value, Value]:
    """The pixel coordinates u, v of a point in the camera's frame: u = fx x / z + cx, and v = fy y / z + cy."""
    inverse = ONE / point[2]
    return point[0] * inverse * camera.fx + camera.cx, point[1] * inverse * camera.fy + camera.cy


def unproject(camera: Any, u: Value, v: Value) -> Vector:
    """The point with z = 1 that projects to u, v. It has float32's precision unless the intrinsics are np.float64."""
    return (u - camera.cx) * (ONE / camera.fx), (v - camera.cy) * (ONE / camera.fy), ONE


def half_extents(shape: Shape) -> tuple[float, float, float]:
    """The `size` that the functions below take: a box's half edges, or a radius twice and half a length."""
    match shape:
        case Box((x, y, z)):
            return x / 2, y / 2, z / 2
        case Sphere(radius):
            return radius, radius, 0.0
        case Capsule(radius, length) | Cylinder(radius, length):
            return radius, radius, length / 2
    return 0.0, 0.0, 0.0


def dot(a: Vector, b: Vector) -> Value:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def times(a: Vector, factor: Value) -> Vector:
    return a[0] * factor, a[1] * factor, a[2] * factor


def minus(a: Vector, b: Vector) -> Vector:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def along(origin: Vector, ray: Vector, depth: Value) -> Vector:
    return origin[0] + ray[0] * depth, origin[1] + ray[1] * depth, origin[2] + ray[2] * depth


def unit(xp: ModuleType, a: Vector) -> Vector:
    return times(a, ONE / xp.sqrt(xp.maximum(dot(a, a), TINY * TINY)))


def column(pose: Value, j: int) -> Vector:
    """Axis j of a 4 × 4 pose, or with j = 3 its position."""
    return pose[0, j], pose[1, j], pose[2, j]


def unrotate(axes: tuple[Vector, Vector, Vector], a: Vector) -> Vector:
    """A vector of the camera's frame, in the frame that has these axes."""
    return dot(axes[0], a), dot(axes[1], a), dot(axes[2], a)


def rotate(axes: tuple[Vector, Vector, Vector], a: Vector) -> Vector:
    """The inverse of `unrotate`."""
    return along(along(times(axes[0], a[0]), axes[1], a[1]), axes[2], a[2])


def placement(pose: Value) -> tuple[tuple[Vector, Vector, Vector], Vector]:
    """A body's axes in the camera's frame, and the camera's position in the body's."""
    axes = column(pose, 0), column(pose, 1), column(pose, 2)
    return axes, unrotate(axes, times(column(pose, 3), -ONE))


def slab_span(xp: ModuleType, origin: Value, ray: Value, half: Value) -> Span:
    inverse = ONE / xp.where(abs(ray) < TINY, TINY, ray)
    a, b = (-half - origin) * inverse, (half - origin) * inverse
    return xp.minimum(a, b), xp.maximum(a, b)


def sphere_span(xp: ModuleType, origin: Vector, ray: Vector, size: Vector) -> Span:
    # Measured from the ray's closest approach. The usual discriminant cancels to nothing for a distant sphere.
    inverse = ONE / xp.maximum(dot(ray, ray), TINY)
    middle = -dot(origin, ray) * inverse
    closest = along(origin, ray, middle)
    room = size[0] * size[0] - dot(closest, closest)
    half = xp.where(room < ZERO, -HUGE, xp.sqrt(xp.maximum(room * inverse, TINY * TINY)))
    return middle - half, middle + half


def box_span(xp: ModuleType, origin: Vector, ray: Vector, size: Vector) -> Span:
    x = slab_span(xp, origin[0], ray[0], size[0])
    y = slab_span(xp, origin[1], ray[1], size[1])
    z = slab_span(xp, origin[2], ray[2], size[2])
    return xp.maximum(xp.maximum(x[0], y[0]), z[0]), xp.minimum(xp.minimum(x[1], y[1]), z[1])


def cylinder_span(xp: ModuleType, origin: Vector, ray: Vector, size: Vector) -> Span:
    tube = sphere_span(xp, (origin[0], origin[1], ZERO), (ray[0], ray[1], ZERO), size)
    ends = slab_span(xp, origin[2], ray[2], size[2])
    enter, leave = xp.maximum(tube[0], ends[0]), xp.minimum(tube[1], ends[1])
    return xp.where(enter > leave, HUGE, enter), xp.where(enter > leave, -HUGE, leave)


def capsule_span(xp: ModuleType, origin: Vector, ray: Vector, size: Vector) -> Span:
    shaft = cylinder_span(xp, origin, ray, size)
    top = sphere_span(xp, (origin[0], origin[1], origin[2] - size[2]), ray, size)
    foot = sphere_span(xp, (origin[0], origin[1], origin[2] + size[2]), ray, size)
    return xp.minimum(xp.minimum(top[0], foot[0]), shaft[0]), xp.maximum(
        xp.maximum(top[1], foot[1]), shaft[1]
    )


def first_seen(xp: ModuleType, span: Span, near: Value, far: Value) -> Value:
    """The depth of a solid's first surface between the clipping planes, inner walls included, or HUGE."""
    depth = xp.where(span[0] >= near, span[0], span[1])
    return xp.where((span[0] <= span[1]) & (depth >= near) & (depth <= far), depth, HUGE)


def floor_depth(xp: ModuleType, height: Value, climb: Value, near: Value, far: Value) -> Value:
    """The floor's depth from a camera at `height`, along a ray that rises by `climb`, or HUGE."""
    depth = -height / xp.where(abs(climb) < TINY, TINY, climb)
    return xp.where((depth >= near) & (depth <= far), depth, HUGE)


def box_normal(xp: ModuleType, point: Vector, size: Vector) -> Vector:
    """The normal at a point of the surface. These normals may have either sign and any length."""
    x, y, z = abs(point[0]) - size[0], abs(point[1]) - size[1], abs(point[2]) - size[2]
    on_x = xp.where((x >= y) & (x >= z), ONE, ZERO)
    on_y = xp.where(y >= z, ONE - on_x, ZERO)
    return on_x, on_y, ONE - on_x - on_y


def capsule_normal(xp: ModuleType, point: Vector, size: Vector) -> Vector:
    return point[0], point[1], point[2] - xp.minimum(xp.maximum(point[2], -size[2]), size[2])


def cylinder_normal(xp: ModuleType, point: Vector, size: Vector) -> Vector:
    radius = xp.sqrt(xp.maximum(point[0] * point[0] + point[1] * point[1], TINY * TINY))
    on_end = xp.where(abs(point[2]) - size[2] > radius - size[0], ONE, ZERO)
    return point[0] * (ONE - on_end), point[1] * (ONE - on_end), on_end


class RayCaster(NamedTuple):
    span: Callable[[ModuleType, Vector, Vector, Vector], Span]
    normal: Callable[[ModuleType, Vector, Vector], Vector]


RAY_CASTERS: dict[type, RayCaster] = {
    Box: RayCaster(box_span, box_normal),
    Sphere: RayCaster(sphere_span, capsule_normal),
    Capsule: RayCaster(capsule_span, capsule_normal),
    Cylinder: RayCaster(cylinder_span, cylinder_normal),
}
"""The shapes that are ray cast exactly. `Setup` turns any other into triangles."""


def facing(xp: ModuleType, normal: Vector, ray: Vector) -> Vector:
    """The unit normal on the side that the ray comes from."""
    return times(unit(xp, normal), xp.where(dot(normal, ray) > ZERO, -ONE, ONE))


def barycentric(xp: ModuleType, point: Vector, a: Vector, b: Vector, c: Vector) -> Vector:
    """The weights of a triangle's corners at a point of its plane."""
    ab, ac, ap = minus(b, a), minus(c, a), minus(point, a)
    normal = unit(xp, cross(ab, ac))
    inverse = ONE / xp.maximum(dot(cross(ab, ac), normal), TINY)
    on_b, on_c = dot(cross(ap, ac), normal) * inverse, dot(cross(ab, ap), normal) * inverse
    return ONE - on_b - on_c, on_b, on_c


def floor_grey(xp: ModuleType, point: Vector, blur: Value) -> Value:
    """The floor's chequerboard at a point of the world, averaged over `blur` metres against aliasing."""
    return FLOOR_GREY + FLOOR_CONTRAST * stripe(xp, point[0], blur) * stripe(xp, point[1], blur)


def stripe(xp: ModuleType, x: Value, blur: Value) -> Value:
    phase = x / (TWO * FLOOR_TILE) + HALF * HALF
    to_edge = (abs(phase - xp.floor(phase) - HALF) * TWO - HALF) * FLOOR_TILE
    return xp.minimum(xp.maximum(TWO * to_edge / xp.maximum(blur, TINY), -ONE), ONE)


def floor_blur(xp: ModuleType, depth: Value, climb: Value, focal: Value) -> Value:
    """About how many metres of the floor one pixel spans."""
    return depth / (focal * xp.maximum(abs(climb), HALF * HALF * HALF * HALF * HALF))


def lit(
    xp: ModuleType, albedo: Vector, normal: Vector, light: Vector, color: Vector, ambient: Vector
) -> Vector:
    """Lambert's law, applied to display values without gamma, and clipped to the range 0 to 1."""
    red, green, blue = along(ambient, color, xp.maximum(dot(normal, light), ZERO))
    return clip(xp, albedo[0] * red), clip(xp, albedo[1] * green), clip(xp, albedo[2] * blue)


def clip(xp: ModuleType, value: Value) -> Value:
    return xp.where(value > ONE, ONE, xp.where(value < ZERO, ZERO, value))
