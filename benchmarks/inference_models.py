"""The episodes that the inference benchmarks run backwards."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist

import worldmodel as wm

CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 64, 64, 45)
FRICTION, SPEED, START = (0.1, 0.7), (0.5, 2.5), (-0.5, 0, 0.1, 1, 0, 0, 0)


def noisy(depth):
    return wm.DepthNoise(depth, 0.02, outliers=0.02)


def sliding(start, sensor, step):
    """A box slides along x, seen in 20 depth frames."""

    def episode():
        friction = numpyro.sample("friction", dist.Uniform(*FRICTION))
        speed = numpyro.sample("speed", dist.Uniform(*SPEED))

        def watch(state, t):
            numpyro.sample("depth", sensor(state))
            return step(state, friction)

        wm.rollout(watch, start(friction, speed), 20)

    return episode


def slide(physics="impulse", renderer="raster", sensor=None):
    """`sensor` is a function of a renderer and a scene. By default it has 2 cm of noise and 2 % outliers."""
    world = wm.World([wm.Body.box("box", (0.2, 0.2, 0.2))], dt=0.04, physics=physics)
    render = wm.renderer(world, CAMERA, renderer, ["depth", "segmentation"] if sensor else ["depth"])

    def start(friction, speed):
        return world.scene(jnp.array([START]), friction=friction, velocity=speed * jnp.eye(1, 3))

    def sense(scene):
        return sensor(render, scene) if sensor else noisy(render(scene).depth)

    return sliding(start, sense, lambda scene, _: world.step(scene))


def faulty(render, scene):
    """The same noise, on top of a real camera's: holes, shadows, flying pixels, and errors that neighbours share."""
    return noisy(numpyro.sample("faults", wm.perception.SensorNoise(render, scene)))


def two_moons():
    theta = numpyro.sample("theta", dist.Uniform(-1, 1).expand([2]).to_event(1))
    angle = numpyro.sample("angle", dist.Uniform(-jnp.pi / 2, jnp.pi / 2))
    radius = numpyro.sample("radius", dist.Normal(0.1, 0.01))
    shift = jnp.stack([-jnp.abs(theta.sum()), theta[1] - theta[0]]) / jnp.sqrt(2)
    point = jnp.stack([radius * jnp.cos(angle) + 0.25, radius * jnp.sin(angle)]) + shift
    numpyro.sample("x", dist.Delta(point, event_dim=1))


def gaussian_linear():
    theta = numpyro.sample("theta", dist.Normal(0, 0.1**0.5).expand([10]).to_event(1))
    numpyro.sample("x", dist.Normal(theta, 0.1**0.5).to_event(1))


def slcp():
    theta = numpyro.sample("theta", dist.Uniform(-3, 3).expand([5]).to_event(1))
    first, second, correlation = theta[2] ** 2, theta[3] ** 2, jnp.tanh(theta[4])
    factor = jnp.array([[first, 0], [correlation * second, second * jnp.sqrt(1 - correlation**2)]])
    numpyro.sample("x", dist.MultivariateNormal(theta[:2], scale_tril=factor).expand([4]).to_event(1))
