"""Probabilistic simulation in JAX: sample, render, act and step, batched over PRNG keys."""

import lazy_loader

# The public names are listed in __init__.pyi. Each loads on first use, so that the command line starts without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
