"""What a user's functions read from around them, so that a trace is not used once that has been rebound.

`jax.jit` goes on with the old values. Here that would make `simulate` and `infer` disagree about one episode,
as soon as a notebook's cell that makes the world is run again.
"""

import dis
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from .user_code import is_users

PLAIN = (bool, int, float, str)


class Bindings:
    """The global and enclosing variables of these functions, and of the user's functions that those name.

    Two are equal if each variable holds the same object. A change inside an object goes unseen.
    """

    def __init__(self, functions: Iterable[Any]) -> None:
        seen: set[int] = set()
        self._values = [
            value for function in functions for value in _read_by(function, seen)
        ]  # keeps ids apart
        self._key = tuple((type(v), v if type(v) in PLAIN else id(v)) for v in self._values)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bindings) and self._key == other._key


def _read_by(function: Any, seen: set[int]) -> Iterator[Any]:
    while isinstance(function, partial | MethodType):
        function = function.func if isinstance(function, partial) else function.__func__
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    code, scope = function.__code__, function.__globals__
    module = scope.get("__name__", "__main__")
    if module != "__main__" and not is_users(module, code.co_filename):  # a prompt's code has no file
        return
    # A variable that the function itself sets, such as a count of traces, would never be the same twice.
    loaded, stored = _names(code)
    values = [scope[name] for name in sorted(loaded - stored) if name in scope]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            values += [] if name in stored else [cell.cell_contents]
    for value in values:
        if value is not function:
            yield value
            yield from _read_by(value, seen)


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it and the functions within it load, and the outer variables that they set."""
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            loaded, stored = loaded | _names(inner)[0], stored | _names(inner)[1]
    return frozenset(loaded), frozenset(stored - set(code.co_cellvars))
