"""Numba kernels that are compiled once for an install, and loaded in the background.

It uses numba's private API, so check it before raising numba's upper bound in pyproject.toml.
"""

import functools
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros


def entry_points(sources: Iterable[Path], options: dict[str, Any]) -> Callable[[Callable[..., Any]], Any]:
    """A decorator that compiles a function to release the GIL, and keeps it on disk until a source changes."""
    digest = zlib.crc32(b"".join(path.read_bytes() for path in sources))

    def compiled(function: Callable[..., Any]) -> Any:
        # numba notices changes to a function's own file only. The name keys its cache, so let it cover the rest.
        function.__qualname__ += f"_{digest:08x}"
        try:
            return numba.njit(function, nogil=True, cache=True, **options)
        except RuntimeError:  # no folder is writable
            return numba.njit(function, nogil=True, **options)

    return compiled


@functools.cache
def prepare(kernel: Any, program: str, notice: str = "") -> threading.Thread:
    """Get ready to load a kernel while the caller does other things. Join the thread before calling the kernel.

    Args:
        program: Python source that compiles it, and so puts it on disk.
        notice: Is printed if it has to be compiled.
    """

    def work() -> None:
        _compile_once(kernel, program, notice)
        with global_compiler_lock:
            kernel.targetctx.refresh()  # numba's own imports, which take ten times as long as the loading

    thread = threading.Thread(target=work)
    thread.start()
    return thread


def _compile_once(kernel: Any, program: str, notice: str) -> None:
    """In a subprocess: here numba would hold the GIL, and hide other threads' warnings meanwhile."""
    versions, folder = (
        f"{kernel.__qualname__} {program} {sys.version} {numba.__version__}",
        kernel.stats.cache_path,
    )
    done = folder and Path(folder) / f"{kernel.__name__}-{zlib.crc32(versions.encode()):08x}.done"
    if done and done.exists():
        return
    if notice:
        print(notice, file=sys.stderr)
    if done and sys.executable:
        # If it fails, the kernel is compiled at its first call, where the error is seen.
        with suppress(OSError, subprocess.CalledProcessError):
            paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
            subprocess.run(
                [sys.executable, "-c", program], env=os.environ | paths, capture_output=True, check=True
            )
            done.touch()


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
