"""The four primitives that the renderers and the contact solver handle exactly, without triangles.

Beyond what every `Primitive` defines, each has two functions of an array module `xp`, in its own frame:

    _support(xp, directions)       how far it extends along each unit direction (..., 3)
    _signed_distance(xp, point)    the distance from one point to its surface, which is negative inside
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import pi
from types import ModuleType
from typing import Any

import numpy as np

from ._base import IDENTITY, MassProperties, Mesh, Primitive, Quaternion, polyhedron, revolve

Array = Any

END_OVER_END = (IDENTITY, (0.0, 1.0, 0.0, 0.0))


@dataclass(frozen=True)
class Box(Primitive):
    """Centred on the origin. `size` holds the full edge lengths."""

    size: tuple[float, float, float]

    def _triangles(self, segments: int) -> Mesh:
        corners = np.array([(x, y, z) for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)])
        sides = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
        return polyhedron(corners * self.size, sides)

    def _turns(self) -> Sequence[Quaternion]:
        """The 4, 8 or 24 rotations of a cube that take each edge to one of the same length."""
        from scipy.spatial.transform import Rotation

        cube = Rotation.create_group("O")
        group = cube[np.isclose(np.abs(cube.apply(self.size)), self.size).all(axis=1)]
        return tuple(map(tuple, group.as_quat(scalar_first=True).tolist()))

    def _mass_properties(self) -> MassProperties:
        x, y, z = self.size
        return MassProperties(x * y * z, ((y * y + z * z) / 12, (x * x + z * z) / 12, (x * x + y * y) / 12))

    def _support(self, xp: ModuleType, directions: Array) -> Array:
        return (abs(directions) * np.broadcast_to(self.size, directions.shape)).sum(axis=-1) / 2

    def _signed_distance(self, xp: ModuleType, point: Array) -> Array:
        return _distance_to_slabs(xp, abs(point) - np.array(self.size) / 2)


@dataclass(frozen=True)
class Sphere(Primitive):
    """Centred on the origin."""

    radius: float

    _spins = 3

    def _triangles(self, segments: int) -> Mesh:
        cap = _quarter_circle(self.radius, segments)
        return _revolve_mirrored(cap, cap[1:], segments)

    def _mass_properties(self) -> MassProperties:
        r = self.radius
        return MassProperties(4 / 3 * pi * r**3, (0.4 * r * r,) * 3)

    def _support(self, xp: ModuleType, directions: Array) -> Array:
        return xp.full_like(directions[..., 2], self.radius)

    def _signed_distance(self, xp: ModuleType, point: Array) -> Array:
        return xp.linalg.norm(point) - self.radius


@dataclass(frozen=True)
class Capsule(Primitive):
    """Centred on the origin. `length` is that of the shaft, along z, without the two caps."""

    radius: float
    length: float

    _spins = 1

    def _triangles(self, segments: int) -> Mesh:
        cap = _quarter_circle(self.radius, segments) + np.array([0, self.length / 2])
        return _revolve_mirrored(cap, cap, segments)

    def _turns(self) -> Sequence[Quaternion]:
        return END_OVER_END

    def _mass_properties(self) -> MassProperties:
        r, length = self.radius, self.length
        shaft, caps = Cylinder(r, length)._mass_properties(), Sphere(r)._mass_properties()
        shift = length**2 / 4 + 3 / 8 * length * r  # parallel axes: each hemisphere is moved to its end
        volume = shaft.volume + caps.volume
        moments = shaft.volume * np.array(shaft.moments)
        moments += caps.volume * np.add(caps.moments, (shift, shift, 0))
        return MassProperties(volume, tuple((moments / volume).tolist()))

    def _support(self, xp: ModuleType, directions: Array) -> Array:
        return self.radius + abs(directions[..., 2]) * self.length / 2

    def _signed_distance(self, xp: ModuleType, point: Array) -> Array:
        beyond = point[2] - xp.clip(point[2], -self.length / 2, self.length / 2)
        return xp.linalg.norm(xp.append(point[:2], beyond)) - self.radius


@dataclass(frozen=True)
class Cylinder(Primitive):
    """Centred on the origin, with its `length` along z."""

    radius: float
    length: float

    _spins = 1

    def _triangles(self, segments: int) -> Mesh:
        end = np.array([(self.radius * (1 + _sagitta(segments) / 2), self.length / 2), (0, self.length / 2)])
        return _revolve_mirrored(end, end, segments)

    def _turns(self) -> Sequence[Quaternion]:
        return END_OVER_END

    def _mass_properties(self) -> MassProperties:
        r, length = self.radius, self.length
        across = r * r / 4 + length**2 / 12
        return MassProperties(pi * r * r * length, (across, across, r * r / 2))

    def _support(self, xp: ModuleType, directions: Array) -> Array:
        across = xp.sqrt((directions[..., :2] ** 2).sum(axis=-1) + 1e-12)
        return self.radius * across + abs(directions[..., 2]) * self.length / 2

    def _signed_distance(self, xp: ModuleType, point: Array) -> Array:
        beyond = xp.linalg.norm(point[:2]) - self.radius, abs(point[2]) - self.length / 2
        return _distance_to_slabs(xp, xp.stack(beyond))


Exact = Box | Sphere | Capsule | Cylinder


def _sagitta(segments: int) -> float:
    """How far a chord cuts inside the unit circle. Vertices are moved out so that the error lies on both sides."""
    if segments < 4 or segments % 4:
        raise ValueError(f"segments must be a positive multiple of 4, not {segments}")
    return 1 - np.cos(np.pi / segments)


def _quarter_circle(radius: float, segments: int) -> np.ndarray:
    radius *= 1 + _sagitta(segments)
    latitude = np.linspace(0, np.pi / 2, segments // 4 + 1)
    return radius * np.column_stack([np.cos(latitude), np.sin(latitude)])


def _revolve_mirrored(lower: np.ndarray, upper: np.ndarray, segments: int) -> Mesh:
    """Both halves of the profile run from the equator to a pole. `lower` is mirrored in z."""
    return revolve(np.concatenate([lower[::-1] * (1, -1), upper]), segments)


def _distance_to_slabs(xp: ModuleType, beyond: Array) -> Array:
    """For the intersection of slabs at right angles, given how far the point lies beyond each."""
    return xp.linalg.norm(xp.maximum(beyond, 0)) + xp.minimum(beyond.max(), 0)
