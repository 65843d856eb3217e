"""The program cache: in memory by the fingerprint of a trace, and on disk by the lowered module.

JAX's own disk cache is a global setting, and in jax 0.10 it skips every program that calls the host. So ours wraps
JAX's back end for one compilation at a time. A stored program refers to its host functions by their place in a list,
which is given anew when it is loaded.
"""

import functools
import gc
import os
import platform
import re
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeVar

import jax

from . import jax_internals
from .arguments import Constant
from .cache import Cache
from .fingerprints import Fingerprint, fingerprint
from .threads import default_devices, interruptibly

PROGRAMS = Cache("programs")
WORTH_KEEPING = 0.3  # seconds of compiling
# A program takes about one memory map for every five operations, and Linux allows a process 65,530.
MOST_OPERATIONS = 150_000
ALWAYS_KEPT = 8
LEAST_OPERATIONS = 500  # what any entry counts for
# On the CPU, an FFT or a batched LAPACK call occupies one of XLA's threads while it waits for the others. With one such
# program running for each core, none is left to do the work, and all wait for ever.
WAITS_FOR_THREADS = re.compile(r"stablehlo\.fft|@lapack_.*tensor<\d+x\d+x\d+x")

Key = tuple[Hashable, ...]
Value = TypeVar("Value")

# No lock: the garbage collector drops entries from any thread at any time. A race costs one more build.
_entries: dict[Key, tuple[Key, Any, int]] = {}


class Work(Enum):
    """What a program is for, which decides how it is compiled for the CPU."""

    ANY = auto()
    EPISODES = auto()
    DATA_SET = auto()  # episodes for minutes on end, which repay full optimisation


@dataclass(frozen=True)
class Executable:
    """A compiled program, and how many operations its module had. With a `lock`, it runs on one thread at a time."""

    program: jax.stages.Compiled
    operations: int
    lock: Any = None

    def __call__(self, *args: Any) -> Any:
        if self.lock is None:
            return self.program(*args)
        with self.lock:
            return jax.block_until_ready(self.program(*args))

    @functools.cached_property
    def working_bytes(self) -> int:
        """What its temporaries and results take on each device."""
        counts = self.program.memory_analysis()
        return counts.temp_size_in_bytes + counts.output_size_in_bytes if counts else 0


def cached(key: Key, build: Callable[[], Value]) -> Value:
    """What `build` gave when it was last called with this key, or else what it gives now.

    A value must hold no user's function and no trace, so that it keeps no episode alive and shares no array with one.
    It is dropped when it is the least recently used, or with any object of a fingerprint in `key`, such as a renderer.
    """

    pop = _entries.pop  # this module's names are gone by the time that the interpreter frees its last objects

    if (entry := _entries.pop(_weak_key(key), None)) is None:
        stored: Key = _weak_key(key, lambda _: pop(stored, None))
        value = build()
        entry = stored, value, max(value.operations if isinstance(value, Executable) else 0, LEAST_OPERATIONS)
        _make_room(entry[2])
    _entries[entry[0]] = entry
    found: Value = entry[1]
    return found


def is_cached(key: Key) -> bool:
    return _weak_key(key) in _entries


class Program:
    """`jax.jit(fn)` through the cache. Make one for each task: it sees what `fn` reads when it is first called.

    Args:
        key: Stands for all that `fn` computes, to save tracing it. By default it is the fingerprint of its trace.
        options: Those of `jax.jit`.
    """

    def __init__(self, fn: Callable[..., Any], key: Key | None = None, **options: Any) -> None:
        self._fn, self._key = jax.jit(lambda *args: fn(*args), **options), key
        self._options = repr(options)
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, *args: Any) -> Any:
        if (types := signature(args)) not in self._compiled:
            key = self._key
            if key is None:
                traced = self._fn.trace(*args)
                key = fingerprint(traced.jaxpr), traced.out_tree
            self._compiled[types] = cached((*key, types, self._options), lambda: compiled(self._fn, args))
        return self._compiled[types](*args)


def signature(args: Any) -> Hashable:
    """The structure and types of some arguments."""
    leaves, tree = jax.tree.flatten(args)
    return tree, *map(jax.typeof, leaves), jax.enable_x64.value


def compiled(jitted: Any, args: Sequence[Any], device: Any = None, work: Work = Work.ANY) -> Executable:
    """`jitted.lower(*args).compile()` for devices of this kind, or the same program from the disk."""
    with gc_paused():
        lowered = jitted.lower(*args)
    jax_internals.copy_constants(lowered)
    # If the user has turned on JAX's cache, it is left to do the work.
    if PROGRAMS.folder and not jax.config.values["jax_compilation_cache_dir"]:
        jax_internals.wrap_backend(lowered, _CachingBackend)
    options = _compiler_options(device or default_devices()[0], work)
    text = lowered.as_text()
    lock = threading.Lock() if WAITS_FOR_THREADS.search(text) else None
    return Executable(interruptibly(lambda: lowered.compile(options)), text.count("\n"), lock)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Tracing makes millions of objects and little garbage, so the collector would waste a fifth of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _make_room(operations: int) -> None:
    """Drop the least recently used entries. The last few stay whatever their size, since one task may need them all."""
    for age, (key, _, size) in enumerate(reversed(list(_entries.values()))):
        operations += size
        if operations > MOST_OPERATIONS and age >= ALWAYS_KEPT:
            _entries.pop(key, None)


def _weak_key(key: Key, when_gone: Callable[[Any], object] | None = None) -> Key:
    """An object that equals only itself can never be given again once it is gone, so it is not kept alive."""

    def weak(constant: Constant) -> Hashable:
        if type(constant.value).__eq__ is object.__eq__ and isinstance(constant.value, Hashable):
            with suppress(TypeError):
                return weakref.ref(constant.value, when_gone)
        return constant

    return tuple(
        (part.digest, *map(weak, part.objects)) if isinstance(part, Fingerprint) else part for part in key
    )


class _CachingBackend:
    """A back end that looks on the disk before it compiles."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile_and_load(
        self, module: Any, executable_devices: Any, compile_options: Any, host_callbacks: Sequence[Any] = ()
    ) -> Any:
        backend, settings = self._backend, (executable_devices, compile_options, list(host_callbacks))
        module_key = jax_internals.module_key(module, executable_devices, compile_options, backend)
        key = f"{module_key} {_processor()}".encode()
        if (stored := PROGRAMS.get(key)) is not None:
            return backend.deserialize_executable(stored, *settings)
        start = time.perf_counter()
        program = backend.compile_and_load(module, *settings)
        if time.perf_counter() - start >= WORTH_KEEPING:
            with suppress(jax.errors.JaxRuntimeError):  # not every program can be stored
                PROGRAMS.put(key, backend.serialize_executable(program))
        return program


@functools.cache
def _processor() -> str:
    """Machines that share a home folder may not share an instruction set."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return f"{platform.node()} {platform.machine()}"
    return repr(
        sorted({line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))})
    )


def _compiler_options(device: Any, work: Work) -> dict[str, Any]:
    if device.platform != "cpu" or work is Work.DATA_SET or _level_is_chosen():
        return {}
    # An episode is hundreds of small kernels. On those, LLVM's costliest passes take seconds and gain 10 to 20 %.
    options: dict[str, Any] = {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}
    # jaxlib 0.10 still has XLA's older code generator. At this level it compiles episodes a third sooner and runs
    # them as fast. It is slower at the highest level, and makes inference three times as slow.
    if work is Work.EPISODES and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _level_is_chosen() -> bool:
    flagged = "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", "")
    return flagged or jax.config.values["jax_disable_most_optimizations"]
