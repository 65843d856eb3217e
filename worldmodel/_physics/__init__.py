"""Physics pipelines, behind one interface. Each is imported on demand, since brax and MuJoCo take seconds to load.

`impulse` is our own, and runs on the `native` or the `traced` kernel, which share their `formulas`.
"""

from collections.abc import Sequence
from pathlib import Path

from .._geometry.bodies import Body
from .._runtime import checks
from .interface import Linkage, Physics

__all__ = ["PIPELINES", "VERSION", "Linkage", "Physics", "free_body_physics", "load_linkage"]

# Raise it whenever the same scene comes out differently by more than rounding, so that no data set mixes the two.
VERSION = "3"

PIPELINES = ("impulse", "mjx", "spring", "positional", "generalized")


def free_body_physics(
    pipeline: str, bodies: Sequence[Body], *, dt: float, gravity: tuple[float, float, float], floor: bool
) -> Physics:
    if pipeline not in PIPELINES:
        raise ValueError(f"there is no physics called {pipeline!r}. {checks.choices(pipeline, PIPELINES)}")
    if pipeline == "impulse":
        from .impulse import Impulse

        return Impulse(bodies, dt=dt, gravity=gravity, floor=floor)

    from .brax.free_bodies import StockPipeline

    return StockPipeline(pipeline, bodies, dt=dt, gravity=gravity, floor=floor)


def load_linkage(
    path: Path, *, dt: float, floor: bool, physics: str, bodies: Sequence[Body], free_root: bool
) -> Linkage:
    from .mujoco.linkage import MujocoLinkage

    return MujocoLinkage(path, dt=dt, floor=floor, physics=physics, bodies=bodies, free_root=free_root)
