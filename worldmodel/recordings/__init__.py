"""Readers for recordings, which give metres, seconds and this project's poses."""

from ._bop import BopDataset, BopImage, read_bop
from ._bop_results import BopResults
from ._cameras import read_camera
from ._frames import read_frames
from ._logs import Log, read_logs
from ._tables import to_csv
from ._tracks import Track, read_tracks

__all__ = [
    "BopDataset",
    "BopImage",
    "BopResults",
    "Log",
    "Track",
    "read_bop",
    "read_camera",
    "read_frames",
    "read_logs",
    "read_tracks",
    "to_csv",
]
