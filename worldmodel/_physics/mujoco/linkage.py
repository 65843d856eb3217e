"""The physics of a loaded model: from a scene to MuJoCo's state and parameters, and back."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, Float

from ... import pose
from ..._geometry.bodies import Body
from ..._geometry.scene import Scene
from ..interface import Joint, refuse_dt, substeps, touch_fields
from .links import cameras, labels, name_of
from .model_files import ModelFile, has_floor, start_position
from .packing import BODY_RESULTS, Packing
from .parameters import Parameters
from .stepper import Stepper


class MujocoLinkage:
    """Steps the joint state, and computes the bodies' poses and velocities from it. `Linkage` has the attributes."""

    def __init__(
        self, path: Path, *, dt: float, floor: bool, physics: str, bodies: Sequence[Body], free_root: bool
    ) -> None:
        self._read = partial(ModelFile, path.absolute(), bodies=bodies, free_root=free_root)
        self._file = file = self._read(floor=floor)
        own, self._links = file.own, np.array(list(file.links))
        self.bodies, self.floor = tuple(file.links.values()), has_floor(file.model)
        self.cameras, self.labels = cameras(own, file.links), labels(own, file.links)
        self.joints = tuple(self._joint(index) for index in range(own.njnt))
        self.actuator_names = tuple(name_of(own, "actuator", index) for index in range(own.nactuator))
        self.controls = own.nu
        self.control_range = np.where(own.actuator_ctrllimited[:, None], own.actuator_ctrlrange, np.nan)

        mocap = file.model.body_mocapid[self._links]
        self._mocap = np.flatnonzero(mocap >= 0)[np.argsort(mocap[mocap >= 0])]
        self._added = np.flatnonzero((self._links >= own.nbody) & (mocap < 0))
        self.placed_by_pose = tuple(self.bodies[index].name for index in (*self._mocap, *self._added))
        self.start = {
            "pose": np.hstack([file.model.body_pos, file.model.body_quat])[self._links],
            "joint_position": start_position(own),
            "joint_velocity": np.zeros(own.nv),
            "activation": np.zeros(own.na),
            "warm_start": np.zeros(file.model.nv),
            "sensor_data": np.zeros(own.nsensordata),
            "joint_damping": own.dof_damping[own.jnt_dofadr],
            "joint_friction": own.dof_frictionloss[own.jnt_dofadr],
            "armature": own.dof_armature[own.jnt_dofadr],
            "gain": own.actuator_gainprm[:, 0],
        }
        self._configure(dt, tuple(own.opt.gravity.tolist()), physics)

    def replace(self, *, dt: float, gravity: tuple[float, ...], floor: bool, physics: str) -> Self:
        if (dt, gravity, floor, physics) == (self._dt, self.gravity, self.floor, self._physics):
            return self
        other = copy.copy(self)
        if floor != self.floor:
            other._file, other.floor = self._read(floor=floor), floor
            if has_floor(other._file.model) != floor:
                raise ValueError(
                    f"{self._file.path} decides its own ground, which floor={floor} cannot change"
                )
        other._configure(dt, gravity, physics)
        return other

    def initial_state(self) -> None:
        """The solver's warm start is a field of the scene, so that a record holds it."""

    def place(self, scene: Scene) -> Scene:
        return scene.replace(**self._place(scene))

    def step(self, scene: Scene, controls: Float[Array, " controls"], dt: Array | None, /) -> Scene:
        refuse_dt(dt, self._physics)
        return scene.replace(**self._changes(scene, controls, self._substeps))

    def to_mjcf(self, scene: Scene) -> str:
        for body, moments in zip(self.bodies, np.sort(scene.inertia).astype(float), strict=True):
            if moments[2] > (moments[0] + moments[1]) * (1 + 1e-6):
                raise ValueError(
                    f"the inertia of {body.name!r} is {moments.tolist()}, which no rigid body has and MuJoCo would "
                    "refuse: each moment must be at most the sum of the other two"
                )
        spec = self._file.spec_with_looks()
        self._set_options(spec.option)
        for index in (*self._mocap, *self._added):
            body = spec.bodies[self._links[index]]
            body.pos, body.quat = np.split(np.asarray(scene.pose[index], float), [3])
        if (old := spec.key("scene")) is not None:
            spec.delete(old)
        state = jax.jit(self._state)(scene)
        spec.add_key(name="scene", **{name: _decimal(state[name]) for name in ("qpos", "qvel", "act")})

        model = spec.compile()
        parameters = Parameters(model, self._file.links, len(self.joints))
        for field, values in jax.jit(parameters.values)(scene).items():
            entries, array = parameters.entries[field], getattr(model, field).reshape(-1)
            unchanged = np.isclose(values, array[entries], rtol=3e-7, atol=0)
            array[entries] = np.where(unchanged, array[entries], _decimal(values))
        # Rounding can put the moments of a flat body just past what MuJoCo allows.
        others = model.body_inertia.sum(axis=1, keepdims=True) - model.body_inertia
        model.body_inertia = np.where(model.body_inertia > others, others * (1 - 1e-12), model.body_inertia)
        spec.copy_back(model)
        spec.compiler.savecompiled = False  # or numbers have six digits
        return str(spec.to_xml())

    def _joint(self, index: int) -> Joint:
        own = self._file.own
        positions, velocities = np.append(own.jnt_qposadr, own.nq), np.append(own.jnt_dofadr, own.nv)
        is_free = own.jnt_type[index] == mujoco.mjtJoint.mjJNT_FREE
        return Joint(
            name_of(own, "joint", index),
            slice(*positions[index : index + 2].tolist()),
            slice(*velocities[index : index + 2].tolist()),
            self._file.links[own.jnt_bodyid[index]].name if is_free else None,
        )

    def _configure(self, dt: float, gravity: tuple[float, ...], physics: str) -> None:
        if physics not in ("mujoco", "mjx"):
            raise ValueError(f"a loaded model runs on physics='mujoco' or 'mjx', not {physics!r}")
        self._dt, self.gravity, self._physics = dt, gravity, physics
        model = copy.copy(self._file.model)
        self._substeps = self._set_options(model.opt)
        self._parameters = parameters = Parameters(model, self._file.links, len(self.joints))
        packing = Packing(model, self._links, parameters.owners, parameters.entries)
        self._stepper = Stepper(self._file, model, packing, only_mjx=physics == "mjx")
        self._place = jax.jit(lambda scene: self._changes(scene, jnp.zeros(self.controls), 0))

    def _set_options(self, options: Any) -> int:
        """Make a whole number of substeps fill a step, and return it."""
        count = substeps(self._dt, self._file.own.opt.timestep)
        options.timestep, options.gravity = self._dt / count, self.gravity
        return count

    def _changes(self, scene: Scene, controls: Array, substeps: int) -> dict[str, Array]:
        """The fields that so many substeps change. With none, those that follow from the state."""
        own, values = self._file.own, self._parameters.values(scene)
        # Only a clock sensor can tell the time, so its reading keeps it. NaN makes the sample diverge.
        clocks = own.sensor_adr[own.sensor_type == mujoco.mjtSensor.mjSENS_CLOCK]
        time = jax.lax.stop_gradient(scene.sensor_data[clocks[:1]].sum(keepdims=True))
        drags = scene.velocity[self._mocap].any() | scene.angular_velocity[self._mocap].any()
        time = jnp.where(self._parameters.are_possible(values) & ~drags, time, jnp.nan)
        results, touched = self._stepper(
            self._state(scene) | values | {"time": time, "ctrl": controls}, substeps
        )

        poses, spin, velocity, force = jnp.split(
            results["bodies"].reshape(-1, BODY_RESULTS), [7, 10, 13], axis=1
        )
        placed = {
            "pose": poses,
            "velocity": velocity,
            "angular_velocity": spin,
            "sensor_data": results["sensordata"],
        }
        if not substeps:
            return placed
        return placed | {
            "joint_position": results["qpos"][: own.nq],
            "joint_velocity": results["qvel"][: own.nv],
            "activation": results["act"],
            "warm_start": results["qacc_warmstart"],
            "contact_force": force,
            **touch_fields(touched),
        }

    def _state(self, scene: Scene) -> dict[str, Array]:
        """The scene as fields of mjData. The free joints of added bodies come after the file's joints."""
        poses = scene.pose[self._added]
        # A free joint has its linear velocity in the world's frame, and its angular velocity in its own.
        spin = pose.rotate(pose.quaternion_inverse(poses[:, 3:]), scene.angular_velocity[self._added])
        return {
            "qpos": jnp.append(scene.joint_position, poses),
            "qvel": jnp.append(scene.joint_velocity, jnp.hstack([scene.velocity[self._added], spin])),
            "act": scene.activation,
            "qacc_warmstart": jax.lax.stop_gradient(scene.warm_start),
            "mocap_pos": scene.position[self._mocap].ravel(),
            "mocap_quat": scene.quaternion[self._mocap].ravel(),
        }


def _decimal(values: Any) -> np.ndarray:
    """The shortest decimals that round to these floats, so that 0.1 is not written as 0.10000000149."""
    return np.asarray(values).astype(str).astype(float)
