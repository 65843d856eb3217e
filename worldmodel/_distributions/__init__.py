"""NumPyro distributions over poses and images."""

from .images import ColorNoise, DepthNoise
from .poses import NormalPose, UniformPose

__all__ = ["ColorNoise", "DepthNoise", "NormalPose", "UniformPose"]
