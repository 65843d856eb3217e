"""Every renderer passes the suite, and the suite names each mistake that is planted in a sound one."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import uniform_filter

from worldmodel._app.cli import main
from worldmodel_renderers import check
from worldmodel_renderers._host import Batched
from worldmodel_renderers._protocol import pick
from worldmodel_renderers._raster import Raster


def test_renderer_conforms(backend):
    findings = check(backend)
    assert len(findings) >= 10
    assert not any(findings.values()), findings


def planted(setup=None, view=None, **spoil):
    """`raster`, with a function applied to its setup, its view, or any of its images."""

    class Planted:
        channels = Raster.channels

        def __init__(self, given):
            self.given, self.sound = given, Batched(Raster, setup(given) if setup else given, {})
            self.close = self.sound.close

        def render(self, given):
            out = self.given.empty(1)
            self.sound.render_batch(pick(view(given) if view else given, None), out)
            return {
                name: spoil.get(name, lambda x, _: x)(image[0], self.given) for name, image in out.items()
            }

    return Planted


def turned(signs):
    return lambda view: view._replace(pose=view.pose * np.float32([*signs, 1])[:, None])


def inverted(view):
    pose = view.pose.copy()
    pose[:, :3, :3] = view.pose[:, :3, :3].mT
    return view._replace(pose=pose)


MISTAKES = {
    "rows are flipped": planted(depth=lambda d, _: d[::-1]),
    "columns are mirrored": planted(depth=lambda d, _: d[:, ::-1]),
    "half-pixel shift: the image is -0.50 pixels right and -0.50": planted(
        lambda s: replace(s, cx=s.cx - 0.5, cy=s.cy - 0.5)
    ),
    "half-pixel shift: the image is +0.50": planted(lambda s: replace(s, cx=s.cx + 0.5)),
    "sub-pixel shift": planted(lambda s: replace(s, cx=s.cx + 0.125, cy=s.cy - 0.375)),
    "distance along the ray": planted(depth=lambda d, s: d * np.linalg.norm(s.rays(), axis=-1)),
    "handedness: y points up": planted(view=turned((1, -1, 1))),
    "handedness: x points left": planted(view=turned((-1, 1, 1))),
    "looks along -z": planted(view=turned((1, -1, -1))),
    "depth is negative": planted(depth=lambda d, _: -d),
    "units: depth must be in metres. It is 1000 times": planted(depth=lambda d, _: d * 1000),
    "It is 0.01 times": planted(depth=lambda d, _: d / 100),
    "Depth is 100 where nothing is hit": planted(depth=lambda d, s: np.where(d > 0, d, s.far)),
    "not finite": planted(depth=lambda d, _: np.where(d > 0, d, np.inf)),
    "fx and fy are swapped": planted(lambda s: replace(s, fx=s.fy, fy=s.fx)),
    "Rotations are inverted": planted(view=inverted),
    "scale is ignored": planted(view=lambda v: v._replace(scale=np.ones_like(v.scale))),
    "present is ignored": planted(view=lambda v: v._replace(present=np.ones_like(v.present))),
    "floor is missing": planted(lambda s: replace(s, floor=False)),
    "nearer than setup.near": planted(lambda s: replace(s, near=1e-3)),
    "beyond setup.far": planted(lambda s: replace(s, far=1e3)),
    "Labels are blended": planted(segmentation=lambda x, _: np.rint(uniform_filter(x * 1.0, 2)).astype(int)),
    "Labels are one too high": planted(segmentation=lambda x, _: x + 1),
    "background is labelled 0": planted(segmentation=lambda x, _: x.clip(0)),
    "normals are in OpenGL's": planted(normals=lambda n, _: n * (1, -1, -1)),
    "Red and blue are swapped": planted(rgb=lambda rgb, _: rgb[..., ::-1]),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_planted_mistake_is_named(words):
    assert words in next(filter(None, check(MISTAKES[words]).values()))


def test_command_checks_a_file_and_sets_the_status(tmp_path, monkeypatch, capsys):
    source = "def draw(setup, view):\n    return dict.fromkeys(setup.channels, 0 * setup.rays()[..., 0])\n"
    (tmp_path / "blank_renderer.py").write_text(source + "draw.channels = ['depth']")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["check-renderer", "blank_renderer:draw"]) == 1
    assert "FAILED  depth of every shape: Nothing was drawn" in capsys.readouterr().out
    assert main(["check-renderer", "raster"]) == 0
    assert main(["check-renderer", "rastr"]) == 2
    assert "Did you mean 'raster'?" in capsys.readouterr().err


def test_command_lists_what_is_usable_and_why_not(tmp_path, monkeypatch, capsys):
    package = tmp_path / "broken-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[worldmodel.renderers]\nbroken = absent_module:Renderer\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["renderers"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["raster"].startswith("usable: depth")
    assert lines["broken"].startswith("not usable")
    assert "absent_module" in lines["broken"]
