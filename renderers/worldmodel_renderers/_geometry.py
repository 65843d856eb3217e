"""Triangles for the shapes that have none, and fewer triangles for those that have too many."""

import numpy as np

from .shapes import Box, Capsule, Cylinder, Mesh, Shape, Sphere

_BOX_CORNERS = np.array([(x, y, z) for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)])
_BOX_SIDES = np.array([(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)])


def tessellate(shape: Shape, segments: int = 64) -> Mesh:
    """Any shape as a mesh. A round one gets `segments` around its axis.

    At the default, the surface is everywhere within 0.12 % of the radius of the true one.
    """
    if isinstance(shape, Mesh):
        return shape
    if isinstance(shape, Box):
        return _closed(_BOX_CORNERS * shape.size, _split(_BOX_SIDES))
    if segments < 4 or segments % 4:
        raise ValueError(f"segments must be a positive multiple of 4, not {segments}")

    # Chords cut inside a circle. Moving the vertices out puts the error on both sides, which halves it.
    sagitta = 1 - np.cos(np.pi / segments)
    latitude = np.linspace(0, np.pi / 2, segments // 4 + 1)
    cap = shape.radius * (1 + sagitta) * np.column_stack([np.cos(latitude), np.sin(latitude)])
    match shape:
        case Sphere():
            upper, lower = cap[1:], cap
        case Capsule(_, length):
            upper = lower = cap + np.array([0, length / 2])
        case Cylinder(radius, length):
            upper = lower = np.array([(radius * (1 + sagitta / 2), length / 2), (0, length / 2)])
    return _revolve(np.concatenate([lower[::-1] * (1, -1), upper]), segments)


def _revolve(profile: np.ndarray, segments: int) -> Mesh:
    """Turn a line of (radius, z), which runs upwards from the axis and back to it, about z."""
    angle = np.linspace(0, 2 * np.pi, segments, endpoint=False)[None, :]
    radius, z = profile[1:-1, :1], profile[1:-1, 1:]
    rings = np.stack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z), axis=-1)
    vertices = np.concatenate([[(0, 0, profile[0, 1])], rings.reshape(-1, 3), [(0, 0, profile[-1, 1])]])

    # Each pole is a ring of one repeated vertex, whose flat triangles are then dropped.
    grid = np.clip(np.arange(len(profile) * segments) - segments + 1, 0, len(vertices) - 1).reshape(
        -1, segments
    )
    turned = np.roll(grid, -1, axis=1)
    faces = _split(np.stack([grid[:-1], turned[:-1], turned[1:], grid[1:]], axis=-1).reshape(-1, 4))
    return _closed(vertices, faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])


def _split(quads: np.ndarray) -> np.ndarray:
    return quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3)


def _closed(vertices: np.ndarray, faces: np.ndarray) -> Mesh:
    return Mesh(vertices.astype(np.float32), faces.astype(np.int32), closed=True)


def face_planes(mesh: Mesh) -> np.ndarray:
    """Each face's unit normal, and its plane's distance from the origin along that. Both are 0 without area."""
    a, b, c = np.moveaxis(mesh.vertices[mesh.faces].astype(float), 1, 0)
    normals = np.cross(b - a, c - a)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + np.finfo(float).tiny
    return np.column_stack([normals, np.sum(normals * a, axis=1)]).astype(np.float32)


def decimate(shape: Shape, triangles: int) -> Shape:
    """A mesh with about that many triangles at most, by quadric edge collapse. Other shapes are left alone.

    The copy has its colours at the vertices, where a texture is sampled too: collapsing edges tears a UV map.
    """
    if not isinstance(shape, Mesh) or len(shape.faces) <= triangles:
        return shape
    import fast_simplification
    from scipy.spatial import KDTree

    # Seams would open if their two sides were simplified apart. Its error bounds assume a size near 1.
    welded, index = np.unique(shape.vertices.astype(float), axis=0, return_inverse=True)
    size = np.ptp(welded, axis=0).max()
    vertices, faces = fast_simplification.simplify(
        welded / size, index.ravel()[shape.faces], target_count=max(triangles, 4)
    )
    vertices *= size

    colors = shape.colors
    if shape.texture is not None and shape.uv is not None:
        height, width, _ = shape.texture.shape
        rows, columns = np.floor((1 - shape.uv[:, 1]) * height), np.floor(shape.uv[:, 0] * width)
        texels = shape.texture[rows.astype(int) % height, columns.astype(int) % width] / np.float32(255)
        colors = texels if colors is None else colors * texels
    if colors is not None:
        colors = colors[KDTree(shape.vertices).query(vertices)[1]]
    return Mesh(vertices.astype(np.float32), faces.astype(np.int32), shape.closed, colors)
