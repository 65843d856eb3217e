"""A whole step: equal substeps, each of which finds contacts, solves them and moves the bodies."""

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
    Seconds,
    Vector,
    add_up,
    constant,
    evaluated_once,
    frame_of,
    length,
    take,
    take_all,
    to_local,
    to_world,
    unit,
)

# The longest substep, in seconds.
MAX_SUBSTEP = 0.01


class _State(NamedTuple):
    """Of the centres of mass and the principal axes. Angular momentum is what a free body keeps."""

    position: Vector
    quaternion: Quaternion
    velocity: Vector
    momentum: Vector
    impulses: Float[Array, "6 slots lanes"]
    touches: Float[Array, "bodies*bodies lanes"]


class Stepper:
    """Advances one sample by `dt`, under any JAX transformation. Ignore the result for a body that cannot move."""

    def __init__(self, layout: Layout, dt: float) -> None:
        self.layout = layout
        self._step = Lanewise(partial(_step, layout, dt), layout.tile, f"{layout.digest} {dt!r}")

    def no_impulses(self) -> Float[Array, "6 slots"]:
        """A cold start for `Problem.impulses`."""
        return jnp.zeros((6, self.layout.slots))

    def __call__(self, problem: Problem) -> Result:
        touched = np.zeros((self.layout.bodies,) * 2, bool)
        return self._step(problem, like=Result(problem.motion, problem.impulses, jnp.asarray(touched)))


def _step(layout: Layout, dt: float, problem: Problem) -> Result:
    given, masses = problem.motion, _harmless(problem.masses)
    quaternion = unit(given.quaternion)
    frame = frame_of(quaternion)
    velocity, spin = (jnp.where(masses.moves, x, 0.0) for x in (given.velocity, given.angular_velocity))
    momentum = to_world(frame, masses.inertia * to_local(frame, spin))
    touches = jnp.zeros((layout.bodies**2, spin.shape[-1]))
    state = _State(given.position, quaternion, velocity, momentum, problem.impulses, touches)

    count = max(math.ceil(dt / MAX_SUBSTEP - 1e-4), 1)
    duration = (dt if problem.dt is None else problem.dt) / count
    # Reverse mode compiles sooner if it repeats a substep than if it stores the hundreds of arrays in one.
    substep = jax.checkpoint(
        partial(_substep, layout, duration, problem._replace(masses=masses)), prevent_cse=False
    )
    state = jax.lax.fori_loop(0, count, lambda _, state: substep(state), state)

    frame = frame_of(state.quaternion)
    spin = to_world(frame, to_local(frame, state.momentum) / masses.inertia)
    touches = state.touches.reshape(layout.bodies, layout.bodies, -1)
    motion = Motion(state.position, state.quaternion, state.velocity, spin)
    return Result(motion, state.impulses, touches + touches.swapaxes(0, 1) > 0)


def _harmless(masses: Masses) -> Masses:
    """The mass of a body that does not move may be anything, zero included."""
    return masses._replace(
        mass=jnp.where(masses.moves, masses.mass, 1.0),
        inertia=jnp.where(masses.moves, masses.inertia, 1.0),
        acceleration=jnp.where(masses.moves, masses.acceleration, 0.0),
    )


def _substep(layout: Layout, duration: Seconds, problem: Problem, state: _State) -> _State:
    masses = problem.masses
    frame = evaluated_once(frame_of(state.quaternion))
    roots = jnp.sqrt(jnp.concatenate([jnp.broadcast_to(masses.mass, masses.inertia.shape), masses.inertia]))
    mean = final = jnp.zeros_like(roots)

    if layout.groups:
        spin = to_local(frame, state.momentum) / masses.inertia
        parts = _place(layout, problem.geometry, frame, state.position, state.velocity, to_world(frame, spin))
        twist = roots * jnp.concatenate([state.velocity, spin])
        speed = jax.lax.stop_gradient(length(twist) / roots[0])
        bodies = Bodies(frame, masses.moves / roots, twist, masses.acceleration, speed)
        mean, final, state = _collide(layout, duration, problem, parts, bodies, state)

    def kicked(twist: Array, time: Seconds) -> tuple[Vector, Vector]:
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


def _place(layout: Layout, geometry: Geometry, *bodies: Array) -> Parts:
    """The parts, from the frame, centre, velocity and angular velocity of each body."""
    frame, center, velocity, spin = take_all(bodies, layout.body)
    hull = np.linalg.norm(layout.vertices, axis=0).max(axis=0)[:, None] * geometry.scale
    hull_box = np.abs(layout.vertices).max(axis=1)[:, :, None]
    shape = Shape(
        position=to_world(frame, geometry.position),
        frame=to_world(frame, geometry.frame.swapaxes(0, 1)).swapaxes(0, 1),
        half=geometry.half,
        disc=geometry.disc,
        radius=geometry.radius,
        scale=geometry.scale,
        box=geometry.half + geometry.disc * constant([1, 1, 0], geometry.half) + hull_box * geometry.scale,
        bound=length(jnp.concatenate([geometry.half, geometry.disc[None]])) + geometry.radius + hull,
    )
    return Parts(shape, center, velocity, spin)


def _collide(
    layout: Layout, duration: Seconds, problem: Problem, parts: Parts, bodies: Bodies, state: _State
) -> tuple[Array, Array, _State]:
    # A body that is struck may leave at twice the speed of the one that struck it.
    fastest = (bodies.speed + duration * length(bodies.acceleration)).max(axis=0)
    near = near_pairs(layout, parts, problem.geometry.present, 2 * duration * fastest)
    sides = 1 if all(group.on_floor for group in layout.groups) else 2

    def within(capacity: tuple[int, ...]) -> tuple[Array, Array, _State]:
        contacts = find_contacts(
            layout, capacity, parts, problem.material, problem.floor_material, near, duration
        )
        result = kicks(bodies, contacts, take(state.impulses, contacts.slot), duration, sides)
        pair = contacts.a * layout.bodies + contacts.b
        touches = state.touches + add_up(result.closed.astype(float), pair, layout.bodies**2)
        impulses = add_up(result.impulses, contacts.slot, layout.slots)
        return result.mean, result.final, state._replace(impulses=impulses, touches=touches)

    needed = jnp.stack([pairs.any(axis=1).sum() for pairs in near])
    too_small = (needed > np.array(layout.capacities)).any(axis=1)
    return jax.lax.switch(too_small.sum(), [partial(within, capacity) for capacity in layout.capacities])
