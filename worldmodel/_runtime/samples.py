"""A user's call, with its strings, flags and classes, as a function of one sample's arrays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .arguments import Constants, is_array, is_key, split
from .axes import Axis, batch_size, leaf_axes


@jax.tree_util.register_static
@dataclass(frozen=True)
class Structure:
    """The structure of a result, without its arrays.

    Attributes:
        axes: Where each array's batch axis goes.
        keys: The dtype of each array of PRNG keys, which travels as its raw data, and `None` for the others.
    """

    constants: Constants
    axes: tuple[Axis, ...]
    keys: tuple[Any, ...]


class Result(NamedTuple):
    """One sample's result: the arrays that will be stacked, and those that all samples have in common."""

    structure: Structure
    stacked: list[Any]
    common: list[Any]

    def joined(self) -> Any:
        """What the function returned, once `stacked` has its batch axis."""
        sources, arrays = (iter(self.stacked), iter(self.common)), []
        for (_, position), dtype in zip(self.structure.axes, self.structure.keys, strict=True):
            array = next(sources[position is None])
            array = array if dtype is None else jax.random.wrap_key_data(array, dtype=dtype)
            arrays.append(move_axis(array, 0, position) if position else array)
        return self.structure.constants.join(arrays)


@dataclass(frozen=True)
class Sample:
    """A call as a function of its arrays.

    Attributes:
        constants: The function, its arguments and its keywords, without their arrays.
        mapped: For each of those arrays, whether it differs between samples.
    """

    constants: Constants
    mapped: tuple[bool, ...]
    out_axes: Constants

    def __call__(self, rows: Sequence[Any], shared: Sequence[Any]) -> Result:
        sources = iter(shared), iter(rows)
        fn, args, kwargs = self.constants.join([next(sources[mapped]) for mapped in self.mapped])
        returned = numbers_as_arrays(fn(*args, **kwargs))
        constants, arrays = split(returned)
        axes = leaf_axes("out_axes", self.out_axes.join([]), returned, "result", stacked=False)
        keys = tuple(array.dtype if is_key(array) else None for array in arrays)
        result = Result(Structure(constants, tuple(axes), keys), [], [])
        for array, (_, position) in zip(arrays, axes, strict=True):
            data = jax.random.key_data(array) if is_key(array) else jnp.asarray(array)
            (result.common if position is None else result.stacked).append(data)
        return result


def split_call(
    fn: Callable[..., Any], args: Any, kwargs: Any, axes: Sequence[Axis], out_axes: Any
) -> tuple[Sample, list[Any], list[Any]]:
    """A call, its mapped arrays with their batch axis first, and its shared ones. `axes` are for `(args, kwargs)`."""
    constants, arrays = split((fn, args, kwargs))
    axes = [Axis("fn", None)] * (len(arrays) - len(axes)) + list(axes)
    batch_size(axes, arrays)
    pairs = [(array, position) for array, (_, position) in zip(arrays, axes, strict=True)]
    rows = [move_axis(array, position, 0) for array, position in pairs if position is not None]
    shared = [array for array, position in pairs if position is None]
    out_axes = jax.tree.map(lambda axis: axis.item() if is_array(axis) else axis, out_axes)
    return (
        Sample(constants, tuple(axis.position is not None for axis in axes), split(out_axes)[0]),
        rows,
        shared,
    )


def move_axis(array: Any, source: int, destination: int) -> Any:
    """In NumPy or in JAX, whichever holds the array."""
    order = [axis for axis in range(array.ndim) if axis != source]
    order.insert(destination, source)
    return array if source == destination else array.transpose(order)


def numbers_as_arrays(result: Any) -> Any:
    """A Python number is a result like any other, unless it is a class's field, such as a dropout rate."""
    return jax.tree.map(
        lambda node: jnp.asarray(node) if type(node) in (int, float, complex) else node,
        result,
        is_leaf=lambda node: not isinstance(node, tuple | list | dict),
    )
