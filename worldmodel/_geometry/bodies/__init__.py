"""Bodies: their shapes, how their mass is spread, and what they collide as."""

from .body import Body
from .hulls import Collider, Hull

__all__ = ["Body", "Collider", "Hull"]
