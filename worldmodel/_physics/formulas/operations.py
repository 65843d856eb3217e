"""The operations that formulas are made of, as JAX does them. `native.compiler` gives numba its own of each.

A formula may also use arithmetic, comparisons, `&` and `|`, and may index a vector with a constant. It branches
only through the functions here. JAX evaluates both sides of a branch, so both must have finite derivatives.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import jax
import jax.numpy as jnp

Scalar = Annotated[Any, "scalar"]
Flag = Annotated[Any, "flag"]
Index = Annotated[Any, "index"]
Vector = Annotated[Any, "vector"]
Rows = Annotated[Any, "rows"]  # any number of vectors

Value = TypeVar("Value")


def vector(x: Scalar, y: Scalar, z: Scalar) -> Vector:
    return jnp.array([x, y, z], float)


@jax.jit
def dot(a: Vector, b: Vector) -> Scalar:
    # Not a sum over the axis: jaxlib 0.10 can get a sum of sums wrong.
    x, y, z = jnp.unstack(a * b)
    return x + y + z


@jax.jit
def cross(a: Vector, b: Vector) -> Vector:
    (ax, ay, az), (bx, by, bz) = jnp.unstack(a), jnp.unstack(b)
    return jnp.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])


def roll(a: Vector) -> Vector:
    """(y, z, x) from (x, y, z)."""
    return jnp.roll(a, -1)


def sqrt(x: Any) -> Any:
    return jnp.sqrt(x)


def sin(x: Scalar) -> Scalar:
    return jnp.sin(x)


def cos(x: Scalar) -> Scalar:
    return jnp.cos(x)


def absolute(x: Any) -> Any:
    return jnp.abs(x)


def sign(x: Any) -> Any:
    """Plus or minus one, and never zero."""
    return jnp.where(x < 0, -1.0, 1.0)


def minimum(a: Any, b: Any) -> Any:
    """At a tie, `a` and all of its derivative."""
    return jnp.where(b < a, b, a)


def maximum(a: Any, b: Any) -> Any:
    """At a tie, `a` and all of its derivative."""
    return jnp.where(b > a, b, a)


def where(condition: Flag, a: Value, b: Value) -> Value:
    """Chooses between numbers, vectors or tuples of them."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def when(condition: Flag, function: Callable[..., Value], otherwise: Value, *args: Any) -> Value:
    """`function(*args) if condition else otherwise`. JAX skips the call if the condition is a plain bool."""
    if isinstance(condition, bool):
        return function(*args) if condition else otherwise
    return where(condition, function(*args), otherwise)


def shortcut(applies: Flag, quick: Callable[..., Value], general: Callable[..., Value], *args: Any) -> Value:
    """`general(*args)`, which `quick(*args)` equals where it applies. Their derivatives may differ."""
    return general(*args)


def fold(count: int, function: Callable[..., Value], state: Value, *args: Any) -> Value:
    """`state = function(i, state, *args)` for each i in `range(count)`."""
    return jax.lax.fori_loop(0, count, lambda i, state: function(i, state, *args), state)


def repeat(function: Callable[..., Value], state: Value, *args: Any) -> Value:
    """`state = function(state, *args)` while `state.going`. It has no reverse-mode derivative."""
    return jax.lax.while_loop(lambda state: state.going, lambda state: function(state, *args), state)  # type: ignore[attr-defined]


def row(rows: Any, index: Index) -> Any:
    """One of some `Rows`, or of a tuple."""
    return jnp.asarray(rows)[index]


def furthest(rows: Rows, direction: Vector) -> Index:
    """The first of the rows that reach furthest along a direction."""
    return jnp.argmax(jax.vmap(dot, (0, None))(rows, direction))
