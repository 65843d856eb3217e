"""The impulses that satisfy all contacts at once.

The method is projected Jacobi iteration with Nesterov's momentum and adaptive restarts. Each body's mass is split among
its contacts, which makes the step safe when they all move together. A sample iterates until its own velocities are
within tolerance, so a loose scene is cheap and a heavy stack gets the work that it needs.

Derivatives are those of the solution and not of the iterations that led there: the iteration is linearised at its fixed
point, and run for `TANGENT_ITERATIONS`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from ..formulas.bodies import Mobility, Twist, at_rest
from ..formulas.contacts import (
    STALL,
    Compliance,
    Contact,
    Impulse,
    compliance_of,
    condition_of,
    delassus,
    kicked,
    loosened,
    pressed,
    relative_velocity,
    rubbed,
    shortened,
    tolerance,
)
from ..formulas.operations import cross, dot, where
from ..formulas.vectors import across, length, to_world
from .collisions import take

# A solve should need this many iterations times the root of its condition number. Past that it has stalled.
ITERATIONS = 40
MAX_ITERATIONS = 4096
ITERATIONS_PER_CHECK = 4
TANGENT_ITERATIONS = 64

# A linear and an angular vector for each contact: impulses, or the relative velocities that they act against.
Rows = Float[Array, "contacts 2 3"]


class System(NamedTuple):
    """Contacts, and the bodies `a` and `b` that each is between."""

    contacts: Contact
    a: Int[Array, " contacts"]
    b: Int[Array, " contacts"]
    mobilities: Mobility

    def velocities(self, twists: Twist) -> Rows:
        a, b = take(twists, self.a), take(twists, self.b)
        return jnp.stack([jax.vmap(relative_velocity)(self.contacts, a, b), a.angular - b.angular], axis=1)

    def twists(self, impulses: Rows) -> Twist:
        """What the impulses add to the bodies' twists."""
        linear, angular = jnp.unstack(impulses, axis=1)
        on_a, on_b = (
            jnp.stack([linear, jax.vmap(cross)(arm, linear) + angular], axis=1)
            for arm in (self.contacts.arm_a, self.contacts.arm_b)
        )
        totals = jnp.unstack(self.per_body(on_a, -on_b), axis=1)
        return jax.vmap(kicked, (None, 0, 0, 0))(at_rest(), self.mobilities, *totals)

    def per_body(self, on_a: Array, on_b: Array) -> Array:
        bodies, count = jnp.concatenate([self.a, self.b]), len(self.mobilities.linear)
        return jax.ops.segment_sum(jnp.concatenate([on_a, on_b]), bodies, count)


class _Progress(NamedTuple):
    iterations: Array
    impulses: Rows
    before: Rows
    age: Array  # iterations since the last restart
    restarts: Array
    going: Array


@jax.jit
def solve(system: System, free: Rows, guess: Rows, active: Bool[Array, " contacts"], unit: Array) -> Rows:
    """The impulse at every contact.

    Args:
        system: The contacts.
        free: Their velocities without any impulse, plus their biases.
        guess: Where to start.
        active: Which contacts take part.
        unit: A factor on the tolerance. The velocities are displacements if it is a duration.
    """
    free = jnp.where(active[:, None, None], free, 0.0)
    still, velocities, guess = jax.lax.stop_gradient((system, free, guess))
    closing = -jax.vmap(dot)(still.contacts.normal, velocities[:, 0])
    fastest = closing.max()
    allowed = unit * tolerance(jnp.where(active, still.contacts.size, jnp.inf).min(), fastest / unit)

    # A contact that is not expected to close still may, if another pushes its bodies.
    weight = jnp.where(closing > -0.5 * fastest, 1.0, 0.05) * active
    guess = jnp.where((active & (fastest > 0))[:, None, None], guess, 0.0)
    inverse = jnp.stack([still.mobilities.linear[system.a], still.mobilities.linear[system.b]])
    stacked = (weight == 1) & (inverse > 0).all(axis=0)
    ratio = (
        jnp.where(stacked, inverse.max(axis=0), 0.0).max()
        / jnp.where(stacked, inverse.min(axis=0), jnp.inf).min()
    )
    enough = ITERATIONS * jnp.sqrt(condition_of(ratio, stacked.sum()))
    return _solve(
        system, free, _compliances(still, weight), guess, jnp.where(fastest > 0, allowed, jnp.inf), enough
    )


def _compliances(system: System, weight: Array) -> Compliance:
    """A diagonal that is at least 0.8 of the Delassus matrix, which keeps iteration with momentum stable."""
    totals = system.per_body(weight, weight)

    def one(contact: Contact, weight: Array, *bodies: Array) -> Compliance:
        a, b = (
            jax.tree.map(
                lambda x, body=body: x[body] * (totals[body] / jnp.maximum(weight, 1e-3)), system.mobilities
            )
            for body in bodies
        )
        matrix = delassus(contact, a, b)
        own = compliance_of(contact, matrix, a, b)
        coupling = length(across(to_world(matrix, contact.normal), contact.normal) / own.normal)
        margin = 0.8 * (1 + coupling * jnp.sqrt(own.normal / own.sliding))
        margin = jnp.where(contact.material.rolling_friction > 0, 2 * margin, margin)
        own = Compliance(own.normal * margin, own.sliding * margin, own.rolling * 1.6)
        return where(weight > 0, own, Compliance(jnp.inf, jnp.inf, jnp.inf))

    return jax.vmap(one)(system.contacts, weight, system.a, system.b)


def _relax(system: System, free: Rows, compliances: Compliance, impulses: Rows) -> Rows:
    """One Jacobi iteration. The solution is its fixed point."""

    def one(contact: Contact, compliance: Compliance, impulse: Array, velocity: Array) -> Array:
        old, material = Impulse(*jnp.unstack(impulse)), contact.material
        pressure = pressed(contact, old.linear, velocity[0], compliance.normal)
        friction = rubbed(contact, old.linear, velocity[0], compliance.sliding, material.friction * pressure)
        torque = shortened(
            old.angular - velocity[1] / compliance.rolling, material.rolling_friction * pressure
        )
        return jnp.stack([contact.normal * pressure + friction, torque])

    return jax.vmap(one)(
        system.contacts, compliances, impulses, free + system.velocities(system.twists(impulses))
    )


@jax.custom_jvp
def _solve(
    system: System, free: Rows, compliances: Compliance, guess: Rows, allowed: Array, enough: Array
) -> Rows:
    scales = jnp.stack([compliances.normal, compliances.rolling], axis=1)
    scales = jnp.where(scales < jnp.inf, scales, 0.0)
    lengths = jnp.stack([jnp.ones_like(system.contacts.size), system.contacts.size], axis=1)
    rows_dot = jax.vmap(jax.vmap(dot))

    def iterate(last: _Progress) -> _Progress:
        momentum = (last.age + 2) / (last.age + 5)

        def accelerate(_: Array, state: tuple[Rows, Rows, Rows]) -> tuple[Rows, Rows, Rows]:
            impulses, before, _ = state
            ahead = impulses + momentum * (impulses - before)
            return _relax(system, free, compliances, ahead), impulses, ahead

        start = last.impulses, last.before, last.impulses
        impulses, before, ahead = jax.lax.fori_loop(0, ITERATIONS_PER_CHECK, accelerate, start)
        error = (impulses - ahead) * scales[..., None]
        limit = loosened(allowed, last.restarts) * jnp.minimum(1 + (last.iterations / enough) ** 4, STALL)
        overshoots = rows_dot(error, impulses - before).sum() < 0
        return _Progress(
            iterations=last.iterations + ITERATIONS_PER_CHECK,
            impulses=impulses,
            before=jnp.where(overshoots, impulses, before),
            age=jnp.where(overshoots, 0.0, last.age + ITERATIONS_PER_CHECK),
            restarts=last.restarts + overshoots,
            going=((rows_dot(error, error) * lengths**2).max() > limit**2)
            & (last.iterations < jnp.minimum(4 * enough, MAX_ITERATIONS)),
        )

    start = _Progress(jnp.zeros((), int), guess, guess, jnp.zeros(()), jnp.zeros(()), allowed < jnp.inf)
    return jax.lax.while_loop(lambda progress: progress.going, iterate, start).impulses


@_solve.defjvp
def _solve_jvp(primals: tuple, tangents: tuple) -> tuple[Rows, Rows]:
    system, free, compliances, *_ = primals
    impulses = _solve(*primals)
    _, forcing = jax.jvp(
        lambda system, free: _relax(system, free, compliances, impulses), (system, free), tangents[:2]
    )
    _, relax = jax.linearize(lambda impulses: _relax(system, free, compliances, impulses), impulses)

    def accelerate(_: Array, state: tuple[Rows, Rows]) -> tuple[Rows, Rows]:
        tangent, before = state
        return relax(tangent + 0.8 * (tangent - before)) + forcing, tangent

    return impulses, jax.lax.fori_loop(0, TANGENT_ITERATIONS, accelerate, (forcing, forcing))[0]
