"""Compiling a program, or loading it from an earlier run.

JAX's own cache is a global setting, and in jax 0.10 it passes over every program that calls the host. So ours stands
between JAX and its back end for one compilation at a time. A program names its host functions by their place in a list,
which is given anew when it is loaded.
"""

import functools
import gc
import os
import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import cache_key

from .cache import Cache

PROGRAMS = Cache("programs")
WORTH_KEEPING = 0.3  # seconds of compiling


class Work(Enum):
    """What a program is for, which decides how it is compiled for the CPU."""

    ANY = auto()
    EPISODES = auto()
    DATA_SET = auto()  # episodes for minutes on end, which repay the compiler's full effort


def compile_cached(lowered: Any, device: Any, work: Work) -> Any:
    """`lowered.compile()`, for devices of the kind of this one."""
    arguments = getattr(lowered._lowering, "compile_args", {})
    # If the user has turned on JAX's cache, it is left to do the work.
    if "backend" in arguments and PROGRAMS.folder and not jax.config.values["jax_compilation_cache_dir"]:
        arguments["backend"] = _Remembering(arguments["backend"])
    return lowered.compile(_compiler_options(device, work))


@contextmanager
def no_collecting() -> Iterator[None]:
    """Tracing makes millions of objects and little garbage, so a fifth of its time would go to looking for some."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class _Remembering:
    """A back end that looks in the cache before it compiles."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def compile_and_load(
        self, module: Any, executable_devices: Any, compile_options: Any, host_callbacks: Sequence[Any] = ()
    ) -> Any:
        backend, settings = self._backend, (executable_devices, compile_options, list(host_callbacks))
        key = cache_key.get(module, np.array(list(executable_devices)), compile_options, backend)
        recipe = f"{key} {_processor()}".encode()
        if (stored := PROGRAMS.get(recipe)) is not None:
            return backend.deserialize_executable(stored, *settings)
        start = time.perf_counter()
        program = backend.compile_and_load(module, *settings)
        if time.perf_counter() - start >= WORTH_KEEPING:
            with suppress(jax.errors.JaxRuntimeError):  # not every program can be stored
                PROGRAMS.put(recipe, backend.serialize_executable(program))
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
    options: dict[str, Any] = {}
    if device.platform != "cpu":
        return options
    # jaxlib 0.10 can get a sum of sums wrong when it hands both to YNNPACK. Products are safe.
    if jax.__version_info__ < (0, 12):
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    if work is Work.DATA_SET or _effort_is_chosen():
        return options
    # An episode is hundreds of small kernels. On those, LLVM's last efforts take seconds and gain 10 to 20 %.
    options |= {"xla_backend_optimization_level": 2, "xla_llvm_disable_expensive_passes": True}
    # jaxlib 0.10 still has XLA's older code generator. At this effort it compiles episodes a third sooner and runs
    # them as fast. It is slower at full effort, and makes inference three times as slow.
    if work is Work.EPISODES and jax.__version_info__ < (0, 11):
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _effort_is_chosen() -> bool:
    flagged = "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", "")
    return flagged or jax.config.values["jax_disable_most_optimizations"]
