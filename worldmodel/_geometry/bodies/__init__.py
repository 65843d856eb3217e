"""Bodies: their shapes, mass properties and colliders."""

from .body import Body
from .hulls import Collider, Hull

__all__ = ["Body", "Collider", "Hull"]
