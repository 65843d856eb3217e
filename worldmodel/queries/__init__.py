"""Questions about sampled scenes and futures."""

from ._contacts import collides
from ._symmetry import mean_pose, rotation_error

__all__ = ["collides", "mean_pose", "rotation_error"]
