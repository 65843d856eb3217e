"""Runs a host renderer in a pool of processes, which isolates the caller from a crash or a hang."""

import atexit
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

import loky

from ._host import Batched
from ._protocol import Backdrops, Images, Setup, View, pick
from ._registry import Backend, name_of

START_SECONDS = 120.0
"""What a new process is allowed for its imports and set-up, however short the timeout for a frame."""


class Pool:
    """Splits each batch among its processes. After a failure the next call starts new processes."""

    def __init__(
        self, backend: Backend, setup: Setup, options: Mapping[str, Any], processes: int, timeout: float
    ) -> None:
        self._make = partial(Batched, backend, setup, options)
        self._name, self._processes, self._timeout = name_of(backend), processes, timeout
        self._batch_first = hasattr(backend, "render_batch")
        self._executor: loky.ProcessPoolExecutor | None = None
        self._lock = threading.Lock()
        self._started()

    def render_batch(self, views: View, out: Images, backdrops: Backdrops | None = None) -> None:
        frames = len(views.pose)
        length = min(-(-frames // self._processes), 16) if self._batch_first else 1
        runs = [slice(start, start + length) for start in range(0, frames, length)]
        # One batch at a time: it keeps every process busy, and time spent queueing would look like a hang.
        with self._lock:
            executor = self._started()
            tasks = (
                partial(_render, pick(views, run), backdrops and backdrops.of_frames(run)) for run in runs
            )
            for run, images in zip(runs, self._results(executor, tasks, self._timeout * length), strict=True):
                for channel, image in images.items():
                    out[channel][run] = image

    def close(self) -> None:
        with self._lock:
            self._stop(kill=False)

    def _started(self) -> loky.ProcessPoolExecutor:
        if self._executor is None:
            executor = loky.ProcessPoolExecutor(self._processes, initializer=_install, initargs=(self._make,))
            self._executor = executor
            list(self._results(executor, [_start] * self._processes, max(self._timeout, START_SECONDS)))
        return self._executor

    def _results(
        self, executor: loky.ProcessPoolExecutor, tasks: Iterable[Callable], seconds: float
    ) -> Iterator:
        try:
            futures = deque(executor.submit(task) for task in tasks)
            while futures:
                if not wait([futures[0]], seconds).done:
                    raise TimeoutError(
                        f"the renderer {self._name} gave no result for {seconds:g} s, so its processes were "
                        "stopped. If it is slow and not stuck, pass a larger timeout."
                    )
                yield futures.popleft().result()
        except loky.BrokenProcessPool as error:
            self._stop(kill=True)
            raise RuntimeError(f"a process of the renderer {self._name} crashed. {error}") from None
        except BaseException:
            self._stop(kill=True)
            raise

    def _stop(self, kill: bool) -> None:
        executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(kill_workers=kill)


_worker: dict[str, Any] = {}


def _install(make: Callable[[], Batched]) -> None:
    # Made by the first task instead of here, where an exception would be lost.
    _worker["make"] = make


def _start() -> None:
    if "renderer" not in _worker:
        _worker["renderer"] = _worker["make"]()
        atexit.register(_worker["renderer"].close)


def _render(views: View, backdrops: Backdrops | None) -> Images:
    _start()
    out = _worker["renderer"].setup.empty(len(views.pose))
    _worker["renderer"].render_batch(views, out, backdrops)
    return out
