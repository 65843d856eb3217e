"""A disk cache of bytes that are slow to compute. If it is missing, damaged or read-only, only time is lost.

Entries are renamed into place and carry a checksum. So a reader needs no lock, and machines can share a cache over NFS.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .files import write_file

MOST_BYTES = 2**31  # in each cache
CHECKSUM_BYTES = hashlib.sha256().digest_size


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


@dataclass(frozen=True)
class Cache:
    """Entries are found by a key, which must hold all that they depend on."""

    name: str

    @property
    def folder(self) -> Path | None:
        """None if the user has turned caching off."""
        return None if os.environ.get("WORLDMODEL_CACHE") == "0" else cache_home() / "worldmodel" / self.name

    def get(self, key: bytes) -> bytes | None:
        if self.folder is None:
            return None
        path = self.folder / _file_name(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path)  # the entries that were used last are dropped last
        checksum, entry = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
        return entry if hashlib.sha256(entry).digest() == checksum else None

    def put(self, key: bytes, entry: bytes) -> None:
        if self.folder is None:
            return
        with suppress(OSError):
            self.folder.mkdir(0o700, parents=True, exist_ok=True)  # an entry may be machine code
            write_file(self.folder / _file_name(key), hashlib.sha256(entry).digest() + entry)
            _drop_oldest(self.folder)


def _file_name(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def _drop_oldest(folder: Path) -> None:
    files = [(path.stat(), path) for path in folder.iterdir()]
    total = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        total += status.st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
