"""Bodies fall onto a table, while a network watches through a depth camera and pushes the actuated ones."""

import math
from typing import Annotated, Literal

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


def random_light() -> wm.Light:
    """From anywhere in the sky that is well above the horizon, and on the camera's side more often than not."""
    x, y = numpyro.sample("sun", dist.Uniform(jnp.array([-0.9, -0.9]), jnp.array([0.9, 0.2])).to_event(1))
    return wm.Light(jnp.array([x, y, 1.0]), jnp.array([0.68, 0.66, 0.6]), jnp.array([0.5, 0.51, 0.55]))


def random_backdrop() -> wm.Backdrop:
    """Floorboards of any shade of wood at any angle, and a wall of any pale colour."""

    def uniform(name: str, *shape: int) -> jax.Array:
        return numpyro.sample(name, dist.Uniform().expand(shape).to_event())

    # A texel is 1 cm across the grain and 25 cm along it, so bilinear filtering draws it out into streaks.
    boards, rows, columns = 8, 12, 8
    shade = 0.88 + 0.2 * uniform("boards", boards, 1, 1) + 0.1 * uniform("grain", boards, rows, columns)
    shade = shade.at[:, 0].multiply(0.72).reshape(boards * rows, columns, 1)
    darkness, greyness, angle = uniform("wood", 3)
    wood = jnp.array([0.88, 0.76, 0.58]) - darkness * jnp.array([0.36, 0.41, 0.35])
    wood += 0.6 * greyness**2 * (wood.mean() - wood)
    wall = 0.78 + 0.09 * jnp.cos(2 * jnp.pi * (uniform("wall") + jnp.arange(3) / 3))
    floor = jnp.round(255 * jnp.minimum(shade * wood[None, None], 1)).astype(jnp.uint8)
    return wm.Backdrop(floor, wall, floor_size=jnp.array([2.0, 1.0]), floor_angle=jnp.pi * angle)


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
    appearance: Literal["random"] | None = None,
) -> wm.Scene:
    """One episode. Every one has the same untrained network, whose weights follow from `policy_seed`.

    With a random `appearance`, it records the light and the backdrop that it drew, which `worldmodel show` uses.
    """
    poses = numpyro.sample("poses", wm.UniformPose(low, high).expand([len(world.bodies)]).to_event(1))
    start = world.separate(world.scene(poses, friction=numpyro.sample("friction", dist.Uniform(*friction))))

    if "depth" not in render.channels:
        raise ValueError("tabletop's policy looks at depth, so `channels` must include it")
    policy = Policy(world.action_shape)
    blank = jnp.zeros((render.camera.height, render.camera.width))
    weights = policy.init(jax.random.key(policy_seed), blank) if math.prod(world.action_shape) else None

    light, backdrop = (random_light(), random_backdrop()) if appearance else (None, None)
    if appearance:
        numpyro.deterministic("light", vars(light))
        numpyro.deterministic("backdrop", vars(backdrop))

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        frame = render(scene, light=light, backdrop=backdrop)
        sensor = wm.DepthNoise(frame.depth, depth_noise, outliers=outliers, missing=missing)
        depth = numpyro.sample("depth", sensor)
        for channel in sorted(set(render.channels) - {"depth"}):
            numpyro.deterministic(channel, getattr(frame, channel))
        if weights is None:
            return world.step(scene)
        action = numpyro.sample("action", dist.Normal(policy.apply(weights, depth), action_noise).to_event(2))
        return world.step(scene, action)

    return wm.rollout(step, start, steps)
