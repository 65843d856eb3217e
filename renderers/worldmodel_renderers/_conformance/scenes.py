"""The scenes of the conformance suite, and their exact images."""

from typing import Any

import numpy as np

from .. import _formulas as formulas
from .._protocol import Images, Setup, View
from ..shapes import Box, Capsule, Cylinder, Sphere
from ..shapes._base import tessellate

# The last body is given to the renderer as a mesh, and has a box's exact image.
SOLIDS = Sphere(0.12), Box((0.3, 0.2, 0.15)), Capsule(0.07, 0.2), Cylinder(0.1, 0.25), Box((0.2, 0.3, 0.25))
SPHERE, BOX, CAPSULE, CYLINDER, MESH = range(5)
COLORS = np.array(
    [(0.9, 0.1, 0.1), (0.1, 0.9, 0.1), (0.1, 0.1, 0.9), (0.9, 0.1, 0.1), (0.1, 0.1, 0.9)], np.float32
)


def setup_for(channels: tuple[str, ...], floor: bool) -> Setup:
    """The camera is asymmetric in every way, so that flips and swaps show."""
    shapes = (*SOLIDS[:MESH], tessellate(SOLIDS[MESH]))
    return Setup(shapes, floor, 128, 96, 130.0, 120.0, 58.3, 51.6, 0.1, 100.0, channels)


def view_of(placed: dict[int, tuple[Any, Any, float]]) -> View:
    """From each present body's position, rotation vector and scale. The rest are absent, but placed in view."""
    everything = dict.fromkeys(range(len(SOLIDS)), ((0, 0, 0.6), (0, 0, 0), 1.0)) | placed
    return View(
        pose=np.stack([_matrix(position, turn) for position, turn, _ in everything.values()]),
        scale=np.array([scale for *_, scale in everything.values()], np.float32),
        present=np.array([body in placed for body in everything]),
        color=COLORS,
        world=_matrix((0.1, 0.4, 2.0), (1.85, 0.15, -0.1)),
        light_direction=np.array([0, -0.6, -0.8], np.float32),
        light_color=np.array([0.6] * 3, np.float32),
        ambient=np.array([0.4] * 3, np.float32),
        corner=np.zeros(2, np.int32),
    )


def _matrix(position: Any, turn: Any) -> np.ndarray:
    """By Rodrigues' formula, as importing SciPy would slow every import of this package."""
    angle, skew, matrix = np.linalg.norm(turn), np.cross(np.eye(3), turn), np.eye(4)
    matrix[:3, :3] += np.sinc(angle / np.pi) * skew + np.sinc(angle / 2 / np.pi) ** 2 / 2 * skew @ skew
    matrix[:3, 3] = position
    return matrix.astype(np.float32)


EVERY_SHAPE = view_of(
    {
        SPHERE: ((-0.3, -0.3, 1.2), (0, 0, 0), 1.2),
        BOX: ((0.35, -0.25, 1.3), (0.5, 0.7, 0.2), 1.3),
        CAPSULE: ((-0.3, 0.15, 1.1), (0.9, 0.9, 0), 1.0),
        CYLINDER: ((0.05, -0.05, 1.5), (-0.4, 1.1, 0.3), 1.4),
        MESH: ((0.3, 0.2, 1.1), (0.3, -0.6, 0.9), 0.8),
    }
)
OVERLAPPING = view_of({BOX: ((-0.1, 0, 1), (0.5, 0.7, 0.2), 1.5), MESH: ((0.1, 0, 1), (0.3, -0.6, 0.9), 1.3)})
ACROSS_NEAR_PLANE = view_of(
    {
        SPHERE: ((0, 0, -0.5), (0, 0, 0), 1.0),
        BOX: ((-0.16, 0, 0.12), (0.1, 1.2, 0.1), 1.5),
        CAPSULE: ((0, 0, 0.05), (0, 0, 0), 0.2),
        MESH: ((0.16, 0.02, 0.1), (0.2, -0.2, 0.1), 1.2),
    }
)
INSIDE_BOX = view_of({BOX: ((0.1, 0, 0.2), (0.5, 0.7, 0.2), 10.0), SPHERE: ((0, 0, 0.6), (0, 0, 0), 1.0)})
INSIDE_MESH = view_of({MESH: ((0.1, 0, 0.2), (0.5, 0.7, 0.2), 10.0), SPHERE: ((0, 0, 0.6), (0, 0, 0), 1.0)})
# The box's face is at 79.99 m and the mesh's at 80 m, and the sphere is beyond the far plane.
DISTANT = view_of(
    {
        BOX: ((-5, 0, 87.49), (0, 0, 0), 100.0),
        MESH: ((5, 3, 92.5), (0, 0, 0), 100.0),
        SPHERE: ((35, -30, 120), (0, 0, 0), 100.0),
    }
)


def exact(setup: Setup, view: View) -> Images:
    """Depth, segmentation and normals, ray cast in float64."""
    ray = tuple(np.moveaxis(setup.rays(), -1, 0))
    depth, labels = np.full(ray[0].shape, float(formulas.HUGE)), np.full(ray[0].shape, -1)
    axes, origin = formulas.placement(view.world.astype(float))
    normals = np.stack(formulas.facing(np, axes[2], ray), axis=-1)
    if setup.floor:
        depth = formulas.floor_depth(np, origin[2], formulas.dot(axes[2], ray), setup.near, setup.far)
    for body in np.flatnonzero(view.present):
        span, normal_at = formulas.RAY_CASTERS[type(SOLIDS[body])]
        axes, origin = formulas.placement(view.pose[body].astype(float))
        size = formulas.times(formulas.half_extents(SOLIDS[body]), float(view.scale[body]))
        direction = formulas.unrotate(axes, ray)
        new = formulas.first_seen(np, span(np, origin, direction, size), setup.near, setup.far)
        normal = formulas.rotate(axes, normal_at(np, formulas.along(origin, direction, new), size))
        nearer = new < depth
        depth[nearer], labels[nearer] = new[nearer], body
        normals[nearer] = np.stack(formulas.facing(np, normal, ray), axis=-1)[nearer]
    hit = depth < formulas.HUGE
    return {"depth": depth * hit, "segmentation": labels, "normals": normals * hit[..., None]}
