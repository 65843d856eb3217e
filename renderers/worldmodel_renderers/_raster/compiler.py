"""How the kernels are compiled, and the scalar `xp` through which they use the shared formulas."""

import inspect
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numba.extending import register_jitable

from .. import _formulas
from .._numba import entry_points

# Kernels allocate nothing, so they can do without reference counts, which threads would contend for. There is
# no fast-math: two triangles must round their shared edge alike.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inner = register_jitable(**_OPTIONS)
inlined = register_jitable(forceinline=True, **_OPTIONS)


def _sources(*names: str) -> list[Path]:
    return [Path(__file__).with_name(f"{name}.py") for name in names]


# A kernel is compiled again when one of these files changes.
_GEOMETRY = [Path(_formulas.__file__), *_sources("compiler", "frames", "solids", "tables", "triangles")]
kernel = entry_points(_GEOMETRY, _OPTIONS)
color_kernel = entry_points(_GEOMETRY + _sources("sampling", "shading", "shadows", "textures"), _OPTIONS)

for _, formula in inspect.getmembers(_formulas, inspect.isfunction):
    inlined(formula)

xp = sys.modules[__name__]
sqrt, floor = np.sqrt, np.floor


@inlined
def where(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


@inlined
def minimum(a: Any, b: Any) -> Any:
    return a if a < b else b


@inlined
def maximum(a: Any, b: Any) -> Any:
    return a if a > b else b
