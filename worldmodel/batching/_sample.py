"""A user's call, with its strings, flags and classes, as a function of one sample's arrays."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._runtime.arguments import Constants, is_key, split
from ._axes import Axis, leaf_axes
from ._named_axis import axis_operations


@jax.tree_util.register_static
@dataclass(frozen=True)
class Form:
    """All of a result but its arrays.

    Attributes:
        axes: Where each array's batch axis goes.
        keys: The dtype of each array of PRNG keys, which travels as its raw data, and `None` for the others.
    """

    constants: Constants
    axes: tuple[Axis, ...]
    keys: tuple[Any, ...]

    def join(self, stacked: Sequence[Any], common: Sequence[Any]) -> Any:
        """The result, from the arrays that have a leading batch axis and those that have none."""
        sources, arrays = (iter(stacked), iter(common)), []
        for (_, position), dtype in zip(self.axes, self.keys, strict=True):
            array = next(sources[position is None])
            array = array if dtype is None else jax.random.wrap_key_data(array, dtype=dtype)
            arrays.append(move_axis(array, 0, position) if position else array)
        return self.constants.join(arrays)


class Result(NamedTuple):
    """One sample's result: the arrays that will be stacked, and those that all samples have in common."""

    form: Form
    stacked: list[Any]
    common: list[Any]


@dataclass(frozen=True)
class Sample:
    """A call, less its arrays.

    Attributes:
        constants: The function, its arguments and its keywords, less their arrays.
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
        result = Result(Form(constants, tuple(axes), keys), [], [])
        for array, (_, position) in zip(arrays, axes, strict=True):
            data = jax.random.key_data(array) if is_key(array) else jnp.asarray(array)
            (result.common if position is None else result.stacked).append(data)
        return result


class Trace(NamedTuple):
    """The shapes of one sample's result, and what the function does with the named axis."""

    result: Result
    operations: tuple[str, ...]


def inspect(fn: Callable[..., Result], rows: Any, shared: Any, axis_name: Hashable, size: int) -> Trace:
    """Trace a sample, and check that the results said to be common to all samples are."""
    named = [] if axis_name is None else [(axis_name, size)]
    program, result = jax.make_jaxpr(fn, axis_env=named, return_shape=True)(rows, shared)
    batch = [jax.ShapeDtypeStruct((size, *row.shape), row.dtype) for row in rows]

    def is_common(part: slice) -> bool:
        mapped = jax.vmap(lambda *args: fn(*args).common[part], (0, None), None, axis_name=axis_name)
        try:
            jax.eval_shape(mapped, batch, shared)
        except ValueError:
            return False
        return True

    if result.common and not is_common(slice(None)):
        paths = [path for path, position in result.form.axes if position is None]
        path = next(path for index, path in enumerate(paths) if not is_common(slice(index, index + 1)))
        raise ValueError(f"out_axes gives None for {path}, but it differs between samples")
    return Trace(result, tuple(axis_operations(program.jaxpr, axis_name)) if named else ())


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
