"""The posterior over the obstacles, by rendering guesses and comparing them with the depth image.

It is a factored particle filter. A particle holds every obstacle's x, y and velocity, and they move together, but
each obstacle is weighed and resampled by itself, which takes far fewer particles than weighing them all at once.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

import worldmodel as wm

from .arena import GUST, RINK, Arena, any_velocity, kept_in

REDUNDANCY = 4.0  # so that a few hundred particles can cover the likelihood's peak
LOG_ODDS_OF_LOSS = -10.0  # that an obstacle is not where the filter has followed it to
SURPRISES = 0.1  # the share of particles whose velocity jumps, as in a bounce that was not foreseen
JUMP = 11.0  # times a gust
JITTER = 0.004  # metres
FAR_AWAY = -100.0


class Tracker:
    def __init__(self, arena: Arena) -> None:
        self.arena, self.camera, self.radius = arena, arena.render.camera, arena.radii[1]
        camera = self.camera
        self.to_camera = wm.pose.inverse(np.array(camera.pose))
        corners = np.array([(x * RINK[0], y * RINK[1], self.radius) for x in (-1, 1) for y in (-1, 1)])
        nearest = max(float(wm.pose.apply(self.to_camera, corners)[:, 2].min()), self.radius)
        side = math.ceil(2.2 * self.radius * max(camera.fx, camera.fy) / nearest) + 1
        self.window = min(side, camera.height), min(side, camera.width)
        # A guess changes only the few pixels around its obstacle, so only those are drawn and scored.
        self.lone = wm.World(arena.obstacles[:1], floor=False)
        self.peek = wm.renderer(self.lone, camera, channels=["depth"], window=self.window)

    def start(self, particles: int) -> Array:
        """No obstacle has been found yet. They are put out of sight, so that fresh guesses take their place."""
        return jnp.zeros((particles, len(self.arena.obstacles), 4)).at[..., :2].set(FAR_AWAY)

    def advance(self, state: Array, noise: Array) -> Array:
        """One step of (obstacles, 4), given standard normal (obstacles, 2). It is cheaper than the physics."""
        dt, places = self.arena.world.dt, state[:, :2]
        velocities = kept_in(places, state[:, 2:] + GUST * dt**0.5 * noise)
        places += dt / 2 * velocities
        # Halfway through the step, discs that overlap and are closing bounce as equal elastic ones do.
        apart, closing = places[:, None] - places[None], velocities[:, None] - velocities[None]
        squared, approach = (apart**2).sum(axis=-1), (apart * closing).sum(axis=-1)
        pushes = jnp.where((squared < (2 * self.radius) ** 2) & (approach < 0), approach / squared, 0)
        velocities -= (pushes[..., None] * apart).sum(axis=1)
        return jnp.concatenate([places + dt / 2 * velocities, velocities], axis=1)

    def update(self, particles: Array, depth: Array, robot: Array, key: Any) -> Array:
        """From the particles of the last frame to those of this one."""
        count, obstacles, _ = particles.shape
        # One draw serves the whole update, since each takes about a second to compile.
        luck = jax.random.uniform(key, (count, obstacles, 9), minval=1e-6, maxval=1 - 1e-6)
        normal = jax.scipy.special.ndtri(luck[..., :4])
        gusts = jnp.where(luck[..., 4:5] < SURPRISES, JUMP, 1) * normal[..., 2:]
        particles = jax.vmap(self.advance)(particles.at[..., :2].add(JITTER * normal[..., :2]), gusts)

        def one(index: Array, particles: Array) -> Array:
            others = np.arange(obstacles + 1) != index + 1
            rest = self.arena.render(
                self.arena.scene(robot, particles.mean(axis=0)[:, :2], present=others)
            ).depth
            guesses = self._resampled(particles[:, index], depth, rest, luck[:, index, 5:])
            return particles.at[:, index].set(guesses)

        return jax.lax.fori_loop(0, obstacles, one, particles)

    def matched(self, record: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
        """To score a finished episode: the true states, and its draws with the obstacles put in the same order."""
        bodies = [record["scene"][body.name] for body in self.arena.obstacles]
        truth = np.stack(
            [np.hstack([body["position"][:, :2], body["velocity"][:, :2]]) for body in bodies], axis=1
        )
        ordered = []
        for true, draws in zip(truth, record["draws"], strict=True):
            _, order = linear_sum_assignment(cdist(true[:, :2], draws.mean(axis=0)[:, :2]))
            ordered.append(draws[:, order])
        return truth, np.array(ordered)

    def _resampled(self, guesses: Array, depth: Array, rest: Any, luck: Array) -> Array:
        """`rest` is the image without this obstacle. Some fresh guesses compete, to find it at first or anew."""
        count, fresh = len(guesses), len(guesses) // 4
        points, unexplained = unexplained_points(self.arena, depth, rest)
        spots = points[_picks(unexplained + 1e-9, luck[:fresh, 0])]
        rays = spots - np.array([self.camera.pose[:3]])
        centres = spots + 0.8 * self.radius * rays / jnp.linalg.norm(rays, axis=1, keepdims=True)
        places = jnp.concatenate([guesses[:, :2], centres[:, :2]])

        scores = jax.vmap(self._evidence, (0, None, None))(places, depth, rest)
        chosen = _picks(jax.nn.softmax(scores.at[count:].add(LOG_ODDS_OF_LOSS)), luck[:, 1])
        followed = guesses[jnp.minimum(chosen, count - 1), 2:]
        velocities = jnp.where(chosen[:, None] < count, followed, any_velocity(luck[:, 2:]))
        return jnp.concatenate([places[chosen], velocities], axis=1)

    def _evidence(self, place: Array, depth: Array, rest: Array) -> Array:
        """The log likelihood of an obstacle at `place`, less that of none."""
        camera, centre = self.camera, jnp.append(place, self.radius)
        pixel = camera.project(wm.pose.apply(self.to_camera, centre))[::-1]
        corner = jnp.round(pixel - (np.array(self.window) - 1) / 2).astype(int)
        corner = jnp.clip(corner, 0, np.subtract(depth.shape, self.window))
        ball = jnp.asarray(self.peek(self.lone.scene(wm.pose.make(centre[None])), corner=corner).depth)
        seen, without = (jax.lax.dynamic_slice(image, list(corner), self.window) for image in (depth, rest))
        with_ball = jnp.where((ball > 0) & ((ball < without) | (without == 0)), ball, without)
        there, not_there = (
            self.arena.noise(image, REDUNDANCY).log_prob(seen) for image in (with_ball, without)
        )
        return there - not_there


def unexplained_points(arena: Arena, depth: Array, expected: Any) -> tuple[Array, Array]:
    """Each pixel's point in the world, and whether it could be on an obstacle that `expected` lacks."""
    camera = arena.render.camera
    rows, columns = np.indices(depth.shape)
    rays = camera.unproject(columns, rows)
    points = wm.pose.apply(np.array(camera.pose), (rays * depth[..., None]).reshape(-1, 3))
    nearer = (depth > 0) & ((depth < expected - 4 * arena.sigma) | (expected == 0))
    return points, nearer.ravel() & (abs(points[:, 2] - arena.radii[1]) < arena.radii[1] + 2 * arena.sigma)


def _picks(weights: Array, luck: Array) -> Array:
    """An index for each uniform number, with chances in proportion to the weights."""
    sums = jnp.cumsum(weights)
    return jnp.searchsorted(sums, luck * sums[-1])
