import io
import queue
import sys
from types import SimpleNamespace

import jax
import numpyro
import numpyro.distributions as dist
import pytest
from rich.console import Console
from rich.live import Live

import worldmodel as wm
from worldmodel.inference import _progress
from worldmodel.inference._progress import bar


class Screen(io.StringIO):
    """A stream whose reader can wait for the drawing thread."""

    def __init__(self, terminal):
        super().__init__()
        self.terminal, self.writes = terminal, queue.Queue()

    def isatty(self):
        return self.terminal

    def write(self, text):
        self.writes.put(text)
        return super().write(text)

    def wait_for(self, *words):
        while not all(map(self.writes.get(timeout=60).__contains__, words)):
            pass


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


def infer(work, progress=None):
    def method(problem, key):
        with bar("Mine") as report:
            work(report)
        return wm.Posterior({"x": [0.0]})

    wm.infer(lambda: numpyro.sample("x", dist.Normal()), {}, method, key=jax.random.key(0), progress=progress)


@pytest.mark.parametrize(
    ("terminal", "progress", "shows"),
    [(True, True, True), (True, False, False), (False, None, False), (False, True, True)],
)
def test_the_choice_reaches_the_method(terminal, progress, shows, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(terminal))
    infer(lambda report: report(0.5, "halfway"), progress)
    assert "Mine" in screen.getvalue() if shows else not screen.getvalue()


def test_a_terminal_shows_nested_bars_and_is_restored_after_an_interrupt(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(True))

    def work(report):
        screen.wait_for("Outer", "Mine", "compiling")
        report(0.1, "")
        report(0.5, "frame [/3]")
        screen.wait_for("50%", "left", "frame [/3]")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), bar("Outer"):
        infer(work)
    assert sys.stderr is screen
    assert screen.getvalue().rindex("\x1b[?25h") > screen.getvalue().rindex("\x1b[?25l")  # the cursor shows


def test_it_leaves_the_terminal_to_another_live_display(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Screen(True))
    with Live(console=Console(stderr=True), auto_refresh=False):
        infer(lambda report: None)
    assert screen.getvalue().count("\x1b[?25l") == 1


def test_a_notebook_gets_one_output_that_is_updated_and_then_emptied(monkeypatch):
    screen = Screen(False)
    handle = SimpleNamespace(
        display=lambda data, raw: screen.write(f"new {data['text/html']}\n"),
        update=lambda data, raw: screen.write(f"update {data['text/html']}\n"),
    )
    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=None),
        display=SimpleNamespace(DisplayHandle=lambda: handle),
    )
    monkeypatch.setitem(sys.modules, "IPython", ipython)

    def work(report):
        screen.wait_for("new", "compiling")
        report(0.5, "<b>")
        screen.wait_for("update", '<progress value="0.500">', "&lt;b&gt;")

    infer(work)
    assert screen.getvalue().count("new") == 1
    assert screen.getvalue().endswith("update \n")


def test_the_time_left_leaves_out_compiling_and_follows_a_restart(monkeypatch):
    monkeypatch.setattr(_progress, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    task = _progress._Task("")
    for now, share, expected in [
        (60, 0.1, "(1:00)"),
        (70, 0.4, "0:20 left"),
        (80, 0, "(1:20)"),
        (90, 0.1, "1:30 left"),
    ]:
        clock.monotonic = lambda now=now: now
        task.report(share, "")
        assert expected in task.text


def test_progress_is_a_bool():
    with pytest.raises(TypeError, match="progress must be True, False or None"):
        infer(lambda report: None, "yes")
