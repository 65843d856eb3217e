"""Tell a user's own code from ours and from installed libraries."""

import sysconfig
from pathlib import Path

OURS = ("worldmodel", "worldmodel_renderers", "worldmodel_experiments")
LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib", "scripts"))


def is_users(module: str, file: str) -> bool:
    return (
        module.partition(".")[0] not in OURS and Path(file).is_absolute() and not file.startswith(LIBRARIES)
    )
