"""Sequential Monte Carlo: a tempered sampler, which over a rollout is a particle filter."""

from ._body_kernels import Exchange, Nudge, Redraw, Swap, Symmetries, Turn
from ._functions import Info, draws, init, step
from ._kernels import CrankNicolson, DifferentialEvolution, DiscreteWalk, Metropolis, RandomWalk
from ._method import KERNELS

__all__ = [
    "KERNELS",
    "CrankNicolson",
    "DifferentialEvolution",
    "DiscreteWalk",
    "Exchange",
    "Info",
    "Metropolis",
    "Nudge",
    "RandomWalk",
    "Redraw",
    "Swap",
    "Symmetries",
    "Turn",
    "draws",
    "init",
    "step",
]
