"""Drive by trying short plans against futures that are drawn from the posterior, and planning anew at each step."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array

import worldmodel as wm

from .arena import SPEEDS, Arena, Driver, Robot
from .tracker import Tracker

# A plan holds one choice for a short time and a second for longer, in seconds.
PLANS = np.array(list(itertools.product(range(len(SPEEDS)), repeat=2)))
SOON, HORIZON = 0.4, 1.2
DETOUR = 2.0  # metres that are worth driving to avoid a certain collision
MARGIN = 0.04  # metres of clearance that count as half a collision


def planner(tracker: Tracker, particles: int, futures: int) -> Driver:
    def choose(belief: Array, depth: Array, robot: Robot) -> tuple[Array, Array]:
        belief = tracker.update(belief, depth, robot.position, numpyro.prng_key())
        numpyro.deterministic("draws", belief[:futures])
        ahead = forecast(tracker, belief[:futures], numpyro.prng_key())
        return belief, costs(tracker.arena, ahead, robot).argmin()

    return Driver(tracker.start(particles), choose)


def forecast(tracker: Tracker, draws: Array, key: Any) -> dict[str, Any]:
    """A future of the obstacles for each draw, as stacked records that `wm.queries` can read."""
    arena = tracker.arena
    steps = max(2, round(HORIZON / arena.world.dt))

    def step(state: Array, noise: Array) -> tuple[Array, Array]:
        return tracker.advance(state, noise), jnp.column_stack([state[:, :2], arena.radii[1:]])

    def future(state: Array, noises: Array) -> dict[str, Any]:
        _, positions = jax.lax.scan(step, state, noises)
        same = {"quaternion": np.array([1.0, 0, 0, 0]), "scale": 1.0, "present": True}
        return {
            "scene": {
                body.name: {"position": positions[:, i], **same} for i, body in enumerate(arena.obstacles)
            }
        }

    return jax.vmap(future)(draws, jax.random.normal(key, (len(draws), steps + 1, len(arena.obstacles), 2)))


def costs(arena: Arena, futures: dict[str, Any], robot: Robot) -> Array:
    """For each choice, the cost in metres of the best plan that starts with it."""
    dt, radius = arena.world.dt, arena.radii[0]
    soon, steps = max(1, round(SOON / dt)), max(2, round(HORIZON / dt))

    def step(robot: Robot, choice: Array) -> tuple[Robot, Array]:
        velocity = robot.velocity + dt * robot.acceleration(choice, dt)
        position = robot.position + dt * (robot.velocity + velocity) / 2
        return Robot(position, velocity, robot.goal), position

    def risk(path: Array) -> Array:
        clearance = wm.queries.clearance(arena.world, path, radius, ignore=arena.robot.name)
        return jax.nn.sigmoid(2 * (1 - jax.vmap(clearance)(futures) / MARGIN)).mean()

    def cost(plan: Array) -> Array:
        _, places = jax.lax.scan(step, robot, jnp.where(np.arange(steps) < soon, plan[0], plan[1]))
        path = jnp.column_stack([jnp.concatenate([robot.position[None], places]), np.full(steps + 1, radius)])
        # A risk that lies near counts twice, as there is no time left to plan round it.
        return jnp.linalg.norm(places - robot.goal[None], axis=1).mean() + DETOUR * (
            risk(path) + risk(path[: soon + 1])
        )

    return jax.vmap(cost)(jnp.asarray(PLANS)).reshape(len(SPEEDS), -1).min(axis=1)
