"""Check and time simulation, inference and a robot on JAX's default device.

Each runs in a process of its own with an empty cache of programs, and fails if it takes over two minutes. Set
JAX_PLATFORMS=cpu for the same figures from the CPU.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import mujoco
import numpy as np
import numpyro
import numpyro.distributions as dist
from episode import with_worldmodel
from inference_models import slide
from numpyro import handlers

import worldmodel as wm

SECONDS, EPISODES = 120, 4096
KEYS = jax.random.split(jax.random.key(0), EPISODES)

ARM = """
<mujoco>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="2" armature="0.02"/><geom type="capsule" size="0.03"/><position kp="40"/>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 1"/>
    <body name="post" pos="0 0 0.1">
      <joint name="waist" axis="0 0 1"/><geom fromto="0 0 0 0 0 0.2"/>
      <body name="upper arm" pos="0 0 0.2">
        <joint name="shoulder"/><geom fromto="0 0 0 0.3 0 0"/>
        <body name="forearm" pos="0.3 0 0"><joint name="elbow"/><geom fromto="0 0 0 0.3 0 0"/></body>
      </body>
    </body>
  </worldbody>
  <actuator><position joint="waist"/><position joint="shoulder"/><position joint="elbow"/></actuator>
</mujoco>
"""


def twice(run):
    """The result, the seconds that it takes with compiling, and the seconds without."""
    start = time.perf_counter()
    run()
    between = time.perf_counter()
    return run(), between - start, time.perf_counter() - between


def simulation():
    """The workload of episode.py, with the renderer that suits the device. The ball must end on the floor."""
    simulate, _ = with_worldmodel("impulse", "auto")
    records, first, again = twice(lambda: simulate(KEYS))
    assert not any(record["diverged"] for record in records)
    assert abs(np.median([record["scene"]["ball"]["position"][-1, 2] for record in records]) - 0.1) < 1e-3
    return first, f"{EPISODES / again:,.0f} episodes a second"


def inference():
    """A sliding box's friction and speed from six depth frames. The posterior must be narrow, and hold the truth."""
    episode, truth = slide(renderer="auto"), {"friction": 0.3, "speed": 1.8}
    depth = wm.simulate(handlers.substitute(episode, truth), KEYS[:1])["depth"][0, :6]
    posterior, first, again = twice(lambda: wm.infer(episode, {"depth": depth}, key=KEYS[1]))
    for name, value in truth.items():
        draws = posterior.draws[name]
        assert abs(draws.mean() - value) < 4 * draws.std() < 0.2, (name, draws.mean(), draws.std())
    return first, f"{again:.1f} s for a posterior"


def robot():
    """An arm reaches for sampled angles for 1 s, and some strike the floor. It must end where C MuJoCo puts it."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "arm.xml").write_text(ARM)
        world = wm.World.load(Path(folder) / "arm.xml", dt=0.04)

    def episode():
        target = numpyro.sample("target", dist.Uniform(-1, 1).expand([3]).to_event(1))
        end = wm.rollout(lambda scene, t: world.step(scene, target), world.scene(), 25)
        numpyro.deterministic("angles", end.joint_position)

    records, first, again = twice(lambda: wm.simulate(episode, KEYS))
    model, errors = mujoco.MjModel.from_xml_string(ARM), []
    for target, angles in zip(records["target"][:64], records["angles"], strict=False):
        data = mujoco.MjData(model)
        data.ctrl = target
        mujoco.mj_step(model, data, 250)
        errors.append(np.abs(angles - data.qpos).max())
    assert np.quantile(errors, 0.9) < 0.01, sorted(errors)
    return first, f"{EPISODES / again:,.0f} simulated seconds a second"


WORKLOADS = {workload.__name__: workload for workload in (simulation, inference, robot)}


def run_apart(name):
    """Whether it passes in time."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        try:
            return subprocess.call([sys.executable, __file__, name], env=environment, timeout=SECONDS) == 0
        except subprocess.TimeoutExpired:
            print(f"{name}: no result in {SECONDS} s")
            return False


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workload", nargs="?", choices=list(WORKLOADS), help="only this one, with no time limit"
    )
    if name := parser.parse_args().workload:
        first, figure = WORKLOADS[name]()
        print(f"{name} on {jax.devices()[0].device_kind}: {figure}, after a first run of {first:.0f} s")
    else:
        sys.exit(list(map(run_apart, WORKLOADS)).count(False))
