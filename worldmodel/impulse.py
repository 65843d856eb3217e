"""The impulse physics as a brax pipeline, for systems of free bodies.

    from worldmodel import impulse as pipeline

    state = pipeline.init(system, system.init_q, jnp.zeros(system.qd_size()))
    state = pipeline.step(system, state, jnp.zeros(0))

It reads `link.inertia`, `gravity`, `opt.timestep`, `elasticity`, `geom_friction`, `geom_size`, `geom_pos` and
`geom_quat` from the system, so each of them may differ by sample. docs/impulse.md has the method and its limits.
"""

import jax
import jax.numpy as jnp
from flax import struct

from ._physics.mujoco import mjx_steps  # noqa: F401  # imports brax without its chatter

# isort: split
from brax import base, contact, kinematics

from . import pose
from ._physics.impulse.brax_system import advance, model_of

__all__ = ["State", "init", "step"]


@struct.dataclass
class State(base.State):
    """brax's state, which is all that a step needs."""


def init(
    sys: base.System,
    q: jax.Array,
    qd: jax.Array,
    unused_act: jax.Array | None = None,
    unused_ctrl: jax.Array | None = None,
    debug: bool = False,
) -> State:
    """The state at joint positions `q` and velocities `qd`. With `debug`, `contact` holds brax's own contacts."""
    model_of(sys)
    x, xd = kinematics.forward(sys, q, qd)
    return State(q, qd, x, xd, contact.get(sys, x) if debug else None)


def step(sys: base.System, state: State, act: jax.Array | None = None, debug: bool = False) -> State:
    """The state one `sys.opt.timestep` later. Free bodies have no actuators, so `act` is empty."""
    if act is not None and jnp.size(act):
        raise ValueError(f"the system has no actuators, but act has shape {jnp.shape(act)}")
    x, xd = advance(sys, state.x, state.xd)
    # A free joint holds its angular velocity in the link's own frame.
    spin = pose.rotate(pose.quaternion_inverse(x.rot), xd.ang)
    q, qd = (jnp.concatenate(pair, axis=1).ravel() for pair in ((x.pos, x.rot), (xd.vel, spin)))
    return State(q, qd, x, xd, contact.get(sys, x) if debug else None)
