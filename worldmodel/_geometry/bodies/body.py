"""A rigid body: a named shape with default physical values."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Literal, Self, TypedDict, Unpack

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Shape, Sphere

from ..._runtime import checks
from .hulls import Collider, convex_parts, exact_hull, simple_hull
from .solids import Solid, mesh_solid, primitive_solid

WATER_DENSITY = 1000.0  # kg/m³


class Properties(TypedDict, total=False):
    """The keywords that every kind of body takes. `Body` explains them."""

    mass: float | None
    center_of_mass: Sequence[float] | None
    friction: float
    rolling_friction: float
    restitution: float
    color: Sequence[float] | None
    fixed: bool
    actuated: bool


@dataclass(frozen=True)
class Body:
    """A rigid body. Make one with `Body.box`, `sphere`, `capsule`, `cylinder` or `mesh`.

    The physical values are defaults, which `World.scene` can override for each sample.

    Attributes:
        mass: In kg. By default the body has the density of water.
        center_of_mass: In the body's own frame. By default it is that of the shape at even density. Giving it
            does not change the inertia.
        friction: Coulomb's coefficient. Two touching bodies use the higher one.
        rolling_friction: The torque that resists rolling, per unit of normal force, in metres.
        restitution: From 0 (no bounce) to 1. Two touching bodies use the mean.
        color: Red, green and blue from 0 to 1. By default a mesh keeps its own colours, and the world picks
            one for any other body.
        fixed: The body stays wherever a scene puts it.
        actuated: The action of `World.step` pushes the body.
    """

    name: str
    shape: Shape
    _solid: Solid = field(repr=False)
    _colliders: tuple[Collider, ...] = field(repr=False)
    _: KW_ONLY
    mass: float | None = None
    center_of_mass: Sequence[float] | None = None
    friction: float = 0.5
    rolling_friction: float = 0.0
    restitution: float = 0.0
    color: Sequence[float] | None = None
    fixed: bool = False
    actuated: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a body's name comes first and must be some text, not {self.name!r}")
        if self.fixed and self.actuated:
            raise ValueError(f"body {self.name!r} cannot be both fixed and actuated")
        of = f"of body {self.name!r}"
        center = self._solid.center if self.center_of_mass is None else self.center_of_mass
        plain = {
            "mass": None if self.mass is None else checks.positive(f"mass {of}", self.mass),
            "center_of_mass": checks.triple(f"center_of_mass {of}", center),
            "friction": checks.number(f"friction {of}", self.friction, 0),
            "rolling_friction": checks.number(f"rolling_friction {of}", self.rolling_friction, 0),
            "restitution": checks.number(f"restitution {of}", self.restitution, 0, 1),
            "color": None if self.color is None else checks.triple(f"color {of}", self.color, 0, 1),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    @classmethod
    def box(cls, name: str, size: Sequence[float], **properties: Unpack[Properties]) -> Self:
        """A box with the full edge lengths `size`."""
        label = f"size of body {name!r}"
        x, y, z = (checks.positive(f"each part of {label}", edge) for edge in checks.triple(label, size))
        return cls._primitive(name, Box((x, y, z)), properties)

    @classmethod
    def sphere(cls, name: str, radius: float, **properties: Unpack[Properties]) -> Self:
        """A ball."""
        return cls._primitive(name, Sphere(*_lengths(name, radius=radius)), properties)

    @classmethod
    def capsule(cls, name: str, radius: float, length: float, **properties: Unpack[Properties]) -> Self:
        """A shaft of `length` along z, with half a ball on each end."""
        return cls._primitive(name, Capsule(*_lengths(name, radius=radius, length=length)), properties)

    @classmethod
    def cylinder(cls, name: str, radius: float, length: float, **properties: Unpack[Properties]) -> Self:
        """A cylinder of `length` along z."""
        return cls._primitive(name, Cylinder(*_lengths(name, radius=radius, length=length)), properties)

    @classmethod
    def mesh(
        cls,
        name: str,
        path: str | os.PathLike[str],
        scale: float = 1.0,
        *,
        up: Literal["z", "y"] = "z",
        center: bool = False,
        concave: bool = False,
        **properties: Unpack[Properties],
    ) -> Self:
        """A body from an OBJ, PLY, STL, GLB or glTF file. Its frame is the file's.

        Args:
            name: The body's name.
            path: The file.
            scale: Metres per unit of the file: 0.001 for millimetres.
            up: The file's up axis. "y", which glTF files use, turns the mesh so that y becomes z.
            center: Move the frame's origin to the middle of the mesh's bounds.
            concave: Collide as a union of convex parts, and not as one convex hull. It needs the `concave`
                extra.
            properties: See `Body`.
        """
        from .mesh_files import read_mesh  # trimesh takes a second to import

        mesh, remarks = read_mesh(Path(path), *_lengths(name, scale=scale), up=up, center=center)
        for remark in remarks:
            warnings.warn(f"{path}: {remark}", stacklevel=2)
        filled = mesh if mesh.closed else exact_hull(mesh.vertices)
        colliders = convex_parts(mesh) if concave else (simple_hull(mesh.vertices),)
        return cls(name, mesh, mesh_solid(filled.vertices, filled.faces), colliders, **properties)

    @property
    def volume(self) -> float:
        """In m³."""
        return self._solid.volume

    @property
    def principal_axes(self) -> tuple[float, ...]:
        """The quaternion that turns the body's x, y and z into the axes that `Scene.inertia` refers to."""
        return self._solid.axes

    @classmethod
    def _primitive(cls, name: str, shape: Box | Sphere | Capsule | Cylinder, properties: Properties) -> Self:
        return cls(name, shape, primitive_solid(shape), (shape,), **properties)


def _lengths(body: str, **lengths: float) -> list[float]:
    return [checks.positive(f"{name} of body {body!r}", value) for name, value in lengths.items()]
