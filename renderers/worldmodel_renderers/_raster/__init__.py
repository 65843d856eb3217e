"""`raster`: a software renderer compiled by numba, which needs no OpenGL.

Primitives are ray cast exactly and meshes are rasterised, straight into the caller's arrays. The kernels hold no
state and release the GIL, so any number of threads may call at once.
"""

import threading
from collections.abc import Container, Iterator

import numpy as np

from .._numba import in_parallel, prepare
from .._protocol import Backdrops, Images, Setup, View, color_options, empty_views, pick
from ..shapes import Sphere
from ..shapes._base import tessellate
from .frames import draw_frames
from .sampling import SampledColor, paint_frames
from .shading import shade_frames
from .tables import Bodies, Canvas, Lens, Paint, Scratch

# Work is counted in pixels, of which a triangle is worth about ten. Below this much, a run of frames would
# take less time to draw than to hand to another thread.
RUN = 500_000


class Raster:
    """Draws on at most `threads` threads: by default, one for each core that other callers leave free.

    Args:
        antialias: Colour is the mean of this many samples, squared, in each pixel.
        shadows: Bodies cast them, on the floor, each other and themselves.
    """

    channels = ("depth", "segmentation", "rgb", "normals")
    thread_safe = True
    windows = True
    backdrops = True

    def __init__(
        self, setup: Setup, threads: int | None = None, antialias: int = 1, shadows: bool = False
    ) -> None:
        if threads is not None and (not isinstance(threads, int) or threads < 1):
            raise ValueError(f"threads must be a whole number from 1 up, not {threads!r}")
        self._samples, shadows = color_options(setup, antialias, shadows)
        self._setup, self._lens, self._bodies = setup, Lens.of(setup), Bodies.of(setup.shapes)
        if _is_shaded(setup.channels):
            self._paint = Paint.of(setup.shapes)
            self._color = SampledColor(setup, self._bodies, self._paint, self._samples, shadows)
        self._is_sampled = "rgb" in setup.channels and (self._samples > 1 or shadows)
        self._threads = threads
        self._spare_scratch: list[Scratch] = []
        self._compiling = self._compile(
            self._is_sampled
        )  # while the caller traces and compiles its JAX program

    def render_batch(self, views: View, out: Images, backdrops: Backdrops | None = None) -> None:
        self._compiling.join()
        if self._is_sampled or backdrops is not None:
            self._compile(sampled=True).join()
            rgb, out = out["rgb"], {channel: image for channel, image in out.items() if channel != "rgb"}
            in_parallel(
                lambda runs: self._color.draw(runs, views, backdrops or Backdrops(), rgb),
                len(views.pose),
                least=self._least_run(8 * self._samples**2),
                longest=self._color.longest_run,
                threads=self._threads,
            )
        if out:
            least = self._least_run(4 if _is_shaded(out) else 1)
            in_parallel(
                lambda runs: self._draw(runs, views, out),
                len(views.pose),
                least=least,
                # A long run draws still bodies only once, but shading should find its images still in the cache.
                longest=max(least, 4) if _is_shaded(out) else None,
                threads=self._threads,
            )

    def _least_run(self, work_per_pixel: int) -> int:
        work = self._setup.width * self._setup.height * work_per_pixel + 10 * len(self._bodies.faces)
        return max(RUN // work, 1)

    def _compile(self, sampled: bool) -> threading.Thread:
        shaded = _is_shaded({*self._setup.channels} - {"rgb"} if sampled else self._setup.channels)
        kernel = paint_frames if sampled else shade_frames if shaded else draw_frames
        kind = shaded, sampled, len(self._bodies.faces) > 0
        return prepare(kernel, f"import {__name__} as raster; raster._Compiling{kind!r}")

    def _draw(self, runs: Iterator[slice], views: View, out: Images) -> None:
        size, shaded = (self._setup.height, self._setup.width), _is_shaded(out)
        try:
            scratch = self._spare_scratch.pop()
        except IndexError:
            scratch = Scratch.of(self._setup, self._bodies)
        for run in runs:
            some, images = pick(views, run), {channel: image[run] for channel, image in out.items()}
            unseen = (len(some.pose) if shaded else 1, *size)
            canvas = Canvas(
                images["depth"] if "depth" in images else np.empty((len(some.pose), *size), np.float32),
                images["segmentation"] if "segmentation" in images else np.empty(unseen, np.int32),
                np.empty(unseen, np.int32),
            )
            draw_frames(self._lens, self._bodies, self._setup.floor, some, canvas, *scratch)
            if shaded:
                normals, rgb = images.get("normals", _NO_NORMALS), images.get("rgb", _NO_RGB)
                rgb = rgb.reshape(*rgb.shape[:2], 3 * size[1])
                shade_frames(self._lens, self._bodies, self._paint, some, canvas, normals, rgb)
        self._spare_scratch.append(scratch)


class _Compiling(Raster):
    """Compiles the kernels by drawing no frames. Their types depend on nothing else in a setup."""

    def __init__(self, shaded: bool, sampled: bool, meshes: bool) -> None:
        shape = tessellate(Sphere(1.0)) if meshes else Sphere(1.0)
        setup = Setup((shape,), True, 2, 2, 1.0, 1.0, 0.0, 0.0, 0.1, 1.0, ("depth", "rgb"))
        super().__init__(setup)
        views, out = empty_views(0, 1), setup.empty(0)
        self._draw(iter([slice(0)]), views, out if shaded else {"depth": out["depth"]})
        if sampled:
            self._color.draw(iter([slice(0)]), views, Backdrops(), out["rgb"])

    def _compile(self, sampled: bool) -> threading.Thread:
        return threading.Thread()


def _is_shaded(channels: Container[str]) -> bool:
    return "rgb" in channels or "normals" in channels


_NO_NORMALS, _NO_RGB = np.empty((0, 0, 0, 3), np.float32), np.empty((0, 0, 0, 3), np.uint8)
