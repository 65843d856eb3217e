import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel._app.config import load_config
from worldmodel.recordings import read_bop

# The box starts half out of view and twice its size, the ball hides part of it, and the can is absent.
EPISODE = """
import jax.numpy as jnp, numpyro, numpyro.distributions as dist
import worldmodel as wm

def episode(world, camera, render, site="camera_pose"):
    poses = jnp.array([[0.8, 0, 0.4, 0.9, 0.1, 0.3, 0.3], [0, 0, 0.1, 1, 0, 0, 0], [0.5, -0.4, 0.55, 1, 0, 0, 0]])
    scene = world.scene(poses, scale=jnp.array([2.0, 1, 1]), present=jnp.array([True, False, True]))
    shift = numpyro.sample("shift", dist.Uniform(0.2, 0.3))

    def step(scene, t):
        pose = numpyro.deterministic(site, jnp.array(camera.pose).at[2].add(0.2 * t))
        numpyro.deterministic("depth", render(scene, pose).depth)
        return scene.replace(pose=scene.pose.at[:, 0].add(-shift), mass=scene.mass.at[1].set(jnp.inf))

    wm.rollout(step, scene, 3)
"""

CONFIG = """
episode: passing.py:episode
bodies:
  box: {shape: box, size: [0.1, 0.2, 0.3]}
  can: {shape: cylinder, radius: 0.05, length: 0.1}
  ball: {shape: sphere, radius: 0.12, color: [1, 0, 0]}
camera: {width: 96, height: 72}
channels: [depth]
"""


@pytest.fixture
def episodes(run):
    Path("passing.py").write_text(EPISODE)
    Path("passing.yaml").write_text(CONFIG)
    assert run("simulate", "passing.yaml", "--episodes", 2, "--out", "out").status == 0
    return wm.store.open("out")


def test_bop_reads_back_and_draws_the_same(run, episodes):
    result = run("export", "out", "--format", "bop", "--out", "bop")
    assert (result.out, result.err) == ("Wrote 6 frames of 2 episodes to bop.\n", "")
    dataset = read_bop("bop")
    assert [(image.scene_id, image.image_id) for image in dataset.images] == list(np.ndindex(2, 3))
    assert set(dataset.meshes) == {3, 4} < dataset.symmetric  # the ball, and the box at its other size
    models = json.loads(Path("bop/models/models_info.json").read_text())
    assert models["4"]["diameter"] == pytest.approx(np.linalg.norm([200, 400, 600]))
    assert len(models["4"]["symmetries_discrete"]) == 3

    world = wm.World([dataset.body(4), dataset.body(3)], floor=False)
    with wm.renderer(world, dataset.images[0].camera) as render:
        for image in dataset.images:
            stored = episodes[image.scene_id]["depth"][image.image_id]
            np.testing.assert_allclose(image.depth(), stored, atol=stored.max() / 2**16 + 5e-5)
            poses = image.annotations()
            frame = render(world.scene(np.concatenate([poses[4], poses[3]])))
            bodies = np.asarray(frame.segmentation >= 0)
            assert np.quantile(abs(frame.depth - image.depth())[bodies], 0.95) < 1e-3

            folder = Path(f"bop/test/{image.scene_id:06}")
            for place, info in enumerate(
                json.loads((folder / "scene_gt_info.json").read_text())[str(image.image_id)]
            ):
                mask = np.asarray(Image.open(folder / f"mask_visib/{image.image_id:06}_{place:06}.png")) > 0
                assert np.sum(mask != (frame.segmentation == place)) <= 2
                rows, columns = np.nonzero(mask)
                assert info["bbox_visib"] == [columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)]
                assert info["px_count_visib"] == mask.sum() > 100
            red, green, _ = np.median(image.rgb()[mask], axis=0)
            assert red > 100 > green

    box, _ = json.loads(Path("bop/test/000000/scene_gt_info.json").read_text())["0"]
    assert box["bbox_obj"][0] + box["bbox_obj"][2] > 96
    assert box["px_count_all"] > box["px_count_valid"] > box["px_count_visib"]
    camera = json.loads(Path("bop/test/000001/scene_camera.json").read_text())["2"]
    eye = -Rotation.from_matrix(np.reshape(camera["cam_R_w2c"], (3, 3))).inv().apply(camera["cam_t_w2c"])
    np.testing.assert_allclose(eye, (0, -1600, 1500), atol=0.01)

    assert "bop exists" in run("export", "out", "--format", "bop", "--out", "bop").err
    run("simulate", "passing.yaml", "--episodes", 2, "--out", "moved", "--set", "parameters.site=other")
    assert (
        "must record a site `camera_pose`" in run("export", "moved", "--format", "bop", "--out", "wrong").err
    )


def test_json_lines_restore_each_scene_and_appear_only_when_whole(run):
    Path("drift.py").write_text(
        Path("drift.py").read_text().replace("add(0.1)", "add(0.1), mass=scene.mass / 0")
    )
    run("simulate", "small.yaml", "--episodes", 3, "--shard-size", 1, "--out", "out")
    assert run("export", "out", "--format", "jsonl", "--out", "scenes.jsonl", "--episodes", 2).status == 0
    lines = [
        json.loads(line, parse_constant=pytest.fail) for line in Path("scenes.jsonl").read_text().splitlines()
    ]
    assert [(line["episode"], line["time"]) for line in lines] == [(0, 0), (0, 0.04), (1, 0), (1, 0.04)]
    assert lines[1]["scene"]["no"]["mass"] is None
    world = load_config("small.yaml").world
    found, stored = world.restore(lines[2]["scene"]), world.restore(wm.store.open("out")[1]["scene"], 0)
    for field in ("pose", "mass", "present", "inertia"):
        np.testing.assert_array_equal(getattr(found, field), getattr(stored, field), strict=True)

    Path("out/episodes-000001.h5").write_bytes(b"")
    assert "is truncated" in run("export", "out", "--format", "jsonl", "--out", "more.jsonl").err
    assert not list(Path().glob("more*"))
