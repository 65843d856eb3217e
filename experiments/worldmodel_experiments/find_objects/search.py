"""From many rough guesses to a few good ones for each object, and then to one account of the whole frame."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation
from scipy.special import expit, softmax

from .alignment import align
from .evidence import MESH_ERROR, Comparison, compare, glance, log_prior
from .geometry import matrices, moved
from .models import REACH, SPACING, TOLERANCE, Model
from .observations import Observation
from .voting import vote

FEWEST, MOST = 512, 3072  # guesses to align: the more clutter, the more of them look good at a glance
POLISHED, TRIES = 6, 12  # candidates for each instance, and steps that each tries at a time
RIVALS = 8
CHANCE = 14.0  # the log odds that the best guess reaches in clutter that does not show the object
TEMPERATURE = 4.0  # for the errors that even patches share


class Candidates(NamedTuple):
    """Poses (n, 4, 4) of one object, with the log of their posterior odds against clutter."""

    poses: np.ndarray
    log_odds: np.ndarray
    comparison: Comparison

    def logits(self, explained: np.ndarray) -> np.ndarray:
        """Against the object's not being seen, given how surely other objects explain each pixel."""
        return (self.log_odds - self.comparison.support @ explained.clip(0, 1) - CHANCE) / TEMPERATURE

    def pixels(self, index: int, seen: Observation) -> np.ndarray:
        """Those that one candidate explains, with those that its comparison skipped between them."""
        pixels = self.comparison.support[[index]].toarray().reshape(seen.depth.shape) > 0
        return ndimage.maximum_filter(pixels, self.comparison.stride).ravel()


class Estimate(NamedTuple):
    """Where an instance is, as a matrix into the camera's frame.

    Attributes:
        confidence: The probability that `pose` is correct, against its `rivals` and the object's not being seen.
        rivals: (n, 4, 4) the poses that were weighed, this one too.
        weights: Their probabilities, given that one of them is right.
    """

    object_id: int
    pose: np.ndarray
    confidence: float
    rivals: np.ndarray
    weights: np.ndarray


def find(models: dict[int, Model], counts: dict[int, int], seen: Observation) -> list[Estimate]:
    """That many instances of each object. Fewer are given only if the frame holds next to nothing."""
    found = {number: propose(models[number], count, seen) for number, count in counts.items()}
    return choose(models, counts, {n: c for n, c in found.items() if c is not None}, seen)


def propose(model: Model, instances: int, seen: Observation) -> Candidates | None:
    """Vote, align the best guesses, and render and polish the best of those."""
    foreground = seen.foreground(model.diameter)
    sparse, dense = (foreground.thinned(spacing * model.diameter) for spacing in (SPACING, SPACING / 3))
    if len(sparse.points) < 3:
        return None
    poses = vote(model.sparse, model.pairs, model.resting, sparse, seen.planes)
    batches = np.array_split(poses, len(poses) // 500 + 1)
    scores = [
        glance(model, batch, seen, 120, slack=0.04) + log_prior(model, batch, seen) for batch in batches
    ]
    count = int(np.clip(len(poses) // 4, FEWEST, MOST)) + 128 * (instances - 1)
    poses = _best(model, poses, np.concatenate(scores), count, apart=0.1)

    poses = align(model, poses, sparse, np.geomspace(REACH, 0.05, 8))
    scores = compare(model, poses, seen, detail=20, slack=0.02).log_ratio + log_prior(model, poses, seen)
    poses = _best(model, poses, scores, count // 16, apart=0.05)

    poses = align(model, poses, dense, np.geomspace(0.06, 0.035, 8))
    poses = _best(model, poses, _weigh(model, poses, seen).log_odds, len(poses), apart=0.05)
    leaders = slice(POLISHED * instances)
    poses[leaders] = polish(model, poses[leaders], seen)
    return _weigh(model, poses, seen)


def polish(model: Model, poses: np.ndarray, seen: Observation) -> np.ndarray:
    """Climb the posterior itself by random steps. Aligning points is blind to outlines, colours and the table."""
    rng, center = np.random.default_rng(0), matrices(np.eye(3), model.center)
    for size in MESH_ERROR * np.geomspace(1, 0.3, 5):
        turns, shifts = size * rng.normal(size=(2, TRIES, 3)) * (np.arange(TRIES) > 0)[:, None]
        steps = matrices(Rotation.from_rotvec(2 * turns).as_matrix(), shifts * model.diameter / 2)
        tried = poses[:, None] @ center @ steps @ np.linalg.inv(center)
        scores = _weigh(model, tried.reshape(-1, 4, 4), seen).log_odds.reshape(-1, TRIES)
        poses = tried[np.arange(len(poses)), scores.argmax(axis=1)]
    return poses


def choose(
    models: dict[int, Model], counts: dict[int, int], candidates: dict[int, Candidates], seen: Observation
) -> list[Estimate]:
    """Accept the likeliest candidate, again and again. The pixels that it explains then support no other."""
    left = Counter({number: counts[number] for number in candidates})
    free = {number: np.ones(len(found.poses), bool) for number, found in candidates.items()}
    explained, chosen = np.zeros(seen.depth.size), []
    while open_ := [number for number in +left if free[number].any()]:
        offers = {n: np.where(free[n], candidates[n].logits(explained), -np.inf) for n in open_}
        number = max(open_, key=lambda n: offers[n].max())
        best = int(offers[number].argmax())
        left[number] -= 1
        free[number] &= ~_same(models[number], candidates[number].poses, best)
        chosen.append((number, best, expit(offers[number][best])))
        explained += chosen[-1][2] * candidates[number].pixels(best, seen)

    estimates = []
    for number, best, belief in chosen:
        found = candidates[number]
        logits = found.logits(explained - belief * found.pixels(best, seen))
        # Candidates that came to the same answer count once, and those of other instances not at all.
        rivals, rest = [best], free[number].copy()
        while rest.any() and len(rivals) < RIVALS:
            rivals.append(int(np.where(rest, logits, -np.inf).argmax()))
            rest &= ~_same(models[number], found.poses, rivals[-1])
        confidence = float(softmax(np.append(logits[rivals], 0))[0])
        weights = softmax(logits[rivals])
        estimates.append(Estimate(number, found.poses[best], confidence, found.poses[rivals], weights))
    return estimates


def _weigh(model: Model, poses: np.ndarray, seen: Observation) -> Candidates:
    comparison = compare(model, poses, seen, detail=70, slack=MESH_ERROR)
    return Candidates(poses, comparison.log_ratio + log_prior(model, poses, seen), comparison)


def _same(model: Model, poses: np.ndarray, index: int) -> np.ndarray:
    """Which poses are correct if that one is."""
    centers = moved(poses, model.center[None])[:, 0]
    same = np.linalg.norm(centers - centers[index], axis=1) < model.radius
    same[same] = model.errors(poses[same], poses[index], most=60) < TOLERANCE * model.diameter
    return same


def _best(model: Model, poses: np.ndarray, scores: np.ndarray, count: int, apart: float) -> np.ndarray:
    """The `count` that score highest and are so many diameters apart."""
    poses = poses[np.argsort(-scores, kind="stable")][: 10 * count]
    marks = moved(poses, model.sparse.points[:6]).reshape(len(poses), -1) / model.diameter
    fresh = np.ones(len(poses), bool)
    kept: list[np.intp] = []
    while len(kept) < count and fresh.any():
        kept.append(fresh.argmax())
        fresh[fresh] = ((marks[fresh] - marks[kept[-1]]) ** 2).sum(axis=1) > 6 * apart**2
    return poses[kept]
