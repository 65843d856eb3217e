"""One HDF5 file that holds a tree of arrays and some JSON: a posterior, or a trained network."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from . import hdf5
from .files import AtomicFile

# Version 2 of a network adds masks and warps, which older code would leave out without noticing.
VERSIONS = {"posterior": 1, "network": 2}


def write_arrays(
    path: Path, content: str, notes: dict[str, Any], arrays: dict[str, Any], overwrite: bool
) -> None:
    arrays = jax.tree.map(np.asarray, arrays)
    text = json.dumps(notes, default=_plain)
    path.parent.mkdir(parents=True, exist_ok=True)
    with AtomicFile(path, wait=True) as new:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists: give overwrite=True to replace it")
        with hdf5.new_file(new, VERSIONS[content]) as file:
            file.attrs.update(content=content, notes=text)
            datasets = hdf5.create(file, arrays, rows=1)
            for dataset, array in zip(jax.tree.leaves(datasets), jax.tree.leaves(arrays), strict=True):
                dataset[...] = array[None]
        new.commit()


@contextmanager
def read_arrays(path: Path, content: str) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The notes and arrays. Whatever the caller finds missing in them is reported as damage to the file."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with hdf5.open_file(path) as file:
            version, found = file.attrs.get("format_version"), file.attrs.get("content", "shard of episodes")
            if version is not None and found != content:
                raise ValueError(f"{path} holds a {found}, not a {content}")
            hdf5.check_version(version, path, VERSIONS[content])
            yield json.loads(file.attrs["notes"]), hdf5.read(file, lambda dataset: dataset[0])
    except (OSError, KeyError, IndexError, TypeError, RuntimeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is damaged, or is not a {content} ({error})") from None


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic | jax.Array):
        raise TypeError(f"only numbers, arrays, strings, lists and dicts can be saved, not {value!r:.60}")
    return value.tolist()
