"""From a scene to images, through any renderer."""

from .frame import Frame
from .function import Renderer, renderer
from .view import Light

__all__ = ["Frame", "Light", "Renderer", "renderer"]
