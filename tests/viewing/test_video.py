import sys

import cv2
import numpy as np
import pytest
from PIL import Image, ImageSequence

import worldmodel as wm


def decoded(path):
    """By OpenCV, which has a decoder of its own."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (read := capture.read())[0]:
        frames.append(read[1][..., ::-1])
    return np.array(frames), capture.get(cv2.CAP_PROP_FPS)


def moving_square(height, width, frames=7):
    rows, columns = np.mgrid[:height, :width]
    video = np.tile(np.stack([40 + 2 * rows, 200 - 2 * columns, 90 + 0 * rows], axis=-1), (frames, 1, 1, 1))
    for t in range(frames):
        video[t, 8:24, 4 * t : 4 * t + 16] = 220, 60, 30
    return video.astype(np.uint8)


@pytest.mark.parametrize("size", [(48, 64), (47, 63), (48, 63), (1, 1)])
@pytest.mark.parametrize("given", [np.asarray, lambda video: video / 255, list, iter, np.int32])
def test_an_mp4_decodes_to_its_frames(size, given, tmp_path):
    video = moving_square(*size)
    wm.save_video(given(video), tmp_path / "new/a.mp4", fps=12.5)
    frames, fps = decoded(tmp_path / "new/a.mp4")
    assert (frames.shape, fps) == (video.shape, 12.5)
    assert np.abs(frames - video.astype(int)).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.parametrize("shape", [(5, 16, 16), (5, 17, 31), (1, 2, 2)])
def test_a_lossless_mp4_decodes_to_the_same_bytes(shape, tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    wm.save_video(noise, tmp_path / "a.MP4", lossless=True)
    np.testing.assert_array_equal(decoded(tmp_path / "a.MP4")[0], noise)


@pytest.mark.parametrize("units", [np.float32, lambda depth: np.uint16(1000 * np.nan_to_num(depth))])
def test_depth_has_one_scale_with_near_light_and_missing_black(units, tmp_path):
    depth = np.array([1.0, 2, 3])[:, None, None] * np.ones((3, 9, 11))
    depth[:, 0, 0], depth[:, 0, 1] = 0, np.nan
    wm.save_video(units(depth), tmp_path / "a.mp4", lossless=True)
    frames, _ = decoded(tmp_path / "a.mp4")
    assert frames[:, 5, 5].tolist() == [[255] * 3, [152] * 3, [50] * 3]
    assert not frames[:, 0, :2].any()


def test_grey_flags_and_labels(tmp_path):
    def colors(row):
        wm.save_video(np.tile(row, (1, 2, 2)), tmp_path / "a.mp4", lossless=True)
        return decoded(tmp_path / "a.mp4")[0][0, 0, :2].tolist()

    assert colors(np.uint8([7, 200])) == [[7] * 3, [200] * 3]
    assert colors([False, True]) == [[0] * 3, [255] * 3]
    assert colors([-1, 0]) == [[0] * 3, [229, 158, 0]]


@pytest.mark.parametrize("count", [1, 6])
def test_a_gif_keeps_few_colours_and_the_rate_without_any_extra(count, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    video = moving_square(31, 45, count) // 32 * 32
    wm.save_video(video, tmp_path / "a.gif", fps=30)
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [
            (np.array(each.convert("RGB")), each.info["duration"]) for each in ImageSequence.Iterator(gif)
        ]
    np.testing.assert_array_equal([image for image, _ in frames], video)
    assert sum(duration for _, duration in frames) == pytest.approx(1000 * count / 30, abs=5)
    with pytest.raises(ImportError, match=r"worldmodel\[video\]"):
        wm.save_video(video, tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"path": "a.avi"}, "must end in .mp4 or .gif"),
        ({"fps": 0}, "fps for a.mp4 must be a number"),
        ({"path": "a.gif", "fps": 60}, "from 0.01 to 50"),
        ({"path": "a.gif", "lossless": True}, "cannot be lossless"),
        ({"frames": []}, "must hold some images"),
        ({"frames": np.zeros((2, 5, 8, 8))}, "of one episode"),
        ({"frames": np.zeros((8, 8, 3))}, "one colour image"),
        ({"frames": [np.zeros((8, 8)), np.zeros((8, 9))]}, "the same shape"),
        ({"frames": {"depth": np.zeros((2, 8, 8))}}, "not a dict"),
        ({"frames": np.full((2, 8, 8, 3), 255.0)}, "divide by 255"),
        ({"frames": np.full((2, 8, 8, 3), 256)}, "from 0 to 255"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_old_file(changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_text("old")
    with pytest.raises((TypeError, ValueError), match=message):
        wm.save_video(**({"frames": np.zeros((2, 8, 8)), "path": "a.mp4"} | changes))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
