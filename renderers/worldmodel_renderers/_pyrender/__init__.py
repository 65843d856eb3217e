"""`pyrender`: OpenGL through the pyrender library, without a display."""

from .._protocol import Images, Setup, View
from .color import ColorPass
from .context import Context
from .geometry import TARGETS, GeometryPass


class Pyrender:
    """It is not thread-safe, so worldmodel gives it a thread of its own."""

    channels = ("depth", "segmentation", "rgb", "normals")

    def __init__(self, setup: Setup) -> None:
        self._context = Context()
        with self._context:
            self._passes: list[GeometryPass | ColorPass] = []
            if TARGETS.keys() & setup.channels:
                self._passes.append(GeometryPass(setup))
            if "rgb" in setup.channels:
                self._passes.append(ColorPass(setup))

    def render_batch(self, views: View, out: Images) -> None:
        with self._context:
            for drawing in self._passes:
                drawing.render_batch(views, out)

    def close(self) -> None:
        self._context.close()
