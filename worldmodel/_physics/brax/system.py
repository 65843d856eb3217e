"""A brax `System` for free bodies, and a scene's values written into it.

Each movable body is a link whose frame sits at its centre of mass, along its principal axes. A fixed body is
a set of geoms of the world. Every contact is an explicit pair, and every link has a floor plane of its own,
because MuJoCo combines two geoms' friction and restitution by other rules than worldmodel.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from brax.base import System
from jaxtyping import Array, Float

from worldmodel_renderers.shapes import Cylinder

from ... import pose
from ..._geometry.bodies import Body
from ..._geometry.scene import Scene
from ..interface import mass_frames
from ..mujoco.mjx_steps import brax_system, prism
from ..mujoco.model_files import geom_shape
from ..mujoco.parameters import damping_ratio

Geom = mujoco.mjtGeom

# A contact is a spring of this many radians per second, with a damper that sets the restitution.
CONTACT_FREQUENCY = 100.0


class FreeBodySystem:
    """The system, and which body each of its links and geoms belongs to."""

    def __init__(
        self, bodies: Sequence[Body], *, timestep: float, gravity: Sequence[float], floor: bool, for_mjx: bool
    ) -> None:
        spec = mujoco.MjSpec()
        spec.option.timestep, spec.option.gravity = timestep, gravity
        self.movable = np.array([index for index, body in enumerate(bodies) if not body.fixed])
        if for_mjx:
            _tune_mjx(spec, len(self.movable))
        owners = _add_bodies(spec, bodies, floor)
        model = spec.compile()

        # brax validates a model that it is shown, by a field that MuJoCo 4 no longer has. Ours is always valid.
        self.system = brax_system(model).replace(mj_model=None)
        self.owner = np.array([owners[model.geom(index).name] for index in range(model.ngeom)])
        self.is_floor = model.geom_type == Geom.mjGEOM_PLANE
        self._model = model
        self.bodies = bodies

    def with_values(self, scene: Scene, poses: Float[Array, "bodies 7"]) -> System:
        """The system with the scene's sizes and physical values, and its fixed bodies at `poses`."""
        return self.system.tree_replace(
            self._geoms(scene, poses) | self._masses(scene) | self._contacts(scene)
        )

    def _geoms(self, scene: Scene, poses: Array) -> dict[str, object]:
        model, scale = self._model, scene.scale[self.owner][:, None]
        on_link = (model.geom_bodyid > 0)[:, None]
        parent = jnp.where(
            on_link, pose.inverse(mass_frames(self.bodies, scene))[self.owner], poses[self.owner]
        )
        placed = pose.compose(parent, pose.make(model.geom_pos * scale, model.geom_quat))
        placed = jnp.where(self.is_floor[:, None], pose.make()[None], placed)

        hulls = list(self.system._impl.mesh_convex)
        for geom in np.flatnonzero(model.geom_type == Geom.mjGEOM_MESH):  # these ignore geom_size
            if (hull := hulls[mesh := model.geom_dataid[geom]]) is not None:
                hulls[mesh] = hull.replace(vert=hull.vert * scale[geom, 0], face=hull.face * scale[geom, 0])
        return {
            "geom_pos": placed[:, :3],
            "geom_quat": placed[:, 3:],
            "geom_size": model.geom_size * scale,
            "_impl": self.system._impl.replace(mesh_convex=tuple(hulls)),
        }

    def _masses(self, scene: Scene) -> dict[str, object]:
        mass, inertia = scene.mass[self.movable], scene.inertia[self.movable]
        weights = jnp.stack([1 / mass, (1 / inertia).mean(axis=1)], axis=1)
        # mjx reads the first family, in which row 0 is the world. The other pipelines read the second.
        return {
            "body_mass": self.system.body_mass.at[1:].set(mass),
            "body_subtreemass": jnp.append(mass.sum(), mass),
            "body_inertia": self.system.body_inertia.at[1:].set(inertia),
            "body_invweight0": self.system.body_invweight0.at[1:].set(weights),
            "link.inertia.mass": mass,
            "link.inertia.i": jax.vmap(jnp.diag)(inertia),
            "link.invweight": weights[:, 0],
        }

    def _contacts(self, scene: Scene) -> dict[str, object]:
        first, second = self.owner[self._model.pair_geom1], self.owner[self._model.pair_geom2]
        friction = jnp.maximum(scene.friction[first], scene.friction[second])
        restitution = (scene.restitution[first] + scene.restitution[second]) / 2
        damping = 2 * CONTACT_FREQUENCY * damping_ratio(restitution)
        return {
            "pair_friction": self.system.pair_friction.at[:, :2].set(jnp.maximum(friction, 1e-4)[:, None]),
            # mjx and generalized bounce by a spring and damper, which a negative solref gives directly.
            "pair_solref": -jnp.stack([jnp.full_like(damping, CONTACT_FREQUENCY**2), damping], axis=1),
            "elasticity": scene.restitution[self.owner],
        }


def _tune_mjx(spec: mujoco.MjSpec, links: int) -> None:
    # The default pyramid of friction slides 41 % too far along a diagonal, and fewer iterations blow up.
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.iterations, spec.option.ls_iterations = 8, 8
    spec.option.jacobian = mujoco.mjtJacobian.mjJAC_DENSE
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_EULERDAMP
    # The solver's cost grows with its slots. A stack of boxes needs 4 for each, and the deepest are kept.
    spec.add_numeric(name="max_contact_points", size=1, data=[4 * links + 4])


def _add_bodies(spec: mujoco.MjSpec, bodies: Sequence[Body], floor: bool) -> dict[str, int]:
    """Add links, geoms and pairs. Returns the body that each geom's values come from, by the geom's name."""
    owners: dict[str, int] = {}

    def add_geom(parent: mujoco.MjsBody, owner: int, **shape: object) -> str:
        name = f"geom{len(owners)}"  # users' names stay out of the model
        parent.add_geom(name=name, contype=0, conaffinity=0, **shape)
        owners[name] = owner
        return name

    geoms: list[list[str]] = []
    pairs: list[tuple[str, str]] = []
    for index, body in enumerate(bodies):
        parent = spec.worldbody
        if not body.fixed:
            parent = parent.add_body(
                name=f"link{index}", mass=1, inertia=[1, 1, 1], ipos=[0, 0, 0], explicitinertial=True
            )
            parent.add_freejoint()
        shapes = [prism(c.radius, c.length) if isinstance(c, Cylinder) else c for c in body._colliders]
        geoms.append([add_geom(parent, index, **geom_shape(spec, shape)) for shape in shapes])
        if floor and not body.fixed:
            plane = add_geom(spec.worldbody, index, type=Geom.mjGEOM_PLANE, size=[0, 0, 1])
            pairs += itertools.product([plane], geoms[-1])
    for a, b in itertools.combinations(range(len(bodies)), 2):
        if not (bodies[a].fixed and bodies[b].fixed):
            pairs += itertools.product(geoms[a], geoms[b])
    for first, second in pairs:
        spec.add_pair(geomname1=first, geomname2=second, solreffriction=[0.02, 1])
    return owners
