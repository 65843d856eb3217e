"""From a scene to images, through any renderer."""

from .backdrop import Backdrop
from .frame import Frame
from .function import Renderer, renderer
from .view import Light

__all__ = ["Backdrop", "Frame", "Light", "Renderer", "renderer"]
