"""The result of every method."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import Array

from .. import _checks as checks
from .._array_files import read_arrays, write_arrays
from .._notebook import MOST_ROWS, table
from ._problem import Problem
from ._scoring import Observation

if TYPE_CHECKING:
    from ._amortized import PosteriorNetwork

COLUMNS = ("", "mean", "sd", "5%", "95%")


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Equally weighted draws of the latent sites, and what the method knows of their quality.

    Attributes:
        draws: By site, with the draw as the first axis. A site in a rollout has a row for each observed step.
            Except from a network, they include the deterministic sites of up to 255 numbers.
        log_evidence: An estimate of the log density of the observations, from `SMC` and `SVI`.
        diagnostics: Figures that depend on the method, and `"warnings"`, which says in words what is wrong.
        steps: How many steps were observed.
        network: The network that `Amortized` trained.
    """

    draws: dict[str, np.ndarray]
    log_evidence: float | None
    diagnostics: dict[str, Any]
    steps: int
    _: KW_ONLY
    network: "PosteriorNetwork | None" = None
    _poses: tuple[str, ...] = ()
    _observed: Mapping[str, Observation] = field(default_factory=dict)
    _state: list[np.ndarray] | None = None  # for each draw, after the last observed step
    _sampler: Callable[[Array, int], dict[str, np.ndarray]] | None = None

    @classmethod
    def _of(
        cls,
        problem: Problem,
        draws: dict[str, np.ndarray],
        log_evidence: float | None,
        diagnostics: dict[str, Any],
        **more: Any,
    ) -> Self:
        poses = tuple(site.name for site in problem._latents if site.kind == "pose")
        # With a state to go on from, a forecast has no use for the frames.
        observed = problem._data.static | (problem._data.series if more.get("_state") is None else {})
        return cls(draws, log_evidence, diagnostics, problem.steps, _poses=poses, _observed=observed, **more)

    def sample(self, key: Array, n: int) -> dict[str, np.ndarray]:
        """`n` draws by site. None repeats until all have been used."""
        n = checks.count("n", n)
        if self._sampler is not None:
            return self._sampler(key, n)
        chosen = self._choose(key, n)
        return {name: draws[chosen] for name, draws in self.draws.items()}

    def summary(self) -> dict[str, dict[str, np.ndarray]]:
        """For each site its `"mean"`, `"sd"`, and the quantiles `"5%"`, `"50%"` and `"95%"`.

        For a pose, `"mean"` has the mean rotation, the others are of the position, and `"angle"` is the root mean
        square angle from that rotation, in radians. For a symmetric body, see `queries.mean_pose`.
        """
        return {name: _summary(draws, name in self._poses) for name, draws in self.draws.items()}

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an HDF5 file. A `network` is not part of it, and has a `save` of its own."""
        notes = {name: getattr(self, name) for name in ("log_evidence", "diagnostics", "steps", "_poses")}
        observed = {name: tuple(seen) for name, seen in self._observed.items()}
        arrays = {"draws": self.draws, "observed": observed, "state": self._state}
        write_arrays(
            Path(path),
            "posterior",
            {name.lstrip("_"): note for name, note in notes.items()},
            arrays,
            overwrite,
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open what `save` wrote. It runs no code from the file."""
        with read_arrays(Path(path), "posterior") as (notes, arrays):
            return cls(
                arrays["draws"],
                *(notes[name] for name in ("log_evidence", "diagnostics", "steps")),
                _poses=tuple(notes["poses"]),
                _observed={name: Observation(*seen) for name, seen in arrays["observed"].items()},
                _state=arrays["state"],
            )

    def __repr__(self) -> str:
        lines = [
            f"{name:24}" + "".join(f"{cell:>11}" for cell in cells)
            for name, *cells in [COLUMNS, *self._rows()]
        ]
        if len(lines) > MOST_ROWS:
            lines[MOST_ROWS:] = [f"and {len(lines) - MOST_ROWS} more: see summary()"]
        return "\n".join([self._title, *lines, *self.diagnostics["warnings"]])

    def _repr_html_(self) -> str:
        return table(self._title, COLUMNS, self._rows(), self.diagnostics["warnings"])

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                f"{name}{list(index) if index else ''}",
                *(f"{found[column][index]:.4g}" for column in COLUMNS[1:]),
            )
            for name, found in self.summary().items()
            for index in np.ndindex(found["sd"].shape)
        ]

    @property
    def _title(self) -> str:
        return f"Posterior from {self.diagnostics['method']}, {self._count} draws"

    @property
    def _count(self) -> int:
        return len(jax.tree.leaves((self.draws, self._state))[0]) if self.draws or self._state else 1

    def _choose(self, key: Array, n: int) -> np.ndarray:
        return np.resize(numpy_generator(key).permutation(self._count), n)


class InferenceError(RuntimeError):
    """A method spent its budget without reaching a result that it can trust.

    Attributes:
        posterior: The draws that it had by then.
    """

    def __init__(self, message: str, posterior: Posterior) -> None:
        super().__init__(message)
        self.posterior = posterior

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.posterior), self.__dict__


def numpy_generator(key: Array) -> np.random.Generator:
    """For the bookkeeping that runs on the host."""
    if not isinstance(key, jax.Array | np.ndarray) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), not {key!r}")
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _summary(draws: np.ndarray, is_pose: bool) -> dict[str, np.ndarray]:
    numbers = np.asarray(draws[..., :3] if is_pose else draws, float)
    quantiles = dict(zip(("5%", "50%", "95%"), np.quantile(numbers, (0.05, 0.5, 0.95), axis=0), strict=True))
    found = {"mean": numbers.mean(axis=0), "sd": numbers.std(axis=0), **quantiles}
    if is_pose:
        quaternions = np.asarray(draws[..., 3:], float)
        mean = np.linalg.eigh(np.einsum("n...i,n...j->...ij", quaternions, quaternions)).eigenvectors[..., -1]
        angles = 2 * np.arccos(np.abs((quaternions * mean).sum(axis=-1)).clip(max=1))
        found["mean"] = np.concatenate([found["mean"], np.where(mean[..., :1] < 0, -mean, mean)], axis=-1)
        found["angle"] = np.sqrt((angles**2).mean(axis=0))
    return found
