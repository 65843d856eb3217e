"""The impulses that satisfy all contacts at once.

At each contact the normal impulse pushes only, and only as much as it takes to stop the approach. The friction
impulse lies in a disc of radius μ times the normal one, and opposes any sliding that is left. This is Coulomb's
law itself and no convex relaxation of it, so a sliding body does not lift off.

The method is projected Jacobi iteration with Nesterov's momentum and adaptive restarts. Each body's mass is
split among its contacts, which makes the step safe when they all move together. A sample iterates until its own
velocities are within tolerance, so a loose scene is cheap and a heavy stack gets the work that it needs. Past
`MAX_ITERATIONS` the answer is used as it stands, and the next substep carries on from it.

Derivatives are those of the solution and not of the iterations that led there: the iteration is linearised at
its fixed point, and run for `TANGENT_ITERATIONS`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .vectors import Indices, add_up, dot, evaluated_once, take, total

MAX_ITERATIONS = 256
ITERATIONS_PER_CHECK = 4
TANGENT_ITERATIONS = 64

# A contact's velocity is solved to the first, in m/s, plus the second times the unrest around it.
ABSOLUTE_TOLERANCE = 1e-4
RELATIVE_TOLERANCE = 3e-3

# An error in a collision is gone a substep later, while one in a stack adds up. So where the unrest exceeds
# `QUIET_SPEED`, each iteration past `PATIENCE` adds `LOOSENING` to the relative tolerance. The floor alone
# makes no stack, so its contacts loosen as if they had `FLOOR_UNREST` at the least.
QUIET_SPEED = 0.01
PATIENCE = 4
LOOSENING = 0.015
FLOOR_UNREST = 0.05

# In m/s. A contact problem may leave this error in the mean velocity, and so a substep's worth of it as overlap.
LOOSEST = 0.06

Rows = Float[Array, "3 contacts lanes"]  # along the normal and two tangents
PerContact = Float[Array, "contacts lanes"]

# Linear and angular velocity, scaled by the square roots of mass and inertia so that the mass matrix is one.
Twist = Float[Array, "6 bodies lanes"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Jacobian:
    """Takes the twists of bodies to relative velocities at contacts, and impulses back to twists.

    Attributes:
        blocks: For each side of a contact, the velocity of each row per unit of that body's twist.
        body: The body on each side of each contact, side after side.
        acts: Zero for a side that is the floor, and otherwise one.
    """

    blocks: Float[Array, "3 6 sides contacts lanes"]
    body: Indices
    acts: Float[Array, "sides contacts 1"]
    bodies: int = field(metadata={"static": True})

    def per_side(self, values: Float[Array, "*components bodies lanes"]) -> Array:
        return take(values, self.body).reshape(*values.shape[:-2], *self.blocks.shape[2:])

    def per_body(self, values: Float[Array, "*components sides contacts lanes"]) -> Array:
        return add_up(values.reshape(*values.shape[:-3], -1, values.shape[-1]), self.body, self.bodies)

    def velocity(self, twist: Twist) -> Rows:
        at_contacts = self.per_side(twist)
        sides = range(self.blocks.shape[2])
        return total(self.blocks[:, i, side] * at_contacts[i, side] for side in sides for i in range(6))

    def twist(self, impulse: Rows) -> Twist:
        return self.per_body(dot(self.blocks, impulse))


class System(NamedTuple):
    """One contact problem. `free` is the velocity without any impulse, less the one that should be reached."""

    jacobian: Jacobian
    free: Rows
    friction: PerContact


class _Progress(NamedTuple):
    iterations: Array
    impulse: Rows
    before: Rows
    age: Float[Array, " lanes"]  # iterations since the last restart
    going: Bool[Array, " lanes"]


def solve(system: System, guess: Rows, weight: PerContact, unrest: PerContact) -> Rows:
    """The impulse at every contact.

    Args:
        system: The problem.
        guess: Where to start.
        weight: Each contact gets a share of its bodies' mass in proportion to this. Zero switches it off.
        unrest: The summed sliding and closing speeds on each contact's bodies, which set its tolerance.
    """
    jacobian, guess, weight, unrest = jax.lax.stop_gradient((system.jacobian, guess, weight, unrest))
    return _solve(system, _stiffness(jacobian, weight), guess, unrest)


def share_within(limit: Array, squared_length: Array) -> Array:
    """The factor that shortens a vector to `limit`, or one if it is shorter than that."""
    over = squared_length >= limit**2
    return jnp.where(over, limit * jax.lax.rsqrt(jnp.where(over, squared_length, 1.0) + 1e-24), 1.0)


def _rows(normal: Array, tangents: Array) -> Rows:
    return jnp.where(np.array([True, False, False])[:, None, None], normal, tangents)


def _stiffness(jacobian: Jacobian, weight: PerContact) -> Rows:
    """A diagonal that is at least 0.8 of the Delassus matrix, which keeps iteration with momentum stable."""
    blocks, shares = jacobian.blocks, jacobian.per_side(jacobian.per_body(weight * jacobian.acts))
    terms = (
        shares[s] * blocks[:, None, i, s] * blocks[:, i, s] for s in range(len(shares)) for i in range(6)
    )
    gram = evaluated_once(total(terms)) / jnp.maximum(weight, 1e-3)

    # The two tangents share one step, or the impulse would not end up opposite to the sliding.
    normal, sliding = gram[0, 0], jnp.maximum(gram[1, 1], gram[2, 2]) + jnp.abs(gram[1, 2])
    margin = 0.8 * (1 + jnp.sqrt((gram[0, 1] ** 2 + gram[0, 2] ** 2) / (normal * sliding)))
    return jnp.where((weight > 0) & (normal > 0), margin * _rows(normal, sliding), jnp.inf)


def _relax(system: System, stiffness: Rows, impulse: Rows) -> Rows:
    """One Jacobi iteration. The solution is its fixed point."""
    velocity = system.free + system.jacobian.velocity(system.jacobian.twist(impulse))
    wish = impulse - velocity / stiffness
    normal = jnp.where(wish[0] > 0, wish[0], 0.0)
    return _rows(normal, wish * share_within(system.friction * normal, wish[1] ** 2 + wish[2] ** 2))


@jax.custom_jvp
def _solve(system: System, stiffness: Rows, guess: Rows, unrest: PerContact) -> Rows:
    on = stiffness < jnp.inf
    with_floor = total(jnp.unstack(system.jacobian.acts)) < 2
    loosening = LOOSENING * jnp.maximum(unrest - QUIET_SPEED, FLOOR_UNREST * with_floor)

    def iterate(last: _Progress) -> _Progress:
        momentum = (last.age + 2) / (last.age + 5)

        def accelerate(_: Array, state: tuple[Rows, Rows, Rows]) -> tuple[Rows, Rows, Rows]:
            impulse, before, _ = state
            ahead = impulse + momentum * (impulse - before)
            return _relax(system, stiffness, ahead), impulse, ahead

        start = last.impulse, last.before, last.impulse
        impulse, before, ahead = jax.lax.fori_loop(0, ITERATIONS_PER_CHECK, accelerate, start)
        error = jnp.where(on, (impulse - ahead) * stiffness, 0.0)
        late = jnp.maximum(last.iterations - PATIENCE, 0)
        tolerance = ABSOLUTE_TOLERANCE + RELATIVE_TOLERANCE * unrest + late * loosening
        tolerance = jnp.minimum(tolerance, LOOSEST)
        tests = jnp.stack([dot(error, error) > tolerance**2, dot(error, impulse - before)])
        unsettled, headway = add_up(tests, np.zeros(len(unrest), np.int32), 1)[:, 0]
        return _Progress(
            iterations=last.iterations + ITERATIONS_PER_CHECK,
            impulse=jnp.where(last.going, impulse, last.impulse),
            before=jnp.where(headway < 0, impulse, before),
            age=jnp.where(headway < 0, 0.0, last.age + ITERATIONS_PER_CHECK),
            going=last.going & (unsettled > 0),
        )

    guess = jnp.where(on, guess, 0.0)
    going = (on[0] & ((system.free[0] < 0) | (guess[0] > 0))).any(axis=0)
    start = _Progress(jnp.array(0), guess, guess, jnp.zeros(going.shape), going)
    return jax.lax.while_loop(
        lambda p: p.going.any() & (p.iterations < MAX_ITERATIONS), iterate, start
    ).impulse


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
    system, stiffness, *_ = primals
    impulse = _solve(*primals)
    _, forcing = jax.jvp(lambda system: _relax(system, stiffness, impulse), (system,), (tangents[0],))
    _, relax = jax.linearize(lambda impulse: _relax(system, stiffness, impulse), impulse)

    def accelerate(_: Array, state: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        tangent, before = state
        return relax(tangent + 0.8 * (tangent - before)) + forcing, tangent

    return impulse, jax.lax.fori_loop(0, TANGENT_ITERATIONS, accelerate, (forcing, forcing))[0]
