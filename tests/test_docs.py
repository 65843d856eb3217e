"""Every example in the docs runs, page by page and top to bottom, in an empty folder."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import jax
import pytest

from worldmodel._app.cli import app, main
from worldmodel._app.config.experiments import load_experiment, sweep_points
from worldmodel_renderers.shapes._base import PRIMITIVES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BUNDLED = {file.stem for file in (ROOT / "configs").glob("*.yaml")}


def examples(page):
    """Python blocks, and the worldmodel commands in shell blocks."""
    text = page.read_text()
    for block in re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if block[1] == "python":
            yield compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        else:
            lines = (shlex.split(line, comments=True) for line in block[2].replace("\\\n", " ").splitlines())
            yield from (words[1:] for words in lines if words[:1] == ["worldmodel"])


def check_without_running(command):
    """A bundled experiment takes minutes, so tests/experiments runs each at a small size."""
    _, arguments, _ = app.parse_args(command, exit_on_error=False)
    overrides = arguments.kwargs.get("overrides", [])
    for key, _, path in (override.partition("=") for override in overrides):
        if key.startswith("data.") and not path[:1].isdigit():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).touch()
    for point in sweep_points(command[1], overrides) or [{}]:
        load_experiment(command[1], overrides, point)


def case(page):
    """The README infers a whole scene from ten frames, which runs for longer than it compiles."""
    marks = [pytest.mark.optimized, pytest.mark.timeout(900)] if page.name == "README.md" else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if list(examples(page))])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with jax.numpy_rank_promotion("allow"), patch.dict(PRIMITIVES):  # a page defines a shape
        for example in examples(page):
            if isinstance(example, list) and example[0] == "run" and example[1] in BUNDLED:
                check_without_running(example)
            elif isinstance(example, list):
                assert main(example) == 0, example
            else:
                exec(example, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
