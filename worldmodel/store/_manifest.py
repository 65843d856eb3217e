"""The file that says what a data set holds and how it was made."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from .._runtime.hdf5 import check_version

FORMAT_VERSION = 3
MANIFEST = "manifest.json"
SHARD_PATTERN = "episodes-*.h5"


@dataclass(frozen=True)
class Manifest:
    """Written before the first episode. Only its paths ever change, if it is resumed from another place.

    Attributes:
        config: With every default filled in.
        files: The SHA-256 of each file that the config names.
        seed: Episode `i` has the key `jax.random.fold_in(jax.random.key(seed), i)`.
        chunk_size: How many episodes ran as one batch, which can change how floats round.
        versions: Of the packages that made it, and the kind of device.
    """

    episodes: int
    shard_size: int
    chunk_size: int
    seed: int
    config: dict[str, Any]
    files: dict[str, str]
    versions: dict[str, str]
    format_version: int = FORMAT_VERSION

    @property
    def shards(self) -> int:
        return -(-self.episodes // self.shard_size)

    def episodes_in(self, shard: int) -> range:
        return range(shard * self.shard_size, min((shard + 1) * self.shard_size, self.episodes))

    def to_json(self) -> dict[str, Any]:
        return {"format_version": self.format_version} | asdict(self)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / MANIFEST
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file: give the data set's folder")
        if not path.is_file():
            raise FileNotFoundError(f"{folder} is not a folder of simulated episodes: it has no {MANIFEST}")
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is damaged: {error}") from None
        check_version(data.get("format_version") if isinstance(data, dict) else None, path, FORMAT_VERSION)
        for field in fields(cls):
            value = data.get(field.name)
            least = 0 if field.name == "seed" else 1
            is_count = isinstance(value, int) and least <= value <= 2**32
            if not (is_count if field.type is int else isinstance(value, dict)):
                raise ValueError(f"{path} is damaged: {field.name} is {value!r}")
        return cls(**{field.name: data[field.name] for field in fields(cls)})


def shard_path(folder: Path, shard: int) -> Path:
    return folder / SHARD_PATTERN.replace("*", f"{shard:06}")
