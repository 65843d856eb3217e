"""What a step takes and gives. Shapes are those of one sample: inside the step, each has a last axis of lanes."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float


class Motion(NamedTuple):
    """Where some frame of each body is and how it moves, all in the world's coordinates."""

    position: Float[Array, "3 bodies"]
    quaternion: Float[Array, "4 bodies"]
    velocity: Float[Array, "3 bodies"]
    angular_velocity: Float[Array, "3 bodies"]


class Masses(NamedTuple):
    """How each body responds to a push.

    Attributes:
        center: The centre of mass, in the body's frame.
        axes: Turns the body's frame into the one in which `inertia` is diagonal.
        acceleration: From gravity and applied force, in the world frame.
    """

    mass: Float[Array, " bodies"]
    inertia: Float[Array, "3 bodies"]
    center: Float[Array, "3 bodies"]
    axes: Float[Array, "4 bodies"]
    acceleration: Float[Array, "3 bodies"]
    moves: Bool[Array, " bodies"]


class Geometry(NamedTuple):
    """Each part's place in its body's frame, and its sizes, which `Shape` explains."""

    position: Float[Array, "3 parts"]
    quaternion: Float[Array, "4 parts"]
    half: Float[Array, "3 parts"]
    disc: Float[Array, " parts"]
    radius: Float[Array, " parts"]
    scale: Float[Array, " parts"]
    present: Bool[Array, " parts"]


class Material(NamedTuple):
    """Of each part, or of each contact."""

    friction: Float[Array, " parts"]
    rolling_friction: Float[Array, " parts"]
    restitution: Float[Array, " parts"]


class Problem(NamedTuple):
    """The input of a step.

    Attributes:
        floor_material: What holds between each part and the floor.
        impulses: Along the normal and two tangents of every contact slot in the last substep, or zeros.
    """

    motion: Motion
    masses: Masses
    geometry: Geometry
    material: Material
    floor_material: Material
    impulses: Float[Array, "3 slots"]


class Result(NamedTuple):
    """The output of a step. The diagonal of `touched` says which bodies touched the floor."""

    motion: Motion
    impulses: Float[Array, "3 slots"]
    touched: Bool[Array, "bodies bodies"]
