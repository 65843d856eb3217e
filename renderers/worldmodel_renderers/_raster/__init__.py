"""`raster`: a software renderer compiled by numba, which needs no OpenGL.

Primitives are ray cast exactly and meshes are rasterised, straight into the caller's arrays. The kernels hold no
state and release the GIL, so any number of threads may call at once.
"""

import threading
from collections.abc import Iterator

import numpy as np

from .._numba import in_parallel, prepare
from .._protocol import Images, Setup, View, empty_views, pick
from ..shapes import Sphere
from ..shapes._base import tessellate
from .frames import draw_frames
from .shading import shade_frames
from .tables import Bodies, Canvas, Lens, Paint, Scratch

# Work is counted in pixels, of which a triangle is worth about ten. Below this much, a run of frames would
# take less time to draw than to hand to another thread.
RUN = 500_000


class Raster:
    """Draws on at most `threads` threads: by default, one for each core that other callers leave free."""

    channels = ("depth", "segmentation", "rgb", "normals")
    thread_safe = True
    windows = True

    def __init__(self, setup: Setup, threads: int | None = None) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}")
        self._setup, self._lens, self._bodies = setup, Lens.of(setup), Bodies.of(setup.shapes)
        self._shaded = "rgb" in setup.channels or "normals" in setup.channels
        self._paint = Paint.of(setup.shapes) if self._shaded else None
        self._threads = threads
        self._spare_scratch: list[Scratch] = []
        work = setup.width * setup.height * (4 if self._shaded else 1) + 10 * len(self._bodies.faces)
        self._run = max(RUN // work, 1)
        self._compiling = self._compile_ahead()  # while the caller traces and compiles its JAX program

    def render_batch(self, views: View, out: Images) -> None:
        if self._compiling is not None:
            self._compiling.join()
        in_parallel(
            lambda runs: self._draw(runs, views, out),
            len(views.pose),
            least=self._run,
            # A long run draws still bodies only once, but shading should find the run's images still in the cache.
            longest=max(self._run, 4) if self._shaded else None,
            threads=self._threads,
        )

    def _compile_ahead(self) -> threading.Thread | None:
        kind = "rgb" if self._shaded else "depth", len(self._bodies.faces) > 0
        return prepare(draw_frames, f"import {__name__} as raster; raster._Compiling{kind!r}")

    def _draw(self, runs: Iterator[slice], views: View, out: Images) -> None:
        size = self._setup.height, self._setup.width
        try:
            scratch = self._spare_scratch.pop()
        except IndexError:
            scratch = Scratch.of(self._setup, self._bodies)
        for run in runs:
            some, images = pick(views, run), {channel: image[run] for channel, image in out.items()}
            unseen = (len(some.pose) if self._shaded else 1, *size)
            canvas = Canvas(
                images["depth"] if "depth" in images else np.empty((len(some.pose), *size), np.float32),
                images["segmentation"] if "segmentation" in images else np.empty(unseen, np.int32),
                np.empty(unseen, np.int32),
            )
            draw_frames(self._lens, self._bodies, self._setup.floor, some, canvas, *scratch)
            if self._shaded:
                normals, rgb = images.get("normals", _NO_NORMALS), images.get("rgb", _NO_RGB)
                rgb = rgb.reshape(*rgb.shape[:2], 3 * size[1])
                shade_frames(self._lens, self._bodies, self._paint, some, canvas, normals, rgb)
        self._spare_scratch.append(scratch)


class _Compiling(Raster):
    """Compiles the kernels by drawing no frames. Their types depend on nothing else in a setup."""

    def __init__(self, channel: str, meshes: bool) -> None:
        shape = tessellate(Sphere(1.0)) if meshes else Sphere(1.0)
        setup = Setup((shape,), True, 2, 2, 1.0, 1.0, 0.0, 0.0, 0.1, 1.0, (channel,))
        super().__init__(setup)
        self._draw(iter([slice(0)]), empty_views(0, 1), setup.empty(0))

    def _compile_ahead(self) -> None:
        return None


_NO_NORMALS, _NO_RGB = np.empty((0, 0, 0, 3), np.float32), np.empty((0, 0, 0, 3), np.uint8)
