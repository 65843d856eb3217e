"""A driver that plans against forecasts of the balls, and a network that learns from it to drive from depth alone."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import worldmodel as wm

from .rink import END, RINK, SPEEDS, TOP_SPEED, Rink, Robot

# A plan holds one choice for a short time and a second for longer, in seconds.
PLANS = np.array(list(itertools.product(range(len(SPEEDS)), repeat=2)))
SOON, HORIZON = 0.4, 1.2
DETOUR = 2.0  # metres that are worth driving to avoid a certain collision
MARGIN = 0.04  # metres of clearance that count as half a collision

POINTS = 256  # the most that are kept of a frame
CELL = 0.1  # metres, in the map around the robot
AHEAD, ASIDE = np.arange(-5, 9)[:, None], np.arange(-6, 7)[:, None]  # its cells
MIRRORED = np.append(-np.arange(8) % 8, 8)  # each choice, with left and right swapped
PLACES = 16  # for each frame, the planner is asked what it would do in this many places
TEMPERATURE = 0.1  # metres of cost that make a choice e times less likely
NETWORK = nn.Sequential([nn.Dense(256), nn.silu, nn.Dense(128), nn.silu, nn.Dense(len(SPEEDS))])
scores: Any = jax.jit(NETWORK.apply)  # of each choice


class Planner:
    """Drives one episode, and plans anew at each step. It keeps its latest posterior, and all its forecasts."""

    def __init__(self, rink: Rink, particles: int, futures: int, key: Array) -> None:
        self.rink, self.samples, (self.key, key) = rink, futures, jax.random.split(key)
        self.filter = wm.SMC(particles, lag=1, moves=3).start(rink.episode, key=key, retrace=False)
        self.futures: list[dict[str, Any]] = []

    def __call__(self, depth: Array, robot: Robot) -> Any:
        self.filter.update({"depth": depth, "robot": robot.position})
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the report shows one episode's
            self.posterior = self.filter.posterior()
        self.key, key = jax.random.split(self.key)
        steps = max(2, round(HORIZON / self.rink.world.dt))
        episode = partial(self.rink.episode, with_camera=False)
        futures = wm.forecast(episode, self.posterior, steps, samples=self.samples, key=key)
        self.futures.append({"scene": futures.records["scene"]})
        return np.asarray(costs(self.rink, self.futures[-1], robot)).argmin()


@partial(jax.jit, static_argnums=0)
def costs(rink: Rink, futures: dict[str, Any], robot: Robot) -> Array:
    """For each choice, the cost in metres of the best plan that starts with it."""
    dt, radius = rink.world.dt, rink.radii[0]
    soon, steps = max(1, round(SOON / dt)), max(2, round(HORIZON / dt))

    def step(robot: Robot, choice: Array) -> tuple[Robot, Array]:
        velocity = robot.velocity + dt * robot.acceleration(choice, dt)
        position = robot.position + dt * (robot.velocity + velocity) / 2
        return Robot(position, velocity, robot.goal), jnp.append(position, radius)

    def risk(path: Array) -> Array:
        gaps = jax.vmap(wm.queries.clearance(rink.balls, path, radius))(futures)
        return jax.nn.sigmoid(2 * (1 - gaps / MARGIN)).mean()

    def cost(plan: Array) -> Array:
        _, path = jax.lax.scan(step, robot, jnp.where(np.arange(steps) < soon, plan[0], plan[1]))
        distance = jnp.linalg.norm(path[:, :2] - robot.goal[None], axis=1).mean()
        # A risk that lies near counts twice, as there is no time left to plan round it.
        return distance + DETOUR * (risk(path) + risk(path[:soon]))

    return jax.vmap(cost)(jnp.asarray(PLANS)).reshape(len(SPEEDS), -1).min(axis=1)


class Policy:
    """Drives one episode with no filter and no forecast. It compares each frame with the one two before."""

    def __init__(self, rink: Rink, weights: Any) -> None:
        self.rink, self.weights, self.clouds = rink, weights, [np.zeros((POINTS, 3), np.float32)] * 2

    def __call__(self, depth: Array, robot: Robot) -> Any:
        return np.asarray(scores(self.weights, features(*self.see(depth, robot), robot))).argmax()

    def see(self, depth: Array, robot: Robot) -> tuple[np.ndarray, np.ndarray]:
        self.clouds.append(np.asarray(cloud(self.rink, depth, robot)))
        return self.clouds[-3], self.clouds[-1]


@partial(jax.jit, static_argnums=0)
def cloud(rink: Rink, depth: Array, robot: Robot) -> Array:
    """The x, y and area of pixels that are at the balls' height, and do not show the robot."""
    camera, (own, radius) = rink.render.camera, rink.radii[:2]
    rays = camera.unproject(*np.indices(depth.shape)[::-1])
    points = wm.pose.apply(np.array(camera.pose), (rays * depth[..., None]).reshape(-1, 3))
    apart = jnp.linalg.norm(points[:, :2] - robot.position[None], axis=1) > 1.2 * own
    is_ball = apart & (abs(points[:, 2] - 1.2 * radius) < radius) & (depth.ravel() > 0)
    rows = jnp.column_stack([points[:, :2], depth.ravel() ** 2 / (camera.fx * camera.fy * CELL**2)])
    return rows.at[jnp.nonzero(is_ball, size=POINTS, fill_value=len(rows))].get(mode="fill", fill_value=0)


@jax.jit
def features(before: Array, now: Array, robot: Robot) -> Array:
    """A map from above of what is around the robot and of how that has changed, turned to face the goal."""
    distance = jnp.linalg.norm(robot.goal - robot.position, keepdims=True) + 1e-6
    ahead = (robot.goal - robot.position) / distance
    axes = jnp.stack([ahead, jnp.stack([-ahead[1], ahead[0]])])

    def map_of(cloud: Array) -> Array:
        forwards, sideways = (axes @ (cloud[:, :2] - robot.position[None]).T / CELL)[:, None]
        rows, columns = jnp.exp(-((forwards - AHEAD) ** 2)), jnp.exp(-((sideways - ASIDE) ** 2))
        return ((rows * cloud[None, :, 2]) @ columns.T).ravel() / 2

    own = 3 * axes @ robot.velocity, robot.position, ahead, distance
    return jnp.concatenate([map_of(now), map_of(now) - map_of(before), *own])


def lessons(rink: Rink, record: dict[str, Any], futures: list[Any], rng: Any) -> Iterator[Any]:
    """Features and the planner's costs, for each frame of one of its episodes.

    The planner keeps out of trouble, so its own path never shows how to get out. But its futures hold for a robot
    anywhere, so it is asked about other places and velocities too.
    """
    eyes, reach = Policy(rink, None), np.array([(RINK[0], END), (TOP_SPEED, TOP_SPEED), (RINK[0], 0)])
    for depth, robot, ahead in zip(record["depth"], wm.unstack(record["robot"]), futures, strict=True):
        states = rng.uniform(-reach, reach, (PLACES, 3, 2)) + np.array([(0, 0), (0, 0), (0, END)])
        states[0] = robot
        yield lesson(rink, eyes.see(depth, robot), ahead, Robot(*states.swapaxes(0, 1)))


@partial(jax.jit, static_argnums=0)
def lesson(rink: Rink, clouds: Any, futures: Any, robots: Robot) -> tuple[Array, Array]:
    """For each of the robots, and then for each in the mirror image."""
    answers = jax.vmap(partial(costs, rink, futures))(robots)
    mirrored = jax.tree.map(lambda rows: rows.at[:, 0].multiply(-1), (clouds, robots))
    inputs = [jax.vmap(partial(features, *seen))(each) for seen, each in ((clouds, robots), mirrored)]
    return jnp.vstack(inputs), jnp.vstack([answers, answers[:, MIRRORED]])


def train(inputs: np.ndarray, answers: np.ndarray, epochs: int, key: Array) -> tuple[Any, list[float]]:
    """The network's weights, and its loss in each epoch."""
    batches, rng = max(len(inputs) // 256, 1), np.random.default_rng(np.array(jax.random.key_data(key)))
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * batches), weight_decay=0.1)

    def loss(weights: Any, inputs: Array, answers: Array) -> Array:
        return optax.softmax_cross_entropy(scores(weights, inputs), nn.softmax(-answers / TEMPERATURE)).mean()

    @jax.jit
    def step(weights: Any, state: Any, inputs: Array, answers: Array) -> tuple[Any, Any, Array]:
        value, slopes = jax.value_and_grad(loss)(weights, inputs, answers)
        updates, state = optimiser.update(slopes, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights = jax.jit(NETWORK.init)(key, inputs[0])
    state, losses = jax.jit(optimiser.init)(weights), [0.0] * epochs
    for epoch in range(epochs):
        for rows in rng.permutation(len(inputs))[: batches * 256].reshape(batches, -1):
            weights, state, value = step(weights, state, inputs[rows], answers[rows])
            losses[epoch] += float(value) / batches
    return weights, losses
