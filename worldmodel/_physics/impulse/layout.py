"""What is known about a world before it runs: its convex parts, and which collider each pair of them needs."""

import enum
import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Array
from numpy.typing import NDArray

from . import convex, primitives
from .shapes import Manifold, Separation, Shape
from .vectors import Scalar


class Kind(enum.IntEnum):
    """In a pair, the part of the earlier kind is `a`."""

    SPHERE = enum.auto()
    CAPSULE = enum.auto()
    HULL = enum.auto()
    CYLINDER = enum.auto()
    BOX = enum.auto()


class Part(NamedTuple):
    """A convex piece of a body. A hull has `vertices`, in the part's own frame."""

    body: int
    kind: Kind
    vertices: NDArray[np.floating] | None = None


class Collider(NamedTuple):
    """How to find the contact points of a pair. Against the floor there is no `separation` to find first."""

    points: int
    manifold: Callable[..., Manifold]
    separation: Callable[..., Separation] | None = None


_CONVEX = Collider(9, convex.convex_manifold, convex.convex_separation)
_CLOSED_FORM = {
    Kind.SPHERE: Collider(1, primitives.ball_manifold, primitives.ball_separation),
    Kind.CAPSULE: Collider(3, primitives.capsule_manifold, primitives.capsule_separation),
    Kind.BOX: Collider(8, primitives.box_manifold, primitives.box_separation),
}
_ON_FLOOR = {
    Kind.SPHERE: Collider(1, primitives.ball_on_floor),
    Kind.CAPSULE: Collider(2, primitives.capsule_on_floor),
    Kind.BOX: Collider(4, primitives.box_on_floor),
    Kind.HULL: Collider(5, convex.convex_on_floor),
    Kind.CYLINDER: Collider(5, convex.convex_on_floor),
}


@dataclass(frozen=True, eq=False)
class Group:
    """The pairs of parts that share a collider. Against the floor, `b` repeats `a`.

    Every point of every pair has a *slot*, under which its impulse is remembered. A group's slots are
    consecutive from `first_slot`: the first points of all its pairs, then the second points, and so on.
    """

    collider: Collider
    a: NDArray[np.int32]
    b: NDArray[np.int32]
    first_slot: int

    @property
    def on_floor(self) -> bool:
        return self.collider.separation is None

    def collide(self, a: Shape, b: Shape, near: Array, turn: Scalar) -> Manifold:
        """The contact points of pairs that `turn` by this angle against each other in a substep."""
        if self.collider.separation is None:
            return self.collider.manifold(a, turn)
        return self.collider.manifold(a, b, self.collider.separation(a, b, near), turn)


class Layout:
    """The parts of a world, and their pairs in groups.

    Args:
        parts: At least one for each body that can touch anything.
        fixed: For each body, whether it never moves. Two such bodies are not tested against each other.
        floor: Whether there is one.
    """

    def __init__(self, parts: Sequence[Part], fixed: Sequence[bool], floor: bool) -> None:
        self.bodies = len(fixed)
        self.body = np.array([part.body for part in parts], np.int32)
        self.is_hull = np.array([part.kind == Kind.HULL for part in parts])
        self.vertices = _padded([np.zeros((1, 3)) if p.vertices is None else p.vertices for p in parts])
        outline = [(p.body, p.kind) for p in parts], list(fixed), floor, self.vertices.shape
        self.digest = hashlib.sha256(repr(outline).encode() + self.vertices.tobytes()).hexdigest()

        pairs: dict[Collider, list[tuple[int, int]]] = {}
        for i, part in enumerate(parts):
            if floor and not fixed[part.body]:
                pairs.setdefault(_ON_FLOOR[part.kind], []).append((i, i))
        for i, j in itertools.combinations(sorted(range(len(parts)), key=lambda i: parts[i].kind), 2):
            a, b = parts[i], parts[j]
            if a.body != b.body and not (fixed[a.body] and fixed[b.body]):
                simple = a.kind in _CLOSED_FORM and b.kind in _CLOSED_FORM
                pairs.setdefault(_CLOSED_FORM[a.kind] if simple else _CONVEX, []).append((i, j))

        self.groups: list[Group] = []
        self.slots = 0
        for collider, members in pairs.items():
            first, second = np.array(members, np.int32).T
            self.groups.append(Group(collider, first, second, self.slots))
            self.slots += collider.points * len(members)

    @property
    def capacities(self) -> list[tuple[int, ...]]:
        """For each size that a substep is compiled in, how many pairs of each group it has room for.

        A substep runs in the smallest size that holds all the pairs that are near. The largest holds every
        pair, so no contact is ever dropped.
        """
        counts = tuple(len(group.a) for group in self.groups)
        between = sum(len(group.a) for group in self.groups if not group.on_floor)
        budgets = [pairs for pairs in (len(self.body) // 2, 4 * len(self.body)) if 2 * pairs + 16 < between]
        smaller = [
            tuple(
                count if group.on_floor else min(count, 2 + budget * count // between)
                for group, count in zip(self.groups, counts, strict=True)
            )
            for budget in budgets
        ]
        return [*smaller, counts]

    @property
    def tile(self) -> int:
        """How many samples to run side by side. They share their list of near pairs, so large worlds run alone."""
        return 32 if len(self.capacities) == 1 else 1


def _padded(hulls: Sequence[NDArray[np.floating]]) -> NDArray[np.floating]:
    """One (3, corners, parts) array, in which a hull with fewer corners repeats some."""
    count = max(map(len, hulls), default=1)
    return np.array([np.resize(hull, (count, 3)) for hull in hulls]).reshape(-1, count, 3).T
