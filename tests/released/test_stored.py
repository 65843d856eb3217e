"""Files as each format version wrote them. They must keep opening, so never make one again: add new ones.

The data sets are of a ball that drifts. The rest are of a standard normal mass, read as 1 with a noise of 1.
"""

import json
import shutil
from pathlib import Path

import h5py
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel._app.cli import main

STORED = Path(__file__).with_name("stored")


def weighing():
    numpyro.sample("reading", dist.Normal(numpyro.sample("mass", dist.Normal()), 1))


def assert_is_the_posterior(draws):
    np.testing.assert_allclose([draws.mean(), draws.std()], [0.5, 0.5**0.5], atol=0.15)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_data_set_opens_and_exports(version, tmp_path):
    episodes = wm.store.open(STORED / f"episodes-{version}")
    assert (episodes.manifest["format_version"], len(episodes)) == (version, 3)
    for record in episodes:
        expected = record["start"] + np.array([0, 0.25])
        np.testing.assert_allclose(record["scene"]["ball"]["position"][:, 0], expected, atol=1e-6)
        assert not record["diverged"]
    later = episodes.frames("scene", whole="start")[3]  # episode 1, step 1
    assert later["scene"]["ball"]["position"][0] == pytest.approx(later["start"] + 0.25)
    assert later["start"] == episodes[1]["start"]
    assert (
        main(["export", str(STORED / f"episodes-{version}"), "--format=jsonl", f"--out={tmp_path}/new"]) == 0
    )
    assert len((tmp_path / "new").read_text().splitlines()) == 6


def test_compressed_arrays_open():
    for record in wm.store.open(STORED / "episodes-3"):
        np.testing.assert_array_equal(record["counts"], np.arange(3 * 1024).reshape(3, -1))
        np.testing.assert_array_equal(record["runs"], np.tile(np.arange(100).repeat(51) * 12_345_679, (7, 1)))


def test_a_data_set_of_version_1_is_not_resumed(tmp_path, capsys):
    shutil.copy(STORED / "episodes-1/manifest.json", tmp_path)
    assert main(["simulate", "tabletop", "--episodes=3", f"--out={tmp_path}"]) == 2
    assert "format version 1, which can be read but not resumed" in capsys.readouterr().err


def test_a_data_set_resumes_with_its_own_physics_only(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STORED)
    (tmp_path / "out").mkdir()
    shutil.copy(STORED / "episodes-2/manifest.json", tmp_path / "out")
    (tmp_path / "c.yaml").write_text(
        "episode: stored_examples:drift\nbodies: {ball: {shape: sphere, radius: 0.1}}"
    )
    command = ["simulate", f"{tmp_path}/c.yaml", "--episodes=3", f"--out={tmp_path}/out"]
    assert main(command) == 2
    monkeypatch.setattr("worldmodel._physics.VERSION", "1")
    assert main(command) == 0
    resumed, stored = (
        wm.store.open(folder).batch(range(3)) for folder in (tmp_path / "out", STORED / "episodes-2")
    )
    np.testing.assert_allclose(resumed["start"], stored["start"], rtol=1e-6)
    with h5py.File(tmp_path / "out/episodes-000000.h5") as file:
        assert file.attrs["format_version"] == 2


def test_json_lines_restore_their_scenes():
    line = json.loads((STORED / "scenes-1.jsonl").read_text().splitlines()[1])
    scene = wm.World([wm.Body.sphere("ball", 0.1)]).restore(line["scene"])
    assert scene.position[0, 0] == pytest.approx(wm.store.open(STORED / "episodes-2")[0]["start"] + 0.25)


def test_a_posterior_opens():
    posterior = wm.Posterior.load(STORED / "run-1/posterior.h5")
    assert_is_the_posterior(posterior.draws["mass"])
    assert posterior.log_evidence == pytest.approx(-(1 / 4 + np.log(4 * np.pi) / 2), abs=0.1)


@pytest.mark.parametrize("version", [1, 2])
def test_a_network_answers(version):
    network = wm.PosteriorNetwork.load(STORED / f"network-{version}.h5")
    assert_is_the_posterior(
        wm.infer(weighing, {"reading": 1.0}, network, key=jax.random.key(0)).draws["mass"]
    )


def test_a_run_shows_and_its_config_runs_again(tmp_path, capsys, monkeypatch):
    assert main(["show", str(STORED / "run-1")]) == 0
    assert capsys.readouterr().out.startswith("mass  0.")
    monkeypatch.syspath_prepend(STORED)
    config = shutil.copy(STORED / "run-1/config.yaml", tmp_path)
    assert main(["run", str(config), f"--out={tmp_path}/again"]) == 0
    assert_is_the_posterior(wm.Posterior.load(tmp_path / "again/posterior.h5").draws["mass"])
