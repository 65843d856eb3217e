"""Metropolis moves that tune themselves on the population.

No one move suits every model, so in each sweep every particle picks a kernel at random. A kernel is a block of
coordinates, a span of time, and one of four ways to propose:

- `difference` steps along the difference of two other particles, and so follows the posterior's shape.
- `jump` adds such a difference whole, which carries a particle from one mode to another.
- `walk` takes a normal step shaped like the prior. It still works when the population has lost its spread, and it
  is the one that changes discrete values.
- `normal` steps towards a fresh draw from a normal fitted to the population, which settles a simple posterior in
  two or three sweeps.

Each kernel's step size is steered towards a set acceptance, and those that move particles farthest are picked most.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np

from .space import Block, Space

TARGET_ACCEPTANCE = 0.3
EVEN_SHARE = 0.4  # of the picks, which ignore how well kernels have done

# Sweeps stop once most coordinates have moved this far: as far as to a fresh draw, in squared deviations.
FAR_ENOUGH = 2.0

Evaluated = tuple[np.ndarray, Any]


class Kernel(NamedTuple):
    way: str
    span: str  # "all", "static", "last" or "any" one step
    block: Block

    @property
    def name(self) -> tuple[str, str, str]:
        return self.way, self.span, self.block.name


@dataclass
class _Tuning:
    log_size: float
    distance: float = 0.1  # the recent mean of its squared jumps, in deviations


class _Menu:
    """The kernels that suit a space, as arrays to index by each particle's pick."""

    def __init__(self, space: Space) -> None:
        kernels, self.even = _kernels(space)
        self.names = [kernel.name for kernel in kernels]
        self.way, self.span = (np.array([name[part] for name in self.names]) for part in (0, 1))
        self.static = np.array([k.block.static & (k.span in ("all", "static")) for k in kernels])
        self.step = np.array([k.block.step & (k.span != "static") for k in kernels])


class Mover:
    def __init__(self, rng: np.random.Generator) -> None:
        self._rng, self._menu = rng, lru_cache(1)(_Menu)
        self._tunings: dict[tuple[str, str, str], _Tuning] = {}
        self.sweeps = 0
        self.acceptance: float | None = None

    def run(
        self,
        space: Space,
        prior_spread: np.ndarray,
        points: np.ndarray,
        current: Evaluated,
        evaluate: Callable[[np.ndarray], Evaluated],
        most: int,
    ) -> tuple[np.ndarray, Any, np.ndarray]:
        """Sweep at most `most` times. `evaluate` gives the log target of points, and extras to keep with them.

        Returns the new points, their extras, and which of them moved.
        """
        menu = self._menu(space)
        moved = np.zeros(len(points), bool)
        if not menu.names or not most:
            return points, current[1], moved
        tunings = [
            self._tunings.setdefault(name, _Tuning(0.0 if name[0] == "normal" else -1.0))
            for name in menu.names
        ]
        spread = space.spread(points)
        watched = space.free & (spread > 0)
        watched[space.static_size : len(watched) - space.step_size * (space.rows > 0)] = False
        travelled, accepted = np.zeros(len(spread)), []
        fit = _Normal(points, space.real & (spread > 0))

        for _ in range(most):
            gains = menu.even * [tuning.distance + 1e-9 for tuning in tunings]
            picks = self._rng.choice(
                len(gains), len(points), p=EVEN_SHARE * menu.even + (1 - EVEN_SHARE) * gains / gains.sum()
            )
            steps, log_ratio = self._propose(space, menu, tunings, picks, points, prior_spread, fit)
            proposed = space.add(points, steps)
            found = evaluate(proposed)
            tried = steps.any(axis=1)
            accept = tried & (np.log(self._rng.random(len(points))) < found[0] - current[0] + log_ratio)
            points, current = jax.tree.map(partial(_either, accept), (proposed, found), (points, current))

            jumps = np.minimum((steps * accept[:, None] / np.where(spread > 0, spread, np.inf)) ** 2, 8)
            _tune(tunings, picks[tried], accept[tried], jumps.sum(axis=1)[tried])
            travelled += jumps.mean(axis=0)
            moved |= accept
            accepted.append(accept.mean())
            if moved.mean() > 0.8 and watched.any() and (travelled[watched] >= FAR_ENOUGH).mean() >= 0.9:
                break
        self.sweeps, self.acceptance = self.sweeps + len(accepted), float(np.mean(accepted))
        return points, current[1], moved

    def _propose(
        self,
        space: Space,
        menu: _Menu,
        tunings: list[_Tuning],
        picks: np.ndarray,
        points: np.ndarray,
        prior_spread: np.ndarray,
        fit: "_Normal",
    ) -> tuple[np.ndarray, np.ndarray]:
        """A step for each particle, and the log of the chance of stepping back over that of stepping there."""
        rng, count = self._rng, len(points)
        way = menu.way[picks]
        size = np.exp(np.array([tuning.log_size for tuning in tunings])[picks])
        mask = self._masks(space, menu, picks)

        varied = (size * np.exp(0.5 * rng.normal(size=count)))[:, None]
        difference = space.difference(*points[rng.integers(count, size=(2, count))])
        walks = (way == "walk")[:, None]
        steps = np.where(
            walks,
            varied * prior_spread * rng.normal(size=points.shape),
            np.where((way == "jump")[:, None], 1, varied) * difference,
        )
        steps = np.where(mask & ~space.discrete, steps, 0)
        if space.discrete.any():
            steps[:, space.discrete] = self._discrete_steps(space, points, (mask & walks)[:, space.discrete])

        log_ratio = np.zeros(count)
        if (fresh := way == "normal").any():
            steps[fresh], log_ratio[fresh] = fit.steps(points[fresh], np.minimum(size[fresh], 1), rng)
        return steps, log_ratio

    def _masks(self, space: Space, menu: _Menu, picks: np.ndarray) -> np.ndarray:
        span = menu.span[picks, None]
        row = np.where(
            span == "last", space.rows - 1, self._rng.integers(max(space.rows, 1), size=span.shape)
        )
        rows = (span == "all") | (np.arange(space.rows) == row)
        steps = rows[:, :, None] & menu.step[picks, None]
        return np.concatenate([menu.static[picks], steps.reshape(len(picks), -1)], axis=1)

    def _discrete_steps(self, space: Space, points: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """About one value of the block changes: to any other if they are few, or else by a step that can be long."""
        rng, values = self._rng, points[:, space.discrete]
        low, choices = space.low[space.discrete], (space.high - space.low + 1)[space.discrete]
        changes = mask & (rng.random(mask.shape) * (mask.sum(axis=1, keepdims=True) + 0.5) < 1)
        known = np.isfinite(choices)
        low, choices = np.where(known, low, 0), np.where(known, choices, 1)
        anywhere = (
            low + (values - low + 1 + np.floor(rng.random(mask.shape) * (choices - 1))) % choices - values
        )
        nearby = rng.choice((-1, 1), mask.shape) * np.floor(rng.random(mask.shape).clip(1e-4) ** -1.0)
        return np.where(
            changes, np.where(known & ((choices <= 16) | (rng.random(mask.shape) < 0.5)), anywhere, nearby), 0
        )


class _Normal:
    """A normal distribution fitted to some coordinates, and Crank-Nicolson steps that leave it unchanged."""

    def __init__(self, points: np.ndarray, mask: np.ndarray) -> None:
        self._mask, values = mask, points[:, mask].astype(float)
        self._mean, self._scale = values.mean(axis=0), values.std(axis=0)
        scaled = (values - self._mean) / self._scale
        variances, self._axes = np.linalg.eigh(scaled.T @ scaled / len(scaled))
        self._widths = np.sqrt(np.maximum(variances, 1e-8))

    def steps(
        self, points: np.ndarray, size: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        old = (points[:, self._mask] - self._mean) / self._scale @ self._axes / self._widths
        new = np.sqrt(1 - size**2)[:, None] * old + size[:, None] * rng.normal(size=old.shape)
        steps = np.zeros(points.shape)
        steps[:, self._mask] = ((new - old) * self._widths) @ self._axes.T * self._scale
        return steps, ((new**2).sum(axis=1) - (old**2).sum(axis=1)) / 2


def _kernels(space: Space) -> tuple[list[Kernel], np.ndarray]:
    """The kernels, and chances that treat each level of blocks alike."""
    kernels: list[Kernel] = []
    chances: list[float] = []
    for level in space.blocks():
        found = []
        for block in level:
            static, step = block.static.any(), block.step.any()
            spans = ["static"] * int(static) + ["last"] * int(step) + ["any"] * int(step and space.rows > 1)
            spans += ["all"] * int(step and (static or space.rows > 1))
            discrete = np.append(space.discrete[: space.static_size], space.discrete[-space.step_size :])
            smooth = (np.append(block.static, block.step) & ~discrete).any()
            found += [
                Kernel(way, span, block)
                for span in spans
                for way in (["difference", "jump", "walk"] if smooth else ["walk"])
            ]
        weights = np.array([0.3 if kernel.way == "jump" else 1.0 for kernel in found])
        kernels, chances = kernels + found, [*chances, *(weights / weights.sum())]
    if space.real.any():
        kernels, chances = [*kernels, Kernel("normal", "all", kernels[0].block)], [*chances, 0.5]
    return kernels, np.array(chances) / sum(chances or [1])


def _either(accept: np.ndarray, new: np.ndarray, old: np.ndarray) -> np.ndarray:
    return np.where(accept.reshape(-1, *[1] * (new.ndim - 1)), new, old)


def _tune(tunings: list[_Tuning], picks: np.ndarray, accepted: np.ndarray, distances: np.ndarray) -> None:
    tries, hits, totals = (
        np.bincount(picks, weights, len(tunings)) for weights in (None, accepted, distances)
    )
    for tuning, tried, hit, total in zip(
        tunings, tries.tolist(), hits.tolist(), totals.tolist(), strict=True
    ):
        if tried:
            trust = tried / (tried + 4)
            change = 2 * trust * (hit / tried - TARGET_ACCEPTANCE)
            tuning.log_size = min(max(tuning.log_size + change, -16), 0.5)
            tuning.distance += 0.5 * trust * (total / tried - tuning.distance)
