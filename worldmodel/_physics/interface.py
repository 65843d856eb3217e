"""What a world asks of its physics."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Array, Bool, Float

from .. import pose
from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._geometry.scene import Labels, Scene


class Physics(Protocol):
    """Steps the scenes of one world, one sample at a time, under any JAX transformation."""

    def initial_state(self) -> Any:
        """The value of `Scene.solver` in a new scene."""

    def step(self, scene: Scene, force: Array, dt: Array | None, /) -> Scene:
        """Advance by `dt`, or by the world's own if that is None, replacing only the fields that change.

        For free bodies, `force` is (bodies, 3), in the world frame, and acts on the centres of mass. For a
        model with joints it holds the controls. A scene without solver state comes back without it. `dt` is
        at most about the world's own, and a physics with a fixed time step refuses it.
        """


class Joint(NamedTuple):
    """Where a joint lies in a scene's `joint_position` and `joint_velocity`, and the body that it sets free."""

    name: str
    positions: slice
    velocities: slice
    free_body: str | None


class Linkage(Physics, Protocol):
    """The physics of a loaded model, whose joints decide where its links are.

    Attributes:
        placed_by_pose: The bodies whose state is their pose: those that were added, and MuJoCo's mocap bodies.
        controls: The length of an action. An actuator can have several controls.
        control_range: (controls, 2), which is NaN where the file sets none.
        start: The file's values for the fields of a scene that its bodies do not give.
    """

    bodies: tuple[Body, ...]
    floor: bool
    gravity: tuple[float, ...]
    cameras: dict[str, Camera]
    labels: Labels
    joints: tuple[Joint, ...]
    actuator_names: tuple[str, ...]
    placed_by_pose: tuple[str, ...]
    controls: int
    control_range: np.ndarray
    start: dict[str, np.ndarray]

    def place(self, scene: Scene, /) -> Scene:
        """The scene with the poses, velocities and sensor readings that follow from its state."""

    def replace(self, *, dt: float, gravity: tuple[float, ...], floor: bool, physics: str) -> Self:
        """The same model with these settings."""

    def to_mjcf(self, scene: Scene, /) -> str:
        """The model with the scene's values."""


def mass_frames(bodies: Sequence[Body], scene: Scene) -> Float[Array, "bodies 7"]:
    """The pose of each body's centre of mass and principal axes in its own frame."""
    centers, axes = scene.center_of_mass, scene.principal_axes
    if centers is None:
        centers = np.array([body.center_of_mass for body in bodies]) * scene.scale[:, None]
    return pose.make(centers, np.array([body.principal_axes for body in bodies]) if axes is None else axes)


def substeps(dt: float, longest: float) -> int:
    return math.ceil(dt / longest - 1e-9)


def touch_fields(pairs: Bool[Array, "bodies+1 bodies+1"]) -> dict[str, Array]:
    """A scene's `touched` and `touched_floor`, from pairs in either order, with the floor as the last body."""
    pairs = (pairs | pairs.T) & ~np.eye(len(pairs), dtype=bool)
    return {"touched": pairs[:-1, :-1], "touched_floor": pairs[:-1, -1]}


def refuse_dt(dt: Array | None, physics: str) -> None:
    """For a physics with a fixed time step."""
    if dt is not None:
        raise ValueError(f"step takes a dt only with physics='impulse', not {physics!r}")
