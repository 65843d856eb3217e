"""Imports of the optional dependencies."""

from importlib import import_module
from typing import Any


def require(module: str, extra: str, feature: str) -> Any:
    """The module. If it is not installed, the error names the extra that has it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs the extra {extra!r} ({error}): "
            f"pip install 'worldmodel[{extra}]', or uv sync --extra {extra}",
            name=error.name,
        ) from None
