"""Simulated episodes on disk: a JSON manifest and HDF5 shards. Opening them never runs code."""

from ._reading import Clips, Episodes, open

__all__ = ["Clips", "Episodes", "open"]
