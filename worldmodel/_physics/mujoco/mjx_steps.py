"""Stepping with `brax.mjx`, for free bodies and for loaded models."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool

from ..._geometry.bodies.hulls import Hull, exact_hull

# On import, mjx prints notes about an optional back end that we do not use.
with contextlib.redirect_stdout(io.StringIO()):
    from brax.base import System
    from brax.io import mjcf
    from brax.mjx import pipeline
    from brax.mjx.base import State
    from mujoco import mjx

# mjx keeps at most 20 corners of a face.
PRISM_SIDES = 20

# Bodies closer than this, in metres, are touching.
TOUCH = 1e-4


class Motion(NamedTuple):
    """The state that is carried between substeps. XLA then drops the rest of mjx's large state."""

    qpos: Array
    qvel: Array
    qacc_warmstart: Array
    act: Array


@contextlib.contextmanager
def brax_settings() -> Iterator[None]:
    """Trace brax under the settings that it needs, without its deprecation warnings."""
    with (
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),  # a GPU's default keeps three digits
    ):
        warnings.filterwarnings("ignore", "Brax System, piplines and environments")
        yield


def brax_system(model: mujoco.MjModel) -> System:
    with brax_settings(), jax.ensure_compile_time_eval():
        return mjcf.load_model(model)


def prism(radius: float, length: float) -> Hull:
    """A cylinder as a polyhedron, since mjx has no contact between a cylinder and a box or a mesh."""
    angles = np.linspace(0, 2 * np.pi, PRISM_SIDES, endpoint=False)
    corners = [(radius * np.cos(a), radius * np.sin(a), z * length / 2) for a in angles for z in (-1, 1)]
    return exact_hull(np.array(corners))


@brax_settings()
def mjx_substep(system: System, motion: Motion, controls: Array, **inputs: Array) -> tuple[Motion, Any]:
    """The motion one time step later, and the state that holds its contacts. `inputs` are fields of `mjx.Data`."""
    data = mjx.make_data(system).replace(**motion._asdict(), **inputs)
    # `pipeline.init` would run the whole solver once more, and double the time to compile.
    state = State(q=data.qpos, qd=data.qvel, x=None, xd=None, contact=None, **vars(data))
    state = pipeline.step(system, state, controls)
    return Motion(*(getattr(state, name) for name in Motion._fields)), state


def touches(contact: Any, column: np.ndarray, bodies: int) -> Bool[Array, "bodies+1 bodies+1"]:
    """Which pairs touch. `column` gives each geom's body, or `bodies` for the floor."""
    pairs = jnp.zeros((bodies + 1, bodies + 1), bool)
    if contact is None:
        return pairs
    first, second = jnp.asarray(column)[contact.geom.T]
    return pairs.at[first, second].max(contact.dist < contact.includemargin + TOUCH)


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
