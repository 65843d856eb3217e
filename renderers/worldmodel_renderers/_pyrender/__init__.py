"""`pyrender`: OpenGL through the pyrender library, without a display."""

from .._protocol import Backdrops, Images, Setup, View, color_options
from .color import ColorPass
from .context import Context
from .geometry import TARGETS, GeometryPass


class Pyrender:
    """It is not thread-safe, so worldmodel gives it a thread of its own. Its options are those of `Raster`."""

    channels = ("depth", "segmentation", "rgb", "normals")
    backdrops = True

    def __init__(self, setup: Setup, antialias: int = 1, shadows: bool = False) -> None:
        options = color_options(setup, antialias, shadows)
        self._context = Context()
        with self._context:
            self._geometry = GeometryPass(setup) if TARGETS.keys() & setup.channels else None
            self._color = ColorPass(setup, *options) if "rgb" in setup.channels else None

    def render_batch(self, views: View, out: Images, backdrops: Backdrops | None = None) -> None:
        with self._context:
            if self._geometry:
                self._geometry.render_batch(views, out)
            if self._color:
                self._color.render_batch(views, out, backdrops or Backdrops())

    def close(self) -> None:
        self._context.close()
