"""A rigid body: a named shape with default physical values."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, get_type_hints

from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Shape, Sphere
from worldmodel_renderers.shapes._base import MassProperties, Primitive, mass_properties

from ..._runtime import checks
from .decomposition import ConvexParts
from .hulls import Collider, collider_of, exact_hull, simple_hull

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

    `Body(name, shape)` takes any primitive of `worldmodel_renderers.shapes`.

    The physical values are defaults, which `World.scene` can override for each sample.

    Attributes:
        mass: In kg. By default the body has the density of water.
        center_of_mass: In the body's own frame. By default it is that of the shape at uniform density. Giving it
            does not change the inertia.
        friction: Coulomb's coefficient. Two touching bodies use the higher one.
        rolling_friction: The torque that resists rolling, per unit of normal force, in metres.
        restitution: From 0 (no bounce) to 1. Two touching bodies use the mean.
        color: Red, green and blue from 0 to 1. By default a mesh keeps its own colours, and the world picks
            one for any other body.
        fixed: The body stays wherever a scene puts it. It drags and strikes others with the velocity that the scene
            gives it.
        actuated: The action of `World.step` pushes the body.
    """

    name: str
    shape: Shape
    # Computed from a primitive, and given with a mesh.
    _solid: MassProperties = field(default=None, repr=False)  # type: ignore[assignment]
    _colliders: Sequence[Collider] = field(default=(), repr=False)
    _is_link: bool = field(default=False, repr=False)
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
        if isinstance(self.shape, Primitive):
            shape = _checked_dimensions(self.shape, of)
            self._set(shape=shape, _solid=shape._mass_properties(), _colliders=(collider_of(shape),))
        elif self._solid is None:
            raise TypeError(
                f"the shape {of} must be a primitive, not {self.shape!r}. For a mesh, use Body.mesh."
            )
        center = self._solid.center if self.center_of_mass is None else self.center_of_mass
        self._set(
            mass=None if self.mass is None else checks.positive(f"mass {of}", self.mass),
            center_of_mass=checks.triple(f"center_of_mass {of}", center),
            friction=checks.number(f"friction {of}", self.friction, 0),
            rolling_friction=checks.number(f"rolling_friction {of}", self.rolling_friction, 0),
            restitution=checks.number(f"restitution {of}", self.restitution, 0, 1),
            color=None if self.color is None else checks.triple(f"color {of}", self.color, 0, 1),
        )

    @classmethod
    def box(cls, name: str, size: Sequence[float], **properties: Unpack[Properties]) -> Self:
        """A box with the full edge lengths `size`."""
        return cls(name, Box(size), **properties)  # type: ignore[arg-type]

    @classmethod
    def sphere(cls, name: str, radius: float, **properties: Unpack[Properties]) -> Self:
        """A sphere, centred on the body's origin."""
        return cls(name, Sphere(radius), **properties)

    @classmethod
    def capsule(cls, name: str, radius: float, length: float, **properties: Unpack[Properties]) -> Self:
        """A cylinder of `length` along z, with a hemisphere on each end."""
        return cls(name, Capsule(radius, length), **properties)

    @classmethod
    def cylinder(cls, name: str, radius: float, length: float, **properties: Unpack[Properties]) -> Self:
        """A cylinder of `length` along z."""
        return cls(name, Cylinder(radius, length), **properties)

    @classmethod
    def mesh(
        cls,
        name: str,
        path: str | os.PathLike[str],
        scale: float = 1.0,
        *,
        up: Literal["z", "y"] | None = None,
        center: bool = False,
        concave: bool = True,
        **properties: Unpack[Properties],
    ) -> Self:
        """A body from an OBJ, PLY, STL, GLB, glTF or DAE file. Its frame is the file's, turned so that z is up.

        Args:
            name: The body's name.
            path: The file.
            scale: Metres per unit of the file: 0.001 for millimetres.
            up: The file's up axis. "y" turns the mesh so that y becomes z. The default is "y" for GLB and glTF,
                as their specification says, a DAE file's own, and "z" for the rest.
            center: Move the frame's origin to the middle of the mesh's bounds.
            concave: Collide as it is drawn, as convex parts that are found when they are first needed. Without it the
                mesh collides as its convex hull, which is quicker.
            properties: See `Body`.
        """
        from ..meshes import read_mesh  # trimesh takes a second to import

        scale = checks.positive(f"scale of body {name!r}", scale)
        mesh, notes = read_mesh(Path(path), scale, up=up or up_axis(Path(path)), center=center)
        for note in notes:
            warnings.warn(f"{path}: {note}", stacklevel=2)
        filled = mesh if mesh.closed else exact_hull(mesh.vertices)
        colliders: Sequence[Collider] = ConvexParts(mesh) if concave else (simple_hull(mesh.vertices),)
        return cls(name, mesh, mass_properties(filled.vertices, filled.faces), colliders, **properties)

    @property
    def volume(self) -> float:
        """In m³."""
        return self._solid.volume

    @property
    def principal_axes(self) -> tuple[float, ...]:
        """The quaternion that turns the body's x, y and z into the axes that `Scene.inertia` refers to."""
        return self._solid.axes

    @property
    def _default_mass(self) -> float:
        return self.mass or WATER_DENSITY * self.volume

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


def up_axis(path: Path) -> Literal["z", "y"]:
    """glTF specifies one, and a DAE file states its own, with y as the default."""
    if path.suffix.lower() == ".dae" and path.is_file():
        with path.open("rb") as file:
            return "z" if b"Z_UP" in file.read(2**16) else "y"
    return "y" if path.suffix.lower() in (".glb", ".gltf") else "z"


def _checked_dimensions(shape: Any, of: str) -> Primitive:
    """A copy of a primitive whose fields are plain positive numbers, so that it is hashable."""
    types, checked = get_type_hints(type(shape)), dict[str, Any]()
    for name in (dimension.name for dimension in dataclasses.fields(shape)):
        label, value = f"{name} {of}", getattr(shape, name)
        if types[name] is int:
            checked[name] = checks.count(label, value)
        elif types[name] is float:
            checked[name] = checks.positive(label, value)
        else:
            parts = checks.triple(label, value)
            checked[name] = tuple(checks.positive(f"each part of {label}", part) for part in parts)
    return dataclasses.replace(shape, **checked)
