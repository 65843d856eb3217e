"""The contract between worldmodel and a renderer.

A renderer is a function `draw(setup, view, **options)`, or a class that is made with `(setup, **options)` and
has one of these methods:

    render(view) -> images        one frame, in NumPy
    render_batch(views, out)      a batch in NumPy, written into the arrays of the dict `out`
    trace(view) -> images         one frame, traceable by JAX

`images` is a dict with an array for each of `setup.channels`. A class may also have `close()`. Either kind may
set the attributes of `Traits`.
"""

from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from ._formulas import RAY_CASTERS, Intrinsics, unproject
from .shapes._base import Shape, tessellate

Array = Any
"""NumPy's for a renderer on the host, and JAX's for a traced one."""

Images = dict[str, Array]


class Channel(NamedTuple):
    """The type of a pixel, and the axes that follow an image's rows and columns."""

    dtype: type
    axes: tuple[int, ...] = ()


CHANNELS = {
    "depth": Channel(np.float32),
    "segmentation": Channel(np.int32),
    "rgb": Channel(np.uint8, (3,)),
    "color": Channel(np.float32, (3,)),
    "normals": Channel(np.float32, (3,)),
}


@dataclass(frozen=True)
class Setup:
    """What a renderer is given once, when it is made.

    The camera follows OpenCV: x right, y down, z forward, and the centre of the pixel in row i, column j is at
    u = j, v = i.

    Attributes:
        shapes: A `Box`, `Sphere`, `Capsule`, `Cylinder` or `Mesh` for each body. A body's label is its index here.
        floor: Whether to draw the world's plane z = 0. It has depth, and the label -1.
        near: Surfaces with a smaller z are not seen, and hide nothing.
        far: Surfaces with a larger z are not seen.
        channels: The images that are wanted.
    """

    shapes: tuple[Shape, ...]
    floor: bool
    width: int
    height: int
    fx: float
    fy: float
    cx: float
    cy: float
    near: float
    far: float
    channels: tuple[str, ...]

    def __post_init__(self) -> None:
        # Any other shape is given as a mesh, so that a renderer keeps working when worldmodel gains one.
        shapes = tuple(shape if type(shape) in RAY_CASTERS else tessellate(shape) for shape in self.shapes)
        object.__setattr__(self, "shapes", shapes)

    def rays(self) -> Float[np.ndarray, "height width 3"]:
        """The direction through each pixel's centre. Its z is 1, so a ray times a depth is a point."""
        camera = Intrinsics(*np.array([self.fx, self.fy, self.cx, self.cy], float))
        ray = unproject(camera, np.arange(self.width)[None, :], np.arange(self.height)[:, None])
        return np.stack(np.broadcast_arrays(*ray), axis=-1)

    def empty(self, *batch: int) -> Images:
        """Uninitialised arrays of the right shape and type for each channel."""
        size = (*batch, self.height, self.width)
        return {name: np.empty(size + CHANNELS[name].axes, CHANNELS[name].dtype) for name in self.channels}


class View(NamedTuple):
    """What a renderer is given for each frame, in the camera's frame and in metres. Every number is finite.

    In a batch, every field has one more leading axis. A traced renderer gets JAX arrays.

    Attributes:
        pose: The rigid transform from each body's frame to the camera's.
        scale: A positive factor on each shape, applied before its pose.
        present: Which bodies to draw.
        color: From 0 to 1. It multiplies a mesh's own colours.
        world: The rigid transform from the world's frame to the camera's, which places the floor.
        light_direction: The unit vector towards a distant light.
        light_color: What that light adds to a white surface that faces it.
        ambient: What a white surface shows without that light.
        corner: The row and column, in the camera's image, of the first pixel to draw. It is 0, 0 unless the
            renderer sets `windows`.
    """

    pose: Float[Array, "bodies 4 4"]
    scale: Float[Array, " bodies"]
    present: Bool[Array, " bodies"]
    color: Float[Array, "bodies 3"]
    world: Float[Array, "4 4"]
    light_direction: Float[Array, "3"]
    light_color: Float[Array, "3"]
    ambient: Float[Array, "3"]
    corner: Int[Array, "2"]


def empty_views(frames: int, bodies: int) -> View:
    """An uninitialised batch. A host renderer's arrays always have these types, and are contiguous."""
    shapes = (bodies, 4, 4), (bodies,), (bodies,), (bodies, 3), (4, 4), (3,), (3,), (3,), (2,)
    dtypes = ({"present": bool, "corner": np.int32}.get(name, np.float32) for name in View._fields)
    return View(*(np.empty((frames, *shape), dtype) for shape, dtype in zip(shapes, dtypes, strict=True)))


def pick(views: View, frames: int | slice) -> View:
    """One frame of a batch, or a slice of its frames."""
    return View(*(field[frames] for field in views))


class Backdrops(NamedTuple):
    """What is behind the bodies in a batch of colour images. `None` stands for the renderer's own floor or sky.

    An axis of length 1 is shared by all frames, or by all of a background's rows or columns.

    Attributes:
        floor: A texture that repeats, top row first.
        floor_mapping: From the world's x and y to that texture's u and v, which are as for a `Mesh`.
        background: What each pixel shows where nothing is hit.
    """

    floor: UInt8[Array, "#frames rows columns 3"] | None = None
    floor_mapping: Float[Array, "#frames 2 2"] = np.eye(2, dtype=np.float32)[None]
    background: UInt8[Array, "#frames #height #width 3"] | None = None

    def of_frames(self, frames: slice) -> Self:
        return type(self)(*(field if field is None or len(field) == 1 else field[frames] for field in self))


MOST_ANTIALIAS, MOST_SAMPLES_ACROSS = 8, 16_384


def color_options(setup: Setup, antialias: Any, shadows: Any) -> tuple[int, bool]:
    """These two options of a bundled renderer, checked. The first becomes the samples along a pixel's side."""
    if not isinstance(shadows, bool | np.bool_):
        raise ValueError(f"shadows must be True or False, not {shadows!r}")
    samples = 1 + antialias if isinstance(antialias, bool) else antialias
    if not isinstance(samples, Integral) or not 1 <= int(samples) <= MOST_ANTIALIAS:
        raise ValueError(
            f"antialias is the number of samples along each side of a pixel, from 1 to {MOST_ANTIALIAS}, "
            f"not {antialias!r}"
        )
    if (side := max(setup.width, setup.height)) * int(samples) > max(side, MOST_SAMPLES_ACROSS):
        raise ValueError(
            f"antialias={samples} takes {side * int(samples):,} samples across an image of {side:,} pixels, "
            f"and the limit is {MOST_SAMPLES_ACROSS:,}"
        )
    return int(samples), bool(shadows)


def supersampled(setup: Setup, n: int) -> Setup:
    """The same view, with n × n pixels in the place of each."""
    fx, fy, cx, cy = setup.fx * n, setup.fy * n, setup.cx * n + (n - 1) / 2, setup.cy * n + (n - 1) / 2
    return replace(setup, width=setup.width * n, height=setup.height * n, fx=fx, fy=fy, cx=cx, cy=cy)


@dataclass(frozen=True)
class Traits:
    """What a renderer may say about itself, as attributes of its class or function.

    Attributes:
        channels: Those it can draw.
        thread_safe: Calls may come from any thread, several at once. Otherwise it is made, called and closed
            on one thread of its own.
        windows: It honours `View.corner`. Otherwise a window is cut from its whole image.
        backdrops: Its `render_batch` takes `Backdrops` as a third argument. Only bundled renderers set this.
    """

    channels: tuple[str, ...] = ("depth", "segmentation")
    thread_safe: bool = False
    windows: bool = False
    backdrops: bool = False

    @classmethod
    def of(cls, backend: Any) -> Self:
        """The traits that `backend` sets, and the defaults for the rest."""
        return cls(**{f.name: getattr(backend, f.name) for f in fields(cls) if hasattr(backend, f.name)})
