"""The shapes of bodies, in metres, each in its own frame.

A new shape is a subclass of `Primitive` in a file of this folder, and one line here that imports it.
"""

from ._base import Mesh, Shape
from ._exact import Box, Capsule, Cylinder, Sphere

__all__ = ["Box", "Capsule", "Cylinder", "Mesh", "Shape", "Sphere"]
