"""Worlds loaded from MJCF and URDF, against C MuJoCo and closed forms."""

import dataclasses
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import trimesh

import worldmodel as wm

ANT = Path(find_spec("brax").origin).parent / "envs/assets/ant.xml"

ARM = """<?xml version="1.0"?>
<robot name="arm">
  <link name="base"><collision><geometry><box size="0.2 0.2 0.1"/></geometry></collision></link>
  <link name="rod &lt;1&gt;">
    <inertial>
      <mass value="2"/><origin xyz="0.3 0 0"/>
      <inertia ixx="0.02" iyy="0.02" izz="0.02" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <visual>
      <geometry><mesh filename="package://arm/meshes/rod.stl"/></geometry>
      <material name="red"><color rgba="1 0 0 1"/></material>
    </visual>
    <visual><geometry><mesh filename="package://arm/meshes/logo.dae"/></geometry></visual>
    <collision><geometry><cylinder radius="0.02" length="0.1"/></geometry></collision>
  </link>
  <joint name="shoulder" type="revolute">
    <parent link="base"/><child link="rod &lt;1&gt;"/><origin xyz="0 0 0.5"/><axis xyz="0 0 1"/>
    <limit lower="-3" upper="3" effort="1" velocity="10"/>
  </joint>
</robot>
"""


def test_a_sampled_policy_drives_the_ant_as_it_does_in_c_mujoco():
    world = wm.World.load(ANT, dt=0.05)
    render = wm.renderer(world, wm.Camera.look_at((0, 0, 3.5), (0, 0, 0), 64, 64))

    def episode():
        def step(scene, t):
            numpyro.deterministic("labels", render(scene).segmentation)
            controls = numpyro.sample("controls", dist.Normal(0, 0.05).expand(world.action_shape).to_event(1))
            return world.step(scene, controls)

        return wm.rollout(step, world.scene(), steps=8)

    record = wm.unstack(wm.simulate(episode, jax.random.split(jax.random.key(0), 2)))[1]
    assert len(np.unique(record["labels"])) == 1 + len(world.bodies)
    assert any(body["touched_floor"].any() for body in record["scene"].values())

    model = mujoco.MjModel.from_xml_path(str(ANT))
    state = mujoco.MjData(model)
    state.qpos = record["scene"]["torso"]["joint_position"][0]
    for controls in record["controls"][:-1]:
        state.ctrl = controls
        mujoco.mj_step(model, state, round(0.05 / model.opt.timestep))
    mujoco.mj_forward(model, state)
    last = world.restore(record["scene"], -1)
    np.testing.assert_allclose(last.joint_position, state.qpos, atol=2e-3)
    np.testing.assert_allclose(last.position, state.xpos[1:], atol=2e-3)
    for index in range(len(world.bodies)):
        twist = np.empty(6)
        mujoco.mj_objectVelocity(model, state, mujoco.mjtObj.mjOBJ_XBODY, index + 1, twist, 0)
        np.testing.assert_allclose(
            np.append(last.angular_velocity[index], last.velocity[index]), twist, atol=0.05
        )


def test_a_urdf_gets_motors_with_their_limits_and_per_sample_mass(tmp_path):
    for folder in ("urdf", "meshes"):
        (tmp_path / folder).mkdir()
    trimesh.creation.box((0.6, 0.05, 0.05)).export(tmp_path / "meshes/rod.stl")
    (tmp_path / "urdf/arm.urdf").write_text(ARM)
    with pytest.warns(UserWarning, match=r"logo\.dae"):
        world = wm.World.load(tmp_path / "urdf/arm.urdf", dt=0.1)
    assert world.names == ("base", "rod <1>")
    assert world.action_shape == (1,)
    rod = world.bodies[1].shape
    np.testing.assert_allclose(np.ptp(rod.vertices, axis=0), (0.6, 0.05, 0.05), atol=1e-6)
    assert (rod.colors == (1, 0, 0)).all()

    def spin(torque, mass):
        return world.step(world.scene(mass={"rod <1>": mass}), torque[None]).angular_velocity[1, 2]

    speeds = jax.vmap(spin)(jnp.array([0.5, 5.0, 0.5]), jnp.array([2.0, 2.0, 4.0]))
    moment = 0.02 + 2 * 0.3**2
    np.testing.assert_allclose(speeds, 0.1 / moment * np.array([0.5, 1, 0.25]), rtol=1e-3)

    with pytest.raises(ValueError, match="scale cannot be set for a loaded model"):
        world.scene(scale=2.0)
    with pytest.raises(ValueError, match=r"action has shape \(3,\) but this world needs \(1,\)"):
        world.step(world.scene(), np.zeros(3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<mujoco><worldbody>", "XML"),
        ("<sdf/>", "starts with <sdf>"),
        ("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>", "no joint"),
        ("<mujoco><worldbody><geom sise='1'/></worldbody></mujoco>", "sise"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, text, message):
    (tmp_path / "model.mjcf").write_text(text)
    with pytest.raises(ValueError, match=rf"(?s)model\.mjcf.*{message}"):
        wm.World.load(tmp_path / "model.mjcf")


def test_a_replaced_world_steps_with_its_new_values(tmp_path):
    path = tmp_path / "ball.xml"
    path.write_text('<mujoco><worldbody><body><freejoint/><geom size="0.1"/></body></worldbody></mujoco>')
    loaded = wm.World.load(path)
    world = dataclasses.replace(loaded, dt=0.2, gravity=2, floor=False)
    after = world.step(world.scene())
    np.testing.assert_allclose(after.velocity, [[0, 0, -2 * 0.2]], atol=1e-5)
    assert (loaded.dt, loaded.gravity, loaded.floor) == (0.04, (0, 0, -9.81), True)
    with pytest.raises(ValueError, match="physics='mujoco' or 'mjx'"):
        dataclasses.replace(loaded, physics="impulse")
