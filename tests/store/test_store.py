"""Shards that are written from known arrays, with no simulation."""

import json
import pickle
import zlib

import h5py
import jax
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._runtime.files import AtomicFile
from worldmodel.store._manifest import Manifest, shard_path
from worldmodel.store._shard import write_shard

RECORDS = {
    "diverged": np.arange(20) == 5,
    "poses": np.random.default_rng(0).random((20, 2, 7), np.float32),
    "a/b %2F": {".": (np.arange(20), None), "": [np.zeros((20, 0))]},
}


def rows(index):
    return jax.tree.map(lambda array: array[index], RECORDS)


@pytest.fixture
def folder(tmp_path):
    manifest = Manifest(episodes=20, shard_size=8, chunk_size=4, seed=0, config={}, files={}, versions={})
    (tmp_path / "manifest.json").write_text(json.dumps(manifest.to_json()))
    for shard in range(manifest.shards):
        episodes = manifest.episodes_in(shard)
        with AtomicFile(shard_path(tmp_path, shard)) as new:
            write_shard(new, episodes, rows(0), [rows(slice(start, start + 4)) for start in episodes[::4]])
            new.commit()
    return tmp_path


def test_batches_serve_a_training_loop(folder):
    whole = RECORDS["poses"]
    poses = pickle.loads(pickle.dumps(wm.store.open(folder, keys=["poses"])))  # as a data loader would
    assert list(poses[0]) == ["poses"]
    np.testing.assert_array_equal(poses.batch([19, 3, 3, -12])["poses"], whole[[19, 3, 3, 8]])
    mask = np.arange(20) % 7 == 2
    for given in (mask, mask.tolist(), jax.numpy.asarray(mask)):
        np.testing.assert_array_equal(poses.batch(given)["poses"], whole[mask])
    jax.tree.map(np.testing.assert_array_equal, next(wm.store.open(folder).batches(20)), RECORDS)

    def order(seed):
        batches = [batch["poses"] for batch in poses.batches(6, seed=seed)]
        assert [len(batch) for batch in batches] == [6, 6, 6, 2]
        return [whole.tolist().index(row) for row in np.concatenate(batches).tolist()]

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == order(None) == list(range(20))
    with pytest.raises(ValueError, match=r"no 'pose'\. Did you mean 'poses'"):
        wm.store.open(folder, keys=["pose"])[0]


def test_a_shard_is_plain_hdf5_and_can_be_read_while_h5py_has_it_open(folder):
    with h5py.File(folder / "episodes-000001.h5") as file:
        np.testing.assert_array_equal(file["poses"], RECORDS["poses"][8:16])
        assert zlib.crc32(RECORDS["poses"][9], 9) in file["%checksums"][1]
        np.testing.assert_array_equal(wm.store.open(folder)[9]["poses"], RECORDS["poses"][9])


def test_damage_and_newer_formats_are_named(folder):
    stored = wm.store.open(folder)
    first, second, third = sorted(folder.glob("*.h5"))
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes().replace(stored[9]["poses"].tobytes(), bytes(56)))
    with h5py.File(third, "a") as file:
        file["elsewhere"] = h5py.ExternalLink(first, "/")
    for index, message in ((0, "000000.h5 is damaged"), (9, "000001.h5 is damaged"), (16, "link")):
        with pytest.raises(ValueError, match=message):
            stored[index]
    (folder / "manifest.json").write_text(json.dumps(stored.manifest | {"format_version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*upgrade"):
        wm.store.open(folder)
