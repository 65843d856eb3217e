"""Two bodies thrown along the floor, on paths that cross."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import worldmodel as wm
from worldmodel_renderers.shapes import Box, Sphere

# The first body goes along x and the second along y. Each has a position and a velocity on the floor.
PRIORS = {
    "position": dist.Normal(np.array([(-0.45, 0.0), (0.0, -0.6)]), 0.04).to_event(2),
    "velocity": dist.Normal(np.array([(1.2, 0.0), (0.0, 0.8)]), 0.15).to_event(2),
    "friction": dist.Uniform(0.05, 0.5),
}


def episode(world: wm.World, render: wm.Renderer, steps: int, depth_noise: float) -> wm.Scene:
    start = thrown(world, **{name: numpyro.sample(name, prior) for name, prior in PRIORS.items()})

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        numpyro.sample("depth", wm.DepthNoise(render(scene).depth, depth_noise, outliers=0.01))
        return world.step(scene)

    return wm.rollout(step, start, steps)


def thrown(world: wm.World, position: Any, velocity: Any, friction: Any) -> wm.Scene:
    """The first scene, in which a box slides and a ball rolls."""
    heights, spins = np.transpose([_stance(body) for body in world.bodies])
    velocity = jnp.pad(velocity, ((0, 0), (0, 1)))
    return world.scene(
        wm.pose.make(jnp.column_stack([position, heights])),
        velocity=velocity,
        angular_velocity=spins[:, None] * jnp.cross(jnp.array([(0.0, 0.0, 1.0)]), velocity),
        friction=friction,
    )


def extrapolate(
    world: wm.World, estimate: dict[str, Any], coast_from: jax.Array, steps: int
) -> tuple[jax.Array, jax.Array]:
    """One estimate's poses in each frame, and whether the bodies touched in the step before it.

    From the frame `coast_from` on there is no friction, so both bodies keep their velocities until they touch.
    """

    def step(scene: wm.Scene, t: jax.Array) -> tuple[wm.Scene, tuple[jax.Array, jax.Array]]:
        grip = t < coast_from
        after = world.step(
            scene.replace(friction=scene.friction * grip, rolling_friction=scene.rolling_friction * grip)
        )
        return after, (scene.pose, scene.touched[0, 1])

    return jax.lax.scan(step, thrown(world, **estimate), jnp.arange(steps))[1]


def _stance(body: wm.Body) -> tuple[float, float]:
    """The height of its middle, and the radians that it turns for each metre."""
    match body.shape:
        case Box(size):
            return size[2] / 2, 0.0
        case Sphere(radius):
            return radius, 1 / radius
    raise ValueError(f"collision needs boxes or spheres, which {body.name!r} is not")
