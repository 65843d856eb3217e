"""Batches: across the boundary to the host, and back into lists."""

from ._host import host_function
from ._stacking import stack, unstack

__all__ = ["host_function", "stack", "unstack"]
