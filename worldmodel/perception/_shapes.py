"""Measures of a body's shape, each worked out once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from worldmodel_renderers.shapes import Shape
from worldmodel_renderers.shapes._base import tessellate

from .._geometry.bodies import Body


class Extent(NamedTuple):
    """
    Attributes:
        center: Of its bounds.
        extremes: The vertices that lie farthest in some direction.
        size: The diameter of a typical thing whose outline covers as much. It is less for a thin one.
    """

    center: np.ndarray
    extremes: np.ndarray
    diameter: float
    size: float


@lru_cache(maxsize=1024)
def extent_of(shape: Shape) -> Extent:
    vertices = tessellate(shape).vertices.astype(float)
    hull = ConvexHull(vertices, qhull_options="QJ")
    corners = vertices[hull.vertices]
    extremes = corners[np.unique((corners @ directions(1000).T).argmax(axis=0))]
    # By Cauchy's formula, a convex body's mean outline is a quarter of its surface.
    size = 1.5 * np.sqrt(hull.area / 4)
    return Extent((vertices.min(axis=0) + vertices.max(axis=0)) / 2, extremes, pdist(extremes).max(), size)


def directions(count: int) -> np.ndarray:
    """Unit vectors, evenly spread along a spiral."""
    z, angle = (2 * np.arange(count) + 1) / count - 1, np.pi * (3 - np.sqrt(5)) * np.arange(count)
    return np.column_stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z])


def has_colors(body: Body) -> bool:
    """Whether its colour is known, and not one that the world picked."""
    return body.color is not None or any(
        getattr(body.shape, name, None) is not None for name in ("colors", "texture")
    )
