"""The cube's physics, as one model to fit and one episode to predict with."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array

import worldmodel as wm

Cube = Mapping[str, Any]  # a value for each of the priors' names

# The errors of a typical toss, as a share of the edge and in radians. Beyond them the likelihood falls slowly,
# because a toss that tips onto another face says little.
TYPICAL_ERRORS = (0.1, 0.15)

# What differs from toss to toss and from moment to moment, as standard deviations.
VELOCITY_NOISE = 0.01  # m/s
SPIN_NOISE = 0.1  # rad/s
FRICTION_NOISE = 0.04  # relative, for a whole toss
CONTACT_NOISE = (0.15, 0.05)  # relative friction, and restitution, for each step


def edge_of(world: wm.World) -> float:
    size: tuple[float, ...] = getattr(world.bodies[0].shape, "size", ())
    if len(world.bodies) != 1 or len(set(size)) != 1:
        raise ValueError("cube_toss needs one body, a box with three equal edges")
    return float(size[0])


def priors(edge: float) -> dict[str, dist.Distribution]:
    """`size` is the edge that contacts feel. `inertia` is over mass × size²: 0.17 if solid, and 0.28 if hollow."""
    return {
        "friction": dist.LogUniform(0.05, 1.0),
        "restitution": dist.Uniform(0.0, 0.8),
        "size": dist.Uniform(0.85 * edge, 1.1 * edge),
        "inertia": dist.Uniform(0.1, 0.45),
    }


def landings(world: wm.World, starts: Array, rest_height: Array, recorded: Array, weights: Array) -> None:
    """One cube for all tosses. The site `errors` is observed to be 0.

    Args:
        recorded: (tosses, steps, 7), the recorded poses at the world's steps.
        weights: (tosses, steps), which add up to 1 over the steps that a toss has.
    """
    edge = edge_of(world)
    cube = {name: numpyro.sample(name, prior) for name, prior in priors(edge).items()}

    def errors(start: Array, recorded: Array, weights: Array) -> Array:
        scene, lift = _scene(world, cube, start, rest_height)
        _, poses = jax.lax.scan(lambda now, _: (world.step(now), now.pose[0] + lift), scene, recorded)
        distance = jnp.sqrt(jnp.sum((poses[:, :3] - recorded[:, :3]) ** 2, axis=-1) + 1e-12)
        angle = wm.pose.angle_between(poses[:, 3:], recorded[:, 3:])
        return jnp.stack([distance / edge, angle]) @ weights

    mismatch = dist.Cauchy(jax.vmap(errors)(starts, recorded, weights), jnp.array([TYPICAL_ERRORS]))
    numpyro.sample("errors", mismatch.to_event(2))


def landing(world: wm.World, steps: int, cubes: Cube, start: Array, rest_height: Array) -> None:
    """One way in which a toss may go, for one of the draws in `cubes`. The site `pose` holds its path."""
    draw = numpyro.sample("draw", dist.DiscreteUniform(0, len(cubes["size"]) - 1))
    cube = {name: values[draw] for name, values in cubes.items()}
    spread = jnp.repeat(jnp.array([VELOCITY_NOISE, SPIN_NOISE]), 3)
    rates = numpyro.sample("rates", dist.Normal(start[7:], spread).to_event(1))
    friction = numpyro.sample("friction", dist.LogNormal(jnp.log(cube["friction"]), FRICTION_NOISE))
    first, lift = _scene(world, cube, start.at[7:].set(rates), rest_height)

    def step(scene: wm.Scene, t: Array) -> wm.Scene:
        numpyro.deterministic("pose", scene.pose[0] + lift)
        noise = numpyro.sample("contact", dist.Normal(0, jnp.array(CONTACT_NOISE)).to_event(1))
        restitution = jnp.clip(cube["restitution"] + noise[1:], 0, 1)
        return world.step(scene.replace(friction=friction * jnp.exp(noise[:1]), restitution=restitution))

    wm.rollout(step, first, steps)


def _scene(world: wm.World, cube: Cube, start: Array, rest_height: Array) -> tuple[wm.Scene, Array]:
    """The scene, and what to add to its poses to give recorded ones.

    Rounded corners make a cube act smaller than it rests, so the floor is put where it rests at the right height.
    """
    lift = jnp.zeros(7).at[2].set(rest_height - cube["size"] / 2)
    scene = world.scene(
        (start[:7] - lift)[None],
        velocity=start[None, 7:10],
        angular_velocity=start[None, 10:],
        friction=cube["friction"],
        restitution=cube["restitution"],
        scale=cube["size"] / edge_of(world),
        mass=1.0,  # which changes nothing, as only gravity and the table act
        inertia=cube["inertia"] * cube["size"] ** 2,
    )
    return scene, lift
