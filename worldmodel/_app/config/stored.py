"""The world of a stored config, built again from the same files. None of the config's own code is run."""

import warnings
from pathlib import Path

from ..._runtime.provenance import files_read
from ..._world import World
from .comparison import Digests
from .loading import digests
from .schema import Stage


def world_of(config: Stage, files: Digests) -> World:
    """It raises if a file that the world is made from differs from the one in `files`."""
    with warnings.catch_warnings(action="ignore"), files_read() as read:  # it warned when it was first built
        world = config.world.build([body.build(name) for name, body in config.bodies.items() if body])
    now, folders = digests(read), {path.parent for path in read}
    for path, digest in files.items():
        # A material or texture that has gone is not read at all.
        is_gone = not Path(path).exists() and not path.endswith(".py") and folders & {*Path(path).parents}
        if is_gone or now.get(path, digest) != digest:
            raise ValueError(f"{path} has gone or changed since the episodes were simulated")
    return world
