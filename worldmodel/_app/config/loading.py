"""From a config's name to the world, renderer and function that it describes. Importing the function runs its code."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, create_model

from ..._geometry.camera import Camera
from ..._render import renderer
from ..._runtime import checks
from ..._runtime.provenance import files_read
from ..._runtime.yaml_text import KeyPath
from ..._world import World
from ..user_code import is_users
from .schema import Config, Section, Stage
from .sources import Source

# A function is given those of these that it has an argument for.
SUPPLIED = ("world", "camera", "render")

_is_users = cache(is_users)  # asked of thousands of modules, for each run of a sweep


@dataclass(frozen=True)
class LoadedConfig:
    """A config that has passed every check that needs no compiling.

    Attributes:
        resolved: The config as plain data, with every default filled in and every path absolute.
        files: The SHA-256 of each file that it names, of those that they name in turn, and of the user's modules
            that its function imports.
        world: None if the function needs none.
    """

    resolved: dict[str, Any]
    files: dict[str, str]
    world: World | None
    camera: Camera
    function: partial[Any]
    _make_renderer: Callable[[], Any]

    @contextmanager
    def episode(self) -> Iterator[Callable[[], Any]]:
        """The function with all its arguments bound. Its renderer closes afterwards."""
        wanted = inspect.signature(self.function).parameters
        given = {name: getattr(self, name) for name in ("world", "camera") if name in wanted}
        if "render" not in wanted:
            yield partial(self.function, **given)
            return
        with self._make_renderer() as render:
            yield partial(self.function, **given, render=render)


def load_config(name: str, overrides: Sequence[str] = (), cwd: Path | None = None) -> LoadedConfig:
    """Read a YAML file or a bundled config, apply `KEY=VALUE` overrides, and build what it describes."""
    source = Source(name, overrides, cwd)
    if "experiment" in source.data and "episode" not in source.data:
        raise ValueError(f"{name} names an experiment, not an episode: use `worldmodel run`")
    return build(source, source.validate(Config), "episode", SUPPLIED)


def build(source: Source, config: Stage, kind: str, supplied: Collection[str]) -> LoadedConfig:
    """`kind` is the key that names the function, whose arguments come from `parameters` unless `supplied`."""
    paths = list(resolve_paths(config, (), source))

    with source.errors_at(kind):
        function = import_named(getattr(config, kind), source.folder((kind,)))
    parameters = source.validate(parameters_of(function, supplied), ("parameters",))
    paths += resolve_paths(parameters, ("parameters",), source)

    world = None
    if config.bodies or {"world", "render"} & inspect.signature(function).parameters.keys():
        with files_read() as assets:
            world = _world(source, config)
        paths += assets
    with source.errors_at("camera"):
        camera = config.camera.build()

    def make_renderer() -> Any:
        assert world is not None
        with source.errors_at("renderer_options" if config.renderer_options else "renderer"):
            own = ":" in config.renderer
            backend = import_named(config.renderer, source.folder(("renderer",))) if own else config.renderer
            return renderer(world, camera, backend, config.channels, **config.renderer_options)

    resolved: dict[str, Any] = config.model_dump(mode="json") | {
        "parameters": parameters.model_dump(mode="json", fallback=repr)
    }
    for key in (kind, "renderer"):
        file, _, attribute = resolved[key].rpartition(":")
        if file.endswith(".py"):
            paths.append(source.path((key,), Path(file)))
            resolved[key] = f"{paths[-1]}:{attribute}"
    files = digests([*paths, *own_modules(function)])
    return LoadedConfig(resolved, files, world, camera, partial(function, **dict(parameters)), make_renderer)


def resolve_paths(section: Section | dict[str, Any], place: KeyPath, source: Source) -> Iterator[Path]:
    """Make every path in `section` absolute, in place."""
    values = section if isinstance(section, dict) else vars(section)
    for key, value in values.items():
        if isinstance(value, Path):
            values[key] = source.path((*place, key), value)
            yield values[key]
        elif isinstance(value, Section | dict):
            yield from resolve_paths(value, (*place, key), source)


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
        if (file := getattr(module, "__dict__", {}).get("__file__")) and _is_users(name, file)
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


def _world(source: Source, config: Stage) -> World:
    bodies = []
    for name, body in config.bodies.items():
        if body is not None:
            with source.errors_at("bodies", name):
                bodies.append(body.build(name))
    with source.errors_at("world"):
        return config.world.build(bodies)


def digests(paths: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each of these that is a file."""
    return {str(path): _digest(path) for path in paths if path.is_file()}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
