"""Questions about sampled scenes and futures.

Each query checks its arguments and gives a plain function of one record, which is what `Futures.probability` takes.
`mean_pose` and `rotation_error` summarise poses, and `expected_information` compares measurements not yet made.
"""

from ._ensembles import Region, median_angle, median_pose, prediction_regions
from ._information import expected_information
from ._motion import collides, collision_time, mean_pose, pose_at, resting_pose, resting_time, rotation_error
from ._space import clearance, obstructed, occupancy, visibility

__all__ = [
    "Region",
    "clearance",
    "collides",
    "collision_time",
    "expected_information",
    "mean_pose",
    "median_angle",
    "median_pose",
    "obstructed",
    "occupancy",
    "pose_at",
    "prediction_regions",
    "resting_pose",
    "resting_time",
    "rotation_error",
    "visibility",
]
