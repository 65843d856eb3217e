"""`worldmodel run`, on an experiment of a user's own. tests/released has one that runs inference."""

import json
import os
import shutil
from pathlib import Path

import h5py
import pytest
from playwright.sync_api import sync_playwright

import worldmodel as wm
from worldmodel._app.cli import main

EXPERIMENT = """
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

import worldmodel as wm


@dataclass(frozen=True)
class Data:
    reading: Path


def run(key, method, data: Data, offset: float = 0.0, label: str = "1e3"):
    noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=method.particles)
    draws = (float(data.reading.read_text()) + offset) / 2 + noise * 0.5**0.5
    posterior = wm.Posterior({"$x_$": draws}, diagnostics={"method": type(method).__name__})
    depth, figure = np.linspace(1, 2, 3 * 8 * 12).reshape(3, 8, 12), Figure()
    figure.add_subplot().plot([0, 1])
    return wm.Result(
        {"mean": posterior.draws["$x_$"].mean(), label: label, "undefined": np.nan},
        posterior=posterior,
        prior={"$x_$": np.random.default_rng(0).normal(size=500)},
        frames=(depth, depth + 0.01),
        animation=depth,
        figures={label: figure},
        files={"more.txt": label},
        notes=[label],
    )
"""
CONFIG = (
    "experiment: own_experiment.py:run\nmethod: {name: SMC, particles: 2048}\ndata: {reading: reading.txt}\n"
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my expériments")
    for name, text in {"own_experiment.py": EXPERIMENT, "own.yaml": CONFIG, "reading.txt": "2"}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def run(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(out, *settings, config=home / "own.yaml", flags=()):
        return main(["run", str(config), "--out", out, *flags, *(f"--set={setting}" for setting in settings)])

    return run


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_run_holds_the_answer_and_its_config_repeats_it(run, capsys):
    assert run("first", flags=["--seed", "3"]) == 0
    assert metrics("first") == {
        "format_version": 1,
        "mean": pytest.approx(1, abs=0.06),
        "1e3": "1e3",
        "undefined": None,
    }
    assert wm.Posterior.load("first/posterior.h5").draws["$x_$"].std() == pytest.approx(0.5**0.5, abs=0.05)

    assert run("again", config="first/config.yaml") == 0
    for name in ("metrics.json", "config.yaml", "report.html", "more.txt"):
        assert Path("again", name).read_bytes() == Path("first", name).read_bytes()

    with h5py.File("first/posterior.h5"):  # as a user may have it, in a notebook
        assert wm.Posterior.load("first/posterior.h5").draws["$x_$"].shape == (2048,)

    capsys.readouterr()
    assert main(["show", "first"]) == 0
    assert "report.html" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("method.name=SCM", "Did you mean 'SMC'?"),
        ("method.partcles=8", "Did you mean 'particles'?"),
        ("method.particles=2", "particles must be at least 8"),
        ("data.readin=x", "Did you mean 'reading'?"),
        ("data.reading=absent.txt", "--set data.reading: there is no file or folder"),
        ("sweep.seed=3", "seed needs a list of values"),
        ("sweep.parameters.offset=[1, big]", "parameters.offset: should be a valid number"),
        (f"sweep={{seed: {[*range(40)]}, parameters.offset: {[*range(40)]}}}", "1,000 runs at most"),
        ("seed=-1", "--set seed: should be greater than or equal to 0"),
        ("experiment=os:getcwd", "has no argument 'method'"),
    ],
)
def test_a_mistake_is_named_before_any_work(run, capsys, setting, words):
    assert run("out", setting) == 2
    assert words in capsys.readouterr().err
    assert not Path("out").exists()


def test_each_command_points_to_the_other(run, home, capsys):
    assert run("out", config="tabletop") == 2
    assert "use `worldmodel simulate`" in capsys.readouterr().err
    assert main(["simulate", str(home / "own.yaml"), "--episodes", "1", "--out", "out"]) == 2
    assert "use `worldmodel run`" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../up.txt", "a/b", "report.html", ".hidden", ""])
def test_a_result_writes_only_plain_files_of_its_own(name):
    with pytest.raises(ValueError, match="plain one"):
        wm.Result({}, files={name: ""})


def test_the_report_stands_alone_in_a_browser_and_keeps_text_as_text(run):
    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs Chromium on the PATH")
    assert chromium
    markup = '"><script>document.title = "taken"</script><b>'
    assert run("out", f"parameters.label='{markup}'") == 0
    alone = Path(shutil.move("out/report.html", ".")).resolve()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page, fetched = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(alone.as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [alone.as_uri()]
        assert page.title() == "own_experiment"
        assert page.locator("script, b").count() == 0
        headings = ["Metrics", "Observed against inferred", "Animation", "Prior against posterior", markup]
        assert page.locator("h2").all_inner_texts() == [*headings, "Diagnostics"]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 100)") == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert "2,048 draws from SMC" in page.inner_text("body")
