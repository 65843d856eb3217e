"""brax's environment classes, imported quietly, and what its trainers need in order to run on current jax."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

# On import, mjx prints notes about an optional back end that we do not use.
with contextlib.redirect_stdout(io.StringIO()):
    from brax.envs import Env, State

__all__ = ["Env", "State"]


def _device_put_replicated(tree: Any, devices: Sequence[Any]) -> Any:
    """A copy of each leaf on every device, stacked along a new first axis, as `jax.pmap` takes it."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("devices",)), jax.P("devices"))
    return jax.device_put(jax.tree.map(lambda leaf: np.stack([leaf] * len(devices)), tree), sharding)


# jax 0.10 removed this function, and the trainers of brax 0.14 still call it.
if not hasattr(jax, "device_put_replicated"):
    jax.device_put_replicated = _device_put_replicated  # type: ignore[assignment]
