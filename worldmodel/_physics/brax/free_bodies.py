"""Free bodies on any of brax's own pipelines."""

import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import brax.contact
import jax
import jax.numpy as jnp
import numpy as np
from brax.base import System
from jaxtyping import Array, Float

from worldmodel_renderers.shapes import Sphere

from ... import pose
from ..._geometry.bodies import Body
from ..._geometry.scene import Scene
from ..interface import mass_frames, refuse_dt, substeps, touch_fields
from ..mujoco.mjx_steps import Motion, brax_settings, mjx_substep, touches, without_deadlock
from .system import FreeBodySystem

LONGEST_SUBSTEP = 0.002

# Absent bodies are moved this many metres up, one above the other, where they touch nothing.
PARKING = 1000.0

KNOWN_FAULTS = {
    "positional": "gets friction wrong: bodies slide about half as far as they should",
    "generalized": "slides 41 % too far along a diagonal, and lets stacks drift",
}


class StockPipeline:
    """Steps a scene by writing its values into a brax system, and its bodies into the system's links."""

    def __init__(
        self, name: str, bodies: Sequence[Body], *, dt: float, gravity: Sequence[float], floor: bool
    ) -> None:
        _check_supported(name, bodies)
        self._name, self._substeps = name, substeps(dt, LONGEST_SUBSTEP)
        self._timestep = dt / self._substeps
        self._built = FreeBodySystem(
            bodies, timestep=self._timestep, gravity=gravity, floor=floor, for_mjx=name == "mjx"
        )
        self._fixed = np.array([body.fixed for body in bodies])

    def initial_state(self) -> Array:
        """The last accelerations, from which mjx starts its solver."""
        return jnp.zeros(6 * len(self._built.movable))

    def step(self, scene: Scene, force: Float[Array, "bodies 3"], dt: Array | None, /) -> Scene:
        refuse_dt(dt, self._name)
        warm = self.initial_state() if scene.solver is None else scene.solver
        changes = without_deadlock(self._advance)(scene.replace(solver=warm), force)
        return scene.replace(**changes | ({"solver": None} if scene.solver is None else {}))

    def _advance(self, scene: Scene, force: Array) -> dict[str, Array]:
        built, links, count = self._built, self._built.movable, len(self._fixed)
        parked = pose.make(PARKING * np.outer(np.arange(1, count + 1), (0, 0, 1)))
        present = scene.present[:, None]
        poses = jnp.where(present, scene.pose, parked)
        system = built.with_values(scene, poses)
        # These pipelines have no rolling friction, and no moving fixed body. NaN flags the episode as diverged.
        drags = (
            self._fixed & scene.present & (scene.velocity.any(axis=1) | scene.angular_velocity.any(axis=1))
        )
        force = jnp.where((scene.rolling_friction[:, None] > 0) | drags.any(), jnp.nan, force)

        # A free joint has its linear velocity in the world frame, and its angular velocity in its own.
        centers = mass_frames(built.bodies, scene)
        frames = pose.compose(poses, centers)
        linear = scene.velocity + jnp.cross(scene.angular_velocity, frames[:, :3] - poses[:, :3])
        angular = pose.rotate(pose.quaternion_inverse(frames[:, 3:]), scene.angular_velocity)
        speeds = jnp.where(present, jnp.concatenate([linear, angular], axis=1), 0)
        motion = Motion(frames[links].ravel(), speeds[links].ravel(), scene.solver, jnp.zeros(0))
        force = jnp.where(present, force, 0)[links]

        def substep(motion: Motion, _: None) -> tuple[Motion, Array]:
            motion, contact = self._substep(system, motion, force)
            return motion, touches(contact, np.where(built.is_floor, count, built.owner), count)

        motion, touched = jax.lax.scan(substep, motion, length=self._substeps)

        frames = frames.at[links].set(motion.qpos.reshape(-1, 7))
        speeds = speeds.at[links].set(motion.qvel.reshape(-1, 6))
        poses = pose.compose(frames, pose.inverse(centers))
        angular = pose.rotate(frames[:, 3:], speeds[:, 3:])
        linear = speeds[:, :3] - jnp.cross(angular, frames[:, :3] - poses[:, :3])
        moves = present & ~self._fixed[:, None]
        return {
            "pose": jnp.where(moves, poses, scene.pose),
            "velocity": jnp.where(moves, linear, scene.velocity),
            "angular_velocity": jnp.where(moves, angular, scene.angular_velocity),
            "solver": motion.qacc_warmstart,
            **touch_fields(touched.any(axis=0)),
        }

    @brax_settings()
    def _substep(self, system: System, motion: Motion, force: Float[Array, "links 3"]) -> tuple[Motion, Any]:
        if self._name == "mjx":
            wrench = jnp.pad(force, ((1, 0), (0, 3)))
            motion, state = mjx_substep(system, motion, jnp.zeros(0), xfrc_applied=wrench)
            return motion, state.contact
        # The other pipelines take no outside force, so it goes in as a change of velocity.
        pipeline = import_module(f"brax.{self._name}.pipeline")
        kick = jnp.pad(force * self._timestep / system.link.inertia.mass[:, None], ((0, 0), (0, 3)))
        before = pipeline.init(system, motion.qpos, motion.qvel + kick.ravel())
        after = pipeline.step(system, before, jnp.zeros(0))
        return motion._replace(qpos=after.q, qvel=after.qd), brax.contact.get(system, before.x)


def _check_supported(name: str, bodies: Sequence[Body]) -> None:
    """Refuse what a pipeline cannot do, and warn of what it is known to get wrong."""
    if all(body.fixed for body in bodies):
        raise ValueError(f"physics={name!r} needs at least one body that is not fixed")
    for body in bodies:
        if body.rolling_friction:
            raise ValueError(
                f"body {body.name!r} has rolling_friction, which only physics='impulse' supports"
            )
    fault = KNOWN_FAULTS.get(name)
    if name == "spring" and sum(not isinstance(body.shape, Sphere) for body in bodies) > 1:
        fault = "often gains energy, or explodes, when two bodies that are not spheres collide"
    if fault:
        warnings.warn(f"physics={name!r} {fault}. 'impulse' and 'mjx' do not.", stacklevel=7)
