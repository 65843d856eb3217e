"""Compile a sampler's functions, and run its populations on every core."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  (loads the BLAS that jax calls, so that its threads can be limited)
from jaxtyping import Array
from threadpoolctl import ThreadpoolController

from ..._runtime.host_errors import original_errors
from ..._runtime.programs import Key, compiled, signature
from ..._runtime.threads import run_all
from .._conditioning import Data
from ._checks import Statistics, statistics
from ._guides import Guide, Search, Sight, look, searched
from ._sampler import Sampler
from ._state import State, Task

SLICE_SECONDS = 0.1  # a compiled call cannot be interrupted, so each is about this long

_thread_pools = cache(ThreadpoolController)


class Runner:
    """Each function is compiled when it is first called with data of some shapes.

    The programs take seconds to trace, so they are cached by the model's trace and by `key`, which stands for the rest
    of the sampler.
    """

    def __init__(self, sampler: Sampler, key: Key) -> None:
        self.sampler, self.key = sampler, key
        self._sweeps = 1  # in one call

    def init(self, key: np.ndarray, data: Data, task: Task) -> State:
        def init(data: Data, key: Array, task: Task) -> State:
            return self.sampler.init(jax.random.wrap_key_data(key), data, task)

        with original_errors():
            state: State = self._program(init, data, key, task)(data, key, task)
        return state

    def run(
        self, keys: np.ndarray, starts: Sequence[State], data: Data, waiting: Callable[[list[State]], None]
    ) -> list[State]:
        """Do each state's task. Meanwhile `waiting` is shown how far they are."""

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
            _on_every_core([partial(work, index) for index in range(len(states))], lambda: waiting(states))
        finally:
            stop.set()
        return states

    def dart(
        self,
        keys: np.ndarray,
        starts: Sequence[State],
        archive: np.ndarray,
        blocks: Sequence[np.ndarray],
        data: Data,
    ) -> list[State]:
        """Give each state one sweep of jumps for each block."""

        def dart(data: Data, key: Array, state: State, archive: Array, block: Array) -> State:
            key = jax.random.fold_in(jax.random.wrap_key_data(key), state.counts.replays)
            return self.sampler.dart(key, state, archive, block, data)

        states = list(starts)
        program = self._program(dart, data, keys[0], states[0], archive, blocks[0])

        def work(index: int, block: np.ndarray) -> None:
            states[index] = jax.block_until_ready(program(data, keys[index], states[index], archive, block))

        for block in blocks:
            _on_every_core([partial(work, index, block) for index in range(len(states))], lambda: None)
        return states

    def statistics(self, state: State, leader: State, data: Data) -> Statistics:
        def statistics_of(data: Data, state: State, leader: State) -> Statistics:
            return statistics(self.sampler, state, leader, data)

        with original_errors():
            found: Statistics = jax.device_get(
                self._program(statistics_of, data, state, leader)(data, state, leader)
            )
        return found

    def guides(
        self, search: Search, rng: np.random.Generator, state: State | None, data: Data, time: int
    ) -> dict[str, Guide]:
        """For the poses of step `time - 1`, after `state`. With no state, for the static ones too."""
        target = self.sampler.target

        def drawn() -> list[Any]:
            calls: list[Any] = []
            jax.eval_shape(
                lambda data: calls.extend(look(target, data, jax.random.key(0), jnp.array(1), None)[1]), data
            )
            return calls

        sights = self.look(rng.integers(2**32, size=2, dtype=np.uint32), state, data, time)
        calls = target.structure.cached("drawn", target.space.window > 0, build=drawn)
        found = (
            searched(search, sight, call, rng) for sight, call in zip(sights, calls, strict=True) if sight
        )
        return {name: guide for guides in found for name, guide in guides.items()}

    def look(self, key: np.ndarray, state: State | None, data: Data, time: int) -> list[Sight | None]:
        def look_at(data: Data, key: Array, time: Array, particles: Any) -> Any:
            return look(self.sampler.target, data, jax.random.wrap_key_data(key), time, particles)[0]

        args = key, np.int32(time), state and state.particles
        with original_errors():
            sights: list[Sight | None] = jax.device_get(
                self._program(look_at, data, *args, variant=state is None)(data, *args)
            )
        return sights

    def _program(self, function: Callable[..., Any], data: Data, *args: Any, variant: bool = False) -> Any:
        name = *self.key, function.__name__, variant, signature(data)
        return self.sampler.target.structure.cached(
            *name, build=lambda: compiled(jax.jit(function), (data, *args))
        )


def _on_every_core(jobs: Sequence[Callable[[], None]], waiting: Callable[[], None]) -> None:
    """On matrices this small, BLAS's own threads would only spin, and take half the time."""
    with _thread_pools().limit(limits=1, user_api="blas"):
        run_all(jobs, waiting)
