import sys
from types import SimpleNamespace

import pytest

from worldmodel._app.cli import main

EPISODE = """
import numpyro, numpyro.distributions as dist
import worldmodel as wm

def episode(world, steps: int = 2, spread=1.0):
    scene = world.scene(numpyro.sample("poses", wm.UniformPose((0, 0, 0), (spread, 1, 1)).expand([len(world.bodies)])))
    numpyro.deterministic("a/b %2F", {".": (scene.mass, None), "": [scene.present]})
    wm.rollout(lambda scene, t: scene.replace(pose=scene.pose.at[:, 0].add(0.1)), scene, steps)
"""

CONFIG = """\
episode: drift.py:episode
bodies:
  "<b>/ball": {shape: sphere, radius: 1e-1}
  no: {shape: box, size: [0.1, 0.2, 0.3]}
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in a folder with `small.yaml`, whose episode compiles in a moment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "drift", raising=False)
    (tmp_path / "drift.py").write_text(EPISODE)
    (tmp_path / "small.yaml").write_text(CONFIG)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return run
