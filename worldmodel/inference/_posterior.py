"""The result of every method."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jaxtyping import Array

from .._geometry.symmetry import Symmetry
from .._runtime import checks
from .._runtime.array_files import read_arrays, write_arrays
from .._runtime.notebook import MOST_ROWS, table
from ._arviz import to_arviz
from ._placements import Label, placements_of
from ._problem import Problem
from ._scoring import Observation

if TYPE_CHECKING:
    from ._amortized import PosteriorNetwork

COLUMNS = ("", "mean", "sd", "5%", "95%")


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Equally weighted draws of the latent sites, and what the method knows of their quality.

    A method of your own need only give `draws`, as NumPy or JAX arrays. `infer` fills in the rest.

    Attributes:
        draws: By site, with the draw as the first axis. A site in a rollout has a row for each observed step.
            From `SMC`, `NUTS` and `SVI`, they include the deterministic sites of up to 255 numbers.
        log_evidence: An estimate of the log density of the observations, from `SMC` and `SVI`.
        diagnostics: Figures that depend on the method, and `"warnings"`, which says in words what is wrong.
        steps: How many steps were observed.
        network: The network that `Amortized` trained.
    """

    draws: dict[str, np.ndarray]
    log_evidence: float | None = None
    diagnostics: dict[str, Any] = field(default_factory=dict)
    steps: int = 0
    _: KW_ONLY
    network: "PosteriorNetwork | None" = None
    _poses: tuple[str, ...] = ()
    _circular: tuple[str, ...] = ()
    _symmetries: Mapping[str, Sequence[Symmetry]] = field(default_factory=dict)  # for each pose in a site
    _labels: Mapping[str, Label] = field(default_factory=dict)
    _looped: tuple[str, ...] = ()  # the sites that have a row for each step
    _observed: Mapping[str, Observation] = field(default_factory=dict)  # what a forecast needs
    _series: Mapping[str, Observation] = field(default_factory=dict)  # the observed steps, which it may not
    _problem: Problem | None = None  # if its episode has a scene to show. It is neither saved nor pickled.
    _state: list[np.ndarray] | None = None  # for each draw, after the last observed step
    _sampler: Callable[[Array, int], dict[str, np.ndarray]] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "draws", _checked_draws(self.draws))
        if self.log_evidence is not None:
            if np.ndim(self.log_evidence) or np.asarray(self.log_evidence).dtype.kind not in "iuf":
                raise TypeError(f"log_evidence must be one number or None, not {self.log_evidence!r}")
            object.__setattr__(self, "log_evidence", float(self.log_evidence))
        if not isinstance(self.diagnostics, Mapping):
            raise TypeError(f"diagnostics must be a dict, not {type(self.diagnostics).__name__}")
        warnings = self.diagnostics.get("warnings", [])
        if not isinstance(warnings, list | tuple) or not all(isinstance(text, str) for text in warnings):
            raise TypeError(f"diagnostics['warnings'] must be a list of strings, not {warnings!r}")
        object.__setattr__(self, "diagnostics", {**self.diagnostics, "warnings": list(warnings)})

    @classmethod
    def _of(
        cls,
        problem: Problem,
        draws: dict[str, np.ndarray],
        log_evidence: float | None,
        diagnostics: dict[str, Any],
        **more: Any,
    ) -> Self:
        return cls(draws, log_evidence, diagnostics, **more)._attached(problem)

    def _attached(self, problem: Problem) -> Self:
        """This posterior, with the facts about the problem that summaries, forecasts and views need."""
        poses, circular = (
            tuple(site.name for site in problem._latents if site.kind == kind)
            for kind in ("pose", "circular")
        )
        data, model, placements = problem._data, problem._structure.model, placements_of(problem)
        # A filter's series is a buffer. It can have rows to spare, or with a lag have lost the first ones.
        is_whole = all(len(seen.value) >= problem.steps for seen in data.series.values())
        series = jax.tree.map(lambda rows: rows[: problem.steps], data.series) if is_whole else {}
        replays = self._state is None  # a forecast that starts from the last state does not need the steps
        return replace(
            self,
            steps=problem.steps,
            _poses=poses,
            _circular=circular,
            _symmetries=self._symmetries or placements.symmetries,
            _labels=placements.labels,
            _looped=tuple(sorted(model.looped | model.derived["step"].keys())),
            _observed=data.static | (series if replays else {}),
            _series={} if replays else series,
            _problem=problem if placements.has_scene and is_whole else None,
        )

    def _completed(self, problem: Problem, method: str) -> Self:
        """What a method returned, checked against its problem and with whatever it left out."""
        if self.steps not in (0, problem.steps):
            raise ValueError(
                f"{method} gave a posterior of {self.steps} steps, but {problem.steps} were observed"
            )
        latents, draws = {site.name: site for site in problem._latents}, dict(self.draws)
        warnings = list(self.diagnostics["warnings"])
        for name in sorted(draws.keys() - problem._structure.model.names):
            raise ValueError(f"{method} drew {name!r}, which is not a site. {checks.choices(name, latents)}")
        for name in sorted(draws.keys() & latents.keys()):
            if draws[name].shape[1:] != latents[name].shape:
                raise ValueError(
                    f"{method} gave draws of {name!r} with shape {draws[name].shape}, "
                    f"but {self._count} draws have shape {(self._count, *latents[name].shape)}"
                )
            if not np.isfinite(draws[name]).all():
                warnings.append(f"Some draws of {name!r} are not finite.")
            elif latents[name].kind == "discrete":
                draws[name] = draws[name].astype(latents[name].dtype)
        diagnostics = {"method": method, **self.diagnostics, "warnings": warnings}
        return replace(self, draws=draws, diagnostics=diagnostics)._attached(problem)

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
        square angle from that rotation, in radians. Both are up to the symmetry of the body drawn there.

        For an angle with a circular support, `"mean"` is the circular mean, and the others are of the draws within
        π of it. So an interval that crosses ±π has one end beyond it.
        """
        return {name: self._summary(name) for name in self.draws}

    def _summary(self, name: str) -> dict[str, np.ndarray]:
        draws = np.asarray(self.draws[name], float)
        if name in self._poses:
            return _pose_summary(draws, self._symmetries.get(name, [Symmetry()]))
        return _circular_summary(draws) if name in self._circular else _summary(draws)

    def to_arviz(self) -> Any:
        """The draws and the observed values, as an `InferenceData` for ArviZ 0.x or a `DataTree` for ArviZ 1.

        Each of NUTS's chains, or of SMC's islands, is a chain. Steps, bodies and axes are named dimensions.
        Angles and rotations are given in the form nearest to their mean, as `summary` takes them.
        """
        return to_arviz(self)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write an HDF5 file. A `network` is not part of it, and has a `save` of its own."""
        fields = (
            "log_evidence",
            "diagnostics",
            "steps",
            "_poses",
            "_circular",
            "_symmetries",
            "_labels",
            "_looped",
        )
        notes = {name.lstrip("_"): getattr(self, name) for name in fields}
        observed, series = (
            {name: tuple(seen) for name, seen in each.items()} for each in (self._observed, self._series)
        )
        arrays = {"draws": self.draws, "observed": observed, "series": series, "state": self._state}
        write_arrays(Path(path), "posterior", notes, arrays, overwrite)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open what `save` wrote. It runs no code from the file."""
        with read_arrays(Path(path), "posterior") as (notes, arrays):
            return cls(
                arrays["draws"],
                *(notes[name] for name in ("log_evidence", "diagnostics", "steps")),
                _poses=tuple(notes["poses"]),
                _circular=tuple(notes.get("circular", ())),
                _symmetries={
                    name: [Symmetry(tuple(map(tuple, turns)), spins) for turns, spins in each]
                    for name, each in notes.get("symmetries", {}).items()
                },
                _labels={
                    name: Label(field, tuple(bodies))
                    for name, (field, bodies) in notes.get("labels", {}).items()
                },
                _looped=tuple(notes.get("looped", ())),
                _series={name: Observation(*seen) for name, seen in arrays.get("series", {}).items()},
                _observed={name: Observation(*seen) for name, seen in arrays["observed"].items()},
                _state=arrays["state"],
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_problem": None}

    def __repr__(self) -> str:
        rows = [COLUMNS, *self._rows()]
        first, *widths = (max(map(len, column)) + 1 for column in zip(*rows[:MOST_ROWS], strict=True))
        lines = [
            name.ljust(max(first, 24)) + "".join(map(str.rjust, cells, np.maximum(widths, 11))).rstrip()
            for name, *cells in rows
        ]
        if len(lines) > MOST_ROWS:
            lines[MOST_ROWS:] = [f"and {len(lines) - MOST_ROWS} more: see summary()"]
        return "\n".join([self._title, *lines, *self.diagnostics["warnings"]])

    def _repr_html_(self) -> str:
        return table(self._title, COLUMNS, self._rows(), self.diagnostics["warnings"])

    def _rows(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for name, found in self.summary().items():
            for index in np.ndindex(found["sd"].shape):
                cells = (f"{found[column][index]:.4g}" for column in COLUMNS[1:])
                rows.append((f"{name}{list(index) if index else ''}", *cells))
                if "angle" in found and index[-1] == 2:  # a pose's rotation follows its position
                    pose = index[:-1]
                    mean = " ".join(f"{part:z.3f}" for part in found["mean"][pose][3:])
                    spread = f"{np.degrees(found['angle'][pose]):.3g}°"
                    rows.append((f"{name}[{', '.join([*map(str, pose), '3:'])}]", mean, spread, "", ""))
        return rows

    @property
    def _title(self) -> str:
        source = f" from {self.diagnostics['method']}" if "method" in self.diagnostics else ""
        return f"Posterior{source}, {self._count} draws"

    @property
    def _observations(self) -> dict[str, np.ndarray]:
        """All that was observed, with NaN in the gaps."""
        return {
            name: np.array(value) if seen is None else np.where(seen, value, np.nan)
            for name, (value, seen) in {**self._observed, **self._series}.items()
        }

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
    """A NumPy generator seeded by a JAX key, for random choices on the host."""
    if not isinstance(key, jax.Array | np.ndarray) or jax.random.key_data(key).ndim != 1:
        raise TypeError(f"key must be one PRNG key, such as jax.random.key(0), not {key!r}")
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _checked_draws(given: Any) -> dict[str, np.ndarray]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(f"draws must be a dict of arrays by site name, not {given!r:.60}")
    draws = {name: np.asarray(value) for name, value in given.items()}
    for name, value in draws.items():
        if value.dtype.kind in "OSU":
            raise TypeError(f"the draws of {name!r} are not an array of numbers")
        if not value.ndim or not len(value):
            raise ValueError(f"the draws of {name!r} have shape {value.shape}, but need a row for each draw")
    if len(set((counts := {name: len(value) for name, value in draws.items()}).values())) > 1:
        raise ValueError(f"every site needs the same number of draws, as its first axis, not {counts}")
    return draws


def _summary(draws: np.ndarray) -> dict[str, np.ndarray]:
    quantiles = dict(zip(("5%", "50%", "95%"), np.quantile(draws, (0.05, 0.5, 0.95), axis=0), strict=True))
    return {"mean": draws.mean(axis=0), "sd": draws.std(axis=0), **quantiles}


def _circular_summary(angles: np.ndarray) -> dict[str, np.ndarray]:
    mean = np.angle(np.exp(1j * angles).mean(axis=0))
    return _summary(mean + np.angle(np.exp(1j * (angles - mean)))) | {"mean": mean}


def _pose_summary(poses: np.ndarray, symmetries: Sequence[Symmetry]) -> dict[str, np.ndarray]:
    found, quaternions = _summary(poses[..., :3]), poses[..., 3:].reshape(len(poses), -1, 4)
    means, angles = np.full(quaternions.shape[1:], np.nan), np.full(quaternions.shape[1], np.nan)
    for index in np.flatnonzero(np.isfinite(quaternions).all(axis=(0, 2))).tolist():
        symmetry, draws = symmetries[index % len(symmetries)], quaternions[:, index]
        means[index] = symmetry.mean(draws)
        angles[index] = np.sqrt((symmetry.rotation_vectors(draws, means[index]) ** 2).sum(axis=1).mean())
    found["mean"] = np.concatenate([found["mean"], means.reshape(*poses.shape[1:-1], 4)], axis=-1)
    return found | {"angle": angles.reshape(poses.shape[1:-1])}
