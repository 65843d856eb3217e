"""NumPy functions inside JAX programs.

A host call is a primitive of its own, not a `jax.pure_callback`. That one wraps every argument in a JAX array
on the way, which costs more than most renders and can deadlock with several CPU devices. Ours uses the same
lowering, on the CPU and the GPU alike, and hands over plain NumPy views.

Each enclosing `vmap` adds one leading axis to every operand, of size 1 where it does not map. So however they
are nested, the whole batch reaches the host in one call, and nothing is broadcast on the device.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import core
from jax._src.callback import _callback_op_sharding
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef, keystr

from ._host_errors import keep_error


def host_function(
    fn: Callable[..., Any], result: Any, *, batched: bool = False, own_thread: bool = False
) -> "HostFunction":
    """Turn a NumPy function into one that works under `jit`, `vmap`, `scan` and `shard_map`.

    Args:
        fn: Takes pytrees of NumPy arrays. It must be pure, since JAX may drop, merge or repeat calls. The
            arrays are read-only and last only as long as the call, so copy any that you keep.
        result: A pytree of `jax.ShapeDtypeStruct` that describes what `fn` returns for one sample.
        batched: Give `fn` the whole batch in one call, not one sample at a time. Every argument then has one
            leading batch axis, of size 1 where all samples share it, and every result needs one too.
        own_thread: Run every call on one dedicated thread, for libraries such as OpenGL that keep state
            there. Without it, `fn` may be called from several threads at once.
    """
    return HostFunction(fn, result, batched=batched, own_thread=own_thread)


class HostFunction:
    """A NumPy function that can be called with JAX arrays. `host_function` makes one."""

    def __init__(self, fn: Callable[..., Any], result: Any, *, batched: bool, own_thread: bool) -> None:
        if not callable(fn):
            raise TypeError(f"host_function needs a function, not {fn!r}")
        leaves, self._result_tree = jax.tree.flatten_with_path(result)
        if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for _, leaf in leaves):
            raise TypeError(f"result must be made of jax.ShapeDtypeStruct(shape, dtype), not {result!r}")
        self._results = [
            _Result(f"result{keystr(path)}", tuple(leaf.shape), jax.dtypes.canonicalize_dtype(leaf.dtype))
            for path, leaf in leaves
        ]
        self._fn, self._batched = fn, batched
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._thread = ThreadPoolExecutor(1, f"worldmodel-{self._name}") if own_thread else None
        self._closed = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, tree = jax.tree.flatten((args, kwargs))
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise TypeError(f"{self._name} cannot be given a PRNG key: pass jax.random.key_data(key)")
        results = host_call.bind(*map(jnp.asarray, leaves), call=_Call(self, tree), batch=())
        return self._result_tree.unflatten(results)

    def on_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run set-up or tear-down code where the function itself runs, and return its result."""
        if self._closed:
            raise RuntimeError(f"host function {self._name} has been closed")
        return fn(*args) if self._thread is None else self._thread.submit(fn, *args).result()

    def close(self) -> None:
        """Refuse further calls, and end the function's thread if it has one."""
        self._closed = True
        if self._thread is not None:
            self._thread.shutdown()

    def _run(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if 0 in batch:
            return [np.empty(batch + result.shape, result.dtype) for result in self._results]
        run = self._run_once if self._batched else self._run_each
        return self.on_thread(run, tree, batch, arrays)

    def _run_once(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = self._apply(tree, [_one_batch_axis(array, batch) for array in arrays], (math.prod(batch),))
        return [output.reshape(batch + output.shape[1:]) for output in outputs]

    def _run_each(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        views = [np.broadcast_to(array, batch + array.shape[len(batch) :]) for array in arrays]
        outputs = [np.empty(batch + result.shape, result.dtype) for result in self._results]
        for index in np.ndindex(batch):
            values = self._apply(tree, [view[(*index, ...)] for view in views], ())
            for output, value in zip(outputs, values, strict=True):
                output[index] = value
        return outputs

    def _apply(self, tree: PyTreeDef, arrays: list[np.ndarray], leading: tuple[int, ...]) -> list[np.ndarray]:
        args, kwargs = tree.unflatten(arrays)
        returned = self._fn(*args, **kwargs)
        try:
            values = self._result_tree.flatten_up_to(returned)
        except (TypeError, ValueError):
            found = jax.tree.structure(returned)
            raise TypeError(f"{self._name} returned {found}, but declares {self._result_tree}") from None
        pairs = zip(self._results, values, strict=True)
        return [result.checked(value, leading, self._name) for result, value in pairs]


@dataclass(frozen=True)
class _Result:
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def checked(self, value: Any, leading: tuple[int, ...], function: str) -> np.ndarray:
        array = np.asarray(value)
        # NumPy computes in 64 bits unasked, so only another kind of number is taken for a mistake.
        if value is None or array.dtype.kind.replace("u", "i") != self.dtype.kind.replace("u", "i"):
            found = None if value is None else array.dtype
            raise TypeError(f"{function} returned {found} as its {self.path}, but declares {self.dtype}")
        if array.shape != leading + self.shape:
            batch = f" for each of a batch of {leading[0]}" if leading else ""
            raise ValueError(
                f"{function} returned shape {array.shape} as its {self.path}, but declares {self.shape}{batch}"
            )
        cast = array.astype(self.dtype, copy=False)
        if cast is not array and cast.dtype.kind in "iu" and not np.array_equal(cast, array):
            raise ValueError(f"{function} returned values that do not fit {self.dtype} as its {self.path}")
        return cast


@dataclass(frozen=True)
class _Call:
    """What the primitive knows of a call, apart from its arrays."""

    function: HostFunction
    arguments: PyTreeDef

    def __repr__(self) -> str:
        return self.function._name


def _one_batch_axis(array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    leading, sample = array.shape[: len(batch)], array.shape[len(batch) :]
    if math.prod(leading) == 1:
        return array.reshape((1, *sample))
    return np.broadcast_to(array, batch + sample).reshape((math.prod(batch), *sample))


host_call = Primitive("host_call")
host_call.multiple_results = True


@host_call.def_impl
def _run_eagerly(*arrays: jax.Array, call: _Call, batch: tuple[int, ...]) -> list[jax.Array]:
    outputs = call.function._run(call.arguments, batch, [np.asarray(array) for array in arrays])
    return [jnp.array(output) for output in outputs]  # a copy, as the function may reuse its buffers


@host_call.def_abstract_eval
def _result_types(*operands: Any, call: _Call, batch: tuple[int, ...]) -> list[Any]:
    # A result is spread over devices as the operands are: along the batch axes, or by shard_map.
    meshes = [operand.sharding.mesh for operand in operands if not operand.sharding.mesh.empty]
    spec = [next(filter(None, (o.sharding.spec[axis] for o in operands)), None) for axis in range(len(batch))]
    varying = frozenset().union(*(operand.manual_axis_type.varying for operand in operands))
    placement = {
        "sharding": jax.NamedSharding(meshes[0] if meshes else jax.sharding.get_abstract_mesh(), jax.P(*spec)),
        "manual_axis_type": jax.sharding.ManualAxisType(varying=varying),
    }
    return [core.ShapedArray(batch + r.shape, r.dtype, **placement) for r in call.function._results]


def _add_batch_axis(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, call: _Call, batch: tuple[int, ...]
) -> tuple[list[jax.Array], list[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    operands = [jnp.expand_dims(a, 0) if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    results = host_call.bind(*operands, call=call, batch=(size, *batch))
    return results, [0] * len(results)


def _refuse_derivative(*_: Any, call: _Call, batch: tuple[int, ...]) -> NoReturn:
    raise TypeError(
        f"{call} runs outside JAX and has no gradient. If it is a renderer, use the differentiable 'jax' back "
        "end. Otherwise wrap it in jax.custom_jvp to give it one, or pass its arguments through "
        "jax.lax.stop_gradient to treat its result as a constant."
    )


def _lower(context: Any, *operands: Any, call: _Call, batch: tuple[int, ...]) -> Any:
    def callback(*arrays: np.ndarray) -> list[np.ndarray]:
        try:
            return call.function._run(call.arguments, batch, arrays)
        except Exception as error:
            raise keep_error(error) from error

    results, _, _ = mlir.emit_python_callback(
        context,
        callback,
        None,
        operands,
        context.avals_in,
        context.avals_out,
        has_side_effect=False,
        returns_token=False,
        sharding=_callback_op_sharding(context.module_context.axis_context, None, context.avals_out),
    )
    return results


batching.primitive_batchers[host_call] = _add_batch_axis
ad.primitive_jvps[host_call] = _refuse_derivative  # JAX skips this when no operand has a tangent
mlir.register_lowering(host_call, _lower, cacheable=False)
