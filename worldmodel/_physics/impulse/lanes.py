"""Running a batch of samples side by side, one in each lane of the processor's vector registers.

`jax.vmap` puts the batch first, which leaves XLA's innermost loops running over three coordinates, and it
turns every `cond` into both of its branches. The physics is instead written for arrays whose *last* axis holds
the samples. `Lanewise` presents such code as a function of one sample, through a primitive that collects any
number of enclosing `vmap`s into that axis. Its derivatives are the same primitive around the derived code, so
they run in lanes too, and reverse mode stores nothing but the inputs.

On a CPU a batch is cut into tiles of one fixed width, which stay in cache. Every sample then goes through the
same machine code, so its result is the same to the last bit in a batch of any size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from .traces import remembered
from .vectors import concatenate

Input = TypeVar("Input")
Output = TypeVar("Output")

# Takes arrays of shape (size, lanes) and returns one.
Kernel = Callable[..., Float[Array, "size lanes"]]


class Lanewise(Generic[Input, Output]):
    """A function of one sample, made from one whose arrays all have a last axis of lanes.

    Args:
        fn: Maps a pytree to a pytree. No lane's result may depend on another lane.
        tile: How many lanes to run at once on a CPU.
        recipe: All that `fn` depends on besides this package's code. Its trace is kept on disk under this.
    """

    def __init__(self, fn: Callable[[Input], Output], tile: int, recipe: str) -> None:
        self._fn, self._tile, self._recipe = fn, tile, recipe
        self._kernels: dict[tuple[_Packing, _Packing], Kernel] = {}

    def __call__(self, sample: Input, like: Output) -> Output:
        """Apply the function. Knowing that the result is shaped `like` this saves tracing it to find out."""
        given, wanted = _Packing.of(sample), _Packing.of(like)

        def kernel(packed: Array) -> Array:
            return wanted.pack(self._fn(given.unpack(packed)))

        cached = self._kernels.setdefault(
            (given, wanted), _Plain(jax.jit(kernel), self._recipe, given, wanted)
        )
        packed = _lanewise.bind(given.pack(sample), kernel=cached, size=wanted.size, tile=self._tile)
        return wanted.unpack(packed)


@dataclass(frozen=True)
class _Packing:
    """How a pytree of floats and flags lies in one vector. Any further axes ride along at the end."""

    tree: Any
    shapes: tuple[tuple[int, ...], ...]
    flags: tuple[bool, ...]

    @classmethod
    def of(cls, sample: Any) -> "_Packing":
        leaves, tree = jax.tree.flatten(sample)
        return cls(tree, tuple(x.shape for x in leaves), tuple(x.dtype == bool for x in leaves))

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def pack(self, values: Any) -> Array:
        pairs = zip(jax.tree.leaves(values), self.shapes, strict=True)
        return concatenate([x.reshape(math.prod(s), *x.shape[len(s) :]).astype(float) for x, s in pairs])

    def unpack(self, packed: Array) -> Any:
        rows = jnp.split(packed, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1])
        leaves = [x.reshape(shape + x.shape[1:]) for x, shape in zip(rows, self.shapes, strict=True)]
        return self.tree.unflatten(x > 0 if flag else x for x, flag in zip(leaves, self.flags, strict=True))


@dataclass(frozen=True, eq=False)
class _Plain:
    """A kernel, with a `repr` that is the same in every process."""

    kernel: Kernel = field(repr=False)
    recipe: str
    given: _Packing
    wanted: _Packing

    def __call__(self, *args: Array) -> Array:
        return self.kernel(*args)


@dataclass(frozen=True)
class _Tangent:
    """Takes a kernel's arguments and then their tangents, and gives the tangent of its result."""

    kernel: Kernel

    def __call__(self, *args: Array) -> Array:
        return jax.jvp(self.kernel, args[: len(args) // 2], args[len(args) // 2 :])[1]


@dataclass(frozen=True)
class _Cotangent:
    """The transpose of a kernel in one linear argument. The result's cotangent comes last."""

    kernel: Kernel
    position: int

    def __call__(self, *args: Array) -> Array:
        before, (linear, *after, cotangent) = args[: self.position], args[self.position :]
        return jax.vjp(lambda x: self.kernel(*before, x, *after), linear)[1](cotangent)[0]


def _in_tiles(*args: Float[Array, "*batch _"], kernel: Kernel, size: int, tile: int | None) -> Array:
    batch = args[0].shape[:-1]
    count = math.prod(batch)
    if count == 0:
        return jnp.zeros((*batch, size), args[0].dtype)
    lanes = tile if batch and tile else count

    def cut(x: Array) -> Float[Array, "tiles size lanes"]:
        # Copies of a real sample fill the last tile: they never need more iterations than it does.
        rows = jnp.pad(x.reshape(count, -1), ((0, -count % lanes), (0, 0)), mode="edge")
        return rows.reshape(-1, lanes, x.shape[-1]).mT

    # With components first and lanes last, broadcasting from the right is always what is meant.
    with jax.numpy_rank_promotion("allow"):
        if tile:
            kernel = remembered(kernel, [jax.ShapeDtypeStruct((x.shape[-1], lanes), x.dtype) for x in args])
        results = jax.lax.map(lambda tiles: kernel(*tiles), [cut(x) for x in args])
    return results.mT.reshape(-1, size)[:count].reshape(*batch, size)


def _lower(context: Any, *args: Any, tiled: bool, tile: int, **params: Any) -> Any:
    # Under `shard_map`, types say which devices a value varies over. The kernel's loops need not know.
    plain = [ShapedArray(aval.shape, aval.dtype) for aval in context.avals_in]
    lower = mlir.lower_fun(partial(_in_tiles, tile=tile if tiled else None), multiple_results=False)
    return lower(context.replace(avals_in=plain), *args, **params)


def _batch(args: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    count = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    leading = [
        jnp.broadcast_to(x, (count, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args, axes, strict=True)
    ]
    return _lanewise.bind(*leading, **params), 0


def _jvp(args: Sequence[Array], tangents: Sequence[Any], *, kernel: Kernel, **params: Any) -> Any:
    tangent = _lanewise.bind(*args, *map(ad.instantiate_zeros, tangents), kernel=_Tangent(kernel), **params)
    return _lanewise.bind(*args, kernel=kernel, **params), tangent


def _transpose(cotangent: Any, *args: Any, kernel: Kernel, size: int, tile: int) -> list[Array | None]:
    known = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in args]
    bind = partial(_lanewise.bind, *known, ad.instantiate_zeros(cotangent), tile=tile)
    return [
        bind(kernel=_Cotangent(kernel, i), size=x.aval.shape[-1]) if ad.is_undefined_primal(x) else None
        for i, x in enumerate(args)
    ]


_lanewise = Primitive("lanewise")
_lanewise.def_impl(jax.jit(_lanewise.bind, static_argnames=("kernel", "size", "tile")))
_lanewise.def_abstract_eval(lambda x, *_, size, **params: x.update(shape=(*x.shape[:-1], size)))
mlir.register_lowering(_lanewise, partial(_lower, tiled=False))
mlir.register_lowering(_lanewise, partial(_lower, tiled=True), platform="cpu")
batching.primitive_batchers[_lanewise] = _batch
ad.primitive_jvps[_lanewise] = _jvp
ad.primitive_transposes[_lanewise] = _transpose
