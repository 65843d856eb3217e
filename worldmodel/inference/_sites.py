"""A site's shape and support, and the layout of sites' values in one flat vector."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import IdentityTransform, Transform

from .._distributions.pose_support import Poses
from ._directions import ToAngle, ToSphere

# A deterministic site, or an unobserved one in a rollout, with more numbers than this is not stored, and is left out
# of the posterior. It is usually an image. If it is random, it is drawn again from a key whenever it is needed.
MAX_SITE_SIZE = 255

# Supports that are the same for every draw and that a step in a straight line would leave. Their coordinates are
# unconstrained ones. Any other real value is its own coordinate, and a step outside its support is rejected.
CURVED = (
    "positive",
    "nonnegative",
    "unit_interval",
    "simplex",
    "ordered_vector",
    "positive_ordered_vector",
    "corr_cholesky",
    "corr_matrix",
    "lower_cholesky",
    "positive_definite",
    "positive_semidefinite",
    "scaled_unit_lower_cholesky",
    "softplus_lower_cholesky",
    "l1_ball",
    "sphere",
)


@dataclass(frozen=True)
class Site:
    """A sample site, as plain data.

    Attributes:
        shape: For one step, if it is in a rollout.
        kind: "real", "bounded", "circular", "pose", "discrete", one of `CURVED`, "zero_sum" followed by the
            number of axes, "other", or "derived" if it is deterministic.
        bounds: The least and greatest value of a discrete site, where they are fixed.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    kind: str
    bounds: tuple[int, int] | None = None

    @classmethod
    def of(cls, message: Mapping[str, Any]) -> Self:
        value = jnp.asarray(message["value"])
        if message["type"] == "deterministic":
            return cls(message["name"], value.shape, value.dtype.name, "derived")
        support = message["fn"].support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        return cls(message["name"], value.shape, value.dtype.name, _kind(support), _bounds(support))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def transform(self) -> Transform:
        if self.kind.startswith("zero_sum"):
            return transform_to(constraints.zero_sum(int(self.kind.removeprefix("zero_sum"))))
        return transform_to(getattr(constraints, self.kind)) if self.kind in CURVED else IdentityTransform()

    @property
    def coordinate_shape(self) -> tuple[int, ...]:
        return tuple(self.transform.inverse_shape(self.shape))

    def over(self, rows: int) -> Self:
        return replace(self, shape=(rows, *self.shape))


def transform_to(support: Any) -> Transform:
    """The map from unconstrained space. Unlike `biject_to`, it covers spheres and is continuous on a circle."""
    base = support
    while isinstance(base, constraints.independent):
        base = base.base_constraint
    directions = {type(constraints.circular): ToAngle, type(constraints.sphere): ToSphere}
    return directions[type(base)]() if type(base) in directions else biject_to(support)


def comparable(kind: str, values: np.ndarray) -> np.ndarray:
    """Values in a form in which a quaternion equals its negative."""
    values = np.asarray(values, float)
    return np.concatenate([values[..., :3], values[..., 3:] ** 2], axis=-1) if kind == "pose" else values


class Layout:
    """Some sites, end to end in one vector of coordinates."""

    def __init__(self, sites: Iterable[Site]) -> None:
        self.sites = tuple(sites)
        self.indices: dict[str, np.ndarray] = {}
        self.size = 0
        for site in self.sites:
            if site.kind == "other":
                raise ValueError(
                    f"the site {site.name!r} has a support that this method cannot move within, such as "
                    "counts with a fixed total. Observe it, or build it from simpler sites."
                )
            count = math.prod(site.coordinate_shape)
            self.indices[site.name] = self.size + np.arange(count).reshape(site.coordinate_shape)
            self.size += count

    def values(self, vector: Array) -> tuple[dict[str, Array], Array]:
        """The sites' values, and the log Jacobian of the map from coordinates to them."""
        values, log_jacobian, start = {}, jnp.zeros(()), 0
        for site in self.sites:
            end = start + self.indices[site.name].size
            free, start = vector[start:end].reshape(site.coordinate_shape), end
            values[site.name] = jnp.asarray(site.transform(free)).astype(site.dtype)
            log_jacobian += jnp.sum(site.transform.log_abs_det_jacobian(free, values[site.name]))
        return values, log_jacobian

    def vector(self, values: Mapping[str, Array]) -> Array:
        free = [jnp.ravel(site.transform.inv(jnp.asarray(values[site.name], float))) for site in self.sites]
        return jnp.concatenate([jnp.zeros(0), *free])

    def batch_values(self, vectors: np.ndarray) -> dict[str, np.ndarray]:
        """`values` on the host, for any leading axes."""
        values = {}
        for site in self.sites:
            free = vectors[..., self.indices[site.name]]
            values[site.name] = np.asarray(site.transform(free)).astype(site.dtype)
        return values

    def of_kind(self, *kinds: str) -> list[tuple[Site, np.ndarray]]:
        return [(site, self.indices[site.name]) for site in self.sites if site.kind in kinds]

    @property
    def rotations(self) -> np.ndarray:
        """(rotations, 4): where each quaternion lies."""
        return np.concatenate(
            [np.zeros((0, 4), int), *(at.reshape(-1, 7)[:, 3:] for _, at in self.of_kind("pose"))]
        )


def _kind(support: Any) -> str:
    if isinstance(support, Poses):
        return "pose"
    for name in ("real", "circular", *CURVED):
        if type(support) is type(getattr(constraints, name)):
            return name
    if isinstance(support, constraints.zero_sum):
        return f"zero_sum{support.event_dim}"
    if support is None or support is constraints.complex or support.event_dim:
        return "other"
    return "discrete" if support.is_discrete else "bounded"


def _bounds(support: Any) -> tuple[int, int] | None:
    if support is constraints.boolean:
        return 0, 1
    ends: list[Any] = [getattr(support, name, None) for name in ("lower_bound", "upper_bound")]
    if (
        support is None
        or not support.is_discrete
        or any(end is None or isinstance(end, jax.core.Tracer) for end in ends)
    ):
        return None
    return int(np.min(ends[0])), int(np.max(ends[1]))
