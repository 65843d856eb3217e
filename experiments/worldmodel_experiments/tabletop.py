"""Bodies fall onto a table, while a network watches through a depth camera and pushes the actuated ones."""

import math
from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import worldmodel as wm

Point = tuple[float, float, float]
Probability = Annotated[float, Field(ge=0, le=1)]


class Policy(nn.Module):
    """From a depth image to the mean of the action."""

    action_shape: tuple[int, ...]

    @nn.compact
    def __call__(self, depth: jax.Array) -> jax.Array:
        hidden = nn.tanh(nn.Dense(32)(depth.ravel()))
        return nn.Dense(math.prod(self.action_shape))(hidden).reshape(self.action_shape)


def episode(
    world: wm.World,
    render: wm.Renderer,
    steps: PositiveInt = 20,
    low: Point = (-0.5, -0.5, 0.2),
    high: Point = (0.5, 0.5, 0.5),
    friction: tuple[NonNegativeFloat, PositiveFloat] = (0.1, 0.9),
    depth_noise: PositiveFloat = 0.01,
    outliers: Probability = 0.0,
    missing: Probability = 0.0,
    action_noise: PositiveFloat = 0.1,
    policy_seed: int = 0,
) -> wm.Scene:
    """One episode. Every one has the same untrained network, whose weights follow from `policy_seed`."""
    poses = numpyro.sample("poses", wm.UniformPose(low, high).expand([len(world.bodies)]).to_event(1))
    start = world.separate(world.scene(poses, friction=numpyro.sample("friction", dist.Uniform(*friction))))

    if "depth" not in render.channels:
        raise ValueError("tabletop's policy looks at depth, so `channels` must include it")
    policy = Policy(world.action_shape)
    blank = jnp.zeros((render.camera.height, render.camera.width))
    weights = policy.init(jax.random.key(policy_seed), blank) if math.prod(world.action_shape) else None

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        frame = render(scene)
        sensor = wm.DepthNoise(frame.depth, depth_noise, outliers=outliers, missing=missing)
        depth = numpyro.sample("depth", sensor)
        for channel in sorted(set(render.channels) - {"depth"}):
            numpyro.deterministic(channel, getattr(frame, channel))
        if weights is None:
            return world.step(scene)
        action = numpyro.sample("action", dist.Normal(policy.apply(weights, depth), action_noise).to_event(2))
        return world.step(scene, action)

    return wm.rollout(step, start, steps)
