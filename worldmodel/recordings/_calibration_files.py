"""The keys and values of one camera in a calibration file: YAML, JSON, OpenCV's XML, or a bare matrix as text."""

import json
import re
from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree

import numpy as np

from .._runtime import checks, yaml_text

Fields = dict[str, Any]  # by key, in lower case and without spaces or punctuation

MATRIX = ("cameramatrix", "k", "camk", "intrinsicmatrix", "intrinsics", "intrinsic", "mtx")


def parse_fields(text: str, camera_name: str | None) -> Fields:
    text = text.replace("\N{NO-BREAK SPACE}", " ").replace("\N{MINUS SIGN}", "-")
    uncommented = re.sub(r"#.*", "", text).strip()
    if not uncommented:
        raise ValueError("the file is empty")
    if uncommented.startswith("<"):
        tree = _xml(text)
    elif ":" in uncommented:
        tree = _json_or_yaml(text)
    else:
        tree = {"k": _bare_matrix(text)}
    if not isinstance(tree, dict):
        raise ValueError("this has no keys, such as camera_matrix or fx")
    return _camera_in(tree, camera_name)


def unique_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """A dict, unless one key has two values."""
    mapping = dict(pairs)
    for key, value in pairs:
        if mapping[key] is not value and mapping[key] != value:
            raise ValueError(f"{key} is given twice, as {value!r:.80} and {mapping[key]!r:.80}")
    return mapping


def first_key(fields: Fields, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in fields), None)


def normalized(name: object) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def normalized_keys(mapping: dict[str, Any]) -> Fields:
    return {normalized(key): value for key, value in mapping.items()}


def finite_numbers(value: Any, name: str) -> np.ndarray:
    """A number, nested lists of them, or a matrix with its numbers under `data`, as a flat array."""
    if isinstance(value, dict):
        value = normalized_keys(value).get("data", list(value.values()))
    try:
        numbers = np.array(value, float).ravel()
    except (TypeError, ValueError, OverflowError):
        numbers = np.array([np.nan])
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be made of finite numbers, but is {str(value)[:200]}")
    return numbers


def _json_or_yaml(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except (json.JSONDecodeError, RecursionError):
        pass
    # OpenCV starts YAML with `%YAML:1.0`, which is not valid, and may put comments in JSON, which is YAML otherwise.
    plain = re.sub(r"^%YAML.*|^ *//.*", "", text.expandtabs(2), flags=re.MULTILINE)
    try:  # `rostopic echo` prints a document for each message
        return next((tree for tree, _ in yaml_text.load_all(plain, ignore_tags=True) if tree), None)
    except yaml_text.YamlError as error:
        hint = " (YAML is indented with spaces, and the file has tabs)" if "\n\t" in text else ""
        raise ValueError(f"line {error.line} cannot be read as JSON or YAML: {error}{hint}") from None


def _xml(text: str) -> Any:
    """OpenCV's FileStorage: an element is a mapping, a sequence of `_` elements, or values separated by spaces."""

    def value(element: ElementTree.Element) -> Any:
        if not len(element):
            words = (element.text or "").replace('"', "").split()
            return words[0] if len(words) == 1 else words
        children = [(child.tag, value(child)) for child in element]
        return [item for _, item in children] if element[0].tag == "_" else unique_keys(children)

    if "<!DOCTYPE" in text:
        raise ValueError("this is not OpenCV's XML, which has no DOCTYPE")
    try:
        return value(ElementTree.fromstring(text.lstrip()))
    except (ElementTree.ParseError, RecursionError) as error:
        raise ValueError(f"this cannot be read as XML: {error}") from None


def _bare_matrix(text: str) -> list[str]:
    """The cells of the lines that start with a number. The others are taken for titles."""
    lines = dict(enumerate(re.sub(r"#.*", "", text).split("\n"), start=1))
    rows = {number: line for number, line in lines.items() if re.match(r"[\s\[(\",;]*[-+]?\.?\d", line)}
    words = re.findall(r"[^\s;\[\]()\"|]+", " ".join(rows.values()))
    if len(words) == 9 and all(re.fullmatch(r"[-+\d]+(,[-+\deE]+)?", word) for word in words):
        return [word.replace(",", ".") for word in words]  # decimal commas
    cells = [piece for word in words for piece in word.split(",") if piece]
    for number, line in lines.items() if len(cells) < 9 else ():
        if number not in rows and re.search(r"\d", line):
            raise ValueError(f"line {number} is not a row of numbers: {line[:60]!r}")
    return cells


def _camera_in(tree: dict[str, Any], name: str | None) -> Fields:
    """The fields at the top, merged with those of the nested mapping that holds the intrinsics, if one does."""
    cameras = [key for key, value in tree.items() if isinstance(value, dict) and _has_intrinsics(value)]
    outer = {key: value for key, value in tree.items() if key not in cameras}
    name = None if name == outer.get("camera_name") else name  # a ROS file names its one camera
    if name is not None and name not in cameras:
        hint = (
            checks.choices(name, cameras[:20]) if cameras else "It holds one at most: leave camera_name out."
        )
        raise ValueError(f"there is no camera {name!r}. {hint}")
    if name is None and _has_intrinsics(outer):
        return normalized_keys(outer)
    if not cameras:
        raise ValueError(
            f"there is no camera_matrix, K or fx among its keys, which are {', '.join(list(tree)[:20])}"
        )
    if name is None and any(tree[key] != tree[cameras[0]] for key in cameras):
        raise ValueError(
            f"this holds several cameras ({', '.join(cameras[:5])}): choose one with camera_name"
        )
    return normalized_keys(outer) | _camera_in(tree[name or cameras[0]], None)


def _has_intrinsics(mapping: dict[str, Any]) -> bool:
    return first_key(normalized_keys(mapping), (*MATRIX, "fx")) is not None
