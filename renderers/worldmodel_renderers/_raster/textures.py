"""Texture filtering: bilinear for meshes, and trilinear and anisotropic for the floor, which recedes to the horizon.

The floor's filter is that of OpenGL's EXT_texture_filter_anisotropic. A pixel covers an ellipse of the texture, whose
axes are `major` and `minor` texels long. It averages n = min(⌈major / minor⌉, 4) taps along the major axis, each from
the two levels of a mipmap (Williams, 1983) whose texels are nearest to major / n wide.
"""

import numpy as np
from jaxtyping import UInt8

from .._formulas import HALF, ONE, TWO, ZERO, Value, Vector, along, times
from .compiler import color_kernel, inlined, inner, xp
from .frames import row_of

WHITE, MOST_TAPS = np.float32(255), np.float32(4)


def mipmaps(images: UInt8[np.ndarray, "images height width 3"]) -> UInt8[np.ndarray, "images texels 3"]:
    """Each image's texels, followed by those of copies that halve in size until one texel is left."""
    count, height, width, _ = images.shape
    levels = range(max(height, width).bit_length())
    texels = np.empty((count, sum(max(height >> n, 1) * max(width >> n, 1) for n in levels), 3), np.uint8)
    texels[:, : height * width] = images.reshape(count, height * width, 3)
    _fill_levels(texels, height, width)
    return texels


@color_kernel
def _fill_levels(texels: np.ndarray, height: int, width: int) -> None:
    for image in range(len(texels)):
        level = 0, height, width
        while level[1] * level[2] > 1:
            (source, rows, cols), level = level, _coarser(level)
            for row in range(level[1]):
                top, bottom = 2 * row, rows if row + 1 == level[1] else 2 * row + 2
                for col in range(level[2]):
                    left, right = 2 * col, cols if col + 1 == level[2] else 2 * col + 2
                    share = ONE / np.float32((bottom - top) * (right - left))
                    for channel in range(3):
                        total = 0
                        for i in range(top, bottom):
                            for j in range(left, right):
                                total += texels[image, source + i * cols + j, channel]
                        texels[image, level[0] + row * level[2] + col, channel] = np.rint(total * share)


@inlined
def _coarser(level: tuple[int, int, int]) -> tuple[int, int, int]:
    """A level is its first texel, its height and its width."""
    first, height, width = level
    return first + height * width, max(height // 2, 1), max(width // 2, 1)


@inlined
def bilinear(texels: np.ndarray, level: tuple[int, int, int], u: Value, v: Value) -> Vector:
    """The colour, from 0 to 1, of an image that repeats. (0, 0) is its bottom left, and (1, 1) its top right."""
    first, height, width = level
    x, y = u * np.float32(width) - HALF, (ONE - v) * np.float32(height) - HALF
    left, top, blend = np.floor(x), np.floor(y), (ZERO, ZERO, ZERO)
    row, col = int(top) % height, int(left) % width
    rows, cols = (row, row + 1 if row + 1 < height else 0), (col, col + 1 if col + 1 < width else 0)
    for down in range(2):
        for across in range(2):
            texel: Value = np.uint64(first + rows[down] * width + cols[across])
            weight = (x - left if across else ONE - x + left) * (y - top if down else ONE - y + top)
            blend = along(blend, row_of(texels, texel), weight / WHITE)
    return blend


@inner
def anisotropic(texels: np.ndarray, height: int, width: int, at: tuple, across: tuple, down: tuple) -> Vector:
    """The mean colour of a mipmap over a pixel, given its u and v, and their changes to the next column and row."""
    one, other = _length(across, height, width), _length(down, height, width)
    major, axis = xp.maximum(one, other), across if one > other else down
    taps = xp.minimum(np.ceil(major / xp.maximum(xp.minimum(one, other), ONE)), MOST_TAPS)
    taps = xp.maximum(taps, ONE)
    level, size = (0, height, width), major / taps
    while size >= TWO and level[1] * level[2] > 1:
        level, size = _coarser(level), size * HALF
    if level[1] * level[2] == 1:
        return along((ZERO, ZERO, ZERO), row_of(texels, level[0]), ONE / WHITE)

    color, blur = (ZERO, ZERO, ZERO), xp.maximum(size - ONE, ZERO)
    for tap in range(int(taps)):
        shift = (np.float32(tap) + HALF) / taps - HALF
        u, v = at[0] + shift * axis[0], at[1] + shift * axis[1]
        color = along(color, bilinear(texels, level, u, v), ONE - blur)
        if blur > ZERO:
            color = along(color, bilinear(texels, _coarser(level), u, v), blur)
    return times(color, ONE / taps)


@inlined
def _length(change: tuple, height: int, width: int) -> Value:
    x, y = change[0] * np.float32(width), change[1] * np.float32(height)
    return np.sqrt(x * x + y * y)
