import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import worldmodel as wm
from worldmodel_experiments.bop import Objects
from worldmodel_experiments.track import targets as following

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
    assert metrics["ball friction"] == pytest.approx(0.15, abs=min(0.07, 3 * metrics["ball friction sd"]))


def test_a_simulated_video_is_followed(experiment):
    metrics = experiment("track", *SMALL)
    assert metrics["position error (mm)"] < 10
    assert abs(metrics["ball friction"] - metrics["ball friction truth"]) < 4 * metrics["ball friction sd"]


def test_a_real_video_is_followed_with_big_steps_and_through_a_blackout(experiment, data, tmp_path):
    """Every fifth frame, of which two are blank. The annotations are used only to score it."""
    video = shutil.copytree(data / "desk_video", tmp_path / "video", copy_function=shutil.copyfile)
    targets = json.loads((video / "test_targets_bop19.json").read_text())
    (video / "test_targets_bop19.json").write_text(
        json.dumps([each for each in targets if each["im_id"] % 5 == 0])
    )
    for file in video.glob("test/*/*/00002[05].*"):
        Image.fromarray(0 * np.asarray(Image.open(file))).save(file)
    experiment("track", f"data.bop={video}")
    rows = np.genfromtxt(tmp_path / "out/errors.csv", delimiter=",", names=True)
    blank = np.isin(rows["im_id"], (20, 25))
    assert rows["correct"][~blank].tolist() == [1] * 10
    assert np.median(rows["error_mm"][~blank]) < 4
    assert rows["score"][blank].max() < 0.5 < rows["score"][~blank].min()


@pytest.mark.filterwarnings("ignore:SMC collapsed")
def test_a_filter_is_never_sure_of_a_look_alike(data):
    """The toy is painted out, so the search offers only poor fits, which its being unseen outweighs."""
    dataset = wm.recordings.read_bop(data / "desk_video")
    objects, image, toy = Objects(dataset), dataset.images[0], dataset.body(1)
    camera = following.reduced(image.camera, following.PIXELS)
    truth = wm.perception.Estimate(toy, image.annotations()[1][0])
    frame = following.without(image.frame(camera), camera, [truth])
    args = objects.renderer(camera), objects.index[1], np.float32(wm.perception.diameter(toy)), True
    for seed in range(8):
        live = following.METHOD.start(following.episode, key=jax.random.key(seed), args=args, retrace=False)
        live.update({"frame": frame})
        assert objects.estimate(1, live.latest()["pose"]).score <= 0.5
