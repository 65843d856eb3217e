"""Simulated episodes on disk: a JSON manifest and HDF5 shards. Opening them never runs code."""

from ._reading import Episodes, open

__all__ = ["Episodes", "open"]
