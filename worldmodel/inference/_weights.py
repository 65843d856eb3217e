"""Importance weights: how many draws they are worth, how far to temper them, and resampling by them."""

import math

import numpy as np
from scipy.optimize import brentq

EFFECTIVE_SHARE = 0.5  # of the particles, after each stage of tempering


def or_impossible(log_densities: np.ndarray) -> np.ndarray:
    """A density that is NaN, as when a draw makes the physics diverge, counts as 0."""
    return np.where(np.isnan(log_densities), -np.inf, log_densities)


def log_mean(log_weights: np.ndarray) -> float:
    return float(log_weights.max()) + math.log(_scaled(log_weights).mean())


def effective_size(log_weights: np.ndarray) -> float:
    weights = _scaled(log_weights)
    return float(weights.sum() ** 2 / (weights**2).sum())


def largest_rise(gains: np.ndarray, most: float) -> float:
    """The largest power of the weights that leaves enough effective, of the particles that are possible at all."""
    gains = gains[np.isfinite(gains)]

    def surplus(log_rise: float) -> float:
        return effective_size(math.exp(log_rise) * gains) - EFFECTIVE_SHARE * len(gains)

    if surplus(math.log(most)) >= 0:
        return most
    return math.exp(brentq(surplus, math.log(min(most, 0.1 / np.ptp(gains))), math.log(most), xtol=1e-2))


def resample(log_weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Which draws to keep. With one random offset, each gets within one of its due number of copies."""
    marks = (np.arange(len(log_weights)) + rng.random()) / len(log_weights)
    totals = np.cumsum(_scaled(log_weights))
    return np.searchsorted(totals, marks * totals[-1], "right")


def _scaled(log_weights: np.ndarray) -> np.ndarray:
    """With 1 as the largest. SciPy's `softmax` takes ten times as long on a small population."""
    return np.exp(log_weights - log_weights.max())
