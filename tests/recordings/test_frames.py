import numpy as np
import pytest
from PIL import Image

from worldmodel.recordings import read_frames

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
