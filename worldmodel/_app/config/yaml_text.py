"""YAML as plain data, with the line that each value came from.

Scalars follow YAML 1.2, so `1e-3` is a number and `no` is a word. Keys are always text, and tags are refused.
"""

import re
from typing import Any

import yaml

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # counting each use of an alias
MAX_DEPTH = 32

Place = tuple[str | int, ...]

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]{0,100}(?<!_)")
_FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class YamlError(ValueError):
    """The text is not YAML that we accept."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def parse(content: bytes) -> tuple[Any, dict[Place, int]]:
    """The data, and the line of each place in it."""
    if len(content) > MAX_BYTES:
        raise YamlError(1, f"a config may be at most {MAX_BYTES:,} bytes")
    try:
        root = _Composer(content).get_single_node()
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise YamlError(line, "this is not UTF-8 text: save the file with that encoding") from None
    except yaml.MarkedYAMLError as error:
        line, problem = error.problem_mark.line + 1 if error.problem_mark else 1, str(error.problem)
        if "'\\t'" in problem:
            raise YamlError(line, "YAML does not allow a tab here: use spaces") from None
        pasted = " (the file has no-break spaces: use plain ones)" * (
            "\N{NO-BREAK SPACE}".encode() in content
        )
        raise YamlError(line, f"{error.context or ''} {problem}{pasted}".strip()) from None
    builder = _Builder()
    return None if root is None else builder.build(root, ()), builder.lines


class _Composer(yaml.BaseLoader):
    """Stops at too deep a nesting, before Python's own stack does."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if getattr(event, "tag", None):
            raise YamlError(
                event.start_mark.line + 1, f"a config holds plain values, not tags such as {event.tag}"
            )
        if self.depth > MAX_DEPTH:
            raise YamlError(event.start_mark.line + 1, f"a config may nest at most {MAX_DEPTH} deep")
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Builder:
    def __init__(self) -> None:
        self.lines: dict[Place, int] = {}
        self._values = 0

    def build(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        line = node.start_mark.line + 1
        self.lines.setdefault(place, line)
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise YamlError(
                line,
                f"with its aliases written out, the config passes {MAX_VALUES:,} values or {MAX_DEPTH} levels",
            )
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        return node.value if getattr(node, "style", None) else _scalar(node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise YamlError(line, "a key must be a plain name")
            if key.value == "<<":
                for base in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(base, yaml.MappingNode):
                        raise YamlError(line, "<< merges mappings only")
                    merged = self.build(base, place, depth) | merged
            elif key.value in own:
                raise YamlError(
                    line, f"{key.value!r} is given twice, first on line {self.lines[*place, key.value]}"
                )
            else:
                self.lines[*place, key.value] = line
                own[key.value] = self.build(value, (*place, key.value), depth)
        return merged | own


def _scalar(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _FLOAT.fullmatch(text) else text
