"""The one verb."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from jaxtyping import Array

from ._posterior import Posterior
from ._problem import Problem
from .smc import SMC


@runtime_checkable
class Method(Protocol):
    def __call__(self, problem: Problem, key: Array, /) -> Posterior: ...


def infer(
    episode: Callable[..., Any],
    observed: Mapping[str, Any],
    method: Method | None = None,
    *,
    key: Array,
    args: Sequence[Any] = (),
) -> Posterior:
    """The posterior over an episode's other sites, given the values of some.

    Args:
        episode: Any NumPyro model.
        observed: Values by site name. For a site in a rollout, give its first rows: only that many steps are
            run. A NaN, or a masked entry of a NumPy masked array, was not observed.
        method: `SMC()`, which is the default, `NUTS()`, `SVI()`, `Amortized()` or a `PosteriorNetwork`.
        key: The same key gives the same result.
        args: The episode's arguments, as for `simulate`.
    """
    method = SMC() if method is None else method
    if isinstance(method, type):
        raise TypeError(f"method must be an instance: write {method.__name__}()")
    if not isinstance(method, Method):
        raise TypeError(
            f"method must be SMC(), NUTS(), SVI(), Amortized() or a PosteriorNetwork, not {method!r}"
        )
    posterior = method(Problem.of(episode, observed, args), key)
    for warning in posterior.diagnostics["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return posterior
