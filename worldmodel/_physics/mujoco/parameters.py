"""Writes a scene's physical values into the fields of a MuJoCo model, for C MuJoCo, mjx and `to_mjcf` alike."""

from collections.abc import Sequence

import jax.numpy as jnp
import mujoco
import numpy as np
from jaxtyping import Array, Bool, Float

from ..._geometry.bodies import Body
from ..._geometry.scene import Scene
from .links import ground_geoms

MAX_DAMPING_RATIO = 2.0


class Parameters:
    """The entries of a model that scenes set.

    Args:
        model: Its first `joints` joints are the file's. Any others belong to bodies that were added.
        links: The world's bodies, by MuJoCo's number.

    Attributes:
        owners: Each geom's body, or the number of bodies for the ground.
        entries: For each field of mjModel, the indices of the entries in the flattened field.
    """

    def __init__(self, model: mujoco.MjModel, links: dict[int, Body], joints: int) -> None:
        self._model, self._bodies, count = model, tuple(links.values()), len(links)
        order = {link: index for index, link in enumerate(links)}
        self.owners = np.where(
            ground_geoms(model), count, np.array([order.get(link, count) for link in model.geom_bodyid], int)
        )
        self._geoms = np.flatnonzero(
            (model.geom_contype | model.geom_conaffinity != 0) & (self.owners < count)
        )
        self._dofs = np.flatnonzero(model.dof_jntid < joints)

        # A servo pulls with gain × (control - x), where x is its length, or else its velocity.
        gain, bias = model.actuator_gainprm[:, 0], model.actuator_biasprm
        is_servo = (model.actuator_gaintype == mujoco.mjtGain.mjGAIN_FIXED) & (gain != 0)
        is_servo &= model.actuator_biastype == mujoco.mjtBias.mjBIAS_AFFINE
        self._servos = np.flatnonzero(is_servo)
        feedback = np.where(bias[self._servos, 1] != 0, 1, 2)
        self._feedback_per_gain = bias[self._servos, feedback] / gain[self._servos]

        def indices(
            field: str, rows: Sequence[int] | np.ndarray | slice, columns: object = ...
        ) -> np.ndarray:
            array = getattr(model, field)
            return np.arange(array.size).reshape(array.shape)[rows, columns].ravel()  # type: ignore[index]

        rows, every = list(links), slice(None)
        self.entries = {
            field: indices(field, *where)  # type: ignore[arg-type]
            for field, where in {
                "body_mass": (rows,),
                "body_ipos": (rows,),
                "body_iquat": (rows,),
                "body_inertia": (rows,),
                "dof_armature": (self._dofs,),
                "dof_damping": (self._dofs,),
                "dof_frictionloss": (self._dofs,),
                "geom_friction": (self._geoms, 0),
                "geom_solref": (self._geoms,),
                "pair_friction": (every, slice(2)),
                "pair_solref": (every,),
                "actuator_gainprm": (every, 0),
                "actuator_biasprm": (self._servos, feedback),
            }.items()
        }

    def values(self, scene: Scene) -> dict[str, Array]:
        """The scene's value for each of `entries`."""
        model, joints = self._model, self._model.dof_jntid[self._dofs]
        geoms = self.owners[self._geoms][None]
        pairs = self.owners[np.stack([model.pair_geom1, model.pair_geom2])]
        values = {
            "body_mass": scene.mass,
            "body_ipos": scene.center_of_mass,
            "body_iquat": scene.principal_axes / jnp.linalg.norm(scene.principal_axes, axis=1, keepdims=True),
            "body_inertia": scene.inertia,
            "dof_armature": scene.armature[joints],
            "dof_damping": scene.joint_damping[joints],
            "dof_frictionloss": scene.joint_friction[joints],
            "geom_friction": self._friction(scene, geoms, model.geom_friction[self._geoms, :1]),
            "geom_solref": self._solref(scene, geoms, model.geom_solref[self._geoms]),
            "pair_friction": self._friction(scene, pairs, model.pair_friction[:, :2]),
            "pair_solref": self._solref(scene, pairs, model.pair_solref),
            "actuator_gainprm": scene.gain,
            "actuator_biasprm": scene.gain[self._servos] * self._feedback_per_gain,
        }
        return {field: jnp.ravel(value) for field, value in values.items()}

    def are_possible(self, values: dict[str, Array]) -> Bool[Array, ""]:
        """Traced values cannot be checked beforehand, and MuJoCo would run with a negative mass."""
        possible = (values["body_mass"] > 0).all() & (values["body_inertia"] > 0).all()
        for field in ("dof_armature", "dof_damping", "dof_frictionloss", "geom_friction", "pair_friction"):
            own = getattr(self._model, field).ravel()[self.entries[field]]
            possible &= (values[field] >= np.minimum(own, 0)).all()
        return possible

    def _friction(self, scene: Scene, owners: np.ndarray, own: np.ndarray) -> Array:
        """The higher friction of each column of `owners`.

        A link's geoms and pairs can differ in friction. They keep their `own` until the link is given another.
        """
        defaults = np.array([body.friction for body in self._bodies], scene.friction.dtype)
        default = np.append(defaults, defaults.dtype.type(0))[owners].max(axis=0)[:, None]
        given = jnp.append(scene.friction, 0)[owners].max(axis=0)[:, None]
        # The difference is 0, but has a derivative.
        return jnp.where(given == default, own + (given - default), given)

    def _solref(self, scene: Scene, owners: np.ndarray, own: np.ndarray) -> Array:
        """A contact keeps its stiffness, and is damped less than in the file if the restitution calls for that."""
        restitution = jnp.append(scene.restitution, 0)[owners].max(axis=0)
        # solref is a time constant and a damping ratio or, if negative, a stiffness and a damping.
        direct, time = own[:, 0] <= 0, np.maximum(own[:, 0], 2 * self._model.opt.timestep)
        with np.errstate(divide="ignore", invalid="ignore"):
            frequency = np.nan_to_num(
                np.where(direct, abs(own[:, 0]) ** 0.5, 1 / (time * own[:, 1])), posinf=0
            )
        damping = 2 * frequency * damping_ratio(restitution)
        bounces = (restitution > 0) & (damping < np.where(direct, -own[:, 1], 2 / time))
        return jnp.where(bounces[:, None], -jnp.stack([frequency**2, damping], axis=1), own)


def damping_ratio(restitution: Float[Array, "..."]) -> Array:
    """Invert the restitution of a damped spring that can push but not pull."""
    ratios = np.linspace(MAX_DAMPING_RATIO, 0, 200)
    root = np.emath.sqrt(1 - ratios**2)
    bounces = np.exp(-2 * ratios * np.abs(np.emath.arccos(ratios) / root))
    return jnp.interp(restitution, bounces, ratios)
