import json

import numpy as np
import pytest
from PIL import Image

import worldmodel as wm

pytestmark = pytest.mark.optimized

# Round bodies and few frames, which compile and run far sooner than the config's own.
SMALL = [
    "bodies={ball: {shape: sphere, radius: 0.1, friction: 0.1}}",
    "parameters={starts: {ball: [-0.35, 0, 0.1]}, frames: 10}",
]


def test_a_recording_gives_the_path_and_friction_of_a_ball_that_slides(experiment, tmp_path):
    """Until it rolls, a ball slows by μg. The recording is larger than the config's camera, and in millimetres."""
    times = 0.04 * np.arange(10)
    path = np.stack(
        [-0.4 + 2.5 * times - 0.15 * 9.81 * times**2 / 2, 0 * times + 0.03, 0 * times + 0.1], axis=1
    )
    world = wm.World([wm.Body.sphere("ball", 0.1)])
    camera = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 640, 480, 50)
    (tmp_path / "depth").mkdir()
    with wm.renderer(world, camera) as render:
        for index, position in enumerate(path):
            depth = np.asarray(render(world.scene(wm.pose.make(position)[None])).depth)
            Image.fromarray((1000 * depth).round().astype(np.uint16)).save(tmp_path / f"depth/{index}.png")
    (tmp_path / "camera.json").write_text(
        json.dumps({k: getattr(camera, k) for k in ("fx", "fy", "cx", "cy")})
    )

    data = f"data={{depth: {tmp_path}/depth, scale: 0.001, camera: {tmp_path}/camera.json}}"
    metrics = experiment("track", *SMALL, data)
    found = np.loadtxt(tmp_path / "out/track_0.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(found[:, 1:4], path, atol=0.015)
    assert metrics["ball friction"] == pytest.approx(0.15, abs=0.04)


def test_a_simulated_video_is_followed(experiment):
    metrics = experiment("track", *SMALL)
    assert metrics["position error (mm)"] < 10
    assert abs(metrics["ball friction"] - metrics["ball friction truth"]) < 4 * metrics["ball friction sd"]
