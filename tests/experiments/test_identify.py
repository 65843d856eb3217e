"""The truth is a cart-pole that C MuJoCo runs by itself, and the model that is given is off by factors of two."""

import csv
from types import SimpleNamespace

import mujoco
import numpy as np
import pytest

from worldmodel_experiments.identify.report import misfits

CART_POLE = """
<mujoco>
  <option timestep="0.005" integrator="RK4"/>
  <worldbody>
    <body name="cart">
      <joint name="slider" type="slide" axis="1 0 0" damping="{damping}"/>
      <inertial pos="0 0 0" mass="{cart}" diaginertia="0.01 0.01 0.01"/>
      <body name="pole">
        <joint name="pivot" axis="0 1 0" damping="0.004"/>
        <inertial pos="0 0 {center}" mass="{pole}" diaginertia="0.006 0.006 0.0005"/>
        <geom size="0.02" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator><motor name="push" joint="slider"/></actuator>
</mujoco>"""
TRUTH = {"damping": 2.0, "cart": 1.0, "pole": 0.3, "center": 0.25}
GUESS = {"damping": 1.0, "cart": 2.0, "pole": 0.15, "center": 0.4}


def swings(model, seed, count):
    """Rows of segment, t, joints and control at irregular times. The pole hangs near ±π, where its angle wraps."""
    rng, rows = np.random.default_rng(seed), []
    for segment in range(count):
        data = mujoco.MjData(model)
        data.qpos[1] = np.pi + rng.uniform(0.5, 1.5)
        while data.time < 1.9:
            data.ctrl = 4 * np.sin((3 + segment) * data.time) + rng.normal()
            rows.append([segment, data.time, data.qpos[0], np.angle(np.exp(1j * data.qpos[1])), *data.ctrl])
            mujoco.mj_step(model, data, 4 * rng.integers(1, 3))
    return np.array(rows)


def test_a_cart_pole_is_identified_from_noisy_wrapped_irregular_logs(experiment, tmp_path):
    model = mujoco.MjModel.from_xml_string(CART_POLE.format(**TRUTH))
    train, test = swings(model, 0, 4), swings(model, 1, 2)
    train[:, 2:4] += np.random.default_rng(2).normal(0, 0.002, (len(train), 2))
    hidden = test.copy()
    hidden[1:, 2:4][np.diff(test[:, 0]) == 0] += 0.1  # nothing after a segment's first row may be used
    for name, rows in (("train", train), ("test", hidden)):
        np.savetxt(tmp_path / name, rows, delimiter=",", header="segment,t,slider,pivot,push", comments="")
    (tmp_path / "model").write_text(CART_POLE.format(**GUESS))
    paths = (f"data.{name}={tmp_path / name}" for name in ("model", "train", "test"))
    metrics = experiment(
        "identify", *paths, "parameters.fields=[mass, center_of_mass, inertia, joint_damping]"
    )

    predicted = np.loadtxt(tmp_path / "out/predictions.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(predicted[:, :3], test[:, :3], atol=0.003)
    assert abs(np.angle(np.exp(1j * (predicted[:, 3] - test[:, 3])))).max() < 0.02
    assert abs(predicted[:, 3]).max() <= np.pi
    assert metrics["slider_rms_mm"] == pytest.approx(100, abs=3)

    # The motion fixes the total mass and the pole's first moment, but not the pole's own mass.
    fitted = mujoco.MjModel.from_xml_path(str(tmp_path / "out/fitted.xml"))
    assert fitted.body_mass.sum() == pytest.approx(1.3, rel=0.01)
    assert fitted.body_mass[2] * fitted.body_ipos[2, 2] == pytest.approx(0.075, rel=0.02)
    with (tmp_path / "out/parameters.csv").open() as file:
        found = {name: np.array(row, float) for name, *row in list(csv.reader(file))[1:]}
    assert found["slider.joint_damping"][1] < 2.01
    assert found["slider.joint_damping"][2] > 1.99
    assert found["cart.center_of_mass.y"][3] > 0.9
    report = (tmp_path / "out/report.html").read_text()
    assert "above the logs" not in report
    assert "pole.mass" in report.partition("cannot tell apart")[2].partition("</p>")[0]


def test_a_joint_that_fits_worse_than_its_noise_is_named():
    time = np.arange(0, 5, 0.01)
    position = np.random.default_rng(0).normal(np.sin(time)[:, None], 0.001, (len(time), 2))
    world, logs = SimpleNamespace(joint_names=("good", "poor")), [SimpleNamespace(position=position)]
    (note,) = misfits(world, logs, np.array([0.001, 0.003]))
    assert "noise in poor (3×)." in note


def test_a_model_that_floats_is_refused(refusal, tmp_path):
    (tmp_path / "ball.xml").write_text(
        "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"
    )
    assert "only hinges and slides" in refusal("identify", f"data.model={tmp_path}/ball.xml")
