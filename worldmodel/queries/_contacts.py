"""Whether and when bodies touch."""

import math
from collections.abc import Callable

import numpy as np

from .._world import World
from ._records import Record, body_in, index_of


def collides(world: World, first: str, second: str | None = None) -> Callable[[Record], bool]:
    """The event that `first` touches `second`, or by default any other body, between frames too."""
    time = collision_time(world, first, second)
    return lambda record: time(record) < math.inf


def collision_time(world: World, first: str, second: str | None = None) -> Callable[[Record], float]:
    """Seconds from row 0 to the end of the step in which the bodies first touch. Infinite if they never do."""
    index_of(world, first)
    if first == second:
        raise ValueError(f"a collision needs two different bodies, not {first!r} twice")
    others = slice(None) if second is None else [index_of(world, second)]

    def query(record: Record) -> float:
        touching = np.atleast_2d(body_in(record, first)["touched"])[:, others].any(axis=1)
        return float(touching.argmax() * world.dt) if touching.any() else math.inf

    return query
