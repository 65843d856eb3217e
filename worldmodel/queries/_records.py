"""Find bodies in a world and in a record."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._geometry.scene import Scene
from .._geometry.scene_dict import scene_dict
from .._runtime import checks
from .._world import World

Record = Mapping[str, Any] | Scene


def index_of(world: World, name: str) -> int:
    """The body's number in the world."""
    if not isinstance(world, World):
        raise TypeError(f"the query takes a World first, not a {type(world).__name__}")
    if name not in world.names:
        raise ValueError(f"there is no body {name!r}. {checks.choices(name, world.names)}")
    return world.names.index(name)


def bodies_in(record: Record) -> Mapping[str, Any]:
    """The entries of one record's bodies by name. A `Scene` counts as a record with no time axis."""
    if isinstance(record, Scene):
        return scene_dict(record)
    if not isinstance(record, Mapping):
        raise TypeError(
            f"a query takes one record, not a {type(record).__name__}: "
            "use futures.probability(query), or [query(future) for future in futures]"
        )
    if "scene" not in record:
        raise ValueError(f"a query needs a record with a 'scene', but this one holds {list(record)}")
    return record["scene"]


def body_in(record: Record, name: str) -> Mapping[str, Any]:
    """The body's entry in the record of one episode."""
    if name not in (bodies := bodies_in(record)):
        raise ValueError(f"the record has no body {name!r}. {checks.choices(name, bodies)}")
    body = bodies[name]
    is_stack = isinstance(record, Mapping) and np.ndim(record.get("diverged", False))
    if is_stack or np.ndim(body["position"]) > 2:
        raise ValueError(
            f"a query takes one record, but this is a stack of {len(body['position'])}: "
            "wm.Futures(records) is a sequence of them"
        )
    return body
