"""A posterior in ArviZ's layout: groups of xarray data sets, whose first dimensions are the chain and the draw."""

import math
from collections.abc import Collection, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.spatial.transform import Rotation

from .._geometry.symmetry import Symmetry
from .._runtime.extras import require
from ._placements import COMPONENTS, Label

if TYPE_CHECKING:
    from ._posterior import Posterior

# The dimension along a field's components. That of any other field is "axis".
COMPONENT_DIMENSIONS = {"pose": "pose_axis", "quaternion": "quaternion_axis", "color": "channel"}

Dimension = tuple[str, Sequence[Any]]  # its name and its coordinates


def to_arviz(posterior: "Posterior") -> Any:
    arviz, xarray = (require(module, "arviz", "to_arviz") for module in ("arviz", "xarray"))
    chains = _chains(posterior)
    draws = {name: _continuous(posterior, name)[chains] for name in posterior.draws}
    observed = {name: np.atleast_1d(value) for name, value in posterior._observations.items()}
    attributes = {"inference_library": "worldmodel", "inference_library_version": version("worldmodel")}
    found = {**posterior.diagnostics, "log_evidence": posterior.log_evidence}
    attributes |= {name: value for name, value in found.items() if type(value) in (str, int, float)}

    coordinates = _Coordinates(taken={*draws, *observed})
    samples = [("chain", range(chains.shape[0])), ("draw", range(chains.shape[1]))]
    groups = {}
    for group, values, leading in (("posterior", draws, samples), ("observed_data", observed, [])):
        variables = {}
        for site, value in values.items():
            name = site.replace(
                "/", "."
            )  # `scope` puts a slash in a name, where xarray and netCDF allow none
            if name in variables or name in ("chain", "draw"):
                raise ValueError(f"ArviZ already has something named {name!r}, so rename the site {site!r}")
            own = _dimensions(posterior, site, value.shape[len(leading) :])
            named = leading + [coordinates.named(name, index, *each) for index, each in enumerate(own)]
            variables[name] = xarray.DataArray(value, [(key, list(labels)) for key, labels in named])
        if variables:
            groups[group] = xarray.Dataset(variables, attrs=attributes)
    return (
        arviz.InferenceData(**groups)
        if arviz.__version__.startswith("0.")
        else xarray.DataTree.from_dict(groups)
    )


def _chains(posterior: "Posterior") -> np.ndarray:
    """(chains, draws) indices. Chains and islands lie end to end, and islands differ in length by one at most."""
    total, diagnostics = posterior._count, posterior.diagnostics
    count = min(total, diagnostics.get("chains") or diagnostics.get("islands") or 1)
    starts = [math.ceil(index * total / count) for index in range(count)]
    return np.add.outer(starts, np.arange(total // count))


def _continuous(posterior: "Posterior", name: str) -> np.ndarray:
    """A site's draws, with each angle and rotation in whichever equivalent form is nearest to the mean.

    Otherwise a quaternion and its negative, or two sides of a cube, would count as chains that disagree.
    """
    draws = posterior.draws[name]
    if name in posterior._circular:
        mean = posterior._summary(name)["mean"]
        return (mean + np.angle(np.exp(1j * (draws - mean)))).astype(draws.dtype)  # type: ignore[no-any-return]
    label = _label(posterior, name)
    if label is None or label.field not in ("pose", "quaternion"):
        return draws
    aligned = draws.reshape(len(draws), -1, draws.shape[-1]).copy()
    symmetries = posterior._symmetries.get(name, [Symmetry()])
    for index in np.flatnonzero(np.isfinite(aligned).all(axis=(0, 2))).tolist():
        symmetry, quaternions = symmetries[index % len(symmetries)], aligned[:, index, -4:]
        symmetry = Symmetry() if symmetry.spins == 3 else symmetry  # or a sphere's would all be equal
        mean = symmetry.mean(quaternions)
        turns = Rotation.from_rotvec(symmetry.rotation_vectors(quaternions, mean))
        quaternions[:] = (Rotation.from_quat(mean, scalar_first=True) * turns).as_quat(scalar_first=True)
    return aligned.reshape(draws.shape)


def _label(posterior: "Posterior", name: str) -> Label | None:
    return posterior._labels.get(name, Label("pose") if name in posterior._poses else None)


def _dimensions(posterior: "Posterior", site: str, shape: tuple[int, ...]) -> list[tuple[str | None, Any]]:
    """For each axis of one value of a site, its name if that is known, and its coordinates."""
    found: list[tuple[str | None, Any]] = [(None, range(size)) for size in shape]
    first, last = 0, len(shape)
    if site in posterior._looped:
        found[0], first = ("step", range(shape[0])), 1
    if (label := _label(posterior, site)) is not None:
        if COMPONENTS[label.field]:
            last -= 1
            found[last] = COMPONENT_DIMENSIONS.get(label.field, "axis"), COMPONENTS[label.field]
        if label.bodies and shape[first:last] == (len(label.bodies),):
            found[first] = "body", label.bodies
    return found


class _Coordinates:
    """Names dimensions, so that sites share one only if they have the same coordinates along it."""

    def __init__(self, taken: Collection[str]) -> None:
        self._known: dict[str, Sequence[Any] | None] = dict.fromkeys(taken)

    def named(self, site: str, index: int, name: str | None, labels: Sequence[Any]) -> Dimension:
        if name is None or self._known.setdefault(name, labels) != labels:
            name = f"{site}_{name or f'dim_{index}'}"
        return name, labels
