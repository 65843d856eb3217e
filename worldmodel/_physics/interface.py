"""What a world asks of its physics."""

from typing import Any, Protocol

import numpy as np
from jaxtyping import Array

from .._geometry.bodies import Body
from .._geometry.scene import Scene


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


class Linkage(Physics, Protocol):
    """The physics of a loaded model, whose joints decide where its bodies are.

    Attributes:
        settable: The arguments of `World.scene` that apply to it.
    """

    bodies: tuple[Body, ...]
    floor: bool
    gravity: tuple[float, ...]
    rest_position: np.ndarray
    velocities: int
    actuators: int
    settable: tuple[str, ...]

    def place(self, scene: Scene, /) -> Scene:
        """The scene with poses and velocities that follow from its joint state."""


def refuse_dt(dt: Array | None, physics: str) -> None:
    """For a physics with a fixed time step."""
    if dt is not None:
        raise ValueError(f"step takes a dt only with physics='impulse', not {physics!r}")
