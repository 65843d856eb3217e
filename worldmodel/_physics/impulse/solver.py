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

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .vectors import TINY, Indices, add_up, constant, dot, take, total

MAX_ITERATIONS = 192
ITERATIONS_PER_CHECK = 4
TANGENT_ITERATIONS = 64

# Rows are the normal, two tangents and, with rolling friction, three axes of rotation.
Rows = Float[Array, "rows contacts lanes"]
PerContact = Float[Array, "contacts lanes"]

# Linear and angular velocity, scaled by the square roots of mass and inertia so that the mass matrix is one.
Twist = Float[Array, "6 bodies lanes"]


class Jacobian(NamedTuple):
    """Takes the twists of bodies to relative velocities at contacts.

    Attributes:
        blocks: For each side of a contact, the velocity of each row per unit of that body's twist.
        body: The body on each side of each contact, side after side.
        weight: The share of a body's mass that each contact asks for. Zero switches the contact off.
    """

    blocks: Float[Array, "rows 6 sides contacts lanes"]
    body: Indices

    def per_side(self, values: Float[Array, "*components bodies lanes"]) -> Array:
        return take(values, self.body).reshape(*values.shape[:-2], *self.blocks.shape[2:])

    def per_body(self, values: Float[Array, "*components sides contacts lanes"], bodies: int) -> Array:
        return add_up(values.reshape(*values.shape[:-3], -1, values.shape[-1]), self.body, bodies)

    def velocity(self, twist: Twist) -> Rows:
        at_contacts = self.per_side(twist)
        sides = range(self.blocks.shape[2])
        return total(self.blocks[:, i, side] * at_contacts[i, side] for side in sides for i in range(6))

    def twist(self, impulse: Rows, bodies: int) -> Twist:
        return self.per_body(dot(self.blocks, impulse), bodies)


class System(NamedTuple):
    """One contact problem.

    Attributes:
        free: The velocity of each row without any impulse, less the velocity that it should reach.
        weight: How large a share of its bodies' mass each contact gets. Zero switches the contact off.
        tolerance: On the velocities, in m/s.
    """

    jacobian: Jacobian
    free: Rows
    friction: PerContact
    rolling_friction: PerContact
    weight: PerContact
    tolerance: PerContact


class _Iterate(NamedTuple):
    impulse: Rows
    ahead: Rows  # the impulse, carried on by momentum
    age: Float[Array, " lanes"]  # iterations since the last restart
    going: Bool[Array, " lanes"]


def solve(system: System, guess: Rows, bodies: int) -> Rows:
    """The impulse of every row."""
    stiffness = jax.lax.stop_gradient(_stiffness(system, bodies))
    return _solve(system, stiffness, jax.lax.stop_gradient(guess), bodies)


def _stiffness(system: System, bodies: int) -> Rows:
    """A diagonal that is at least three quarters of the Delassus matrix, as momentum needs to be stable."""
    jacobian, weight = system.jacobian, system.weight
    shares = jacobian.per_side(jacobian.per_body(weight * _acts(jacobian), bodies))
    rows = jnp.unstack(jacobian.blocks)

    def coupling(i: int, j: int) -> PerContact:
        return total(jnp.unstack(shares * dot(rows[i], rows[j]))) / jnp.maximum(weight, 1e-3)

    # The rows of a friction disc share one step, or the impulse would not end up opposite to the sliding.
    normal, sliding = coupling(0, 0) + TINY, coupling(1, 1) + coupling(2, 2) + TINY
    margin = 0.8 * (
        1 + jnp.sqrt(coupling(0, 1) ** 2 + coupling(0, 2) ** 2) / jnp.sqrt(normal) / jnp.sqrt(sliding)
    )
    diagonal = [normal, sliding, sliding]
    if len(rows) == 6:
        diagonal += [total(coupling(i, i) for i in (3, 4, 5)) + TINY] * 3
        margin += 0.8 * (system.rolling_friction > 0)
    return jnp.where((weight > 0) & (normal > TINY), margin * jnp.stack(diagonal), jnp.inf)


def _acts(jacobian: Jacobian) -> Array:
    """Whether each side of a contact is a body that can move."""
    linear = jacobian.blocks[0, :3]
    return dot(linear, linear) > 0


def _relax(system: System, stiffness: Rows, impulse: Rows, bodies: int) -> Rows:
    """One Jacobi iteration. The solution is its fixed point."""
    velocity = system.free + system.jacobian.velocity(system.jacobian.twist(impulse, bodies))
    wish = impulse - velocity / stiffness
    normal = jnp.where(wish[0] > 0, wish[0], 0.0)

    def share(rows: Rows, limit: PerContact) -> PerContact:
        size = dot(rows, rows)
        slips = size > limit**2 + 1e-24
        return jnp.where(slips, limit * jax.lax.rsqrt(jnp.where(slips, size, 1.0)), 1.0)

    row = constant(range(len(wish)), wish)
    kept = share(wish[1:3], system.friction * normal)
    if len(wish) == 6:
        kept = jnp.where(row < 3, kept, share(wish[3:], system.rolling_friction * normal))
    return jnp.where(row == 0, normal, kept * wish)


def _iterate(system: System, stiffness: Rows, guess: Rows, bodies: int) -> Rows:
    scale = jnp.where(jnp.isfinite(stiffness), stiffness, 0.0)
    # Rolling rows are in rad/s. Relative to the normal row, their stiffness gives the lever that makes m/s.
    to_speed = jnp.where(constant(range(len(scale)), scale) < 3, scale, jnp.sqrt(scale * scale[0]))

    def accelerate(_: Array, state: tuple[Rows, Rows, Array]) -> tuple[Rows, Rows, Array]:
        impulse, before, age = state
        ahead = impulse + age / (age + 3) * (impulse - before)
        return _relax(system, stiffness, ahead, bodies), impulse, age + 1

    def run(carry: tuple[Array, Rows, Rows, Array, Array]) -> tuple[Array, Rows, Rows, Array, Array]:
        count, kept, before, age, going = carry
        impulse, before, age = jax.lax.fori_loop(1, ITERATIONS_PER_CHECK, accelerate, (kept, before, age))
        ahead = impulse + age / (age + 3) * (impulse - before)
        new = _relax(system, stiffness, ahead, bodies)
        error = (new - ahead) * to_speed
        unsettled = (dot(error, error) > system.tolerance**2).any(axis=0)
        overshot = dot((new - ahead) * scale, new - impulse).sum(axis=0) < 0
        age = jnp.where(overshot, 0.0, age + 1)
        return count + ITERATIONS_PER_CHECK, jnp.where(going, new, kept), impulse, age, going & unsettled

    guess = jnp.where(scale > 0, guess, 0.0)
    going = ((scale[0] > 0) & ((system.free[0] < 0) | (guess[0] > 0))).any(axis=0)
    start = jnp.array(0), guess, guess, jnp.zeros(going.shape), going
    return jax.lax.while_loop(lambda carry: (carry[0] < MAX_ITERATIONS) & carry[4].any(), run, start)[1]


_solve = jax.custom_jvp(_iterate, nondiff_argnums=(3,))


@_solve.defjvp
def _solve_jvp(
    bodies: int, primals: tuple[System, Rows, Rows], tangents: tuple[System, Rows, Rows]
) -> tuple[Rows, Rows]:
    system, stiffness, _ = primals
    impulse = _solve(*primals, bodies)
    _, forcing = jax.jvp(lambda system: _relax(system, stiffness, impulse, bodies), (system,), (tangents[0],))
    _, relax = jax.linearize(lambda impulse: _relax(system, stiffness, impulse, bodies), impulse)

    def accelerate(_: Array, state: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        tangent, before = state
        return relax(tangent + 0.8 * (tangent - before)) + forcing, tangent

    return impulse, jax.lax.fori_loop(0, TANGENT_ITERATIONS, accelerate, (forcing, forcing))[0]
