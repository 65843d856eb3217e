"""A world: the bodies that exist, and the physics that moves them."""

from .world import World

__all__ = ["World"]
