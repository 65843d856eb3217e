"""The physics of a `World` of free bodies."""

from collections.abc import Sequence
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

from ... import pose
from ..._geometry.bodies import Body, Collider
from ..._geometry.scene import Scene
from ..interface import mass_frames
from ..layout import Kind, Layout, Part
from .stepper import Bodies, Motion, Parts, Stepper

SHORTEST_STEP = 1e-6  # seconds. Contacts divide by the time, so anything shorter counts as none.


class Impulse:
    """Steps scenes of free rigid bodies with hard contacts, Coulomb friction and restitution."""

    def __init__(self, bodies: Sequence[Body], *, dt: float, gravity: Sequence[float], floor: bool) -> None:
        self._bodies, self._dt, self._floor = bodies, dt, floor
        self._free = np.array([not body.fixed for body in bodies])
        self._gravity = np.array(gravity, float)[None]
        self._centers = np.array([body.center_of_mass for body in bodies])
        self._axes = np.array([body.principal_axes for body in bodies])
        self._off_center = self._centers.any() or self._axes[:, 1:].any()

    def initial_state(self) -> None:
        """A step keeps nothing from the one before."""

    def step(self, scene: Scene, force: Float[Array, "bodies 3"], dt: Array | None, /) -> Scene:
        if dt is None:
            return self._step(scene, force, self._dt)
        passes = dt >= SHORTEST_STEP
        after = self._step(scene, force, jnp.where(passes, dt, self._dt))
        return jax.tree.map(lambda new, old: old if new is old else jnp.where(passes, new, old), after, scene)

    def _step(self, scene: Scene, force: Float[Array, "bodies 3"], dt: ArrayLike) -> Scene:
        moves = scene.present & self._free
        acceleration = self._gravity + force / jnp.where(moves, scene.mass, 1.0)[:, None]
        # An absent body may be parked anywhere, even at NaN.
        placed = jnp.where(scene.present[:, None], scene.pose, pose.make()[None])
        motion = Motion(placed, scene.velocity, scene.angular_velocity)
        centers = mass_frames(self._bodies, scene)
        if off_center := self._off_center or _has_own_frames(scene):
            motion = motion.shifted(centers)
        bodies = Bodies(motion, scene.mass, scene.inertia, acceleration, moves, scene.present)

        motion, touched, touched_floor = self.stepper(bodies, self._parts(scene), dt)
        if off_center:
            motion = motion.shifted(pose.inverse(centers))
        moves = moves[:, None]
        return scene.replace(
            pose=jnp.where(moves, motion.pose, scene.pose),
            velocity=jnp.where(moves, motion.velocity, scene.velocity),
            angular_velocity=jnp.where(moves, motion.angular_velocity, scene.angular_velocity),
            touched=touched,
            touched_floor=touched_floor,
        )

    @cached_property
    def stepper(self) -> Stepper:
        parts = [part for part, _, _ in self._described]
        return Stepper(Layout(parts, (~self._free).tolist(), self._floor), self._dt)

    @cached_property
    def _described(self) -> list[tuple[Part, ArrayLike, tuple[float, ...]]]:
        """Not before the first step, since a mesh is split into its parts when they are first asked for."""
        return [_describe(i, collider) for i, body in enumerate(self._bodies) for collider in body._colliders]

    def _parts(self, scene: Scene) -> Parts:
        layout = self.stepper.layout
        _, middles, sizes = zip(*(self._described[i] for i in layout.order), strict=True)
        to_principal = Rotation.from_quat(self._axes[layout.body], scalar_first=True).inv()
        positions = to_principal.apply(middles - self._centers[layout.body])
        values = jnp.stack([scene.scale, scene.friction, scene.rolling_friction, scene.restitution], axis=1)
        scale, material = jnp.split(values[layout.body], [1], axis=1)
        poses = jnp.concatenate([positions * scale, to_principal.as_quat(scalar_first=True)], axis=1)
        if _has_own_frames(scene):
            inverses = pose.inverse(mass_frames(self._bodies, scene))[layout.body]
            poses = pose.compose(inverses, pose.make(np.array(middles) * scale))
        return Parts(poses, np.array(sizes) * scale, material, material)


def _has_own_frames(scene: Scene) -> bool:
    return scene.center_of_mass is not None or scene.principal_axes is not None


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
