"""What a renderer is given and must give back, and the renderers that come with worldmodel.

Nothing here imports `worldmodel`, and a back end's own dependencies load only when it is made.
"""

from . import shapes
from ._conformance import check
from ._protocol import Setup, View
from .shapes._base import tessellate

__all__ = ["Setup", "View", "check", "shapes", "tessellate"]
