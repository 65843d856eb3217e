"""The geometry of a particle's vector: what each coordinate is, and which are worth moving together."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from .._sites import Layout

SEEDS = 2**24  # float32 holds every whole number below this

# A site with a longer first axis is not split into its items.
MAX_ITEMS = 32


class Block(NamedTuple):
    """Coordinates to move together: of the static vector, and of the vector of a step."""

    name: str
    static: np.ndarray
    step: np.ndarray


class Space:
    """The static vector, followed by `rows` vectors of steps. Each ends in a seed.

    A difference between two points has the same length as a point. In the place of a quaternion it holds 0 and then
    a rotation vector in the body's own frame, where the turn between two symmetric poses is always the same.

    Attributes:
        real, discrete: Masks of the coordinates that may move.
        rotations: (rotations, 4) indices.
        low, high: The bounds of discrete coordinates, which are infinite where unknown.
    """

    def __init__(
        self,
        static: Layout,
        step: Layout | None = None,
        rows: int = 0,
        *,
        seeds_matter: bool = False,
        slid: bool = False,
    ) -> None:
        """With `slid`, the steps that static poses and discrete values decided are frozen, and so are they."""
        self._layouts = static, step or Layout(())
        self._seeds_matter, self.rows = seeds_matter, rows
        self.static_size, self.step_size = (layout.size + 1 for layout in self._layouts)
        starts = self.static_size + self.step_size * np.arange(rows)
        self.rotations = np.concatenate(
            [static.rotations, *(self._layouts[1].rotations + start for start in starts)]
        )
        (low, high), (step_low, step_high) = map(_bounds, self._layouts)
        self.low, self.high = (
            np.append(low, np.tile(step_low, rows)),
            np.append(high, np.tile(step_high, rows)),
        )

        self.free = np.ones(len(self.low), bool)
        self.free[[self.static_size - 1, *(starts + self.step_size - 1)]] = seeds_matter
        if slid:
            self.free[self.static_size - 1] = False
            for _, at in static.of_kind("pose", "discrete"):
                self.free[at] = False
        self.discrete = self.free & ~np.isnan(self.low)
        self.real = self.free & np.isnan(self.low)
        self.real[self.rotations] = False
        self.rotations = self.rotations[self.free[self.rotations[:, 0]]]

    def difference(self, to: np.ndarray, start: np.ndarray) -> np.ndarray:
        difference = to.astype(float) - start
        if len(self.rotations):
            turn = _multiply(start[:, self.rotations] * (1, -1, -1, -1), to[:, self.rotations])
            half_angle = np.arctan2(np.linalg.norm(turn[..., 1:], axis=-1), np.abs(turn[..., 0]))
            stretch = np.copysign(2, turn[..., 0]) / np.sinc(half_angle / np.pi)
            difference[:, self.rotations] = turn * stretch[..., None] * (0, 1, 1, 1)
        return difference

    def add(self, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
        moved = (points + steps).astype(points.dtype)
        if len(self.rotations):
            old, turn = points[:, self.rotations], steps[:, self.rotations] / 2
            half_angle = np.linalg.norm(turn[..., 1:], axis=-1, keepdims=True)
            turn = np.concatenate([np.cos(half_angle), turn[..., 1:] * np.sinc(half_angle / np.pi)], axis=-1)
            new = _multiply(old, turn)
            moved[:, self.rotations] = np.where(
                half_angle > 0, new / np.linalg.norm(new, axis=-1, keepdims=True), old
            )
        return moved

    def spread(self, points: np.ndarray) -> np.ndarray:
        """Each coordinate's deviation, from the differences between points that lie far apart in the list."""
        points = points[np.isfinite(points).all(axis=1)]
        if not len(points):
            return np.zeros(len(self.free))
        return np.sqrt(
            (self.difference(points, np.roll(points, len(points) // 2, axis=0)) ** 2).mean(axis=0) / 2
        )

    def blocks(self) -> list[list[Block]]:
        """From coarse to fine: everything, each item across sites, each site, and each part of an item.

        Sites whose first axes have one length, such as poses and velocities, probably describe the same things.
        """
        groups: dict[tuple[int, str], list[np.ndarray]] = defaultdict(
            lambda: [np.zeros(self.static_size, bool), np.zeros(self.step_size, bool)]
        )
        for side, layout in enumerate(self._layouts):
            for site in layout.sites:
                at = layout.indices[site.name]
                groups[0, "all"][side][at] = groups[2, site.name][side][at] = True
                has_items = at.ndim > (site.kind == "pose") and len(at) <= MAX_ITEMS
                for index, item in enumerate(at if has_items else [at]):
                    if has_items:
                        groups[1, f"item {index} of {len(at)}"][side][item] = True
                    for part, piece in enumerate(
                        np.split(item, [3], axis=-1) if site.kind == "pose" else [item]
                    ):
                        groups[3, f"{site.name} {index} {part}"][side][piece] = True
            if self._seeds_matter:
                groups[2, "seeds"][side][-1] = True

        levels, known = defaultdict(list), set()
        for (level, name), (static, step) in sorted(groups.items()):
            static = static & self.free[: self.static_size]
            step = step & (self.rows > 0)
            if (static.any() or step.any()) and (both := static.tobytes() + step.tobytes()) not in known:
                known.add(both)
                levels[level].append(Block(name, static, step))
        return list(levels.values())


def _multiply(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Quaternions in NumPy. A sweep cannot afford JAX's dispatch, nor SciPy's checks."""
    w, x, y, z = np.moveaxis(first.astype(float), -1, 0)
    return np.einsum(
        "ij...,...j->...i", np.array([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]]), second
    )


def _bounds(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Of each coordinate and the seed. They are NaN where it is not discrete."""
    low, high = np.full((2, layout.size + 1), np.nan)
    for site, at in layout.of_kind("discrete"):
        low[at], high[at] = site.bounds or (-np.inf, np.inf)
    low[-1], high[-1] = 0, SEEDS - 1
    return low, high
