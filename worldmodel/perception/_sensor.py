"""`SensorNoise`, the distribution of a real depth or RGB-D frame."""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import Distribution, constraints

from .._distributions import DepthNoise
from .._geometry.camera import Camera
from .._geometry.scene import Scene
from .._render import Light, Renderer
from .._runtime import checks
from .._runtime.host import HostFunction, host_function
from ._evidence import NO_RGB, log_ratios, tally
from ._faults import sensed_color, sensed_depth
from ._features import features_of
from ._search import PoseSearch
from ._shapes import extent_of, has_colors


class SensorNoise(Distribution):
    """What a real camera gives of a scene that also holds things which the world leaves out.

    A value is depth, (height, width), in metres and 0 where there is none. With `color`, it is (height, width, 4): red,
    green and blue from 0 to 1, and then depth.

    The noise at each range, the blur, the rate of holes and the background are estimated from the observed frame.
    `log_prob` is relative to a frame in which none of the world shows, and has no gradient.

    Args:
        render: A renderer with the channels "depth" and "segmentation". With "rgb" too, bodies' hues are compared.
        sigma, blur: Only for samples: the noise at one metre, and how many pixels share an error.
        **view: Go to `render`, as `camera_pose` and `light` do. Without a `light`, colours are not shaded.
    """

    pytree_data_fields = ("depth", "labels", "rgb", "lens", "sizes", "colors", "colored", "faults")
    _skips_nan = True
    _proposal = PoseSearch()

    def __init__(
        self,
        render: Renderer,
        scene: Scene,
        *,
        color: bool = False,
        sigma: ArrayLike = 0.002,
        blur: ArrayLike = 1.0,
        **view: Any,
    ) -> None:
        if not isinstance(render, Renderer):
            raise TypeError(f"SensorNoise takes a renderer and then a scene, not a {type(render).__name__}")
        if missing := {"depth", "segmentation"} - set(render.channels):
            raise ValueError(f"SensorNoise needs the renderer to have the channel {missing.pop()!r}")
        for name, value in ("sigma", sigma), ("blur", blur):
            if isinstance(value, int | float):
                checks.positive(f"{name} of SensorNoise", value)
        if "rgb" in render.channels:  # shading from a light that is not the real one would turn hues grey
            view.setdefault("light", Light(color=0.0, ambient=1.0))
        frame, camera, bodies = render(scene, **view), render.camera, render.world.bodies
        if render._size != (camera.height, camera.width):
            raise ValueError("SensorNoise needs the camera's whole image, and this renderer draws a window")
        self.depth, self.labels, self.rgb = frame.depth, frame.segmentation, frame.rgb if color else None
        self.lens = np.array([camera.fx, camera.fy, camera.cx, camera.cy], np.float32)
        self.sizes = scene.scale * np.array([extent_of(body.shape).size for body in bodies], np.float32)
        self.colored = np.array([self.rgb is not None and has_colors(body) for body in bodies])
        self.colors, self.faults = scene.color, (sigma, blur)
        super().__init__((), (camera.height, camera.width, 4)[: 2 + bool(color)], validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        if sample_shape:
            keys = jax.random.split(key, sample_shape[0])
            return jax.vmap(lambda key: self.sample(key, sample_shape[1:]))(keys)
        color = None
        if len(self.event_shape) == 3:
            flat = jnp.vstack([self.colors, jnp.full((1, 3), 0.5)])[self.labels]
            color = flat if self.rgb is None else self.rgb / np.float32(255)
        frame: Array = _sampler(self.event_shape)(
            jax.random.bits(key, (2,)), self.depth, color, self.lens, self.faults
        )
        return frame

    def log_prob(self, value: Any) -> Array:
        if jnp.shape(value)[-len(self.event_shape) :] != self.event_shape:
            hint = "" if len(self.event_shape) == 3 else " For red, green, blue and depth, give color=True."
            raise ValueError(
                f"the frame has shape {jnp.shape(value)}, but SensorNoise gives {self.event_shape}.{hint}"
            )
        if jnp.ndim(value) > len(self.event_shape):
            return jax.vmap(self.log_prob)(value)
        found = _log_ratio(value, self.lens, self.depth, self.labels, self.rgb, self.sizes, self.colored)
        return jnp.where(jnp.isnan(jnp.asarray(self.depth)[0, 0]), jnp.nan, found).astype(float)

    @staticmethod
    def prepare(frame: np.ndarray, camera: Camera) -> np.ndarray:
        """Estimate a frame's noise and planes ahead of time, as on a camera's own thread. It returns the frame."""
        features_of(checked_frame(frame, camera), (camera.fx, camera.fy, camera.cx, camera.cy))
        return frame

    def _unit_warning(self, observed: np.ndarray) -> str | None:
        if len(self.event_shape) == 2:
            return DepthNoise._unit_warning(observed[..., ::4, ::4])
        if observed[..., ::4, ::4, :3].max(initial=0) > 2:
            return "colours are from 0 to 1, and come before depth. If they are bytes, divide them by 255."
        return DepthNoise._unit_warning(observed[..., ::4, ::4, 3])


def checked_frame(frame: np.ndarray, camera: Camera) -> np.ndarray:
    """A value of `SensorNoise` for this camera, with 0 in place of NaN."""
    size = camera.height, camera.width
    if np.shape(frame) not in (size, (*size, 4)):
        raise ValueError(
            f"the frame has shape {np.shape(frame)}, but the camera gives {size} or {(*size, 4)}"
        )
    return np.asarray(np.nan_to_num(frame))


def _likelihood(
    frames: np.ndarray,
    lens: np.ndarray,
    depth: np.ndarray,
    labels: np.ndarray,
    rgb: np.ndarray | None,
    sizes: np.ndarray,
    colored: np.ndarray,
) -> np.ndarray:
    """Each argument has a row for each sample, or one for all."""
    count = max(map(len, (frames, lens, depth, sizes)))

    def rows(array: np.ndarray, run: slice) -> np.ndarray:
        return np.broadcast_to(array, (count, *array.shape[1:]))[run]

    runs = [slice(0, count)] if len(frames) == len(lens) == 1 else [slice(i, i + 1) for i in range(count)]
    sums = [
        tally(
            features_of(rows(frames, run)[0], rows(lens, run)[0]),
            rows(depth, run),
            rows(labels, run),
            NO_RGB if rgb is None else rows(rgb, run),
            rows(sizes, run),
            colored[0],
        )
        for run in runs
    ]
    return log_ratios(np.concatenate(sums))


_likelihood.__name__ = "SensorNoise"
_log_ratio = host_function(_likelihood, jax.ShapeDtypeStruct((), np.float32), batched=True)


@cache
def _sampler(shape: tuple[int, ...]) -> HostFunction:
    def sense(seed: np.ndarray, depth: np.ndarray, color: Any, lens: np.ndarray, faults: Any) -> np.ndarray:
        rng, (sigma, blur) = np.random.default_rng(seed), map(float, faults)
        if np.isnan(depth).any():
            return np.full(shape, np.nan)
        sensed = sensed_depth(rng, depth, lens[0], sigma, max(blur, 1))
        return sensed if color is None else np.dstack([sensed_color(rng, color, lens[0]), sensed])

    return host_function(sense, jax.ShapeDtypeStruct(shape, np.float32))
