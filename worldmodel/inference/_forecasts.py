"""Continue an episode past its observations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

from .._episode.loop import Rollout, dependent_outputs
from .._episode.simulation import by_body, run_episode
from .._runtime import checks
from .._runtime.chunks import ChunkedMap
from ..batching import unstack
from ._conditioning import Data, Structure, check_names
from ._model import IN_STEP, Model, model_of, repeating
from ._posterior import Posterior
from ._probes import keys_used
from ._scoring import PRNG_KEY


class Futures(Sequence[dict[str, Any]]):
    """Equally likely continuations of an episode: a sequence of records, whose row 0 is the first step not observed.

    Attributes:
        records: The same, stacked, as `simulate` gives them.
    """

    def __init__(self, records: dict[str, Any]) -> None:
        self.records = records
        self._list = unstack(records)

    def probability(self, event: Callable[[dict[str, Any]], Any]) -> Any:
        """The share of futures for whose record `event` is true. If that is an array, so is the result."""
        return np.mean([event(record) for record in self._list], axis=0)

    def __len__(self) -> int:
        return len(self._list)

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._list[index]

    def __repr__(self) -> str:
        return f"<{len(self)} futures of {', '.join(self.records)}>"


def forecast(
    episode: Callable[..., Any],
    posterior: Posterior,
    steps: int,
    *,
    samples: int = 256,
    do: Mapping[str, Any] | None = None,
    key: Array,
    args: Sequence[Any] = (),
) -> Futures:
    """Run `steps` more steps from where the observations end, once for each of `samples` draws of the posterior.

    `do` sets sites from now on, and leaves the past as it was inferred. For a site in the step, give one value
    for all steps, or rows for the first of the new ones. A static site such as a friction changes at this moment.
    """
    steps, samples = checks.count("steps", steps), checks.count("samples", samples)
    model, arrays = model_of(episode, args)
    do = {} if do is None else do
    _check(model, posterior, do)
    choice_key, key = jax.random.split(key)
    chosen = posterior._choose(choice_key, samples)
    latents = {
        name: draws
        for name, draws in posterior.draws.items()
        if name in model.sites and not model.traits[name].is_point
    }
    if posterior._state is not None:
        latents = {name: draws for name, draws in latents.items() if name not in model.within}
    draws = jax.tree.map(lambda leaf: leaf[chosen], (latents, posterior._state))
    static, series = (
        {n: seen for n, seen in posterior._observed.items() if (n in model.within) == inside}
        for inside in (False, True)
    )
    shared = (
        Data(arrays, static, series),
        posterior.steps,
        {name: np.asarray(value, model.sites[name].dtype) for name, value in do.items()},
    )

    structure = Structure(model, static=(), per_step=(), whole=False, hidden=False)
    if posterior.steps and model.asks_key["before"]:
        _check_no_lasting_noise(structure, shared[0])
    replays = posterior.steps if posterior._state is None else 0
    program = ChunkedMap(_Continuation(structure, steps, replays))
    return Futures(by_body(program((jax.random.split(key, samples), *draws), shared)))


class _Continuation:
    """One future. The first `replays` steps are run again to find the state, unless the posterior holds it."""

    def __init__(self, structure: Structure, steps: int, replays: int) -> None:
        self._structure, self._steps, self._replays = structure, steps, replays

    def __call__(self, draw: Any, shared: Any) -> dict[str, Any]:
        (key, latents, state), (data, now, do) = draw, shared
        structure, model = self._structure, self._structure.model
        past_key, future_key = jax.random.split(key)
        # A static site that the posterior leaves out is drawn once, for both the past and the future.
        missing = {
            name: jnp.zeros(site.shape, site.dtype)
            for name, site in model.before.items()
            if name not in latents and not model.traits[name].is_point
        }
        scorer, rollout = structure.start(
            data, missing | latents, past_key, redraw=dict.fromkeys(missing, True)
        )
        assert rollout is not None
        if self._replays:
            state, _ = structure.steps(rollout, data, self._replays, latents, past_key, lambda _: None)
        static = scorer.values | {name: scorer.filled[name] for name in data.static}

        def future(do: dict[str, Array]) -> dict[str, Any]:
            def episode() -> Any:
                with handlers.substitute(data=static | do), _Resume(model, state, now, self._steps):
                    return model.run(data.arrays)

            return run_episode(episode, future_key)

        for name in do.keys() & model.before.keys() if state is not None else ():
            _check_acts_on_future(future, name, do, model)
        return future(do)


class _Resume(Messenger):
    """Makes the first rollout continue from `state`, at step `now`."""

    def __init__(self, model: Model, state: list[Array] | None, now: Array, steps: int) -> None:
        super().__init__()
        self._model, self._state, self._now, self._steps, self._done = model, state, now, steps, False

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "rollout" and not self._done:
            step, carry, _ = msg["value"]
            carry = carry if self._state is None else self._model.with_state(carry, self._state)
            # The episode's own handlers count rows from its start, and `do` counts them from now.
            around = _PYRO_STACK[_PYRO_STACK.index(self) + 1 :]
            msg["applied"] = [handler for handler in around if isinstance(handler, IN_STEP)]
            step = repeating(msg["applied"], step, None)
            msg["value"] = Rollout(lambda carry, t: step(carry, self._now + t), carry, self._steps)
            self._done = True


def _check(model: Model, posterior: Posterior, do: Mapping[str, Any]) -> None:
    if not isinstance(posterior, Posterior):
        raise TypeError(f"forecast needs the Posterior that infer gives, not {type(posterior).__name__}")
    if model.steps is None:
        raise ValueError(
            "forecast needs an episode that calls rollout, and not inside a handler such as scope"
        )
    check_names(model, do, "do")
    check_names(model, dict.fromkeys(posterior.draws.keys() - model.names), "the posterior")
    if (
        not posterior.steps
        and (posterior.draws.keys() | posterior._observed.keys()) & model.sites.keys() - model.before.keys()
    ):
        raise ValueError("the posterior saw the episode to its end, so there is no rollout left to continue")
    types = [like.shape for like in model.state_types if like is not None]
    if posterior._state is not None and [leaf.shape[1:] for leaf in posterior._state] != types:
        raise ValueError(
            "the posterior is of an episode with another carry: give the episode that it was inferred with"
        )
    for name in do.keys() & model.before.keys():
        if np.shape(do[name]) != model.before[name].shape:
            raise ValueError(
                f"do gives {name!r} the shape {np.shape(do[name])}, not {model.before[name].shape}"
            )


def _check_no_lasting_noise(structure: Structure, data: Data) -> None:
    model = structure.model

    def next_step(keys: dict[str, Array], data: Data) -> Any:
        key = jax.random.key(0)
        blank = {site.name: jnp.zeros(site.shape, site.dtype) for site in model.before.values()}
        rollout = structure.start(data, blank, key, keys=keys)[1]
        assert rollout is not None
        state = [jnp.zeros(like.shape, like.dtype) for like in model.state_types if like is not None]
        blank = {site.name: jnp.zeros(site.shape, site.dtype) for site in model.within.values()}
        scorer, state = structure.step(rollout, state, jnp.zeros((), int), blank, {}, key)
        return scorer.prior, scorer.likelihood, state

    if structure.cached("lasting noise", build=lambda: keys_used(next_step, [PRNG_KEY], data)):
        raise ValueError(
            f"every step uses noise that is drawn once, from {PRNG_KEY} or a param's random initialiser. A posterior "
            "does not hold it, so it cannot be continued: draw it with numpyro.sample, or pass it in args."
        )


def _check_acts_on_future(
    future: Callable[[dict[str, Array]], Any], name: str, do: dict[str, Array], model: Model
) -> None:
    def effects(value: Array) -> list[Any]:
        return [
            part for key, part in future(do | {name: value}).items() if key not in (*model.before, "diverged")
        ]

    program = jax.make_jaxpr(effects)(do[name]).jaxpr
    if not any(dependent_outputs(program, program.invars)):
        raise ValueError(
            f"do sets {name!r}, which only decides how the episode starts, and that lies in the past"
        )
