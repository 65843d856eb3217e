from pathlib import Path

import pytest
import trimesh

from worldmodel._app.config import load_config

BOMB = "a: &a [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 9)}]\n" for old, new in zip("abcdefgh", "bcdefghi", strict=True)
)


def refusal(run, *arguments):
    result = run("simulate", *arguments, "--episodes", 4, "--out", "out")
    assert result.status == 2
    assert len(result.err.splitlines()) <= 2
    assert not Path("out").exists()
    return result.err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("camera.widht=32", "--set camera.widht: unknown key. Did you mean 'width'?"),
        ("camera.width=wide", "--set camera.width: should be a valid integer, but it is 'wide'"),
        ("camera.width=0", "camera: width must be a whole number from 1 to 16,384, not 0"),
        ("camera.eye=[1, 2]", "--set camera.eye: List should have at least 3 items"),
        ("bodies.mug.path=gone.obj", "bodies.mug: there is no mesh file"),
        ("bodies.mugg.path=a.obj", "there is no body 'mugg'. Did you mean 'mug'?"),
        ("bodies.crate.shape=boxx", "--set bodies.crate.shape: unknown shape 'boxx'. Did you mean 'box'?"),
        ("bodies.crate.mass=-1", "mass of body 'crate' must be a positive number, not -1"),
        ("bodies.crate.mass=true", "--set bodies.crate.mass: should be a valid number"),
        ("bodies.ball={shape: sphere}", "--set bodies.ball.radius: this key is required"),
        ("world.physics=mjz", "Did you mean 'mjx'?"),
        ("renderer=rastr", "Did you mean 'raster'?"),
        ("renderer_options.processes=0", "processes must be a whole number"),
        ("bodies.crat=null", "there is no body 'crat'"),
        ("steps=3", "Did you mean 'parameters.steps'?"),
        ("camera.eye=1,2,3", "should be a list in brackets"),
        ("channels=[depth, rbg]", "Did you mean 'rgb'?"),
        ("parameters.step=3", "--set parameters.step: unknown key. Did you mean 'steps'?"),
        ("parameters.steps=0", "--set parameters.steps: should be greater than 0"),
        ("episode=drift.py:episod", "Did you mean 'episode'?"),
        ("renderer.name=x", "renderer has no keys"),
        ("camera", "--set takes KEY=VALUE"),
    ],
)
def test_a_wrong_override_is_refused_by_name(run, override, message):
    assert message in refusal(run, "tabletop", "--set", override)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("camera:\n  height: 32\n  widht: 32\n", "line 7: camera.widht: unknown key. Did you mean 'width'?"),
        ("camera:\n\twidth: 32\n", "line 6: YAML does not allow a tab"),
        ("episode: again\n", "line 5: 'episode' is given twice, first on line 1"),
        ("renderer: !!python/name:print\n", "line 5: only plain values are allowed"),
        ("camera:\u00a0\n  width: 32\n", "no-break spaces"),
        ("world: [1\n", "line 6: while parsing a flow sequence"),
        ("# \a\n", "line 5: YAML does not allow the control character"),
        ("---\nworld: {}\n", "line 6: a second document"),
        ("world: &self {dt: *self}\n", "aliases expanded"),
        (BOMB, "aliases expanded"),
        ("world: " + "[" * 5000, "at most 32 deep"),
        ("#" * 10**6, "at most 1,000,000 bytes"),
    ],
    ids=range(12),
)
def test_a_wrong_file_is_refused_by_line(run, ending, message):
    with Path("small.yaml").open("a") as file:
        file.write(ending)
    assert message in refusal(run, "small.yaml")


def test_other_mistakes_get_one_short_message(run):
    assert "Did you mean 'tabletop'?" in refusal(run, "tabeltop")
    assert "--sed" in refusal(run, "tabletop", "--sed", 1)
    assert "--seed must be from 0" in refusal(run, "small.yaml", "--seed=-1")
    assert "drift.py, line 6" in refusal(run, "small.yaml", "--set", "parameters.spread=-1")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_config_saved_on_windows_reads_the_same(run, encoding):
    expected = load_config("small.yaml")
    Path("small.yaml").write_text("# café\n" + Path("small.yaml").read_text(), encoding, newline="\r\n")
    assert load_config("small.yaml").resolved == expected.resolved
    assert expected.world.names == ("<b>/ball", "no")
    assert expected.world.bodies[0].shape.radius == 0.1


def test_paths_start_from_the_config_or_for_an_override_from_here(run):
    Path("mon dossier é/meshes").mkdir(parents=True)
    trimesh.creation.box((1, 1, 1)).export("mon dossier é/meshes/a.stl")
    trimesh.creation.box((2, 2, 2)).export("a.stl")
    text = "episode: ../drift.py:episode\nbodies:\n  a: &a {shape: mesh, path: meshes\\a.stl}\n  b: {<<: *a, scale: 3}"
    Path("mon dossier é/c.yaml").write_text(text)

    def volumes(*overrides):
        return [body.volume for body in load_config("mon dossier é/c.yaml", overrides).world.bodies]

    assert volumes() == pytest.approx([1, 27])
    assert volumes("bodies.a.path=a.stl", "bodies.b=null") == pytest.approx([8])
