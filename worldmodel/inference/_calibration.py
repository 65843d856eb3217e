"""Simulation-based calibration: does a method's stated uncertainty hold on the model's own episodes?

Draw a truth from the prior, infer it from its observations, and note where it ranks among the posterior's draws.
If inference is right, ranks are uniform. Piled at the ends, they show a posterior that is too narrow or is biased.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from numpyro import handlers
from scipy.stats import kstest

from .._episode import simulate
from .._geometry.symmetry import Symmetry
from .._runtime import checks
from ..batching import unstack
from ._amortized import Amortized
from ._conditioning import check_names, condition
from ._entry import Method, checked_method, solve
from ._model import all_indices, model_of
from ._placements import symmetries_of
from ._posterior import InferenceError, numpy_generator
from ._problem import Problem
from ._progress import bar


@dataclass(frozen=True, repr=False)
class Calibration:
    """For each latent site, arrays whose first axis is the trial.

    A pose is compared by its position, and then by the angle and the rotation vector from the posterior's mean
    rotation, in radians and up to the symmetry of the body that is drawn there.

    Attributes:
        ranks: The share of the posterior that lies below the truth.
        errors: The posterior's median less the truth.
        widths: Of the central 90 % interval.
    """

    ranks: dict[str, np.ndarray]
    errors: dict[str, np.ndarray]
    widths: dict[str, np.ndarray]

    def coverage(self, level: float = 0.9) -> dict[str, float]:
        """How often each site's central intervals of this level held the truth."""
        checks.number("level", level, 0, 1)
        return {name: float((np.abs(ranks - 0.5) <= level / 2).mean()) for name, ranks in self.ranks.items()}

    def __repr__(self) -> str:
        lines = [f"{'':16}{'50% holds':>11}{'90% holds':>11}{'90% width':>11}{'error':>11}  ranks"]
        for name, ranks in self.ranks.items():
            columns = ranks.reshape(len(ranks), -1).T
            uniform = min(kstest(column, "uniform").pvalue for column in columns) > 0.01 / len(columns)
            lines.append(
                f"{name:16}{self.coverage(0.5)[name]:11.0%}{self.coverage(0.9)[name]:11.0%}"
                f"{np.median(self.widths[name]):11.3g}{np.median(np.abs(self.errors[name])):11.3g}"
                f"  {'look uniform' if uniform else 'are not uniform: do not trust this posterior'}"
            )
        return "\n".join(lines)


def calibrate(
    episode: Callable[..., Any],
    observe: Sequence[str],
    method: Method | None = None,
    *,
    trials: int = 100,
    steps: int | None = None,
    truth: Callable[..., Any] | None = None,
    key: Array,
    args: Sequence[Any] = (),
) -> Calibration:
    """Simulate episodes, infer each from the sites named in `observe`, and compare with what was drawn.

    Args:
        steps: Observe only this many steps of the rollout.
        truth: Simulate this episode instead, to see what a wrong model costs. It has the same sites and arguments.
    """
    observe = (observe,) if isinstance(observe, str) else observe
    method, (model, arrays) = checked_method(method), model_of(episode, args)
    check_names(model, dict.fromkeys(observe), "observe")
    truth_key, tie_key, key = jax.random.split(key, 3)
    whole = handlers.substitute(truth or episode, substitute_fn=all_indices)
    records = unstack(simulate(whole, jax.random.split(truth_key, checks.count("trials", trials)), args))
    rng, warned = numpy_generator(tie_key), []
    rows: list[dict[str, tuple[np.ndarray, ...]]] = []
    with bar("Calibrating") as report, warnings.catch_warnings(action="ignore", category=UserWarning):
        for record, trial_key in zip(records, jax.random.split(key, trials), strict=True):
            cut = {
                name: record[name][:steps] if name in model.looped else record[name]
                for name in sorted(model.sites.keys() & record)
            }
            problem = Problem(*condition(model, arrays, {name: cut[name] for name in observe}))
            try:
                posterior = solve(problem, method, trial_key)
            except InferenceError as error:  # leaving out the hard trials would flatter the method
                posterior = error.posterior
            if not rows:
                symmetries = symmetries_of(problem)
            if isinstance(method, Amortized):
                method = checked_method(posterior.network)
            warned += posterior.diagnostics["warnings"][:1]
            found = {name: (draws, cut[name]) for name, draws in posterior.draws.items() if name in cut}
            found |= {name: _about_mean(*found[name], symmetries[name]) for name in symmetries.keys() & found}
            rows.append({name: _compare(*pair, rng) for name, pair in found.items()})
            report(len(rows) / trials, f"trial {len(rows)} of {trials}")
    if warned:
        warnings.warn(f"{len(warned)} of {trials} trials warned. The first: {warned[0]}", stacklevel=2)
    return Calibration(
        *({name: np.array([row[name][part] for row in rows]) for name in rows[0]} for part in range(3))
    )


def _about_mean(
    draws: np.ndarray, truth: np.ndarray, symmetries: list[Symmetry]
) -> tuple[np.ndarray, np.ndarray]:
    """Poses with each rotation as its angle and rotation vector from the posterior's mean, up to symmetry."""
    poses = np.concatenate([draws, truth[None]], dtype=float).reshape(len(draws) + 1, -1, 7)
    for index in range(poses.shape[1]):
        symmetry, quaternions = symmetries[index % len(symmetries)], poses[:, index, 3:]
        vectors = symmetry.rotation_vectors(quaternions, symmetry.mean(quaternions[:-1]))
        poses[:, index, 3:] = np.column_stack([np.linalg.norm(vectors, axis=1), vectors])
    return poses[:-1].reshape(draws.shape), poses[-1].reshape(truth.shape)


def _compare(draws: np.ndarray, truth: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    draws, truth = np.asarray(draws, float), np.asarray(truth, float)
    # Ties are broken at random, so that a discrete site's ranks are uniform too.
    below = (draws < truth).sum(axis=0) + rng.random(truth.shape) * ((draws == truth).sum(axis=0) + 1)
    low, median, high = np.quantile(draws, (0.05, 0.5, 0.95), axis=0)
    return below / (len(draws) + 1), median - truth, high - low
