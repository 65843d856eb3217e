"""The Laplace approximation: a normal distribution at the posterior's mode, in unconstrained coordinates.

The mode is found by Levenberg–Marquardt from the prior's median. With g the gradient of the negative log density and H
its Gauss–Newton matrix, both in units of the prior's deviations, a step is

    δ = -(H + λI)⁻¹ g,

and the covariance is H⁻¹ at the end. Each step is followed by a few more with the same Jacobian, which cost one run
each, and bring it back to the floor of a curved valley. A rollout is first fitted on its first quarter, where a poor
guess has not yet drifted a whole swing away.

If the model is wrong, the errors within a recording are correlated, and H overstates what is known. With sᵢ the
gradient from recording i, the sandwich estimate of that overstatement is

    k = tr(H⁻¹ Σ sᵢ sᵢᵀ) / tr(H⁻¹ H_likelihood),

and `robust` raises the likelihood to the power 1 / k. See Ribatet, Cooley and Davison (2012), "Bayesian inference from
composite likelihoods, with an application to spatial extremes".
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Array
from scipy.linalg import cho_solve, solve_triangular

from .._runtime import checks
from ._least_squares import LeastSquares, Point
from ._posterior import Posterior, numpy_generator
from ._problem import Problem
from ._progress import bar

MAX_COORDINATES = 5000
PRIOR_DRAWS = 1024
LONGEST_STEP = 1.5  # of any coordinate, in the prior's deviations
CORRECTIONS = 3  # further steps with the same Jacobian
TRIES = 5  # of ever more damped steps, before the search ends
ROUGH_GAIN, FINAL_GAIN = 3.0, 0.1  # in log density: a smaller one ends the first fit, and the last
CHECKED_DRAWS = 8


@dataclass(frozen=True)
class Laplace:
    """A normal distribution at the posterior's mode, which Gauss–Newton finds in tens of runs for each latent.

    It suits long recordings and sharp posteriors with one mode. What is observed should be `Normal`, `StudentT` or
    `Cauchy`, and then the simulation needs no gradient.

    Attributes:
        samples: How many draws to give. The first is the mode and the rest are mirrored pairs, so that with an odd
            number each latent's median is its mode.
        iterations: The most Jacobians to take.
        difference: The step of its central differences, in the prior's deviations. A large one, such as 0.3, smooths
            over contacts. By default it is as small as the precision allows.
        robust: Widen the posterior if the members of a plate disagree by more than the model allows.
    """

    samples: int = 1025
    _: KW_ONLY
    iterations: int = 40
    difference: float | None = None
    robust: bool = False

    def __post_init__(self) -> None:
        checks.count("samples", self.samples)
        checks.count("iterations", self.iterations)
        if self.difference is not None:
            checks.positive("difference", self.difference)

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        _check(problem)
        prior_key, draw_key = jax.random.split(key)
        with bar("Laplace") as report, np.errstate(all="ignore"):
            whole = LeastSquares(problem, problem.steps)
            draws = whole.prior_draws(jax.random.split(prior_key, PRIOR_DRAWS))
            low, free, high = np.quantile(draws, (0.16, 0.5, 0.84), axis=0)
            stages = [(whole, FINAL_GAIN, self.iterations)]
            if problem.steps >= 8 and not problem._structure.per_step:
                stages.insert(
                    0, (LeastSquares(problem, problem.steps // 4), ROUGH_GAIN, self.iterations // 2)
                )

            done = 0
            for squares, enough, most in stages:
                search, gain = _Search(self, squares, free, (high - low) / 2), np.inf
                while gain > enough and done < most:
                    gain, done = search.iterate(), done + 1
                    report(done / self.iterations, f"iteration {done}, which gained {gain:.3g}")
                free = search.point.free
            return search.posterior(problem, numpy_generator(draw_key), done)


class _Search:
    """The best point so far, and the quadratic model of the cost at the last point that was linearised."""

    def __init__(self, method: Laplace, squares: LeastSquares, free: np.ndarray, unit: np.ndarray) -> None:
        self._method, self._squares, self._unit = method, squares, unit
        self._damping, self._power = 1.0, 1.0
        self.point, again = (squares.points(free[None], seed)[0] for seed in (0, 1))
        if self.point.cost(1) == np.inf:
            raise ValueError(
                "Laplace starts from the prior's median, but there the observations are impossible or the "
                "simulation gives NaN. Centre the priors on values that work, or use SMC."
            )
        if again.cost(1) != self.point.cost(1):
            raise ValueError(
                "the density depends on a gap in an observation, or on noise that is not among the latents. "
                "Laplace cannot integrate that out: use SMC."
            )

    def iterate(self) -> float:
        """Linearise and take a step. Gives how much the cost fell."""
        self._linearize()
        start = self.point.cost(self._power)
        for _ in range(TRIES):
            while (root := self._root(self._damping)) is None or (
                abs(self._step(root, self.point)).max() > LONGEST_STEP
            ):
                self._damping = 2 * self._damping + 0.1
            trial, cost = self.point, np.inf
            for _ in range(1 + CORRECTIONS):
                step = self._step(root, trial).clip(-LONGEST_STEP, LONGEST_STEP)
                (further,) = self._squares.points((trial.free + self._unit * step)[None])
                if not further.cost(self._power) < cost:
                    break
                trial, cost = further, further.cost(self._power)
            if cost < start:
                self.point, self._damping = trial, self._damping / 8
                return start - cost
            self._damping = 8 * self._damping + 1
        return 0.0

    def posterior(self, problem: Problem, rng: np.random.Generator, iterations: int) -> Posterior:
        mode, count, size = self.point, self._method.samples, len(self._unit)
        if (root := self._root(0)) is None:
            raise ValueError("Laplace found no peak of the density: it is flat or a saddle there. Use SMC.")
        noise = rng.normal(size=(size, max(count // 2, CHECKED_DRAWS)))
        offsets = solve_triangular(root.T, noise / np.sqrt(np.mean(noise**2, axis=1, keepdims=True))).T
        mirrored = np.stack([offsets, -offsets], axis=1).reshape(-1, size)
        free = mode.free + self._unit * np.vstack([np.zeros(size), mirrored])

        warnings = []
        if (left := -self._gradient(mode) @ self._step(root, mode) / 2) > 5 + len(self._squares.shared) / 2:
            warnings.append(
                f"Laplace stopped about {left:.0f} below the peak of the log density, after {iterations} iterations. "
                "Allow more iterations or, if the density is rough, give a larger difference or use SMC."
            )
        numbers = mode.residuals.weight.sum()
        spread = np.sum(mode.residuals.weight * mode.residuals.spread) / numbers
        if spread > 1.2 + 5 * np.sqrt(2 / numbers):
            warnings.append(
                f"The model does not explain the data: its squared errors are {spread:.3g} times what its noise allows."
            )
        costs = [point.cost(self._power) for point in self._squares.points(free[1::2][:CHECKED_DRAWS])]
        if np.median(costs) - mode.cost(self._power) > size + 10:  # a normal distribution gives size / 2
            warnings.append(
                "The posterior is curved, so Laplace's draws fit the data worse than its mode does. Predict from "
                "the mode, which is each latent's median, and take the intervals as rough."
            )
        log_volume = size / 2 * np.log(2 * np.pi) + np.log(self._unit / np.diag(root)).sum()
        diagnostics: dict[str, Any] = {"method": "Laplace", "iterations": iterations, "warnings": warnings}
        if self._method.robust:
            diagnostics["redundancy"] = 1 / self._power
        log_evidence = mode.log_joint + log_volume if self._power == 1 else None
        return Posterior._of(problem, self._squares.values(free[:count]), log_evidence, diagnostics)

    def _linearize(self) -> None:
        squares, at, unit = self._squares, self._squares.directions, self._unit
        is_precise = self._method.difference is None and squares.dtype == np.float64
        difference = self._method.difference or (1e-6 if is_precise else 1e-2)
        self._jacobian = squares.jacobian(self.point, difference * unit, central=not is_precise)
        self._origin = self.point.free
        self._other_gradient, self._other_hessian = squares.other_derivatives(self._origin)
        if not np.isfinite(self._other_hessian).all():
            raise ValueError("Laplace needs the priors' second derivatives, and they are not finite: use SMC")
        curvatures = self._jacobian.curvatures(self.point.residuals)
        self._curvature = np.zeros_like(self._other_hessian)
        np.add.at(self._curvature, (at[:, :, None], at[:, None, :]), curvatures)
        if self._method.robust and len(at) > 1 and (root := self._root(0)) is not None:
            self._power = min(1.0, self._power / self._overstatement(root, curvatures))

    def _overstatement(self, root: np.ndarray, curvatures: np.ndarray) -> float:
        """k, for the latents that the members share, with each member's gradient as it would be after a full step."""
        at, shared, unit = self._squares.directions, self._squares.shared, self._unit
        step = unit * self._step(root, self.point)
        scores = self._jacobian.gradients(self.point.residuals) + np.einsum(
            "mij,mj->mi", curvatures, step[at]
        )
        scores = self._power * scores[:, : len(shared)]
        columns = unit[:, None] * cho_solve((root, True), np.diag(unit)[:, shared])  # of the covariance
        fitted = len(shared) - np.sum(columns * self._other_hessian[:, shared])
        found = len(at) * np.sum(columns[shared] * np.cov(scores.T))
        return float(found / fitted) if found > 0 and fitted > 0 else 1.0

    def _gradient(self, point: Point) -> np.ndarray:
        gradient = self._other_gradient + self._other_hessian @ (point.free - self._origin)
        np.add.at(gradient, self._squares.directions, self._power * self._jacobian.gradients(point.residuals))
        return self._unit * gradient

    def _root(self, damping: float) -> np.ndarray | None:
        """Cholesky's factor of H + λI, or None if that is not positive definite."""
        hessian = np.outer(self._unit, self._unit) * (self._power * self._curvature + self._other_hessian)
        try:
            return np.linalg.cholesky(hessian + damping * np.eye(len(hessian)))
        except np.linalg.LinAlgError:
            return None

    def _step(self, root: np.ndarray, point: Point) -> np.ndarray:
        return -cho_solve((root, True), self._gradient(point))


def _check(problem: Problem) -> None:
    if not problem._latents:
        raise ValueError("every site is observed, so there is nothing to infer")
    for site in problem._latents:
        if site.kind in ("discrete", "pose", "circular", "sphere"):
            raise ValueError(
                f"Laplace starts from each latent's median, and the {site.kind} site {site.name!r} has none to move "
                "from in small steps. Use SMC or, for a direction or a pose, sample an offset from a guess."
            )
    if (size := sum(site.size for site in problem._latents)) > MAX_COORDINATES:
        raise ValueError(
            f"Laplace takes up to {MAX_COORDINATES:,} latent numbers, and this episode has {size:,}"
        )
