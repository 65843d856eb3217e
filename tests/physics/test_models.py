"""Stepping loaded models, against MuJoCo's own compiler and closed forms. C MuJoCo and mjx pass one contract."""

import dataclasses
import functools
from importlib.util import find_spec
from pathlib import Path

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm

G = 9.81
ANT = Path(find_spec("brax").origin).parent / "envs/assets/ant.xml"

# A rod whose filtered servo swings it into a puck, which slides on the floor.
ROD = """
<mujoco>
  <option timestep="0.004" cone="elliptic" integrator="implicitfast"/>
  <worldbody>
    <geom type="plane" size="1 1 1" friction="0"/>
    <body name="rod" pos="0 0 0.05">
      <joint name="hinge" damping="{joint_damping}" frictionloss="{joint_friction}" armature="{armature}"/>
      <inertial pos="{center} 0 0" quat="{axes} 0 0.6 0" mass="{mass}" diaginertia="0.02 0.01 {inertia}"/>
      <geom pos="0.3 0 0" size="0.03" friction="0.1"/>
      <site name="tip" pos="0.3 0 0" size="0.04"/>
    </body>
    <body name="puck" pos="0.3 0.1 0.05">
      <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/>
      <joint name="z" type="slide"/>
      <geom size="0.05" mass="{puck}" friction="{friction}"/>
    </body>
  </worldbody>
  <actuator>
    <general name="servo" joint="hinge" dyntype="filter" dynprm="0.05" gainprm="{gain}" biastype="affine"
      biasprm="0 -{gain} -0.2"/>
  </actuator>
  <sensor><touch name="touch" site="tip"/><framepos name="where" objtype="site" objname="tip"/></sensor>
</mujoco>"""
OWN = {"mass": 1, "puck": 0.1, "center": 0.15, "axes": 0.8, "inertia": 0.015, "friction": 0.2, "gain": 5}
OWN |= {"joint_damping": 0, "joint_friction": 0, "armature": 0}
OTHER = {"mass": 2, "puck": 1.5, "center": 0.1, "axes": 0.3, "inertia": 0.025, "friction": 0.4, "gain": 12}
OTHER |= {"joint_damping": 0.1, "joint_friction": 0.2, "armature": 0.02}
STEPS, TARGET = 12, np.array([0.8])


def rod_text(values):
    return ROD.format(**values)


def rod_scene(world, values):
    return world.scene(
        mass={"rod": values["mass"], "puck": values["puck"]},
        center_of_mass={"rod": [values["center"], 0, 0]},
        principal_axes={"rod": [values["axes"], 0, 0.6, 0]},
        inertia={"rod": [0.02, 0.01, values["inertia"]]},
        friction={"puck": values["friction"]},
        gain={"servo": values["gain"]},
        **{name: {"hinge": values[name]} for name in ("joint_damping", "joint_friction", "armature")},
    )


def in_c_mujoco(text, steps=STEPS):
    """The state and the sensors after each step, from a model that has the values compiled in."""
    model, rows = mujoco.MjModel.from_xml_string(text), []
    data = mujoco.MjData(model)
    data.ctrl = TARGET
    for _ in range(steps):
        mujoco.mj_step(model, data, 10)
        mujoco.mj_forward(model, data)
        rows.append(np.concatenate([data.qpos, data.act, data.xpos[1:].ravel(), data.sensordata]))
    return np.array(rows)


def run(world, scene, steps, action=None):
    return jax.lax.scan(lambda scene, _: (world.step(scene, action),) * 2, scene, length=steps)[1]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text, **options):
        path = tmp_path_factory.mktemp("model") / "model.xml"
        path.write_text(text)
        return wm.World.load(path, **options)

    return load


@pytest.fixture(scope="module")
def rod(load):
    return load(rod_text(OWN))


@pytest.fixture(scope="module", params=["mujoco", "mjx"])
def swings(request, rod):
    """The scenes of a batch: the file's values, others, and two samples that cannot be simulated."""
    world = dataclasses.replace(rod, physics=request.param)
    start = functools.partial(rod_scene, rod)
    scenes = [
        start(OWN),
        start(OTHER),
        start(OWN).replace(mass=-1.0),
        start(OWN).replace(joint_velocity=1e12),
    ]
    batch = jax.tree.map(lambda *leaves: np.stack(leaves), *scenes)
    return wm.unstack(jax.jit(jax.vmap(lambda scene: run(world, scene, STEPS, TARGET)))(batch))


@pytest.mark.parametrize(("sample", "values"), [(0, OWN), (1, OTHER)])
def test_each_sample_moves_as_a_model_compiled_with_its_values(swings, sample, values):
    scenes, expected = swings[sample], in_c_mujoco(rod_text(values))
    found = np.hstack([scenes.joint_position, scenes.activation, scenes.position.reshape(STEPS, -1)])
    np.testing.assert_allclose(found, expected[:, :-4], atol=2e-4)
    np.testing.assert_allclose(scenes.sensors["touch"], expected[:, -4:-3], rtol=0.02, atol=0.01)
    np.testing.assert_allclose(scenes.sensors["where"], expected[:, -3:], atol=1e-4)
    np.testing.assert_allclose(scenes.sites["tip"][:, :3], expected[:, -3:], atol=1e-4)
    np.testing.assert_allclose(scenes.angular_velocity[:, 0, 2], scenes.joint_velocity[:, 0], atol=1e-5)


def test_contacts_are_reported_and_their_forces_account_for_the_momentum(swings):
    scenes = swings[1]
    assert scenes.touched_floor.any(axis=0).tolist() == [False, True]
    assert (scenes.touched[0].any(), scenes.touched[:, 0, 1].any()) == (False, True)
    impulse = 0.04 * np.cumsum(scenes.contact_force[:, 1] - np.array([[0, 0, OTHER["puck"] * G]]), axis=0)
    assert abs(impulse).max() > 0.3
    np.testing.assert_allclose(impulse, OTHER["puck"] * scenes.velocity[:, 1], atol=2e-3)


def test_a_sample_that_cannot_be_simulated_is_nan_and_is_not_reset(swings):
    assert np.isnan(swings[2].pose).all()
    assert np.isnan(swings[3].pose).all()


def test_a_diverged_episode_is_flagged_with_nothing_printed_or_written(load, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    world = load(rod_text(OWN).replace("implicitfast", "Euler"))

    def episode(gain):
        return wm.rollout(lambda scene, t: world.step(scene, TARGET), world.scene(gain=gain), steps=4)

    with pytest.warns(UserWarning, match="1 of 3 episodes diverged"):
        records = wm.simulate(
            episode, jax.random.split(jax.random.key(0), 3), [np.array([5, 1e8, 5])], in_axes=0
        )
    assert records["diverged"].tolist() == [False, True, False]
    np.testing.assert_array_equal(*records["scene"]["rod"]["joint_position"][::2])
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])


def test_the_gradient_is_that_of_models_compiled_with_nearby_values(rod):
    def angle(values):
        return run(rod, rod_scene(rod, values), 6, TARGET).joint_position[-1, 0]

    def exact(values):
        return in_c_mujoco(rod_text(values), 6)[-1, 0]

    values = OTHER | {"center": 0.0}  # where MuJoCo takes a short cut
    gradient = jax.jit(jax.grad(angle))({name: float(value) for name, value in values.items()})
    for name, value in values.items():
        slope = (exact(values | {name: value + 1e-5}) - exact(values | {name: value - 1e-5})) / 2e-5
        assert gradient[name] == pytest.approx(slope, rel=0.02, abs=1e-4), name


def test_gradients_by_the_controls_and_the_mass_follow_newton(load):
    slider = '<body><joint type="slide" axis="1 0 0" name="x"/><geom size="0.1" mass="2"/></body>'
    text = f'<mujoco><worldbody>{slider}</worldbody><actuator><motor joint="x"/></actuator></mujoco>'
    world = load(text, dt=0.004, floor=False)

    def speed(force, mass):
        return world.step(start.replace(mass=mass), force).velocity[0, 0]

    start = world.scene()
    by_force, by_mass = jax.jit(jax.grad(speed, (0, 1)))(jnp.array([3.0]), jnp.array([2.0]))
    np.testing.assert_allclose([by_force[0], by_mass[0]], [0.004 / 2, -0.004 * 3 / 4], rtol=1e-3)


def test_a_gpu_gets_mjx_with_no_host_call_and_no_product_at_default_precision(load):
    can = '<body><joint type="slide"/><geom type="cylinder" size="0.1" fromto="0 0 0.1 0 0 0.3"/></body>'
    world = load(
        f'<mujoco><worldbody><geom type="box" size="1 1 0.05"/>{can}</worldbody></mujoco>', floor=False
    )
    text = jax.jit(world.step).trace(world.scene()).lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert "callback" not in text
    assert products
    assert all(
        "precision = [HIGH" in line for line in products
    )  # mjx picks HIGH for two, and the rest are HIGHEST


def test_a_sampled_policy_drives_the_ant_as_it_does_in_c_mujoco():
    world = wm.World.load(ANT, dt=0.05)

    def episode():
        def step(scene, t):
            controls = numpyro.sample("controls", dist.Normal(0, 0.05).expand(world.action_shape).to_event(1))
            return world.step(scene, controls)

        return wm.rollout(step, world.scene(), steps=8)

    record = wm.unstack(wm.simulate(episode, jax.random.split(jax.random.key(0), 2)))[1]
    assert any(body["touched_floor"].any() for body in record["scene"].values())

    model = mujoco.MjModel.from_xml_path(str(ANT))
    state = mujoco.MjData(model)
    state.qpos = model.numeric("init_qpos").data
    for controls in record["controls"][:-1]:
        state.ctrl = controls
        mujoco.mj_step(model, state, round(0.05 / model.opt.timestep))
    mujoco.mj_forward(model, state)
    last = world.restore(record["scene"], -1)
    np.testing.assert_allclose(last.joint_position, state.qpos, atol=1e-5)
    np.testing.assert_allclose(last.position, state.xpos[1:], atol=1e-5)
    for index in range(len(world.bodies)):
        twist = np.empty(6)
        mujoco.mj_objectVelocity(model, state, mujoco.mjtObj.mjOBJ_XBODY, index + 1, twist, 0)
        np.testing.assert_allclose(
            np.append(last.angular_velocity[index], last.velocity[index]), twist, atol=1e-3
        )


def test_a_record_restores_the_whole_state_and_an_older_record_still_restores(load):
    ghost = '<body name="ghost"><joint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/></body>'
    text = rod_text(OWN).replace("<worldbody>", f"<worldbody>{ghost}").replace("<sensor>", "<sensor><clock/>")
    world = load(text)
    assert world.names == ("rod", "puck", "ghost")

    def episode():
        return wm.rollout(lambda scene, t: world.step(scene, TARGET), rod_scene(world, OTHER), steps=6)

    scenes = wm.unstack(wm.simulate(episode, jax.random.key(0)[None]))[0]["scene"]
    last = world.restore(scenes, 5)
    jax.tree.map(np.testing.assert_array_equal, world.step(world.restore(scenes, 4), TARGET), last)
    assert last.sensors["sensor 0"] == pytest.approx(0.2)

    added = {
        "center_of_mass",
        "principal_axes",
        "contact_force",
        "joint_damping",
        "joint_friction",
        "armature",
    }
    added |= {"gain", "activation", "sensor_data", "warm_start"}
    older = {
        name: {key: scenes[name][key] for key in scenes[name].keys() - added} for name in ("rod", "puck")
    }
    older = {name: body | {"touched": body["touched"][:, :2]} for name, body in older.items()}
    restored = world.restore(older, 5)
    for field in ("pose", "joint_velocity", "mass", "touched"):
        np.testing.assert_allclose(getattr(restored, field), getattr(last, field), atol=1e-6)


def test_the_exported_model_has_the_scenes_values_whatever_its_compiler_derives(load):
    text = rod_text(OWN).replace("<option", '<compiler inertiafromgeom="true"/><option')
    text = text.replace(
        "-0.2", "1"
    )  # a damping ratio, which the compiler turns into a damping for the file's mass
    world = load(text, bodies=[wm.Body.cylinder("can", 0.03, 0.1), wm.Body.sphere("post", 0.02, fixed=True)])
    places = {"can": wm.pose.make((0.3, 0.25, 0.05)), "post": wm.pose.make((0.3, 0.31, 0.02))}
    values = rod_scene(world, OTHER)
    start = values.replace(pose=world.scene(places).pose, restitution=0.4)

    model = mujoco.MjModel.from_xml_string(world.to_mjcf(start))
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("scene").id)
    data.ctrl = TARGET
    mujoco.mj_step(model, data, 10 * STEPS)
    mujoco.mj_kinematics(model, data)
    scenes = run(world, start, STEPS, TARGET)
    assert scenes.touched[:, 2].any(axis=0).tolist() == [False, True, False, True]
    np.testing.assert_allclose(scenes.position[-1], data.xpos[1:], atol=1e-4)
    with pytest.raises(ValueError, match=r"inertia of 'rod'.*sum of the other two"):
        world.to_mjcf(world.scene(inertia={"rod": (1, 1, 3)}))


def test_added_bodies_slide_and_bounce_with_their_own_values_on_the_models_floor(load):
    bodies = [
        wm.Body.box("crate", (0.2, 0.2, 0.05), friction=0.2),
        wm.Body.sphere("ball", 0.1, restitution=0.7),
    ]
    world = load(
        rod_text(OWN).replace('friction="0"', 'friction="1"').replace("0.004", "0.001"), bodies=bodies
    )
    assert (world.joint_names, world.actuator_names) == (("hinge", "x", "y", "z"), ("servo",))
    assert not world.step(world.scene()).touched.any()

    places = {"crate": wm.pose.make((2, 0, 0.025)), "ball": wm.pose.make((0, 2, 1.1))}
    scenes = run(world, world.scene(places, velocity={"crate": (0.6, 0.8, 0)}), 25)
    slid = np.linalg.norm(scenes.position[-1, 2, :2] - np.array([2, 0]))
    assert slid == pytest.approx(1 / (2 * 0.2 * G), rel=0.02)
    assert scenes.position[13:, 3, 2].max() - 0.1 == pytest.approx(0.7**2, abs=0.04)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"scale": 2.0}, "scale cannot be set for a loaded model"),
        ({"joint_position": {"hing": 1}}, "Did you mean 'hinge'"),
        ({"joint_position": np.zeros(3)}, r"shape \(3,\) but this world needs \(4,\)"),
        ({"joint_damping": {"hinge": -1}}, "joint_damping of 'hinge' must be finite and at least 0"),
        ({"gain": {"hinge": 1}}, "names the actuator 'hinge'"),
        ({"velocity": {"puck": (1, 0, 0)}}, "'puck', whose joints move it"),
    ],
)
def test_a_bad_value_is_named(rod, values, message):
    with pytest.raises(ValueError, match=message):
        rod.scene(**values)


def test_links_are_not_taken_for_free_bodies(rod):
    with pytest.raises(ValueError, match=r"'rod' is a link.*World.load\(path, bodies="):
        wm.World([*rod.bodies, wm.Body.sphere("ball", 0.1)])
    with pytest.raises(ValueError, match=r"action has shape \(3,\) but this world needs \(1,\)"):
        rod.step(rod.scene(), np.zeros(3))


def test_a_replaced_world_steps_with_its_new_values(load):
    loaded = load('<mujoco><worldbody><body><freejoint/><geom size="0.1"/></body></worldbody></mujoco>')
    world = dataclasses.replace(loaded, dt=0.2, gravity=2, floor=False)
    after = world.step(world.scene(joint_damping=5.0))  # one number for all joints leaves a free one alone
    np.testing.assert_allclose(after.velocity, [[0, 0, -2 * 0.2]], atol=1e-5)
    assert (loaded.dt, loaded.gravity, loaded.floor) == (0.04, (0, 0, -9.81), True)
    with pytest.raises(ValueError, match="physics='mujoco' or 'mjx'"):
        dataclasses.replace(loaded, physics="impulse")
