"""First guesses at a pose, by matching coarse pictures of the body everywhere in the frame.

A template is the body seen from one direction, on a grid of cells about a point of its surface. Each of its entries
expects one thing of one cell: the body's surface at some depth, or that this surface has ended. The frame is cut into
the same cells about each of many anchor pixels, in metres, so no search over scale is needed.

What each kind of entry would score at each anchor is tabulated first, so a template's score is a sum of table rows, as
in Hinterstoisser et al. (2012), "Gradient response maps for real-time detection of textureless objects". Unlike voting
by pairs of normals, this works for a sensor that blurs a small body to a lump, because it uses the outline.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from worldmodel_renderers._numba import entry_points, in_parallel

from ._evidence import PLANE_SIZE
from ._features import OPTIONS, Features
from ._shapes import directions
from ._targets import Target, matrices

DIRECTIONS, SPINS = 200, 24  # about 15° apart
PIVOTS = 3  # templates for each view, about different points, as some may be hidden
CELL, DISTANCE = 0.07, 5.0  # diameters
HALF, LEVELS = 15, 8  # cells from the anchor, across and in depth
SIDE, DEEP = 2 * HALF + 1, 2 * LEVELS + 1
ON, BESIDE, BEYOND = range(3)  # an entry's cell is on the body, next to it, or two cells away
ENTRIES = {ON: 40, BESIDE: 12, BEYOND: 20}
SMALLEST = 12  # pixels across
ANCHOR_SPACING, MOST_ANCHORS = 0.09, 6000
BLOCK, GROUPS = 64, 8  # anchors that are matched at once, and templates that are kept for each
HOLE = 1e3

_kernel = entry_points([Path(__file__)], OPTIONS)


class Templates(NamedTuple):
    """
    Attributes:
        rotations: From the body's frame to one whose z is the line of sight.
        pivots: The point of the body that lies at the anchor.
        entries: Each is a flat index into (kind, row, column, level).
        weights: A small outline fits more things by chance, so it counts for less.
    """

    rotations: np.ndarray
    pivots: np.ndarray
    entries: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, target: Target) -> Self:
        spins = Rotation.from_rotvec(np.outer(np.arange(SPINS) * 2 * np.pi / SPINS, (0, 0, 1))).as_matrix()
        turns = (spins[None] @ _facing(directions(DIRECTIONS)).mT[:, None]).reshape(-1, 3, 3)
        half, cell, distance, rng = (
            11,
            CELL * target.diameter,
            DISTANCE * target.diameter,
            np.random.default_rng(0),
        )
        lens = DISTANCE / CELL, DISTANCE / CELL, float(half), float(half)
        poses = matrices(turns, np.array([0, 0, distance]))
        depth = target.draw(poses, lens, 2 * half + 1, ("depth",), rough=True)["depth"]
        shows = depth.any(axis=(1, 2))
        turns, depth = turns[shows], np.where(depth > 0, depth, np.inf)[shows]
        beside, beyond = (ndimage.minimum_filter(depth, (1, width, width)) for width in (3, 5))
        on, near, far = (np.isfinite(each) for each in (depth, beside, beyond))

        def pick(allowed: np.ndarray, count: int, preference: np.ndarray | int = 0) -> tuple[np.ndarray, ...]:
            """For each view, so many cells at random. They repeat if there are too few."""
            keys = np.where(allowed, rng.random(allowed.shape, np.float32) + preference, -9).reshape(
                len(turns), -1
            )
            ranks = np.arange(count) % allowed.sum(axis=(1, 2)).clip(1)[:, None]
            cells = np.take_along_axis(np.argsort(-keys, axis=1), ranks, axis=1)
            return np.arange(len(turns))[:, None], *np.divmod(cells, 2 * half + 1)

        off_center = np.hypot(*np.mgrid[-half : half + 1, -half : half + 1]) > 0.3 / CELL
        pivot = pick(on, PIVOTS, ndimage.minimum_filter(on, (1, 3, 3)) / 2 - off_center)
        entries = []
        for kind, allowed, depths in (
            (ON, on, depth),
            (BESIDE, near & ~on, beside),
            (BEYOND, far & ~near, beyond),
        ):
            at = pick(allowed, ENTRIES[kind])
            offsets = (at[1], pivot[1]), (at[2], pivot[2]), (depths[at] / cell, depth[pivot] / cell)
            row, column, level = (np.rint(each[:, None] - origin[..., None]) for each, origin in offsets)
            index = kind, row + HALF, column + HALF, level.clip(-LEVELS, LEVELS) + LEVELS
            entries.append(
                np.ravel_multi_index(tuple(map(np.intp, index)), (3, SIDE, SIDE, DEEP), mode="clip")
            )

        rays = (
            np.stack([pivot[2] - half, pivot[1] - half, np.full(pivot[1].shape, lens[0])], axis=-1) / lens[0]
        )
        pivots = (rays * depth[pivot][..., None] - (0, 0, distance)) @ turns
        areas = on.sum(axis=(1, 2))
        return cls(
            turns.repeat(PIVOTS, axis=0),
            pivots.reshape(-1, 3),
            np.concatenate(entries, axis=-1).reshape(len(turns) * PIVOTS, -1).astype(np.int32),
            ((areas / areas.max()) ** 0.15).repeat(PIVOTS).astype(np.float32),
        )

    def near(self, poses: np.ndarray, angle: float) -> "Templates":
        """Those within an angle of how the body looks at one of these poses."""
        views = _facing(poses[:, :3, 3]).mT @ poses[:, :3, :3]
        traces = self.rotations[::PIVOTS].reshape(-1, 9) @ views.reshape(-1, 9).T
        kept = np.flatnonzero((traces.max(axis=1) > 1 + 2 * math.cos(angle)).repeat(PIVOTS))
        return Templates(*(field[kept] for field in self))

    def match(self, target: Target, seen: Features, anchors: np.ndarray, count: int) -> np.ndarray:
        """The poses of the best matches, best first."""
        if not len(anchors) or not len(self.entries):
            return np.zeros((0, 4, 4))
        frames, is_used = _facing(anchors), np.zeros(3 * SIDE * SIDE * DEEP, bool)
        is_used[self.entries] = True
        used, rows = np.flatnonzero(is_used), (np.cumsum(is_used, dtype=np.uint32) - 1)[self.entries]
        scores, best = (
            np.zeros((len(anchors), GROUPS), np.float32),
            np.zeros((len(anchors), GROUPS), np.int32),
        )
        sizes = CELL * target.diameter, PLANE_SIZE * target.size

        def work(runs: Iterator[slice]) -> None:
            for run in runs:
                at = slice(run.start * BLOCK, run.stop * BLOCK)
                _match(seen, anchors[at], frames[at], *sizes, used, rows, self.weights, scores[at], best[at])

        in_parallel(work, -(-len(anchors) // BLOCK), least=1)
        order = np.argsort(-scores, axis=None, kind="stable")[: min(count, np.count_nonzero(scores))]
        anchor, template = order // GROUPS, best.ravel()[order]
        rotations = frames[anchor] @ self.rotations[template]
        return matrices(rotations, anchors[anchor] - (rotations @ self.pivots[template, :, None])[..., 0])


def anchors_in(
    seen: Features, target: Target, around: np.ndarray | None = None, reach: float = 0
) -> np.ndarray:
    """Measured points that could be on the body, evenly spaced. With `around`, only those within `reach` of it."""
    farthest, spacing = seen.lens[0] * target.diameter / SMALLEST, ANCHOR_SPACING * target.diameter
    center = np.zeros(3) if around is None else np.array(around, float)
    while True:
        points = _anchors(seen, farthest, spacing, PLANE_SIZE * target.size, center, reach if reach else 1e9)
        if len(points) <= MOST_ANCHORS:
            return points
        spacing *= 1.15


def _facing(points: np.ndarray) -> np.ndarray:
    """The smallest rotations that turn z towards each point."""
    x, y, z = (points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-9)).T
    return Rotation.from_quat(np.column_stack([-y, x, 0 * x, 1 + 1e-9 + z])).as_matrix()


@_kernel
def _anchors(
    seen: Features, farthest: float, spacing: float, plane: float, center: np.ndarray, reach: float
) -> np.ndarray:
    (fx, fy, cx, cy), depth, count = seen.lens, seen.depth, 0
    points = np.empty((MOST_ANCHORS + 1, 3))
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            z = depth[row, column]
            if not 0 < z < farthest or abs(z - center[2]) > reach or count > MOST_ANCHORS:
                continue
            x, y = z * (column - cx) / fx, z * (row - cy) / fy
            if (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2 > reach**2:
                continue
            step = max(1, round(spacing * fx / z))
            if row % step == 0 == column % step and seen.plane_size[row, column] < plane:
                points[count, 0], points[count, 1], points[count, 2] = x, y, z
                count += seen.noise[row, column] < 1.5 * spacing
    return points[:count]


@_kernel
def _match(
    seen: Features,
    anchors: np.ndarray,
    frames: np.ndarray,
    cell: float,
    plane: float,
    used: np.ndarray,
    rows: np.ndarray,
    weights: np.ndarray,
    scores: np.ndarray,
    best: np.ndarray,
) -> None:
    (fx, fy, cx, cy), depth, hues, (height, width) = seen.lens, seen.depth, seen.hues, seen.depth.shape
    levels, alike = np.zeros((SIDE**2, BLOCK), np.float32), np.zeros((SIDE**2, BLOCK), np.float32)
    table, total = np.empty((len(used), BLOCK), np.int8), np.empty(BLOCK, np.int16)
    highest, winner = np.empty((GROUPS, BLOCK), np.float32), np.empty((GROUPS, BLOCK), np.int32)
    is_used = np.zeros(SIDE**2, np.bool_)
    for entry in used:
        is_used[entry // DEEP % SIDE**2] = True

    for start in range(0, len(anchors), BLOCK):
        count = min(BLOCK, len(anchors) - start)
        # For each cell: how many cells behind the anchor it is, and how like it in hue, or -1 on a plane.
        for a in range(count):
            x, y, z, axes = (
                anchors[start + a, 0],
                anchors[start + a, 1],
                anchors[start + a, 2],
                frames[start + a],
            )
            own_row, own_column = round(y / z * fy + cy), round(x / z * fx + cx)
            distance = math.sqrt(x * x + y * y + z * z) / cell
            for k in range(SIDE**2):
                if not is_used[k]:
                    continue
                v, u = (k // SIDE - HALF) * cell, (k % SIDE - HALF) * cell
                inverse = 1 / max(z + axes[2, 0] * u + axes[2, 1] * v, 1e-6)
                row = int((y + axes[1, 0] * u + axes[1, 1] * v) * inverse * fy + cy + 0.5)
                column = int((x + axes[0, 0] * u + axes[0, 1] * v) * inverse * fx + cx + 0.5)
                levels[k, a], alike[k, a] = HOLE, 0.5
                if 0 <= row < height and 0 <= column < width and depth[row, column] > 0:
                    levels[k, a] = min((depth[row, column] * inverse - 1) * distance, HOLE / 2)
                    if seen.plane_size[row, column] > plane:
                        alike[k, a] = -1
                    elif hues.size:
                        red = hues[row, column, 0] - hues[own_row, own_column, 0]
                        blue = hues[row, column, 1] - hues[own_row, own_column, 1]
                        alike[k, a] = 1 / (1 + (red * red + blue * blue) / 0.04**2)

        for r in range(len(used)):
            kind, k, level = used[r] // (DEEP * SIDE**2), used[r] // DEEP % SIDE**2, used[r] % DEEP - LEVELS
            for a in range(BLOCK):
                gap, like = levels[k, a] - np.float32(level), alike[k, a]
                is_same = (abs(gap) < np.float32(1.7)) & (like >= 0)
                if kind == ON:
                    other = np.float32(0 if gap > 0.9 * HOLE else -1 if (gap < -3) & (like >= 0) else -3)
                    score = (
                        np.float32(8) - np.float32(6) * abs(gap) + np.float32(4) * like if is_same else other
                    )
                elif kind == BESIDE:
                    score = np.float32(3) - np.float32(8) * like if is_same else np.float32(3)
                else:
                    score = np.float32(-5) - np.float32(7) * like if is_same else np.float32(5 * (gap > -1.7))
                table[r, a] = np.int8(score)

        highest[:], winner[:] = 0, 0
        for t in range(len(rows)):
            total[:] = 0
            for e in range(0, rows.shape[1], 4):
                p, q, r, s = rows[t, e], rows[t, e + 1], rows[t, e + 2], rows[t, e + 3]
                for a in range(BLOCK):
                    total[a] += table[p, a] + table[q, a] + table[r, a] + table[s, a]
            group = t * GROUPS // len(rows)
            for a in range(BLOCK):
                score = weights[t] * np.float32(total[a])
                winner[group, a] = np.int32(t) if score > highest[group, a] else winner[group, a]
                highest[group, a] = max(score, highest[group, a])
        for a in range(count):
            for group in range(GROUPS):
                scores[start + a, group], best[start + a, group] = highest[group, a], winner[group, a]
