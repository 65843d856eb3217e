"""The JAX primitive behind a step, which chooses between the native kernel and the traced one.

It collects any number of enclosing `vmap`s into one batch. On a CPU that goes to the host in one call, and elsewhere
to the traced kernel. Derivatives are the same primitive around the derivative of the traced kernel, so nothing is
traced unless it is needed, and reverse mode stores nothing but the inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

# Takes arrays of shape (samples, size), and `reversible`. Only the first of its results has a derivative.
Traced = Callable[..., Sequence[Array]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A function of vectors.

    Attributes:
        results: The shape of each for one sample. The first is a vector of floats, and any others are flags.
        on_cpu: Takes the place of `traced` on a CPU.
    """

    traced: Traced
    results: tuple[tuple[int, ...], ...]
    on_cpu: Callable[..., Sequence[Array]] | None = None
    _transposes: dict[int, "Kernel"] = field(default_factory=dict)

    def __call__(self, *args: Array) -> Sequence[Array]:
        return _step.bind(*args, kernel=self)

    def __repr__(self) -> str:
        return "Kernel"

    # Programs are found again by the identity of their kernels, so each derivative is made once.
    @cached_property
    def tangent(self) -> "Kernel":
        return Kernel(_Tangent(self.traced), self.results[:1])

    def transposed(self, position: int, size: int) -> "Kernel":
        return self._transposes.setdefault(position, Kernel(_Cotangent(self.traced, position), ((size,),)))


@dataclass(frozen=True)
class _Tangent:
    """Takes a function's arguments and then their tangents, and gives the tangent of its first result."""

    function: Traced

    def __call__(self, *args: Array, reversible: bool = False) -> list[Array]:
        half = len(args) // 2
        return [jax.jvp(lambda *x: self.function(*x, reversible=reversible)[0], args[:half], args[half:])[1]]


@dataclass(frozen=True)
class _Cotangent:
    """The transpose of a function in one linear argument. The result's cotangent comes last."""

    function: Traced
    position: int

    def __call__(self, *args: Array, reversible: bool = True) -> list[Array]:
        function, index, (*given, cotangent) = self.function, self.position, args
        if isinstance(function, _Tangent) and index >= len(given) // 2:  # the same, with no tangent to trace
            function, index, given = function.function, index - len(given) // 2, given[: len(given) // 2]

        def first_result(x: Array) -> Array:
            return function(*given[:index], x, *given[index + 1 :], reversible=True)[0]

        return list(jax.vjp(first_result, given[index])[1](cotangent))


def _run(*args: Array, kernel: Kernel, cpu: bool) -> list[Array]:
    batch, count = args[0].shape[:-1], math.prod(args[0].shape[:-1])
    types = _result_types(ShapedArray(args[0].shape, args[0].dtype), kernel=kernel)
    if count == 0:
        return [jnp.zeros(result.shape, result.dtype) for result in types]
    function = kernel.on_cpu if cpu and kernel.on_cpu else kernel.traced
    results = function(*(x.reshape(count, -1) for x in args))
    return [x.reshape(batch + shape) for x, shape in zip(results, kernel.results, strict=True)]


def _result_types(given: Any, *_: Any, kernel: Kernel) -> list[Any]:
    spec = jax.P(*given.sharding.spec[: given.ndim - 1])
    return [
        given.update(
            shape=given.shape[:-1] + shape,
            dtype=np.dtype(bool) if index else given.dtype,
            sharding=given.sharding.update(spec=spec),
            weak_type=False,
        )
        for index, shape in enumerate(kernel.results)
    ]


def _lower(context: Any, *args: Any, kernel: Kernel, cpu: bool) -> Any:
    # Under `shard_map`, types say which devices a value varies over. The kernel's loops need not know.
    plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    return mlir.lower_fun(partial(_run, kernel=kernel, cpu=cpu))(context.replace(avals_in=plain), *args)


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, kernel: Kernel) -> tuple[Any, list[int]]:
    count = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = [
        jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
    return kernel(*leading), [0] * len(kernel.results)


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, kernel: Kernel) -> Any:
    results = kernel(*args)
    (tangent,) = kernel.tangent(*args, *map(ad.instantiate_zeros, tangents))
    return results, [tangent, *(ad.Zero(jax.typeof(flags).to_tangent_aval()) for flags in results[1:])]


def _transpose(cotangents: Sequence[Any], *args: Any, kernel: Kernel) -> list[Array | None]:
    known = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in args]
    cotangent = ad.instantiate_zeros(cotangents[0])
    return [
        kernel.transposed(index, x.aval.shape[-1])(*known, cotangent)[0]
        if ad.is_undefined_primal(x)
        else None
        for index, x in enumerate(args)
    ]


_step = Primitive("impulse_step")
_step.multiple_results = True
_step.def_impl(jax.jit(_step.bind, static_argnames="kernel"))
_step.def_abstract_eval(_result_types)
mlir.register_lowering(_step, partial(_lower, cpu=False))
mlir.register_lowering(_step, partial(_lower, cpu=True), platform="cpu", cacheable=False)
batching.primitive_batchers[_step] = _batch
ad.primitive_jvps[_step] = _jvp
ad.primitive_transposes[_step] = _transpose
