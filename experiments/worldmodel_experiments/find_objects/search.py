"""From many rough guesses to a few good ones for each object, and then to one account of the whole frame."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.special import expit, softmax

from .alignment import align
from .evidence import MESH_ERROR, Comparison, compare, glance, log_prior
from .geometry import moved
from .models import REACH, SPACING, TOLERANCE, Model
from .observations import Observation
from .voting import vote

ALIGNED, RENDERED = 512, 32  # guesses that reach each stage, for one instance
RIVALS = 8
CHANCE = 20.0  # the log odds that the best guess reaches in clutter that does not show the object
TEMPERATURE = 4.0  # for the errors that even patches share


class Candidates(NamedTuple):
    """Poses (n, 4, 4) of one object, with the log of their posterior odds against clutter."""

    poses: np.ndarray
    log_odds: np.ndarray
    comparison: Comparison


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
    """Vote, align the best guesses, and render the best of those."""
    foreground = seen.foreground(model.diameter)
    sparse, dense = (foreground.thinned(spacing * model.diameter) for spacing in (SPACING, SPACING / 3))
    if len(sparse.points) < 3:
        return None
    poses = vote(model.sparse, model.pairs, model.resting, sparse, seen.planes)
    batches = np.array_split(poses, len(poses) // 500 + 1)
    scores = [
        glance(model, batch, seen, 120, slack=0.04) + log_prior(model, batch, seen) for batch in batches
    ]
    poses = _best(model, poses, np.concatenate(scores), ALIGNED * instances, apart=0.1)

    poses = align(model, poses, sparse, np.geomspace(REACH, 0.05, 8))
    scores = compare(model, poses, seen, detail=20, slack=0.02).log_ratio + log_prior(model, poses, seen)
    poses = _best(model, poses, scores, RENDERED * instances, apart=0.05)

    poses = align(model, poses, dense, np.geomspace(0.06, 0.035, 8))
    comparison = compare(model, poses, seen, detail=70, slack=MESH_ERROR)
    return Candidates(poses, comparison.log_ratio + log_prior(model, poses, seen), comparison)


def choose(
    models: dict[int, Model], counts: dict[int, int], candidates: dict[int, Candidates], seen: Observation
) -> list[Estimate]:
    """Accept the likeliest candidate, again and again. The pixels that it explains then support no other."""
    left = Counter({number: counts[number] for number in candidates})
    unused = {number: np.ones(len(found.poses), bool) for number, found in candidates.items()}
    chosen: list[tuple[int, int]] = []
    claims: list[np.ndarray] = []

    def log_odds(number: int, others: list[np.ndarray]) -> np.ndarray:
        explained = np.max([np.zeros(seen.depth.size, np.float32), *others], axis=0)
        return candidates[number].log_odds - candidates[number].comparison.support @ explained

    while odds := {n: np.where(unused[n], log_odds(n, claims), -np.inf) for n in +left if unused[n].any()}:
        number = max(odds, key=lambda n: odds[n].max())
        best = int(odds[number].argmax())
        left[number] -= 1
        unused[number] &= ~_same(models[number], candidates[number].poses, best)
        chosen.append((number, best))
        claims.append(
            _claim(candidates[number].comparison, best, seen) * expit(_against_chance(odds[number][best]))
        )

    estimates = []
    for place, (number, best) in enumerate(chosen):
        poses, model = candidates[number].poses, models[number]
        logits = _against_chance(log_odds(number, claims[:place] + claims[place + 1 :]))
        # Candidates that came to the same answer count once, and those of other instances not at all.
        free = np.ones(len(poses), bool)
        for index in (index for other, index in chosen if other == number):
            free &= ~_same(model, poses, index)
        rivals = [best]
        while free.any() and len(rivals) < RIVALS:
            rivals.append(int(np.where(free, logits, -np.inf).argmax()))
            free &= ~_same(model, poses, rivals[-1])
        confidence = float(softmax(np.append(logits[rivals], 0))[0])
        estimates.append(Estimate(number, poses[best], confidence, poses[rivals], softmax(logits[rivals])))
    return estimates


def _against_chance(log_odds: np.ndarray) -> np.ndarray:
    return (log_odds - CHANCE) / TEMPERATURE


def _same(model: Model, poses: np.ndarray, index: int) -> np.ndarray:
    """Which poses are correct if that one is."""
    centers = moved(poses, model.center[None])[:, 0]
    same = np.linalg.norm(centers - centers[index], axis=1) < model.radius
    same[same] = model.errors(poses[same], poses[index], most=60) < TOLERANCE * model.diameter
    return same


def _claim(comparison: Comparison, index: int, seen: Observation) -> np.ndarray:
    """The pixels that a candidate explains, and those that its comparison skipped between them."""
    pixels = comparison.support[[index]].toarray().reshape(seen.depth.shape) > 0
    return ndimage.maximum_filter(pixels, comparison.stride).ravel().astype(np.float32)


def _best(model: Model, poses: np.ndarray, scores: np.ndarray, count: int, apart: float) -> np.ndarray:
    """The `count` that score highest and are so many diameters apart."""
    poses = poses[np.argsort(-scores, kind="stable")][: 10 * count]
    marks = moved(poses, model.sparse.points[:6]).reshape(len(poses), -1) / model.diameter
    fresh, kept = np.ones(len(poses), bool), []
    while len(kept) < count and fresh.any():
        kept.append(fresh.argmax())
        fresh[fresh] = ((marks[fresh] - marks[kept[-1]]) ** 2).sum(axis=1) > 6 * apart**2
    return poses[kept]
