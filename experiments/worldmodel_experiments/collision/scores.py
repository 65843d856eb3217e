"""How good forecasts of a yes-or-no event are."""

import numpy as np
from matplotlib.axes import Axes

BINS = 10


def reliability(chances: np.ndarray, happened: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of ten equal bins that has forecasts: their number, their mean, and how often the event happened."""
    counts, forecast, actual = (
        np.histogram(chances, BINS, (0, 1), weights=weights)[0] for weights in (None, chances, 1.0 * happened)
    )
    used = counts > 0
    return counts[used], forecast[used] / counts[used], actual[used] / counts[used]


def calibration_error(chances: np.ndarray, happened: np.ndarray) -> float:
    """The gap between forecast and frequency, averaged over the bins by how many forecasts each holds."""
    counts, forecast, actual = reliability(chances, happened)
    return float(np.average(abs(forecast - actual), weights=counts))


def brier(chances: np.ndarray, happened: np.ndarray) -> float:
    """The mean squared error of the probabilities."""
    return float(np.mean((1.0 * chances - happened) ** 2))


def plot_reliability(axes: Axes, chances: np.ndarray, happened: np.ndarray) -> None:
    counts, forecast, actual = reliability(chances, happened)
    axes.plot((0, 1), (0, 1), color="0.7", lw=1)
    axes.errorbar(forecast, actual, 2 * np.sqrt(forecast * (1 - forecast) / counts), fmt="o", ms=4, lw=1)
    axes.set(xlabel="forecast", ylabel="share that touched, ± 2 standard errors", aspect="equal")
    axes.set(title=f"{len(chances):,} episodes", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
