"""A likelihood, a prior and a proposal for real depth and RGB-D frames."""

from ._estimates import best_pose, diameter, pose_error
from ._resting import RestingPose
from ._search import PoseSearch
from ._sensor import SensorNoise

__all__ = ["PoseSearch", "RestingPose", "SensorNoise", "best_pose", "diameter", "pose_error"]
