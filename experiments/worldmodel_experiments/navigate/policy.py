"""A network that learns from the planner's episodes to drive from depth alone, with no filter and no futures."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import worldmodel as wm

from .arena import END, RINK, SPEEDS, TOP_SPEED, Arena, Driver, Robot
from .planner import costs, forecast
from .tracker import Tracker, unexplained_points

POINTS = 256  # the most that are kept of a frame
MEMORY = 3  # frames, of which the first and last are compared
CELL = 0.1  # metres, in the map around the robot
AHEAD, ASIDE = CELL * np.arange(-5, 9), CELL * np.arange(-6, 7)
MIRRORED = np.append(-np.arange(8) % 8, 8)  # each choice, with left and right swapped
PLACES = 8  # for each frame, the planner is asked what it would do in this many places
TEMPERATURE = 0.1  # metres of cost that make a choice e times less likely
BATCH = 256


class Network(nn.Module):
    """From features to a score for each choice."""

    @nn.compact
    def __call__(self, hidden: Array) -> Array:
        for width in (256, 128):
            hidden = nn.silu(nn.Dense(width)(hidden))
        return nn.Dense(len(SPEEDS))(hidden)


def policy(arena: Arena, weights: Any) -> Driver:
    def choose(clouds: Array, depth: Array, robot: Robot) -> tuple[Array, Array]:
        clouds = jnp.concatenate([clouds[1:], cloud(arena, depth, robot.position)[None]])
        return clouds, jnp.argmax(jnp.asarray(Network().apply(weights, features(clouds, robot))))

    return Driver(jnp.zeros((MEMORY, POINTS, 3)), choose)


def cloud(arena: Arena, depth: Array, position: Array) -> Array:
    """The x, y and weight of pixels that show neither the floor nor the robot."""
    count = len(arena.obstacles)
    empty = arena.render(
        arena.scene(position, jnp.zeros((count, 2)), present=np.arange(count + 1) == 0)
    ).depth
    points, unexplained = unexplained_points(arena, depth, empty)
    [kept] = jnp.nonzero(unexplained, size=POINTS)
    area = depth.ravel()[kept] ** 2 / (arena.render.camera.fx * arena.render.camera.fy)
    weights = jnp.where(np.arange(POINTS) < unexplained.sum(), area / CELL**2, 0)
    return jnp.column_stack([points[kept, :2], weights])


def features(clouds: Array, robot: Robot) -> Array:
    """A map from above of what is around the robot and of how that has changed, turned to face the goal."""
    distance = jnp.linalg.norm(robot.goal - robot.position) + 1e-6
    ahead = (robot.goal - robot.position) / distance
    axes = jnp.stack([ahead, jnp.stack([-ahead[1], ahead[0]])])

    def map_of(cloud: Array) -> Array:
        offsets = axes @ (cloud[:, :2] - robot.position[None]).T
        rows, columns = (
            jnp.exp(-(((offset[None] - cells[:, None]) / CELL) ** 2))
            for offset, cells in zip(offsets, (AHEAD, ASIDE), strict=True)
        )
        return ((rows * cloud[None, :, 2]) @ columns.T).ravel() / 2

    before, now = map_of(clouds[0]), map_of(clouds[-1])
    return jnp.concatenate(
        [now, now - before, 3 * axes @ robot.velocity, robot.position, ahead, distance[None]]
    )


def lessons(tracker: Tracker, records: dict[str, Any], key: Array) -> tuple[np.ndarray, np.ndarray]:
    """Features and the planner's costs, for every frame of its episodes.

    The planner keeps out of trouble, so its own path never shows how to get out. But its futures hold for a robot
    anywhere, so it is also asked about other places and velocities. Each lesson is then mirrored.
    """
    arena, driven = tracker.arena, records["scene"][tracker.arena.robot.name]
    reach, flip = np.array([[RINK[0], END, TOP_SPEED, TOP_SPEED, RINK[0]]]), np.array([-1, 1, 1])

    def of_episode(
        depths: Array, draws: Array, positions: Array, velocities: Array, goal: Array, key: Array
    ) -> Any:
        clouds = jax.vmap(cloud, (None, 0, 0))(arena, depths, positions[:, :2])
        clouds = jnp.pad(clouds, ((MEMORY - 1, 0), (0, 0), (0, 0)))

        def of_frame(t: Array) -> tuple[Array, Array]:
            places_key, futures_key = jax.random.split(jax.random.fold_in(key, t))
            states = reach * jax.random.uniform(places_key, (PLACES, 5), minval=-1)
            states = states.at[0].set(jnp.concatenate([positions[t, :2], velocities[t, :2], goal[:1]]))
            robots = Robot(
                states[:, :2], states[:, 2:4], jnp.column_stack([states[:, 4], jnp.full(PLACES, END)])
            )
            answers = jax.vmap(costs, (None, None, 0))(
                arena, forecast(tracker, draws[t], futures_key), robots
            )
            recent = jax.lax.dynamic_slice_in_dim(clouds, t, MEMORY)
            mirrored = recent * flip[None, None], Robot(*(part * flip[None, :2] for part in robots))
            inputs = [jax.vmap(features, (None, 0))(*view) for view in ((recent, robots), mirrored)]
            return jnp.stack(inputs), jnp.stack([answers, answers[:, MIRRORED]])

        return jax.lax.map(of_frame, jnp.arange(len(depths)))

    columns = records["depth"], records["draws"], driven["position"], driven["velocity"], records["goal"]
    found = wm.batching.vmap(of_episode, chunk=1)(*columns, jax.random.split(key, len(records["goal"])))
    inputs, answers = (part.reshape(-1, part.shape[-1]) for part in found)
    return inputs, answers


def train(inputs: np.ndarray, answers: np.ndarray, epochs: int, key: Array) -> tuple[Any, list[float]]:
    """The network's weights, and its loss in each epoch."""
    batch = min(BATCH, len(inputs))
    batches = len(inputs) // batch
    optimiser = optax.adamw(optax.cosine_decay_schedule(3e-3, epochs * batches), weight_decay=0.1)

    def loss(weights: Any, inputs: Array, answers: Array) -> Array:
        scores = jnp.asarray(Network().apply(weights, inputs))
        return optax.softmax_cross_entropy(scores, jax.nn.softmax(-answers / TEMPERATURE)).mean()

    @jax.jit
    def step(weights: Any, state: Any, *lesson: Array) -> tuple[Any, Any, Array]:
        value, slopes = jax.value_and_grad(loss)(weights, *lesson)
        updates, state = optimiser.update(slopes, state, weights)
        return optax.apply_updates(weights, updates), state, value

    weights = jax.jit(Network().init)(key, inputs[0])
    state, losses = optimiser.init(weights), []
    shuffler = np.random.default_rng(np.array(jax.random.key_data(key)))
    for _ in range(epochs):
        total = 0.0
        for rows in shuffler.permutation(len(inputs))[: batches * batch].reshape(batches, batch):
            weights, state, value = step(weights, state, inputs[rows], answers[rows])
            total += float(value)
        losses.append(total / batches)
    return weights, losses
