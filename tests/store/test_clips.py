"""Frames and clips, by themselves and through other libraries' loaders."""

import importlib.util
import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import worldmodel as wm

EPISODES, STEPS = 10, 11
NUMBERS = np.arange(EPISODES * STEPS).reshape(EPISODES, STEPS)
RECORDS = {
    "diverged": np.zeros(EPISODES, bool),
    "number": NUMBERS,
    "depth": np.random.default_rng(0).normal(2, 0.01, (EPISODES, STEPS, 90, 90)).astype(np.float32),
    "labels": NUMBERS[..., None].repeat(9000, axis=-1).astype(np.int32),
    "poses": np.random.default_rng(1).random((EPISODES, STEPS, 7)),  # as many bodies as steps
    "friction": np.linspace(0, 1, EPISODES),
    "pair": np.zeros((EPISODES, 2)),
}


@pytest.fixture(scope="module")
def folder(write, tmp_path_factory):
    return write(tmp_path_factory.mktemp("clips"), RECORDS)


@pytest.mark.parametrize("version", [2, 3])
def test_every_clip_is_that_slice_of_its_episode(version, write, tmp_path):
    episodes = wm.store.open(write(tmp_path, RECORDS, version))
    for length, stride in [(None, 1), (1, 1), (3, 2), (6, 1), (11, 4)]:
        keys, whole = ["depth", "labels", "number"], ["poses", "friction"]
        if length is None:
            clips = episodes.frames(keys, whole=whole)
        else:
            clips = episodes.clips(keys, length, stride=stride, whole=whole)
        starts = [(e, t) for e in range(EPISODES) for t in range(0, STEPS - (length or 1) + 1, stride)]
        assert list(map(clips.locate, range(len(clips)))) == starts
        for clip, (episode, start) in zip(clips[-12:], starts[-12:], strict=True):
            steps = slice(start, start + length) if length else start
            expected = {key: RECORDS[key][episode, steps] for key in keys}
            expected |= {key: RECORDS[key][episode] for key in whole}
            assert list(clip) == list(expected)
            for key, value in expected.items():
                np.testing.assert_array_equal(clip[key], value, strict=True)


def test_a_scene_keeps_its_constants_even_if_they_are_as_long_as_the_episode(write, tmp_path):
    ball = {"position": np.arange(9.0).reshape(1, 3, 3), "color": np.array([[1, 0.5, 0]]), "mass": np.ones(1)}
    episodes = wm.store.open(write(tmp_path, {"diverged": np.zeros(1, bool), "scene": {"ball": ball}}))
    found = {key: value.tolist() for key, value in episodes.frames("scene")[1]["scene"]["ball"].items()}
    assert found == {"position": [3, 4, 5], "color": [1, 0.5, 0], "mass": 1}


def test_a_pass_has_every_frame_once_and_mixes_episodes_and_steps(folder):
    frames = wm.store.open(folder).frames("number")

    def order(seed):
        return np.concatenate([batch["number"] for batch in frames.batches(32, seed=seed)]).tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == order(None) == list(range(EPISODES * STEPS))
    episodes, steps = np.divmod([order(seed)[:EPISODES] for seed in range(20)], STEPS)
    assert all(len(set(batch)) == EPISODES for batch in episodes)
    assert np.mean([len(set(batch)) for batch in steps]) > 6  # 6.8 if they are independent


def test_a_frame_takes_the_same_memory_from_an_episode_of_any_length(write, tmp_path):
    peaks, frame = [], np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for steps in (10, 1000):
        video = np.broadcast_to(frame, (1, steps, 64, 64, 3))
        frames = wm.store.open(write(tmp_path, {"diverged": np.zeros(1, bool), "rgb": video})).frames("rgb")
        np.testing.assert_array_equal(frames[0]["rgb"], frame)
        tracemalloc.start()
        frames[-1]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0] < 500_000


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        (["dept"], {}, "Did you mean 'depth'"),
        ([], {"whole": "friction"}, "keys must name an entry that has time"),
        (["depth", "friction"], {}, "/friction is one number.*name it in `whole`"),
        (["depth", "pair"], {}, "/depth has 11 steps, but /pair has 2"),
        (["depth"], {"whole": ["depth"]}, "'depth' is in both"),
        (["depth"], {"length": 12}, "cannot have 12 steps, since an episode has 11"),
        (["depth"], {"length": 0}, "length must be a whole number"),
        (["depth"], {"stride": 1.5}, "stride must be a whole number"),
    ],
)
def test_a_mistake_is_named(folder, keys, options, words):
    with pytest.raises(ValueError, match=words):
        wm.store.open(folder).clips(keys, **{"length": 2} | options)


TORCH = """
from torch.utils.data import DataLoader
for context, workers in (("fork", 2), ("spawn", 1)):
    check(DataLoader(clips, 16, shuffle=True, num_workers=workers, multiprocessing_context=context))
assert "jax" not in sys.modules
"""

GRAIN = """
import grain
from absl import flags
flags.FLAGS.mark_as_parsed()
batches = grain.MapDataset.source(clips).shuffle(seed=0).batch(16).to_iter_dataset()
check(batches)
check(batches.mp_prefetch(grain.MultiprocessingOptions(num_workers=1)))
"""

TRAINING = """
import sys
import numpy as np
import worldmodel as wm

clips = wm.store.open(sys.argv[1]).clips(["labels", "number"], 2, whole=["friction"])
clips[0]  # the workers inherit what it has learnt of the files

def check(batches):
    starts = []
    for batch in batches:
        labels, number, friction = (np.asarray(batch[key]) for key in ("labels", "number", "friction"))
        assert labels.shape[1:] == (2, 9000) and (labels == number[..., None]).all()
        assert np.allclose(friction, number[:, 0] // 11 / 9)
        starts += number[:, 0].tolist()
    assert starts != sorted(starts) == [number for number in range(110) if number % 11 < 10]
"""


@pytest.mark.parametrize(("package", "loading"), [("torch", TORCH), ("grain", GRAIN)], ids=["torch", "grain"])
def test_a_loader_with_worker_processes_gets_every_clip_once(package, loading, folder):
    """In a process of its own, since one that has run JAX must not fork."""
    if importlib.util.find_spec(package) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"pip install {package}")
    done = subprocess.run([sys.executable, "-c", TRAINING + loading, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "not writable" not in done.stderr
