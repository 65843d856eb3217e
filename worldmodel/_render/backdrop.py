"""The floor's texture and the background of colour images, from what users give to what renderers take."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, UInt8

from worldmodel_renderers._protocol import Backdrops


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Backdrop:
    """What is behind the bodies in a colour image. Any field may differ from sample to sample.

    The floor and the background are each one colour, of shape (3,), or an image of shape (rows, columns, 3), with its
    top row first. Values are `uint8`, or else from 0 to 1.

    Attributes:
        floor: Repeats across the floor, which is lit and shaded. Seen from above, its top is towards +y.
        background: Shows unlit wherever nothing is hit. It is stretched to the size of the camera's image.
        floor_size: The metres that the floor's image spans: one number, or its width and then its height.
        floor_angle: Turns the floor's image anticlockwise about the world's origin, in radians.
    """

    floor: ArrayLike | tuple[float, float, float] | None = None
    background: ArrayLike | tuple[float, float, float] | None = None
    floor_size: ArrayLike | tuple[float, float] = 1.0
    floor_angle: ArrayLike = 0.0


def backdrop_arrays(backdrop: Backdrop, size: tuple[int, int]) -> Backdrops:
    """One frame's arrays, with no axis for frames. `size` is that of the camera's image."""
    if not isinstance(backdrop, Backdrop):
        raise TypeError(
            f"backdrop must be a Backdrop, such as wm.Backdrop(background=image), not a {type(backdrop).__name__}"
        )
    floor, background = (_image(name, getattr(backdrop, name)) for name in ("floor", "background"))
    extent, angle = _array(backdrop.floor_size), _array(backdrop.floor_angle)
    if extent.shape not in ((), (2,)) or (isinstance(extent, np.ndarray) and not (extent > 0).all()):
        raise ValueError(
            f"a backdrop's floor_size must be one positive number or two, not {backdrop.floor_size!r}"
        )
    if angle.shape:
        raise ValueError(f"a backdrop's floor_angle must be one number, but has shape {angle.shape}")
    return _converted(floor, background, extent, angle, size)


@partial(jax.jit, static_argnames="size")
def _converted(
    floor: Array | None, background: Array | None, extent: Array, angle: Array, size: tuple[int, int]
) -> Backdrops:
    if background is not None:
        # An axis of length 1 stays so, which keeps a plain colour or a gradient small.
        shape = [1 if given == 1 else wanted for given, wanted in zip(background.shape, size, strict=False)]
        if background.shape != (*shape, 3):
            shares = background / 255 if background.dtype == np.uint8 else background.astype(float)
            background = jax.image.resize(shares, (*shape, 3), "linear")
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    mapping = (jnp.array([[cos, sin], [-sin, cos]]) / jnp.broadcast_to(extent, (2,))[:, None]).astype(
        jnp.float32
    )
    mapping = jax.lax.stop_gradient(jnp.where(jnp.isfinite(mapping), mapping, 0))
    return Backdrops(_as_bytes(floor), mapping, _as_bytes(background))


def _image(name: str, value: Any) -> Any:
    """Checked, and with rows and columns."""
    if value is None:
        return None
    image = _array(value)
    if image.dtype.kind not in "biuf":
        raise TypeError(
            f"a backdrop's {name} must be an array of numbers, not {value!r:.60}. "
            "For a file, give PIL.Image.open(path).convert('RGB')."
        )
    if image.ndim not in (1, 3) or image.shape[-1] != 3 or not image.size:
        raise ValueError(
            f"a backdrop's {name} must have shape (3,) or (rows, columns, 3), not {image.shape}. "
            "Convert a grey or RGBA image to RGB, and use jax.vmap for a batch."
        )
    if image.dtype != np.uint8:
        # The values of a traced image are not known, but whole numbers would be bytes of the wrong type.
        is_known = isinstance(image, np.ndarray)
        if (image.max() > 2) if is_known else (image.dtype.kind in "iu" and image.ndim == 3):
            found = f"{image.dtype} up to {image.max():g}" if is_known else image.dtype
            raise ValueError(f"a backdrop's {name} must be uint8, or from 0 to 1, but is {found}")
    return image if image.ndim == 3 else image[None, None]


def _array(value: Any) -> Any:
    """In NumPy if its values are known, so that they can be checked."""
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_traced else np.asarray(value)


def _as_bytes(image: Array | None) -> UInt8[Array, "rows columns 3"] | None:
    if image is None or image.dtype == np.uint8:
        return image
    return jnp.round(255 * jnp.nan_to_num(image.astype(float)).clip(0, 1)).astype(jnp.uint8)
