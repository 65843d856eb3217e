"""From a renderer's name to its class or function."""

import difflib
import pkgutil
from collections.abc import Callable
from importlib import metadata
from typing import Any

Backend = Callable[..., Any]

ENTRY_POINT_GROUP = "worldmodel.renderers"
BUNDLED = {
    "raster": "worldmodel_renderers._raster:Raster",
    "jax": "worldmodel_renderers._jax:Jax",
    "pyrender": "worldmodel_renderers._pyrender:Pyrender",
}


def installed() -> dict[str, str]:
    """Each renderer's name and its `module:name`. A package cannot take the name of a bundled one."""
    plugged = {point.name: point.value for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return BUNDLED | {name: plugged[name] for name in sorted(plugged.keys() - BUNDLED.keys())}


def find(backend: str | Backend) -> Backend:
    """The class or function that `backend` stands for: itself, an installed name, or `module:name`."""
    found = _load(backend) if isinstance(backend, str) else backend
    if isinstance(found, type) and not any(hasattr(found, m) for m in ("render", "render_batch", "trace")):
        raise ValueError(f"the renderer {name_of(backend)} needs a method render, render_batch or trace")
    if not callable(found):
        raise ValueError(
            f"a renderer is a name, a class or a function of (setup, view), not {found!r}. "
            "Pass a class itself, not an instance: it is made with the shapes and the camera."
        )
    return found


def name_of(backend: str | Backend) -> str:
    """What to call a renderer in a message."""
    return backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)


def _load(name: str) -> Any:
    target = name if ":" in name else BUNDLED.get(name) or installed().get(name)
    if target is None:
        close = difflib.get_close_matches(name, installed(), n=1)
        raise ValueError(
            f"there is no renderer {name!r}. {f'Did you mean {close[0]!r}? ' if close else ''}"
            f"Choose from {', '.join(installed())}, or name your own as module:name."
        )
    try:
        return pkgutil.resolve_name(target)
    except (ImportError, AttributeError, OSError, ValueError) as error:
        raise ValueError(f"the renderer {name!r} cannot be loaded: {error}") from error
