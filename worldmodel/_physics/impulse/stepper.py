"""A whole step: into the frames of the centres of mass, through the substeps, and back."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .contacts import Parts, find_contacts, near_pairs
from .lanes import Lanewise
from .layout import Layout
from .rotation import turn_freely
from .shapes import Shape
from .state import Geometry, Masses, Motion, Problem, Result
from .substep import Bodies, kicks
from .vectors import (
    Quaternion,
    Vector,
    add_up,
    conjugate,
    cross,
    frame_of,
    length,
    multiply,
    take,
    to_local,
    to_world,
    unit,
)

# The longest substep, in seconds.
MAX_SUBSTEP = 0.008


class _State(NamedTuple):
    """Of the centres of mass and the principal axes. Angular momentum is what a free body keeps."""

    position: Vector
    quaternion: Quaternion
    velocity: Vector
    momentum: Vector
    impulses: Float[Array, "3 slots lanes"]
    touches: Float[Array, "bodies*bodies lanes"]


class Stepper:
    """Advances one sample by `dt`, under any JAX transformation."""

    def __init__(self, layout: Layout, dt: float) -> None:
        self.layout = layout
        self._step = Lanewise(partial(_step, layout, dt), layout.tile)

    def no_impulses(self) -> Float[Array, "3 slots"]:
        """A cold start for `Problem.impulses`."""
        return jnp.zeros((3, self.layout.slots))

    def __call__(self, problem: Problem) -> Result:
        touched = np.zeros((self.layout.bodies,) * 2, bool)
        return self._step(problem, like=Result(problem.motion, problem.impulses, jnp.asarray(touched)))


def _step(layout: Layout, dt: float, problem: Problem) -> Result:
    given, masses = problem.motion, _harmless(problem.masses)
    quaternion = unit(given.quaternion)
    arm = to_world(frame_of(quaternion), masses.center)
    quaternion = multiply(quaternion, masses.axes)
    frame = frame_of(quaternion)
    spin = jnp.where(masses.moves, given.angular_velocity, 0.0)
    state = _State(
        position=given.position + arm,
        quaternion=quaternion,
        velocity=jnp.where(masses.moves, given.velocity + cross(spin, arm), 0.0),
        momentum=to_world(frame, masses.inertia * to_local(frame, spin)),
        impulses=problem.impulses,
        touches=jnp.zeros((layout.bodies**2, arm.shape[-1])),
    )

    problem = problem._replace(masses=masses, geometry=_about_centers(layout, problem.geometry, masses))
    count = math.ceil(dt / MAX_SUBSTEP - 1e-6)
    state = jax.lax.fori_loop(0, count, lambda _, state: _substep(layout, dt / count, problem, state), state)

    frame = frame_of(state.quaternion)
    spin = to_world(frame, to_local(frame, state.momentum) / masses.inertia)
    quaternion = multiply(state.quaternion, conjugate(masses.axes))
    arm = to_world(frame_of(quaternion), masses.center)
    moved = Motion(state.position - arm, quaternion, state.velocity - cross(spin, arm), spin)
    touches = state.touches.reshape(layout.bodies, layout.bodies, -1)
    motion = jax.tree.map(partial(jnp.where, masses.moves), moved, given)
    return Result(motion, state.impulses, touches + touches.swapaxes(0, 1) > 0)


def _harmless(masses: Masses) -> Masses:
    """The mass of a body that does not move may be anything, zero included."""
    return masses._replace(
        mass=jnp.where(masses.moves, masses.mass, 1.0),
        inertia=jnp.where(masses.moves, masses.inertia, 1.0),
        acceleration=jnp.where(masses.moves, masses.acceleration, 0.0),
    )


def _about_centers(layout: Layout, geometry: Geometry, masses: Masses) -> Geometry:
    axes, center = take(masses.axes, layout.body), take(masses.center, layout.body)
    return geometry._replace(
        position=to_local(frame_of(axes), geometry.position - center),
        quaternion=multiply(conjugate(axes), geometry.quaternion),
    )


def _substep(layout: Layout, duration: float, problem: Problem, state: _State) -> _State:
    masses = problem.masses
    frame = frame_of(state.quaternion)
    roots = jnp.sqrt(jnp.concatenate([jnp.broadcast_to(masses.mass, masses.inertia.shape), masses.inertia]))
    mean = final = jnp.zeros_like(roots)

    if layout.groups:
        spin = to_local(frame, state.momentum) / masses.inertia
        motion = Motion(state.position, state.quaternion, state.velocity, to_world(frame, spin))
        twist = roots * jnp.concatenate([state.velocity, spin])
        # The speed at which the body would have all of its energy in translation.
        speed = jax.lax.stop_gradient(length(twist) / roots[0])
        bodies = Bodies(frame, masses.moves / roots, twist, masses.acceleration, speed)
        mean, final, state = _collide(layout, duration, _place(layout, problem, motion), bodies, state)

    def kicked(twist: Array, time: float) -> tuple[Vector, Vector]:
        velocity = state.velocity + time * masses.acceleration + twist[:3] / roots[:3]
        return velocity, state.momentum + to_world(frame, twist[3:] * roots[3:])

    mean_velocity, mean_momentum = kicked(mean, duration / 2)
    velocity, momentum = kicked(final, duration)
    return state._replace(
        position=state.position + duration * mean_velocity,
        quaternion=turn_freely(state.quaternion, mean_momentum, masses.inertia, duration),
        velocity=velocity,
        momentum=momentum,
    )


def _place(layout: Layout, problem: Problem, motion: Motion) -> Parts:
    geometry = problem.geometry
    motion = jax.tree.map(lambda x: take(x, layout.body), motion)
    hull = np.linalg.norm(layout.vertices, axis=0).max(axis=0)[:, None] * geometry.scale
    shape = Shape(
        position=to_world(frame_of(motion.quaternion), geometry.position),
        frame=frame_of(multiply(motion.quaternion, geometry.quaternion)),
        half=geometry.half,
        disc=geometry.disc,
        radius=geometry.radius,
        scale=geometry.scale,
        bound=length(jnp.concatenate([geometry.half, geometry.disc[None]])) + geometry.radius + hull,
    )
    return Parts(shape, geometry.present, motion, problem.material, problem.floor_material)


def _collide(
    layout: Layout, duration: float, parts: Parts, bodies: Bodies, state: _State
) -> tuple[Array, Array, _State]:
    # A body that is struck may leave at twice the speed of the one that struck it.
    fastest = (bodies.speed + duration * length(bodies.acceleration)).max(axis=0)
    near = near_pairs(layout, parts, 2 * duration * fastest)
    sides = 1 if all(group.on_floor for group in layout.groups) else 2

    def within(capacity: tuple[int, ...]) -> tuple[Array, Array, _State]:
        contacts = find_contacts(layout, capacity, parts, near, duration)
        result = kicks(bodies, contacts, take(state.impulses, contacts.slot), duration, sides)
        pair = contacts.a * layout.bodies + contacts.b
        touches = state.touches + add_up(result.closed.astype(float), pair, layout.bodies**2)
        impulses = add_up(jax.lax.stop_gradient(result.impulse), contacts.slot, layout.slots)
        return result.mean, result.final, state._replace(impulses=impulses, touches=touches)

    needed = jnp.stack([pairs.any(axis=1).sum() for pairs in near])
    too_small = (needed > np.array(layout.capacities)).any(axis=1)
    return jax.lax.switch(too_small.sum(), [partial(within, capacity) for capacity in layout.capacities])
