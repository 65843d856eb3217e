import fcntl
import json
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from PIL import Image

import worldmodel as wm
from worldmodel import _datasets
from worldmodel._config import load_config

SMALL = ("simulate", "small.yaml", "--episodes", 20, "--out", "out")


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(_datasets, "SHARD_SIZE", 8)


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


def test_the_store_gives_back_the_dicts_of_simulate(run):
    assert run(*SMALL, "--seed", 3).status == 0
    stored = wm.store.open("out")
    with load_config("small.yaml").episode() as episode:
        expected = wm.unstack(wm.simulate(episode, jax.random.split(jax.random.key(3), 20), chunk=8))
    assert len(stored) == 20
    assert jax.tree.structure(list(stored)) == jax.tree.structure(expected)
    for found, value in zip(jax.tree.leaves(stored[::-1]), jax.tree.leaves(expected[::-1]), strict=True):
        np.testing.assert_array_equal(found, value, strict=True)
    assert sorted(contents()) == [f"episodes-00000{i}.h5" for i in range(3)] + ["manifest.json"]
    manifest = stored.manifest
    assert (manifest["format_version"], manifest["seed"], manifest["chunk_size"]) == (1, 3, 8)
    assert manifest["config"]["parameters"] == {"steps": 2, "spread": 1.0}
    assert manifest["versions"]["jax"] == jax.__version__


def test_the_same_command_resumes_and_another_is_refused(run):
    run(*SMALL)
    whole = contents()
    Path("out/episodes-000001.h5").rename("out/episodes-000001.h5.partial")
    with pytest.raises(FileNotFoundError, match="same simulate command"):
        wm.store.open("out")[8]
    assert "Wrote 8 episodes" in run(*SMALL).out
    assert contents() == whole

    for change, message in (
        ("--seed=1", "seed was 0"),
        ("--set=parameters.steps=3", "parameters.steps was 2"),
    ):
        result = run(*SMALL, change)
        assert (result.status, message in result.err) == (2, True)
    assert contents() == whole

    Path("out/notes.txt").write_text("mine")
    assert run("simulate", "small.yaml", "--episodes", 3, "--out", "out", "--overwrite").status == 0
    assert sorted(contents()) == ["episodes-000000.h5", "manifest.json", "notes.txt"]


def test_a_change_to_a_module_that_the_episode_imports_makes_another_run(run):
    Path("drift_settings.py").write_text("HEIGHT = 1")
    Path("drift.py").write_text("import drift_settings\n" + Path("drift.py").read_text())
    run(*SMALL)
    Path("drift_settings.py").write_text("HEIGHT = 2")
    assert "drift_settings.py was" in run(*SMALL).err


def test_a_folder_of_other_files_is_left_alone(run):
    Path("out").mkdir()
    Path("out/episodes-000000.h5").write_text("mine")
    assert "holds other files" in run(*SMALL, "--overwrite").err
    assert contents() == {"episodes-000000.h5": b"mine"}


def test_a_second_writer_of_a_shard_is_refused(run):
    Path("out").mkdir()
    with Path("out/episodes-000001.h5.partial").open("w") as other:
        fcntl.flock(other, fcntl.LOCK_EX)
        assert "another process is writing out/episodes-000001.h5" in run(*SMALL).err
    assert "Wrote 12 episodes" in run(*SMALL).out


def test_damage_and_newer_formats_are_named(run):
    run(*SMALL)
    stored = wm.store.open("out")
    first, second, third = sorted(Path("out").glob("*.h5"))
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes().replace(stored[9]["poses"].tobytes(), bytes(56)))
    with h5py.File(third, "a") as file:
        file["elsewhere"] = h5py.ExternalLink(first, "/")
    for index, message in ((0, "000000.h5 is damaged"), (9, "000001.h5 is damaged"), (16, "link")):
        with pytest.raises(ValueError, match=message):
            stored[index]
    Path("out/manifest.json").write_text(json.dumps(stored.manifest | {"format_version": 2}))
    with pytest.raises(ValueError, match=r"format version 2.*upgrade"):
        wm.store.open("out")


def test_show_never_runs_the_configs_code(run, monkeypatch):
    run(*SMALL)
    monkeypatch.setattr("worldmodel._config.loading.import_named", None)
    Path("drift.py").unlink()
    assert "20 episodes" in run("show", "out").out
    with Image.open("out/animation.gif") as animation:
        assert animation.n_frames == 2


def test_tabletop_drops_its_bodies_onto_the_floor_in_colour(run):
    options = "--set", "parameters.steps=30", "--set", "parameters.action_noise=1e-3"
    assert run("simulate", "tabletop", "--episodes", 8, "--out", "out", *options).status == 0
    episodes = wm.stack(wm.store.open("out"))
    assert not episodes["diverged"].any()
    for name in ("crate", "robot"):
        assert np.median(episodes["scene"][name]["position"][:, -1, 2]) == pytest.approx(0.1, abs=2e-3)
    red, green, _ = np.moveaxis(episodes["rgb"][:, 0].astype(int), -1, 0)
    assert ((red > 2 * green) & (red > 60)).any(axis=(1, 2)).sum() >= 6  # the mug

    assert run("show", "out", "--out", "pictures").status == 0
    with Image.open("pictures/contact_sheet.png") as sheet:
        assert len(sheet.getcolors(10**6)) > 1000
