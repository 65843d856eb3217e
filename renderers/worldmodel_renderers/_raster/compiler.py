"""How the kernels are compiled, and the scalar `xp` through which they use the shared formulas.

It uses numba's private API, so check it before raising numba's upper bound in pyproject.toml.
"""

import functools
import inspect
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

from .. import _formulas

# Kernels allocate nothing, so they can do without reference counts, which threads would contend for. There is
# no fast-math: two triangles must round their shared edge alike.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inner = register_jitable(**_OPTIONS)
inlined = register_jitable(forceinline=True, **_OPTIONS)

_SOURCES = [Path(_formulas.__file__), *sorted(Path(__file__).parent.glob("*.py"))]
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile an entry point that releases the GIL, and cache it on disk if numba finds a writable folder."""
    # numba notices changes to a function's own file only. The name keys its cache, so let it cover the rest.
    function.__qualname__ += f"_{_DIGEST:08x}"
    try:
        return numba.njit(function, nogil=True, cache=True, **_OPTIONS)
    except RuntimeError:
        return numba.njit(function, nogil=True, **_OPTIONS)


@functools.cache
def prepare(function: Any, program: str) -> threading.Thread:
    """Get ready to load a kernel, which `program` puts on disk, while the caller does other things.

    Join the thread before calling the kernel.
    """

    def work() -> None:
        _run_once(program, function.stats.cache_path)
        with global_compiler_lock:
            function.targetctx.refresh()  # numba's own imports, which take ten times as long as the loading

    thread = threading.Thread(target=work)
    thread.start()
    return thread


def _run_once(program: str, folder: str | None) -> None:
    """Compile in a subprocess: here numba would hold the GIL, and hide other threads' warnings meanwhile."""
    if folder is None or not sys.executable:
        return
    versions = f"{program} {sys.version} {numba.__version__}"
    done = Path(folder) / f"raster-{zlib.crc32(versions.encode(), _DIGEST):08x}.done"
    # If it fails, the kernel is compiled at its first call, where the error is seen.
    with suppress(OSError, subprocess.CalledProcessError):
        if not done.exists():
            paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run(
                [sys.executable, "-c", program], env=os.environ | paths, capture_output=True, check=True
            )
            done.touch()


for _, formula in inspect.getmembers(_formulas, inspect.isfunction):
    inlined(formula)

xp = sys.modules[__name__]
sqrt, floor = np.sqrt, np.floor


@inlined
def where(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


@inlined
def minimum(a: Any, b: Any) -> Any:
    return a if a < b else b


@inlined
def maximum(a: Any, b: Any) -> Any:
    return a if a > b else b
