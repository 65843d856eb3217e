"""Compile a sampler's functions, and run its populations on every core."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from ..._runtime.host_errors import original_errors
from ..._runtime.programs import Work, compile_cached, no_collecting
from ...batching._chunks import _pool, _workers, default_devices
from .._conditioning import Data
from ._checks import Survey, survey
from ._sampler import Sampler
from ._state import Orders, State

SLICE_SECONDS = 0.1  # a compiled call cannot be interrupted, so each is about this long


class Runner:
    """Each function is compiled when it is first called with data of some shapes."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler = sampler
        self._compiled: dict[Any, Any] = {}
        self._sweeps = 1  # in one call

    def init(self, key: np.ndarray, data: Data, orders: Orders) -> State:
        def init(data: Data, key: Array, orders: Orders) -> State:
            return self.sampler.init(jax.random.wrap_key_data(key), data, orders)

        with original_errors():
            state: State = self._program(init, data, key, orders)(data, key, orders)
        return state

    def run(
        self, keys: np.ndarray, starts: Sequence[State], data: Data, waiting: Callable[[list[State]], None]
    ) -> list[State]:
        """Carry out each state's orders. Meanwhile `waiting` is shown how far they are."""

        def run(data: Data, key: Array, state: State, most: Array) -> tuple[State, Array]:
            state = self.sampler.run(jax.random.wrap_key_data(key), state, data, most)
            return state, self.sampler.done(state)

        states, stop = list(starts), threading.Event()
        program = self._program(run, data, keys[0], states[0], np.int32(1))

        def work(index: int) -> None:
            while not stop.is_set():
                sweeps, start = self._sweeps, time.perf_counter()
                states[index], done = program(data, keys[index], states[index], np.int32(sweeps))
                if done:
                    return
                self._sweeps = int(sweeps * min(SLICE_SECONDS / (time.perf_counter() - start), 4)) or 1

        try:
            _on_threads([partial(work, index) for index in range(len(states))], lambda: waiting(states))
        finally:
            stop.set()
        return states

    def survey(self, state: State, leader: State, data: Data) -> Survey:
        def look(data: Data, state: State, leader: State) -> Survey:
            return survey(self.sampler, state, leader, data)

        with original_errors():
            found: Survey = jax.device_get(self._program(look, data, state, leader)(data, state, leader))
        return found

    def _program(self, function: Callable[..., Any], data: Data, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(data)
        key = function.__name__, tree, tuple(map(jax.typeof, leaves)), jax.enable_x64.value
        if key not in self._compiled:
            with no_collecting():
                lowered = jax.jit(function).lower(data, *args)
            (self._compiled[key],) = _on_threads(
                [partial(compile_cached, lowered, default_devices()[0], Work.ANY)]
            )
        return self._compiled[key]


def _on_threads(jobs: Sequence[Callable[[], Any]], waiting: Callable[[], None] = lambda: None) -> list[Any]:
    """The caller's thread only waits, so that Ctrl-C reaches it at once."""
    x64, pool = jax.enable_x64.value, _pool(_workers(default_devices()[:1]), os.getpid())

    def run(job: Callable[[], Any]) -> Any:
        with original_errors(), jax.enable_x64(x64):  # a thread does not inherit it
            return job()

    futures = [pool.submit(run, job) for job in jobs]
    while (status := wait(futures, SLICE_SECONDS, FIRST_EXCEPTION)).not_done:
        for future in status.done:
            future.result()
        waiting()
    return [future.result() for future in futures]
