"""The `worldmodel` command. Each command imports what it needs when it runs, so that help is quick."""

import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cyclopts import App, CycloptsError, Parameter

from ..user_code import is_users
from .datasets import export, simulate
from .doctor import doctor
from .renderers import check_renderer, renderers
from .runs import run
from .showing import show

USER_ERROR, INTERRUPTED = 2, 130

app = App(
    name="worldmodel",
    help="Probabilistic simulation in JAX.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
    suppress_keyboard_interrupt=False,
)
for command in (simulate, run, show, export, renderers, check_renderer, doctor):
    app.command(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Set WORLDMODEL_TRACEBACK=1 to see where an error arose."""
    try:
        with warnings.catch_warnings(), _resending_interrupts():
            warnings.showwarning = _show_warning
            status = app(arguments, exit_on_error=False, print_error=False)
    except KeyboardInterrupt:
        print("worldmodel: interrupted. Run the same command again to go on from here.", file=sys.stderr)
        _abandon_compilations()
        return INTERRUPTED
    except (CycloptsError, ValueError, TypeError, OSError, ImportError, SyntaxError) as error:
        if os.environ.get("WORLDMODEL_TRACEBACK"):
            raise
        sweep = [note for note in getattr(error, "__notes__", ()) if note.startswith("in run-")]
        print(f"worldmodel: {error}{_users_line(error)}", *sweep, sep="\n  ", file=sys.stderr)
        return USER_ERROR
    return status or 0


@contextmanager
def _resending_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a finaliser or a weak reference's callback, so it is sent again."""
    usual = sys.unraisablehook

    def hook(dropped: Any) -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _abandon_compilations() -> None:
    """XLA's compiler cannot be stopped, and a normal exit would wait for it. Files and workers are closed by now."""
    threads = sys.modules.get("worldmodel._runtime.threads")
    if threads is not None and threads.compilations:
        sys.stdout.flush()
        os._exit(INTERRUPTED)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _users_line(error: BaseException) -> str:
    """The last line of the user's own code that the error passed through, if any."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_globals.get("__name__", ""), frame.f_code.co_filename):
            return f"\n  at {frame.f_code.co_filename}, line {line}"
    return ""
