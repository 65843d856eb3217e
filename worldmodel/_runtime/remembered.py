"""Remember what was compiled for a call only while the call can still be made again, as `jax.jit` does."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from .arguments import Constant, Constants
from .bindings import Bindings

Made = TypeVar("Made")


class Remembered(Generic[Made]):
    """The latest `most` results of `make(constants, *rest)`. Each goes as soon as one of its constants does.

    A program takes tens of megabytes, so a loop that defines a new function in each pass must not pile them up.
    One is made anew if a variable that its functions read has been rebound.
    """

    def __init__(self, make: Callable[..., Made], most: int) -> None:
        self._make, self._most = make, most
        # No lock: the garbage collector drops entries from any thread at any time. A race costs one more `make`.
        self._entries: dict[Hashable, tuple[Hashable, Made, Bindings]] = {}

    def __call__(self, constants: Constants, *rest: Hashable) -> Made:
        found = self._entries.pop((constants, *rest), None)
        bindings = constants.bindings()
        key, made = found[:2] if found and found[2] == bindings else self._new(constants, rest)
        self._entries[key] = key, made, bindings
        for oldest in list(self._entries)[: -self._most]:
            self._entries.pop(oldest, None)
        return made

    def _new(self, constants: Constants, rest: tuple[Hashable, ...]) -> tuple[Hashable, Made]:
        def forget(_: Any) -> None:
            self._entries.pop(key, None)

        leaves = tuple(leaf and _weakly(leaf, forget) for leaf in constants.leaves)
        key = (weak := Constants(constants.tree, leaves)), *rest
        return key, self._make(weak, *rest)


class _Weak(Constant):
    """Equal to a `Constant` of the same object, without keeping that alive."""

    def __init__(self, constant: Constant, when_gone: Callable[[Any], None]) -> None:
        self._reference, self._hash = weakref.ref(constant.value, when_gone), hash(constant)

    @property
    def value(self) -> Any:  # type: ignore[override]
        return self._reference()

    def __hash__(self) -> int:
        return self._hash


def _weakly(constant: Constant, when_gone: Callable[[Any], None]) -> Constant:
    """Only an object that equals nothing but itself, such as a function, cannot be given again once it is gone."""
    if type(constant.value).__eq__ is object.__eq__:
        with suppress(TypeError):
            return _Weak(constant, when_gone)
    return constant
