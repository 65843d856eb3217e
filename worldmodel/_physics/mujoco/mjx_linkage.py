"""Steps a loaded model's packed samples on brax's mjx pipeline, as `c_steps` does in C MuJoCo."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array

from ... import pose
from ..._geometry.bodies.hulls import MAX_CORNERS
from .mjx_steps import (
    Motion,
    System,
    brax_settings,
    brax_system,
    mjx,
    mjx_substep,
    prism,
    touches,
    without_deadlock,
)
from .model_files import START, Geom, ModelFile, builtin_defaults
from .packing import Packing, parts

# mjx takes a joint whose friction is exactly 0 to be locked, if the model has a row for it.
LEAST_JOINT_FRICTION = 1e-12


class MjxStepper:
    """Advances samples by `substeps`. With none, it only finds the bodies' motion and the sensors' readings."""

    def __init__(self, file: ModelFile, options: mujoco.MjModel, packing: Packing) -> None:
        self._packing, self._model = packing, _model_for_mjx(file)
        self._model.opt.timestep, self._model.opt.gravity = options.opt.timestep, options.opt.gravity
        self._model.dof_frictionloss[packing.entries["dof_frictionloss"]] = 1  # so that each gets a row
        try:
            self._system = brax_system(self._model)
        except NotImplementedError as error:
            raise ValueError(
                f"{file.path} uses something that mjx cannot run: {error}. C MuJoCo can, with physics='mujoco' on a "
                "CPU: set JAX_PLATFORMS=cpu."
            ) from None

    def step(self, substeps: int, given: Array) -> tuple[Array, Array]:
        return jax.vmap(without_deadlock(partial(self._advance, substeps)))(given)

    def jacobian(self, substeps: int, columns: np.ndarray, given: Array) -> tuple[Array]:
        advance = without_deadlock(partial(self._advance, substeps))

        def one(given: Array) -> Array:
            derivative = jax.jacfwd(lambda values: advance(given.at[columns].set(values))[0])
            return derivative(given[columns]).T.ravel()

        return (jax.vmap(one)(given),)

    @brax_settings()
    def _advance(self, substeps: int, vector: Array) -> tuple[Array, Array]:
        given, links = parts(vector, self._packing.given), self._packing.links
        system = self._with_values(given)
        mocap = {
            "mocap_pos": given["mocap_pos"].reshape(-1, 3),
            "mocap_quat": given["mocap_quat"].reshape(-1, 4),
        }
        motion = Motion(*(given[name] for name in Motion._fields))

        def substep(motion: Motion, _: None) -> tuple[Motion, tuple[Array, Array]]:
            motion, state = mjx_substep(system, motion, given["ctrl"], **mocap)
            return motion, (
                self._contact_forces(state),
                touches(state.contact, self._packing.owners, len(links)),
            )

        force, touched = jnp.zeros((len(links), 3)), jnp.zeros((len(links) + 1,) * 2, bool)
        if substeps:
            motion, (forces, touching) = jax.lax.scan(substep, motion, length=substeps)
            force, touched = forces.mean(axis=0), touching.any(axis=0)

        time = given["time"][0] + substeps * system.opt.timestep
        data = mjx.make_data(system).replace(**motion._asdict(), **mocap, ctrl=given["ctrl"], time=time)
        if system.nsensor:
            data = mjx.forward(system, data)
        else:
            data = mjx.com_vel(system, mjx.com_pos(system, mjx.kinematics(system, data)))
        # MuJoCo gives each link's velocity at the centre of mass of its whole tree.
        spin, offset = data.cvel[links, :3], data.xpos[links] - data.subtree_com[system.body_rootid[links]]
        velocity = data.cvel[links, 3:] + jnp.cross(spin, offset)
        bodies = jnp.hstack([pose.make(data.xpos[links], data.xquat[links]), spin, velocity, force])
        found = motion._asdict() | {"bodies": bodies.ravel(), "sensordata": data.sensordata}
        results = jnp.concatenate([found[name] for name in self._packing.results])
        sound = jnp.isfinite(vector).all() & (abs(results) < mujoco.mjMAXVAL).all()
        return jnp.where(sound, results, jnp.nan), touched

    def _with_values(self, given: dict[str, Array]) -> System:
        given = given | {"dof_frictionloss": jnp.maximum(given["dof_frictionloss"], LEAST_JOINT_FRICTION)}
        fields = {}
        for field, entries in self._packing.entries.items():
            array = getattr(self._system, field)
            fields[field] = array.ravel().at[entries].set(given[field]).reshape(array.shape)
        system = self._system.replace(**fields)
        return system.tree_replace(_constants(system, self._model))

    def _contact_forces(self, state: Any) -> Array:
        count = len(self._packing.links)
        forces, contact = jnp.zeros((count + 1, 3)), state._impl.contact
        for dimension in np.unique(contact.dim).tolist():
            wrenches, rows = mjx._src.support.contact_force_dim(self._system, state, dimension)
            force = jnp.einsum("ci,cij->cj", wrenches[:, :3], contact.frame[rows])
            first, second = jnp.asarray(self._packing.owners)[contact.geom[rows].T]
            forces = forces.at[first].add(-force).at[second].add(force)
        return forces[:count]


def _constants(system: System, model: mujoco.MjModel) -> dict[str, Array]:
    """What `mj_setConst` derives from the masses, which mjx has no function for.

    A constraint's softness is scaled by the inverse inertia J M⁻¹ Jᵀ that it feels at qpos0, averaged over its axes.
    """
    data = mjx.com_pos(system, mjx.kinematics(system, mjx.make_data(system)))
    data = mjx.tendon_armature(system, mjx.crb(system, mjx.tendon(system, data)))
    inertia = mjx.full_m(system, data)
    inverse = jnp.linalg.inv(inertia)

    def weights(jacobians: Array) -> Array:
        return jnp.einsum("...i,ij,...j->...", jacobians, inverse, jacobians)

    inside = np.eye(model.nbody)  # whether the column's link is in the row's subtree
    for link in range(model.nbody - 1, 0, -1):
        inside[model.body_parentid[link]] += inside[link]
    jacobians = jax.vmap(partial(mjx.jac, system, data))(data.xipos, jnp.arange(model.nbody))
    body = weights(jnp.stack(jacobians, axis=1).swapaxes(2, 3)).mean(axis=2)
    body = jnp.where(body < mujoco.mjMINVAL, body[:, ::-1], body)

    # A ball joint has one weight for its three axes, and a free joint two.
    group = 2 * model.dof_jntid + (np.arange(model.nv) - model.jnt_dofadr[model.dof_jntid]) // 3
    same = group[:, None] == group
    moments = mjx.transmission(system, data)._impl.actuator_moment
    return {
        "body_subtreemass": inside @ system.body_mass,
        "body_invweight0": body,
        "dof_invweight0": same @ jnp.diag(inverse) / same.sum(axis=1),
        "tendon_invweight0": weights(data._impl.ten_J),
        "actuator_acc0": jnp.linalg.norm(moments @ inverse, axis=1),
        "stat.meaninertia": jnp.diag(inertia).mean(),
    }


def _model_for_mjx(file: ModelFile) -> mujoco.MjModel:
    """The same model with simpler hulls, and with prisms for cylinders, which mjx cannot collide with polyhedra."""
    spec = file.spec_for_physics()
    if (start := spec.numeric(START)) is not None:  # brax would check its size
        spec.delete(start)
    model = spec.compile()
    for mesh in spec.meshes:
        mesh.maxhullvert = MAX_CORNERS if mesh.maxhullvert < 0 else min(mesh.maxhullvert, MAX_CORNERS)
    if np.isin(model.geom_type, [Geom.mjGEOM_BOX, Geom.mjGEOM_MESH]).any():
        for geom in [geom for geom in spec.geoms if geom.type == Geom.mjGEOM_CYLINDER]:
            if not np.isnan(geom.fromto[0]):
                start, end = geom.fromto.reshape(2, 3)
                geom.pos, geom.alt.type = (start + end) / 2, mujoco.mjtOrientation.mjORIENTATION_ZAXIS
                geom.alt.zaxis, geom.fromto[0] = end - start, np.nan
            radius, half_length, _ = model.geom_size[geom.id]
            corners = prism(radius, 2 * half_length).vertices.ravel()
            mesh = spec.add_mesh(builtin_defaults(), name=f"worldmodel prism {geom.id}", uservert=corners)
            geom.type, geom.meshname = Geom.mjGEOM_MESH, mesh.name
    return spec.compile()
