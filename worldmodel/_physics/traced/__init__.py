"""The impulse physics in JAX, for gradients and for GPUs. It is compiled for each world.

All of a sample's bodies share their substeps, and none sleeps. Otherwise it follows `native`, in the precision that JAX
is set to.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..formulas import packing, timing
from ..formulas.bodies import (
    Body,
    Pose,
    Twist,
    accelerated,
    drift,
    gyroscopic_acceleration,
    mobility_of,
    plus,
    tumbling_limit,
)
from ..formulas.contacts import Contact, Material, harmless_share
from ..formulas.operations import dot, maximum, minimum, where
from ..formulas.points import FAR
from ..formulas.shapes import FLOOR_BOUND, Placement, sweep_speed, turned
from ..formulas.timing import MAX_SUBSTEP, MAX_SUBSTEPS, Side
from ..formulas.vectors import Frame, frame_of, length
from ..layout import Layout
from .collisions import Collider, Parts, Points, take
from .solver import Rows, System, solve

# Reverse mode stores every substep that an interval may have, so it allows fewer.
REVERSIBLE_SUBSTEPS = 256

# Turns the tolerance on speed into one on displacement. It is tight, to keep stacks level without sleeping.
RECOVERY_TIME = 0.02  # seconds

_dots = jax.vmap(dot)


class _State(NamedTuple):
    """Of one sample, between substeps. The floor is the last body."""

    poses: Pose
    twists: Twist
    forces: Float[Array, "contacts 3"]
    keys: Int[Array, " contacts"]
    touched: Bool[Array, "bodies bodies"]
    left: Array  # seconds
    last: Array  # the length of the last substep
    fresh: Array  # whether the twists are as that substep left them
    rounds: Array  # substeps and rounds of bounces so far
    going: Array


class _Constants(NamedTuple):
    """`parts` are placed among their bodies' principal axes, and each substep fills in their centres."""

    bodies: Body
    parts: Parts


class TracedStep:
    """Steps a batch of packed samples."""

    def __init__(self, layout: Layout, intervals: int) -> None:
        self._collider, self._intervals = Collider(layout), intervals
        self._bodies, self._owners = len(layout.fixed), np.append(layout.body, len(layout.fixed))
        # Reverse mode uses a substep three times, and a program may take several gradients. It is traced once.
        self._substeps = jax.jit(self._substep_each, static_argnums=0)

    def __call__(
        self, given: Float[Array, "samples _"], reversible: bool = False
    ) -> tuple[Array, Array, Array]:
        """The motion, which bodies touched each other, and which the floor.

        Only with `reversible` does it have a reverse-mode derivative, and only without it a forward-mode one.
        """
        _, state = jax.vmap(self._unpack)(given)
        substep = partial(self._substeps, REVERSIBLE_SUBSTEPS if reversible else MAX_SUBSTEPS)

        def interval(_: Array, state: _State) -> _State:
            zeros = jnp.zeros_like(state.left)
            state = state._replace(
                left=given[:, 0] / self._intervals,
                last=zeros,
                fresh=zeros > 0,
                rounds=zeros,
                going=zeros == 0,
            )
            return (_reversible_loop if reversible else _loop)(substep, given, state)

        poses, twists, *_, touched = jax.lax.fori_loop(0, self._intervals, interval, state)[:5]
        columns = poses.position, poses.quaternion.w[..., None], poses.quaternion.v, *twists
        motion = jnp.concatenate(columns, axis=-1)[:, :-1].reshape(len(given), -1)
        return motion, (touched | touched.mT)[:, :-1, :-1], touched[:, :-1, -1]

    def _substep_each(self, most: int, given: Array, state: _State) -> _State:
        constants, _ = jax.vmap(self._unpack)(given)
        after = jax.vmap(partial(self._substep, most))(constants, state)
        return jax.vmap(where)(state.going, after, state)

    def _unpack(self, given: Array) -> tuple[_Constants, _State]:
        bodies, parts = jnp.split(given[1:], [packing.BODY_COLUMNS * self._bodies])
        origin = np.eye(packing.BODY_COLUMNS)[3]
        bodies = bodies.reshape(self._bodies, -1)
        # An absent body may be parked anywhere, even at NaN.
        present = jax.vmap(packing.is_present)(bodies)
        bodies = jnp.vstack([jnp.where(present[:, None], bodies, origin[None]), origin])
        parts = jnp.vstack(
            [parts.reshape(-1, packing.PART_COLUMNS), np.eye(packing.PART_COLUMNS)[[3, 12]].sum(axis=0)]
        )
        materials: tuple[Material, Material] = jax.vmap(packing.read_materials)(parts)
        placements, forms = jax.vmap(packing.read_placement)(parts), self._collider.forms(parts)
        present = jnp.append(present, True)[self._owners]
        constants = _Constants(
            jax.vmap(packing.read_body)(bodies),
            Parts(placements, forms, *materials, present, placements.position),
        )

        size, zero = self._collider.size, jnp.zeros(())
        memory = jnp.zeros((size, 3)), jnp.zeros(size, int), jnp.zeros((len(bodies),) * 2, bool)
        return constants, _State(
            *jax.vmap(packing.read_motion)(bodies), *memory, zero, zero, zero > 0, zero, zero == 0
        )

    def _substep(self, most: int, constants: _Constants, state: _State) -> _State:
        """A round of bounces, or else step 3 of the last substep and steps 1 and 2 of the next."""
        bodies, frames = constants.bodies, jax.vmap(frame_of)(state.poses.quaternion)
        shortest = timing.shortest_substep(state.left, state.rounds, most)
        twists, bounced, limit = state.twists, jnp.asarray(False), state.left
        if self._collider.size:
            placements: Placement = jax.vmap(turned)(constants.parts.placement, take(frames, self._owners))
            parts = constants.parts._replace(placement=placements, center=state.poses.position[self._owners])
            contacts = _Contacts(self._collider, self._owners, bodies, frames, parts, state)
            soonest = maximum(shortest, timing.impact_resolution(parts.present.sum() - 1.0))
            twists, bounced, closed = contacts.stop_closing(
                state, soonest, timing.may_bounce(state.rounds, most)
            )
            limit = minimum(limit, contacts.limit(twists, soonest))

        limit = minimum(limit, jax.vmap(tumbling_limit)(bodies, frames, twists).min())
        duration = maximum(limit, shortest)
        duration = jnp.where(duration < state.left * (1 - 1e-5), duration, state.left)
        moves = (state.left > 0) & ~bounced
        duration = jnp.where(moves, duration, MAX_SUBSTEP)

        mean = jax.vmap(lambda twist, body: accelerated(twist, body, duration / 2))(twists, bodies)
        corrections = jax.tree.map(jnp.zeros_like, mean)
        if self._collider.size:
            mean, corrections, state = contacts.first_kick(state, mean, duration, moves, closed)

        def move(body: Body, pose: Pose, twist: Twist, correction: Twist) -> tuple[Pose, Twist]:
            pose, twist = drift(body, pose, twist, correction, duration)
            return pose, accelerated(twist, body, duration / 2)

        poses, twists = where(
            moves, jax.vmap(move)(bodies, state.poses, mean, corrections), (state.poses, twists)
        )
        unfinished = (duration < state.left) | bool(
            self._collider.size
        )  # without contacts there is no step 3
        return state._replace(
            poses=poses,
            twists=twists,
            left=jnp.where(moves, state.left - duration, state.left),
            last=jnp.where(moves, duration, state.last),
            fresh=moves,
            rounds=state.rounds + 1,
            going=(bounced | (moves & unfinished)) & (state.rounds < most - 1),
        )


def _loop(substep: Callable[..., _State], given: Array, state: _State) -> _State:
    return jax.lax.while_loop(lambda state: state.going.any(), partial(substep, given), state)


def _stored_loop(substep: Callable[..., _State], given: Array, state: _State) -> tuple[_State, Any]:
    """Also gives the state before each substep, and how many there were."""

    def forward(carry: tuple[_State, _State, Array]) -> tuple[_State, _State, Array]:
        state, history, count = carry
        history = jax.tree.map(lambda stored, x: stored.at[count].set(x), history, state)
        return substep(given, state), history, count + 1

    history = jax.tree.map(lambda x: jnp.zeros((REVERSIBLE_SUBSTEPS, *x.shape), x.dtype), state)
    start = state, history, jnp.zeros((), int)
    state, history, count = jax.lax.while_loop(lambda carry: carry[0].going.any(), forward, start)
    return state, (given, history, count)


def _backward_loop(substep: Callable[..., _State], stored: Any, cotangent: _State) -> tuple[Array, _State]:
    """JAX reverses only loops of fixed length, which would spend most of their time on spare substeps."""
    given, history, count = stored

    def smooth(state: _State) -> dict[str, Any]:
        return {name: getattr(state, name) for name in ("poses", "twists", "left", "last")}

    def backward(done: Array, totals: tuple[Array, Any]) -> tuple[Array, Any]:
        state = take(history, count - 1 - done)
        _, pull = jax.vjp(lambda given, x: smooth(substep(given, state._replace(**x))), given, smooth(state))
        of_given, of_state = pull(totals[1])
        return totals[0] + of_given, of_state

    of_given, of_state = jax.lax.fori_loop(0, count, backward, (jnp.zeros_like(given), smooth(cotangent)))
    return of_given, _State(**dict.fromkeys(_State._fields) | of_state)


_reversible_loop = jax.custom_vjp(_loop, nondiff_argnums=(0,))
_reversible_loop.defvjp(_stored_loop, _backward_loop)


class _Contacts:
    """The contacts of one sample at one moment, and the problems that a substep poses on them."""

    def __init__(
        self, collider: Collider, owners: np.ndarray, bodies: Body, frames: Frame, parts: Parts, state: _State
    ) -> None:
        self._collider, self._owners, self._bodies, self._frames, self._parts = (
            collider,
            owners,
            bodies,
            frames,
            parts,
        )
        # A body that is struck may leave at twice the speed of the one that struck it.
        speeds = jax.vmap(length)(state.twists.linear + MAX_SUBSTEP * bodies.acceleration)[owners]
        speeds = speeds + jax.vmap(length)(state.twists.angular)[owners] * parts.form.bound
        self._points: Points
        self._points, self._clear = collider(parts, speeds + speeds[:-1].max())
        a, b = jnp.asarray(owners)[self._points.a], jnp.asarray(owners)[self._points.b]
        self._system = System(self._points.contact, a, b, jax.vmap(mobility_of)(bodies, frames))
        self._in_use = self._points.contact.gap < FAR / 2

        before = jnp.searchsorted(
            state.keys, self._points.key, method="compare_all" if len(a) < 512 else "sort"
        )
        self._forces = jnp.where((state.keys[before] == self._points.key)[:, None], state.forces[before], 0.0)

    def stop_closing(self, state: _State, soonest: Array, may_bounce: Array) -> tuple[Twist, Array, Array]:
        """The twists, whether anything bounced, and which contacts touched."""
        contact, system = self._points.contact, self._system
        free = system.velocities(state.twists)
        closing = -_dots(contact.normal, free[:, 0])
        rounding = 2 * jnp.finfo(float).eps * jnp.abs(state.poses.position[system.a]).max(axis=1)
        closed = contact.gap < timing.CLOSED_GAP * contact.size + rounding
        early = (contact.material.restitution > 0) & (contact.gap < closing * soonest)

        def bounce(contact: Contact, closing: Array, a: Side, b: Side) -> tuple[Array, Array, Array]:
            resting = timing.resting_speed(contact, timing.curving_of(contact, a, b), a, b, state.last)
            rebound = timing.rebound_speed(contact, closing, resting)
            return timing.joins_impact(contact, closing, resting, a, b), rebound, closing > resting

        joins, rebound, struck = self._each(bounce, state.twists, contact, closing)
        joins &= closed | early
        bounces = (joins & (rebound > 0)).any() & may_bounce
        # The resting contacts get a round first, so that a body which is struck is not taken to be falling.
        joins &= ~(state.fresh & struck)
        landing = jax.vmap(timing.landing_speed, (0, None))(
            contact._replace(gap=contact.gap - rounding), state.last
        )
        active = jnp.where(bounces, joins, closed | (landing < 1 + 2 * closing))
        bias = contact.normal * jnp.where(bounces, -rebound, landing)[:, None]
        guess = _rows(self._forces * jnp.where(bounces, 0.0, state.last / 2))
        impulses = solve(system, free + _rows(bias), guess, active, jnp.ones(()))

        change = system.twists(impulses)
        before = _dots(impulses[:, 0], free[:, 0]).sum()
        after = before + _dots(impulses[:, 0], system.velocities(change)[:, 0]).sum()
        share = jnp.where(bounces, harmless_share(before, after), 1.0)
        return plus(state.twists, change, share), bounces, jnp.where(bounces, joins, closed)

    def limit(self, twists: Twist, soonest: Array) -> Array:
        """The longest substep that the contacts allow."""

        def one(points: Points, closing: Array, a: Side, b: Side) -> tuple[Array, timing.Curving, Array]:
            contact, curving = points.contact, timing.curving_of(points.contact, a, b)
            sweeps = [sweep_speed(side.shape, side.twist.angular) for side in (a, b)]
            bound = timing.closing_bound(contact.normal, a.twist, b.twist, sweeps[0] + sweeps[1])
            pull = timing.pull_of(contact.normal, a.acceleration, b.acceleration)
            distance = maximum(points.distance, 0.0)
            impact = minimum(MAX_SUBSTEP, timing.impact_limit(contact, closing, curving, a, b))
            blind = timing.time_to_close(distance + timing.OVERRUN * contact.size, bound, pull)
            impact = jnp.where(points.in_part, minimum(impact, blind), impact)
            turning = minimum(
                timing.turning_limit(a.shape, sweeps[0]), timing.turning_limit(b.shape, sweeps[1])
            )
            sliding = timing.sliding_limit(contact, a, b, turning)
            on_floor = b.shape.form.bound > FLOOR_BOUND / 2
            impact = jnp.where(on_floor | (contact.gap > FAR / 2), impact, minimum(impact, sliding))
            safe = timing.time_to_close(distance, bound, pull)
            return maximum(safe, minimum(turning, maximum(impact, soonest))), curving, turning

        self._closing = -_dots(self._points.contact.normal, self._system.velocities(twists)[:, 0])
        limits, self._curving, self._turning = self._each(one, twists, self._points, self._closing)
        return minimum(limits.min(), self._clear)

    def first_kick(
        self, state: _State, free: Twist, duration: Array, moves: Array, closed: Array
    ) -> tuple[Twist, Twist, _State]:
        """The mean twists, the displacements that undo overlaps, and the state with what the contacts did."""
        contact, system, active = self._points.contact, self._system, self._in_use & moves
        bias = jax.vmap(timing.mean_bias, (0, 0, None, 0))(contact, self._curving, duration, self._turning)
        bias = _rows(jnp.where(active[:, None], bias, 0.0))
        impulses = solve(
            system, system.velocities(free) + bias, _rows(self._forces * duration / 2), active, jnp.ones(())
        )
        mean = plus(free, system.twists(impulses), jnp.where(self._clear > 0, 1.0, jnp.nan))

        velocity = (system.velocities(mean) + bias)[:, 0]
        bias = _rows(jax.vmap(timing.recovery_bias, (0, 0, None, None))(contact, velocity, duration, 0.0))
        slippery = system._replace(
            contacts=contact._replace(material=jax.tree.map(jnp.zeros_like, contact.material))
        )
        corrections = system.twists(
            solve(slippery, bias, jnp.zeros_like(bias), active, jnp.asarray(RECOVERY_TIME))
        )

        forces = jax.vmap(timing.remembered_force, (0, 0, 0, None))(
            self._forces, impulses[:, 0], self._closing, duration
        )
        touching = closed | (_dots(impulses[:, 0], contact.normal) > 0)
        return (
            mean,
            corrections,
            state._replace(
                forces=jax.lax.stop_gradient(jnp.where(moves, forces, self._forces)),
                keys=self._points.key,
                touched=state.touched.at[system.a, system.b].max(touching),
            ),
        )

    def _each(self, function: Callable[..., Any], twists: Twist, *args: Any) -> Any:
        """`function(*args, a, b)` for each contact and its two sides."""
        gyroscopic = jax.vmap(gyroscopic_acceleration)(self._bodies, self._frames, twists)
        motion = twists, self._bodies.acceleration, gyroscopic

        def one(parts: tuple[Array, Array], *args: Any) -> Any:
            owners = jnp.asarray(self._owners)
            return function(
                *args, *(Side(self._collider.shape(self._parts, i), *take(motion, owners[i])) for i in parts)
            )

        return jax.vmap(one)((self._points.a, self._points.b), *args)


def _rows(linear: Float[Array, "contacts 3"]) -> Rows:
    return jnp.stack([linear, jnp.zeros_like(linear)], axis=1)
