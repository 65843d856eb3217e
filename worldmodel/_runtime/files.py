"""Read text, and write files so that a crash, a full disk or a second writer loses nothing.

Whatever is written gets a temporary name, is flushed to the disk, and is then renamed. Writers exclude each other
with `flock`, which the system releases when a process dies, so the next writer takes over what a killed one left.

| To write | Use |
|---|---|
| A file | `write_file`, or `AtomicFile` to write it in pieces |
| A new folder | `atomic_folder` |
| Several files of a folder together | `FolderUpdate` |
"""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

PARTIAL = ".partial"
FILE_LIST_VERSION = 1

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def decode(content: bytes) -> str:
    """Text in the encoding that its byte-order mark names, or else UTF-8, or else Windows-1252."""
    from bs4 import UnicodeDammit  # slow to import

    return str(UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup) if content else ""


def read_text(path: Path, max_bytes: int) -> str:
    """The text of a file, with "\\n" at the end of each line."""
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"there is no file {path}")
    if (size := path.stat().st_size) > max_bytes:
        raise ValueError(f"{path} has {size:,} bytes, but may have at most {max_bytes:,} bytes")
    text = decode(path.read_bytes())
    if "\0" in text:
        raise ValueError(f"{path} is not a text file, or is UTF-16 with no byte-order mark: save it as UTF-8")
    # Concatenated files have a byte-order mark each, and DOS programs end a file with Ctrl-Z.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").rstrip("\x1a")


class LockedFile:
    """A temporary file that one writer holds. Raises BlockingIOError if another has it, unless told to `wait`.

    Attributes:
        file: Unbuffered, for reading and writing.
        exclusive: False if the file system has no `flock`, so that nothing keeps other writers out.
    """

    def __init__(self, path: Path, *, wait: bool = False) -> None:
        self._path, self.exclusive = path, True
        while True:
            self.file = os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b", 0)
            try:
                fcntl.flock(self.file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    self.file.close()
                    raise
                self.exclusive = False
            if self._has_its_name():
                return
            self.file.close()  # the last holder renamed or removed it before we had the lock

    def close(self) -> None:
        """Remove the file and release the lock. Closing twice is harmless."""
        if not self.file.closed:
            with self.file:
                if self._has_its_name():
                    self._path.unlink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _has_its_name(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.file.fileno()), self._path.stat())
        except FileNotFoundError:
            return False


class AtomicFile(LockedFile):
    """`NAME.partial`, which replaces `path` on `commit`. If it is closed before that, `path` is unchanged."""

    def __init__(self, path: Path, *, wait: bool = False) -> None:
        super().__init__(path.with_name(path.name + PARTIAL), wait=wait)
        self.path = path
        self.file.truncate(0)

    def write(self, data: bytes) -> None:
        write_at(self.file.fileno(), self.file.tell(), memoryview(data))
        self.file.seek(len(data), os.SEEK_CUR)

    def commit(self) -> None:
        os.fsync(self.file.fileno())
        if not self._has_its_name():
            raise FileNotFoundError(f"{self._path} was removed while it was being written")
        self._path.replace(self.path)
        _flush(self.path.parent)


def write_file(path: Path, content: str | bytes) -> None:
    """Replace a file with all of `content`, or leave it unchanged. Text is written as UTF-8."""
    with AtomicFile(path, wait=True) as new:
        new.write(content.encode() if isinstance(content, str) else content)
        new.commit()


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    """`os.pwrite`, repeated until everything is written."""
    while len(data):
        count = os.pwrite(descriptor, data, offset)
        data, offset = data[count:], offset + count


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields a temporary path. The folder that the caller makes there becomes `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with _sole_writer(path, path.with_name(f".{path.name}.lock")):
        shutil.rmtree(partial, ignore_errors=True)
        try:
            yield partial
            for written in (*partial.rglob("*"), partial):
                _flush(written)
            partial.replace(path)
            _flush(path.parent)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


class FolderUpdate:
    """The only writer of a folder, which adds and removes several files as one transaction.

    Write the new files under `staging`, and `commit`. That records the change in a journal before it touches the
    folder, and the next `FolderUpdate` completes a journal that a crash left. Other files are never touched.

    Attributes:
        staging: What was staged and never committed stays here, so that the next writer can resume from it.
        recovered: Whether an interrupted commit was completed on entry.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.staging = folder, folder / ".worldmodel-staging"
        self._journal = folder / ".worldmodel-journal.json"
        self.lock = _sole_writer(folder, folder / ".worldmodel-lock")

    def __enter__(self) -> Self:
        try:
            AtomicFile(self._journal).close()  # removes one that a crash left half written
            self.recovered = self._journal.exists()
            if self.recovered:
                self._apply_journal()
            self.staging.mkdir(exist_ok=True)
        except BaseException:
            self.lock.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock, suppress(OSError):
            self.staging.rmdir()

    def commit(self, add: Sequence[str], remove: Sequence[str]) -> None:
        """Remove files and then move staged ones in, each in the order given, so old and new never mix."""
        for path in (self.folder / name for name in add):
            if path.is_dir() or path.parent.is_file():
                raise FileExistsError(f"{path if path.is_dir() else path.parent} is in the way: move it")
        write_file_lists(self._journal, add=add, remove=remove)
        self._apply_journal()

    def discard(self) -> None:
        """Remove what is staged, unless it has been committed and still has to be moved in."""
        if not self._journal.exists():
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir(exist_ok=True)

    def _apply_journal(self) -> None:
        """Safe to repeat from any point: a file that is no longer staged has been moved already."""
        add, remove = read_file_lists(self._journal, "add", "remove")
        moved = {name for name in add if not (self.staging / name).exists()}
        for name in remove:
            if name not in moved:
                (self.folder / name).unlink(missing_ok=True)
        for name in add:
            if name not in moved:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.staging / name).replace(self.folder / name)
        for inner in {(self.folder / name).parent for name in (*add, *remove)} - {self.folder}:
            with suppress(OSError):
                _flush(inner)
                inner.rmdir()  # only if it is empty
        _flush(self.folder)
        self._journal.unlink()
        self.discard()


def write_file_lists(path: Path, **lists: Sequence[str]) -> None:
    write_file(path, json.dumps({"format_version": FILE_LIST_VERSION, **lists}, indent=2) + "\n")


def read_file_lists(path: Path, *keys: str) -> list[list[str]]:
    """Lists of relative paths. These files may get deleted, so a path that leaves the folder is refused."""
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] != FILE_LIST_VERSION:
            raise ValueError(f"its format version is {data['format_version']}, not {FILE_LIST_VERSION}")
        for name in (name for key in keys for name in data[key]):
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"{name!r} is outside its folder")
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    return [data[key] for key in keys]


@contextmanager
def explain_full_disk(folder: Path, kept: str) -> Iterator[None]:
    """Turns an error for lack of room into one that says what was `kept`, and how to go on."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            f"there is no room to write in {folder} ({error.strerror}). {kept}: "
            "make room, and run the same command again."
        ) from None


def _sole_writer(folder: Path, lock: Path) -> LockedFile:
    try:
        return LockedFile(lock)
    except BlockingIOError:
        raise BlockingIOError(
            f"another process is writing {folder}: wait for it, or choose another folder"
        ) from None


def _flush(path: Path) -> None:
    """Make a file's data, or a folder's renames, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
