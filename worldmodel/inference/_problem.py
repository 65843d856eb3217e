"""What a method is given: an episode and its observations."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax

from ._conditioning import Data, Structure, condition
from ._sites import Site


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Problem:
    """What a method solves. `steps` is the number of steps observed."""

    _structure: Structure = field(metadata={"static": True})
    _data: Data
    steps: int = field(metadata={"static": True})

    @classmethod
    def of(cls, episode: Callable[..., Any], observed: Mapping[str, Any], args: Sequence[Any] = ()) -> Self:
        return cls(*condition(episode, observed, args))

    @property
    def _latents(self) -> list[Site]:
        """Every latent, with a time axis if it is in the step."""
        return [
            *self._structure.static,
            *(site.over(self.steps) for site in self._structure.per_step if self.steps),
        ]
