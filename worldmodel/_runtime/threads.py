"""The threads that run and compile programs. The caller's own thread only waits, so Ctrl-C reaches it at once."""

import atexit
import functools
import gc
import io
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import jax

from worldmodel_renderers._numba import cores, running_a_program

from .host_errors import original_errors

POLL_SECONDS = 0.1

Result = TypeVar("Result")

compilations: set[Future[Any]] = set()  # those that are running
# Compiler threads are used again, since each new one would spread the process's memory over another malloc arena.
_idle_compilers: list[SimpleQueue[Any]] = []
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=_idle_compilers.clear)
    os.register_at_fork(after_in_child=compilations.clear)


def default_devices() -> list[Any]:
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def worker_count(devices: Sequence[Any]) -> int:
    """How many threads keep these devices busy."""
    if devices[0].platform != "cpu":
        return 2  # one copies results or renders on the host while the other computes
    return max(1, cores() // len(devices))


def map_in_order(
    fn: Callable[[Any], Result], items: Iterable[Any], workers: int
) -> Generator[Result, None, None]:
    """`map(fn, items)`, computed a little ahead."""
    pool, fn = _pool(workers, os.getpid()), _for_thread(fn)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(fn, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])


def run_all(jobs: Sequence[Callable[[], None]], waiting: Callable[[], None]) -> None:
    """Run jobs on every core, and call `waiting` now and then. The first error is raised at once."""
    pool = _pool(worker_count(default_devices()[:1]), os.getpid())
    futures = [pool.submit(_for_thread(job)) for job in jobs]
    while True:
        done, running = wait(futures, POLL_SECONDS, FIRST_EXCEPTION)
        for future in done:
            future.result()
        if not running:
            return
        waiting()


def interruptibly(compile_program: Callable[[], Result]) -> Result:
    """XLA's compiler cannot be stopped, so it gets a thread of its own, which Ctrl-C leaves behind."""
    try:
        jobs = _idle_compilers.pop()
    except IndexError:
        jobs = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="worldmodel-compiler", daemon=True).start()
    future: Future[Result] = Future()
    jobs.put((_for_thread(compile_program), future))
    while not wait([future], POLL_SECONDS).done:  # on Windows, only a wait that ends can be interrupted
        pass
    return future.result()


def _serve(jobs: SimpleQueue[Any]) -> None:
    def run(job: Callable[[], Any], future: Future[Any]) -> None:
        compilations.add(future)
        try:
            finish = functools.partial(future.set_result, job())
        except BaseException as error:
            finish = functools.partial(future.set_exception, error)
        _idle_compilers.append(jobs)
        compilations.discard(future)
        finish()

    while True:
        run(*jobs.get())


class _AtExit:
    """Python crashes if it shuts down around a running compiler. So it waits, or after Ctrl-C ends by the signal."""

    def __init__(self) -> None:
        self._is_interrupted = False

    def __call__(self) -> None:
        if compilations and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._is_interrupted = True
        else:
            wait(list(compilations))

    def __del__(self) -> None:
        """`atexit` lets go of its handlers once all of them have run."""
        if self._is_interrupted:
            for each in gc.get_objects():
                if issubclass(type(each), io.IOBase):
                    with suppress(Exception):
                        each.flush()
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


atexit.register(_AtExit())


def _for_thread(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn` for another thread: with this one's precision, with host functions' own errors, and counted as busy."""
    x64 = jax.enable_x64.value

    def run(*args: Any) -> Result:
        with original_errors(), jax.enable_x64(x64), running_a_program():
            return fn(*args)

    return run


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """Threads last from call to call, but do not survive a fork."""
    return ThreadPoolExecutor(workers, "worldmodel-worker")
