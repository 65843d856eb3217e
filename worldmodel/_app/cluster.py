"""Run independent tasks in this process, on local worker processes, or on a Dask cluster."""

import itertools
import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from .._runtime import checks
from .._runtime.extras import require
from .user_code import is_users

TaskRunner = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[tuple[Any, Any]]]

MAX_WORKERS = 1024
MAX_QUEUED = 4096  # tasks that the scheduler holds at once
CONNECT_SECONDS = 10
LOOPBACK = "127.0.0.1"


@contextmanager
def task_runner(scheduler: str | None, workers: int | None) -> Iterator[TaskRunner]:
    """Yields `run(fn, items)`, which gives `(item, fn(item))` for each item, in the order that they finish.

    On Dask, `fn`, the items and the results are pickled. A task runs in the caller's folder, with no other
    task in its process, and runs again if its worker dies. Its exception is raised here.

    Args:
        scheduler: The address of a Dask scheduler, whose workers share this file system.
        workers: Start this many worker processes on this machine instead. They share out its cores.
    """
    if scheduler is not None and workers is not None:
        raise ValueError("give --scheduler to join a cluster or --workers to start one, but not both")
    if scheduler is None and workers is None:
        yield lambda fn, items: ((item, fn(item)) for item in items)
        return
    if workers is not None:
        checks.count("--workers", workers, MAX_WORKERS)
    distributed = require("distributed", "dask", "--scheduler or --workers")
    with ExitStack() as stack:
        cluster = scheduler if workers is None else stack.enter_context(_local_cluster(workers))
        try:
            client = distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ConnectionError(f"no Dask scheduler answers at {scheduler}: {error}") from None
        stack.callback(client.close)
        if workers is not None:
            client.register_worker_callbacks(partial(_pin_to_cores, workers))
        elif not client.nthreads():
            print(f"Waiting for workers to join {scheduler}.", file=sys.stderr)
        yield partial(_run_on, client, uuid.uuid4().hex)


@contextmanager
def _local_cluster(workers: int) -> Iterator[Any]:
    """Whoever reaches a Dask port can run code through it, so all of them are on the loopback interface."""
    import dask.config
    import distributed

    settings = {
        "distributed.worker.daemon": False,  # so that a renderer can start processes
        "distributed.worker.profile.enabled": False,
        # Dask's default makes malloc hand every large array back to the system, only to fault it in again.
        "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    }
    with (
        dask.config.set(settings),
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host=LOOPBACK,
            scheduler_kwargs={"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"},
            worker_dashboard_address=None,
            dashboard_address=None,
            memory_limit=0,
            silence_logs=logging.CRITICAL,
            # Otherwise the first worker takes most of a GPU's memory.
            env={"XLA_PYTHON_CLIENT_PREALLOCATE": os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "false")},
        ) as cluster,
    ):
        yield cluster


def _pin_to_cores(workers: int, dask_worker: Any) -> None:
    """A process starts threads for every core that it may use, so each worker is pinned to its own share."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        share = max(1, len(cores) // workers)
        os.sched_setaffinity(0, [cores[(dask_worker.name * share + i) % len(cores)] for i in range(share)])


def _run_on(
    client: Any, caller: str, fn: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[tuple[Any, Any]]:
    import distributed

    task = partial(_as_caller, caller, Path.cwd(), fn)
    waiting, submitted = iter(items), {}
    finished = distributed.as_completed(loop=client.loop)

    def submit(count: int) -> None:
        for item in itertools.islice(waiting, count):
            # Bound to the function, because Dask would look inside an argument for tasks of its own.
            future = client.submit(partial(task, item), key=f"worldmodel-{uuid.uuid4().hex}")
            submitted[future] = item
            finished.add(future)

    submit(MAX_QUEUED)
    for future in finished:
        item = submitted.pop(future)
        try:
            result = future.result()
        except distributed.KilledWorker:
            raise ChildProcessError(
                f"every Dask worker that took the task {item!r:.80} died, perhaps for lack of memory"
            ) from None
        except distributed.CancelledError:
            raise ConnectionError("lost the Dask scheduler. Run the same command again to go on.") from None
        submit(1)
        yield item, result


class _WorkerState:
    """What a worker process keeps from task to task."""

    # NumPyro's handlers and the working folder are global, and one task keeps every core busy anyway.
    lock = threading.Lock()
    caller: str | None = None
    imported: tuple[str, ...] = ()


def _as_caller(caller: str, folder: Path, fn: Callable[[Any], Any], item: Any) -> Any:
    """Runs on a worker, which may have served other commands before."""
    if not folder.is_dir():
        raise FileNotFoundError(f"a Dask worker has no folder {folder}: workers must share your file system")
    with _WorkerState.lock, chdir(folder):
        if _WorkerState.caller != caller:  # the user's code may have been edited since
            for name in _WorkerState.imported:
                sys.modules.pop(name, None)
            _WorkerState.caller, _WorkerState.imported = caller, ()
        before = set(sys.modules)
        try:
            return fn(item)
        finally:
            _WorkerState.imported += tuple(
                name
                for name, module in list(sys.modules.items())
                if name not in before
                and is_users(name, getattr(module, "__dict__", {}).get("__file__") or "")
            )
