"""Inference on any NumPyro model. It knows of poses, but not of worlds."""

from . import smc
from ._amortized import Amortized, PosteriorNetwork
from ._calibration import Calibration, calibrate
from ._entry import Method, infer
from ._forecasts import Futures, forecast
from ._gradients import NUTS, SVI
from ._grid import Grid
from ._laplace import Laplace
from ._posterior import InferenceError, Posterior
from ._problem import Problem
from .smc._method import SMC, Filter

__all__ = [
    "NUTS",
    "SMC",
    "SVI",
    "Amortized",
    "Calibration",
    "Filter",
    "Futures",
    "Grid",
    "InferenceError",
    "Laplace",
    "Method",
    "Posterior",
    "PosteriorNetwork",
    "Problem",
    "calibrate",
    "forecast",
    "infer",
    "smc",
]
