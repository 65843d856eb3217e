"""The task: a robot must cross a strip of ice on which balls slide about, and it sees them only through depth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import worldmodel as wm
from worldmodel_renderers.shapes import Sphere

RINK = np.array([1.2, 1.0])  # the obstacles' centres bounce back at this x and y, in metres
END = 1.35  # the robot starts at y = -END, and its goal is at y = END
ARRIVED = 0.15  # metres from the goal
OBSTACLE_SPEED = (0.3, 0.7)  # m/s, at the start
GUST = 0.07  # m/s: the deviation that a second of gusts adds to an obstacle's velocity
TOP_SPEED, TOP_ACCELERATION = 0.8, 4.0  # of the robot

# A driver's choices: eight headings at top speed, the first of them straight at the goal, or to stop.
TURNS = np.append(np.arange(8) * np.pi / 4, 0)
SPEEDS = np.append(np.full(8, TOP_SPEED), 0)


class Robot(NamedTuple):
    """All that a driver knows besides the depth image, each as x and y."""

    position: Array
    velocity: Array
    goal: Array

    def acceleration(self, choice: Any, dt: float) -> Array:
        """As much as the motors give towards the chosen velocity, which never leads out at the sides."""
        x, y = self.goal - self.position
        heading = jnp.arctan2(y, x) + jnp.asarray(TURNS)[choice]
        speed = jnp.minimum(jnp.asarray(SPEEDS)[choice], 4 * jnp.hypot(x, y))
        wanted = speed * jnp.stack([jnp.cos(heading), jnp.sin(heading)])
        room = 4 * (np.array([-RINK[0], RINK[0]]) - self.position[0])
        change = (wanted.at[0].set(jnp.clip(wanted[0], *room)) - self.velocity) / dt
        return change / jnp.maximum(1, jnp.linalg.norm(change) / TOP_ACCELERATION)


class Driver(NamedTuple):
    """`choose(memory, depth, robot)` gives the next memory and a choice."""

    memory: Any
    choose: Callable[[Any, Array, Robot], tuple[Any, Any]]


class Arena:
    def __init__(self, render: wm.Renderer, steps: int, sigma: float, outliers: float) -> None:
        self.render, self.world, self.steps = render, render.world, steps
        self.robot, *self.obstacles = bodies = self.world.bodies
        self.radii = np.array([body.shape.radius for body in bodies if isinstance(body.shape, Sphere)])
        alike = len(self.radii) == len(bodies) and len(set(self.radii[1:])) == 1
        if (
            not alike
            or not self.robot.actuated
            or any(body.actuated or body.fixed for body in self.obstacles)
        ):
            raise ValueError(
                "navigate needs bodies that are an actuated sphere, and then free spheres of one size"
            )
        if "depth" not in render.channels:
            raise ValueError(f"navigate needs the channel depth, not only {list(render.channels)}")
        self.sigma, self.outliers = sigma, outliers

    def noise(self, depth: Any, redundancy: float = 1) -> wm.DepthNoise:
        return wm.DepthNoise(depth, self.sigma, outliers=self.outliers, redundancy=redundancy)

    def scene(self, robot: Array, obstacles: Array, **more: Any) -> wm.Scene:
        """From the x and y of each."""
        places = jnp.concatenate([robot[None], obstacles])
        return self.world.scene(wm.pose.make(jnp.column_stack([places, self.radii])), **more)

    def episode(self, driver: Driver) -> Any:
        """The driver draws its random numbers last, so that a key gives every driver the same obstacles and gusts."""
        count, dt = len(self.obstacles), self.world.dt
        luck = jnp.asarray(numpyro.sample("layout", dist.Uniform().expand([1 + count, 4]).to_event(2)))
        start_x, goal_x = 0.8 * RINK[0] * (2 * luck[0, :2] - 1)
        places, velocities = RINK[None] * (2 * luck[1:, :2] - 1), any_velocity(luck[1:, 2:])
        start = self.scene(jnp.stack([start_x, -END]), places, velocity=jnp.pad(velocities, ((1, 0), (0, 1))))
        goal = numpyro.deterministic("goal", jnp.stack([goal_x, END]))
        gusts = dist.Normal(0, GUST * dt**0.5).expand([self.steps, count, 2]).to_event(3)
        gusts = jnp.asarray(numpyro.sample("gusts", gusts))

        def step(carry: tuple[wm.Scene, Any], t: Array) -> tuple[wm.Scene, Any]:
            scene, memory = carry
            depth = numpyro.sample("depth", self.noise(self.render(scene).depth))
            robot = Robot(scene.position[0, :2], scene.velocity[0, :2], jnp.asarray(goal))
            memory, choice = driver.choose(memory, jnp.asarray(depth), robot)

            velocities = kept_in(scene.position[1:, :2], scene.velocity[1:, :2] + gusts[t])
            scene = scene.replace(velocity=scene.velocity.at[1:, :2].set(velocities))
            force = scene.mass[0] * jnp.append(robot.acceleration(choice, dt), 0)
            return self.world.step(scene, force), memory

        return wm.rollout(step, (start, driver.memory), self.steps)

    def outcome(self, record: dict[str, Any]) -> tuple[float, float]:
        """When the robot arrives, and when it is first touched. Either may be infinite."""
        path = record["scene"][self.robot.name]["position"][:, :2]
        there = np.linalg.norm(path - record["goal"], axis=1) < ARRIVED
        arrival = there.argmax() * self.world.dt if there.any() else np.inf
        return float(arrival), wm.queries.collision_time(self.world, self.robot.name)(record)


def any_velocity(luck: Any) -> Array:
    """An obstacle's velocity under the prior, from two uniform numbers."""
    slowest, fastest = OBSTACLE_SPEED
    speed, heading = slowest + (fastest - slowest) * luck[..., 0], 2 * np.pi * luck[..., 1]
    return jnp.stack([speed * jnp.cos(heading), speed * jnp.sin(heading)], axis=-1)


def kept_in(positions: Array, velocities: Array) -> Array:
    """The velocities (obstacles, 2), turned round where they lead further out of the rink."""
    return jnp.where((abs(positions) > RINK[None]) & (positions * velocities > 0), -velocities, velocities)
