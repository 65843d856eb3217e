"""A model and its observations, checked against each other."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers

from .. import _checks as checks
from .._loop import Rollout
from ._model import Model, model_of
from ._scoring import Observation, Scorer
from ._sites import MAX_SITE_SIZE, Site

Observations = dict[str, Observation]


class Data(NamedTuple):
    """The arrays of a problem, which are traced."""

    arrays: list[Any]
    static: Observations
    series: Observations


@dataclass(frozen=True)
class Structure:
    """The part of a problem that compiled programs depend on.

    Attributes:
        static: The latents outside the rollout. If it is not taken apart, its latents are here too, whole.
        per_step: The latents in its step.
        whole: The episode runs in one piece, because something after its first rollout is observed.
        hidden: Some sites are drawn from a key.
    """

    model: Model
    static: tuple[Site, ...]
    per_step: tuple[Site, ...]
    whole: bool
    hidden: bool

    @property
    def derived(self) -> tuple[list[Site], list[Site]]:
        """The deterministic sites that a posterior holds: outside the step, and in it."""
        found = self.model.derived
        return (
            ([*found["whole"].values()], [])
            if self.whole
            else ([*found["before"].values()], [*found["step"].values()])
        )

    def start(
        self, data: Data, latents: Mapping[str, Array], key: Array | None, **options: Any
    ) -> tuple[Scorer, Rollout | None]:
        """Score the part of the episode that comes before its steps."""
        looped = {name: seen.value for name, seen in data.static.items() if name in self.model.looped}
        outside = {name: seen for name, seen in data.static.items() if name not in looped}
        scorer = Scorer(latents, outside, key, **options)
        with scorer.alone():
            if not self.whole:
                return scorer, self.model.start(data.arrays)
            given = {
                name: latents[name]
                for name in self.model.looped & set(latents) - set(options.get("redraw", ()))
            }
            with handlers.substitute(data=given), handlers.condition(data=looped):
                self.model.run(data.arrays)
        return scorer, None

    def step(
        self,
        rollout: Rollout,
        state: list[Array],
        t: Array,
        latents: Mapping[str, Array],
        row: Observations,
        key: Array | None,
        **options: Any,
    ) -> tuple[Scorer, list[Array]]:
        """Score step `t` from the state before it, and give the state after it."""
        scorer = Scorer(latents, row, None if key is None else jax.random.fold_in(key, t), **options)
        with scorer.alone():
            carry = rollout.step(self.model.with_state(rollout.carry, state), t)
        return scorer, self.model.state(carry)

    def steps(
        self,
        rollout: Rollout,
        data: Data,
        rows: int,
        latents: Mapping[str, Array],
        key: Array | None,
        keep: Callable[[Scorer], Any],
        **options: Any,
    ) -> tuple[list[Array], Any]:
        """Run the first steps. Gives the last state, and what `keep` takes from each step's scorer."""

        def step(state: list[Array], inputs: Any) -> tuple[list[Array], Any]:
            t, values, row = inputs
            scorer, state = self.step(rollout, state, t, values, row, key, **options)
            return state, keep(scorer)

        per_step = {name: value for name, value in latents.items() if name in self.model.within}
        return jax.lax.scan(step, self.model.state(rollout.carry), (jnp.arange(rows), per_step, data.series))

    def draw(
        self, data: Data, rows: int, key: Array, keep: Callable[[Scorer], dict[str, Any]]
    ) -> dict[str, Any]:
        """Draw the latents from their prior, over the first steps. Gives what `keep` takes from each scorer."""
        blank = {site.name: jnp.zeros(site.shape, site.dtype) for site in self.static}
        blank |= {site.name: jnp.zeros((rows, *site.shape), site.dtype) for site in self.per_step}
        redraw = dict.fromkeys(blank, True)
        scorer, rollout = self.start(data, blank, key, redraw=redraw)
        if rollout is None or not rows:
            return keep(scorer)
        return keep(scorer) | self.steps(rollout, data, rows, blank, key, keep, redraw=redraw)[1]

    def program(self, *name: Any, build: Callable[[], Any]) -> Any:
        """What `build` gives, made once for this structure and name."""
        if (self, name) not in self.model.programs:
            self.model.programs[self, name] = build()
        return self.model.programs[self, name]


def condition(
    episode: Callable[..., Any], observed: Mapping[str, Any], args: Sequence[Any]
) -> tuple[Structure, Data, int]:
    """The parts of a `Problem`. The last is the number of steps observed."""
    model, arrays = model_of(episode, args)
    check_names(model, observed)
    structure = structure_of(model, observed)
    within = {} if structure.whole else model.within
    static = {name: observation(model, name, value) for name, value in observed.items() if name not in within}
    series = {name: observation(model, name, value) for name, value in observed.items() if name in within}
    for name, seen in static.items():
        if name in model.looped and seen.seen is not None:
            raise ValueError(f"{name!r} can have gaps only if nothing after the first rollout is observed")
    scores_itself = not structure.whole and model.self_observed["step"]
    rows = max(
        (len(seen.value) for seen in series.values()), default=model.steps or 0 if scores_itself else 0
    )
    return structure, Data(arrays, static, {name: _padded(seen, rows) for name, seen in series.items()}), rows


def structure_of(model: Model, observed: Iterable[str]) -> Structure:
    observed = set(observed)
    later = observed - set(model.before) - set(model.within)
    whole = model.steps is None or bool(later) or model.self_observed["after"]
    static, per_step = (
        [site for site in sites.values() if site.name not in observed]
        for sites in ((model.sites, {}) if whole else (model.before, model.within))
    )

    def is_kept(site: Site) -> bool:
        return site.name not in model.looped or model.within.get(site.name, site).size <= MAX_SITE_SIZE

    hidden = not all(map(is_kept, static + per_step))
    return Structure(model, tuple(filter(is_kept, static)), tuple(filter(is_kept, per_step)), whole, hidden)


def check_names(model: Model, values: Mapping[str, Any], argument: str = "observed") -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict of values by site name, not {type(values).__name__}")
    for name in values:
        if name in model.sites:
            continue
        if name in model.names:
            raise ValueError(
                f"{argument} names {name!r}, which is not left to chance: it is deterministic or already "
                "observed. Only a numpyro.sample site, with noise of its own, can be given a value."
            )
        raise ValueError(
            f"{argument} names {name!r}, which is not a site. {checks.choices(name, model.sites)}"
        )


def observation(model: Model, name: str, given: Any, *, one_row: bool = False) -> Observation:
    """A user's value for a site, with its gaps marked."""
    site = model.within[name] if one_row else model.sites[name]
    try:
        numbers = np.ma.filled(np.ma.masked_array(given, dtype=float), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the value observed for {name!r} is not an array of numbers") from error
    if name in model.looped and not one_row:
        if numbers.shape[1:] != site.shape[1:] or not numbers.ndim or not 0 < len(numbers) <= site.shape[0]:
            raise ValueError(
                f"{name!r} has shape {numbers.shape}, "
                f"but the episode gives 1 to {site.shape[0]} rows of shape {site.shape[1:]}"
            )
    elif numbers.shape != site.shape:
        raise ValueError(f"{name!r} has shape {numbers.shape}, but in the episode it has shape {site.shape}")
    if np.isinf(numbers).any():
        raise ValueError(f"{name!r} holds infinite values: use NaN for what was not observed")
    seen = ~np.isnan(numbers)
    value = np.where(seen, numbers, 0)
    if site.kind == "discrete" and (value % 1).any():
        raise ValueError(f"{name!r} is discrete, but its observed values are not whole numbers")
    if name in model.doubts and (doubt := model.doubts[name](value)):
        warnings.warn(f"in what is observed for {name!r}, {doubt}", stacklevel=2)
    if seen.size and not seen.any() and not one_row:
        warnings.warn(f"all that is observed for {name!r} is NaN or masked, so it says nothing", stacklevel=2)
    return Observation(value.astype(site.dtype), None if seen.all() else seen)


def with_nan(observations: Observations) -> dict[str, Any]:
    """Observations as a user gives them, with NaN in the gaps."""
    return {
        name: value if seen is None else jnp.where(seen, value, jnp.nan)
        for name, (value, seen) in observations.items()
    }


def _padded(series: Observation, rows: int) -> Observation:
    if len(series.value) == rows:
        return series
    padding = [(0, rows - len(series.value))] + [(0, 0)] * (series.value.ndim - 1)
    seen = np.ones(series.value.shape, bool) if series.seen is None else series.seen
    return Observation(np.pad(series.value, padding), np.pad(seen, padding))
