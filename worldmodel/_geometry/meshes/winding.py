"""Tell whether triangles enclose a volume, and make them face outwards."""

import numpy as np
import trimesh
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components


def wind_outwards(vertices: NDArray[np.float64], faces: NDArray[np.integer]) -> NDArray[np.integer] | None:
    """`faces` with those that were inside out turned round, or None if the surface is open."""
    # Files repeat a vertex for each normal or texture seam that meets there.
    size = np.ptp(vertices, axis=0).max()
    points = (vertices - vertices.mean(axis=0)) / size
    first, merged = trimesh.grouping.unique_rows(points, digits=6)
    points, welded = points[first], merged[faces]

    if not _edges_pair_up(welded):
        surface = trimesh.Trimesh(points, welded.copy(), process=False)
        if not surface.is_watertight:
            return None
        trimesh.repair.fix_winding(surface)
        turned = (surface.faces != welded).any(axis=1)
        faces, welded = _turn(faces, turned), _turn(welded, turned)
        if not _edges_pair_up(welded):
            return None

    shell = _shells(welded, len(points))
    a, b, c = np.moveaxis(points[welded], 1, 0)
    volumes = np.bincount(shell, np.einsum("ij,ij->i", a, np.cross(b, c)) / 6)
    if np.abs(volumes).sum() < 1e-7:  # a sheet with a face on each side
        return None

    # The largest shell is an outer one. A shell wound against it is a cavity if it lies within another.
    sign = np.sign(volumes[np.argmax(np.abs(volumes))])
    low, high = np.full((len(volumes), 3), np.inf), np.full((len(volumes), 3), -np.inf)
    np.minimum.at(low, shell, np.minimum(a, np.minimum(b, c)))
    np.maximum.at(high, shell, np.maximum(a, np.maximum(b, c)))
    inside_out = np.full(len(volumes), sign < 0)
    for odd in np.flatnonzero(volumes * sign < 0):
        if not ((low < low[odd]) & (high > high[odd])).all(axis=1).any():
            inside_out[odd] = volumes[odd] < 0
    return _turn(faces, inside_out[shell])


def _edges_pair_up(faces: NDArray[np.integer]) -> bool:
    """Each edge is walked as often one way as the other: the surface is closed and wound one way."""
    start, end = faces.ravel().astype(np.int64), np.roll(faces, 1, axis=1).ravel().astype(np.int64)
    return np.array_equal(np.sort(start << 32 | end), np.sort(end << 32 | start))


def _shells(faces: NDArray[np.integer], vertex_count: int) -> NDArray[np.integer]:
    """For each face, the number of the connected piece that it is part of."""
    edges = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    graph = coo_array((np.ones(faces.size, bool), edges), shape=(vertex_count, vertex_count))
    return connected_components(graph, directed=False)[1][faces[:, 0]]


def _turn(faces: NDArray[np.integer], which: NDArray[np.bool_]) -> NDArray[np.integer]:
    return np.where(which[:, None], faces[:, ::-1], faces)
