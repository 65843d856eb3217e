"""Volume, centre of mass and inertia of shapes of even density."""

from dataclasses import dataclass
from math import pi

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere


@dataclass(frozen=True)
class Solid:
    """How mass is spread through a shape, in the shape's own frame.

    Attributes:
        volume: In m³.
        moments: Principal moments of inertia per kilogram, about the centre of mass.
        center: The centre of mass.
        axes: The quaternion that turns x, y and z into the principal axes.
    """

    volume: float
    moments: tuple[float, ...]
    center: tuple[float, ...] = (0.0, 0.0, 0.0)
    axes: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0)


def primitive_solid(shape: Box | Sphere | Capsule | Cylinder) -> Solid:
    match shape:
        case Box((x, y, z)):
            return Solid(x * y * z, ((y * y + z * z) / 12, (x * x + z * z) / 12, (x * x + y * y) / 12))
        case Sphere(r):
            return Solid(4 / 3 * pi * r**3, (0.4 * r * r,) * 3)
        case Cylinder(r, length):
            across = r * r / 4 + length**2 / 12
            return Solid(pi * r * r * length, (across, across, r * r / 2))
        case Capsule(r, length):
            shaft, caps = primitive_solid(Cylinder(r, length)), primitive_solid(Sphere(r))
            shift = length**2 / 4 + 3 / 8 * length * r  # from moving each half ball to its end
            volume = shaft.volume + caps.volume
            moments = shaft.volume * np.array(shaft.moments)
            moments += caps.volume * np.add(caps.moments, (shift, shift, 0))
            return Solid(volume, tuple((moments / volume).tolist()))


def mesh_solid(vertices: NDArray[np.floating], faces: NDArray[np.integer]) -> Solid:
    """The solid inside a closed surface whose faces wind outwards."""
    from trimesh.triangles import mass_properties

    # The integrals cancel badly far from the origin.
    middle = vertices.mean(axis=0, dtype=float)
    found = mass_properties((vertices - middle)[faces])
    moments, axes = np.linalg.eigh(np.asarray(found.inertia) / found.volume)
    axes[:, 2] *= np.sign(np.linalg.det(axes))
    return Solid(
        float(found.volume),
        tuple(moments.tolist()),
        tuple((found.center_mass + middle).tolist()),
        tuple(Rotation.from_matrix(axes).as_quat(scalar_first=True).tolist()),
    )
