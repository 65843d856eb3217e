"""The impulse physics as one kernel, compiled by numba. It is the same machine code for every world.

Its work is in proportion to the contacts that exist. It computes in float64, takes one sample at a time, keeps nothing
between calls and releases the GIL, so a sample's result depends on its own inputs alone.
"""

import threading
from collections.abc import Iterator

import numpy as np

from worldmodel_renderers import _numba

from ..layout import Layout
from .compiler import ALIGNMENT
from .kernel import step_batch

# Work is counted in parts times intervals. Less than this takes less time to do than to hand to another thread.
RUN = 256

Results = tuple[np.ndarray, np.ndarray, np.ndarray]


class NativeStep:
    """Steps a batch of packed samples, on one thread for each core that other callers leave free."""

    def __init__(self, layout: Layout, intervals: int) -> None:
        self._intervals, self._floor = intervals, bool(layout.floor)
        tables = [table for hull in layout.hulls for table in hull]
        lengths = np.array([len(table) for table in tables])
        ranges = np.column_stack([np.cumsum(lengths) - lengths, lengths]).reshape(-1, 6)
        columns = layout.body, layout.kind, layout.corners, ranges, layout.hull_box, layout.hull_bound
        self._parts = np.ascontiguousarray(np.column_stack(columns))
        self._hulls = _aligned(np.pad(np.concatenate(tables), ((0, 0), (0, 1))))
        self._run = max(RUN // (len(self._parts) * intervals), 1)
        self._spare_memory: list[tuple[np.ndarray, int]] = []
        self._compiling = prepare()

    def __call__(self, given: np.ndarray, out: Results) -> None:
        self._compiling.join()
        count = len(out[0])
        given = np.broadcast_to(given, (count, given.shape[1]))
        _numba.in_parallel(
            lambda runs: self._step(runs, given, out), count, least=self._run, longest=16 * self._run
        )

    def _step(self, runs: Iterator[slice], given: np.ndarray, out: Results) -> None:
        try:
            memory, room = self._spare_memory.pop()
        except IndexError:
            memory, room = np.empty(0, np.uint8), 8 * len(self._parts)
        for run in runs:
            samples, touched, on_floor = given[run].astype(np.float64, order="C"), out[1][run], out[2][run]
            motion = np.empty(out[0][run].shape)
            while True:
                touched.fill(False)
                on_floor.fill(False)
                arrays = self._parts, self._hulls, samples, motion, touched, on_floor, memory
                done, needed = step_batch(*arrays, room, self._intervals, self._floor)
                if done == len(samples):
                    break
                if needed > len(memory):
                    memory = np.empty(needed + ALIGNMENT, np.uint8)
                else:
                    room *= 2
            with np.errstate(over="ignore"):  # a sample that diverged may not fit in float32
                out[0][run] = motion
        self._spare_memory.append((memory, room))


def prepare() -> threading.Thread:
    """Compile the kernel, if need be, while the caller does other things. Join the thread before calling it."""
    return _numba.prepare(
        step_batch,
        f"from {__name__}.kernel import *; step_batch.compile(SIGNATURE)",
        "worldmodel: compiling the physics kernel. This happens once, and takes under a minute.",
    )


def _aligned(array: np.ndarray) -> np.ndarray:
    memory = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % ALIGNMENT :][: array.nbytes].view(array.dtype).reshape(array.shape)
    aligned[:] = array
    return aligned
