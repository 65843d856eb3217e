"""Colour with anti-aliasing, shadows or a backdrop. It is compiled only if one of them is asked for.

The first pass finds the surfaces at n × n samples in each pixel. Each sample is then lit or shaded, and a pixel is the
mean of its samples. The floor and the background are looked up once for a pixel, since their filters already span it.
A large image is drawn in bands of rows, so that memory is bounded.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, UInt8

from .._formulas import (
    ONE,
    SKY,
    TINY,
    ZERO,
    Value,
    Vector,
    along,
    dot,
    floor_blur,
    floor_grey,
    lit,
    placement,
    times,
    unrotate,
)
from .._protocol import Backdrops, Setup, View, pick, supersampled
from .compiler import color_kernel, inlined, inner, xp
from .frames import canvas_of, draw_frames, row_of, window_of
from .shading import albedo_at, light_of, store, surface_at
from .shadows import Axes, Receivers, cast_shadows, light_axes
from .solids import ray_through
from .tables import Bodies, Canvas, Lens, Paint, Scratch
from .textures import WHITE, anisotropic, mipmaps

BAND = 2**18
"""The most samples that are drawn at once, unless one row of pixels has more."""

# So that rounding cannot make a surface shade itself, its samples are lifted off it by these shares of their depth and
# of the distance to their body's origin.
LIFT, LIFT_BY_ORIGIN = np.float32(1e-4), np.float32(4e-6)

SKY_BYTES = np.round(WHITE * np.reshape(SKY, (1, 1, 1, 3)))


class Textures(NamedTuple):
    """`Backdrops` as the kernel takes them. An axis of length 1 is shared, and no `floor_height` means chequers."""

    floor: UInt8[np.ndarray, "frames texels 3"]
    floor_height: int
    floor_width: int
    floor_mapping: Float32[np.ndarray, "frames 2 2"]
    background: UInt8[np.ndarray, "frames height width 3"]


class SampledColor:
    """Draws the `rgb` of a setup, from any number of threads."""

    def __init__(self, setup: Setup, bodies: Bodies, paint: Paint, samples: int, shadows: bool) -> None:
        self._fine, self._bodies, self._paint = supersampled(setup, samples), bodies, paint
        self._lens, self._samples, self._shadows = Lens.of(self._fine), samples, shadows
        self._rows = min(max(BAND // (setup.width * samples**2), 1), setup.height)
        self._band = self._rows * setup.width * samples**2
        self.longest_run = max(BAND // self._band, 1)
        self._spare_scratch: list[tuple[Scratch, Receivers, np.ndarray, Canvas]] = []

    def draw(self, runs: Iterator[slice], views: View, backdrops: Backdrops, rgb: np.ndarray) -> None:
        """Fill these runs of frames, of which none is longer than `longest_run`."""
        try:
            scratch, receivers, albedo, memory = self._spare_scratch.pop()
        except IndexError:
            scratch, receivers, albedo, memory = self._new_scratch()
        lens, bodies, paint, n, shadows = self._lens, self._bodies, self._paint, self._samples, self._shadows
        _, height, width, _ = rgb.shape
        floor = backdrops.floor
        shared_floor = mipmaps(floor) if floor is not None and len(floor) == 1 else None
        for run in runs:
            some, textures = pick(views, run), _textures(backdrops.of_frames(run), shared_floor)
            frames, out = len(some.pose), rgb[run].reshape(len(some.pose), height, 3 * width)
            for top in range(0, height, self._rows):
                shape = frames, min(self._rows, height - top) * n, width * n
                canvas = Canvas(*(image[: shape[0] * shape[1] * shape[2]].reshape(shape) for image in memory))
                band = some._replace(corner=(some.corner + np.array([[top, 0]], np.int32)) * np.int32(n))
                draw_frames(lens, bodies, self._fine.floor, band, canvas, *scratch)
                paint_frames(
                    lens, bodies, paint, band, textures, canvas, shadows, receivers, albedo, top, out
                )
        self._spare_scratch.append((scratch, receivers, albedo, memory))

    def _new_scratch(self) -> tuple[Scratch, Receivers, np.ndarray, Canvas]:
        images = (
            np.empty(self.longest_run * self._band, dtype) for dtype in (np.float32, np.int32, np.int32)
        )
        receivers, albedo = Receivers.of(self._band, self._bodies), np.empty((self._band, 3), np.float32)
        return Scratch.of(self._fine, self._bodies), receivers, albedo, Canvas(*images)


def _textures(backdrops: Backdrops, texels: np.ndarray | None) -> Textures:
    floor = np.empty((1, 0, 0, 3), np.uint8) if backdrops.floor is None else backdrops.floor
    background = SKY_BYTES if backdrops.background is None else backdrops.background
    # Copies, because numba would compile the kernel again for an array that is read-only or not contiguous.
    return Textures(
        mipmaps(floor) if texels is None else texels,
        floor.shape[1],
        floor.shape[2],
        np.array(backdrops.floor_mapping, np.float32, order="C"),
        np.array(background, np.uint8, order="C"),
    )


@color_kernel
def paint_frames(
    lens: Lens,
    bodies: Bodies,
    paint: Paint,
    views: View,
    textures: Textures,
    canvases: Canvas,
    shadows: bool,
    receivers: Receivers,
    albedo: np.ndarray,
    top: int,
    rgb: np.ndarray,
) -> None:
    """Fill the band of `rgb` that starts at row `top`, from canvases that have n × n samples for each of its pixels."""
    for frame in range(len(views.pose)):
        canvas, window = canvas_of(canvases, frame), window_of(lens, views, frame)
        light = light_axes(row_of(views.light_direction, frame))
        axes, origin = placement(views.world[frame])
        floor_cosine = xp.maximum(dot(axes[2], light[2]) * (ONE if origin[2] > ZERO else -ONE), ZERO)
        _sample_floor(window, light, floor_cosine, canvas.depth, receivers.points, receivers.cosines)
        _sample_bodies(window, bodies, paint, views, frame, light, canvas, receivers, albedo)
        if shadows:
            cast_shadows(bodies, views, frame, light, receivers, canvas.depth.size)
        _resolve(
            window, views, frame, textures, floor_cosine, canvas, receivers.cosines, albedo, top, rgb[frame]
        )


@inner
def _sample_floor(
    lens: Lens, light: Axes, cosine: Value, depth: np.ndarray, points: np.ndarray, cosines: np.ndarray
) -> None:
    """Take every sample for floor or background, in a loop that vectorises."""
    for row in range(depth.shape[0]):
        start, depths = row * depth.shape[1], depth[row]
        xs, ys, zs, facing = points[0, start:], points[1, start:], points[2, start:], cosines[start:]
        for col in range(len(depths)):
            ray = unrotate(light, ray_through(lens, np.float32(row), np.float32(np.int32(col))))
            xs[col], ys[col], zs[col] = times(ray, depths[col])
        for col in range(len(depths)):
            facing[col] = cosine if depths[col] > ZERO else ZERO


@inner
def _sample_bodies(
    lens: Lens,
    bodies: Bodies,
    paint: Paint,
    views: View,
    frame: int,
    light: Axes,
    canvas: Canvas,
    receivers: Receivers,
    albedo: np.ndarray,
) -> None:
    points = receivers.points
    for row in range(canvas.depth.shape[0]):
        for col in range(canvas.depth.shape[1]):
            body = canvas.label[row, col]
            if body < 0:
                continue
            sample, depth, face = (
                row * canvas.depth.shape[1] + col,
                canvas.depth[row, col],
                canvas.face[row, col],
            )
            ray, pose = ray_through(lens, np.float32(row), np.float32(col)), views.pose[frame, body]
            point, normal = surface_at(bodies, body, face, pose, views.scale[frame, body], ray, depth)
            color = albedo_at(bodies, paint, body, face, point, row_of(views.color[frame], body))
            albedo[sample, 0], albedo[sample, 1], albedo[sample, 2] = color

            lift = LIFT * depth + LIFT_BY_ORIGIN * (abs(pose[0, 3]) + abs(pose[1, 3]) + abs(pose[2, 3]))
            lifted = unrotate(light, along(times(ray, depth), normal, lift))
            points[0, sample], points[1, sample], points[2, sample] = lifted
            receivers.cosines[sample] = xp.maximum(dot(normal, light[2]), ZERO)


@inner
def _resolve(
    lens: Lens,
    views: View,
    frame: int,
    textures: Textures,
    floor_cosine: Value,
    canvas: Canvas,
    cosines: np.ndarray,
    albedo: np.ndarray,
    top: int,
    rgb: np.ndarray,
) -> None:
    """Make each pixel the mean of its samples."""
    width, world, light = canvas.depth.shape[1], placement(views.world[frame]), light_of(views, frame)
    n = 3 * width // rgb.shape[1]
    middle, share = np.float32((n - 1) / 2), np.float32(1 / n**2)
    floor = textures.floor[_own(textures.floor, frame)]
    mapping = textures.floor_mapping[_own(textures.floor_mapping, frame)]
    background = textures.background[_own(textures.background, frame)]
    for row in range(canvas.depth.shape[0] // n):
        backgrounds, pixels = background[_own(background, top + row)], rgb[top + row]
        for col in range(width // n):
            color, sunlit, on_floor, empty = (ZERO, ZERO, ZERO), 0, 0, 0
            for i in range(n):
                for j in range(n):
                    at = np.uint64(row * n + i), np.uint64(col * n + j)
                    sample: Value = at[0] * np.uint64(width) + at[1]
                    if canvas.label[at] >= 0:
                        color = along(color, _lit(row_of(albedo, sample), cosines[sample], light), ONE)
                    else:
                        sunlit += cosines[sample] > ZERO
                        on_floor += canvas.depth[at] > ZERO
                        empty += canvas.depth[at] == ZERO
            if on_floor:
                ray = ray_through(lens, np.float32(row * n) + middle, np.float32(col * n) + middle)
                seen = _floor_albedo(lens, np.float32(n), world, ray, floor, textures, mapping)
                color = along(color, _lit(seen, floor_cosine, light), np.float32(sunlit))
                if sunlit < on_floor:
                    color = along(color, _lit(seen, ZERO, light), np.float32(on_floor - sunlit))
            if empty:
                color = along(color, row_of(backgrounds, _own(backgrounds, col)), np.float32(empty) / WHITE)
            store(pixels, col, times(color, share))


@inlined
def _floor_albedo(
    lens: Lens,
    n: Value,
    world: tuple,
    ray: Vector,
    texels: np.ndarray,
    textures: Textures,
    mapping: np.ndarray,
) -> Vector:
    """Its mean over a pixel, which is `n` samples wide. One that the horizon crosses takes the farthest floor."""
    axes, origin = world
    ray = unrotate(axes, ray)
    inverse = ONE / xp.where(abs(ray[2]) < TINY, TINY, ray[2])
    depth = -origin[2] * inverse
    depth = depth if ZERO < depth < lens.far else lens.far
    point = along(origin, ray, depth)
    if textures.floor_height == 0:
        grey = floor_grey(xp, point, floor_blur(xp, depth, ray[2], lens.fy / n))
        return grey, grey, grey
    # If the ray changes by d, the point moves by depth × (d − ray × d.z / ray.z).
    right, down = unrotate(axes, (n / lens.fx, ZERO, ZERO)), unrotate(axes, (ZERO, n / lens.fy, ZERO))
    to_right = _mapped(mapping, times(along(right, ray, -right[2] * inverse), depth))
    to_below = _mapped(mapping, times(along(down, ray, -down[2] * inverse), depth))
    return anisotropic(
        texels, textures.floor_height, textures.floor_width, _mapped(mapping, point), to_right, to_below
    )


@inlined
def _mapped(mapping: np.ndarray, a: Vector) -> tuple[Value, Value]:
    return mapping[0, 0] * a[0] + mapping[0, 1] * a[1], mapping[1, 0] * a[0] + mapping[1, 1] * a[1]


@inlined
def _lit(albedo: Vector, cosine: Value, light: tuple) -> Vector:
    return lit(xp, albedo, (ZERO, ZERO, cosine), (ZERO, ZERO, ONE), light[1], light[2])


@inlined
def _own(array: np.ndarray, index: int) -> int:
    """That index, or 0 if the array has one row for all."""
    return min(index, len(array) - 1)
