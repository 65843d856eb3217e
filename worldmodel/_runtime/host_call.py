"""The JAX primitive behind `host_function`.

It is not a `jax.pure_callback`, which wraps every argument in a JAX array on the way: that costs more than most
renders, and can deadlock with several CPU devices. Ours uses the same lowering, on the CPU and the GPU alike,
and hands over plain NumPy views.

Each enclosing `vmap` adds one leading axis to every operand, of size 1 where it does not map. So however they
are nested, the whole batch reaches the host in one call, and nothing is broadcast on the device.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import core
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .host_errors import deferred, keep_error
from .jax_internals import callback_sharding

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True, eq=False)
class Call:
    """What the primitive knows of a call, apart from its operands.

    Programs are cached by its identity, so use one `Call` for all calls of a function.

    Attributes:
        results: The shape and dtype of each result, for one sample.
        run: Takes the batch's shape, the operands and, optionally, arrays to fill. It returns the results.
        fills: Whether giving `run` arrays to fill saves a copy.
        owner: A weak reference to what users hold. When that goes, so do the programs that make this call.
    """

    name: str
    results: Sequence[Any]
    run: Callable[[tuple[int, ...], Arrays, Arrays | None], Arrays]
    fills: bool
    owner: Callable[[], Any] | None = None

    def __repr__(self) -> str:
        return self.name


host_call = Primitive("host_call")
host_call.multiple_results = True


@host_call.def_impl
def _run_eagerly(*arrays: jax.Array, call: Call, batch: tuple[int, ...]) -> list[jax.Array]:
    outputs = call.run(batch, [np.asarray(array) for array in arrays], None)
    return [jnp.array(output) for output in outputs]  # a copy, as the function may reuse its buffers


@host_call.def_abstract_eval
def _result_types(*operands: Any, call: Call, batch: tuple[int, ...]) -> list[Any]:
    # A result is spread over devices as the operands are: along the batch axes, or by shard_map.
    meshes = [operand.sharding.mesh for operand in operands if not operand.sharding.mesh.empty]
    spec = [next(filter(None, (o.sharding.spec[axis] for o in operands)), None) for axis in range(len(batch))]
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    placement: dict[str, Any] = {
        "sharding": jax.NamedSharding(
            meshes[0] if meshes else jax.sharding.get_abstract_mesh(), jax.P(*spec)
        ),
        "manual_axis_type": jax.sharding.ManualAxisType(varying=varying),
    }
    return [core.ShapedArray(batch + r.shape, r.dtype, **placement) for r in call.results]


def _add_batch_axis(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: Call, batch: tuple[int, ...]
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    operands = [jnp.expand_dims(a, 0) if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    results = host_call.bind(*operands, call=call, batch=(size, *batch))
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, call: Call, batch: tuple[int, ...]) -> NoReturn:
    raise TypeError(
        f"{call} runs outside JAX and has no gradient. If it is a renderer, use the differentiable 'jax' back "
        "end. Otherwise wrap it in jax.custom_jvp to give it one, or pass its arguments through "
        "jax.lax.stop_gradient to treat its result as a constant."
    )


def _lower(context: Any, *operands: Any, call: Call, batch: tuple[int, ...]) -> Any:
    errors = deferred.get()

    def run(arrays: Arrays, out: Arrays | None) -> Arrays:
        try:
            return call.run(batch, arrays, out)
        except Exception as error:
            if errors is None:
                raise keep_error(error) from error
            errors.append(error)
            return [np.zeros(batch + result.shape, result.dtype) for result in call.results]

    def fill(_: Any, out: Sequence[Any], *buffers: Any) -> None:
        arrays = [np.asarray(buffer) for buffer in buffers]
        for array in arrays:
            array.flags.writeable = False
        run(arrays, [np.asarray(buffer) for buffer in out])

    if call.fills and _can_lend_buffers(context.module_context):
        return mlir.lower_fun(buffer_callback(fill, context.avals_out))(context, *operands)
    results, _, _ = mlir.emit_python_callback(
        context,
        lambda *arrays: run(arrays, None),
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
        sharding=callback_sharding(context),
    )
    return results


def _can_lend_buffers(module: Any) -> bool:
    """XLA's own result buffers are in the host's memory, and are not about to be split between devices."""
    return tuple(module.platforms) == ("cpu",) and getattr(module.axis_context, "num_devices", 1) == 1


batching.primitive_batchers[host_call] = _add_batch_axis
ad.primitive_jvps[host_call] = _refuse_derivative  # JAX skips this when no operand has a tangent
mlir.register_lowering(host_call, _lower, cacheable=False)
