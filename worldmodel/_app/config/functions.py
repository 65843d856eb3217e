"""The Python functions that a config names. Importing them runs their code."""

import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from ..._runtime import checks
from ..._runtime.user_code import is_users
from .schema import Section


def import_named(reference: str, folder: Path) -> Any:
    """What `file.py:name` or `module:name` refers to. Files and modules are looked for in `folder` too."""
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise ValueError(f"expected file.py:function or module:function, not {reference!r}")
    if where.endswith(".py"):
        module = _import_file(folder / where)
    else:
        _search(folder)
        module = importlib.import_module(where)
    if not callable(found := getattr(module, name, None)):
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{where} has no function {name!r}. {checks.choices(name, own) if own else ''}")
    return found


def parameters_of(function: Callable[..., Any], supplied: Collection[str]) -> type[Section]:
    """A section with a key for each of the function's arguments that is not `supplied`, typed as annotated."""
    try:
        hints = typing.get_type_hints(function, include_extras=True)
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        hints = {}
    arguments = inspect.signature(function).parameters.values()
    keys: dict[str, Any] = {
        a.name: (hints.get(a.name, Any), ... if a.default is a.empty else a.default)
        for a in arguments
        if a.name not in supplied and a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)
    }
    open_ended = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)

    class Base(Section):
        model_config = ConfigDict(extra="allow" if open_ended else "forbid", protected_namespaces=())

    return create_model("Parameters", __base__=Base, **keys)


def own_modules(function: Callable[..., Any]) -> list[Path]:
    """The files of the user's modules that have been imported from the function's folder or below it."""
    home = getattr(sys.modules.get(function.__module__), "__file__", None)
    files = [
        Path(file).resolve()
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__")) and is_users(name, file)
    ]
    return sorted(file for file in files if home and file.is_relative_to(Path(home).resolve().parent))


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    _search(path.parent)
    # Under its own name where that is free, so that worker processes and the files beside it find it too.
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found is not None and found.origin and Path(found.origin).resolve() == path.resolve():
        return importlib.import_module(path.stem)
    spec = importlib.util.spec_from_file_location(f"_worldmodel_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
