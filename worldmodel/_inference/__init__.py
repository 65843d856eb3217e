"""Inference on any NumPyro model. Nothing here knows of scenes, so it is tested on exact answers."""

from .amortized import Amortized, PosteriorNetwork
from .calibration import Calibration, calibrate
from .entry import infer
from .forecasts import Futures, forecast
from .gradients import NUTS, SVI
from .posterior import Posterior
from .smc import SMC, Filter

__all__ = [
    "NUTS",
    "SMC",
    "SVI",
    "Amortized",
    "Calibration",
    "Filter",
    "Futures",
    "Posterior",
    "PosteriorNetwork",
    "calibrate",
    "forecast",
    "infer",
]
