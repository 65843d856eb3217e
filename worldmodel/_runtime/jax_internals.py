"""Every use of JAX's private API. Check each before raising jax's upper bound in pyproject.toml."""

from collections.abc import Callable
from typing import Any

import numpy as np
from jax._src import cache_key
from jax._src.callback import _callback_op_sharding


def callback_sharding(context: Any) -> Any:
    """The sharding that `jax.pure_callback` gives its operation, in this lowering context."""
    return _callback_op_sharding(context.module_context.axis_context, None, context.avals_out)


def module_key(module: Any, devices: Any, options: Any, backend: Any) -> str:
    """The key of JAX's persistent cache: a hash of the module, the compiler's options and its version."""
    return cache_key.get(module, np.array(list(devices)), options, backend)


def wrap_backend(lowered: Any, wrap: Callable[[Any], Any]) -> None:
    """Make `lowered.compile()` use `wrap(backend)` as its back end."""
    arguments = getattr(lowered._lowering, "compile_args", {})
    if "backend" in arguments:
        arguments["backend"] = wrap(arguments["backend"])


def copy_constants(lowered: Any) -> None:
    """jax 0.12 passes large constants as hidden arguments, which would share memory with the user's arrays."""
    constants = lowered._lowering.const_args
    lowered._lowering.const_args = [
        each.copy() if isinstance(each, np.ndarray) else each for each in constants
    ]
