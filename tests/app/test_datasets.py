import fcntl
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image

import worldmodel as wm
from worldmodel._app.config import load_config
from worldmodel._app.datasets import simulation
from worldmodel._episode.simulation import run_episode

SMALL = ("simulate", "small.yaml", "--episodes", 20, "--out", "out")


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(simulation, "SHARD_SIZE", 8)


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
    assert (manifest["format_version"], manifest["seed"], manifest["chunk_size"]) == (3, 3, 8)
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


def test_a_change_to_a_module_that_the_episode_imports_makes_another_data_set(run):
    Path("drift_settings.py").write_text("HEIGHT = 1")
    Path("drift.py").write_text("import drift_settings\n" + Path("drift.py").read_text())
    run(*SMALL)
    Path("drift_settings.py").write_text("HEIGHT = 2")
    assert "drift_settings.py has changed" in run(*SMALL).err


ASSETS = {
    "a.obj": "mtllib a.mtl\nusemtl paint\nv 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n",
    "a.mtl": "newmtl paint\nKd 1 0 0\n",
    "model.xml": '<mujoco><compiler meshdir="parts"/><include file="parts/link.xml"/></mujoco>',
    "parts/link.xml": '<mujoco><asset><mesh file="b.obj"/></asset>'
    '<worldbody><body name="a"><freejoint/><geom type="mesh" mesh="b"/></body></worldbody></mujoco>',
    "robot.urdf": '<robot name="r"><link name="a"><visual><geometry><mesh filename="a.obj"/></geometry></visual>'
    "</link></robot>",
}


@pytest.mark.parametrize(
    ("scene", "assets"),
    [
        ("bodies: {a: {shape: mesh, path: a.obj}}", ["a.mtl"]),
        ("world: {model: model.xml}", ["parts/link.xml", "parts/b.obj"]),
        ("world: {model: robot.urdf, free_root: true}", ["a.obj", "a.mtl"]),
    ],
)
def test_a_change_to_what_a_mesh_or_a_model_names_makes_another_data_set(run, scene, assets):
    Path("parts").mkdir()
    for name, text in ASSETS.items():
        Path(name).write_text(text)
    trimesh.creation.box((0.1, 0.1, 0.1)).export("parts/b.obj")
    Path("c.yaml").write_text(f"episode: drift.py:episode\n{scene}")
    command = "simulate", "c.yaml", *SMALL[2:]
    assert run(*command).status == run(*command).status == 0
    for path in map(Path, assets):
        path.write_text((text := path.read_text()) + "\n")
        assert f"{path} has changed" in run(*command).err
        assert f"{path} has gone or changed" in run("export", "out", "--format", "bop", "--out", "bop").err
        path.write_text(text)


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
        finished = contents()
        assert {"episodes-000000.h5", "episodes-000002.h5"} < finished.keys()
        assert "stop it before you overwrite" in run(*SMALL, "--overwrite").err
        assert contents() == finished
    assert "Wrote 8 episodes" in run(*SMALL).out


def test_damaged_shards_are_written_again(run):
    run(*SMALL)
    whole = contents()
    first, second, third = sorted(Path("out").glob("*.h5"))
    poses = wm.store.open("out")[9]["poses"].tobytes()
    first.write_bytes(whole[first.name][:1000])
    second.write_bytes(whole[second.name].replace(poses, bytes([poses[0] ^ 1]) + poses[1:]))
    third.write_bytes(whole[first.name])

    quick = run(*SMALL, "--no-verify")
    assert "000000.h5 is damaged (it is truncated, at 1,000 bytes), so it is written again" in quick.err
    assert "000002.h5 is damaged (it starts at episode 0, not 16)" in quick.err
    assert "Wrote 12 episodes" in quick.out
    assert "/poses of episode 9 does not match its checksum" in run(*SMALL).err
    assert contents() == whole


def test_an_array_of_jobs_writes_what_one_job_would(run):
    run(*SMALL)
    whole = contents()
    shutil.rmtree("out")
    assert "2 of the 3 shards are still to come" in run(*SMALL, "--shard", "1/2").out
    assert sorted(contents()) == ["episodes-000001.h5", "manifest.json"]
    assert "more jobs than shards" in run(*SMALL, "--shard", "3/4").out
    assert "Wrote 12 episodes" in run(*SMALL, "--shard", "0/2").out
    assert contents() == whole


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shard 4/4", "I from 0 to N - 1"),
        ("--shard 1", "takes I/N"),
        ("--shard 0/2 --overwrite", "remove the others' shards"),
        ("--shard-size 0", "--shard-size must be"),
        ("--workers 0", "--workers must be"),
        ("--workers 2 --scheduler tcp://127.0.0.1:1", "not both"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, options, message):
    result = run(*SMALL, *options.split())
    assert (result.status, message in result.err, Path("out").exists()) == (2, True, False)


def test_a_data_set_that_has_moved_with_its_files_resumes_there(run, tmp_path):
    Path("here/textures").mkdir(parents=True)
    trimesh.creation.box().export("here/crate.stl")
    Path("here/moving-episode.py").write_text(
        "from pathlib import Path"
        + Path("drift.py").read_text().replace("spread=1.0", "spread=1.0, textures: Path = None")
    )
    Path("here/c.yaml").write_text(
        "episode: moving-episode.py:episode\nbodies: {a: {shape: mesh, path: crate.stl}}\n"
        "parameters: {textures: textures}"
    )
    run("simulate", "here/c.yaml", *SMALL[2:])
    shards = {name: data for name, data in contents().items() if name.endswith(".h5")}
    Path("out/episodes-000001.h5").unlink()
    Path("here").rename("there")
    command = "simulate", "there/c.yaml", *SMALL[2:]
    assert "parameters.textures was" in run(*command, "--set=parameters.textures=.").err
    assert "Wrote 8 episodes" in run(*command).out
    assert shards.items() < contents().items()
    assert wm.store.open("out").manifest["config"]["bodies"]["a"]["path"] == str(tmp_path / "there/crate.stl")

    trimesh.creation.box((1, 1, 2)).export("there/crate.stl")
    assert "there/crate.stl has changed" in run(*command).err


def test_show_never_runs_the_configs_code(run, monkeypatch):
    run(*SMALL)
    monkeypatch.setattr("worldmodel._app.config.loading.import_named", None)
    Path("drift.py").unlink()
    assert "20 episodes" in run("show", "out").out
    with Image.open("out/animation.gif") as animation:
        assert animation.n_frames == 2


def test_tabletop_drops_its_bodies_onto_the_floor_in_colour(run, monkeypatch):
    """The command is the first in docs/configs.md, so that the two tests share one compiled program."""
    command = (
        "simulate tabletop --episodes 8 --out out --seed 1 --set camera.width=96 --set parameters.steps=30"
    )
    assert run(*command.split()).status == 0
    episodes = wm.stack(wm.store.open("out"))
    assert not episodes["diverged"].any()
    for name in ("crate", "robot"):
        assert np.median(episodes["scene"][name]["position"][:, -1, 2]) == pytest.approx(0.1, abs=2e-3)
    red, green, _ = np.moveaxis(episodes["rgb"][:, 0].astype(int), -1, 0)
    assert ((red > 2 * green) & (red > 60)).any(axis=(1, 2)).sum() >= 6  # the mug

    monkeypatch.setattr("worldmodel._app.report.pictures.MAX_FRAMES", 2)  # only the sheet is checked here
    assert run("show", "out", "--out", "pictures").status == 0
    with Image.open("pictures/contact_sheet.png") as sheet:
        assert len(sheet.getcolors(10**6)) > 1000


def test_the_demo_draws_its_own_light_and_backdrop_and_tabletop_is_as_it_was():
    with load_config("demo", ["bodies.mug=null", "parameters.steps=1"]).episode() as episode:
        sites = jax.eval_shape(lambda: run_episode(episode, jax.random.key(0)))
    assert wm.Backdrop(**sites["backdrop"]).floor.dtype == np.uint8
    assert wm.Light(**sites["light"]).direction.shape == (3,)
    # A config that lacks a key equals one where it is None, so a data set from before `appearance` resumes.
    plain = load_config("tabletop").resolved
    assert (plain["renderer_options"], plain["parameters"]["appearance"]) == ({}, None)


def test_a_data_set_begun_with_other_physics_opens_but_is_not_continued(run):
    run(*SMALL)
    manifest = json.loads(Path("out/manifest.json").read_text())
    del manifest["versions"]["physics"]  # as in those that were written before it was recorded
    Path("out/manifest.json").write_text(json.dumps(manifest))
    assert run(*SMALL).status == 0
    Path("out/episodes-000001.h5").unlink()
    before, result = contents(), run(*SMALL)
    assert (result.status, "begun with version 1 of the physics" in result.err) == (2, True)
    assert contents() == before
    assert wm.store.open("out")[0]
