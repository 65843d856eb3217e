"""Fingerprints of traces, by which compiled programs are found again.

`jax.jit` finds a program by the identity of its function, so it misses any change in what the function reads. We trace
the function at every call instead, and hash the jaxpr: its operations, their parameters, and the bytes of its
constants. That is cheap, since the jaxprs of inner `jit`s, such as a step of physics, are traced and hashed only once.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from .arguments import Constant, is_array, is_key
from .host_call import Call

# Parameters that say how to differentiate or batch an operation whose own jaxpr is another parameter. JAX makes them
# anew in every trace. A program that takes a gradient is therefore keyed on the trace of that gradient.
RULES = frozenset({"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "rule", "policy", "computation"})
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Fingerprint(NamedTuple):
    """Two traces with equal fingerprints compute the same function.

    Attributes:
        objects: What cannot be hashed into the digest, such as primitives and host functions.
    """

    digest: bytes
    objects: tuple[Constant, ...]


class Token:
    """An object that only one fingerprint holds, so that its programs go when it does."""


_known: WeakKeyDictionary[Any, Fingerprint] = WeakKeyDictionary()


def fingerprint(trace: ClosedJaxpr, *notes: Any) -> Fingerprint:
    """Of a trace, of JAX's settings, and of any notes, which must have a complete `repr`."""
    digest, objects = _of_jaxpr(trace)
    return Fingerprint(hashlib.sha256(repr((digest, jax.config.values, notes)).encode()).digest(), objects)


def _of_jaxpr(trace: Jaxpr | ClosedJaxpr) -> Fingerprint:
    if (found := _known.get(trace)) is None:
        found = _known[trace] = _Hasher().run(trace)
    return found


class _Hasher:
    """Describes one jaxpr as nested lists of plain values, in which variables and objects are numbered."""

    def __init__(self) -> None:
        self._variables: dict[Any, int] = {}
        self._objects: dict[Constant, int] = {}

    def run(self, trace: Any) -> Fingerprint:
        jaxpr, constants = (trace.jaxpr, trace.consts) if isinstance(trace, ClosedJaxpr) else (trace, ())
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        text = [[self._value(each) for each in constants], [each.aval for each in inputs], self._read(inputs)]
        for equation in jaxpr.eqns:
            params = equation.params
            rules = RULES if any(isinstance(each, Jaxpr | ClosedJaxpr) for each in params.values()) else ()
            text += [
                [equation.primitive.name, self._object(Constant(equation.primitive))],
                [(name, self._value(value)) for name, value in params.items() if name not in rules],
                self._read([*equation.invars, *equation.outvars]),
            ]
        text.append(self._read(jaxpr.outvars))
        return Fingerprint(hashlib.sha256(repr(text).encode()).digest(), tuple(self._objects))

    def _read(self, atoms: Sequence[Any]) -> list[Any]:
        return [
            (atom.aval, self._value(atom.val))
            if isinstance(atom, Literal)
            else self._variables.setdefault(atom, len(self._variables))
            for atom in atoms
        ]

    def _value(self, value: Any) -> Any:
        if type(value) in SCALARS or isinstance(value, np.dtype):
            return value
        if isinstance(value, tuple | list):
            return [self._value(each) for each in value]
        if isinstance(value, Jaxpr | ClosedJaxpr):
            digest, objects = _of_jaxpr(value)
            return digest, [self._object(each) for each in objects]
        if isinstance(value, int | float | complex):  # JAX's typed scalars, and enums
            return repr(value)
        if is_array(value) and not isinstance(value, jax.core.Tracer):
            return _of_array(value)
        if isinstance(value, Call) and value.owner is not None:  # JAX's own caches keep the call itself alive
            self._object(Constant(value.owner() or Token()))
        return "object", self._object(Constant(value))

    def _object(self, value: Constant) -> int:
        return self._objects.setdefault(value, len(self._objects))


def _of_array(array: Any) -> tuple[Any, ...]:
    with jax.core.eval_context():
        data = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return array.dtype, array.shape, hashlib.sha256(data.tobytes()).digest()
