"""What a GPU runs never calls the host. Programs are lowered for CUDA and not compiled, which needs no GPU."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel._render import choice
from worldmodel._runtime import chunks
from worldmodel.inference import Problem, smc

KEYS = jax.random.split(jax.random.key(0), 4)
CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 16, 12)
BALL = wm.Body.sphere("ball", 0.1)
MUG = Path(__file__).parents[2] / "configs/meshes/mug.ply"
ARM = """
<mujoco>
  <worldbody>
    <body name="link" pos="0 0 0.2">
      <joint name="shoulder" axis="0 1 0"/><geom type="capsule" size="0.02" fromto="0 0 0 0.3 0 0"/>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/></actuator>
</mujoco>
"""


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    """Whatever is chosen in Python for the default device is chosen as it is for a GPU."""
    monkeypatch.setattr(choice, "platform", lambda: "gpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.fixture
def program_of(monkeypatch):
    """`program_of(episode)` is the trace that `simulate` would compile."""

    class Intercepted(Exception):
        pass

    def intercept(jitted, args, *_):
        raise Intercepted(jitted.trace(*args))

    def program(episode):
        with pytest.raises(Intercepted) as caught:
            wm.simulate(episode, KEYS)
        return caught.value.args[0]

    monkeypatch.setattr(chunks, "compiled", intercept)
    return program


def host_calls(traced, platform="cuda"):
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    return re.findall(r"custom_call @\w*callback|stablehlo\.(?:send|recv|infeed|outfeed)\b", text)


def watched(world, backend="auto", channels=("depth",)):
    render = wm.renderer(world, CAMERA, backend, channels)
    poses = wm.pose.make(0.1 + np.eye(len(world.bodies), 3))

    def episode(speed=1.0):
        def step(scene, t):
            frame = render(scene)
            numpyro.deterministic("images", [getattr(frame, channel) for channel in channels[1:]])
            numpyro.sample("depth", wm.DepthNoise(frame.depth, 0.01))
            return world.step(scene)

        friction = numpyro.sample("friction", dist.Uniform())
        wm.rollout(
            step, world.scene(poses, friction=friction, velocity=speed * jnp.ones(poses[:, :3].shape)), 3
        )

    return episode


def test_simulation(program_of):
    world = wm.World([BALL, wm.Body.box("box", (0.2, 0.2, 0.2)), wm.Body.mesh("mug", MUG, concave=False)])
    assert not host_calls(program_of(watched(world, channels=("depth", "rgb", "segmentation"))))


def test_the_gradient_of_a_simulation():
    episode = watched(wm.World([BALL]))

    def depth(speed):
        return wm.simulate(episode, KEYS, args=(speed,))["depth"].sum()

    assert not host_calls(jax.jit(jax.value_and_grad(depth)).trace(1.0))


def test_a_step_of_smc():
    problem, method = Problem.of(watched(wm.World([BALL])), {"depth": np.ones((3, 12, 16))}), wm.SMC(16)
    state = jax.eval_shape(lambda key: smc.init(key, problem, method), KEYS[0])
    assert not host_calls(jax.jit(lambda *args: smc.step(*args, method)).trace(KEYS[0], state, problem))


def test_a_robot(program_of, tmp_path):
    (tmp_path / "arm.xml").write_text(ARM)
    world = wm.World.load(tmp_path / "arm.xml", floor=True)

    def episode():
        def step(scene, t):
            return world.step(scene, numpyro.sample("torque", dist.Normal(jnp.zeros(1))))

        wm.rollout(step, world.scene(), 3)

    assert not host_calls(program_of(episode))


def test_a_host_renderer_and_the_physics_of_a_cpu_are_detected(program_of):
    program = program_of(watched(wm.World([BALL], floor=False), "raster"))
    assert len(host_calls(program, "cpu")) == 2
    with pytest.raises(
        ValueError, match="different from the lowering platform"
    ):  # a callback needs a real GPU
        host_calls(program)
