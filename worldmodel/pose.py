"""Rigid poses and rotations.

A pose is 7 numbers: a position, then a unit quaternion w, x, y, z. Every function broadcasts over leading
axes, and has finite gradients at the identity.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

__all__ = [
    "angle_between",
    "apply",
    "compose",
    "from_matrix",
    "inverse",
    "make",
    "quaternion_from_rotation_vector",
    "quaternion_inverse",
    "quaternion_multiply",
    "rotate",
    "rotation_matrix",
    "rotation_vector",
    "to_matrix",
]


def make(
    position: ArrayLike | tuple[float, ...] = (0.0, 0.0, 0.0),
    quaternion: ArrayLike | tuple[float, ...] = (1.0, 0.0, 0.0, 0.0),
) -> Float[Array, "*batch 7"]:
    """Join positions and quaternions into poses."""
    p, q = _floats(position, "position", 3), _floats(quaternion, "quaternion", 4)
    batch = jnp.broadcast_shapes(p.shape[:-1], q.shape[:-1])
    return jnp.concatenate([jnp.broadcast_to(p, (*batch, 3)), jnp.broadcast_to(q, (*batch, 4))], axis=-1)


def apply(pose: ArrayLike, point: ArrayLike) -> Float[Array, "*batch 3"]:
    """Transform a point from the pose's own frame to the frame that the pose is given in."""
    pose = _floats(pose, "pose", 7)
    turned = rotate(pose[..., 3:], point)
    return turned + jnp.broadcast_to(pose[..., :3], turned.shape)


def compose(outer: ArrayLike, inner: ArrayLike) -> Float[Array, "*batch 7"]:
    """The pose that applies `inner` first and then `outer`."""
    outer, inner = _floats(outer, "pose", 7), _floats(inner, "pose", 7)
    return make(apply(outer, inner[..., :3]), quaternion_multiply(outer[..., 3:], inner[..., 3:]))


def inverse(pose: ArrayLike) -> Float[Array, "*batch 7"]:
    """The pose that undoes `pose`."""
    pose = _floats(pose, "pose", 7)
    back = quaternion_inverse(pose[..., 3:])
    return make(-rotate(back, pose[..., :3]), back)


def to_matrix(pose: ArrayLike) -> Float[Array, "*batch 4 4"]:
    """The homogeneous matrix of a pose."""
    pose = _floats(pose, "pose", 7)
    top = jnp.concatenate([rotation_matrix(pose[..., 3:]), pose[..., :3, None]], axis=-1)
    bottom = jnp.broadcast_to(jnp.array([0, 0, 0, 1], pose.dtype), (*pose.shape[:-1], 1, 4))
    return jnp.concatenate([top, bottom], axis=-2)


def from_matrix(matrix: ArrayLike) -> Float[Array, "*batch 7"]:
    """The pose of a 4 × 4 or 3 × 4 matrix, whose rotation may be slightly off orthonormal."""
    m = jnp.asarray(matrix, float)
    if m.shape[-2:] not in ((4, 4), (3, 4)):
        raise ValueError(f"matrix has shape {m.shape}, but its last two axes must be (4, 4) or (3, 4)")
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = ([m[..., i, j] for j in range(3)] for i in range(3))
    # Each row is the quaternion times one of its own components. The longest row loses the least precision.
    rows = _matrix(
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    )
    longest = jnp.argmax(jnp.diagonal(rows, axis1=-2, axis2=-1), axis=-1)
    quaternion = jnp.take_along_axis(rows, longest[..., None, None], axis=-2)[..., 0, :]
    return make(m[..., :3, 3], quaternion / jnp.linalg.norm(quaternion, axis=-1, keepdims=True))


def rotate(quaternion: ArrayLike, vector: ArrayLike) -> Float[Array, "*batch 3"]:
    """Turn a vector by a unit quaternion."""
    q, v = _floats(quaternion, "quaternion", 4), _floats(vector, "vector", 3)
    w, axis, v = jnp.broadcast_arrays(q[..., :1], q[..., 1:], v)
    twice = 2 * jnp.cross(axis, v)
    return v + w * twice + jnp.cross(axis, twice)


def quaternion_multiply(outer: ArrayLike, inner: ArrayLike) -> Float[Array, "*batch 4"]:
    """The rotation that applies `inner` first and then `outer`."""
    both = jnp.broadcast_arrays(_floats(outer, "quaternion", 4), _floats(inner, "quaternion", 4))
    (a, b, c, d), (w, x, y, z) = (jnp.unstack(q, axis=-1) for q in both)
    parts = [
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    ]
    return jnp.stack(parts, axis=-1)


def quaternion_inverse(quaternion: ArrayLike) -> Float[Array, "*batch 4"]:
    """The rotation that undoes a unit quaternion."""
    q = _floats(quaternion, "quaternion", 4)
    return jnp.concatenate([q[..., :1], -q[..., 1:]], axis=-1)


def rotation_matrix(quaternion: ArrayLike) -> Float[Array, "*batch 3 3"]:
    """The matrix of a unit quaternion. Its columns are the turned axes."""
    w, x, y, z = jnp.unstack(_floats(quaternion, "quaternion", 4), axis=-1)
    return _matrix(
        [1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)],
        [2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)],
        [2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)],
    )


def quaternion_from_rotation_vector(vector: ArrayLike | tuple[float, ...]) -> Float[Array, "*batch 4"]:
    """The rotation about `vector` by its length in radians."""
    v = _floats(vector, "rotation vector", 3)
    squared = jnp.sum(v * v, axis=-1, keepdims=True)
    tiny = squared < 1e-8
    angle = jnp.sqrt(jnp.where(tiny, 1.0, squared))  # the root's gradient is infinite at 0
    w = jnp.where(tiny, 1 - squared / 8, jnp.cos(angle / 2))
    return jnp.concatenate([w, v * jnp.where(tiny, 0.5, jnp.sin(angle / 2) / angle)], axis=-1)


def rotation_vector(quaternion: ArrayLike) -> Float[Array, "*batch 3"]:
    """The axis of a rotation times its angle, which is at most π."""
    q = _floats(quaternion, "quaternion", 4)
    q = jnp.where(q[..., :1] < 0, -q, q)
    w, axis = q[..., :1], q[..., 1:]
    squared = jnp.sum(axis * axis, axis=-1, keepdims=True)
    tiny = squared < 1e-8
    sine = jnp.sqrt(jnp.where(tiny, 1.0, squared))
    return axis * jnp.where(tiny, 2.0, 2 * jnp.arctan2(sine, w) / sine)


def angle_between(a: ArrayLike, b: ArrayLike) -> Float[Array, "*batch"]:
    """The angle in radians, from 0 to π, of the turn from one quaternion to another."""
    vector = rotation_vector(quaternion_multiply(quaternion_inverse(a), b))
    squared = jnp.sum(vector * vector, axis=-1)
    return jnp.where(squared == 0, 0.0, jnp.sqrt(jnp.where(squared == 0, 1.0, squared)))


def _floats(value: ArrayLike | tuple[float, ...], name: str, size: int) -> Array:
    array = jnp.asarray(value, float)
    if array.shape[-1:] != (size,):
        raise ValueError(f"a {name} is {size} numbers along the last axis, but the shape is {array.shape}")
    return array


def _matrix(*rows: list[Array]) -> Array:
    return jnp.stack([jnp.stack(row, axis=-1) for row in rows], axis=-2)
