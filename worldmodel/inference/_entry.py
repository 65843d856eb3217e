"""The `infer` entry point, and the protocol of its methods."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array

from ._posterior import Posterior
from ._problem import Problem
from ._progress import showing
from .smc._method import SMC


@runtime_checkable
class Method(Protocol):
    """A function or callable object that `infer` can use. It need only return `Posterior(draws)`."""

    def __call__(self, problem: Problem, key: Array, /) -> Posterior: ...


def infer(
    episode: Callable[..., Any],
    observed: Mapping[str, Any],
    method: Method | None = None,
    *,
    key: Array,
    args: Sequence[Any] = (),
    progress: bool | None = None,
) -> Posterior:
    """The posterior over an episode's other sites, given the values of some.

    Args:
        episode: Any NumPyro model.
        observed: Values by site name. For a site in a rollout, give its first rows: only that many steps are
            run. A NaN, or a masked entry of a NumPy masked array, was not observed.
        method: `SMC()`, which is the default, `NUTS()`, `SVI()`, `Laplace()`, `Grid()`, `Amortized()`, a
            `PosteriorNetwork`, or any other `Method`.
        key: The same key gives the same result.
        args: The episode's arguments, as for `simulate`.
        progress: Whether to show a progress bar. By default, only on a terminal and in a notebook.
    """
    method = checked_method(method)
    with showing(progress):
        return solve(Problem.of(episode, observed, args), method, key)


def checked_method(method: Method | None) -> Method:
    method = SMC() if method is None else method
    if isinstance(method, type):
        raise TypeError(f"method must be an instance: write {method.__name__}()")
    if not isinstance(method, Method):
        raise TypeError(
            "method must be SMC(), NUTS(), SVI(), Amortized(), a PosteriorNetwork or a function of a problem "
            f"and a key, not {method!r}"
        )
    return method


def solve(problem: Problem, method: Method, key: Array) -> Posterior:
    """Run a method, check what it returns, and issue its warnings."""
    posterior = method(problem, key)
    function = method.func if isinstance(method, partial) else method
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(posterior, Posterior):
        raise TypeError(f"the method {name} must return Posterior(draws), not a {type(posterior).__name__}")
    posterior = posterior._completed(problem, name)
    for warning in posterior.diagnostics["warnings"]:
        warnings.warn(warning, stacklevel=3)
    return posterior
