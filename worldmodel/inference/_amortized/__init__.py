"""Amortized inference: a network, trained on simulated episodes, that maps observations to a posterior."""

from .method import Amortized
from .network import PosteriorNetwork

__all__ = ["Amortized", "PosteriorNetwork"]
