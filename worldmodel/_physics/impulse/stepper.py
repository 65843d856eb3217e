"""One step of a world's free bodies, as arrays, under any JAX transformation."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from ... import pose
from ...batching import host_function
from ..formulas.packing import MOTION
from ..formulas.timing import MAX_INTERVAL
from ..layout import Layout
from .primitive import Kernel


class Motion(NamedTuple):
    """Of a frame that is fixed to each body, in the world's coordinates."""

    pose: Float[Array, "bodies 7"]
    velocity: Float[Array, "bodies 3"]
    angular_velocity: Float[Array, "bodies 3"]

    def shifted(self, offset: Float[ArrayLike, "bodies 7"]) -> "Motion":
        """The motion of other frames, which are fixed to the same bodies at the poses `offset`."""
        arm = pose.rotate(self.pose[:, 3:], jnp.asarray(offset)[:, :3])
        velocity = self.velocity + jnp.cross(self.angular_velocity, arm)
        return Motion(pose.compose(self.pose, offset), velocity, self.angular_velocity)


class Bodies(NamedTuple):
    """In the order of `formulas.packing`. A body that is present but does not move is fixed.

    Attributes:
        motion: That of the centres of mass and the principal axes.
        acceleration: From gravity and applied force, in the world frame.
    """

    motion: Motion
    mass: Float[Array, " bodies"]
    inertia: Float[Array, "bodies 3"]
    acceleration: Float[Array, "bodies 3"]
    moves: Bool[ArrayLike, " bodies"]
    present: Bool[ArrayLike, " bodies"]


class Parts(NamedTuple):
    """Rows are in the layout's order, and fields in that of `formulas.packing`.

    Attributes:
        pose: Among the principal axes of the part's body.
        sizes: The half edges, disc, radius and scale of its `Form`.
        material: Friction, rolling friction and restitution.
        floor_material: What holds between it and the floor.
    """

    pose: Float[ArrayLike, "parts 7"]
    sizes: Float[Array, "parts 6"]
    material: Float[Array, "parts 3"]
    floor_material: Float[Array, "parts 3"]


class Stepper:
    """Advances one sample by up to about `dt`. Ignore the result for a body that does not move.

    Attributes:
        native: Whether a CPU uses the native kernel. It can be turned off before the first step.
    """

    def __init__(self, layout: Layout, dt: float) -> None:
        self.layout, self.native = layout, True
        self._intervals = max(math.ceil(dt / MAX_INTERVAL - 1e-4), 1)
        count = len(layout.fixed)
        self._results = (MOTION * count,), (count, count), (count,)

    def __call__(
        self, bodies: Bodies, parts: Parts, dt: ArrayLike
    ) -> tuple[Motion, Bool[Array, "bodies bodies"], Bool[Array, " bodies"]]:
        """The motion after `dt`, which bodies touched each other, and which the floor."""
        rows = [
            jnp.column_stack([jnp.asarray(x, float) for x in jax.tree.leaves(tree)])
            for tree in (bodies, parts)
        ]
        packed = jnp.concatenate([jnp.asarray(dt, float)[None], *(x.ravel() for x in rows)])
        motion, touched, on_floor = self._kernel(packed)
        return Motion(*jnp.split(motion.reshape(-1, MOTION), [7, 10], axis=1)), touched, on_floor

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self._traced, self._results, self._native if self.native else None)

    def _traced(self, given: Array, reversible: bool = False) -> Any:
        return self._traced_step(given, reversible)

    def _native(self, given: Array) -> Any:
        step = self._native_step

        def physics(given: Any, out: Any) -> None:
            step(given, out)

        motion, *flags = self._results
        results = (
            jax.ShapeDtypeStruct(motion, given.dtype),
            *(jax.ShapeDtypeStruct(shape, bool) for shape in flags),
        )
        return jax.vmap(host_function(physics, results, batched=True, in_place=True))(given)

    @cached_property
    def _traced_step(self) -> Any:
        from ..traced import TracedStep

        return TracedStep(self.layout, self._intervals)

    @cached_property
    def _native_step(self) -> Any:
        from ..native import NativeStep  # a GPU never needs it

        return NativeStep(self.layout, self._intervals)
