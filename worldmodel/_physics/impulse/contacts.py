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

from .layout import Layout
from .primitives import rough_separation
from .shapes import FAR, Shape
from .state import Material
from .vectors import (
    Indices,
    Scalar,
    Seconds,
    Tree,
    Vector,
    concatenate,
    dot,
    evaluated_once,
    join,
    length,
    take,
    take_all,
)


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
    arms: Float[Array, "3 2 contacts lanes"]
    gap: Float[Array, "contacts lanes"]
    material: Material


class Parts(NamedTuple):
    """Every part as it stands at the start of a substep. `shape.position` is relative to its centre of mass."""

    shape: Shape
    center: Vector
    velocity: Vector
    angular_velocity: Vector


def near_pairs(
    layout: Layout, parts: Parts, present: Bool[Array, "parts lanes"], reach: Float[Array, " lanes"]
) -> list[Bool[Array, "pairs lanes"]]:
    """For each group, the pairs whose bounding balls are within `reach` of each other."""
    center = parts.center + parts.shape.position
    bound = jnp.where(present, 1.02 * parts.shape.bound + reach / 2, -FAR)
    balls = jnp.concatenate([center, bound[None]])

    first, second = (np.concatenate([getattr(group, side) for group in layout.groups]) for side in "ab")
    a, b = jnp.unstack(take(balls, np.concatenate([first, second])).reshape(4, 2, len(first), -1), axis=1)
    # A part is paired with itself against the floor, which is then always near.
    near = length(a[:3] - b[:3]) < a[3] + b[3]
    return jnp.split(near, np.cumsum([len(group.a) for group in layout.groups])[:-1])


def find_contacts(
    layout: Layout,
    capacity: tuple[int, ...],
    parts: Parts,
    material: Material,
    floor_material: Material,
    near: list[Array],
    duration: Seconds,
) -> Contacts:
    """The contacts of all near pairs, which must fit into `capacity`, during the next `duration` seconds."""
    pairs = [_listed(is_near, room) for is_near, room in zip(near, capacity, strict=True)]
    listed = list(zip(layout.groups, pairs, strict=True))
    first, second = (join([_lookup(getattr(group, side), some) for group, some in listed]) for side in "ab")
    is_near = concatenate([take(flags, some) for flags, some in zip(near, pairs, strict=True)])
    both = take_all(parts, join([first, second]))
    a, b = _items(both, 0, len(first)), _items(both, len(first), 2 * len(first))

    # All is relative to the centre of mass of `b`, which keeps its precision far from the world's origin.
    offset, velocity = a.center - b.center, a.velocity - b.velocity
    rough = rough_separation(a.shape._replace(position=a.shape.position + offset), b.shape)
    time = jnp.clip(_time_to_close(*rough, velocity), 0.0, duration)
    offset = evaluated_once(offset + time * velocity)
    moved = a.shape._replace(position=a.shape.position + offset)
    turn = duration * length(a.angular_velocity - b.angular_velocity * (first != second)[:, None])

    found, slots, owners, start = [], [], [], 0
    for group, some in listed:
        end = start + len(some)
        shape_a, shape_b, *rest = _items((moved, b.shape, is_near, turn), start, end)
        shape_a = _with_hull(layout, shape_a, group.a, first[start:end])
        shape_b = _with_hull(layout, shape_b, group.b, second[start:end])
        found.append(
            [x.reshape(*x.shape[:-3], -1, x.shape[-1]) for x in group.collide(shape_a, shape_b, *rest)]
        )
        for index in range(group.collider.points):
            slots.append(group.first_slot + index * len(group.a) + some)
            owners.append(np.arange(start, end, dtype=np.int32))
        start = end

    point, normal, gap = (jnp.concatenate(values, axis=-2) for values in zip(*found, strict=True))
    height = a.center[2] * (first == second)[:, None]
    owner = join(owners)
    offset, velocity, time, height, is_near = take_all((offset, velocity, time, height, is_near), owner)
    in_use = is_near & (gap < FAR / 2)

    # The two arms must meet when the point touches, or its impulse would change the angular momentum.
    later = jnp.clip(_time_to_close(normal, gap, velocity), -time, duration - time)
    left = jnp.where(in_use, gap, 0.0) + later * dot(normal, velocity)
    arms = jnp.stack([point - offset, point + later * velocity - left * normal], axis=1)
    gap = evaluated_once(jnp.where(in_use, gap + height - time * dot(normal, velocity), FAR))

    first, second = _lookup(first, owner), _lookup(second, owner)
    bodies = _lookup(layout.body, first), _lookup(layout.body, second)
    return Contacts(join(slots), *bodies, normal, arms, gap, _mix(material, floor_material, first, second))


def _time_to_close(normal: Vector, gap: Scalar, velocity: Vector) -> Scalar:
    """The gap over the closing speed, but zero for a resting contact, where both are noise."""
    closing = jnp.maximum(-dot(normal, velocity), 0.0)
    return gap * closing / (closing**2 + 1e-4)


def _items(tree: Tree, start: int, end: int) -> Tree:
    return jax.tree.map(lambda x: jax.lax.slice_in_dim(x, start, end, axis=-2), tree)


def _with_hull(layout: Layout, shape: Shape, possible: np.ndarray, chosen: Indices) -> Shape:
    if not layout.is_hull[possible].any():
        return shape
    return shape._replace(vertices=jnp.asarray(layout.vertices, float)[:, :, chosen])


def _listed(near: Bool[Array, "pairs lanes"], room: int) -> Indices:
    """As many pairs as there is room for, among them all that are near in any lane."""
    if room == len(near):
        return np.arange(room, dtype=np.int32)
    # Ties go to the earlier pair, so sums keep their order whatever else is near.
    return jax.lax.top_k(near.any(axis=1).astype(jnp.float32), room)[1]


def _mix(material: Material, floor_material: Material, a: Indices, b: Indices) -> Material:
    """The higher frictions and the mean restitution of parts `a` and `b`."""
    table = jnp.concatenate([jnp.stack(material), jnp.stack(floor_material)], axis=1)
    shift = (a == b) * len(material.friction)
    first, second = jnp.split(take(table, join([a + shift, b + shift])), 2, axis=1)
    friction, rolling_friction, _ = jnp.maximum(first, second)
    return Material(friction, rolling_friction, (first[2] + second[2]) / 2)


def _lookup(table: Indices, indices: Indices) -> Indices:
    """Stays in NumPy when it can, so that XLA sees constant indices."""
    return table[indices] if isinstance(indices, np.ndarray) else jnp.asarray(table)[indices]
