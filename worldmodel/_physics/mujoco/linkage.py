"""A model with joints and actuators, on mjx, with the solver settings that its file gives."""

import copy
from pathlib import Path
from typing import Self

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System
from jaxtyping import Array, Float
from mujoco import mjx

from ... import pose
from ..._geometry.scene import Scene
from ..interface import refuse_dt
from .links import link_bodies
from .mjx_steps import (
    Motion,
    brax_settings,
    brax_system,
    mjx_substep,
    substeps,
    touch_fields,
    touches,
    without_deadlock,
)
from .model_files import floor_geoms, read_model


class MjxLinkage:
    """Steps the joint state, and computes the bodies' poses and velocities from it."""

    settable: tuple[str, ...] = ("joint_position", "joint_velocity", "mass", "inertia", "friction", "color")

    def __init__(self, path: Path, *, dt: float, floor: bool) -> None:
        model = read_model(path, floor=floor)
        bodies = link_bodies(model)
        if not model.nv or not bodies:
            raise ValueError(f"{path} has no joint or no shape, so there is nothing to simulate")
        self._path, self._model = path.resolve(), model
        self._build(dt, tuple(model.opt.gravity.tolist()))
        self.bodies, self._links = tuple(bodies.values()), np.array(list(bodies))
        self.floor = bool(floor_geoms(model).any())
        self.rest_position = np.asarray(self._system.init_q)
        self.velocities, self.actuators = model.nv, model.nu

        # Each geom's body. Ground that is not drawn, such as a height field, counts as the floor.
        order = {link: index for index, link in enumerate(bodies)}
        owners = np.array([order.get(link, len(bodies)) for link in model.geom_bodyid])
        self._owners = np.where(floor_geoms(model), len(bodies), owners)

    def replace(self, *, dt: float, gravity: tuple[float, ...], floor: bool) -> Self:
        """The same model with these settings."""
        if (dt, gravity, floor) == (self._dt, self.gravity, self.floor):
            return self
        other = copy.copy(self) if floor == self.floor else type(self)(self._path, dt=dt, floor=floor)
        if other.floor != floor:
            raise ValueError(f"{self._path} has a floor of its own, which floor=False cannot remove")
        other._build(dt, gravity)
        return other

    def _build(self, dt: float, gravity: tuple[float, ...]) -> None:
        model: mujoco.MjModel = copy.copy(self._model)
        self._dt, self.gravity, self._substeps = dt, gravity, substeps(dt, model.opt.timestep)
        model.opt.timestep, model.opt.gravity = dt / self._substeps, gravity
        try:
            self._system = brax_system(model)
        except NotImplementedError as error:
            raise ValueError(f"{self._path} uses something that mjx cannot run: {error}") from None
        self._place = jax.jit(self._placement)

    def initial_state(self) -> tuple[Array, Array]:
        """The last accelerations, and the activations of actuators that have their own dynamics."""
        return jnp.zeros(self.velocities), jnp.zeros(self._system.na)

    def place(self, scene: Scene) -> Scene:
        return scene.replace(**self._place(scene.joint_position, scene.joint_velocity))

    def step(self, scene: Scene, controls: Float[Array, " actuators"], dt: Array | None, /) -> Scene:
        refuse_dt(dt, "mjx")
        motion = Motion(scene.joint_position, scene.joint_velocity, *(scene.solver or self.initial_state()))
        motion, touched = without_deadlock(self._advance)(scene, motion, controls)
        solver = None if scene.solver is None else (motion.qacc_warmstart, motion.act)
        moved = scene.replace(joint_position=motion.qpos, joint_velocity=motion.qvel, solver=solver)
        return self.place(moved.replace(**touch_fields(touched)))

    def _advance(self, scene: Scene, motion: Motion, controls: Array) -> tuple[Motion, Array]:
        system = self._with_values(scene)

        def substep(motion: Motion, _: None) -> tuple[Motion, Array]:
            motion, contact = mjx_substep(system, motion, controls, jnp.zeros((system.nbody, 6)))
            return motion, touches(contact, self._owners, len(self.bodies))

        motion, touched = jax.lax.scan(substep, motion, length=self._substeps)
        return motion, touched.any(axis=0)

    def _with_values(self, scene: Scene) -> System:
        system = self._system
        # A link's geoms can differ in friction. They keep their own until the link is given another.
        changed = scene.friction != np.array([body.friction for body in self.bodies], scene.friction.dtype)
        friction = jnp.where(
            jnp.append(changed, False)[self._owners],
            jnp.append(scene.friction, 0)[self._owners],
            system.geom_friction[:, 0],
        )
        return system.replace(
            body_mass=system.body_mass.at[self._links].set(scene.mass),
            body_inertia=system.body_inertia.at[self._links].set(scene.inertia),
            geom_friction=system.geom_friction.at[:, 0].set(friction),
        )

    @brax_settings()
    def _placement(self, position: Array, velocity: Array) -> dict[str, Array]:
        system, links = self._system, self._links
        data = mjx.make_data(system).replace(qpos=position, qvel=velocity)
        data = mjx.com_vel(system, mjx.com_pos(system, mjx.kinematics(system, data)))
        # MuJoCo gives each link's velocity at the centre of mass of its whole tree.
        angular, linear = data.cvel[links, :3], data.cvel[links, 3:]
        offset = data.xpos[links] - data.subtree_com[system.body_rootid[links]]
        return {
            "pose": pose.make(data.xpos[links], data.xquat[links]),
            "velocity": linear + jnp.cross(angular, offset),
            "angular_velocity": angular,
        }
