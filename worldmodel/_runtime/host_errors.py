"""Carry an exception past the compiled program that called the function which raised it.

XLA keeps only the text of an exception. So we hold on to the original, put a ticket in its text, and swap the
original back in when an error with that ticket comes out.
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
_tickets = itertools.count(1)
_lock, _one_at_a_time = threading.Lock(), threading.RLock()

# Read while a program is compiled: where its host functions leave their exceptions, if they must not raise.
deferred: ContextVar[list[Exception] | None] = ContextVar("deferred", default=None)


def keep_error(error: Exception) -> RuntimeError:
    """Hold on to `error`, and return the one to raise into XLA in its place."""
    with _lock:
        ticket = next(_tickets)
        _kept[ticket] = error
        _kept.pop(ticket - MOST_KEPT, None)
    return RuntimeError(f"{type(error).__name__}: {error} [host error {ticket}]")


@contextmanager
def original_errors() -> Iterator[None]:
    """Raise what a host function raised, with its type and traceback, in place of XLA's account of it."""
    try:
        yield
    except Exception as error:
        ticket = re.search(r"\[host error (\d+)\]", str(error))
        with _lock:
            original = _kept.pop(int(ticket[1]), None) if ticket else None
        if original is None:
            raise
        raise original from original.__cause__


@contextmanager
def deferred_errors(errors: list[Exception]) -> Iterator[None]:
    """Let programs compiled in here run to their end, and only then raise what a host function raised.

    A device that stopped early would leave the others waiting at a collective, until XLA ended the process.
    """
    with _one_at_a_time:
        token = deferred.set(errors)
        try:
            yield
            if errors:
                raise errors[0]
        finally:
            errors.clear()
            deferred.reset(token)
