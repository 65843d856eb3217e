"""The JAX primitive behind a step, which chooses between the native kernel and the traced one.

It collects any number of enclosing `vmap`s into one batch. On a CPU that goes to the host in one call, and elsewhere
to the traced kernel. Derivatives are the same primitive around the derivative of the traced kernel, so nothing is
traced unless it is needed, and reverse mode stores nothing but the inputs.

There are no second derivatives. The traced kernel stands in for its search of the nearest points with a model that is
right only to first order, so they would be wrong.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# Takes an array of shape (samples, size), and `reversible`. Only the first of its results has a derivative.
Traced = Callable[..., Sequence[Array]]

# What a call computes. A derivative takes a second vector, in which it is linear, and has one result.
Mode = Literal["value", "jvp", "vjp"]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function of a vector.

    Attributes:
        results: The shape of each for one sample. The first is a vector of floats, and any others are flags.
        on_cpu: Takes the place of `traced` on a CPU.
    """

    traced: Traced
    results: tuple[tuple[int, ...], ...]
    on_cpu: Callable[[Array], Sequence[Array]] | None = None

    def __call__(self, given: Array) -> Sequence[Array]:
        return _step.bind(given, kernel=self, mode="value")

    def __repr__(self) -> str:
        return "Kernel"


def _run(*args: Array, kernel: Kernel, mode: Mode, cpu: bool) -> list[Array]:
    types = _result_types(ShapedArray(args[0].shape, args[0].dtype), kernel=kernel, mode=mode)
    if (count := math.prod(args[0].shape[:-1])) == 0:
        return [jnp.zeros(result.shape, result.dtype) for result in types]
    given, *linear = (x.reshape(count, -1) for x in args)
    results: Sequence[Array]
    if mode == "jvp":
        results = jax.jvp(lambda x: kernel.traced(x)[0], [given], linear)[1:]
    elif mode == "vjp":
        results = jax.vjp(lambda x: kernel.traced(x, reversible=True)[0], given)[1](*linear)
    else:
        results = (kernel.on_cpu if cpu and kernel.on_cpu else kernel.traced)(given)
    return [x.reshape(result.shape) for x, result in zip(results, types, strict=True)]


def _result_types(given: Any, *_: Any, kernel: Kernel, mode: Mode) -> list[Any]:
    shapes = {"value": kernel.results, "jvp": kernel.results[:1], "vjp": (given.shape[-1:],)}[mode]
    spec = jax.P(*given.sharding.spec[: given.ndim - 1])
    return [
        given.update(
            shape=given.shape[:-1] + shape,
            dtype=np.dtype(bool) if index else given.dtype,
            sharding=given.sharding.update(spec=spec),
            weak_type=False,
        )
        for index, shape in enumerate(shapes)
    ]


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    # Under `shard_map`, types say which devices a value varies over. The kernel's loops need not know.
    plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    return mlir.lower_fun(partial(_run, **params))(context.replace(avals_in=plain), *args)


def _batch(args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Any, list[int]]:
    count = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = [
        jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
    results = _step.bind(*leading, **params)
    return results, [0] * len(results)


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, kernel: Kernel, mode: Mode) -> Any:
    if mode != "value" and not isinstance(tangents[0], ad.Zero):
        raise NotImplementedError(
            "world.step has no second derivative with the 'impulse' physics, so jax.hessian and a derivative of "
            "a gradient cannot pass through it. Use the Gauss-Newton matrix from jax.jacfwd, or finite "
            "differences of jax.grad."
        )
    results = _step.bind(*args, kernel=kernel, mode=mode)
    change = ad.instantiate_zeros(tangents[-1])
    (tangent,) = _step.bind(args[0], change, kernel=kernel, mode="jvp" if mode == "value" else mode)
    return results, [tangent, *(ad.Zero(jax.typeof(flags).to_tangent_aval()) for flags in results[1:])]


def _transpose(cotangents: Sequence[Any], given: Array, _: Any, *, kernel: Kernel, mode: Mode) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return [None, *_step.bind(given, cotangent, kernel=kernel, mode="vjp" if mode == "jvp" else "jvp")]


_step = Primitive("impulse_step")
_step.multiple_results = True
_step.def_impl(jax.jit(_step.bind, static_argnames=("kernel", "mode")))
_step.def_abstract_eval(_result_types)
mlir.register_lowering(_step, partial(_lower, cpu=False))
mlir.register_lowering(_step, partial(_lower, cpu=True), platform="cpu", cacheable=False)
batching.primitive_batchers[_step] = _batch
ad.primitive_jvps[_step] = _jvp
ad.primitive_transposes[_step] = _transpose
