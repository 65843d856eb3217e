"""Importance weights: their mean and their effective sample size."""

import math

import numpy as np


def or_impossible(log_densities: np.ndarray) -> np.ndarray:
    """A density that is NaN, as when a draw makes the physics diverge, counts as 0."""
    return np.where(np.isnan(log_densities), -np.inf, log_densities)


def log_mean(log_weights: np.ndarray) -> float:
    return float(log_weights.max()) + math.log(_scaled(log_weights).mean())


def effective_size(log_weights: np.ndarray) -> float:
    weights = _scaled(log_weights)
    return float(weights.sum() ** 2 / (weights**2).sum())


def _scaled(log_weights: np.ndarray) -> np.ndarray:
    """Weights scaled so that the largest is 1. SciPy's `softmax` takes ten times as long on a small population."""
    return np.exp(log_weights - log_weights.max())
