"""Stepping a brax `System`. It is read on every call, so values changed with `tree_replace` take effect."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import mujoco
import numpy as np
from brax import base
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Float

from ... import pose
from ..._geometry.bodies.hulls import simple_hull
from ..formulas.contacts import Material, mix
from ..layout import Kind, Layout, Part
from .stepper import Bodies, Motion, Parts, Stepper

# MuJoCo's numbers for the types of geom.
_PLANE = 0
_KINDS = {2: Kind.SPHERE, 3: Kind.CAPSULE, 5: Kind.CYLINDER, 6: Kind.BOX, 7: Kind.HULL}

# Which of a geom's three sizes make its half edges, its disc and its radius. The fourth size is zero.
_SIZES = {
    Kind.SPHERE: (3, 3, 3, 3, 0),
    Kind.CAPSULE: (3, 3, 1, 3, 0),
    Kind.CYLINDER: (3, 3, 1, 0, 3),
    Kind.BOX: (0, 1, 2, 3, 3),
    Kind.HULL: (3, 3, 3, 3, 3),
}


class Model(NamedTuple):
    """What cannot vary by sample. The stepper has one more body than there are links: the world."""

    stepper: Stepper
    geoms: np.ndarray
    sizes: np.ndarray
    floor: int | None


def model_of(system: base.System) -> Model:
    """Refuses a system that is anything but free bodies."""
    if set(system.link_types) != {"f"}:
        raise ValueError(
            f"the impulse pipeline moves free bodies only, but the links have types {system.link_types!r}: "
            "use brax.mjx for a model with joints"
        )
    if system.mj_model is None:
        raise ValueError("the system has no mj_model: load it with brax.io.mjcf")
    dt = system.opt.timestep
    return _model(system.mj_model, float(system.mj_model.opt.timestep if isinstance(dt, Tracer) else dt))


@functools.lru_cache(maxsize=16)
def _model(model: mujoco.MjModel, dt: float) -> Model:
    extras = {
        "actuators": model.nu,
        "equality constraints": model.neq,
        "tendons": model.ntendon,
        "contact pairs or exclusions": model.npair + model.nexclude,
        "joint damping, springs or armature": np.any(
            [*model.dof_damping, *model.jnt_stiffness, *model.dof_armature]
        ),
        "a fluid": model.opt.density or model.opt.viscosity,
        "bodies that are welded to others": model.nbody - 1 != model.njnt,
    }
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    collide = model.geom_contype[solid, None] & model.geom_conaffinity[solid]
    owners = model.geom_bodyid[solid]
    extras["collision filters"] = not ((collide | collide.T).astype(bool) | (owners[:, None] == owners)).all()
    if found := [name for name, present in extras.items() if present]:
        raise ValueError(f"the impulse pipeline does not support {' or '.join(found)}: use brax.mjx")

    floor, geoms, parts = None, [], []
    for geom in solid.tolist():
        kind, level = model.geom_type[geom], not (model.geom_pos[geom, 2] or model.geom_quat[geom, 1:3].any())
        if kind == _PLANE and level and floor is None:
            floor = geom
        elif kind in _KINDS:
            geoms.append(geom)
            parts.append(
                Part((model.geom_bodyid[geom] - 1) % model.nbody, _KINDS[kind], _corners(model, geom))
            )
        else:
            raise ValueError(
                f"geom {model.geom(geom).name or geom!r} is not supported: the impulse pipeline has "
                "spheres, capsules, cylinders, boxes, meshes and one plane, at z = 0"
            )
    if not parts:
        raise ValueError("the impulse pipeline needs at least one geom that collides")

    layout = Layout(parts, [False] * model.njnt + [True], floor is not None)
    sizes = np.array([_SIZES[kind] for kind in layout.kind])
    return Model(Stepper(layout, dt), np.array(geoms)[layout.order], sizes, floor)


def _corners(model: mujoco.MjModel, geom: int) -> np.ndarray | None:
    if _KINDS[model.geom_type[geom]] != Kind.HULL:
        return None
    mesh = model.geom_dataid[geom]
    return simple_hull(model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]).vertices


def advance(system: base.System, x: base.Transform, xd: base.Motion) -> tuple[base.Transform, base.Motion]:
    """The links one `opt.timestep` later."""
    model, inertia = model_of(system), system.link.inertia
    centers = _and_world(jnp.concatenate([inertia.transform.pos, inertia.transform.rot], axis=1), pose.make())
    poses = _and_world(jnp.concatenate([x.pos, x.rot], axis=1), pose.make())
    count = len(centers)
    bodies = Bodies(
        motion=Motion(poses, _and_world(xd.vel, 0), _and_world(xd.ang, 0)).shifted(centers),
        mass=_and_world(inertia.mass, 1),
        inertia=_and_world(jnp.diagonal(inertia.i, axis1=1, axis2=2), 1),
        acceleration=jnp.tile(system.gravity, (count, 1)),
        moves=np.arange(count) < count - 1,
        present=np.ones(count, bool),
    )
    motion, _, _ = model.stepper(bodies, _parts(system, model, centers), system.opt.timestep)
    poses, velocity, spin = (x[:-1] for x in motion.shifted(pose.inverse(centers)))
    return base.Transform(pos=poses[:, :3], rot=poses[:, 3:]), base.Motion(ang=spin, vel=velocity)


def _and_world(links: Array, world: ArrayLike) -> Array:
    return jnp.concatenate([links, jnp.broadcast_to(world, (1, *links.shape[1:]))])


def _parts(system: base.System, model: Model, centers: Float[Array, "bodies 7"]) -> Parts:
    in_link = jnp.concatenate([system.geom_pos, system.geom_quat], axis=1)[model.geoms]
    poses = pose.compose(pose.inverse(centers)[model.stepper.layout.body], in_link)
    sizes = jnp.pad(system.geom_size, ((0, 0), (0, 1)))[model.geoms[:, None], model.sizes]

    # As in MuJoCo, rolling friction counts only for a geom whose `condim` is 6.
    rolling = system.geom_friction[:, 2] * (system.mj_model.geom_condim == 6)
    materials = Material(system.geom_friction[:, 0], rolling, system.elasticity)
    own = Material(*(x[model.geoms] for x in materials))
    on_floor = own if model.floor is None else mix(own, Material(*(x[model.floor] for x in materials)))
    unscaled = jnp.pad(sizes, ((0, 0), (0, 1)), constant_values=1)
    return Parts(poses, unscaled, jnp.stack(own, axis=1), jnp.stack(on_floor, axis=1))
