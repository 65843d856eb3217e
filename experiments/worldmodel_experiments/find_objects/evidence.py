"""How much likelier a frame is with an object at a pose than with unknown clutter there, and the pose's prior.

All are logarithms of ratios. Neighbouring pixels share their errors, so a patch of them counts as one.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .drawing import draw
from .geometry import Cloud, dot, moved, unit
from .models import SPACING, Model
from .observations import Observation, hue

PATCH = 0.1  # of the diameter, on a side
MESH_ERROR = 0.012  # of the diameter
NORMAL_ERROR = 0.4  # radians
HUE_ERROR = 0.05

# Ratios for a patch in which the sensor saw:
MATCH = 4.0  # the object's surface
HIDDEN = 0.8  # something in front of it
MISSING = 0.9  # nothing
CONFLICT = 0.08  # what is behind it, or a table that it would have to be under

# And for a patch's length of the border of what matches, where the surface that was seen:
ENDS = 1.6  # ends with the object's outline
CARRIES_ON = 0.03  # carries on smoothly, as if the object were only a part of something else

# Prior odds of a pose, against one that leans or lies on other things:
RESTING = 50.0
FLOATING = 0.05
SUNKEN = 0.005


class Comparison(NamedTuple):
    """The log ratio for each pose, and (poses, pixels) how much of it each pixel of the whole image gave."""

    log_ratio: np.ndarray
    support: sparse.csr_array
    stride: int  # between the pixels that were compared


def glance(model: Model, poses: np.ndarray, seen: Observation, points: int, slack: float) -> np.ndarray:
    """A quick log ratio, from a few of the mesh's points, which may be off by `slack` diameters."""
    mesh, poses = model.sparse.take(slice(points)), poses.astype(np.float32)
    there, normals = moved(poses, mesh.points), mesh.normals @ poses[:, :3, :3].mT
    facing = -dot(normals, unit(there))
    which, point = np.nonzero(facing > 0.15)
    expected = Cloud(there[which, point], normals[which, point], mesh.colors[point])
    rows, columns, inside = seen.project(expected.points)
    ratios, _ = _log_ratios(model, expected, seen, (rows, columns), slack)
    patches = facing[which, point] * (SPACING / PATCH) ** 2 * len(model.sparse.points) / len(mesh.points)
    return np.bincount(which, patches * np.where(inside, ratios, np.log(HIDDEN)), len(poses))


def compare(model: Model, poses: np.ndarray, whole: Observation, detail: int, slack: float) -> Comparison:
    """Render each pose in a window, about `detail` pixels across, and compare its pixels and its outline."""
    centers = moved(poses, model.center[None])[:, 0]
    distances = np.maximum(centers[:, 2], 2 * model.radius)
    span = whole.camera.fx * model.diameter / np.median(distances)
    stride = max(1, round(span / detail))
    seen = whole.every(stride)
    camera = seen.camera
    across = min(int(2.3 * model.radius * camera.fx / distances.min()) + 4, 4 * detail)
    window = min(across, camera.height), min(across, camera.width)
    corners = np.column_stack(seen.project(centers)[:2]) - np.array(window) // 2
    corners = corners.clip(0, np.subtract((camera.height, camera.width), window))

    (which, rows, columns), expected = draw(model.body, camera, poses, window, corners)
    ratios, matches = _log_ratios(model, expected, seen, (rows, columns), slack)
    side = expected.points[:, 2] / camera.fx / (PATCH * model.diameter)  # of a pixel, in patches
    ratios *= side**2

    step = math.ceil(max(0.025 * span, 2) / stride)  # far enough to clear a ragged edge
    covered, matched = np.zeros((2, len(poses), window[0] + 4 * step, window[1] + 4 * step), bool)
    y, x = rows - corners[which, 0] + 2 * step, columns - corners[which, 1] + 2 * step
    covered[which, y, x], matched[which, y, x] = True, matches
    for down, right in step * np.array([(0, 1), (0, -1), (1, 0), (-1, 0)]):
        beside, beyond = (which, y + down, x + right), (which, y + 2 * down, x + 2 * right)
        (rim,) = np.nonzero(matches & ~matched[beside] & ~matched[beyond])
        carries_on, ends = _past(model, seen, rows[rim], columns[rim], 2 * down, 2 * right)
        ends &= ~covered[beside][rim]
        ratios[rim] += (carries_on * np.log(CARRIES_ON) + ends * np.log(ENDS)) * side[rim] / step

    pixels = (rows * whole.camera.width + columns) * stride
    gains = np.maximum(ratios[matches], 1e-9), (which[matches], pixels[matches])
    support = sparse.csr_array(gains, (len(poses), whole.depth.size))
    return Comparison(np.bincount(which, ratios, len(poses)), support, stride)


def log_prior(model: Model, poses: np.ndarray, seen: Observation) -> np.ndarray:
    """Favours resting on a plane, and then resting on anything. With no plane, all poses are alike."""
    odds = np.zeros(len(poses)) if len(seen.planes) else np.ones(len(poses))
    slack, sunken = SPACING * model.diameter, np.zeros(len(poses), bool)
    for plane in seen.planes:
        ups = plane[:3] @ poses[:, :3, :3]
        heights = ups @ model.sparse.points.T + (poses[:, :3, 3] @ plane[:3] + plane[3])[:, None]
        lowest = heights.min(axis=1)
        tilt = np.arccos((ups @ model.resting.T).max(axis=1).clip(-1, 1))
        resting = np.exp(-0.5 * ((lowest / slack) ** 2 + (tilt / 0.15) ** 2))
        # Something may hold it up, unless the camera sees through the space just under all its low points.
        under = moved(poses, model.sparse.points[:100]) - 1.5 * slack * plane[:3]
        blocked = seen.depth[seen.project(under)[:2]] < under[..., 2] + slack
        held = (blocked & (heights[:, :100] < lowest[:, None] + 2 * slack)).any(axis=1) | (lowest < slack)
        odds = np.maximum(odds, RESTING * resting + np.where(held, 1, FLOATING))
        sunken |= (lowest < -1.5 * slack) & (heights.max(axis=1) > 0)
    return np.log(odds * np.where(sunken, SUNKEN, 1))


def _log_ratios(
    model: Model, expected: Cloud, seen: Observation, pixels: tuple[np.ndarray, np.ndarray], slack: float
) -> tuple[np.ndarray, np.ndarray]:
    """For each point that is expected at one of `pixels`: its log ratio, and whether it is there."""
    depth, background = seen.depth[pixels], seen.background[pixels]
    # Across the surface, not along the ray, which would be unfair to slopes.
    slant = np.maximum(-dot(expected.normals, unit(expected.points)), 0.4)
    gap = (depth - expected.points[:, 2]) * slant / _deviation(model, seen, expected.points[:, 2], slack)
    turn = (1 - dot(expected.normals, seen.normals[pixels])) / NORMAL_ERROR**2
    near = np.exp(-0.5 * np.minimum(gap**2, 100))
    match = MATCH * near * (0.15 + 0.85 * np.exp(-turn))
    if model.colored and seen.commonness is not None:
        miss = (hue(expected.colors) - hue(seen.colors[pixels])) / HUE_ERROR
        alike = np.exp(-0.5 * dot(miss, miss)) / (2 * np.pi * HUE_ERROR**2) / seen.commonness[pixels]
        match *= np.minimum(0.3 + 0.7 * alike, 2)
    # A plane explains its own pixels as well as the object could.
    ratios = np.where(background, near, match) + np.where((gap < 0) & ~background, HIDDEN * (1 - near), 0)
    matches = (abs(gap) < 2) & (depth > 0) & ~background
    return np.log(np.where(depth > 0, ratios + CONFLICT, MISSING)), matches


def _past(
    model: Model, seen: Observation, rows: np.ndarray, columns: np.ndarray, down: int, right: int
) -> tuple[np.ndarray, np.ndarray]:
    """Whether the surface at each pixel carries on to another so far from it, and whether it ends before that."""
    here = rows, columns
    there = (rows + down).clip(0, seen.camera.height - 1), (columns + right).clip(0, seen.camera.width - 1)
    inside = (there[0] == rows + down) & (there[1] == columns + right)
    chord, depth = seen.points[there] - seen.points[here], seen.depth[here]
    deviation, width = _deviation(model, seen, depth, MESH_ERROR), abs(down + right) * depth / seen.camera.fx
    close = dot(chord, chord) < (2.5 * width) ** 2
    level = abs(dot(chord, unit(seen.normals[here] + seen.normals[there]))) < 1.5 * deviation
    convex = dot(unit(chord), seen.normals[there] - seen.normals[here]) > -0.3
    carries_on = inside & close & level & convex & ~seen.background[there]
    in_front = (chord[:, 2] < -3 * deviation) & (seen.depth[there] > 0) & ~seen.background[there]
    return carries_on, inside & ~carries_on & ~in_front


def _deviation(model: Model, seen: Observation, depth: np.ndarray, slack: float) -> np.ndarray:
    return np.sqrt((slack * model.diameter) ** 2 + (1.5 * seen.noise * depth**2) ** 2)
