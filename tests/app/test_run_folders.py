"""Whatever happens to a run or a sweep, its folder loses nothing and keeps nothing stale."""

import csv
import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from worldmodel._runtime.files import FolderUpdate, write_file_lists

EXPERIMENT = """
from dataclasses import dataclass
from pathlib import Path

import jax
import worldmodel as wm

@dataclass
class Data:
    reading: Path

def run(key, data: Data, a: int = 1, label: str = "label", size: int = 1, frames=None):
    with open("calls", "a") as calls:
        calls.write(str(a))
    if Path(f"fail-{a}").exists():
        raise ValueError("told to fail")
    metrics = {"sum": a + int(data.reading.read_text()), "key": jax.random.key_data(key)[1], label: label}
    return wm.Result(metrics, files={f"{a}.bin": bytes(size)}, frames=frames)
"""
SWEEP, OTHER_SWEEP = "--set=sweep.parameters.a=[1,2,3]", "--set=sweep.parameters.a=[7,8]"


@pytest.fixture
def command(run, monkeypatch):
    monkeypatch.delitem(sys.modules, "adding", raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # slow, and only a power cut would show it
    Path("adding.py").write_text(EXPERIMENT)
    Path("adding.yaml").write_text("experiment: adding.py:run\ndata: {reading: reading.txt}")
    Path("reading.txt").write_text("10")
    return lambda *options, out="out": run("run", "adding.yaml", "--out", out, *options)


def contents(folder="out"):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def calls():
    """The values of `a` that have been run since the last look."""
    Path("calls").touch()
    found = Path("calls").read_text()
    Path("calls").unlink()
    return found


def test_nothing_is_replaced_unasked_or_by_a_run_that_fails(command):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine")
    assert "not an experiment's" in command("--overwrite", out="mine").err
    assert contents("mine") == {"config.yaml": b"mine"}

    assert command().status == 0
    before = contents()
    Path("fail-2").touch()
    for options in ((), ("--set=parameters.a=3",), (SWEEP,)):
        assert "already holds a run" in command(*options).err
    assert "told to fail" in command("--overwrite", "--set=parameters.a=2").err
    assert "must be images" in command("--overwrite", "--set=parameters.frames=[1,2]").err
    assert contents() == before


def test_results_outlast_a_mistake_in_the_report(command):
    assert "must be images" in command("--set=parameters.frames=[1,2]").err
    assert json.loads(Path("out/metrics.json").read_text())["sum"] == 11


def test_a_full_disk_keeps_the_old_run(command, monkeypatch):
    command()
    before, write = contents(), os.pwrite

    def write_little(descriptor, data, offset):
        if len(data) > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", write_little)
    assert "no room to write in out" in command("--overwrite", "--set=parameters.size=200000").err
    assert contents() == before


def test_a_second_writer_is_refused_before_any_work(command):
    with FolderUpdate(Path("out")):
        for options in ((), ("--overwrite",), (SWEEP,)):
            assert "another process is writing out" in command(*options).err
    assert calls() == ""


@pytest.mark.parametrize("old", [(), (SWEEP,)], ids=["run", "sweep"])
@pytest.mark.parametrize("new", ["--set=parameters.a=7", OTHER_SWEEP], ids=["run", "sweep"])
def test_overwriting_leaves_only_the_new_files_and_the_users_own(command, old, new):
    command(*old)
    Path("out/notes.txt").write_text("mine")
    assert command(new, "--overwrite").status == command(new, out="fresh").status == 0
    assert contents() == contents("fresh") | {"notes.txt": b"mine"}


@pytest.mark.parametrize(
    "options", [(), (OTHER_SWEEP,), (OTHER_SWEEP, "--overwrite")], ids=["run", "sweep", "again"]
)
def test_the_same_command_finishes_what_was_killed_at_any_rename(command, monkeypatch, options):
    """The folder is copied before each rename, which is the state that a kill at that moment leaves."""
    if "--overwrite" in options:
        command()
    states, rename = [], Path.replace

    def copy_then_rename(path, target):
        states.append(shutil.copytree("out", f"killed-{len(states)}"))
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        assert command(*options).status == 0
    assert len(states) > 10
    for state in states:
        assert command(*options, out=state).status == 0
        assert contents(state) == contents(), state


def test_an_interrupted_sweep_resumes_only_with_the_same_config_and_data(command):
    options = "--set=sweep.parameters.a=[1,2]", "--set=sweep.seed=[0,5]", "--set=parameters.label==1+1"
    Path("fail-2").touch()
    assert "in run-002 of the sweep, with parameters.a=2, seed=0" in command(*options).err
    assert "parameters.size was 1 and is now 2" in command(*options, "--set=parameters.size=2").err
    assert "seed is swept" in command(*options, "--seed=7").err
    Path("reading.txt").write_text("20")
    assert "reading.txt has changed" in command(*options).err
    Path("reading.txt").write_text("10")
    Path("fail-2").unlink()
    assert calls() == "112"

    assert (command(*options).status, calls()) == (0, "22")
    rows = list(csv.DictReader(Path("out/comparison.csv").read_text().splitlines()))
    assert [(row["seed"], row["key"], row["sum"]) for row in rows] == [
        (seed, seed, total) for total in ("11", "12") for seed in ("0", "5")
    ]
    assert rows[0]["'=1+1"] == "'=1+1"
    assert Path("out/report.html").read_text().count("±") == 4


def test_a_sweep_that_overwrites_keeps_the_old_one_until_it_has_finished(command):
    command(SWEEP)
    before = contents()
    Path("fail-8").touch()
    assert command(OTHER_SWEEP, "--overwrite").status == 2
    assert {name: data for name, data in contents().items() if not name.startswith(".")} == before
    Path("fail-8").unlink()
    assert (command(OTHER_SWEEP, "--overwrite").status, calls()) == (0, "123" + "78" + "8")


def test_a_shorter_sweep_that_was_recovered_is_not_taken_for_this_one(command):
    command("--set=sweep.parameters.a=[1,2]")
    write_file_lists(Path("out/.worldmodel-journal.json"), add=[], remove=[])  # killed at the very end
    assert "already holds a run" in command(SWEEP).err
