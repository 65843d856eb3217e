"""The progress bar of whichever method is running.

A report only stores two values. A thread draws them, so the display also moves while a program compiles.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from html import escape

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

Report = Callable[[float, str], None]

REFRESH_SECONDS = 0.25  # also the delay before the first drawing, so quick work shows nothing
LOG_SECONDS = 10.0


class _Task:
    def __init__(self, title: str) -> None:
        self.title, self.share, self.status = title, 0.0, "compiling"
        self._started = time.monotonic()
        self._first: tuple[float, float] | None = None

    def report(self, share: float, status: str) -> None:
        share = min(float(share), 1.0) if share > 0 else 0.0
        # The rate is measured from the first report, which leaves out compiling, or from the last restart.
        if self._first is None or share <= self._first[1] or share < self.share / 2:
            self._first = time.monotonic(), share
        self.share, self.status = share, status

    @property
    def text(self) -> str:
        now, share, first = time.monotonic(), self.share, self._first
        times = _clock(now - self._started)
        if first is not None and share > first[1]:
            times += f", {_clock((now - first[0]) * (1 - share) / (share - first[1]))} left"
        return f"{share:4.0%} ({times}) {self.status}"


Draw = Callable[[list[_Task]], None]

_wanted: ContextVar[bool | None] = ContextVar("progress", default=None)
_running: ContextVar[list[_Task] | None] = ContextVar("tasks", default=None)


@contextmanager
def showing(progress: bool | None) -> Iterator[None]:
    """Turns the bars inside it on or off. None leaves the choice as it is."""
    if progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be True, False or None, not {progress!r}")
    token = _wanted.set(_wanted.get() if progress is None else progress)
    try:
        yield
    finally:
        _wanted.reset(token)


@contextmanager
def bar(title: str) -> Iterator[Report]:
    """Gives a function to call, from the caller's thread, with the share done and what is being done.

    A bar inside another is a further line of the same display.
    """
    task, tasks = _Task(title), _running.get()
    if _wanted.get() is False:
        yield task.report
    elif tasks is not None:
        tasks.append(task)
        try:
            yield task.report
        finally:
            tasks.remove(task)
    elif (display := _display()) is None:
        yield task.report
    else:
        with display as draw, _refreshing(draw, [task]):
            yield task.report


@contextmanager
def _refreshing(draw: Draw, tasks: list[_Task]) -> Iterator[None]:
    done = threading.Event()

    def refresh() -> None:
        while not done.wait(REFRESH_SECONDS):
            draw(list(tasks))

    # The context tells a notebook's kernel which cell the output belongs to.
    thread = threading.Thread(target=copy_context().run, args=(refresh,), daemon=True)
    thread.start()
    token = _running.set(tasks)
    try:
        if _wanted.get():
            draw(list(tasks))
        yield
    finally:
        _running.reset(token)
        done.set()
        thread.join()


def _display() -> AbstractContextManager[Draw] | None:
    ipython = sys.modules.get("IPython")
    if ipython is not None and hasattr(ipython.get_ipython(), "kernel"):
        return _notebook()
    console = Console(stderr=True)
    # Another live display of rich has replaced stderr with a proxy, and two would overwrite each other.
    if console.is_interactive and not hasattr(sys.stderr, "rich_proxied_file"):
        return _terminal(console)
    return _log() if _wanted.get() else None


@contextmanager
def _terminal(console: Console) -> Iterator[Draw]:
    def draw(tasks: list[_Task]) -> None:
        grid = Table.grid(padding=(0, 1))
        for task in tasks:
            line = ProgressBar(1, task.share, width=20, pulse=not task.share)
            grid.add_row(Text(task.title), line, Text(task.text))
        live.update(grid, refresh=True)

    # What is printed goes above the bar, unless it is bound for a file.
    shared = sys.stdout is not None and sys.stdout.isatty()
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=shared) as live:
        yield draw


@contextmanager
def _notebook() -> Iterator[Draw]:
    """Plain HTML that is updated in place. The notebook display of rich would need ipywidgets."""
    handle, shown = sys.modules["IPython"].display.DisplayHandle(), False

    def draw(tasks: list[_Task]) -> None:
        nonlocal shown
        html = "".join(
            f'<div>{escape(task.title)} <progress value="{task.share:.3f}"></progress> {escape(task.text)}</div>'
            for task in tasks
        )
        (handle.update if shown else handle.display)(
            {"text/html": html, "text/plain": _line(tasks)}, raw=True
        )
        shown = True

    try:
        yield draw
    finally:
        if shown:
            draw([])


@contextmanager
def _log() -> Iterator[Draw]:
    due = 0.0

    def draw(tasks: list[_Task]) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + LOG_SECONDS
            print(_line(tasks), file=sys.stderr, flush=True)

    yield draw


def _line(tasks: list[_Task]) -> str:
    return " | ".join(f"{task.title} {task.text}" for task in tasks)


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
