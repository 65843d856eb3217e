"""NumPy functions inside JAX programs."""

import math
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef, keystr

from .arguments import is_key
from .host_call import Arrays, Call, host_call


def host_function(
    fn: Callable[..., Any],
    result: Any,
    *,
    batched: bool = False,
    in_place: bool = False,
    own_thread: bool = False,
) -> "HostFunction":
    """Turn a NumPy function into one that works under `jit`, `vmap`, `scan` and `shard_map`.

    Args:
        fn: Takes pytrees of NumPy arrays. It must be pure, since JAX may drop, merge or repeat calls. The
            arrays are read-only and last only as long as the call, so copy any that you keep.
        result: A pytree of `jax.ShapeDtypeStruct` that describes what `fn` returns for one sample.
        batched: Give `fn` the whole batch in one call, not one sample at a time. Every argument then has one
            leading batch axis, of size 1 where all samples share it, and every result needs one too.
        in_place: Give `fn` a keyword `out`, shaped like its results, to fill instead of returning them. On
            the CPU those arrays are XLA's own, which saves a copy.
        own_thread: Run every call on one dedicated thread, for libraries such as OpenGL that keep state
            there. Without it, `fn` may be called from several threads at once.
    """
    return HostFunction(fn, result, batched=batched, in_place=in_place, own_thread=own_thread)


class HostFunction:
    """A NumPy function that can be called with JAX arrays. `host_function` makes one."""

    def __init__(
        self, fn: Callable[..., Any], result: Any, *, batched: bool, in_place: bool, own_thread: bool
    ) -> None:
        if not callable(fn):
            raise TypeError(f"host_function needs a function, not {fn!r}")
        self._host = _Host(fn, result, batched, in_place, own_thread)
        self._calls: dict[PyTreeDef, Call] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        host, (leaves, tree) = self._host, jax.tree.flatten((args, kwargs))
        for leaf in leaves:
            if isinstance(leaf, jax.Array) and is_key(leaf):
                raise TypeError(f"{host.name} cannot be given a PRNG key: pass jax.random.key_data(key)")
        new = Call(host.name, host.results, partial(host.run, tree), host.in_place, weakref.ref(self))
        call = self._calls.setdefault(tree, new)
        return host.result_tree.unflatten(host_call.bind(*map(jnp.asarray, leaves), call=call, batch=()))

    def on_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Run set-up or tear-down code where the function itself runs, and return its result."""
        return self._host.on_thread(fn, *args)

    def close(self) -> None:
        """Refuse further calls, and end the function's thread if it has one."""
        self._host.close()


class _Host:
    """The NumPy side of a `HostFunction`. Compiled programs hold only this, so that the other can be collected."""

    def __init__(
        self, fn: Callable[..., Any], result: Any, batched: bool, in_place: bool, own_thread: bool
    ) -> None:
        leaves = jax.tree.leaves_with_path(result)
        if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for _, leaf in leaves):
            raise TypeError(f"result must be made of jax.ShapeDtypeStruct(shape, dtype), not {result!r}")
        self.result_tree: Any = jax.tree.structure(result)
        self.results = [
            _Result(f"result{keystr(path)}", tuple(leaf.shape), jax.dtypes.canonicalize_dtype(leaf.dtype))
            for path, leaf in leaves
        ]
        self.name, self.in_place = getattr(fn, "__name__", type(fn).__name__), in_place
        self._fn, self._batched, self._closed = fn, batched, False
        self._thread = ThreadPoolExecutor(1, f"worldmodel-{self.name}") if own_thread else None

    def on_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        if self._closed:
            raise RuntimeError(f"host function {self.name} has been closed")
        return fn(*args) if self._thread is None else self._thread.submit(fn, *args).result()

    def close(self) -> None:
        self._closed = True
        if self._thread is not None:
            self._thread.shutdown()

    def run(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Arrays, out: Arrays | None) -> Arrays:
        if out is None:  # pages that are never written cost nothing
            out = [np.empty(batch + result.shape, result.dtype) for result in self.results]
        run = self._run_once if self._batched else self._run_each
        return out if 0 in batch else self.on_thread(run, tree, batch, arrays, out)

    def _run_once(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Arrays, out: Arrays) -> Arrays:
        size = math.prod(batch)
        flat = [array.reshape((size, *array.shape[len(batch) :])) for array in out]
        values = self._apply(tree, [_one_batch_axis(array, batch) for array in arrays], flat, (size,))
        return [value.reshape(batch + value.shape[1:]) for value in values]

    def _run_each(self, tree: PyTreeDef, batch: tuple[int, ...], arrays: Arrays, out: Arrays) -> Arrays:
        views = [np.broadcast_to(array, batch + array.shape[len(batch) :]) for array in arrays]
        for index in np.ndindex(batch):
            rows = [array[(*index, ...)] for array in out]
            values = self._apply(tree, [view[(*index, ...)] for view in views], rows, ())
            for row, value in zip(rows, values, strict=True):
                row[...] = value
        return out

    def _apply(self, tree: PyTreeDef, arrays: Arrays, out: Arrays, leading: tuple[int, ...]) -> Arrays:
        args, kwargs = jax.tree.unflatten(tree, arrays)
        if self.in_place:
            if self._fn(*args, **kwargs, out=self.result_tree.unflatten(out)) is not None:
                raise TypeError(
                    f"{self.name} returned a value, but with in_place=True it must only fill `out`"
                )
            return out
        returned = self._fn(*args, **kwargs)
        try:
            values = self.result_tree.flatten_up_to(returned)
        except (TypeError, ValueError):
            found = jax.tree.structure(returned)
            raise TypeError(f"{self.name} returned {found}, but declares {self.result_tree}") from None
        pairs = zip(self.results, values, strict=True)
        return [result.checked(value, leading, self.name) for result, value in pairs]


@dataclass(frozen=True)
class _Result:
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def checked(self, value: Any, leading: tuple[int, ...], function: str) -> np.ndarray:
        array = np.asarray(value)
        # NumPy computes in 64 bits by default, so a wider dtype of the same kind is no mistake.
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


def _one_batch_axis(array: np.ndarray, batch: tuple[int, ...]) -> np.ndarray:
    leading, sample = array.shape[: len(batch)], array.shape[len(batch) :]
    if math.prod(leading) == 1:
        return array.reshape((1, *sample))
    return np.broadcast_to(array, batch + sample).reshape((math.prod(batch), *sample))
