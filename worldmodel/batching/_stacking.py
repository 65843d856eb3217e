"""Between a pytree of batched arrays and a list of pytrees."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr


def unstack(tree: Any) -> list[Any]:
    """Split a pytree of arrays along their first axis, into a list with one pytree for each sample.

    The arrays come to the host in one transfer each, and the samples are NumPy views of them.
    """
    leaves, structure = jax.tree.flatten_with_path(tree)
    if not leaves:
        raise ValueError(f"there are no arrays to unstack in {tree!r}")
    first_path, first = leaves[0]
    for path, leaf in leaves:
        if not np.shape(leaf):
            raise ValueError(f"cannot unstack tree{keystr(path)}, which has no batch axis")
        if len(leaf) != len(first):
            raise ValueError(
                f"cannot unstack: tree{keystr(first_path)} has {len(first)} samples "
                f"but tree{keystr(path)} has {len(leaf)}"
            )
    columns = [to_host(leaf) for _, leaf in leaves]
    return [jax.tree.unflatten(structure, row) for row in zip(*columns, strict=True)]


def stack(trees: Iterable[Any]) -> Any:
    """Join pytrees of one structure into one pytree, with a new first axis. It undoes `unstack`."""
    trees = list(trees)
    if not trees:
        raise ValueError("cannot stack an empty list")
    leaves, structure = jax.tree.flatten_with_path(trees[0])
    rows = []
    for index, tree in enumerate(trees):
        row, found = jax.tree.flatten(tree)
        if found != structure:  # type: ignore[operator]
            raise ValueError(
                f"cannot stack: item 0 has the structure {structure} but item {index} has {found}"
            )
        rows.append(row)
    columns = zip(leaves, zip(*rows, strict=True), strict=True)
    return jax.tree.unflatten(
        structure, [_stack_leaves(keystr(path), column) for (path, _), column in columns]
    )


def to_host(leaf: Any) -> Any:
    """`leaf` in NumPy, unless it is a key or is being traced, which NumPy cannot hold."""
    return leaf if _needs_jax(leaf) else np.asarray(leaf)


def _stack_leaves(path: str, column: tuple[Any, ...]) -> Any:
    shape = np.shape(column[0])
    for index, leaf in enumerate(column):
        if np.shape(leaf) != shape:
            raise ValueError(
                f"cannot stack: item 0{path} has shape {shape} but item {index}{path} has {np.shape(leaf)}"
            )
    return jnp.stack(column) if any(map(_needs_jax, column)) else np.stack(column)


def _needs_jax(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer) or (
        isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )
