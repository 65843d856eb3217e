"""Split a function's arguments into arrays, which are traced, and constants, which key its compiled form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import PyTreeDef

from .bindings import Bindings


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constants:
    """All of some values but their arrays. Being a pytree with no leaves, it can be returned from `jit`."""

    tree: PyTreeDef
    leaves: tuple["Constant | None", ...]

    def join(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(
            self.tree, [next(remaining) if leaf is None else leaf.value for leaf in self.leaves]
        )

    def bindings(self) -> Bindings:
        """What the functions among them would read now."""
        return Bindings(leaf.value for leaf in self.leaves if leaf)


def check_args(args: Any) -> None:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(params,), not {type(args).__name__}")


def split_arguments(args: Sequence[Any]) -> tuple[Constants, list[Any]]:
    check_args(args)
    return split(tuple(args))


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
    """Any value as a cache key: by type and equality if it can be hashed, and otherwise by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value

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
