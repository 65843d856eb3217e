from pathlib import Path

import mujoco
import numpy as np
import pytest

import worldmodel as wm

BLOCKS = Path(__file__).parents[1] / "configs/models/hinged_blocks.xml"


@pytest.fixture(scope="module")
def world():
    return wm.World.load(BLOCKS, dt=0.01)


def test_the_priors_medians_are_the_files_own_values(world):
    priors, own = wm.mechanisms.priors(world), mujoco.MjModel.from_xml_path(str(BLOCKS))
    assert not [name for name in priors if name.startswith("root")]
    medians = {name: np.exp(x.loc) if "center" not in name else x.loc for name, x in priors.items()}
    scene = wm.mechanisms.scene(world, medians | {"friction": 0.25})
    np.testing.assert_allclose(scene.inertia, own.body_inertia[1:], rtol=1e-5)
    np.testing.assert_allclose(scene.center_of_mass, own.body_ipos[1:], atol=1e-7)
    np.testing.assert_allclose([*scene.joint_damping, *scene.friction], [0, 0.0003, 0.25, 0.25], rtol=1e-5)
    with pytest.raises(ValueError, match="Did you mean 'armature'"):
        wm.mechanisms.priors(world, ["armatur"])


def test_a_servos_armature_sets_the_scale_of_its_unknown_damping(tmp_path):
    body = "<body><joint name='j' armature='0.1'/><geom size='0.01' mass='0.02'/></body>"
    (tmp_path / "servo.xml").write_text(f"<mujoco><worldbody>{body}</worldbody></mujoco>")
    prior = wm.mechanisms.priors(wm.World.load(tmp_path / "servo.xml", floor=False))["j.joint_damping"]
    assert np.exp(prior.loc) == pytest.approx(0.1, rel=1e-3)


def test_a_flexible_hinge_bends_across_its_axis_midway_between_the_links(world):
    model = mujoco.MjModel.from_xml_string(wm.mechanisms.flexible(world, 0.004).to_mjcf())
    assert (model.opt.timestep, *model.geom_solref[-1]) == pytest.approx((0.002, 0.004, 1))
    bends = [model.joint(f"pin flex {number}") for number in (0, 1)]
    np.testing.assert_allclose([joint.pos for joint in bends], [[0, -0.0225, 0]] * 2, atol=1e-7)
    np.testing.assert_allclose(abs(np.cross(*(joint.axis for joint in bends))), [0, 1, 0], atol=1e-7)
