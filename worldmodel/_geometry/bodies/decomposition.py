"""Splitting a mesh into convex parts, so that it collides as it is drawn.

A piece's *concavity* at a point of its surface is how far the normal there runs before it leaves the piece's convex
hull. The most concave piece is cut in two, by the plane that leaves the least concavity over both halves' area, until
every piece is nearly convex. Planes are tried on points that are sampled from the surface, and only the best one cuts
the triangles. The mesh need not be closed.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import ConvexHull

from worldmodel_renderers.shapes import Mesh

from ..._runtime.cache import Cache
from .hulls import Hull, simple_hull

CONVEX_PARTS = Cache("convex-parts")

MAX_PARTS = 32

# A piece is convex enough at this concavity, as a share of the mesh's diagonal.
TOLERANCE = 0.015

SAMPLES = 400  # on each piece

Floats = NDArray[np.float64]


class ConvexParts(Sequence[Hull]):
    """Hulls whose union follows a mesh. They are found when first asked for, and cached on disk."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh

    def __len__(self) -> int:
        return len(self._hulls)

    def __getitem__(self, index: Any) -> Any:
        return self._hulls[index]

    @cached_property
    def _hulls(self) -> tuple[Hull, ...]:
        vertices, faces = self._mesh.vertices, self._mesh.faces
        key = hashlib.sha256(Path(__file__).read_bytes() + vertices.tobytes() + faces.tobytes()).digest()
        if (stored := CONVEX_PARTS.get(key)) is None:
            stored = json.dumps([hull.vertices.tolist() for hull in split(vertices, faces)]).encode()
            CONVEX_PARTS.put(key, stored)
        return tuple(simple_hull(np.array(part)) for part in json.loads(stored))


class _Piece(NamedTuple):
    """Some triangles, and a sample of their surface with its normals and concavities."""

    triangles: Floats
    points: Floats
    normals: Floats
    concavities: Floats


def split(vertices: NDArray[np.floating], faces: NDArray[np.integer]) -> list[Hull]:
    """At most `MAX_PARTS` hulls that hold the surface between them."""
    random, vertices = np.random.default_rng(0), vertices.astype(float)
    size = np.linalg.norm(np.ptp(vertices, axis=0))
    pieces = [_sampled(vertices[faces], random)]
    while len(pieces) < MAX_PARTS:
        worst = [np.quantile(piece.concavities, 0.98) for piece in pieces]
        if max(worst) < TOLERANCE * size:
            break
        piece = pieces.pop(int(np.argmax(worst)))
        # The points are taken from just inside, so that a face in the plane goes with the solid that it bounds.
        inside = piece.points - 1e-5 * size * piece.normals
        normal, height = min(_planes(piece), key=lambda plane: _cost(piece, inside @ plane[0] > plane[1]))
        halves = [_above(piece.triangles, side * normal, side * height, 1e-5 * size) for side in (1, -1)]
        halves = [half for half in halves if len(half)]
        pieces += [_sampled(half, random) for half in halves] if len(halves) == 2 else [_settled(piece)]
    return [simple_hull(np.unique(piece.triangles.reshape(-1, 3), axis=0)) for piece in pieces]


def _settled(piece: _Piece) -> _Piece:
    """One that no plane cuts is never tried again."""
    return piece._replace(concavities=np.zeros(1))


def _crosses(triangles: Floats) -> Floats:
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def _sampled(triangles: Floats, random: np.random.Generator) -> _Piece:
    crosses = _crosses(triangles)
    areas = np.linalg.norm(crosses, axis=1)
    chosen = random.choice(len(areas), SAMPLES, p=areas / areas.sum())
    points = np.einsum("sc,scx->sx", random.dirichlet(np.ones(3), SAMPLES), triangles[chosen])
    normals = crosses[chosen] / areas[chosen, None]
    return _Piece(triangles, points, normals, _concavities(points, normals))


def _concavities(points: Floats, normals: Floats) -> Floats:
    if len(points) < 5:
        return np.zeros(len(points))
    planes = ConvexHull(points, qhull_options="QJ").equations  # joggled, since the points may lie flat
    depths = np.maximum(-(points @ planes[:, :3].T + planes[:, 3]), 1e-12)

    # A slanting normal soon leaves a thin slice, however wide a hole it faces. So it is also followed within the slice.
    thinnest = np.linalg.eigh(np.cov(points.T)).eigenvectors[:, 0]
    flat = normals - np.outer(normals @ thinnest, thinnest)
    lengths = np.linalg.norm(flat, axis=1, keepdims=True)
    rays = np.stack([normals, np.where(lengths > 0.5, flat / np.maximum(lengths, 0.5), normals)])
    return (depths / np.maximum(rays @ planes[:, :3].T, 1e-30)).min(axis=2).max(axis=0)


def _planes(piece: _Piece) -> Iterator[tuple[Floats, float]]:
    """Across the mesh's axes and the piece's own, and along some of its concave faces."""
    for axis in *np.eye(3), *np.linalg.eigh(np.cov(piece.points.T)).eigenvectors.T:
        for height in np.quantile(piece.points @ axis, [0.3, 0.5, 0.7]):
            yield axis, height
    for index in np.flatnonzero(piece.concavities > 0.3 * np.quantile(piece.concavities, 0.98))[:12]:
        yield piece.normals[index], piece.points[index] @ piece.normals[index]


def _cost(piece: _Piece, above: NDArray[np.bool_]) -> float:
    return sum(_concavities(piece.points[side], piece.normals[side]).sum() for side in (above, ~above))


def _above(triangles: Floats, normal: Floats, height: float, margin: float) -> Floats:
    """What lies above a plane. A triangle that lies in it is kept if it faces down."""
    heights = triangles @ normal - height
    heights[np.abs(heights) < margin] = 0
    whole = (heights >= 0).all(axis=1) & (heights.any(axis=1) | (_crosses(triangles) @ normal < 0))
    cut = (heights > 0).any(axis=1) & (heights < 0).any(axis=1)

    # Turn each cut triangle so that its first corner is alone on its side.
    one_above = (heights[cut] > 0).sum(axis=1) == 1
    order = (
        np.where(one_above, heights[cut].argmax(axis=1), heights[cut].argmin(axis=1))[:, None] + np.arange(3)
    ) % 3
    a, b, c = np.moveaxis(np.take_along_axis(triangles[cut], order[..., None], axis=1), 1, 0)
    of_a, of_b, of_c = np.take_along_axis(heights[cut], order, axis=1).T[..., None]
    ab, ac = a + (b - a) * of_a / (of_a - of_b), a + (c - a) * of_a / (of_a - of_c)
    tips, bases = np.stack([a, ab, ac], axis=1), [np.stack(x, axis=1) for x in ([ab, b, c], [ab, c, ac])]
    kept = np.concatenate([triangles[whole], tips[one_above], *(base[~one_above] for base in bases)])
    return kept[np.linalg.norm(_crosses(kept), axis=1) > margin**2]
