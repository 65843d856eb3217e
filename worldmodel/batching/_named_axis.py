"""A named axis that spans the whole logical batch, however that is padded and split.

`jax.vmap` knows only the samples of one chunk on one device, padding and all. So the function is traced for one
sample with the axis at its true size, and the trace is replayed with each operation on the axis corrected.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from .._runtime.chunks import DEVICE_AXIS

REDUCTIONS = {"psum": jax.lax.psum, "pmax": jax.lax.pmax, "pmin": jax.lax.pmin}
# A `while` is left out: devices that went round it different numbers of times would wait for ever.
ACROSS_CHUNKS = {"axis_index", "jit", "scan", "cond"}
ACROSS_DEVICES = {*ACROSS_CHUNKS, *REDUCTIONS, "all_gather"}


def axis_operations(program: Jaxpr, name: Hashable) -> Iterator[str]:
    """The operations on the axis, and those that enclose them, innermost first."""
    for equation in program.eqns:
        if _uses(equation, name):
            for inner in jaxprs_in_params(equation.params):
                yield from axis_operations(inner, name)
            axes = equation.params.get("axes", equation.params.get("axis_name", name))
            plain = axes in (name, (name,)) and equation.params.get("axis_index_groups") is None
            yield equation.primitive.name if plain else f"{equation.primitive.name} with groups or other axes"


@dataclasses.dataclass(frozen=True)
class BatchAxis:
    """One sample's view of the batch.

    Attributes:
        index: The sample's place in the whole batch. Padding is a copy of the last sample, index included.
    """

    name: Hashable
    size: int
    index: jax.Array

    def run(self, fn: Callable[..., Any], *args: Any) -> Any:
        program, shapes = jax.make_jaxpr(fn, axis_env=[(self.name, self.size)], return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), self._replay(program, *jax.tree.leaves(args)))

    def _replay(self, closed: Any, *args: Any) -> list[Any]:
        program = closed.jaxpr
        values = dict(zip([*program.constvars, *program.invars], [*closed.consts, *args], strict=True))

        def read(variables: Sequence[Any]) -> list[Any]:
            return [each.val if isinstance(each, Literal) else values[each] for each in variables]

        for equation in program.eqns:
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        return read(program.outvars)

    def _apply(self, equation: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        primitive, params = equation.primitive, equation.params
        if not _uses(equation, self.name):
            with equation.ctx.manager:
                found = primitive.bind(*args, **primitive.get_bind_params(params))
            return found if primitive.multiple_results else [found]
        both = (DEVICE_AXIS, self.name)
        match primitive.name:
            case "axis_index":
                return [self.index]
            case "jit":
                return self._replay(params["jaxpr"], *args)
            case "cond":
                branches = [lambda *args, b=branch: self._replay(b, *args) for branch in params["branches"]]
                return jax.lax.switch(args[0], branches, *args[1:])
            case "scan":
                return self._scan(equation, args)
            case "all_gather":
                local = jax.lax.all_gather(args[0], self.name)
                rows = jax.lax.all_gather(local, DEVICE_AXIS, tiled=True)[: self.size]
                gathered = jnp.moveaxis(rows, 0, params["all_gather_dimension"])
                return [gathered.reshape(equation.outvars[0].aval.shape)]  # type: ignore[attr-defined]
            case "psum":  # a copy changes a sum, though not a maximum
                real = jax.lax.axis_index(both) < self.size
                args = [jnp.where(real, value, jnp.zeros_like(value)) for value in args]
        return [REDUCTIONS[primitive.name](value, both) for value in args]

    def _scan(self, equation: JaxprEqn, args: list[Any]) -> list[Any]:
        body, options = equation.params["jaxpr"], ("length", "reverse", "unroll")

        def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True))

        # The operands are constants, carries and rows. Each line of jax says how many in a way of its own.
        whole, carries = (
            unstacked(equation.invars, body.in_avals),
            unstacked(equation.outvars, body.out_avals),
        )
        constants, first, rows = args[: whole - carries], args[whole - carries : whole], args[whole:]

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            found = self._replay(body, *constants, *carry, *row)
            return found[:carries], found[carries:]

        last, stacked = jax.lax.scan(step, first, rows, **{key: equation.params[key] for key in options})
        return [*last, *stacked]


def _uses(equation: JaxprEqn, name: Hashable) -> bool:
    return any(getattr(effect, "name", None) == name for effect in equation.effects)
