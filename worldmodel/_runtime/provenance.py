"""Which files went into something, such as the textures and included files of a world."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_noted: ContextVar[list[Path]] = ContextVar("files read")


@contextmanager
def files_read() -> Iterator[list[Path]]:
    """A list that is filled with what readers note meanwhile."""
    token = _noted.set([])
    try:
        yield _noted.get()
    finally:
        _noted.reset(token)


def note_read(paths: Iterable[Path]) -> None:
    """Those that are not files are left out. A generator is run only if someone is asking."""
    if (noted := _noted.get(None)) is not None:
        noted += [path.absolute() for path in paths if path.is_file()]
