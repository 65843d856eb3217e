"""The one convex shape that every collider is a case of, and what a collider returns."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .vectors import Frame, Scalar, Vector, constant, dot, sign, smallest, to_local, to_world, unit

# The gap of a contact point that is not in use, in metres.
FAR = 1e3


class Shape(NamedTuple):
    """The Minkowski sum of a box, a disc, a hull and a ball, most of which have no size.

    A capsule is a box that is only long, plus a ball. A cylinder is such a box plus a disc. All but the ball
    make up the *core*.

    Attributes:
        half: Half of the box's edges.
        disc: The radius of the disc, which lies across z.
        radius: That of the ball.
        scale: A factor on `vertices`.
        box: Half the edges of a box that holds the core.
        bound: The radius of a ball around `position` that holds the whole shape.
        vertices: The hull's corners, or `None` if no shape in the array has a hull.
    """

    position: Vector
    frame: Frame
    half: Vector
    disc: Scalar
    radius: Scalar
    scale: Scalar
    box: Vector
    bound: Scalar
    vertices: Float[Array, "3 corners pairs"] | None = None

    def support(self, direction: Vector) -> Vector:
        """The point of the core that lies furthest along a direction."""
        local = to_local(self.frame, direction)
        return self.place(self.corner(local) + self.rim(local))

    def corner(self, local: Vector) -> Vector:
        """The support point of the box and the hull, in the shape's own frame."""
        corner = _beside(self.half, local) * sign(local)
        if self.vertices is None:
            return corner
        _, count, pairs = self.vertices.shape
        vertices = self.vertices.reshape(3, count, *(1,) * (local.ndim - 3), pairs, 1)
        furthest = jnp.argmax(dot(vertices, local), axis=0) * pairs + jnp.arange(pairs)[:, None]
        rows = constant([0, 1, 2], furthest[None]) * count * pairs + furthest
        return corner + self.scale * self.vertices.reshape(-1).at[rows].get(mode="promise_in_bounds")

    def rim(self, local: Vector) -> Vector:
        """The support point of the disc, in the shape's own frame."""
        return self.disc * unit(local * constant([1, 1, 0], local))

    def place(self, local: Vector) -> Vector:
        """Carry points out of the shape's own frame."""
        return _beside(self.position, local) + to_world(self.frame, local)


class Separation(NamedTuple):
    """How far apart shapes `a` and `b` are, which is negative if they overlap.

    Attributes:
        normal: Points from `b` to `a`.
        point: The point of `a` that is nearest to `b`, if the collider finds one.
    """

    normal: Vector
    distance: Scalar
    point: Vector


class Manifold(NamedTuple):
    """A fixed number of contact points on the surface of `a`, each with its gap to `b` along its normal."""

    point: Float[Array, "3 points pairs lanes"]
    normal: Float[Array, "3 points pairs lanes"]
    gap: Float[Array, "points pairs lanes"]


def with_nearest(manifold: Manifold, nearest: Separation, size: Scalar) -> Manifold:
    """Add the nearest point, in use only if clearly nearer than the rest. On a level face it would hop about."""
    needed = nearest.distance < smallest(jnp.unstack(manifold.gap)) - 2e-5 * size
    last = Manifold(nearest.point, nearest.normal, jnp.where(needed, nearest.distance, FAR))
    return Manifold(
        *(jnp.concatenate([x, jnp.expand_dims(y, -3)], axis=-3) for x, y in zip(manifold, last, strict=True))
    )


def _beside(vector: Vector, many: Vector) -> Vector:
    return jnp.expand_dims(vector, range(1, 1 + many.ndim - vector.ndim))
