"""Readers for recordings, which give metres, seconds and this project's poses."""

from ._bop import BopDataset, BopImage, read_bop
from ._cameras import read_camera
from ._frames import read_frames

__all__ = ["BopDataset", "BopImage", "read_bop", "read_camera", "read_frames"]
