"""Every example in the docs runs, page by page and top to bottom, in an empty folder."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType

import jax
import pytest

from worldmodel._cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Python blocks, and the worldmodel commands in shell blocks."""
    text = page.read_text()
    for block in re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if block[1] == "python":
            yield compile("\n" * text.count("\n", 0, block.start(2)) + block[2], page, "exec")
        else:
            lines = (shlex.split(line, comments=True) for line in block[2].replace("\\\n", " ").splitlines())
            yield from (words[1:] for words in lines if words[:1] == ["worldmodel"])


@pytest.mark.parametrize("page", [page for page in PAGES if list(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with jax.numpy_rank_promotion("allow"):
        for example in examples(page):
            if isinstance(example, list):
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
