"""A config's values, and where each was written: on a line of the file, or on the command line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from ..._runtime import checks
from ..._runtime.files import read_text
from ..._runtime.yaml_text import MAX_BYTES, KeyPath, YamlError, load
from .schema import Stage

Model = TypeVar("Model", bound=BaseModel)


class Source:
    """The plain data of a config file, with `KEY=VALUE` overrides applied."""

    def __init__(self, name: str, overrides: Sequence[str], cwd: Path | None = None) -> None:
        """`cwd` is the command's working folder, if that is not this process's."""
        self._cwd = cwd or Path.cwd()
        self.file = _find(name, self._cwd)
        try:
            self.data, self._lines = load(read_text(self.file, MAX_BYTES))
        except YamlError as error:
            raise ValueError(f"{self.file}, line {error.line}: {error}") from None
        if not isinstance(self.data, dict):
            raise ValueError(f"{self.file} must hold keys and values, such as `episode: my_file.py:episode`")
        self._overridden: list[KeyPath] = []
        for override in overrides:
            self._apply(override)

    def folder(self, place: KeyPath) -> Path:
        """The folder that a relative path at this key is resolved against."""
        return self._cwd if self.is_overridden(place) else self.file.resolve().parent

    def path(self, place: KeyPath, written: Path) -> Path:
        path = (self.folder(place) / written.expanduser()).resolve()
        from_windows = (self.folder(place) / str(written).replace("\\", "/")).resolve()
        return from_windows if from_windows.exists() and not path.exists() else path

    def validate(self, model: type[Model], place: KeyPath = ()) -> Model:
        """The data at `place` as a `model`."""
        data = self.data
        for key in place:
            data = data.get(key) or {}
        try:
            return model.model_validate(data)
        except ValidationError as errors:
            error = errors.errors()[0]
            inner, problem = _explain(dict(error), data)
            raise ValueError(f"{self._name((*place, *inner))}: {problem}") from None

    @contextmanager
    def errors_at(self, *place: str) -> Iterator[None]:
        """Prefix any error that the block raises with this key, and where it was written."""
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            raise ValueError(f"{self._name(place)}: {error}") from error

    def _apply(self, override: str) -> None:
        key, equals, text = override.partition("=")
        place = tuple(key.strip().split("."))
        if not equals or not all(place):
            raise ValueError(f"--set takes KEY=VALUE, such as camera.width=128, not {override!r}")
        try:
            value, _ = load(text)
        except YamlError as error:
            raise ValueError(f"--set {key}: {error}") from None
        self.put(place, value, "--set")

    def put(self, place: tuple[str, ...], value: Any, origin: str, *, from_file: bool = False) -> None:
        """Change one value. `origin`, such as `--set`, starts the message of any error."""
        key, bodies = ".".join(place), self.data.get("bodies")
        adds_body = place[2:] == ("shape",) or (len(place) == 2 and value is not None)
        if (
            place[0] == "bodies"
            and place[1:]
            and isinstance(bodies, dict)
            and place[1] not in bodies
            and not adds_body
        ):
            raise ValueError(
                f"{origin} {key}: there is no body {place[1]!r}. {checks.choices(place[1], bodies)}"
            )
        if place[0] in (self.data.get("parameters") or ()) and place[0] not in Stage.model_fields:
            raise ValueError(f"{origin} {key}: unknown key. Did you mean 'parameters.{key}'?")
        section = self.data
        for depth, name in enumerate(place[:-1], start=1):
            if section.get(name) is None:
                section[name] = {}
            section = section[name]
            if not isinstance(section, dict):
                raise ValueError(
                    f"{origin} {key}: {'.'.join(place[:depth])} has no keys, so set all of it at once"
                )
        section[place[-1]] = value
        if not from_file:
            self._overridden.append(place)

    def is_overridden(self, place: KeyPath) -> bool:
        return any(place[: len(key)] == key for key in self._overridden)

    def _name(self, place: KeyPath) -> str:
        key = ".".join(map(str, place))
        known = next(place[:size] for size in range(len(place), -1, -1) if place[:size] in self._lines)
        touched = any(override[: len(place)] == place for override in self._overridden)
        if self.is_overridden(place) or (touched and known != place):
            return f"--set {key}"
        return f"{self.file}, line {self._lines[known]}{', with --set' * touched}: {key}"


def _find(name: str, cwd: Path) -> Path:
    if name.endswith(".py"):
        raise ValueError(
            f"{name} is Python, but a config is YAML: write one that names it, as in docs/experiments.md"
        )
    if (cwd / name).is_file():
        return Path(name) if cwd == Path.cwd() else cwd / name
    # The configs are inside the package once it is installed, and beside it in a checkout.
    package = Path(__file__).parents[2]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    bundled = {file.stem: file for file in sorted(folder.glob("*.yaml"))}
    if name not in bundled:
        beside = [str(file) for file in sorted(Path(name).parent.glob("*.y*ml"))[:20]]
        raise FileNotFoundError(
            f"{name} is neither a file nor a bundled config. {checks.choices(name, [*bundled, *beside])}"
        )
    return bundled[name]


def _explain(error: dict[str, Any], data: Any) -> tuple[KeyPath, str]:
    """The key and a readable message for one of pydantic's errors."""
    place: KeyPath = ()
    for key in error["loc"]:  # it also holds pydantic's labels for the branches of a union
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and key in range(len(data))):
            place, data = (*place, key), data[key]
    context = error.get("ctx", {})
    match error["type"]:
        case "unknown_key":
            return (*place, context["key"]), error["msg"]
        case "missing" if isinstance(data, dict):
            return (*place, error["loc"][-1]), "this key is required"
        case "union_tag_not_found":
            return (*place, "shape"), "this key is required"
        case "union_tag_invalid":
            valid = context["expected_tags"].replace("'", "").split(", ")
            return (
                *place,
                "shape",
            ), f"unknown shape {context['tag']!r}. {checks.choices(context['tag'], valid)}"
        case "list_type" | "tuple_type":
            return place, f"should be a list in brackets, such as [1, 2, 3], not {data!r:.80}"
        case "model_type" | "model_attributes_type" | "dict_type":
            return place, f"should hold keys and values, not {data!r:.80}"
    return place, f"{error['msg'].removeprefix('Input ')}, but it is {data!r:.80}"
