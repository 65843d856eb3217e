"""Split a function's arguments into arrays, which are traced, and constants, which reach it as they are."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import PyTreeDef


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constants:
    """A pytree with its arrays taken out. It has no leaves itself, so it can be returned from `jit`."""

    tree: PyTreeDef
    leaves: tuple["Constant | None", ...]

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            self.tree, [next(remaining) if leaf is None else leaf.value for leaf in self.leaves]
        )


def check_args(args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(params,), not {type(args).__name__}")


def checked_items(items: Any) -> list[Any]:
    if isinstance(items, Mapping | str) or not isinstance(items, Iterable):
        raise TypeError(f"items must be a list with one entry for each item, not {type(items).__name__}")
    return list(items)


def check_episode(episode: Any, args: Any) -> None:
    if not callable(episode):
        raise TypeError(
            f"episode must be a function, not {type(episode).__name__}: pass it without calling it"
        )
    check_args(args)


def split(values: Any) -> tuple[Constants, list[Any]]:
    leaves, tree = jax.tree.flatten(values)
    constants = tuple(None if is_array(leaf) else Constant(leaf) for leaf in leaves)
    return Constants(tree, constants), [leaf for leaf in leaves if is_array(leaf)]


def is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def is_tracing() -> bool:
    """Whether the caller is under `jit`, `vmap`, `grad` or another transformation."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here != get_opaque_trace_state()


class Constant:
    """Any value, made hashable: by type and equality if it can be hashed, and otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        try:
            self._hash, self._key = hash(value), (type(value), value)
        except TypeError:
            self._hash, self._key = id(value), (type(value), id(value))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key
