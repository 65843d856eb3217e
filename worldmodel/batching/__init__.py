"""Batches of any shape and size: mapped over cores and devices, sent to the host, and turned into lists."""

from .._runtime.host import host_function
from ._pairwise import pairwise
from ._ragged import map_ragged
from ._stacking import stack, unstack
from ._vmap import vmap

__all__ = ["host_function", "map_ragged", "pairwise", "stack", "unstack", "vmap"]
