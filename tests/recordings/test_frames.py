import json

import numpy as np
import pytest
from PIL import Image

import worldmodel as wm
from worldmodel.recordings import read_camera, read_frames

MILLIMETRES = np.random.default_rng(0).integers(300, 40_000, (12, 6, 8)).astype(np.uint16)
COLORS = np.random.default_rng(1).integers(0, 256, (2, 6, 8, 3)).astype(np.uint8)


@pytest.mark.parametrize("name", ["{}.png", "Frame_{}.PNG", "depth.{}.tif", "{:06}.png"])
def test_a_folder_is_read_in_natural_order(tmp_path, name):
    for t, frame in enumerate(MILLIMETRES):
        Image.fromarray(frame).save(tmp_path / name.format(t))
    (tmp_path / "._0.png").write_bytes(b"left by macOS")
    (tmp_path / "notes.txt").write_text("second take")
    depth = read_frames(tmp_path, scale=0.001)
    assert depth.dtype == np.float32
    np.testing.assert_allclose(depth, MILLIMETRES / 1000, rtol=1e-6)


def test_names_that_are_times_are_ordered_by_value(tmp_path):
    for seconds in (10.0, 1.5, 1.25):
        np.save(tmp_path / f"{seconds}.npy", np.full((6, 8), seconds))
    assert read_frames(tmp_path)[:, 0, 0].tolist() == [1.25, 1.5, 10]


def test_every_way_of_saying_missing_becomes_zero(tmp_path):
    np.save(tmp_path / "metres.npy", [[np.nan, np.inf], [-1, 1.5]])
    Image.fromarray(np.array([[0, 65535], [0, 7500]], np.uint16)).save(tmp_path / "units.png")
    assert read_frames(tmp_path / "metres.npy").tolist() == [[[0, 0], [0, 1.5]]]
    assert read_frames(tmp_path / "units.png", scale=1 / 5000).tolist() == [[[0, 0], [0, 1.5]]]


def test_colour_from_images_and_arrays(tmp_path):
    Image.fromarray(COLORS[0]).convert("RGBA").save(tmp_path / "one.png")
    np.save(tmp_path / "bytes.npy", COLORS)
    np.save(tmp_path / "floats.npy", COLORS / 255)
    np.testing.assert_array_equal(read_frames(tmp_path / "one.png"), COLORS[:1], strict=True)
    for name in ("bytes.npy", "floats.npy"):
        np.testing.assert_array_equal(read_frames(tmp_path / name), COLORS, strict=True)


@pytest.mark.parametrize(
    ("array", "scale", "message"),
    [
        (MILLIMETRES, None, "needs a scale"),
        (MILLIMETRES.astype(float), None, "hardly metres"),
        (MILLIMETRES, -1, "scale must be a positive number"),
        (COLORS, 0.001, "is in colour"),
        (COLORS.astype(float), None, "from 0 to 1"),
        (np.zeros(5), None, r"shape \(5,\)"),
        (np.array([{}]), None, "cannot be read as NPY"),
    ],
)
def test_bad_arrays_name_the_cause(tmp_path, array, scale, message):
    np.save(tmp_path / "frames.npy", array)
    with pytest.raises(ValueError, match=message):
        read_frames(tmp_path / "frames.npy", scale=scale)


def test_bad_folders_name_the_cause(tmp_path):
    (tmp_path / "depth").mkdir()
    with pytest.raises(ValueError, match="Its folders are depth"):
        read_frames(tmp_path)
    Image.fromarray(COLORS[0]).save(tmp_path / "1.png")
    Image.fromarray(COLORS[0, :5]).save(tmp_path / "2.png")
    with pytest.raises(ValueError, match=r"2.png is 8 × 5 colour, but 1.png is 8 × 6 colour"):
        read_frames(tmp_path)
    (tmp_path / "2.png").write_bytes((tmp_path / "1.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"2.png cannot be read as PNG"):
        read_frames(tmp_path)


CAMERA = wm.Camera(640, 480, 520.5, 521.25, 318.5, 241.75)
K = [[520.5, 0, 318.5], [0, 521.25, 241.75], [0, 0, 1]]
OPENCV = """%YAML:1.0
---
calibration_time: "Mon 3 Jun 10:04:11 2024"
image_width: 640
image_height: 480
camera_matrix: !!opencv-matrix
   rows: 3
   cols: 3
   dt: d
   data: [ 5.2050000000000000e+02, 0., 3.185e+02, 0.,
       5.2125e+02, 2.4175e+02, 0., 0., 1. ]
distortion_coefficients: !!opencv-matrix
   rows: 5
   cols: 1
   dt: d
   data: [ 0., 0., 0., 0., 0. ]
"""
ROS = """image_width: 640
image_height: 480
camera_name: head
camera_matrix: {rows: 3, cols: 3, data: [520.5, 0, 318.5, 0, 521.25, 241.75, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [0, 0, 0, 0, 0]}
projection_matrix: {rows: 3, cols: 4, data: [500, 0, 320, 0, 0, 501, 240, 0, 0, 0, 1, 0]}
"""
SAVED = {
    "opencv": OPENCV,
    "ros": ROS,
    "ros topic": f"header:\n  seq: 1\nheight: 480\nwidth: 640\nD: []\nK: {np.ravel(K).tolist()}\n---\n",
    "matrix": json.dumps({"K": K}, indent="\t"),
    "open3d": json.dumps({"width": 640, "height": 480, "intrinsic_matrix": np.ravel(K, "F").tolist()}),
    "realsense": json.dumps({"intrinsics": {"fx": 520.5, "fy": 521.25, "ppx": 318.5, "ppy": "241.75"}}),
    "text": "# K\n5.205e+02 0 318.5\n0 521.25 241.75\n\n0 0 1\n",
    "printed": str(np.array(K)),
    "csv": "Intrinsics\n520.5,0,318.5\n0,521.25,241.75\n0,0,1",
    "decimal commas": "520,5;0;318,5\n0;521,25;241,75\n0;0;1",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", SAVED)
@pytest.mark.filterwarnings("error")
def test_intrinsics_as_people_save_them(tmp_path, kind, encoding):
    (tmp_path / "camera").write_text(SAVED[kind], encoding, newline="\r\n")
    assert read_camera(tmp_path / "camera", width=640, height=480) == CAMERA


def test_coefficients_by_name_count_as_distortion_and_shares_are_not_pixels(tmp_path):
    lens = {"width": 64, "height": 48, "fx": 60, "fy": 60, "cx": 31, "cy": 23}
    (path := tmp_path / "camera.json").write_text(json.dumps(lens | {"k1": 0.5}))
    with pytest.warns(UserWarning, match=f"about {0.5 * np.hypot(33, 25) ** 3 / 60**2:.1f}"):
        read_camera(path)
    path.write_text(json.dumps(lens | {"fx": 0.9, "fy": 1.2, "cx": 0.5, "cy": 0.5}))
    with pytest.raises(ValueError, match="shares of the image"):
        read_camera(path)


def test_distortion_is_reported_in_pixels(tmp_path):
    (tmp_path / "camera.yaml").write_text(ROS.replace("[0, 0, 0, 0, 0]", "[0.1, 0, 0, 0, 0]"))
    radius = np.hypot(321.5, 241.75)
    with pytest.warns(UserWarning, match=f"about {0.1 * radius**3 / 520.8**2:.1f}"):
        assert read_camera(tmp_path / "camera.yaml") == CAMERA
    assert read_camera(tmp_path / "camera.yaml", undistorted=True) == wm.Camera(640, 480, 500, 501, 320, 240)


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (SAVED["text"], None, "give width and height"),
        (ROS, 320, "images of width 640, but the frames' width is 320"),
        ("1 2 3\n4 5 6\n7 8 9", 640, r"is \[\[fx, 0, cx\]"),
        ("500 0 320\n0 500 240", 640, "9 numbers, not 6"),
        ("fx: 500\nfy: 500\ncx: 320", 640, "cy is missing"),
        ("fx: 500\nfx: 400", 640, "fx is given twice"),
        ("fx: wide\nfy: 1\ncx: 1\ncy: 1", 640, "fx must be made of finite numbers, but is wide"),
        ("focal: 500", 640, "keys, which are focal"),
        (json.dumps({"left": {"K": K}, "right": {"K": K}}), 640, r"several cameras \(left, right\)"),
        ("fx: 1\nfy: [1", 640, "line 2 is neither JSON nor YAML"),
    ],
)
def test_bad_intrinsics_name_the_cause(tmp_path, text, size, message):
    (tmp_path / "camera.txt").write_text(text)
    with pytest.raises(ValueError, match=f"camera.txt: .*{message}"):
        read_camera(tmp_path / "camera.txt", width=size, height=480)
