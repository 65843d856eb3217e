"""`RestingPose`, a prior over poses that favours lying on a support."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.scipy.stats import norm
from jax.typing import ArrayLike
from jaxtyping import Array
from numpyro.distributions import Distribution
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from .. import pose as poses
from .._distributions import DepthNoise, UniformPose
from .._distributions.pose_support import Poses
from .._geometry.bodies import Body
from .._geometry.camera import Camera
from .._geometry.symmetry import Symmetry
from .._runtime import checks
from ._features import features_of
from ._shapes import directions, extent_of
from ._templates import SMALLEST

FACES, CORNERS = 48, 128  # the most that are kept of a body's hull
TILT = 0.12  # radians, as a deviation about each axis
GAP = 0.03  # of the diameter, as the deviation of its lowest point's height


class _Rests(NamedTuple):
    """How a body can lie.

    Attributes:
        center: The middle of its bounds, from which the hull's `corners` are measured.
        ups, log_shares: Which way is up on each stable face, and how likely that face is.
        gap, concentration: The noise of its height and of its tilt.
    """

    center: np.ndarray
    ups: np.ndarray
    log_shares: np.ndarray
    corners: np.ndarray
    gap: float
    concentration: float


class RestingPose(Distribution):
    """A body lies on the support with the probability `resting`, and is otherwise as `UniformPose(low, high)` has it.

    At rest it is anywhere between the bounds of x and y, turned any way about the vertical, and on one of the faces on
    which it is stable. Its tilt and height have a little noise, since a measured table is never quite where it is.

    Args:
        body: With a list of bodies, there is a pose for each, as a batch.
        low, high: Where the middle of the body may be, in the support's frame.
        support: The pose of a frame whose plane z = 0 is the support. By default that is the floor.
    """

    pytree_data_fields = ("anywhere", "frame", "resting", "shapes")
    support = Poses()

    def __init__(
        self,
        body: Body | Sequence[Body],
        low: Any,
        high: Any,
        *,
        support: ArrayLike | None = None,
        resting: float = 0.8,
    ) -> None:
        batch = () if isinstance(body, Body) else (len(_listed(body)),)
        self.anywhere = UniformPose(low, high)
        self.frame = poses.make() if support is None else jnp.asarray(support, float)
        if self.anywhere.batch_shape or self.frame.shape != (7,):
            raise ValueError("low and high of RestingPose must be three numbers each, and support one pose")
        self.resting = np.float32(checks.number("resting", resting, 0, 1))
        self.shapes = jax.tree.map(
            lambda *parts: np.array(parts, np.float32).reshape(batch + np.shape(parts[0])),
            *map(_rests_of, _listed(body)),
        )
        super().__init__(batch, (7,), validate_args=False)

    @classmethod
    def seen_in(cls, body: Body | Sequence[Body], frame: ArrayLike, camera: Camera) -> Self:
        """Anywhere near what a depth or RGB-D frame shows, and probably on its table, if it has a large plane."""
        frame, diameter = np.asarray(frame), max(extent_of(each.shape).diameter for each in _listed(body))
        if frame.shape not in (size := (camera.height, camera.width), (*size, 4)):
            raise ValueError(f"the frame has shape {frame.shape}, but the camera is {size[1]} × {size[0]}")
        seen = features_of(frame, (camera.fx, camera.fy, camera.cx, camera.cy))
        depth, planes = seen.depth[::4, ::4], seen.planes[seen.planes[:, 5] > diameter]
        if warning := DepthNoise._unit_warning(depth):
            checks.warn(warning)
        # A camera is usually upright, so a plane that faces up in the image is likelier to be the table than a wall.
        worth = planes[:, 4] * (0.2 - planes[:, 1].clip(max=0))
        table = planes[worth.argmax()] if len(planes) else np.array([0.0, 0, -1, 0])
        origin, turn = -table[3] * table[:3], Rotation.align_vectors([table[:3]], [(0, 0, 1)])[0]
        rows, columns = np.nonzero((depth > 0) & (depth < camera.fx * diameter / SMALLEST))
        points = camera.unproject(4 * columns, 4 * rows) * depth[rows, columns, None]
        points = turn.inv().apply((points if len(points) else np.zeros((1, 3))) - origin)
        low, high = np.quantile(points, (0.002, 0.998), axis=0)
        support = poses.compose(np.array(camera.pose), np.append(origin, turn.as_quat(scalar_first=True)))
        return cls(body, low - diameter, high + diameter, support=support, resting=0.8 if len(planes) else 0)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        shape, keys = sample_shape + self.batch_shape, jax.random.split(key, 4)
        free = self.anywhere.sample(keys[0], shape)
        center, ups, log_shares, corners, gap, concentration = self._broadcast(shape)
        chosen = jax.random.categorical(keys[1], log_shares)
        face = jnp.take_along_axis(ups, chosen[..., None, None], -2).squeeze(-2)
        rests, spin, bearing, share = jax.random.uniform(keys[2], (4, *shape), minval=1e-7)
        # The von Mises–Fisher distribution of which way is up, by the inverse of its CDF.
        tilt = jnp.arccos(
            jnp.clip(1 + jnp.log1p((1 - share) * jnp.expm1(-2 * concentration)) / concentration, -1, 1)
        )
        quaternion = _upright(face)
        for axis, angle in (2, 2 * jnp.pi * bearing), (0, tilt), (2, 2 * jnp.pi * spin):
            turn = poses.quaternion_from_rotation_vector(jnp.zeros((*shape, 3)).at[..., axis].set(angle))
            quaternion = poses.quaternion_multiply(turn, quaternion)
        height = _height(corners, _up(quaternion)) + gap * jax.random.normal(keys[3], shape)
        at_rest = poses.make(free[..., :3].at[..., 2].set(height), quaternion)
        middle = poses.compose(self.frame, jnp.where((rests < self.resting)[..., None], at_rest, free))
        return poses.compose(middle, poses.make(-center))

    def log_prob(self, value: Any) -> Array:
        shape = jnp.broadcast_shapes(jnp.shape(value)[:-1], self.batch_shape)
        center, ups, log_shares, corners, gap, concentration = self._broadcast(shape)
        local = poses.compose(poses.compose(poses.inverse(self.frame), value), poses.make(center))
        low, high, up = self.anywhere.low, self.anywhere.high, _up(local[..., 3:])
        # A coordinate that is held fixed comes back from the support's frame with a rounding error.
        inside = jnp.clip(local[..., :3], *jnp.broadcast_arrays(low, high, local[..., :3])[:2])
        local = local.at[..., :3].set(jnp.where(abs(inside - local[..., :3]) < 1e-5, inside, local[..., :3]))
        tilts = logsumexp(
            log_shares + concentration[..., None] * ((ups * up[..., None, :]).sum(axis=-1) - 1), axis=-1
        )
        at_rest = (
            self.anywhere.log_prob(local.at[..., 2].set(low[2]))
            + jnp.log(jnp.where(high[2] > low[2], high[2] - low[2], 1))
            + norm.logpdf(local[..., 2], _height(corners, up), gap)
            + tilts
            + jnp.log(2 * concentration / -jnp.expm1(-2 * concentration))
        )
        return jnp.logaddexp(
            jnp.log(self.resting) + at_rest, jnp.log1p(-self.resting) + self.anywhere.log_prob(local)
        )

    def _broadcast(self, shape: tuple[int, ...]) -> list[Array]:
        return [jnp.broadcast_to(part, shape + part.shape[len(self.batch_shape) :]) for part in self.shapes]


def _listed(body: Any) -> Sequence[Body]:
    bodies = [body] if isinstance(body, Body) else body
    if not (isinstance(bodies, Sequence) and bodies and all(isinstance(each, Body) for each in bodies)):
        raise TypeError(f"RestingPose takes a Body or a list of them, such as world.bodies, not {body!r}")
    return bodies


@lru_cache(maxsize=256)
def _rests_of(body: Body) -> _Rests:
    extent, mass_center = extent_of(body.shape), np.array(body.center_of_mass)
    planes = ConvexHull(extent.extremes - mass_center, qhull_options="QJ").equations
    planes = planes[np.argsort(-planes[:, 3])]
    ups = -planes[:, :3]
    # It stands on a face only if its centre of mass is over that face, and if no slight tilt would lower it.
    stands = (planes[:, 3:] * ups @ planes[:, :3].T + planes[:, 3] < -0.002 * planes[:, 3:]).all(axis=1)
    stable = [ups[0]]
    for up in ups[stands]:
        if max(np.array(stable) @ up) < math.cos(1.3 * TILT) and len(stable) < FACES:
            stable.append(up)
    shares = np.bincount((directions(500) @ np.array(stable).T).argmax(axis=1), minlength=FACES) / 500
    corners = extent.extremes[(extent.extremes @ directions(CORNERS).T).argmax(axis=0)]
    concentration = 1e-3 if Symmetry.of(body.shape).spins == 3 else TILT**-2
    log_shares = np.log(shares, out=np.full(FACES, -1e9), where=shares > 0)
    ups, gap = np.resize(stable, (FACES, 3)), GAP * extent.diameter
    return _Rests(extent.center, ups, log_shares, corners - extent.center, gap, concentration)


def _up(quaternion: Array) -> Array:
    """In the body's frame."""
    return poses.rotate(poses.quaternion_inverse(quaternion), np.array([0.0, 0, 1]))


def _height(corners: Array, up: Array) -> Array:
    """Of the body's middle, when its lowest point touches."""
    return -(corners * up[..., None, :]).sum(axis=-1).min(axis=-1)


def _upright(up: Array) -> Array:
    """A rotation that takes `up` to z. One that points down is first turned over, where the formula is singular."""
    x, y, z = jnp.unstack(up, axis=-1)
    quaternion = jnp.where(
        (z < 0)[..., None], jnp.stack([y, 1 - z, 0 * z, x], -1), jnp.stack([1 + z, y, -x, 0 * z], -1)
    )
    return quaternion / jnp.linalg.norm(quaternion, axis=-1, keepdims=True)
