import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._runtime import cache, programs
from worldmodel._runtime.cache import Cache

CACHE = Cache("things")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(programs, "WORTH_KEEPING", 0)
    return tmp_path


def shifted(by, factor=2.0):
    """A new host function each time, so that only the disk can hold its program. `by` is known only to the host."""
    host = wm.host_function(lambda x: x + np.float32(by), jax.ShapeDtypeStruct((), np.float32))
    return wm.batching.vmap(lambda x: factor * host(x))(np.arange(4, dtype=np.float32)).tolist()


def files():
    return {path.name: path.stat().st_ino for path in programs.PROGRAMS.folder.iterdir()}


def test_this_jaxlib_takes_the_options_for_every_kind_of_work(monkeypatch):
    monkeypatch.setattr(programs, "_level_is_chosen", lambda: False)  # as it is outside this suite
    rows = np.arange(4, dtype=np.float32)
    for work in programs.Work:
        program = programs.compiled(jax.jit(lambda x: 2 * x + 1), [rows], work=work)
        assert program(rows).tolist() == [1, 3, 5, 7]


def test_a_stored_program_calls_the_host_function_of_today():
    assert shifted(1) == [2, 4, 6, 8]
    stored = files()
    assert len(stored) == 1
    assert shifted(10) == [20, 22, 24, 26]
    assert files() == stored  # compiling would have written a new file
    assert shifted(10, factor=3.0) == [30, 33, 36, 39]
    assert len(files()) == 2


def test_processes_share_a_samplers_programs_whatever_their_hash_seeds():
    program = """
import jax, numpy as np, numpyro, numpyro.distributions as dist, worldmodel as wm
from worldmodel._runtime import programs
programs.WORTH_KEEPING = 0
jax.config.update("jax_disable_most_optimizations", True)
def step(carry, t):
    numpyro.sample("y", dist.Normal(carry[0], 1))
    return carry[0] + 1, carry[1] + 1, ~carry[2]
def episode():
    wm.rollout(step, (numpyro.sample("x", dist.Normal()), np.int32(0), np.bool_(True)), 2)
wm.infer(episode, {"y": np.zeros(2)}, wm.SMC(16, moves=0), key=jax.random.key(0))
"""
    stored = []
    for seed in "12":
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
        stored.append(files())
    assert stored[0] == stored[1] != {}


def test_a_damaged_program_is_compiled_again():
    shifted(1)
    (path,) = programs.PROGRAMS.folder.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert shifted(1) == [2, 4, 6, 8]
    assert path.stat().st_size > len(whole) - 50


def test_another_processor_has_programs_of_its_own(monkeypatch):
    shifted(1)
    monkeypatch.setattr(programs, "_processor", lambda: "another")
    shifted(1)
    assert len(files()) == 2


def test_it_can_be_off_or_impossible(home, monkeypatch):
    monkeypatch.setenv("WORLDMODEL_CACHE", "0")
    assert shifted(1) == [2, 4, 6, 8]
    assert not list(home.iterdir())
    monkeypatch.delenv("WORLDMODEL_CACHE")
    (home / "worldmodel").write_text("a file in the folder's place")
    assert shifted(1) == [2, 4, 6, 8]


def test_readers_see_a_whole_entry_while_others_write_it():
    entries = [bytes([value]) * 200_000 for value in range(8)]

    def write_and_read(entry):
        CACHE.put(b"one", entry)
        return CACHE.get(b"one")

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, entries * 10)) <= set(entries)
    assert len(list(CACHE.folder.iterdir())) == 1


def test_the_entry_unused_for_longest_is_dropped(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2500)
    for key in (b"used", b"unused"):
        CACHE.put(key, bytes(1000))
    for path in CACHE.folder.iterdir():
        os.utime(path, (0, 0))
    CACHE.get(b"used")
    CACHE.put(b"new", bytes(1000))
    assert [CACHE.get(key) is not None for key in (b"used", b"unused", b"new")] == [True, False, True]
