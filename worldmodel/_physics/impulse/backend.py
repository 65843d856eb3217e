"""The physics of a `World` of free bodies."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

from ..._bodies import Body, Collider
from ..._scene import Scene
from .layout import Kind, Layout, Part
from .state import Geometry, Masses, Material, Motion, Problem
from .stepper import Stepper


class Impulse:
    """Steps scenes of free rigid bodies with hard contacts, Coulomb friction and restitution."""

    def __init__(self, bodies: Sequence[Body], *, dt: float, gravity: Sequence[float], floor: bool) -> None:
        described = [_describe(i, collider) for i, body in enumerate(bodies) for collider in body.colliders]
        parts, sizes = zip(*described, strict=True)
        self._stepper = Stepper(Layout(parts, [body.fixed for body in bodies], floor), dt)
        self._sizes = np.array(sizes, float).T
        self._free = np.array([not body.fixed for body in bodies])
        self._center = np.array([body.center_of_mass for body in bodies]).T
        self._axes = np.array([body.principal_axes for body in bodies]).T
        self._gravity = np.array(gravity, float)[:, None]

    def initial_state(self) -> Float[Array, "3 slots"]:
        """No contact has pushed yet."""
        return self._stepper.no_impulses()

    def step(self, scene: Scene, force: Float[Array, "bodies 3"], /) -> Scene:
        """Advance by `dt`. The force is in the world frame, and acts on the centres of mass."""
        body = self._stepper.layout.body
        moves = scene.present & self._free
        acceleration = self._gravity + force.T / jnp.where(moves, scene.mass, 1.0)[None]
        center = self._center * scene.scale[None]
        sizes = self._sizes * scene.scale[None, body]
        unturned = jnp.zeros((4, len(body))).at[0].set(1.0)
        material = Material(scene.friction[body], scene.rolling_friction[body], scene.restitution[body])
        problem = Problem(
            Motion(scene.position.T, scene.quaternion.T, scene.velocity.T, scene.angular_velocity.T),
            Masses(scene.mass, scene.inertia.T, center, jnp.asarray(self._axes), acceleration, moves),
            Geometry(sizes[:3], unturned, sizes[3:6], sizes[6], sizes[7], sizes[8], scene.present[body]),
            material,
            floor_material=material,
            impulses=self.initial_state() if scene.solver is None else scene.solver,
        )
        motion, impulses, touched = self._stepper(problem)
        return scene.replace(
            pose=jnp.concatenate([motion.position, motion.quaternion]).T,
            velocity=motion.velocity.T,
            angular_velocity=motion.angular_velocity.T,
            touched=touched & ~np.eye(len(touched), dtype=bool),
            touched_floor=jnp.diagonal(touched),
            solver=None if scene.solver is None else impulses,
        )


def _describe(body: int, collider: Collider) -> tuple[Part, tuple[float, ...]]:
    """A part, and its position (3), half edges (3), disc, radius and scale."""
    match collider:
        case Sphere(radius):
            return Part(body, Kind.SPHERE), (0, 0, 0, 0, 0, 0, 0, radius, 1)
        case Capsule(radius, length):
            return Part(body, Kind.CAPSULE), (0, 0, 0, 0, 0, length / 2, 0, radius, 1)
        case Cylinder(radius, length):
            return Part(body, Kind.CYLINDER), (0, 0, 0, 0, 0, length / 2, radius, 0, 1)
        case Box((x, y, z)):
            return Part(body, Kind.BOX), (0, 0, 0, x / 2, y / 2, z / 2, 0, 0, 1)
    middle = (collider.vertices.min(axis=0) + collider.vertices.max(axis=0)) / 2
    return Part(body, Kind.HULL, collider.vertices - middle), (*middle, 0, 0, 0, 0, 0, 1)
