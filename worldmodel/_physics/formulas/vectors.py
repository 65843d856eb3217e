"""Vectors, frames and quaternions."""

from typing import NamedTuple

from .operations import (
    Scalar,
    Vector,
    cos,
    cross,
    dot,
    maximum,
    minimum,
    sin,
    sqrt,
    vector,
    when,
    where,
)

# Small enough to vanish beside any squared length, large enough that its inverse to the 1.5 is a finite float32.
TINY = 1e-24

# Rotations of up to 0.4 rad, which is this squared half angle, take sine and cosine from their series.
SMALL_TURN = 0.04


class Frame(NamedTuple):
    """The columns of a 3 × 3 matrix. For a rotation, they are the turned axes."""

    x: Vector
    y: Vector
    z: Vector


class Quaternion(NamedTuple):
    w: Scalar
    v: Vector


def zero() -> Vector:
    return vector(0.0, 0.0, 0.0)


def length(a: Vector) -> Scalar:
    return sqrt(dot(a, a) + TINY)


def unit(a: Vector) -> Vector:
    """`a` at length one. Zero stays zero."""
    return a * (1.0 / length(a))


def across(a: Vector, axis: Vector) -> Vector:
    """The part of `a` that is perpendicular to a unit vector."""
    return a - axis * dot(a, axis)


def clip(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    return minimum(maximum(x, low), high)


def ratio(top: Scalar, bottom: Scalar) -> Scalar:
    """`top / bottom`, and zero where `bottom` all but vanishes."""
    safe = (bottom > 1e-16) | (bottom < -1e-16)
    return where(safe, top / where(safe, bottom, 1.0), 0.0)


def largest(a: Vector) -> Scalar:
    return maximum(maximum(a[0], a[1]), a[2])


def largest_axis(a: Vector) -> Vector:
    """One at the first of the largest components, and zero at the others."""
    rest = where(a[1] >= a[2], vector(0.0, 1.0, 0.0), vector(0.0, 0.0, 1.0))
    return where((a[0] >= a[1]) & (a[0] >= a[2]), vector(1.0, 0.0, 0.0), rest)


def to_world(frame: Frame, local: Vector) -> Vector:
    """The matrix times a vector."""
    return frame.x * local[0] + frame.y * local[1] + frame.z * local[2]


def to_local(frame: Frame, world: Vector) -> Vector:
    """The transposed matrix times a vector."""
    return vector(dot(frame.x, world), dot(frame.y, world), dot(frame.z, world))


def compose(outer: Frame, inner: Frame) -> Frame:
    return Frame(to_world(outer, inner.x), to_world(outer, inner.y), to_world(outer, inner.z))


def multiply(a: Quaternion, b: Quaternion) -> Quaternion:
    return Quaternion(a.w * b.w - dot(a.v, b.v), b.v * a.w + a.v * b.w + cross(a.v, b.v))


def normalized(q: Quaternion) -> Quaternion:
    factor = 1.0 / sqrt(q.w * q.w + dot(q.v, q.v))
    return Quaternion(q.w * factor, q.v * factor)


def rotate(q: Quaternion, a: Vector) -> Vector:
    twice = cross(q.v, a) * 2.0
    return a + twice * q.w + cross(q.v, twice)


def unrotate(q: Quaternion, a: Vector) -> Vector:
    return rotate(Quaternion(-q.w, q.v), a)


def frame_of(q: Quaternion) -> Frame:
    w, x, y, z = q.w, q.v[0], q.v[1], q.v[2]
    twice, diagonal = q.v * 2.0, w * w - 0.5
    return Frame(
        twice * x + vector(diagonal, w * z, -w * y) * 2.0,
        twice * y + vector(-w * z, diagonal, w * x) * 2.0,
        twice * z + vector(w * y, -w * x, diagonal) * 2.0,
    )


def exponential(rotation: Vector) -> Quaternion:
    """The quaternion of a rotation vector."""
    squared = dot(rotation, rotation) * 0.25
    x = minimum(squared, SMALL_TURN)
    cosine = 1.0 - x * (1 / 2 - x * (1 / 24 - x * (1 / 720 - x * (1 / 40320))))
    sinc = 1.0 - x * (1 / 6 - x * (1 / 120 - x * (1 / 5040 - x * (1 / 362880))))
    cosine, sinc = when(squared > SMALL_TURN, _cosine_and_sinc, (cosine, sinc), squared)
    return Quaternion(cosine, rotation * (0.5 * sinc))


def _cosine_and_sinc(squared: Scalar) -> tuple[Scalar, Scalar]:
    angle = sqrt(maximum(squared, SMALL_TURN))
    return cos(angle), sin(angle) / angle
