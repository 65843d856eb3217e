import json
import warnings

import cv2
import numpy as np
import pytest

import worldmodel as wm
from worldmodel.recordings import read_camera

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
KALIBR = """cam0:
  camera_model: pinhole
  intrinsics: [520.5, 521.25, 318.5, 241.75]
  distortion_model: radtan
  distortion_coeffs: [0, 0, 0, 0]
  resolution: [640, 480]
"""
SAVED = {
    "kalibr": KALIBR,
    "bop scene": json.dumps(
        {str(image): {"cam_K": np.ravel(K).tolist(), "depth_scale": 1} for image in (0, 1)}
    ),
    "open3d view": json.dumps(
        {"extrinsic": [0] * 16, "intrinsic": {"intrinsic_matrix": np.ravel(K, "F").tolist()}}
    ),
    "ros binned region": "width: 2000\nheight: 1500\nk: [1041, 0, 737, 0, 1042.5, 533.5, 0, 0, 1]\n"
    "binning_x: 2\nbinning_y: 2\nroi: {x_offset: 100, y_offset: 50, width: 1280, height: 960}",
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("kind", SAVED)
@pytest.mark.filterwarnings("error")
def test_intrinsics_as_people_save_them(tmp_path, kind, encoding):
    (tmp_path / "camera").write_text(SAVED[kind], encoding, newline="\r\n")
    assert read_camera(tmp_path / "camera", width=640, height=480) == CAMERA


@pytest.mark.parametrize("suffix", ["yaml", "xml", "json"])
@pytest.mark.parametrize("fisheye", [0, 1])
def test_what_opencv_writes(tmp_path, suffix, fisheye):
    path, coefficients = (
        tmp_path / f"camera.{suffix}",
        np.array([0.1, -0.02, 0.003, 0.001, 0.01][: 5 - fisheye]),
    )
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("calibration_time", "Mon 3 Jun 10:04:11 2024")
    storage.writeComment("flags: +fix_principal_point")
    values = {"image_width": 640, "image_height": 480, "fisheye_model": fisheye, "camera_matrix": np.array(K)}
    for key, value in (values | {"distortion_coefficients": coefficients[:, None]}).items():
        storage.write(key, value)
    storage.release()

    corners = np.array([[[u, v, 1.0]] for u in (0, 639) for v in (0, 479)])
    rays, at_origin = corners @ np.linalg.inv(K).T, (np.zeros(3), np.zeros(3))
    landed, _ = (cv2.fisheye if fisheye else cv2).projectPoints(rays, *at_origin, np.array(K), coefficients)
    with pytest.warns(
        UserWarning, match=f"about {np.linalg.norm(landed - corners[..., :2], axis=-1).max():.1f}"
    ):
        assert read_camera(path) == CAMERA


def test_one_of_several_cameras_is_chosen_by_name(tmp_path):
    (path := tmp_path / "camchain.yaml").write_text(
        KALIBR.replace("520.5", "400") + KALIBR.replace("cam0", "cam1")
    )
    assert read_camera(path, camera_name="cam1") == CAMERA
    with pytest.raises(ValueError, match="The choices are cam0, cam1"):
        read_camera(path, camera_name="left")


def test_coefficients_are_taken_by_name_in_any_order(tmp_path):
    def warning(distortion):
        (path := tmp_path / "camera.json").write_text(json.dumps({"K": K, "distortion": distortion}))
        with warnings.catch_warnings(record=True, action="always") as caught:
            read_camera(path, width=640, height=480)
        return str(caught[0].message)

    assert warning({"k1": 0.1, "k2": 0.2, "k3": 0.3, "p1": 0.01, "p2": 0.02}) == warning(
        [0.1, 0.2, 0.01, 0.02, 0.3]
    )


def test_skew_is_named(tmp_path):
    (tmp_path / "K.txt").write_text("600 12 320\n0 600 240\n0 0 1")
    with pytest.warns(UserWarning, match=f"has skew, .* about {12 * 240 / 600:.1f}"):
        read_camera(tmp_path / "K.txt", width=640, height=480)


def test_coefficients_by_name_count_as_distortion_and_fractions_are_not_pixels(tmp_path):
    lens = {"width": 64, "height": 48, "fx": 60, "fy": 60, "cx": 31, "cy": 23}
    (path := tmp_path / "camera.json").write_text(json.dumps(lens | {"k1": 0.5}))
    with pytest.warns(UserWarning, match=f"about {0.5 * np.hypot(32, 24) ** 3 / 60**2:.1f}"):
        read_camera(path)
    path.write_text(json.dumps(lens | {"fx": 0.9, "fy": 1.2, "cx": 0.5, "cy": 0.5}))
    with pytest.raises(ValueError, match="fractions of the image"):
        read_camera(path)


def test_distortion_is_reported_in_pixels(tmp_path):
    (tmp_path / "camera.yaml").write_text(ROS.replace("[0, 0, 0, 0, 0]", "[0.1, 0, 0, 0, 0]"))
    radius = np.hypot(320.5, 241.75)
    with pytest.warns(UserWarning, match=f"about {0.1 * radius**3 / 520.8**2:.1f}"):
        assert read_camera(tmp_path / "camera.yaml") == CAMERA
    assert read_camera(tmp_path / "camera.yaml", undistorted=True) == wm.Camera(640, 480, 500, 501, 320, 240)


@pytest.mark.parametrize(
    ("text", "size", "message"),
    [
        (SAVED["text"], None, "give width and height"),
        (ROS, 320, "images of width 640, but the frames' width is 320"),
        ("1 2 3\n4 5 6\n7 8 9", 640, r"is \[\[fx, skew, cx\]"),
        ("500 0 320\n0 500 240", 640, "9 numbers, not 6"),
        ("n/a,0,320\n0,500,240\n0,0,1", 640, "line 1 is not a row of numbers"),
        ("fx: 500\nfy: 500\ncx: 320", 640, "cy is missing"),
        ("fx: 500\nfx: 400", 640, "'fx' is given twice"),
        ("fx: wide\nfy: 1\ncx: 1\ncy: 1", 640, "fx must be made of finite numbers, but is wide"),
        ("focal: 500", 640, "keys, which are focal"),
        (json.dumps({"left": {"K": K}, "right": {"fx": 1}}), 640, r"several cameras \(left, right\)"),
        ("fx: 1\nfy: [1", 640, "line 2 cannot be read as JSON or YAML"),
        ("<opencv_storage><fx>1</fy>", 640, "as XML: mismatched tag: line 1"),
        (KALIBR.replace("pinhole", "omni"), 640, "only pinhole"),
        ("K: [0, 0, 0, 0, 0, 0, 0, 0, 0]", 640, "never calibrated"),
    ],
)
def test_bad_intrinsics_name_the_cause(tmp_path, text, size, message):
    (tmp_path / "camera.txt").write_text(text)
    with pytest.raises(ValueError, match=f"camera.txt: .*{message}"):
        read_camera(tmp_path / "camera.txt", width=size, height=480)
