"""From a config's name to the world, renderer and function that it describes."""

import hashlib
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..._geometry.camera import Camera
from ..._render import renderer
from ..._world import World
from .functions import import_named, own_modules, parameters_of
from .schema import Config, Section, Stage
from .sources import Source
from .yaml_text import Place

# A function is given those of these that it has an argument for.
SUPPLIED = ("world", "camera", "render")


@dataclass(frozen=True)
class LoadedConfig:
    """A config that has passed every check that needs no compiling.

    Attributes:
        resolved: The config as plain data, with every default filled in and every path absolute.
        files: The SHA-256 of each file that it names, and of the user's modules that its function imports.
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

    with source.blame(kind):
        function = import_named(getattr(config, kind), source.folder((kind,)))
    parameters = source.validate(parameters_of(function, supplied), ("parameters",))
    paths += resolve_paths(parameters, ("parameters",), source)

    world = None
    if config.bodies or {"world", "render"} & inspect.signature(function).parameters.keys():
        world = _world(source, config)
    with source.blame("camera"):
        camera = config.camera.build()

    def make_renderer() -> Any:
        assert world is not None
        with source.blame("renderer"):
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
    files = {str(path): _digest(path) for path in [*paths, *own_modules(function)] if path.is_file()}
    return LoadedConfig(resolved, files, world, camera, partial(function, **dict(parameters)), make_renderer)


def resolve_paths(section: Section | dict[str, Any], place: Place, source: Source) -> Iterator[Path]:
    """Make every path in `section` absolute, in place."""
    values = section if isinstance(section, dict) else vars(section)
    for key, value in values.items():
        if isinstance(value, Path):
            values[key] = source.path((*place, key), value)
            yield values[key]
        elif isinstance(value, Section | dict):
            yield from resolve_paths(value, (*place, key), source)


def _world(source: Source, config: Stage) -> World:
    bodies = []
    for name, body in config.bodies.items():
        if body is not None:
            with source.blame("bodies", name):
                bodies.append(body.build(name))
    with source.blame("world"):
        return config.world.build(bodies)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
