"""`pyrender`: OpenGL through the pyrender library, without a display."""

from .._protocol import Images, Setup, View
from .color import ColorPass
from .context import Context
from .geometry import TARGETS, GeometryPass


class Pyrender:
    """Must be made, called and closed on one thread, as its OpenGL context belongs there."""

    channels = ("depth", "segmentation", "rgb", "normals")

    def __init__(self, setup: Setup) -> None:
        self._context = Context()
        try:
            self._geometry = GeometryPass(setup) if TARGETS.keys() & setup.channels else None
            self._color = ColorPass(setup) if "rgb" in setup.channels else None
        except BaseException:
            self._context.close()
            raise

    def render_batch(self, views: View, out: Images) -> None:
        self._context.enter()
        for drawing in filter(None, (self._geometry, self._color)):
            drawing.render_batch(views, out)

    def close(self) -> None:
        self._context.enter()
        if self._color:
            self._color.close()
        self._context.close()
