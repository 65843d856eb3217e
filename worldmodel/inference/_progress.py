"""The progress bar of whichever method is running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Report = Callable[[float, str], None]


@contextmanager
def bar(title: str) -> Iterator[Report]:
    """Gives a function to call, from the caller's thread, with the share done and what is being done."""
    yield lambda share, status: None
