"""A robot must cross a strip of ice on which balls slide about, and it sees them only through depth."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

import worldmodel as wm
from worldmodel_renderers.shapes import Sphere

RINK = np.array([1.2, 1.0])  # the balls' centres bounce back at this x and y, in metres
END, ARRIVED = 1.35, 0.15  # the robot goes from y = -END to within ARRIVED of a goal at y = END
BALL_SPEED = (0.3, 0.7)  # m/s, at the start
GUST = 0.07  # m/s: the deviation that a second of gusts adds to a ball's velocity
TOP_SPEED, TOP_ACCELERATION = 0.8, 4.0  # of the robot

# A driver's choices: eight headings at top speed, the first of them straight at the goal, or to stop.
TURNS, SPEEDS = np.append(np.arange(8) * np.pi / 4, 0), np.append(np.full(8, TOP_SPEED), 0)

# The usual size of a shift in m/s, and the share of it that a ball keeps as velocity: in the first frame, which
# places the ball, in the second, which shows its velocity, and in all the others.
SHIFTS, KEPT = np.array([7.0, 0.4, 0.04]), np.array([0, 1, 0.6])
REDUNDANCY = 2.0  # a smoother likelihood needs fewer stages of tempering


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
        sideways = jnp.clip(speed * jnp.cos(heading), *(4 * (RINK[0] * np.array([-1, 1]) - self.position[0])))
        change = (jnp.stack([sideways, speed * jnp.sin(heading)]) - self.velocity) / dt
        return change / jnp.maximum(1, jnp.linalg.norm(change) / TOP_ACCELERATION)


class Rink:
    def __init__(self, render: wm.Renderer, steps: int, depth_noise: float, outliers: float) -> None:
        self.render, self.world, self.steps = render, render.world, steps
        self.noise = partial(wm.DepthNoise, sigma=depth_noise, outliers=outliers, redundancy=REDUNDANCY)
        robot, *balls = bodies = self.world.bodies
        self.radii = np.array([body.shape.radius for body in bodies if isinstance(body.shape, Sphere)])
        are_alike = len(self.radii) == len(bodies) and len(set(self.radii[1:])) == 1
        if not (are_alike and robot.actuated) or any(ball.actuated or ball.fixed for ball in balls):
            raise ValueError("navigate needs an actuated sphere, and then free spheres of one size")
        self.balls = wm.World(balls, dt=self.world.dt, floor=False, gravity=0)
        self.start = jax.jit(self.balls.scene)(wm.pose.make(np.outer(self.radii[1:], (0, 0, 1))))

    def episode(self, with_camera: bool = True) -> None:
        """What the robot believes of the balls. Shifts stand for gusts, and their long tails find a lost ball."""

        def step(balls: wm.Scene, t: Array) -> wm.Scene:
            size, kept = (jnp.asarray(each)[jnp.minimum(t, 2)] for each in (SHIFTS, KEPT))
            shift = size * numpyro.sample("shift", dist.StudentT(3).expand([len(balls.pose), 2]).to_event(2))
            balls = balls.replace(
                pose=balls.pose.at[:, :2].add(self.world.dt * shift),
                velocity=balls.velocity.at[:, :2].add(kept * shift.clip(-1.5, 1.5)),
            )
            places = numpyro.deterministic("position", balls.position[:, :2])
            if with_camera:
                robot = numpyro.sample("robot", dist.Normal(0, END).expand([2]).to_event(1))
                numpyro.sample("depth", self.noise(self.render(self.scene(robot, places)).depth))
            return self.balls.step(balls.replace(velocity=kept_in(balls.position, balls.velocity)))

        wm.rollout(step, self.start, self.steps)

    @partial(jax.jit, static_argnums=0)
    def scene(self, robot: Array, balls: Array) -> wm.Scene:
        return self.world.scene(wm.pose.make(jnp.column_stack([jnp.vstack([robot, balls]), self.radii])))

    def drive(self, driver: Callable[[Array, Robot], Any], key: Array) -> dict[str, Any]:
        """Let a driver cross the real rink, until it arrives. A key gives every driver the same balls and gusts."""
        rng = np.random.default_rng(np.array(jax.random.key_data(key)))
        count, dt = len(self.balls.bodies), self.world.dt
        start, goal = np.column_stack([0.8 * RINK[0] * rng.uniform(-1, 1, 2), (-END, END)])
        speeds, headings = rng.uniform(*BALL_SPEED, count), rng.uniform(0, 2 * np.pi, count)
        pushes = GUST * dt**0.5 * rng.normal(size=(self.steps, count, 2))
        pushes[0] += np.transpose(speeds * [np.cos(headings), np.sin(headings)])
        scene = self.scene(start, rng.uniform(-RINK, RINK, (count, 2)))
        rows, arrival, first_touch = [], np.inf, np.inf
        for t, push in enumerate(pushes):
            depth, robot, balls, touched = jax.device_get(self._sense(scene, goal, key, t))
            first_touch = min(first_touch, t * dt if touched else np.inf)
            if np.linalg.norm(robot.position - goal) < ARRIVED:
                arrival = t * dt
                break
            rows.append({"depth": depth, "robot": robot, "balls": balls})
            scene = self._move(scene, robot, driver(depth, robot), push)
        return wm.stack(rows) | {"arrival": arrival, "first_touch": first_touch}

    @partial(jax.jit, static_argnums=0)
    def _sense(self, scene: wm.Scene, goal: Array, key: Array, t: Array) -> tuple[Any, Robot, Array, Array]:
        depth = self.noise(self.render(scene).depth).sample(jax.random.fold_in(key, t))
        robot = Robot(scene.position[0, :2], scene.velocity[0, :2], goal)
        return depth, robot, scene.position[1:, :2], scene.touched[0].any()

    @partial(jax.jit, static_argnums=0)
    def _move(self, scene: wm.Scene, robot: Robot, choice: Array, push: Array) -> wm.Scene:
        velocity = kept_in(scene.position[1:], scene.velocity[1:].at[:, :2].add(push))
        force = scene.mass[0] * jnp.append(robot.acceleration(choice, self.world.dt), 0)
        return self.world.step(scene.replace(velocity=scene.velocity.at[1:].set(velocity)), force)


@jax.jit
def kept_in(position: Array, velocity: Array) -> Array:
    """The balls' velocities, turned round where they lead further out of the rink."""
    is_leaving = (abs(position) > np.append(RINK, np.inf)[None]) & (position * velocity > 0)
    return jnp.where(is_leaving, -velocity, velocity)
