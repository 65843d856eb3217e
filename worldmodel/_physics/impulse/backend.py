"""The physics of a `World` of free bodies."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

from ... import pose
from ..._geometry.bodies import Body, Collider
from ..._geometry.scene import Scene
from .layout import Kind, Layout, Part
from .state import Geometry, Masses, Material, Motion, Problem, shifted
from .stepper import Stepper


class Impulse:
    """Steps scenes of free rigid bodies with hard contacts, Coulomb friction and restitution."""

    def __init__(self, bodies: Sequence[Body], *, dt: float, gravity: Sequence[float], floor: bool) -> None:
        described = [_describe(i, collider) for i, body in enumerate(bodies) for collider in body._colliders]
        parts, middles, sizes = zip(*described, strict=True)
        layout = Layout(parts, [body.fixed for body in bodies], floor)
        self._stepper = Stepper(layout, dt)
        self._free = np.array([not body.fixed for body in bodies])
        self._gravity = np.array(gravity, float)[:, None]
        self._owner = layout.body if len(parts) > len(bodies) else slice(None)

        self._centers = np.array([body.center_of_mass for body in bodies])
        self._axes = np.array([body.principal_axes for body in bodies])
        self._off_center = self._centers.any() or self._axes[:, 1:].any()
        self._frames = (
            Rotation.from_quat(self._axes[layout.body], scalar_first=True).as_matrix().transpose(1, 2, 0)
        )
        positions = np.einsum("ijp,pi->jp", self._frames, middles - self._centers[layout.body])
        self._sizes = np.concatenate([positions, np.transpose(sizes)])

    def initial_state(self) -> Float[Array, "6 slots"]:
        """No contact has pushed yet."""
        return self._stepper.no_impulses()

    def step(self, scene: Scene, force: Float[Array, "bodies 3"], /, dt: Array | None = None) -> Scene:
        """Advance by `dt`, which is above 0 and at most the world's own.

        The force is in the world frame, and acts on the centres of mass.
        """
        moves = scene.present & self._free
        acceleration = self._gravity + force.T / jnp.where(moves, scene.mass, 1.0)[None]
        masses = Masses(scene.mass, scene.inertia.T, acceleration, moves)
        sizes = self._sizes * scene.scale[None, self._owner]
        position, half, (disc, radius, scale) = jnp.split(sizes, 3)
        frames, present = jnp.asarray(self._frames), scene.present[self._owner]
        geometry = Geometry(position, frames, half, disc, radius, scale, present)
        material = Material(
            *(x[self._owner] for x in (scene.friction, scene.rolling_friction, scene.restitution))
        )
        impulses = self.initial_state() if scene.solver is None else scene.solver

        # An absent body may be parked anywhere, even at NaN.
        placed = jnp.where(scene.present[None], scene.pose.T, pose.make()[:, None])
        motion = Motion(placed[:3], placed[3:], scene.velocity.T, scene.angular_velocity.T)
        centers = jnp.concatenate([self._centers * scene.scale[:, None], self._axes], axis=1)
        if self._off_center:
            motion = shifted(motion, centers)
        motion, impulses, touched = self._stepper(
            Problem(motion, masses, geometry, material, material, impulses, dt)
        )
        if self._off_center:
            motion = shifted(motion, pose.inverse(centers))

        moves = moves[:, None]
        return scene.replace(
            pose=jnp.where(moves, jnp.concatenate([motion.position, motion.quaternion]).T, scene.pose),
            velocity=jnp.where(moves, motion.velocity.T, scene.velocity),
            angular_velocity=jnp.where(moves, motion.angular_velocity.T, scene.angular_velocity),
            touched=touched & ~np.eye(len(touched), dtype=bool),
            touched_floor=jnp.diagonal(touched),
            solver=None if scene.solver is None else impulses,
        )


def _describe(body: int, collider: Collider) -> tuple[Part, ArrayLike, tuple[float, ...]]:
    """A part, its middle in the body's frame, and its half edges, disc, radius and scale."""
    origin = np.zeros(3)
    match collider:
        case Sphere(radius):
            return Part(body, Kind.SPHERE), origin, (0, 0, 0, 0, radius, 1)
        case Capsule(radius, length):
            return Part(body, Kind.CAPSULE), origin, (0, 0, length / 2, 0, radius, 1)
        case Cylinder(radius, length):
            return Part(body, Kind.CYLINDER), origin, (0, 0, length / 2, radius, 0, 1)
        case Box((x, y, z)):
            return Part(body, Kind.BOX), origin, (x / 2, y / 2, z / 2, 0, 0, 1)
    middle = (collider.vertices.min(axis=0) + collider.vertices.max(axis=0)) / 2
    return Part(body, Kind.HULL, collider.vertices - middle), middle, (0, 0, 0, 0, 0, 1)
