"""From the poses of the parts to one flat list of contact points.

Contacts are speculative: they are listed while a gap remains, and the solver lets the gap close but no more.
That is what stops tunnelling. Each pair is examined where its present velocity would first make it touch, so a
glancing hit gets the right normal, and a near miss stays a miss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .layout import Group, Layout
from .shapes import FAR, Manifold, Separation, Shape
from .state import Material, Motion
from .vectors import Indices, Scalar, Vector, dot, length, take


class Contacts(NamedTuple):
    """Points at which body `a` may touch body `b`. Against the floor, `b` repeats `a`.

    Attributes:
        normal: Points from `b` to `a`.
        arms: From the centres of mass of `a` and `b` to their surfaces at the contact.
        gap: At the start of the substep. It is `FAR` for a point that is not in use.
    """

    slot: Indices
    a: Indices
    b: Indices
    normal: Float[Array, "3 contacts lanes"]
    arms: tuple[Vector, Vector]
    gap: Float[Array, "contacts lanes"]
    material: Material


class Parts(NamedTuple):
    """Every part as it stands at the start of a substep. `shape.position` is relative to its centre of mass."""

    shape: Shape
    present: Bool[Array, "parts lanes"]
    motion: Motion
    material: Material
    floor_material: Material


def near_pairs(
    layout: Layout, parts: Parts, reach: Float[Array, " lanes"]
) -> list[Bool[Array, "pairs lanes"]]:
    """For each group, the pairs whose bounding balls are within `reach` of each other."""
    center = parts.motion.position + parts.shape.position
    bound = jnp.where(parts.present, 1.02 * parts.shape.bound + reach / 2, -FAR)
    balls = jnp.concatenate([center, bound[None]])

    def near(group: Group) -> Array:
        if group.on_floor:
            return take(parts.present, group.a)
        a, b = take(balls, group.a), take(balls, group.b)
        return length(a[:3] - b[:3]) < a[3] + b[3]

    return [near(group) for group in layout.groups]


def find_contacts(
    layout: Layout, capacity: tuple[int, ...], parts: Parts, near: list[Array], duration: float
) -> Contacts:
    """The contacts of all near pairs, which must fit into `capacity`, during the next `duration` seconds."""
    found = [
        _group_contacts(layout, group, room, parts, is_near, duration)
        for group, room, is_near in zip(layout.groups, capacity, near, strict=True)
    ]

    def join(*arrays: Array) -> Array | np.ndarray:
        if all(isinstance(x, np.ndarray) for x in arrays):
            return np.concatenate(arrays)
        return jnp.concatenate(arrays, axis=max(arrays[0].ndim - 2, 0))

    return jax.tree.map(join, *found)


def _group_contacts(
    layout: Layout, group: Group, room: int, parts: Parts, near: Array, duration: float
) -> Contacts:
    pairs: Indices = np.arange(room, dtype=np.int32)
    if room < len(group.a):
        # Ties go to the earlier pair, so sums keep their order whatever else is near.
        pairs = jax.lax.top_k(near.any(axis=1).astype(jnp.float32), room)[1]
        near = take(near, pairs)
    first, second = _lookup(group.a, pairs), _lookup(group.b, pairs)
    a, b = (_select(layout, parts, *side) for side in ((group.a, first), (group.b, second)))

    if group.on_floor:
        manifold, arms = _against_floor(group, a, duration)
        material = a.floor_material
    else:
        manifold, arms = _between(group, a, b, near, duration)
        material = Material(
            jnp.maximum(a.material.friction, b.material.friction),
            jnp.maximum(a.material.rolling_friction, b.material.rolling_friction),
            (a.material.restitution + b.material.restitution) / 2,
        )

    def flat(x: Array) -> Array:
        return x.reshape(*x.shape[:-3], -1, x.shape[-1])

    points = np.arange(group.collider.points, dtype=np.int32)[:, None]
    return Contacts(
        slot=(group.first_slot + len(group.a) * points + pairs).reshape(-1),
        a=(0 * points + _lookup(layout.body, first)).reshape(-1),
        b=(0 * points + _lookup(layout.body, second)).reshape(-1),
        normal=flat(manifold.normal),
        arms=(flat(arms[0]), flat(arms[1])),
        gap=flat(jnp.where(near, manifold.gap, FAR)),
        material=Material(*(jnp.tile(x, (len(points), 1)) for x in material)),
    )


def _against_floor(group: Group, a: Parts, duration: float) -> tuple[Manifold, tuple[Array, Array]]:
    manifold = group.collider.manifold(a.shape, duration * length(a.motion.angular_velocity))
    return manifold._replace(gap=manifold.gap + a.motion.position[2]), (manifold.point, manifold.point)


def _between(
    group: Group, a: Parts, b: Parts, near: Array, duration: float
) -> tuple[Manifold, tuple[Array, Array]]:
    """Works around the centre of mass of `b`, which keeps its precision far from the world's origin."""
    separation = group.collider.separation
    assert separation is not None
    offset, velocity = a.motion.position - b.motion.position, a.motion.velocity - b.motion.velocity

    def moved(time: Scalar) -> Shape:
        return a.shape._replace(position=a.shape.position + offset + time * velocity)

    def advance(carry: tuple[Separation, Scalar], again: Array) -> tuple[tuple[Separation, Scalar], None]:
        last, _ = carry
        closing = jnp.maximum(-dot(last.normal, velocity), 0.0)
        # The gap over the closing speed, but zero for a resting contact, where both are noise.
        time = jnp.clip(last.distance * closing / (closing**2 + 1e-4), 0.0, duration)
        wanted = near & (time * length(velocity) > 1e-4 * a.shape.bound)
        time = jnp.where(wanted, time, 0.0)
        new = separation(moved(time), b.shape, jnp.where(again, wanted, near))
        return (jax.tree.map(lambda x, old: jnp.where(again & ~wanted, old, x), new, last), time), None

    zero = jnp.zeros_like(offset)
    (apart, time), _ = jax.lax.scan(
        advance, (Separation(zero, zero[0], zero), zero[0]), np.array([False, True])
    )

    turn = duration * length(a.motion.angular_velocity - b.motion.angular_velocity)
    point, normal, gap = group.collider.manifold(moved(time), b.shape, apart, turn)
    used = gap < FAR / 2
    arms = point - (offset + time * velocity)[:, None], point - jnp.where(used, gap, 0.0) * normal
    return Manifold(point, normal, gap - time * dot(normal, velocity)), arms


def _select(layout: Layout, parts: Parts, possible: np.ndarray, chosen: Indices) -> Parts:
    selected = jax.tree.map(lambda x: take(x, chosen), parts)
    if not layout.is_hull[possible].any():
        return selected
    vertices = jnp.asarray(layout.vertices, float)[:, :, chosen]
    return selected._replace(shape=selected.shape._replace(vertices=vertices))


def _lookup(table: np.ndarray, indices: Indices) -> Indices:
    """Stays in NumPy when it can, so that XLA sees constant indices."""
    return table[indices] if isinstance(indices, np.ndarray) else jnp.asarray(table)[indices]
