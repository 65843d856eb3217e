"""NumPyro distributions over poses and depth images."""

from .depth import DepthNoise
from .poses import NormalPose, UniformPose

__all__ = ["DepthNoise", "NormalPose", "UniformPose"]
