"""Find bodies in a world and in a record."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._runtime import checks
from .._world import World

Record = Mapping[str, Any]


def index_of(world: World, name: str) -> int:
    """The body's number in the world."""
    if not isinstance(world, World):
        raise TypeError(f"the query takes a World first, not a {type(world).__name__}")
    if name not in world.names:
        raise ValueError(f"there is no body {name!r}. {checks.choices(name, world.names)}")
    return world.names.index(name)


def body_in(record: Record, name: str) -> Mapping[str, Any]:
    """The body's entry in the record of one episode."""
    if not isinstance(record, Mapping):
        raise TypeError(
            f"a query takes one record, not a {type(record).__name__}: "
            "use futures.probability(query), or [query(future) for future in futures]"
        )
    if "scene" not in record:
        raise ValueError(f"a query needs a record with a 'scene', but this one holds {list(record)}")
    if name not in record["scene"]:
        raise ValueError(f"the record has no body {name!r}. {checks.choices(name, record['scene'])}")
    body = record["scene"][name]
    if np.ndim(body["position"]) > 2 or np.ndim(record.get("diverged", False)):
        raise ValueError(
            f"a query takes one record, but this is a stack of {len(body['position'])}: "
            "wm.Futures(records) is a sequence of them"
        )
    return body
