"""`PoseSearch`: from thousands of rough guesses to a few poses that fit."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from worldmodel_renderers.shapes import Shape

from .._runtime import checks
from ..inference.smc._guides import Modes, Sought
from ._alignment import aligned, spreads
from ._features import Features, features_of
from ._shapes import has_colors
from ._targets import Target, displaced, matrices, pose_matrices
from ._templates import Templates, anchors_in

GUESSES, NEAR_GUESSES = 6000, 16
SECOND_GUESSES = 600  # for a rival to a followed pose, which has to fit so well that it is among the first
NEAR_SHIFT, NEAR_TURN = 1.0, 0.6  # diameters and radians about an expected pose, where it is looked for first
NEAR_REACHES = 0.12, 0.08, 0.06, 0.05
# A body that has moved by fewer diameters than the first is matched to templates only in the second's share of frames.
STEADY, WIDER_LOOKS = 0.15, 0.15
# Log ratios of a pose near the expected one. Below the first, the whole frame is searched too. Below the second, it is
# now and then, as a rival far away could still outweigh it.
PLAUSIBLE, CONVINCING, SECOND_LOOKS = 12.0, 23.0, 0.05
TRIES = 24  # in each round of a climb
NEGLIGIBLE = 11.0  # in log ratio behind the best, which is more than a prior for resting makes up for


@dataclass(frozen=True)
class PoseSearch:
    """A proposal for `SMC` that searches the observed frame for each body whose pose is a latent.

    Static poses are sought in the first frame, and those of a step in that step's frame. Where the prior says roughly
    where a body is, it looks there first. SMC uses it by itself for a frame of `SensorNoise`.

    Attributes:
        modes: The most poses to propose for each body.
    """

    modes: int = 8

    def __post_init__(self) -> None:
        checks.count("modes", self.modes, 64)

    def _find(self, sought: Sought, frame: np.ndarray, rng: np.random.Generator) -> Modes:
        camera, body = sought.camera, sought.body
        seen = features_of(frame, (camera.fx, camera.fy, camera.cx, camera.cy))
        color = tuple(np.round(sought.color, 2).tolist()) if has_colors(body) else None
        target, templates = _prepared(body.shape, float(f"{sought.scale:.3g}"), color)
        centered = matrices(np.eye(3), target.center)
        expected, last = (
            sought.world @ pose_matrices(poses) @ centered for poses in (sought.expected, sought.last)
        )

        poses, scores = _near(target, templates, seen, expected, last, rng)
        is_followed = len(last) > 0 and (scores > PLAUSIBLE).any()
        if not (scores > CONVINCING).any() and (not is_followed or rng.random() < SECOND_LOOKS):
            effort = (1, SECOND_GUESSES) if is_followed else (self.modes, GUESSES)
            more, more_scores = _anywhere(target, templates, seen, *effort, rng)
            poses, scores = np.concatenate([poses, more]), np.concatenate([scores, more_scores])
        kept = _distinct(target, poses, scores, self.modes, 0.08)
        kept = kept[(scores[kept] > scores.max(initial=0) - NEGLIGIBLE) & (scores[kept] > 0)]

        to_world = np.linalg.inv(sought.world)
        roots = np.kron(np.eye(2), to_world[:3, :3]) @ spreads(target, seen, poses[kept])
        return Modes(
            to_world @ poses[kept], target.center, roots, np.exp((scores[kept] - scores.max(initial=0)) / 5)
        )


@lru_cache(maxsize=32)
def _prepared(shape: Shape, scale: float, color: Any) -> tuple[Target, Templates]:
    target = Target(shape, scale, color)
    return target, Templates.of(target)


def _near(
    target: Target,
    templates: Templates,
    seen: Features,
    expected: np.ndarray,
    last: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The best pose near draws from the prior, or near the last step's poses, and its log ratio."""
    center = np.median(expected[:, :3, 3], axis=0)
    distances = np.linalg.norm(expected[:, :3, 3] - center, axis=1)
    if not np.median(distances) < 1.5 * target.diameter:
        return np.zeros((0, 4, 4)), np.zeros(0)
    seeds = last[:2] if len(last) else expected[distances.argsort()[:4]]
    fitted = aligned(target, seen, seeds, NEAR_REACHES, 200)
    poses = np.concatenate([seeds, fitted])
    moved = np.linalg.norm((fitted - seeds)[:, :3, 3], axis=1).max() / target.diameter
    if len(last) and moved < STEADY and rng.random() > WIDER_LOOKS:
        scores = target.log_ratios(seen, poses)
        if scores.max() > PLAUSIBLE:
            return _climbed(target, seen, poses[[scores.argmax()]], (1.5,), rng)
    anchors = anchors_in(seen, target, center, NEAR_SHIFT * target.diameter)
    guesses = templates.near(seeds, NEAR_TURN).match(target, seen, anchors, NEAR_GUESSES)
    poses = np.concatenate([poses, aligned(target, seen, guesses, NEAR_REACHES, 200)])
    return _climbed(target, seen, poses[[target.log_ratios(seen, poses, rough=True).argmax()]], (2, 1.3), rng)


def _anywhere(
    target: Target, templates: Templates, seen: Features, count: int, most: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Fewer and fewer guesses, each time with more care."""
    guesses = templates.match(target, seen, anchors_in(seen, target), most)
    if not len(guesses):
        return guesses, np.zeros(0)
    poses = aligned(target, seen, guesses, (0.14, 0.1, 0.08, 0.06, 0.05), 160)
    poses = poses[_distinct(target, poses, target.log_ratios(seen, poses, rough=True), 12 * count, 0.06)]
    poses = np.concatenate([poses, aligned(target, seen, poses, (0.05, 0.04, 0.04, 0.03), 600)])
    poses = poses[_distinct(target, poses, target.log_ratios(seen, poses), 3 * count, 0.06)]
    poses, scores = _climbed(target, seen, poses, (2.5, 2), rng)
    poses = poses[_distinct(target, poses, scores, count, 0.08)]
    return _climbed(target, seen, poses, (2.5, 2, 1.3, 1.3, 1.3), rng)


def _climbed(
    target: Target, seen: Features, poses: np.ndarray, sizes: tuple[float, ...], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """By the cross-entropy method, since aligning points is blind to outlines and colours. Also gives log ratios."""
    roots = spreads(target, seen, poses)
    for size in sizes:
        noise = rng.normal(size=(len(poses), TRIES // 2, 6))
        steps = size * np.concatenate([noise, -noise], axis=1) @ roots.mT
        tries = displaced(poses[:, None], steps)
        scores = target.log_ratios(seen, tries.reshape(-1, 4, 4)).reshape(-1, TRIES)
        weights = softmax(1.5 * scores / scores.std(axis=1, keepdims=True).clip(1), axis=1)
        poses = displaced(poses, (weights[:, None] @ steps)[:, 0])
    return poses, target.log_ratios(seen, poses)


def _distinct(target: Target, poses: np.ndarray, scores: np.ndarray, count: int, apart: float) -> np.ndarray:
    """The indices of the `count` best that are so many diameters apart, as a root mean square over the surface."""
    order = np.argsort(-scores, kind="stable")[: 10 * count]
    marks = target.surface[0][:8] @ poses[order, :3, :3].mT + poses[order, None, :3, 3]
    marks = marks.reshape(len(order), 24) / (apart * target.diameter * np.sqrt(8))
    is_free, kept = np.ones(len(order), bool), list[np.intp]()
    while len(kept) < count and is_free.any():
        kept.append(is_free.argmax())
        is_free &= cdist(marks[kept[-1:]], marks)[0] > 1
    return order[kept]
