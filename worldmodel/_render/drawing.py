"""Render a view on the host, or inside the JAX program."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from worldmodel_renderers import Setup, View
from worldmodel_renderers._host import Batched, check_images
from worldmodel_renderers._protocol import CHANNELS, Backdrops, Images, empty_views
from worldmodel_renderers._registry import Backend, name_of

from .._runtime.host import host_function

if TYPE_CHECKING:
    from worldmodel_renderers._processes import Pool

Draw = Callable[[View, Array, Backdrops | None], Images]
"""Takes a view, whether it is valid, and any backdrop. The floating-point images of an invalid view are NaN."""


class OnHost:
    """A host renderer as a JAX function, with one host call for each batch."""

    def __init__(
        self, make: Callable[[], "Batched | Pool"], setup: Setup, name: str, thread_safe: bool
    ) -> None:
        made: list[Batched | Pool] = []

        def render(packed: np.ndarray, backdrops: Backdrops | None, out: Images) -> None:
            if backdrops is not None:  # the frames may differ in nothing else
                packed = np.broadcast_to(packed, (len(out["rgb"]), packed.shape[1]))
            views, valid = _unpack(packed, len(setup.shapes))
            for image in out.values():
                _ask_for_huge_pages(image)
            made[0].render_batch(views, out, backdrops)
            if not valid.all():
                for image in out.values():
                    if image.dtype.kind == "f":
                        image[~valid] = np.nan

        render.__name__ = f"the renderer {name}"
        size = setup.height, setup.width
        result = {c: jax.ShapeDtypeStruct(size + CHANNELS[c].axes, CHANNELS[c].dtype) for c in setup.channels}
        self._function = host_function(
            render, result, batched=True, in_place=True, own_thread=not thread_safe
        )
        try:
            made.append(self._function.on_thread(make))
        except BaseException:
            self._function.close()
            raise
        self._made = made

    def __call__(self, view: View, valid: Array, backdrop: Backdrops | None) -> Images:
        return self._function(_pack(view, valid), backdrop)

    def close(self) -> None:
        # JAX returns arrays before it has computed them, and some may still be waiting for this renderer.
        for array in jax.live_arrays():
            with suppress(Exception):
                array.block_until_ready()
        try:
            self._function.on_thread(self._made.pop().close)
        finally:
            self._function.close()


class Traced:
    """A renderer that JAX can trace, and so batch and differentiate by itself."""

    def __init__(self, backend: Backend, setup: Setup, options: Mapping[str, Any]) -> None:
        made = self._made = backend(setup, **options)

        def draw(view: View, valid: Array) -> Images:
            images = check_images(made.trace(view), setup, name_of(backend))
            images = {name: jnp.asarray(image, CHANNELS[name].dtype) for name, image in images.items()}
            return {n: jnp.where(valid, i, jnp.nan) if i.dtype.kind == "f" else i for n, i in images.items()}

        self._draw = jax.jit(draw)

    def __call__(self, view: View, valid: Array, backdrop: Backdrops | None) -> Images:
        return self._draw(view, valid)

    def close(self) -> None:
        if hasattr(self._made, "close"):
            self._made.close()


def with_gradients_of(draw: Draw, lender: Draw) -> Draw:
    """Give the images of `draw`, and the derivatives of those of `lender`, which runs only if they are taken."""
    borrowing = jax.custom_jvp(draw)

    @borrowing.defjvp
    def _(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Images, Images]:
        images = borrowing(*primals)
        _, changes = jax.jvp(lender, primals, tangents)
        return images, {
            name: changes[name] if image.dtype.kind == "f" else np.zeros(image.shape, jax.dtypes.float0)
            for name, image in images.items()
        }

    return borrowing


@jax.jit
def _pack(view: View, valid: Array) -> Array:
    """One array crosses the boundary in a fraction of the time that ten take."""
    return ravel_pytree((view, valid))[0].astype(jnp.float32)


def _unpack(packed: np.ndarray, bodies: int) -> tuple[View, np.ndarray]:
    views, start = empty_views(len(packed), bodies), 0
    for field in views:
        field[:] = packed[:, start : start + field[0].size].reshape(field.shape)
        start += field[0].size
    return views, packed[:, -1] > 0


def _ask_for_huge_pages(array: np.ndarray) -> None:
    """As NumPy does for its own arrays. Faulting in a fresh one by 4 kB pages takes longer than drawing on it."""
    if sys.platform == "linux" and array.nbytes >= 2**22:
        start = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
        length = array.ctypes.data + array.nbytes - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
