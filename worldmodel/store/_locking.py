"""Files that have one writer at a time, and get their names only once they are whole."""

import errno
import fcntl
import os
from pathlib import Path
from typing import Self

UNFINISHED = ".partial"


class Draft:
    """The file that will become `path`, locked. The system lifts the lock if this process dies.

    Raises BlockingIOError if another writer has it, unless told to `wait`.
    """

    def __init__(self, path: Path, *, wait: bool = False) -> None:
        self.path, self._unfinished = path, path.with_name(path.name + UNFINISHED)
        while True:
            self._file = os.fdopen(os.open(self._unfinished, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                self._file.close()
                if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise OSError(f"{path.parent} is on a file system that has no locks (flock)") from None
                raise
            if self._is_in_place():
                return
            self._file.close()  # its last holder moved it before we had the lock

    @property
    def descriptor(self) -> int:
        return self._file.fileno()

    def publish(self) -> None:
        """Give the file its name, in a way that outlasts a power cut."""
        os.fsync(self.descriptor)
        if hasattr(os, "posix_fadvise"):  # the next file can use these pages, instead of pushing others out
            os.posix_fadvise(self.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if not self._is_in_place():
            raise FileNotFoundError(f"{self._unfinished} was removed while it was being written")
        self._unfinished.replace(self.path)
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def close(self) -> None:
        """Let go, and remove the file if it was not published. Closing twice is harmless."""
        if self._file.closed:
            return
        with self._file:
            if self._is_in_place():
                self._unfinished.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.descriptor), self._unfinished.stat())
        except FileNotFoundError:
            return False
