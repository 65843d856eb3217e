from pathlib import Path

import cv2
import numpy as np
import pytest

import worldmodel as wm

EXPERIMENT = """
import numpy as np
import worldmodel as wm

def run():
    return wm.Result({"found": 2}, posterior=wm.Posterior({"poses": np.tile(np.eye(7)[3], (5, 2, 1))}))
"""


@pytest.fixture
def opened(monkeypatch):
    pages = []
    monkeypatch.setattr("webbrowser.open", lambda page: pages.append(page) or True)
    return pages


def test_a_data_set_as_a_video_and_in_3d(run, opened, monkeypatch):
    run("simulate", "small.yaml", "--episodes=2", "--out=out")
    for flags, message in [
        (["--video=a.avi"], "must end in .mp4 or .gif"),
        (["--episode=1"], "give --view too"),
        (["--view", "--episode=2"], "has the episodes 0 to 1"),
    ]:
        refused = run("show", "out", *flags)
        assert (refused.status, message in refused.err) == (2, True)
    assert not Path("out/animation.gif").exists()

    viewed, view = [], wm.view
    monkeypatch.setattr(
        "worldmodel._viewing.viewer.view", lambda *a, **k: viewed.append(a[1]) or view(*a, **k)
    )
    assert run("show", "out", "--video=a.mp4", "--view", "--episode=1").status == 0
    video = cv2.VideoCapture("a.mp4")
    assert (video.get(cv2.CAP_PROP_FRAME_COUNT), video.get(cv2.CAP_PROP_FPS)) == (2, 25)
    np.testing.assert_array_equal(viewed[0]["poses"], wm.store.open("out")[1]["poses"])
    assert opened == [Path("out/scene.html").resolve().as_uri()]


def test_an_experiments_posterior_in_3d(run, opened):
    Path("finder.py").write_text(EXPERIMENT)
    Path("own.yaml").write_text(
        Path("small.yaml").read_text().replace("episode: drift.py:episode", "experiment: finder.py:run")
    )
    assert run("run", "own.yaml", "--out=out").status == 0
    assert "no episodes for --video" in run("show", "out", "--video=a.mp4").err
    assert run("show", "out", "--view").out.endswith("In 3D: out/scene.html\n")
    assert len(opened) == 1
    assert Path("out/scene.html").stat().st_size > 100_000
