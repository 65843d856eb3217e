import json

import numpy as np
import pytest
import trimesh
from PIL import Image

import worldmodel as wm
from worldmodel.perception import Estimate, outlined
from worldmodel.recordings import BopResults, read_bop, read_camera

TARGET = {"scene_id": 4, "im_id": 17, "obj_id": 2, "inst_count": 2}
LENS = {"cam_K": [10, 0, 3.5, 0, 11, 2.5, 0, 0, 1], "depth_scale": 0.1}
SCENE = "test_primesense/000004"


@pytest.fixture
def folder(tmp_path):
    """The least that a data set holds, under the names that T-LESS uses."""
    (tmp_path / SCENE / "depth").mkdir(parents=True)
    (tmp_path / "models_cad").mkdir()
    trimesh.creation.box((100, 50, 20)).export(tmp_path / "models_cad/obj_000002.ply")
    Image.fromarray(np.full((6, 8), 7500, np.uint16)).save(tmp_path / SCENE / "depth/000017.png")
    (tmp_path / SCENE / "scene_camera.json").write_text(json.dumps({"17": LENS}), "utf-8-sig")
    (tmp_path / "test_targets_bop19.json").write_text(json.dumps([TARGET]))
    return tmp_path


def test_a_bare_data_set_is_read_in_metres(folder):
    dataset = read_bop(folder)
    (image,) = dataset.images
    assert (image.scene_id, image.image_id, image.targets) == (4, 17, {2: 2})
    assert image.camera == wm.Camera(8, 6, 10, 11, 3.5, 2.5)
    np.testing.assert_allclose(image.depth(), np.full((6, 8), 0.75))
    assert dataset.body(2).volume == pytest.approx(1e-4)
    assert (image.rgb(), image.annotations(), dataset.symmetric) == (None, None, set())


def test_skew_is_removed_from_the_images(folder):
    skewed = LENS | {"cam_K": [10, 11, 3.5, 0, 11, 2, 0, 0, 1]}  # each row is one pixel further right
    (folder / SCENE / "scene_camera.json").write_text(json.dumps({"17": skewed}))
    Image.fromarray(np.eye(6, 8, 1, np.uint16) * 7500).save(folder / SCENE / "depth/000017.png")
    assert np.nonzero(read_bop(folder).images[0].depth())[1].tolist() == [3] * 6


def test_results_are_written_as_bop_has_them_and_each_instance_gets_one(folder):
    """A third of the nearer box is behind something. Both estimates are near the other, which is 10 cm wide."""
    lens = {"cam_K": [400, 0, 79.5, 0, 400, 59.5, 0, 0, 1], "depth_scale": 1}
    (folder / SCENE / "scene_camera.json").write_text(json.dumps({"17": lens}))
    depth = np.full((120, 160), 1000, np.uint16)
    depth[:60, :70] = 300
    Image.fromarray(depth).save(folder / SCENE / "depth/000017.png")
    level = {"obj_id": 2, "cam_R_m2c": np.eye(3).ravel().tolist()}
    truths = [level | {"cam_t_m2c": place} for place in ([0, -50, 677], [0, 50, 810])]
    (folder / SCENE / "scene_gt.json").write_text(json.dumps({"17": truths}))
    dataset = read_bop(folder)
    (image,), body, results = dataset.images, dataset.body(2), BopResults(dataset)
    near = Estimate(body, np.array([0.003, 0.05, 0.814, 1, 0, 0, 0]), 0.9)
    turned = Estimate(body, np.array([0, 0.05, 0.81, 0.5**0.5, 0, 0, 0.5**0.5]), 0.2)
    results.add(image, [turned, near], 1.5)

    header, row, _ = (line.split(",") for line in results.files()["results.csv"].splitlines())
    assert header == ["scene_id", "im_id", "obj_id", "score", "R", "t", "time"]
    expected = [4, 17, 2, 0.2, 0, -1, 0, 1, 0, 0, 0, 0, 1, 0, 50, 810, 1.5]
    np.testing.assert_allclose(np.array(" ".join(row).split(), float), expected, atol=1e-6)
    errors = np.genfromtxt(results.files()["errors.csv"].splitlines(), delimiter=",", names=True)
    assert errors[["correct", "score"]].tolist() == [(0, 0.2), (1, 0.9)]
    assert errors["error_mm"][1] == 5
    np.testing.assert_allclose(errors["visible"], [2 / 3, 1], atol=0.02)
    assert results.metrics()["brier_score"] == pytest.approx((0.2**2 + 0.1**2) / 2)

    with pytest.raises(ValueError, match="image 17 of scene 4 has been added before"):
        results.add(image, [])
    with pytest.raises(ValueError, match="'2' did not come from this data set"):
        BopResults(dataset).add(image, [Estimate(wm.Body.sphere("2", 0.1), near.pose)])
    with pytest.raises(TypeError, match="estimates must be a list"):
        BopResults(dataset).add(image, near)
    with pytest.raises(ValueError, match="score"):
        Estimate(body, near.pose, 90)
    (nothing := BopResults(dataset)).add(image, [])
    assert (nothing.metrics()["recall"], nothing.metrics()["targets"]) == (0, 2)


def test_an_outline_is_where_the_camera_sees_the_body():
    """From 1 m, a ball of 0.1 m has a radius of f tan(asin 0.1)."""
    camera = wm.Camera.look_at((1, 2, 3), (1, 3, 3), 101, 81)
    found = Estimate(wm.Body.sphere("ball", 0.1), np.array([1, 3, 3, 1, 0, 0, 0]), 0.9)
    assert found.depth(camera)[40, 50] == pytest.approx(0.9, abs=1e-3)
    rows, columns, channels = np.nonzero(outlined(np.zeros((81, 101)), camera, [found]))
    assert set(channels) == {1}
    np.testing.assert_allclose(np.hypot(rows - 40, columns - 50), camera.fx * 0.1005 + 0.5, atol=0.6)
    with pytest.raises(ValueError, match=r"the frame has shape \(81, 101, 3\)"):
        outlined(np.zeros((81, 101, 3)), camera, [found])
    with pytest.raises(ValueError, match="divide them by 255"):
        outlined(np.full((81, 101, 4), 200), camera, [found])


def test_colour_annotations_and_symmetries(folder):
    (folder / SCENE / "rgb").mkdir()
    Image.new("RGB", (8, 6), (200, 0, 0)).save(folder / SCENE / "rgb/000017.jpg")
    quarter_turn = {"obj_id": 2, "cam_R_m2c": [0, -1, 0, 1, 0, 0, 0, 0, 1], "cam_t_m2c": [10, 20, 700]}
    (folder / SCENE / "scene_gt.json").write_text(json.dumps({"17": [quarter_turn] * 2}))
    (folder / "models_cad/models_info.json").write_text('{"2": {"symmetries_continuous": [{}]}, "3": {}}')
    dataset = read_bop(folder)
    assert dataset.symmetric == {2}
    np.testing.assert_allclose(dataset.images[0].rgb()[0, 0], (200, 0, 0), atol=3)
    frame = dataset.images[0].frame(dataset.images[0].camera.subsampled(2))
    np.testing.assert_allclose(frame, np.tile((200 / 255, 0, 0, 0.75), (3, 4, 1)), atol=0.015)
    pose = (0.01, 0.02, 0.7, 0.5**0.5, 0, 0, 0.5**0.5)
    np.testing.assert_allclose(dataset.images[0].annotations()[2], [pose, pose], atol=1e-9)

    (folder / SCENE / "scene_gt.json").write_text(
        json.dumps({"17": [quarter_turn | {"cam_t_m2c": [None, 2, 7]}]})
    )
    with pytest.raises(ValueError, match="image 17: cam_t_m2c must be made of finite numbers"):
        dataset.images[0].annotations()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("test_targets_bop19.json", None, "has no test_targets_bop19.json"),
        ("test_targets_bop19.json", [], "at least one target"),
        ("test_targets_bop19.json", [TARGET, {"scene_id": 4}], "target 2: im_id is missing"),
        ("test_targets_bop19.json", [TARGET | {"inst_count": 0}], "inst_count must be a whole number"),
        ("test_targets_bop19.json", [TARGET | {"obj_id": 9}], "object 9 is a target, but there is no mesh"),
        ("test_targets_bop19.json", [TARGET | {"im_id": 1}], "no depth image .*000001.png"),
        ("test_targets_bop19.json", [[4, 17, 2, 2]], "target 1: this is not laid out"),
        (f"{SCENE}/scene_camera.json", None, "no file .*scene_camera.json"),
        (f"{SCENE}/scene_camera.json", {"1": LENS}, "image 17: it is a target, but has no camera"),
        (f"{SCENE}/scene_camera.json", {"17": {"cam_K": LENS["cam_K"]}}, "image 17: depth_scale is missing"),
        (f"{SCENE}/depth/000017.png", "text", "000017.png: cannot identify"),
    ],
)
def test_a_faulty_data_set_names_the_cause(folder, file, content, message):
    if content is None:
        (folder / file).unlink()
    else:
        (folder / file).write_text(json.dumps(content))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_bop(folder)


def test_linemod_occluded(data):
    dataset = read_bop(data / "lmo")
    image = next(image for image in dataset.images if (image.scene_id, image.image_id) == (2, 3))
    assert image.camera == read_camera(data / "lmo/camera.json")
    assert 11 in dataset.symmetric
    x, y, z = image.annotations()[5][0, :3]
    row, column = image.camera.cy + image.camera.fy * y / z, image.camera.cx + image.camera.fx * x / z
    assert z - 0.1 < image.depth()[round(row), round(column)] < z  # the can's front is before its middle
