"""A model and its observations, checked against each other."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._episode.loop import Rollout, loop
from .._episode.rows import without_handlers
from .._runtime import checks
from ._model import Model, Value
from ._probes import keyed, used_where_masked
from ._scoring import PRNG_KEY, Observation, Scorer, padded
from ._sites import Site

Observations = dict[str, Observation]


class Data(NamedTuple):
    """The arrays of a problem, which are traced. SMC adds `guides`, by site, with rows as in `series` for a step's."""

    arrays: list[Any]
    static: Observations
    series: Observations
    guides: Any = None


@dataclass(frozen=True)
class Structure:
    """The part of a problem that compiled programs depend on.

    Attributes:
        static: The latents outside the rollout. If the episode is not split, this holds all of them.
        per_step: The latents in its step.
        whole: The episode runs in one piece, because something after its first rollout is observed.
        hidden: The density may depend on the key, even with no gaps in the observations.
        points: The `Delta` sites that are not observed, which are deterministic.
        flat: The latents that have a flat prior where an array masks them.
    """

    model: Model
    static: tuple[Site, ...]
    per_step: tuple[Site, ...]
    whole: bool
    hidden: bool
    points: tuple[str, ...] = ()
    flat: tuple[str, ...] = ()

    @property
    def derived(self) -> tuple[list[Site], list[Site]]:
        """The deterministic sites that a posterior holds: outside the step, and in it."""
        model = self.model

        def found(part: str, sites: Mapping[str, Site]) -> list[Site]:
            points = [replace(site, kind="derived") for name, site in sites.items() if name in self.points]
            return [*model.derived[part].values(), *(site for site in points if site.size <= model.max_size)]

        if self.whole:
            return found("whole", model.sites), []
        return found("before", model.before), found("step", model.within)

    def start(
        self, data: Data, latents: Mapping[str, Array], key: Array | None, **options: Any
    ) -> tuple[Scorer, Rollout | None]:
        """Score the part of the episode that comes before its steps."""
        if not self.whole:
            latents = {name: value for name, value in latents.items() if name not in self.model.within}
        scorer = Scorer(latents, data.static, key, flat=self.flat, **options)
        with scorer.alone():
            if not self.whole:
                return scorer, self.model.start(data.arrays)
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
        key = None if key is None else jax.random.fold_in(key, t)
        scorer = Scorer(latents, row, key, flat=self.flat, **options)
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

        def step(state: list[Array], t: Array, values: Any, row: Observations) -> tuple[list[Array], Any]:
            scorer, state = self.step(rollout, state, t, values, row, key, **options)
            return state, keep(scorer)

        per_step = {name: value for name, value in latents.items() if name in self.model.within}
        with without_handlers():
            return loop(step, self.model.state(rollout.carry), rows, per_step, data.series)[:2]

    def blank(self, rows: int) -> dict[str, Array]:
        """Zeros for each latent."""
        sites = *self.static, *(site.over(rows) for site in self.per_step)
        return {site.name: jnp.zeros(site.shape, site.dtype) for site in sites}

    def draw(
        self, data: Data, rows: int, key: Array, keep: Callable[[Scorer], dict[str, Any]], **options: Any
    ) -> dict[str, Any]:
        """Draw the latents from their prior, over the first steps. Gives what `keep` takes from each scorer."""
        blank = self.blank(rows)
        options["redraw"] = dict.fromkeys(blank, True)
        scorer, rollout = self.start(data, blank, key, **options)
        if rollout is None or not rows:
            return keep(scorer)
        return keep(scorer) | self.steps(rollout, data, rows, blank, key, keep, **options)[1]

    def cached(self, *name: Hashable, build: Callable[[], Value]) -> Value:
        """`Model.cached`, for this choice of observed sites."""
        choice = self.static, self.per_step, self.whole, self.hidden, self.points, self.flat
        return self.model.cached((choice, *name), build)


def condition(model: Model, arrays: list[Any], observed: Mapping[str, Any]) -> tuple[Structure, Data, int]:
    """The parts of a `Problem`. The last is the number of steps observed."""
    check_names(model, observed)
    structure = structure_of(model, observed)
    within = {} if structure.whole else model.within
    static = {name: observation(model, name, value) for name, value in observed.items() if name not in within}
    series = {name: observation(model, name, value) for name, value in observed.items() if name in within}
    scores_itself = not structure.whole and model.self_observed["step"]
    rows = max(
        (len(seen.value) for seen in series.values()), default=model.steps or 0 if scores_itself else 0
    )
    data = Data(arrays, static, {name: padded(seen, rows) for name, seen in series.items()})
    return replace(structure, flat=used_where_masked(structure, data, rows)), data, rows


def structure_of(model: Model, observed: Iterable[str]) -> Structure:
    observed = set(observed)
    later = observed - set(model.before) - set(model.within)
    whole = model.steps is None or bool(later) or model.self_observed["after"]
    static, per_step = (
        [site for site in sites.values() if site.name not in observed]
        for sites in ((model.sites, {}) if whole else (model.before, model.within))
    )
    points = tuple(site.name for site in static + per_step if model.traits[site.name].is_point)
    images = [
        site.name
        for site in static + per_step
        if site.name in model.looped and model.within.get(site.name, site).size > model.max_size
    ]
    kept, kept_per_step = (
        tuple(site for site in sites if site.name not in (*points, *images)) for sites in (static, per_step)
    )
    structure = Structure(model, kept, kept_per_step, whole, False, points)
    asks_key = model.asks_key["whole"] if whole else model.asks_key["before"] or model.asks_key["step"]
    if not images and not asks_key:
        return structure

    def is_hidden() -> bool:
        def like(sites: Iterable[Site]) -> Observations:
            shapes = {site.name: jax.ShapeDtypeStruct(site.shape, site.dtype) for site in sites}
            return {name: Observation(shape) for name, shape in shapes.items() if name in observed}

        series = like(() if whole else (site.over(2) for site in model.within.values()))
        outside = like((model.sites if whole else model.before).values())
        return bool(keyed(structure, Data(list(model.array_types), outside, series), 2, [*images, PRNG_KEY]))

    return replace(structure, hidden=structure.cached("hidden", frozenset(observed), build=is_hidden))


def check_names(model: Model, values: Mapping[str, Any], argument: str = "observed") -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f"{argument} must be a dict of values by site name, not {type(values).__name__}")
    for name in values:
        if name in model.sites:
            continue
        if name in model.names:
            raise ValueError(
                f"{argument} names {name!r}, which is not random: it is deterministic or already "
                "observed. Only a numpyro.sample site, with noise of its own, can be given a value."
            )
        raise ValueError(
            f"{argument} names {name!r}, which is not a site. {checks.choices(name, model.sites)}"
        )


def observation(model: Model, name: str, given: Any, *, one_row: bool = False) -> Observation:
    """A user's value for a site, with its gaps marked."""
    site = model.within[name] if one_row else model.sites[name]
    try:
        kind = np.float32 if getattr(given, "dtype", None) == np.float32 else float  # frames are large
        numbers = np.ma.filled(np.ma.masked_array(given, dtype=kind), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"the value observed for {name!r} is not an array of numbers. Pad rows of different lengths with NaN."
        ) from error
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
    value = numbers if seen.all() else np.where(seen, numbers, 0)
    if site.kind == "discrete" and (value % 1).any():
        raise ValueError(f"{name!r} is discrete, but its observed values are not whole numbers")
    if (traits := model.traits[name]).inseparable is not None:
        part, axes = seen[..., *traits.inseparable], tuple(range(-len(traits.inseparable), 0))
        if (part.any(axis=axes) != part.all(axis=axes)).any():
            raise ValueError(
                f"{name!r} has a gap in part of one {traits.family} value, and the rest has no known density by "
                "itself. Give all of that value or none of it, or split it into several sites."
            )
    if name in model.value_checks and (warning := model.value_checks[name](value)):
        checks.warn(f"in what is observed for {name!r}, {warning}")
    if seen.size and not seen.any() and not one_row:
        checks.warn(f"all that is observed for {name!r} is NaN or masked, so it says nothing")
    return Observation(value.astype(site.dtype), None if seen.all() else seen)


def with_nan(observations: Observations) -> dict[str, Any]:
    """Observations as a user gives them, with NaN in the gaps."""
    return {
        name: value if seen is None else jnp.where(seen, value, jnp.nan)
        for name, (value, seen) in observations.items()
    }
