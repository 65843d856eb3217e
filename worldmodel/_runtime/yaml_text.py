"""YAML 1.2 as plain data, with the line that each value came from.

ruamel.yaml parses the text and resolves its scalars, so `1e-3` is a number and `no` is a word. Keys and dates stay
text. No tag ever builds an object, and aliases are expanded up to a limit.
"""

import io
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SafeRepresenter, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.reader import ReaderError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # counting each use of an alias
MAX_DEPTH = 32

KeyPath = tuple[str | int, ...]  # the keys and indices that lead to a value

_STANDARD = "tag:yaml.org,2002:"
_CONVERTED = {_STANDARD + kind for kind in ("null", "bool", "int", "float")}
_UNCONVERTED = {_STANDARD + kind for kind in ("str", "seq", "map", "timestamp", "value", "merge", "yaml")}


class YamlError(ValueError):
    """The text is not YAML that we accept."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def load(text: str) -> tuple[Any, dict[KeyPath, int]]:
    """The data of a single document, and the line of each value in it."""
    first, *others = list(load_all(text)) or [(None, {})]
    for data, lines in others:
        if data is not None:
            raise YamlError(lines[()], "a second document starts here, after ---, but only one is allowed")
    return first


def load_all(text: str, *, ignore_tags: bool = False) -> Iterator[tuple[Any, dict[KeyPath, int]]]:
    """As `load`, for each document in turn. A tag such as `!!opencv-matrix` is an error unless `ignore_tags`."""
    yaml = _yaml()
    yaml.max_depth = MAX_DEPTH + 1
    yaml.composer.warn_double_anchors = False
    try:
        for root in yaml.compose_all(text):
            builder = _Builder(yaml, ignore_tags)
            yield builder.build(root, (), 0), builder.lines
    except (YAMLError, AssertionError) as error:  # it asserts that it knows the version in a %YAML line
        raise _explained(error, text) from None


def dump(data: Any) -> str:
    """Text that `load` reads back as `data`, with keys in their order."""
    yaml, text = _yaml(), io.StringIO()
    yaml.Representer = _QuotingRepresenter
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = MAX_BYTES
    yaml.dump(data, text)
    return text.getvalue()


class _QuotingRepresenter(SafeRepresenter):
    """Quotes all but simple words and paths. ruamel.yaml would write `[?a]` for `["?a"]`, and misread it."""

    def represent_scalar(self, tag: Any, value: Any, style: Any = None, anchor: Any = None) -> ScalarNode:
        is_odd = tag == _STANDARD + "str" and not re.fullmatch(r"[\w/][\w/.:-]*", value)
        return super().represent_scalar(tag, value, '"' if is_odd else style, anchor)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    for first in "+-.":  # YAML 1.2 makes .5e3 a number, which ruamel.yaml's own pattern misses
        yaml.resolver.versioned_resolver[first].append(
            (_STANDARD + "float", re.compile(r"[-+]?\.\d+[eE]\d+$"))
        )
    return yaml


def _explained(error: Exception, text: str) -> YamlError:
    if isinstance(error, ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return YamlError(line, f"YAML does not allow the control character {text[error.position]!r}")
    mark = getattr(error, "problem_mark", None)
    line, problem = mark.line + 1 if mark else 1, str(getattr(error, "problem", error))
    if isinstance(error, MaxDepthExceededError):
        return YamlError(line, f"values may be nested at most {MAX_DEPTH} deep")
    if "'\\t'" in problem:
        return YamlError(line, "YAML does not allow a tab here: use spaces")
    hint = " (the file has no-break spaces: use plain ones)" if "\N{NO-BREAK SPACE}" in text else ""
    return YamlError(line, f"{getattr(error, 'context', None) or ''} {problem}{hint}".strip())


class _Builder:
    """Turns a document's nodes into dicts and lists. Each use of an alias gets a copy of its own."""

    def __init__(self, yaml: YAML, ignore_tags: bool) -> None:
        self.lines: dict[KeyPath, int] = {}
        self._yaml, self._ignore_tags, self._values = yaml, ignore_tags, 0

    def build(self, node: Node, path: KeyPath, depth: int) -> Any:
        line = node.start_mark.line + 1
        self.lines.setdefault(path, line)
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise YamlError(
                line,
                f"with its aliases expanded, the file has over {MAX_VALUES:,} values or {MAX_DEPTH} levels",
            )
        if not (self._ignore_tags or node.tag in _CONVERTED or node.tag in _UNCONVERTED):
            raise YamlError(line, f"only plain values are allowed, not tags such as {node.tag}")
        if isinstance(node, SequenceNode):
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, MappingNode):
            return self._mapping(node, path, depth + 1)
        try:
            return self._yaml.constructor.construct_object(node) if node.tag in _CONVERTED else node.value
        except (ValueError, LookupError):
            raise YamlError(line, f"{node.value!r:.40} is not a valid value: put it in quotes") from None

    def _mapping(self, node: MappingNode, path: KeyPath, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, ScalarNode):
                raise YamlError(line, "a key must be a plain name")
            if key.tag == _STANDARD + "merge":
                for base in value.value if isinstance(value, SequenceNode) else [value]:
                    if not isinstance(base, MappingNode):
                        raise YamlError(line, "<< merges mappings only")
                    merged = self.build(base, path, depth) | merged
            elif key.value in own:
                raise YamlError(
                    line, f"{key.value!r} is given twice, first on line {self.lines[*path, key.value]}"
                )
            else:
                self.lines[*path, key.value] = line
                own[key.value] = self.build(value, (*path, key.value), depth)
        return merged | own
