"""Shards that are written from known arrays, with no simulation."""

import json
import pickle
import zlib

import h5py
import jax
import numpy as np
import pytest

import worldmodel as wm
from worldmodel.store._compression import Encoder
from worldmodel.store._manifest import Manifest
from worldmodel.store._shard import find_damage

random = np.random.default_rng(0)
RECORDS = {
    "diverged": np.arange(20) == 5,
    "poses": random.random((20, 2, 7), np.float32),
    "a/b %2F": {".": (np.arange(20), None), "": [np.zeros((20, 0))]},
    "noisy": random.normal(2, 0.01, (20, 11, 64, 64)).astype(np.float32),
    "still": random.random((20, 1, 64, 64), np.float32).repeat(11, axis=1),
}


@pytest.fixture
def folder(write, tmp_path):
    return write(tmp_path, RECORDS)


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
        for name, most in (("noisy", 0.75), ("still", 0.2)):
            np.testing.assert_array_equal(file[name], RECORDS[name][8:16])
            assert (file[name].compression, file[name].shuffle) == ("gzip", True)
            assert file[name].id.get_storage_size() < most * file[name].nbytes
        offset, size, mask, checksum = file["%index"][1, 0].tolist()
        stored = (folder / "episodes-000001.h5").read_bytes()[offset : offset + size]
        assert (mask, stored) == file["noisy"].id.read_direct_chunk((1, 0, 0, 0))
        assert checksum == zlib.crc32(stored, zlib.crc32(np.array([0, mask], "<u4"), 9))
        np.testing.assert_array_equal(wm.store.open(folder)[9]["poses"], RECORDS["poses"][9])


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", "i4", "f4", "f8", "c8", "c16"])
def test_any_bits_of_any_shape_come_back_through_both_readers(dtype, write, tmp_path):
    records, random = {"diverged": np.zeros(2, bool)}, np.random.default_rng(1)
    for shape in [(4099,), (37, 1001), (1, 140_000), (3, 2, 1, 700)]:
        bits = random.integers(0, 2 if dtype == "?" else 256, (2, *shape, np.dtype(dtype).itemsize), np.uint8)
        records[f"random {shape}"] = bits.view(dtype)[..., 0]  # with NaNs of every kind
        records[f"few values {shape}"] = (bits & 1).view(dtype)[..., 0]
    stored = wm.store.open(write(tmp_path, records)).batch([0, 1])
    with h5py.File(tmp_path / "episodes-000000.h5") as file:
        for name, expected in records.items():
            for found in (stored[name], file[name][...]):
                assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
                assert found.tobytes() == expected.tobytes()


def test_a_chunk_has_the_same_bytes_wherever_the_compressor_is_in_memory(monkeypatch):
    """ISA-L by itself gives about three other streams in this many tries."""
    monkeypatch.setattr("worldmodel.store._compression.LEVEL", 1)  # whose smaller hash table shows it sooner
    data, streams, spacers = np.random.default_rng(0).integers(0, 2, 1200, np.uint8), set(), []
    for _ in range(20_000):
        spacers.append(np.empty(100_000, np.uint8))
        streams.add(Encoder(1200, None)(data)[0].data)
    assert [zlib.decompress(stream) for stream in streams] == [data.tobytes()]


def test_a_changed_byte_in_a_chunk_or_an_index_is_found(write, tmp_path):
    records = {"diverged": np.zeros(2, bool), "ramp": np.arange(2 * 9 * 4096).reshape(2, 9, -1) // 5000}
    stored, manifest = wm.store.open(write(tmp_path, records)), Manifest.read(tmp_path)
    path = tmp_path / "episodes-000000.h5"
    whole = path.read_bytes()
    np.testing.assert_array_equal(stored[0]["ramp"], records["ramp"][0])
    with h5py.File(path) as file:
        index, chunk = file["%index"].id.get_offset(), file["ramp"].id.get_chunk_info(0).byte_offset
    hdf5_index = whole.index(b"FADB") + 16  # which only other programs read
    for place in [*range(index, index + 20), chunk, chunk + 40, hdf5_index]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x81]) + whole[place + 1 :])
        assert "is damaged" in find_damage(tmp_path, manifest, 0, thorough=True)
        if place != hdf5_index:
            with pytest.raises(ValueError, match="/ramp"):
                stored[0]
        np.testing.assert_array_equal(stored[1]["ramp"], records["ramp"][1])


def test_damage_and_newer_formats_are_named(folder):
    stored = wm.store.open(folder)
    first, second, third = sorted(folder.glob("*.h5"))
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes().replace(RECORDS["poses"][9].tobytes(), bytes(56)))
    with h5py.File(third, "a") as file:
        file["elsewhere"] = h5py.ExternalLink(first, "/")
    for index, message in ((0, "000000.h5 is damaged"), (9, "000001.h5 is damaged"), (16, "link")):
        with pytest.raises(ValueError, match=message):
            stored[index]
    (folder / "manifest.json").write_text(json.dumps(stored.manifest | {"format_version": 4}))
    with pytest.raises(ValueError, match=r"format version 4.*upgrade"):
        wm.store.open(folder)
