"""Stepping with `brax.mjx`, for free bodies and for loaded models."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System
from brax.io import mjcf
from brax.mjx import pipeline
from brax.mjx.base import State
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool
from mujoco import mjx

# Bodies closer than this, in metres, are touching.
TOUCH = 1e-4


class Motion(NamedTuple):
    """The state that is carried between substeps. XLA then drops the rest of mjx's large state."""

    qpos: Array
    qvel: Array
    qacc_warmstart: Array
    act: Array


@contextmanager
def brax_settings() -> Iterator[None]:
    """Trace brax under the settings that it needs, without its deprecation warnings."""
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        jax.numpy_rank_promotion("allow"),
    ):
        warnings.filterwarnings("ignore", "Brax System, piplines and environments")
        yield


def brax_system(model: mujoco.MjModel) -> System:
    with brax_settings(), jax.ensure_compile_time_eval():
        return mjcf.load_model(model)


def substeps(dt: float, longest: float) -> int:
    return math.ceil(dt / longest - 1e-9)


@brax_settings()
def mjx_substep(system: System, motion: Motion, controls: Array, wrench: Array) -> tuple[Motion, Any]:
    """The motion one time step later, and the contacts that acted."""
    data = mjx.make_data(system).replace(**motion._asdict(), xfrc_applied=wrench)
    # `pipeline.init` would run the whole solver once more, and double the time to compile.
    state = State(q=data.qpos, qd=data.qvel, x=None, xd=None, contact=None, **vars(data))
    state = pipeline.step(system, state, controls)
    return Motion(*(getattr(state, name) for name in Motion._fields)), state.contact


def touches(contact: Any, column: np.ndarray, bodies: int) -> Bool[Array, "bodies+1 bodies+1"]:
    """Which pairs touch. `column` gives each geom's body, or `bodies` for the floor."""
    pairs = jnp.zeros((bodies + 1, bodies + 1), bool)
    if contact is None:
        return pairs
    first, second = jnp.asarray(column)[contact.geom.T]
    return pairs.at[first, second].max(contact.dist < TOUCH)


def touch_fields(pairs: Bool[Array, "bodies+1 bodies+1"]) -> dict[str, Array]:
    pairs = (pairs | pairs.T) & ~np.eye(len(pairs), dtype=bool)
    return {"touched": pairs[:-1, :-1], "touched_floor": pairs[:-1, -1]}


def without_deadlock(step: Callable[..., Any]) -> Callable[..., Any]:
    """Make `vmap` run `step` one sample at a time on the CPU.

    The solvers factorise a matrix. Given a batch of them, jaxlib's LAPACK kernels hand the work to XLA's
    thread pool and wait, from inside that pool, so with few cores they can wait for ever. One sample at a time
    they never do, and each sample's solver stops as soon as it has converged.
    """
    if jax.default_backend() != "cpu":
        return step
    one_at_a_time = jax.custom_jvp(sequential_vmap(step))

    # The derivative that `sequential_vmap` has of its own fails when only the tangents are a batch.
    @one_at_a_time.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        @sequential_vmap
        def derivative(primals: Any, tangents: Any) -> Any:
            return _floats_only(jax.jvp(step, primals, _tangents(primals, tangents))[1])

        results = one_at_a_time(*primals)  # apart, so that they do not become a batch with the tangents
        return results, _tangents(results, derivative(primals, _floats_only(tangents)))

    return one_at_a_time


def _floats_only(tangents: Any) -> Any:
    """The tangent of a flag is not an array that can be mapped."""
    return jax.tree.map(lambda leaf: None if leaf.dtype == jax.dtypes.float0 else leaf, tangents)


def _tangents(primals: Any, floats: Any) -> Any:
    def whole(primal: Array, tangent: Array | None) -> Any:
        return np.zeros(primal.shape, jax.dtypes.float0) if tangent is None else tangent

    return jax.tree.map(whole, primals, floats)
