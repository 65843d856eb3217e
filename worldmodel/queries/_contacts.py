"""Whether bodies touch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import _checks as checks
from .._world import World


def collides(world: World, first: str, second: str) -> Callable[[dict[str, Any]], bool]:
    """The event that two bodies touch at any time in a record, between its frames too."""
    for name in (first, second):
        if name not in world.names:
            raise ValueError(f"there is no body {name!r}. {checks.choices(name, world.names)}")
    if first == second:
        raise ValueError(f"collides needs two different bodies, not {first!r} twice")
    return lambda record: bool(np.any(record["scene"][first]["touched"][..., world.names.index(second)]))
