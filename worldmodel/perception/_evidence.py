"""How much likelier a frame is with bodies where they were drawn than with unknown things there.

Each body's image is cut into patches, about 40 of them whatever its distance, because the errors of its mesh and of
the sensor are shared across a patch. The sum S of the patches' log ratios has three parts:

    surface    each patch's depth, normal and hue, against its being hidden, missing or seen through
    outline    whether the measured surface ends where the body does, or carries on as a part of something else.
               Its ends count up to BARE_OUTLINE more than the surface's sum, and no further
    contrast   how far the colours inside the outline are from those just outside, by Hellinger's distance

S is a composite likelihood, so its magnitude must be adjusted, as in Ribatet, Cooley and Davison (2012), "Bayesian
inference from composite likelihoods". The log ratio is r g(S), where g is piecewise linear:

    slight   for a fit that a pose at random may have
    steep    from there to a fair fit, which hardly any pose has
    SLOPE    beyond, since clutter holds things that look much alike

The factor r is below 1 where the sensor's blur is wider than a patch. It also is for a body of few pixels, which a
calibration that is off by part of a pixel moves alike in every frame. The weights and g were fitted to whether poses in
simulated clutter were correct, and r to the coverage of intervals.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numba
import numpy as np

from worldmodel_renderers._numba import entry_points, in_parallel

from . import _features
from ._features import COLOR_LEVELS, OPTIONS, Features, hue, inline, normal_at

SLOPE, KNOTS, LEVELS = 0.4, (0.0, 10.0, 27.0), (0.0, 1.0, 19.0)
PATCH, MESH_ERROR = 0.1, 0.012  # of a body's size
FINEST_PATCH = 2.4  # pixels
BLUR_ERROR = 0.2  # of the blur's width, by which it flattens a curved surface
NORMAL_ERROR, HUE_ERROR = 0.4, 0.05
PLANE_SIZE = 1.4  # of a body's size, above which a plane cannot be a part of it
MISALIGNMENT = 0.008  # radians, between colour and depth
FLOOR_PATCHES, FLOOR_SAMPLES, FLOOR_ERROR = 30, 150, 0.004

# Ratios for a patch in which the sensor saw the body's surface, something in front of it, and what is behind it.
MATCH, HIDDEN, CONFLICT, CONFLICT_AT_EDGE = 2.3, 0.8, 0.08, 0.25

# What is added up for each body, and its weight in S.
SURFACE, ENDS, CARRIES_ON, CONTRAST, RESOLUTION = range(5)
WEIGHTS = np.array([1.0, 1.8, -2.5, 0.8, 0.0])

BARE_OUTLINE = 12.0  # the most by which ENDS may exceed SURFACE, since any lump of about the right size ends
USUAL_CONTRAST = 0.4  # of a wrong pose that fits the depth
MOST_SAMPLES, COLOR_SAMPLES = 2048, 256
NO_RGB = np.zeros((0, 0, 0, 3), np.uint8)

_kernel = entry_points([Path(__file__), Path(_features.__file__)], OPTIONS)


def tally(
    seen: Features,
    depth: np.ndarray,
    labels: np.ndarray,
    rgb: np.ndarray,
    sizes: np.ndarray,
    colored: np.ndarray,
    corners: np.ndarray | None = None,
    stride: int = 1,
) -> np.ndarray:
    """(images, bodies + 1, 5): the sums for each body of each predicted image, and then for the floor.

    Args:
        rgb: It is used for the bodies that are `colored`, and may be `NO_RGB` if none is.
        sizes: (images, bodies) in metres.
        corners, stride: Pixel (i, j) of an image is compared with the frame's pixel ((i, j) + corner) × stride.
    """
    sums = np.zeros((len(depth), len(colored) + 1, len(WEIGHTS)))
    corners = np.zeros((len(depth), 2), np.int32) if corners is None else corners
    # numba would compile anew for arrays that are writable.
    images = [
        np.broadcast_to(np.ascontiguousarray(each), each.shape) for each in (depth, labels, rgb, corners)
    ]
    bodies = np.array(sizes, float, order="C"), np.array(colored, bool)

    def work(runs: Iterator[slice]) -> None:
        for run in runs:
            _tally(seen, *images, stride, *bodies, run.start, min(run.stop, len(depth)), sums)

    in_parallel(work, len(depth), least=12)
    return sums


def log_ratios(sums: np.ndarray) -> np.ndarray:
    """For each image, from its `tally`."""
    bodies = sums[:, :-1]
    unsupported = np.maximum(bodies[..., ENDS] - bodies[..., SURFACE].clip(0) - BARE_OUTLINE, 0)
    scores = bodies @ WEIGHTS - WEIGHTS[ENDS] * unsupported
    each = np.interp(scores, KNOTS, LEVELS) + SLOPE * (scores - scores.clip(KNOTS[0], KNOTS[-1]))
    total: np.ndarray = (bodies[..., RESOLUTION] * each).sum(axis=1) + SLOPE * sums[:, -1, SURFACE]
    return total


@inline
def deviation(noise: float, size: float, blur: float) -> float:
    """Of the distance between a body's surface and its measured one. `blur` is in metres."""
    return math.sqrt(noise**2 + (MESH_ERROR * size) ** 2 + (BLUR_ERROR * blur) ** 2)


@_kernel
def _tally(
    seen: Features,
    depth: np.ndarray,
    labels: np.ndarray,
    rgb: np.ndarray,
    corners: np.ndarray,
    stride: int,
    sizes: np.ndarray,
    colored: np.ndarray,
    start: int,
    stop: int,
    sums: np.ndarray,
) -> None:
    samples, boxes = np.empty((2, MOST_SAMPLES, 2), np.int32), np.empty((len(colored), 6))
    for n in range(start, stop):
        _bound(depth[n], labels[n], boxes)
        for body in range(len(colored)):
            if boxes[body, 4]:
                is_colored = colored[body] and seen.hues.size > 0
                place = corners[n, 0], corners[n, 1], stride
                image = depth[n], labels[n], rgb, n if is_colored else -1
                _body(seen, image, place, body, sizes[n, body], boxes[body], samples, sums[n, body])
        if stride == 1 and depth.shape[1:] == seen.depth.shape:
            sums[n, -1, SURFACE] = _floor(seen, depth[n], labels[n])


@inline
def _bound(depth: np.ndarray, labels: np.ndarray, boxes: np.ndarray) -> None:
    """For each body: its first and last row and column, its pixels, and the sum of their depths."""
    boxes[:], boxes[:, 0], boxes[:, 2] = 0, labels.shape[0], labels.shape[1]
    for i in range(labels.shape[0]):
        common = np.int32(-1)
        for j in range(labels.shape[1]):  # most rows hold no body, and this loop is vectorised
            common &= labels[i, j]
        j = 0 if common >= 0 else labels.shape[1]
        while j < labels.shape[1]:
            body, first = labels[i, j], j
            while j < labels.shape[1] and labels[i, j] == body:
                j += 1
            if 0 <= body < len(boxes):
                boxes[body, 0], boxes[body, 1] = min(boxes[body, 0], i), i
                boxes[body, 2], boxes[body, 3] = min(boxes[body, 2], first), max(boxes[body, 3], j - 1)
                boxes[body, 4] += j - first
                boxes[body, 5] += (j - first) * depth[i, (first + j) // 2]


@numba.njit(**OPTIONS)
def _body(
    seen: Features,
    image: tuple[np.ndarray, np.ndarray, np.ndarray, int],
    place: tuple[int, int, int],
    body: int,
    size: float,
    box: np.ndarray,
    samples: np.ndarray,
    sums: np.ndarray,
) -> None:
    (depth, labels, rgb, n), (top, left, stride), (fx, fy, cx, cy) = image, place, seen.lens
    measured, noise, normals, planes, hues = seen.depth, seen.noise, seen.normals, seen.plane_size, seen.hues
    (height, width), (rows, columns) = measured.shape, depth.shape
    lens = fx / stride, fy / stride, cx / stride - left, cy / stride - top
    pixel = box[5] / box[4] / lens[0]  # in metres
    patch, blur = PATCH * size / pixel, seen.blur / stride  # in pixels, as are the rest
    step, lag = max(1, round(patch / 2.6)), max(1, round(seen.lag / stride))
    reach = round(max(2.0, 0.6 * patch, 1.5 * blur))  # far enough to clear a ragged or blurred edge
    surface = matched = ends = carries_on = 0.0
    inside = outside = 0

    for i in range(int(box[0]) + (-int(box[0]) - top) % step, int(box[1]) + 1, step):
        for j in range(int(box[2]) + (-int(box[2]) - left) % step, int(box[3]) + 1, step):
            row, column = (i + top) * stride, (j + left) * stride
            if labels[i, j] != body or not (0 <= row < height and 0 <= column < width):
                continue
            z = measured[row, column]
            if z == 0:
                surface += math.log(seen.hole_ratio)
                continue
            a, b, c, at_edge = normal_at(depth, i, j, lag, lens)
            u, v = (column - cx) / fx, (row - cy) / fy
            error = deviation(noise[row, column], size, blur * pixel)
            # Across the surface and not along the ray, which would be unfair to slopes.
            slant, behind = max(-(a * u + b * v + c), 0.4), z - depth[i, j]
            gap, on_plane = behind * slant / error, planes[row, column] > PLANE_SIZE * size
            near = math.exp(-0.5 * min(gap * gap, 50.0))
            ratio = CONFLICT_AT_EDGE if at_edge else CONFLICT
            if behind < 0:  # what hides it needs room, and a table cannot pass through it
                room = -behind / size - (0.5 if on_plane else 0.0)
                ratio += (HIDDEN + CONFLICT - ratio) * (1 - near) * min(max(4 * room, 0.0), 1.0)
            if on_plane or near < 1e-3:  # a plane explains its own pixels as well as the body could
                surface += math.log(ratio + near * (1 - ratio))
                continue
            cosine = a * normals[row, column, 0] + b * normals[row, column, 1] + c * normals[row, column, 2]
            spread = NORMAL_ERROR**2 * (1 + at_edge) + (noise[row, column] / (lag * pixel)) ** 2
            match = min(max(PATCH * size / error, 1.0), MATCH)
            match *= 0.15 + 0.85 * math.exp((cosine - 1) / spread)
            likeness = 1.0
            if n >= 0:
                red, blue = hue(rgb[n, i, j, 0] / 255, rgb[n, i, j, 1] / 255, rgb[n, i, j, 2] / 255)
                miss = ((red - hues[row, column, 0]) ** 2 + (blue - hues[row, column, 1]) ** 2) / HUE_ERROR**2
                alike = math.exp(-0.5 * min(miss, 50.0)) / (2 * math.pi * HUE_ERROR**2 * hues[row, column, 2])
                likeness = min(0.3 + 0.7 * alike, 2.0)
            surface += math.log(ratio + near * match * likeness)
            if abs(gap) > 2.5:
                continue
            matched += 1
            own_outline = math.sqrt(min(likeness, 1.0))  # in the wrong hue, it may be another thing's
            samples[0, inside, 0], samples[0, inside, 1] = row, column
            inside = min(inside + 1, MOST_SAMPLES - 1)

            for down, right in ((0, 1), (0, -1), (1, 0), (-1, 0)):
                y, x = i + down * step, j + right * step
                if not (0 <= y < rows and 0 <= x < columns):
                    continue
                if labels[y, x] == body:
                    there = measured[
                        min(max(y + top, 0) * stride, height - 1), min(max(x + left, 0) * stride, width - 1)
                    ]
                    if there == 0 or (there - depth[y, x]) * slant > -2.5 * error:
                        continue
                else:
                    for distance in (step + int(0.3 * patch), step + int(0.9 * patch)):
                        y, x = i + down * distance, j + right * distance
                        if 0 <= y < rows and 0 <= x < columns and labels[y, x] != body:
                            samples[1, outside, 0], samples[1, outside, 1] = (
                                (y + top) * stride,
                                (x + left) * stride,
                            )
                            outside = min(outside + 1, MOST_SAMPLES - 1)

                y, x = i + down * (reach + step // 2), j + right * (reach + step // 2)
                far_row, far_column = (y + top) * stride, (x + left) * stride
                if not (
                    0 <= y < rows and 0 <= x < columns and 0 <= far_row < height and 0 <= far_column < width
                ):
                    continue
                there, is_covered = measured[far_row, far_column], labels[y, x] == body
                if is_covered and (there - depth[y, x]) * slant > -2.5 * error:
                    continue
                if there == 0 or planes[far_row, far_column] > PLANE_SIZE * size:
                    ends += 0 if is_covered else own_outline
                    continue
                # It carries on if the chord to there is short, and lies in a surface that is level or convex.
                chord = (
                    there * (far_column - cx) / fx - z * u,
                    there * (far_row - cy) / fy - z * v,
                    1.0 * there - z,
                )
                length = rise = turn = 0.0
                for k in range(3):
                    length += chord[k] ** 2
                    rise += chord[k] * (normals[row, column, k] + normals[far_row, far_column, k]) / 2
                    turn += chord[k] * (normals[far_row, far_column, k] - normals[row, column, k])
                length = math.sqrt(length)
                if length < 2.5 * (reach + step) * pixel and abs(rise) < 1.5 * error and turn > -0.3 * length:
                    carries_on += 1
                elif there > z - 3 * error:
                    ends += 0 if is_covered else own_outline

    side = step / patch
    sums[SURFACE], sums[ENDS], sums[CARRIES_ON] = surface * side**2, ends * side, carries_on * side
    sums[RESOLUTION] = min(1.5 * patch / blur, (patch / FINEST_PATCH) ** 3, 1.0)
    if seen.colors.size and min(inside, outside) >= 8:
        shift = max(1, round(MISALIGNMENT * fx))
        sums[CONTRAST] = (
            matched * side**2 * (_contrast(seen.colors, samples, inside, outside, shift) - USUAL_CONTRAST)
        )


@inline
def _contrast(colors: np.ndarray, samples: np.ndarray, inside: int, outside: int, shift: int) -> float:
    """From 0 to 1, at the best of a few shifts of the colour image."""
    counts, best, (height, width) = np.empty((2, COLOR_LEVELS**3), np.float32), 0.0, colors.shape
    strides = 1 + inside // COLOR_SAMPLES, 1 + outside // COLOR_SAMPLES
    total = math.sqrt(math.ceil(inside / strides[0]) * math.ceil(outside / strides[1]))
    for down in range(-1, 2):
        for right in range(-1, 2):
            counts[:] = 0
            for side in range(2):
                for k in range(0, outside if side else inside, strides[side]):
                    row = min(max(samples[side, k, 0] + down * shift, 0), height - 1)
                    counts[
                        side, colors[row, min(max(samples[side, k, 1] + right * shift, 0), width - 1)]
                    ] += 1
            overlap = np.float32(0)
            for k in range(counts.shape[1]):
                overlap += np.sqrt(counts[0, k] * counts[1, k])
            best = max(best, 1 - float(overlap) / total - 0.02 * (down**2 + right**2))
    return best


@inline
def _floor(seen: Features, depth: np.ndarray, labels: np.ndarray) -> float:
    step, total = max(1, int(math.sqrt(depth.size / FLOOR_SAMPLES))), 0.0
    for i in range(step // 2, depth.shape[0], step):
        for j in range(step // 2, depth.shape[1], step):
            if labels[i, j] < 0 < depth[i, j] and seen.depth[i, j] > 0:
                gap = (seen.depth[i, j] - depth[i, j]) / (seen.noise[i, j] + FLOOR_ERROR * depth[i, j])
                total += math.log(
                    MATCH * math.exp(-0.5 * min(gap * gap, 50.0)) + CONFLICT + HIDDEN * (gap < -2)
                )
    return total * FLOOR_PATCHES * step**2 / depth.size
