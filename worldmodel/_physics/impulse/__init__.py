"""Our own physics for free rigid bodies, in pure JAX."""

from .backend import Impulse

__all__ = ["Impulse"]
