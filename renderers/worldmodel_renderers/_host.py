"""Adapts any host renderer to one interface: `render_batch`, which writes a batch of images in place."""

import inspect
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from ._protocol import CHANNELS, Backdrops, Images, Setup, View, pick
from ._registry import Backend, name_of


def is_traced(backend: Backend) -> bool:
    """Whether a renderer runs inside the JAX program, not on the host."""
    return hasattr(backend, "trace")


def check_options(backend: Backend, options: Mapping[str, Any]) -> None:
    """Refuse options that the renderer does not take, before it is made or called."""
    signature = inspect.signature(backend)
    given = ("setup",) if isinstance(backend, type) else ("setup", "view")
    try:
        signature.bind(*given, **options)
    except TypeError as error:
        allowed = ", ".join(list(signature.parameters)[len(given) :]) or "none"
        raise ValueError(
            f"the renderer {name_of(backend)} cannot be called with ({', '.join([*given, *options])}): {error}. "
            f"Its own options are: {allowed}."
        ) from None


def check_images(images: Any, setup: Setup, name: str) -> Images:
    """The wanted channels of one frame, once their shapes and kinds are known to be right."""
    if not isinstance(images, Mapping):
        raise ValueError(f"the renderer {name} must return a dict of images, not a {type(images).__name__}")
    for channel in setup.channels:
        if channel not in images:
            raise ValueError(
                f"the renderer {name} returned {list(images)}, without {channel!r}: "
                "give wm.renderer only the channels that it draws"
            )
        dtype, axes = CHANNELS[channel]
        image, shape = images[channel], (setup.height, setup.width, *axes)
        if np.shape(image) != shape:
            raise ValueError(
                f"the renderer {name} returned {channel} of shape {np.shape(image)}, but {setup.height} rows "
                f"of {setup.width} pixels make it {shape}"
            )
        found = getattr(image, "dtype", None) or np.asarray(image).dtype
        if (found.kind == "f") != (np.dtype(dtype).kind == "f"):
            raise ValueError(f"the renderer {name} returned {channel} as {found}, not {np.dtype(dtype)}")
    return {channel: images[channel] for channel in setup.channels}


class Batched:
    """A host renderer of any kind, made in this process."""

    refuses_infinity = True  # off in the conformance suite, which reports it as a finding

    def __init__(self, backend: Backend, setup: Setup, options: Mapping[str, Any]) -> None:
        self.setup, self._name = setup, name_of(backend)
        if isinstance(backend, type):
            self._made = backend(setup, **options)
        else:
            self._made = SimpleNamespace(render=partial(backend, setup, **options))

    def render_batch(self, views: View, out: Images, backdrops: Backdrops | None = None) -> None:
        if hasattr(self._made, "render_batch"):
            self._made.render_batch(views, out, *([] if backdrops is None else [backdrops]))
            return
        for frame in range(len(views.pose)):
            images = self._made.render(pick(views, frame))
            for channel, image in check_images(images, self.setup, self._name).items():
                out[channel][frame] = image
            if self.refuses_infinity and "depth" in out and not np.isfinite(out["depth"][frame]).all():
                raise ValueError(
                    f"the renderer {self._name} returned inf or NaN as depth: where nothing is hit, give 0"
                )

    def close(self) -> None:
        if hasattr(self._made, "close"):
            self._made.close()
