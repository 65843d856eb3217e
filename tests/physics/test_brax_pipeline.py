"""`worldmodel.impulse`, used as a brax user would."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from worldmodel import impulse

# isort: split
from brax.io import mjcf

pytestmark = pytest.mark.filterwarnings("ignore:Brax System")

HAMMER = """
<mujoco>
  <option timestep="0.001" integrator="RK4"/>
  <worldbody>
    <geom type="plane" size="0 0 1" friction="0.2"/>
    <body pos="0 0 0.1">
      <freejoint/>
      <geom type="box" size="0.2 0.1 0.1" friction="0.1"/>
      <geom type="box" size="0.03 0.06 0.02" pos="0.1 0.03 0.12" euler="0 0 30" friction="0.1"/>
    </body>
  </worldbody>
</mujoco>
"""


@pytest.fixture(scope="module")
def system():
    return mjcf.loads(HAMMER)


@jax.jit
def after_200_steps(system, q, qd):
    state = impulse.init(system, q, qd)
    return jax.lax.fori_loop(0, 200, lambda _, state: impulse.step(system, state, jnp.zeros(0)), state)


def test_a_lopsided_body_flies_as_in_mujoco(system):
    truth = mujoco.MjData(system.mj_model)
    truth.qpos, truth.qvel = [0, 0, 2, 0.8, 0.36, 0.48, 0], [1, 0, 2, 3, -8, 5]
    state = after_200_steps(system, jnp.array(truth.qpos), jnp.array(truth.qvel))
    mujoco.mj_step(system.mj_model, truth, 200)
    np.testing.assert_allclose(state.q, truth.qpos, atol=1e-3)
    np.testing.assert_allclose(state.qd, truth.qvel, atol=5e-3)


@pytest.mark.parametrize(("own", "used"), [(0.1, 0.2), (0.5, 0.5)])
def test_replaced_values_take_effect(system, own, used):
    changed = {
        "geom_friction": system.geom_friction.at[1, 0].set(own),
        "geom_size": system.geom_size.at[1, 2].set(0.05),
        "opt.timestep": system.opt.timestep * 4,
        "gravity": system.gravity * 2,
    }
    q, qd = jnp.array([0, 0, 0.05, 1, 0, 0, 0]), jnp.array([2.0, 0, 0, 0, 0, 0])
    state = after_200_steps(system.tree_replace(changed), q, qd)
    np.testing.assert_allclose(state.x.pos[0], [1 / (used * 9.81), 0, 0.05], atol=2e-3)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<freejoint/>", "<joint/>", "free bodies only"),
        ('type="box" size="0.2', 'name="egg" type="ellipsoid" size="0.2', "geom 'egg' is not supported"),
        ('type="plane"', 'type="plane" euler="10 0 0"', "one plane, at z = 0"),
        ("<freejoint/>", '<joint type="free" damping="1"/>', "joint damping"),
        ('type="plane"', 'type="plane" contype="2" conaffinity="2"', "collision filters"),
    ],
)
def test_what_is_not_supported_is_refused(old, new, message):
    system = mjcf.loads(HAMMER.replace(old, new))
    with pytest.raises(ValueError, match=message):
        impulse.init(system, system.init_q, jnp.zeros(system.qd_size()))
