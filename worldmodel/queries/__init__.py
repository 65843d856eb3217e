"""Questions about sampled scenes and futures.

Each query checks its arguments and gives a plain function of one record, which is what `Futures.probability` takes.
`mean_pose` and `rotation_error` summarise poses.
"""

from ._contacts import collides, collision_time
from ._motion import pose_at, resting_pose, resting_time
from ._space import clearance, obstructed, occupancy
from ._symmetry import mean_pose, rotation_error
from ._visibility import visibility

__all__ = [
    "clearance",
    "collides",
    "collision_time",
    "mean_pose",
    "obstructed",
    "occupancy",
    "pose_at",
    "resting_pose",
    "resting_time",
    "rotation_error",
    "visibility",
]
