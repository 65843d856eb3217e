"""A likelihood, a prior and a proposal for real depth and RGB-D frames."""

from ._estimates import best_pose, diameter, pose_error
from ._outlines import Estimate, outlined
from ._resting import RestingPose
from ._search import PoseSearch
from ._sensor import SensorNoise

__all__ = [
    "Estimate",
    "PoseSearch",
    "RestingPose",
    "SensorNoise",
    "best_pose",
    "diameter",
    "outlined",
    "pose_error",
]
