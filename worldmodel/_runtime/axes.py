"""Match `in_axes` and `out_axes` to values, and name the leaf at which they do not fit."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import jax
from jax.tree_util import keystr

from . import checks
from .arguments import is_array

POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
SHARE = ". Give None in in_axes for an array that all samples share."


class Axis(NamedTuple):
    """The batch axis of the array at `path`, counted from the front. It is `None` if all samples share it."""

    path: str
    position: int | None


def argument_axes(
    fn: Callable[..., Any], in_axes: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Axis]:
    """An axis for each array in `(args, kwargs)`, in the order of their leaves."""
    known = positional_names(fn)
    names = [known[i] if i < len(known) else f"args[{i}]" for i in range(len(args))]
    given = [*zip(names, args, strict=True), *sorted(kwargs.items())]
    if _is_axis(in_axes):
        specs = dict.fromkeys([*names, *kwargs], in_axes)
    elif isinstance(in_axes, Mapping):
        specs, valid = dict(in_axes), dict.fromkeys([*names, *_parameters(fn), *kwargs])
        if unknown := [name for name in specs if name not in valid]:
            raise ValueError(
                f"in_axes names the argument {unknown[0]!r}, which does not exist. "
                f"{checks.choices(unknown[0], valid)}"
            )
    elif isinstance(in_axes, tuple | list):
        if not len(args) <= len(in_axes) <= max(len(args), len(known)):
            raise ValueError(
                f"in_axes has {len(in_axes)} entries, but the arguments are ({', '.join(names)})"
            )
        specs = dict(zip([*names, *known[len(args) :]], in_axes, strict=False))
    else:
        raise TypeError(
            f"in_axes must be an axis, None, a tuple with an entry for each argument, or a dict by argument "
            f"name, not {type(in_axes).__name__}"
        )
    for name, value in given if not _is_axis(in_axes) else ():
        if specs.get(name) is not None and _hides_arrays(value):
            raise TypeError(
                f"in_axes maps {name}, but JAX cannot see the arrays in a {type(value).__name__}: "
                "register it with jax.tree_util.register_dataclass, or use a NamedTuple or a dict"
            )
    return [axis for name, value in given for axis in leaf_axes("in_axes", specs.get(name, 0), value, name)]


def leaf_axes(option: str, spec: Any, tree: Any, path: str, *, stacked: bool = True) -> list[Axis]:
    """An axis for each array in `tree`, from a prefix of it.

    Unlike in JAX, static fields need not agree, and a dict by field name can stand for an instance of a class.
    `stacked` says whether the arrays have their batch axis yet.
    """
    arrays = [(at, leaf) for at, leaf in jax.tree.leaves_with_path(tree) if is_array(leaf)]
    if not arrays:
        return []
    if _is_axis(spec):
        return [_axis(option, spec, leaf, path + keystr(at), stacked) for at, leaf in arrays]
    children, specs = _children(tree), _children(spec)
    if children is None or specs is None:
        raise ValueError(f"{option} gives {spec!r} for {path}, which takes a whole number or None")
    by_name = {_name(key): child for key, child in specs}
    if isinstance(spec, tuple | list) and isinstance(tree, tuple | list):
        if len(spec) != len(tree):
            raise ValueError(f"{option} has {len(spec)} entries for {path}, which has {len(tree)}")
        by_name = {_name(key): child for (key, _), child in zip(children, spec, strict=True)}
    fields = [_name(key) for key, _ in children]
    for name in by_name:
        is_static = not isinstance(tree, Mapping) and hasattr(tree, str(name))
        if name not in fields and not is_static:
            raise ValueError(
                f"{option} names {name!r} in {path}, which has no such part. "
                f"{checks.choices(name, map(str, fields))}"
            )
    axes = []
    for key, child in children:
        at = path + keystr((key,))
        if _name(key) not in by_name and any(map(is_array, jax.tree.leaves(child))):
            raise ValueError(f"{option} gives no axis for {at}")
        axes += leaf_axes(option, by_name.get(_name(key)), child, at, stacked=stacked)
    return axes


def batch_size(axes: Sequence[Axis], arrays: Sequence[Any], hint: str = SHARE) -> int:
    """The length that all batch axes share."""
    pairs = zip(axes, arrays, strict=True)
    sizes = [(path, array.shape[position]) for (path, position), array in pairs if position is not None]
    if not sizes:
        raise ValueError("there is nothing to map over: no argument holds an array with a batch axis")
    first, size = sizes[0]
    for path, other in sizes:
        if other != size:
            raise ValueError(f"{first} has {size} samples but {path} has {other}{hint}")
    return size


def positional_names(fn: Callable[..., Any]) -> list[str]:
    return [name for name, parameter in _parameters(fn).items() if parameter.kind in POSITIONAL]


def call_masked(fn: Callable[..., Any], item: Any, mask: Any, args: Sequence[Any]) -> Any:
    """`fn(item, *args)`, with the mask too if `fn` has a parameter of that name."""
    if not has_parameter(fn, "mask"):
        return fn(item, *args)
    return fn(item, mask, *args) if positional_names(fn)[1:2] == ["mask"] else fn(item, *args, mask=mask)


def has_parameter(fn: Callable[..., Any], name: str) -> bool:
    return name in _parameters(fn)


def _parameters(fn: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(fn).parameters
    except ValueError:  # some built-in functions have none
        return {}


def _axis(option: str, axis: int | None, array: Any, path: str, stacked: bool) -> Axis:
    if axis is None:
        return Axis(path, None)
    rank = array.ndim + (not stacked)
    if not -rank <= axis < rank:
        hint = {"in_axes": SHARE, "out_axes": " for each sample"}.get(option, "")
        raise ValueError(f"{option} gives axis {axis} for {path}, which has shape {array.shape}{hint}")
    return Axis(path, int(axis) % rank)


def _hides_arrays(value: Any) -> bool:
    """Whether it is a dataclass of arrays that is not a pytree."""
    is_opaque = dataclasses.is_dataclass(value) and _children(value) is None
    return is_opaque and any(is_array(getattr(value, field.name)) for field in dataclasses.fields(value))


def _is_axis(spec: Any) -> bool:
    return spec is None or (isinstance(spec, Integral) and not isinstance(spec, bool))


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values one level down, or `None` for a leaf."""
    found = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return None if found and not found[0][0] else [(path[0], child) for path, child in found]


def _name(key: Any) -> Any:
    """A field's name, a dict's key or a list's index."""
    return next((getattr(key, part) for part in ("name", "key", "idx") if hasattr(key, part)), key)
