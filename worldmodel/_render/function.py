"""`renderer`, which joins a world, a camera and a back end into a function of a scene."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from worldmodel_renderers import Setup, View
from worldmodel_renderers._host import Batched, check_options, is_traced
from worldmodel_renderers._protocol import CHANNELS, Backdrops, Images, Traits
from worldmodel_renderers._registry import Backend, find, name_of
from worldmodel_renderers.shapes._base import decimate

from .._geometry.camera import Camera
from .._geometry.scene import Scene
from .._runtime import checks
from .._world import World
from . import frame
from .backdrop import Backdrop, backdrop_arrays
from .choice import AUTO, DIFFERENTIABLE, choose
from .drawing import Draw, OnHost, Traced, with_gradients_of
from .frame import DERIVED_FROM, Frame
from .view import Light, RenderCall, extrapolated, notify_handlers, view_of


def renderer(
    world: World,
    camera: Camera,
    backend: str | Backend = "raster",
    channels: Sequence[str] = ("depth", "segmentation"),
    *,
    mount: str | None = None,
    window: tuple[int, int] | None = None,
    max_triangles: int | None = None,
    gradients_from: "Renderer | None" = None,
    processes: int | None = None,
    timeout: float = 60.0,
    **options: Any,
) -> "Renderer":
    """Make `render(scene, camera_pose=None) -> Frame`, which works under `jit`, `vmap`, `scan` and `shard_map`.

    Args:
        backend: "raster", "jax", "pyrender", another installed name, "module:name", or your own class or
            function. "auto" chooses for the device. `worldmodel renderers` lists those that are installed.
        channels: The images that a `Frame` will hold.
        mount: The name of a body that carries the camera, in place of `camera.mount`.
        window: Draw only this many rows and columns of the image, from the `corner` given with each scene.
        max_triangles: Draw a simplified copy of any mesh that has more triangles.
        gradients_from: A differentiable renderer of the same world and camera, whose gradients this one uses.
        processes: Run a host renderer in this many processes, if it is slow, not thread-safe, or may crash.
        timeout: The seconds that those processes may go without finishing a frame.
        **options: Go to the back end: `antialias` and `shadows` for "raster" and "pyrender", `threads` for
            "raster", and `softness` for "jax".
    """
    if not isinstance(world, World) or not isinstance(camera, Camera):
        given = f"{type(world).__name__} and a {type(camera).__name__}"
        raise TypeError(f"renderer takes a World and then a Camera, not a {given}")
    channels = (channels,) if isinstance(channels, str) else tuple(dict.fromkeys(channels))
    if backend == AUTO:
        backend = choose(options, on_host=processes is not None)
        if backend != DIFFERENTIABLE and gradients_from is None:  # so that it has gradients on every device
            shared: dict[str, Any] = {"window": window, "max_triangles": max_triangles}
            gradients_from = renderer(world, camera, DIFFERENTIABLE, channels, **shared)
    name, backend = name_of(backend), find(backend)
    check_options(backend, options)
    traits = Traits.of(backend)
    size, mount = _window_size(camera, window), camera.mount if mount is None else mount
    if mount is not None and mount not in world.names:
        raise ValueError(
            f"there is no body {mount!r} to mount the camera on. {checks.choices(mount, world.names)}"
        )
    mount_index = None if mount is None else world.names.index(mount)

    shapes = tuple(body.shape for body in world.bodies)
    if max_triangles is not None:
        shapes = tuple(decimate(shape, checks.count("max_triangles", max_triangles)) for shape in shapes)
    height, width = size if traits.windows else (camera.height, camera.width)
    lens = camera.fx, camera.fy, camera.cx, camera.cy, camera.near, camera.far
    setup = Setup(shapes, world.floor, width, height, *lens, _to_draw(channels, traits, name))
    if gradients_from is not None:
        _check_gradient_source(gradients_from, world, camera, size, channels)

    drawing: OnHost | Traced
    if is_traced(backend):
        if processes is not None:
            raise ValueError(f"the renderer {name} runs inside the JAX program, so it cannot use processes")
        drawing = Traced(backend, setup, options)
    elif processes is not None:
        from worldmodel_renderers._processes import Pool

        limits = checks.count("processes", processes, 1024), checks.positive("timeout", timeout)
        drawing = OnHost(partial(Pool, backend, setup, options, *limits), setup, name, thread_safe=True)
    else:
        drawing = OnHost(partial(Batched, backend, setup, options), setup, name, traits.thread_safe)
    return Renderer(world, camera, channels, name, drawing, size, traits, mount_index, gradients_from)


@dataclass(eq=False, repr=False)
class Renderer:
    """A function from a scene to a `Frame`, which `renderer` makes. Close it, or use `with`, to free it."""

    world: World
    camera: Camera
    channels: tuple[str, ...]
    _name: str
    _drawing: OnHost | Traced | None
    _size: tuple[int, int]
    _traits: Traits
    _mount: int | None
    _gradients_from: "Renderer | None"

    def __call__(
        self,
        scene: Scene,
        camera_pose: ArrayLike | None = None,
        *,
        light: Light | None = None,
        corner: ArrayLike | tuple[int, int] | None = None,
        next_scene: Scene | None = None,
        next_camera_pose: ArrayLike | None = None,
        backdrop: Backdrop | None = None,
    ) -> Frame:
        """Draw one scene. Use `jax.vmap` for many scenes, or many cameras.

        Args:
            camera_pose: Camera-to-world, in place of the camera's own.
            light: In place of the default `Light()`.
            corner: The row and column at which the `window` starts. It is moved as far as needed to fit.
            next_scene: Where `flow` leads. By default, bodies keep their velocities for one step.
            next_camera_pose: Likewise. By default, the camera stays where it is, or on its mount.
            backdrop: The floor's texture and the background, in colour images.
        """
        camera_pose = _checked_pose(self.camera.pose if camera_pose is None else camera_pose)
        light = light if light is not None and self._has_color else Light()
        view_from = partial(view_of, light=light, corner=self._clipped_corner(corner), mount=self._mount)
        self.world._check_scene(scene)
        view, valid = view_from(scene, camera_pose)
        notify_handlers(RenderCall(tuple(self.world.bodies), scene.pose, self._size, self.camera, view))

        later = None
        if "flow" in self.channels:
            next_scene = extrapolated(scene, self.world.dt) if next_scene is None else next_scene
            self.world._check_scene(next_scene)
            moved = camera_pose if next_camera_pose is None else _checked_pose(next_camera_pose)
            later, stays_valid = view_from(next_scene, moved)
            valid &= stays_valid
        elif next_scene is not None or next_camera_pose is not None:
            raise ValueError("only 'flow' uses a next scene or camera pose, and it is not among the channels")

        draw: Draw = self._draw
        if self._gradients_from is not None:
            draw = with_gradients_of(draw, self._gradients_from._draw)
        images = draw(view, valid, self._backdrop_arrays(backdrop, view.corner))
        if "points" in self.channels:
            images["points"] = frame.points(self.camera, view.corner, images["depth"])
        if later is not None:
            flow = frame.flow(self.camera, view, later, images["depth"], images["segmentation"])
            images["flow"] = jnp.where(valid, flow, jnp.nan)
        return Frame(valid, **{channel: images[channel] for channel in self.channels})

    def close(self) -> None:
        """Free the back end's threads, processes and memory. Closing twice is harmless."""
        drawing, self._drawing = self._drawing, None
        if drawing is not None:
            drawing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Renderer({self._name}, {self._size[1]} × {self._size[0]}, {', '.join(self.channels)})"

    @property
    def _has_color(self) -> bool:
        return "rgb" in self.channels or "color" in self.channels

    def _backdrop_arrays(self, backdrop: Backdrop | None, corner: Array) -> Backdrops | None:
        if backdrop is None or not self._has_color:
            return None
        if not self._traits.backdrops:
            raise ValueError(f"the renderer {self._name} cannot draw a backdrop: use raster or pyrender")
        whole = self.camera.height, self.camera.width
        arrays = backdrop_arrays(backdrop, whole)
        if arrays.background is None or not self._traits.windows or self._size == whole:
            return arrays
        return arrays._replace(
            background=_cut(jnp.broadcast_to(arrays.background, (*whole, 3)), corner, self._size)
        )

    def _draw(self, view: View, valid: Array, backdrop: Backdrops | None) -> Images:
        if self._drawing is None:
            raise RuntimeError(f"the renderer {self._name} has been closed")
        if not self._has_color:
            view = view._replace(color=jax.lax.stop_gradient(view.color))
        if self._traits.windows or self._size == (self.camera.height, self.camera.width):
            images = dict(self._drawing(view, valid, backdrop))
        else:
            whole = self._drawing(view._replace(corner=jnp.zeros_like(view.corner)), valid, backdrop)
            images = {name: _cut(image, view.corner, self._size) for name, image in whole.items()}
        if "color" in self.channels and "color" not in images:
            images["color"] = jnp.where(valid, images["rgb"] / jnp.float32(255), jnp.nan)
        return images

    def _clipped_corner(self, corner: Any) -> Array:
        room = self.camera.height - self._size[0], self.camera.width - self._size[1]
        if corner is None:
            return jnp.zeros(2, jnp.int32)
        corner = jnp.asarray(corner)
        if corner.shape != (2,) or corner.dtype.kind not in "iu":
            raise ValueError(f"corner must be two integers, not {corner.dtype} of shape {corner.shape}")
        return jnp.clip(corner.astype(jnp.int32), 0, jnp.array(room, jnp.int32))


def _to_draw(channels: tuple[str, ...], traits: Traits, name: str) -> tuple[str, ...]:
    """The channels that the back end must draw, for a frame to hold `channels`."""
    drawn = set(traits.channels)
    possible = [
        *traits.channels,
        *(c for c, needs in DERIVED_FROM.items() if c not in drawn and drawn >= {*needs}),
    ]
    if not channels:
        raise ValueError(f"channels is empty. {checks.choices('', possible)}")
    for channel in channels:
        if channel not in possible:
            raise ValueError(
                f"the renderer {name} has no channel {channel!r}. {checks.choices(channel, possible)}"
            )
    needed = {need for c in channels for need in ((c,) if c in drawn else DERIVED_FROM[c])}
    return tuple(channel for channel in CHANNELS if channel in needed)


def _window_size(camera: Camera, window: Any) -> tuple[int, int]:
    if window is None:
        return camera.height, camera.width
    if not isinstance(window, Sequence) or len(window) != 2:
        raise ValueError(f"window must be (rows, columns), not {window!r}")
    rows = checks.count("window rows", window[0], camera.height)
    return rows, checks.count("window columns", window[1], camera.width)


def _check_gradient_source(
    source: Any, world: World, camera: Camera, size: tuple[int, int], channels: tuple[str, ...]
) -> None:
    if not isinstance(source, Renderer) or not isinstance(source._drawing, Traced):
        raise ValueError(
            "gradients_from must be an open, differentiable renderer, such as "
            f"renderer(world, camera, 'jax', softness=1), not {source!r}"
        )
    if (source.world.names, source.camera, source._size) != (world.names, camera, size):
        raise ValueError("gradients_from must have the same bodies, camera and window as this renderer")
    if missing := _differentiable(channels) - _differentiable(source.channels):
        raise ValueError(f"gradients_from needs the channels {sorted(missing)} as well")


def _differentiable(channels: tuple[str, ...]) -> set[str]:
    """The images through which gradients reach these channels."""
    return {"depth" if c in ("points", "flow") else c for c in channels} - {"rgb", "segmentation"}


def _checked_pose(pose: Any) -> Array:
    if isinstance(pose, Camera):
        raise TypeError(
            "render takes a camera's pose, such as camera.pose. Other intrinsics need another renderer."
        )
    pose = jnp.asarray(pose, float)
    if pose.shape != (7,):
        raise ValueError(
            f"a camera pose is a position and a quaternion, of shape (7,), not {pose.shape}. "
            "Use jax.vmap(render, (None, 0)) for several cameras."
        )
    return pose


def _cut(image: Array, corner: Array, size: tuple[int, int]) -> Array:
    rows = jax.lax.dynamic_slice_in_dim(image, corner[0], size[0], axis=0)
    return jax.lax.dynamic_slice_in_dim(rows, corner[1], size[1], axis=1)
