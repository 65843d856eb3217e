"""Numba kernels: compiled once for an install, loaded in the background, and run on every free core.

It uses numba's private API, so check it before raising numba's upper bound in pyproject.toml.
"""

import functools
import os
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock
from numba.cpython.unsafe.numbers import trailing_zeros as trailing_zeros

# Threads that keep a core busy. A program may call a kernel on its own thread or on one of XLA's, so the two overlap.
_in_kernels: set[int] = set()
_in_programs: set[int] = set()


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


def in_parallel(
    work: Callable[[Iterator[slice]], None],
    count: int,
    *,
    least: int,
    longest: int | None = None,
    threads: int | None = None,
) -> None:
    """Split a batch of `count` items between this thread and the cores that other callers leave free.

    Args:
        work: Is called once on each thread, and takes slices of the batch from a shared iterator until none is left.
        least: How many items repay handing them to another thread.
        longest: The most items in one slice.
        threads: The most threads to use.
    """
    with _counted(_in_kernels):
        useful, busy = min(count // least, threads or count), max(len(_in_kernels), len(_in_programs))
        used = max(min(useful, cores() // busy), 1) if useful > 1 else 1
        # Several slices for each thread even out the load.
        length = max(min(-(-count // (1 if used == 1 else 4 * used)), longest or count), 1)
        slices = iter([slice(start, start + length) for start in range(0, count, length)])
        helpers = [_pool(os.getpid()).submit(work, slices) for _ in range(used - 1)]
        try:
            work(slices)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


def running_a_program() -> AbstractContextManager[None]:
    """Tell `in_parallel` that this thread needs a core, even between its calls of kernels."""
    return _counted(_in_programs)


@contextmanager
def _counted(threads: set[int]) -> Iterator[None]:
    threads.add(threading.get_ident())
    try:
        yield
    finally:
        threads.discard(threading.get_ident())


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads last from call to call, but do not survive a fork."""
    return ThreadPoolExecutor(max(cores() - 1, 1), "worldmodel-kernel")
