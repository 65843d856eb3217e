"""Split a function's arguments into arrays, which are traced, and constants, which key its compiled form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.tree_util import PyTreeDef


@dataclass(frozen=True)
class Constants:
    """All of some arguments but their arrays."""

    tree: PyTreeDef
    leaves: tuple["Constant | None", ...]

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            self.tree, [next(remaining) if leaf is None else leaf.value for leaf in self.leaves]
        )


def split_arguments(args: Sequence[Any]) -> tuple[Constants, list[Any]]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(params,), not {type(args).__name__}")
    leaves, tree = jax.tree.flatten(tuple(args))
    constants = tuple(None if is_array(leaf) else Constant(leaf) for leaf in leaves)
    return Constants(tree, constants), [leaf for leaf in leaves if is_array(leaf)]


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


@dataclass(frozen=True, eq=False)
class Constant:
    """Any value as a cache key: by type and equality if it can be hashed, and otherwise by identity."""

    value: Any

    def _key(self) -> object:
        try:
            hash(self.value)
        except TypeError:
            return id(self.value)
        return type(self.value), self.value

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key() == other._key()
