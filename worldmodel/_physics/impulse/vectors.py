"""Geometry on arrays that have their components first and their lanes last.

Sums over a short axis are written out term by term, which XLA compiles to one vectorised loop. Every function
has a finite derivative everywhere, because a masked contact still passes its zero cotangent through them.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

Scalar = Float[Array, "*items lanes"]
Vector = Float[Array, "3 *items lanes"]
Quaternion = Float[Array, "4 *items lanes"]
Frame = Float[Array, "3 3 *items lanes"]  # three unit vectors, in the world's coordinates
Indices = Int[Array | np.ndarray, " items"]
Seconds = float | Float[Array, " lanes"]
Tree = TypeVar("Tree")

# Small enough to vanish beside any squared length, large enough that its inverse to the 1.5 is finite.
TINY = 1e-20


def evaluated_once(x: Array) -> Array:
    """`x` itself. XLA on the CPU repeats a cheap expression in every loop that uses it, but never a division."""
    return x / (1 + 0 * jax.lax.stop_gradient(x))


def total(terms: Iterable[Array]) -> Array:
    return reduce(operator.add, terms)


def largest(terms: Iterable[Array]) -> Array:
    return reduce(jnp.maximum, terms)


def smallest(terms: Iterable[Array]) -> Array:
    return reduce(jnp.minimum, terms)


@jax.jit
def dot(a: Array, b: Array) -> Array:
    """The sum of products over the first axis, whatever its length."""
    return total(x * y for x, y in zip(jnp.unstack(a), jnp.unstack(b), strict=True))


@jax.jit
def cross(a: Vector, b: Vector) -> Vector:
    (ax, ay, az), (bx, by, bz) = jnp.unstack(a), jnp.unstack(b)
    return jnp.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])


def roll(a: Vector, shift: int) -> Vector:
    """`jnp.roll` of the components, as a product, which XLA fuses with its neighbours."""
    return dot(np.roll(np.eye(3), shift, axis=1).reshape(3, 3, *(1,) * (a.ndim - 1)), a)


def length(a: Array) -> Scalar:
    return jnp.sqrt(dot(a, a) + TINY)


def unit(a: Array) -> Array:
    """`a` at length one. Zero stays zero."""
    return a * jax.lax.rsqrt(dot(a, a) + TINY)


def sign(x: Array) -> Array:
    """Plus or minus one, and never zero."""
    return jnp.where(x < 0, -1.0, 1.0)


def ratio(top: Array, bottom: Array, least: ArrayLike = 1e-12) -> Array:
    """`top / bottom`, and zero where `bottom` is no further than `least` from zero."""
    safe = jnp.abs(bottom) > least
    return jnp.where(safe, top / jnp.where(safe, bottom, 1.0), 0.0)


def constant(values: ArrayLike | Iterable[float], like: Array) -> Array:
    """A list of numbers, shaped to broadcast along the first axis of `like`."""
    return jnp.asarray(np.reshape(np.asarray(values), (-1,) + (1,) * (like.ndim - 1)), like.dtype)


def to_world(frame: Frame, local: Vector) -> Vector:
    """A vector from its coordinates in `frame`. It may have more leading item axes than the frame."""
    return dot(_spread(frame, local), local)


def to_local(frame: Frame, world: Vector) -> Vector:
    """The coordinates of a vector in `frame`. It may have more leading item axes than the frame."""
    return dot(_spread(frame, world).swapaxes(0, 1), world)


def _spread(frame: Frame, vector: Vector) -> Frame:
    return jnp.expand_dims(frame, range(2, 3 + vector.ndim - frame.ndim))


def frame_around(normal: Vector) -> Frame:
    """A right-handed frame that starts with `normal`, and turns smoothly with it.

    The one direction where it cannot is an odd one. That also keeps the tangents oblique to the edges of boxes
    that are lined up with the world, so that one corner is always clearly the furthest along each.
    """
    tangent = cross(constant([0.36, 0.8, 0.48], normal), normal)
    tangent = unit(jnp.where(dot(tangent, tangent) > 1e-6, tangent, constant([0.8, 0, -0.6], normal)))
    return jnp.stack([normal, tangent, cross(normal, tangent)])


@jax.jit
def multiply(outer: Quaternion, inner: Quaternion) -> Quaternion:
    (a, b, c, d), (w, x, y, z) = jnp.unstack(outer), jnp.unstack(inner)
    return jnp.stack(
        [
            a * w - b * x - c * y - d * z,
            a * x + b * w + c * z - d * y,
            a * y - b * z + c * w + d * x,
            a * z + b * y - c * x + d * w,
        ]
    )


@jax.jit
def frame_of(q: Quaternion) -> Frame:
    """Where a unit quaternion takes the x, y and z axes."""
    w, v = q[0], q[1:]
    identity = jnp.asarray(np.eye(3).reshape(3, 3, *(1,) * w.ndim), q.dtype)
    skew = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(3, *identity.shape)
    return (1 - 2 * dot(v, v)) * identity + 2 * (v[:, None] * v + w * dot(skew, v))


def one_hot(scores: Float[Array, "choices *items lanes"]) -> Array:
    """One at the first of the highest scores, and zero at the others."""
    best, winner = scores[0], jnp.zeros(scores.shape[1:], scores.dtype)
    for index, score in enumerate(jnp.unstack(scores)[1:], 1):
        best, winner = jnp.maximum(best, score), jnp.where(score > best, index, winner)
    return jax.lax.stop_gradient(winner == constant(range(len(scores)), scores)).astype(scores.dtype)


def concatenate(arrays: Sequence[Array]) -> Array:
    """Along the first axis, a few at a time: XLA compiles each operand of a long concatenation separately."""
    while len(arrays) > 1:
        arrays = [jnp.concatenate(arrays[i : i + 6]) for i in range(0, len(arrays), 6)]
    return arrays[0]


def take(values: Shaped[Array, "*components n lanes"], indices: Indices) -> Array:
    """`values[..., indices, :]`, as a gather of whole rows, which is the only kind that XLA vectorises."""
    *components, count, lanes = values.shape
    if _is_all(indices, count):
        return values
    rows = values.reshape(-1, lanes).at[_rows(components, count, indices)].get(mode="promise_in_bounds")
    return rows.reshape(*components, len(indices), lanes)


def take_all(tree: Tree, indices: Indices) -> Tree:
    """`take` from every array of a pytree in one gather, since compile time goes by the number of operations."""
    leaves, structure = jax.tree.flatten(tree)
    if _is_all(indices, leaves[0].shape[-2]):
        return tree
    table = concatenate([x.reshape(-1, *x.shape[-2:]) for x in leaves])
    ends = np.cumsum([np.prod(x.shape[:-2], dtype=int) for x in leaves])
    taken = zip(jnp.split(take(table, indices), ends[:-1]), leaves, strict=True)
    shaped = [new.reshape(*x.shape[:-2], *new.shape[1:]).astype(x.dtype) for new, x in taken]
    return jax.tree.unflatten(structure, shaped)


def add_up(values: Float[Array, "*components items lanes"], indices: Indices, count: int) -> Array:
    """The transpose of `take`: sums the items into `count` bins."""
    *components, _, lanes = values.shape
    if _is_all(indices, count):
        return values
    bins = jnp.zeros((*components, count, lanes), values.dtype)
    rows = bins.reshape(-1, lanes).at[_rows(components, count, indices)]
    return rows.add(values.reshape(-1, lanes), mode="promise_in_bounds").reshape(bins.shape)


def join(lists: Sequence[Indices]) -> Indices:
    """Concatenate indices. They stay in NumPy when they can, so that XLA sees constants."""
    return np.concatenate(lists) if all(isinstance(x, np.ndarray) for x in lists) else jnp.concatenate(lists)


def _is_all(indices: Indices, count: int) -> bool:
    return isinstance(indices, np.ndarray) and np.array_equal(indices, np.arange(count))


def _rows(components: list[int], count: int, indices: Indices) -> Indices:
    starts = count * np.arange(np.prod(components, dtype=int), dtype=np.int32)
    return (starts[:, None] + indices[None]).reshape(-1)
