"""From the poses of the parts to one flat array of contacts, of a length that is fixed for each world.

Every pair has room in a small world. A large one has room for its `PAIRS_PER_PART` × parts nearest pairs, and the rest
only limit the substep.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from ..formulas import packing
from ..formulas.contacts import Contact, Material, mix
from ..formulas.operations import Vector, dot, vector, where
from ..formulas.points import (
    FAR,
    Point,
    floor_point,
    misses_nearest,
    patches_of,
    point_on_edge_of_a,
    point_on_edge_of_b,
)
from ..formulas.separation import (
    Separation,
    Vertex,
    ball_separation,
    box_separation,
    nearest_simplex,
    over_seam,
    search,
    separation_of,
    size_of,
    target_of,
)
from ..formulas.shapes import FLOOR_BOUND, Form, Hull, Placement, Shape, moved, place
from ..formulas.timing import MAX_TURN, NEVER
from ..formulas.vectors import to_local
from ..layout import Kind, Layout

PAIRS_PER_PART = 16


class Parts(NamedTuple):
    """Every part, and last the floor. The forms lack their flags and hulls, which `Collider.shape` adds."""

    placement: Placement
    form: Form
    material: Material
    floor_material: Material
    present: Bool[Array, " parts"]
    center: Float[Array, "parts 3"]  # of the body's mass


class Points(NamedTuple):
    """Contacts, and for each what is known of its pair of parts. One that is not in use has the gap `FAR`.

    Attributes:
        key: Names the point from one substep to the next. Keys ascend.
        in_part: Whether the pair's nearest points are missing from its contacts.
    """

    contact: Contact
    key: Int[Array, " contacts"]
    a: Int[Array, " contacts"]
    b: Int[Array, " contacts"]
    distance: Float[Array, " contacts"]
    in_part: Bool[Array, " contacts"]


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: jnp.asarray(x)[index], tree)


class Collider:
    """Finds the contacts of one world."""

    def __init__(self, layout: Layout) -> None:
        self._layout, count = layout, len(layout.body)
        self._kind = np.append(layout.kind, 0)
        hulls = [*layout.hulls, layout.hulls[0]]
        self._hulls = Hull(*(_padded(tables) for tables in zip(*hulls, strict=True)))

        moves = ~layout.fixed[layout.body]
        corners = layout.corners * (moves & layout.floor)
        self._on_floor = np.repeat(np.arange(count), corners)
        self._corner = np.arange(corners.sum()) - np.repeat(np.cumsum(corners) - corners, corners)

        a, b = np.triu_indices(count, 1)
        wanted = (layout.body[a] != layout.body[b]) & (moves[a] | moves[b])
        ball = (layout.kind[a] == Kind.SPHERE) & (layout.kind[b] != Kind.HULL)
        groups = (self._ball, 1, wanted & ball), (self._convex, 9, wanted & ~ball)
        self._groups = [(collide, points, a[some], b[some]) for collide, points, some in groups if some.any()]
        self._room = PAIRS_PER_PART * count
        self.size = len(self._corner) + sum(
            points * min(len(a), self._room) for _, points, a, _ in self._groups
        )

    def forms(self, rows: Array) -> Form:
        """From the packed parts."""

        def read(row: Array, hull_box: Any, hull_bound: Any) -> Form:
            return packing.read_form(row, None, None, None, hull_box, hull_bound)  # type: ignore[arg-type]

        box, bound = (
            np.pad(self._layout.hull_box, ((0, 1), (0, 0))),
            np.append(self._layout.hull_bound, FLOOR_BOUND),
        )
        return jax.vmap(read)(rows, box, bound)

    def shape(self, parts: Parts, index: Any, among: np.ndarray | None = None) -> Shape:
        """One part. Code is traced only for the kinds that are `among` the given parts."""
        kinds = self._kind if among is None else self._kind[among]
        is_cylinder, is_hull = (
            jnp.asarray(self._kind == kind)[index] if kind in kinds else False
            for kind in (Kind.CYLINDER, Kind.HULL)
        )
        hull = None if is_hull is False else take(self._hulls, index)
        form = take(parts.form, index)._replace(is_cylinder=is_cylinder, is_hull=is_hull, hull=hull)
        position, frame = take(parts.placement, index)
        return Shape(position, frame, form)

    def __call__(self, parts: Parts, speeds: Float[Array, " parts"]) -> tuple[Points, Float[Array, ""]]:
        """The contacts, and the time within which no other pair can touch. No part is faster than its speed."""
        found, clear, first = [self._floor(parts)], jnp.asarray(NEVER), len(self._corner)
        for collide, points, of_a, of_b in self._groups:
            pairs = jnp.arange(len(of_a))
            if len(of_a) > self._room:
                soonest, pairs = jax.lax.top_k(-self._time_apart(parts, speeds, of_a, of_b), self._room + 1)
                clear, pairs = jnp.minimum(clear, -soonest[-1]), jnp.sort(pairs[:-1])
            keys = first + points * pairs[:, None] + jnp.arange(points)[None]
            found.append(self._between(parts, collide, of_a, of_b, pairs, keys))
            first += points * len(of_a)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *found), clear

    def _floor(self, parts: Parts) -> Points:
        def one(part: Array, corner: Array) -> Contact:
            shape, center = self.shape(parts, part, self._on_floor), parts.center[part]
            point = floor_point(corner, shape, center[2])
            up, material = vector(0.0, 0.0, 1.0), take(parts.floor_material, part)
            return Contact(up, point.position, point.position, point.gap, shape.form.bound, material)

        a, count = jnp.asarray(self._on_floor), len(self._kind)
        contact = jax.vmap(one)(a, self._corner)
        distance = jnp.where(parts.present, jax.ops.segment_min(contact.gap, a, count), FAR)[a]
        in_use = parts.present[a] & (contact.gap < jnp.maximum(distance, 0.0) + 2 * MAX_TURN * contact.size)
        contact = contact._replace(gap=jnp.where(in_use, contact.gap, FAR))
        return Points(
            contact, jnp.arange(len(a)), a, jnp.full_like(a, count - 1), distance, jnp.zeros(len(a), bool)
        )

    def _between(
        self, parts: Parts, collide: Any, of_a: np.ndarray, of_b: np.ndarray, pairs: Array, keys: Array
    ) -> Points:
        def one(first: Array, second: Array, keys: Array) -> Points:
            # All is relative to the centre of mass of `a`, which keeps its precision far from the world's origin.
            shift = parts.center[second] - parts.center[first]
            a, b = self.shape(parts, first, of_a), moved(self.shape(parts, second, of_b), shift)
            apart, points, in_part = collide(a, b, jnp.asarray(self._kind)[first], of_a)
            present = parts.present[first] & parts.present[second]
            highest = jnp.maximum(apart.distance, 0.0) + 2 * MAX_TURN * (a.form.bound + b.form.bound)
            material = mix(take(parts.material, first), take(parts.material, second))

            def listed(point: Point, key: Array) -> Points:
                position, gap = where(present & (point.gap < highest), point, Point(a.position, FAR))
                contact = Contact(apart.normal, position, position - shift, gap, size_of(a, b), material)
                return Points(contact, key, first, second, jnp.where(present, apart.distance, FAR), in_part)

            return jax.vmap(listed)(points, keys)

        found = jax.vmap(one)(jnp.asarray(of_a)[pairs], jnp.asarray(of_b)[pairs], keys)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)

    def _ball(self, a: Shape, b: Shape, kind: Array, of_a: np.ndarray) -> tuple[Separation, Point, Array]:
        apart = ball_separation(a, b)
        return apart, Point(apart.point[None], apart.distance[None]), jnp.asarray(False)

    def _convex(self, a: Shape, b: Shape, kind: Array, of_a: np.ndarray) -> tuple[Separation, Point, Array]:
        apart, boxes = box_separation(a, b), kind == Kind.BOX
        if (self._kind[of_a] != Kind.BOX).any():
            apart = where(boxes, apart, _searched(a, b, apart.normal))
        apart, on_seam = where(kind == Kind.SPHERE, (apart, False), over_seam(apart, a, b))
        patches, no_point = patches_of(a, b, apart), boxes | on_seam
        edges = [
            jax.vmap(lambda i, on=on: on(i, patches))(jnp.arange(4))
            for on in (point_on_edge_of_a, point_on_edge_of_b)
        ]
        misses = misses_nearest(jnp.minimum(edges[0].gap, edges[1].gap).min(), patches)
        nearest = Point(apart.point[None], jnp.where(misses & ~no_point, apart.distance, FAR)[None])
        return (
            apart,
            jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *edges, nearest),
            misses & no_point,
        )

    def _time_apart(self, parts: Parts, speeds: Array, of_a: np.ndarray, of_b: np.ndarray) -> Array:
        """From the bounding ball of `a` and the bounding box of `b`."""
        parts, speeds = jax.lax.stop_gradient((parts, speeds))
        none = np.zeros(0, int)

        def one(first: Any, second: Any) -> Array:
            a, b = self.shape(parts, first, none), self.shape(parts, second, none)
            a = a._replace(form=a.form._replace(radius=a.form.bound))
            distance = ball_separation(a, moved(b, parts.center[second] - parts.center[first])).distance
            time = distance / (speeds[first] + speeds[second] + 1e-9)
            return jnp.where(parts.present[first] & parts.present[second], time, NEVER)

        return jax.vmap(one)(of_a, of_b)


def _searched(a: Shape, b: Shape, guess: Vector) -> Separation:
    """The search is not differentiated. Its last step is repeated on points that move with the shapes."""
    still_a, still_b = _constant(a), _constant(b)
    found = search(still_a, still_b, jax.lax.stop_gradient(guess))

    def attached(vertex: Vertex) -> Vertex:
        on_a, on_b = _attached(vertex.on_a, a, still_a), _attached(vertex.on_a + vertex.point, b, still_b)
        return Vertex(on_b - on_a, on_a)

    first, second, third = map(attached, found.simplex[:3])  # type: ignore[arg-type]
    target = target_of(found.normal, found.depth, size_of(still_a, still_b))
    moving = nearest_simplex(first, second, third, third, target)
    found = found._replace(
        simplex=moving,
        normal=_moving_like(found.normal, moving.direction),
        depth=_moving_like(found.depth, dot(found.normal, moving.nearest.point)),
    )
    return separation_of(found, a, b)


def _constant(shape: Shape) -> Shape:
    return jax.tree.map(lambda x: x if isinstance(x, bool) else jax.lax.stop_gradient(x), shape)


def _attached(point: Vector, shape: Shape, still: Shape) -> Vector:
    """The same point, with the derivatives that it has as part of the shape."""
    return place(shape, to_local(still.frame, point - still.position) * (shape.form.bound / still.form.bound))


def _moving_like(value: Array, model: Array) -> Array:
    return value + (model - jax.lax.stop_gradient(model))


def _padded(tables: tuple[np.ndarray, ...]) -> np.ndarray:
    """One array, in which a shorter table repeats its rows."""
    return np.array([np.resize(table, (max(map(len, tables)), 3)) for table in tables])
