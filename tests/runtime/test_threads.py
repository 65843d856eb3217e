"""How the native kernels share a batch between cores."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from worldmodel._runtime import threads
from worldmodel_renderers import _numba


@pytest.fixture(autouse=True)
def _two_cores(monkeypatch):
    monkeypatch.setattr(_numba, "cores", lambda: 2)


def slices_of(count, **options):
    found = []
    _numba.in_parallel(found.extend, count, **options)
    return found


@pytest.mark.parametrize("count", [0, 1, 7, 64, 1001])
@pytest.mark.parametrize("longest", [None, 3])
def test_every_item_is_handed_out_once(count, longest):
    parts = [np.arange(count)[part] for part in slices_of(count, least=4, longest=longest)]
    assert sorted(item for part in parts for item in part) == list(range(count))
    assert all(0 < len(part) <= (longest or count) for part in parts)


def test_a_batch_is_split_only_if_that_pays_and_a_core_is_free():
    assert len(slices_of(64, least=32)) == 8
    assert len(slices_of(63, least=32)) == len(slices_of(64, least=32, threads=1)) == 1

    def while_another_thread_works(_):
        assert len(pool.submit(slices_of, 64, least=32).result()) == 1

    with ThreadPoolExecutor(1) as pool:
        _numba.in_parallel(while_another_thread_works, 1, least=1)


def test_a_batch_is_not_split_while_a_program_runs_on_each_core():
    both = threading.Barrier(2)

    def program(turn):
        both.wait()
        found = slices_of(64, least=32) if turn == 0 else []
        both.wait()
        return len(found)

    assert list(threads.map_in_order(program, range(2), workers=2)) == [1, 0]


def test_an_error_on_another_thread_reaches_the_caller():
    both, caller = threading.Barrier(2), threading.get_ident()

    def work(_):
        both.wait()
        if threading.get_ident() != caller:
            raise OSError("from the helper")

    with pytest.raises(OSError, match="from the helper"):
        _numba.in_parallel(work, 64, least=1)
