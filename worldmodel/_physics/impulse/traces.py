"""A disk cache of the traces of physics kernels.

Tracing a step takes longer than loading the whole compiled program does. A kernel's trace depends only on the
world, so it is stored, and serves every episode in that world.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from jaxtyping import Array

from ..._runtime.cache import Cache

TRACES = Cache("traces")

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_VERSION = hashlib.sha256(_SOURCES).hexdigest(), jax.__version__


def remembered(kernel: Callable[..., Array], like: Sequence[jax.ShapeDtypeStruct]) -> Callable[..., Array]:
    """`kernel`, for the CPU and for arguments `like` these. Its `repr` must identify what it computes."""
    if TRACES.folder is None:
        return kernel
    key = repr((_VERSION, kernel, like, jax.enable_x64.value)).encode()
    if (stored := TRACES.get(key)) is None:
        # A trace made under `shard_map` must serve outside it too.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            stored = bytes(jax.export.export(jax.jit(kernel), platforms=["cpu"])(*like).serialize())
        TRACES.put(key, stored)
    return jax.export.deserialize(bytearray(stored)).call
