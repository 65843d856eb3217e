"""Carry an exception past the compiled program that called the function which raised it.

XLA keeps only the text of an exception. So we store the original under a number, put that number in the text, and
raise the original when an error with that number comes out.
"""

import itertools
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Errors under a user's own `jit` are never claimed, so only the latest few are held.
MOST_KEPT = 64

_kept: dict[int, Exception] = {}
_numbers = itertools.count(1)
_deferred: list[Exception] = []
_lock, _one_at_a_time = threading.Lock(), threading.RLock()

# Read while a program is compiled: where its host functions leave their exceptions, if they must not raise.
deferred: ContextVar[list[Exception] | None] = ContextVar("deferred", default=None)


def keep_error(error: Exception) -> RuntimeError:
    """Hold on to `error`, and return the one to raise into XLA in its place."""
    with _lock:
        number = next(_numbers)
        _kept[number] = error
        _kept.pop(number - MOST_KEPT, None)
    return RuntimeError(f"{type(error).__name__}: {error} [host error {number}]")


@contextmanager
def original_errors() -> Iterator[None]:
    """Raise what a host function raised, with its type and traceback, in place of XLA's own error."""
    try:
        yield
    except Exception as error:
        number = re.search(r"\[host error (\d+)\]", str(error))
        with _lock:
            original = _kept.pop(int(number[1]), None) if number else None
        if original is None:
            raise
        raise original from original.__cause__


@contextmanager
def deferred_errors() -> Iterator[None]:
    """Let programs compiled in here run to their end, and only then raise what a host function raised.

    A device that stopped early would leave the others waiting at a collective, until XLA ended the process.
    """
    with _one_at_a_time:
        token = deferred.set(_deferred)
        try:
            yield
            if _deferred:
                raise _deferred[0]
        finally:
            _deferred.clear()
            deferred.reset(token)
