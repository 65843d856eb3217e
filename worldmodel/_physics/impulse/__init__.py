"""Our own physics for free rigid bodies."""

from .backend import Impulse

__all__ = ["Impulse"]
