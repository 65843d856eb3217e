"""An episode, split at its rollout.

`rollout` announces itself before it runs. We stop the episode there and keep its step and first carry, so a
method can run the steps one at a time, and as few as it likes. The user writes no second model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import Delta
from numpyro.primitives import _PYRO_STACK, Messenger

from .._episode.loop import ControlFlow, Rollout, Step, with_parameters
from .._episode.rows import ONCE, Index, Message, Path, Row, Source
from .._episode.sites import Sites
from .._runtime.arguments import Constant, Constants, check_episode, is_array, split
from .._runtime.fingerprints import Fingerprint, Token, fingerprint
from .._runtime.programs import Key, cached, gc_paused, is_cached
from ._densities import Factors
from ._scoring import draw
from ._sites import MAX_SITE_SIZE, Site

# Handlers that an episode may have around its own rollout, and whose effect on one step we can repeat.
IN_STEP = (handlers.condition, handlers.substitute, handlers.replay, handlers.do, *ONCE)
REPEATABLE = (*IN_STEP, handlers.lift, handlers.infer_config, ControlFlow)

Value = TypeVar("Value")


class Traits(NamedTuple):
    """What is special about a site's distribution.

    Attributes:
        family: The name of its class.
        is_point: It is a `Delta`, so unless it is observed it is deterministic.
        is_masked: An array masks it.
        inseparable: The last axes' entries that must be seen together or not at all.
    """

    family: str
    is_point: bool
    is_masked: bool
    inseparable: tuple[slice, ...] | None


class _Parts(NamedTuple):
    """What is found by stopping the episode at its rollout and running one step. `Model` explains the fields."""

    before: "_Survey"
    step: "_Survey"
    steps: int | None
    state_types: list[jax.ShapeDtypeStruct | None]
    max_size: int


class Model:
    """What an episode's sites are, and where they lie. Making one traces the episode as it is now.

    Two models are equal if their traces are, and then they share their compiled programs.

    Attributes:
        sites: Every sample site that the model gives no value, with a time axis if it is in a rollout.
        before: Those before the first rollout.
        within: Those in its step, with the shape of one row.
        steps: Its length. It is None if there is no rollout at which it can be split.
        derived: The small deterministic sites of the whole episode, of the part before the rollout, and of its step.
        value_checks: For sites whose distribution has one, a function that says what looks wrong in an observed value.
        proposals: For sites whose distribution has one, the search that proposes poses from an observed value.
        self_observed: Whether the step, and the code after the rollout, score something by `obs=` or `factor`.
        traits: Of each site's distribution.
        asks_key: Whether the whole episode, the part before the rollout, and its step, call `numpyro.prng_key`.
        state_types: For each leaf of the carry its type, or None if no step changes it.
        max_size: The most numbers in one step's site that is stored. It is greater if the rollout is in a plate.
    """

    def __init__(self, episode: Callable[..., Any], constants: Constants, arrays: Sequence[Any]) -> None:
        self._episode, self._constants = episode, constants
        self.array_types, self._is_shared = arrays, True
        whole, self.fingerprint = self._trace()
        self._key, self._has_parameters = self.fingerprint, whole.late_parameters
        parts = cached((self._key, "parts"), self._split)
        before, step, self.steps, self.state_types, self.max_size = parts
        self.sites, self.before, self.within = whole.open, before.open, step.open
        self.names, self.looped, self.traits = whole.names, whole.looped, whole.traits
        self.value_checks, self.scores_itself = whole.value_checks, bool(whole.scored - whole.substituted)
        self.proposals = whole.proposals
        surveys = {"whole": whole, "before": before, "step": step}
        self.derived = {part: self._small(survey) for part, survey in surveys.items()}
        self.asks_key = {part: survey.asks_key for part, survey in surveys.items()}
        self.self_observed = {
            "step": bool(step.scored),
            "after": self.steps is not None and bool(whole.scored - before.scored - step.scored),
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Model) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint.digest)

    def cached(self, name: Key, build: Callable[[], Value]) -> Value:
        """What `build` gives for any equal model. It may run the episode, and must give data or a program."""
        if self._is_shared and not is_cached((self._key, *name)) and self._trace()[1] != self.fingerprint:
            # The episode has changed since this model was made, so what it gives now is for this model alone.
            token = Constant(Token())
            self._key, self._is_shared = Fingerprint(self._key.digest, (token,)), False
        return cached((self._key, *name), build)

    def run(self, arrays: Sequence[Any]) -> Any:
        """The whole episode, under whatever handlers are active."""
        with handlers.substitute(substitute_fn=all_indices), ControlFlow():
            return self._episode(*self._constants.join(arrays))

    def start(self, arrays: Sequence[Any]) -> Rollout | None:
        """The episode up to its first rollout, under whatever handlers are active."""
        return self._paused(arrays).rollout

    def state(self, carry: Any) -> list[Array]:
        """The leaves of a carry that a step can change."""
        leaves = zip(jax.tree.leaves(carry), self.state_types, strict=True)
        return [jnp.asarray(leaf, like.dtype) for leaf, like in leaves if like is not None]

    def with_state(self, carry: Any, state: Sequence[Array]) -> Any:
        """A first carry with the leaves of `state` put in. Those that no step changes, such as a friction, stay."""
        leaves, tree = jax.tree.flatten(carry)
        remaining = iter(state)
        pairs = zip(leaves, self.state_types, strict=True)
        return jax.tree.unflatten(tree, [leaf if like is None else next(remaining) for leaf, like in pairs])

    def _paused(self, arrays: Sequence[Any]) -> "_Pause":
        with suppress(_Paused), (pause := _Pause(self._has_parameters)):
            self.run(arrays)
        return pause

    def _trace(self) -> tuple["_Survey", Fingerprint]:
        """Draw and score every site of the whole episode, so that the trace holds all that a method can read."""
        whole = _Survey()

        def run(key: Array, arrays: Sequence[Any]) -> list[Any]:
            with handlers.block(), handlers.seed(rng_seed=key), Sites(), whole.drawing(key) as values:
                self.run(arrays)
            return values

        with gc_paused():
            trace = jax.make_jaxpr(run)(jax.random.key(0), self.array_types)
            return whole, fingerprint(trace, whole.events, whole.open, whole.traits)

    def _split(self) -> _Parts:
        parts = _Parts(_Survey(), _Survey(), None, [], MAX_SITE_SIZE)

        def one_step(key: Array, rollout: Rollout, carry: Any) -> None:
            nonlocal parts
            with handlers.block(), handlers.seed(rng_seed=key), parts.step.drawing(key):
                following = rollout.step(carry, jnp.zeros((), int))
            types = [
                None if new is old else jax.ShapeDtypeStruct(jnp.shape(new), jnp.result_type(new))
                for old, new in zip(jax.tree.leaves(carry), jax.tree.leaves(following), strict=True)
            ]
            parts = parts._replace(steps=rollout.steps, state_types=types)

        def start(key: Array, arrays: Sequence[Any]) -> None:
            nonlocal parts
            with handlers.block(), handlers.seed(rng_seed=key), parts.before.drawing(key):
                pause = self._paused(arrays)
            parts = parts._replace(max_size=MAX_SITE_SIZE * pause.recordings)
            if pause.rollout is not None:
                jax.eval_shape(partial(one_step, key, pause.rollout), pause.rollout.carry)

        jax.eval_shape(start, jax.random.key(0), self.array_types)
        return parts

    def _small(self, survey: "_Survey") -> dict[str, Site]:
        return {name: site for name, site in survey.derived.items() if site.size <= self.max_size}


def model_of(episode: Callable[..., Any], args: Sequence[Any]) -> tuple[Model, list[Any]]:
    """The episode's model, and the arrays among `args`."""
    check_episode(episode, args)
    constants, arrays = split(tuple(args))
    types = [jax.ShapeDtypeStruct(array.shape, jax.typeof(array).dtype) for array in arrays]
    return Model(episode, constants, types), arrays


def repeating(around: Sequence[Messenger], step: Step, steps: int | None) -> Step:
    """A step that applies the handlers around its rollout by itself."""

    def handled_step(carry: Any, t: Array) -> Any:
        with Row(around, Index(t, steps)), ControlFlow():
            return step(carry, t)

    return handled_step


def all_indices(msg: Message) -> Array | None:
    """A plate's subsample only estimates the density of all the data, which is what a posterior needs."""
    if msg["type"] != "plate" or msg["value"] is not None:
        return None
    msg["args"] = msg["args"][0], None
    return jnp.arange(msg["args"][0])


class _Paused(BaseException):
    """Unwinds the episode. It is not an Exception, so that a user's own `except` lets it pass."""


class _Pause(Messenger):
    def __init__(self, has_parameters: bool) -> None:
        super().__init__()
        self._has_parameters, self.recordings = has_parameters, 1
        self.rollout: Rollout | None = None

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "rollout":
            return
        around = _PYRO_STACK[_PYRO_STACK.index(self) + 1 :]
        self.recordings = math.prod(handler.size for handler in around if isinstance(handler, numpyro.plate))
        if all(isinstance(handler, REPEATABLE) for handler in around):
            step, carry, steps = msg["value"]
            step = with_parameters(msg["value"]) if self._has_parameters else step
            self.rollout = Rollout(repeating(around, step, steps), carry, steps)
        raise _Paused


class _Survey(Source):
    """Notes each site's name, and whether it is open, scored by the model itself, or in a loop.

    Attributes:
        events: The sites and rollouts, in order, with what their trace does not show.
    """

    def __init__(self) -> None:
        super().__init__()
        self.events: list[tuple[Any, ...]] = []
        self.names: set[str] = set()
        self.open: dict[str, Site] = {}
        self.derived: dict[str, Site] = {}
        self.scored: set[str] = set()
        self.substituted: set[str] = set()
        self.looped: set[str] = set()
        self.value_checks: dict[str, Callable[[Any], str | None]] = {}
        self.proposals: dict[str, Any] = {}
        self.traits: dict[str, Traits] = {}
        self.asks_key = self.late_parameters = self._has_rollout = False
        self._key: Array | None = None
        self._values: list[Any] = []
        self._rows: dict[str, tuple[Site | None, bool]] = {}  # the site if it is open, and if it is in a loop

    @contextmanager
    def drawing(self, key: Array) -> Iterator[list[Any]]:
        """Handle one run. Gives its sites' values and log densities, and keeps none of them afterwards."""
        self._key = key
        with self:
            yield self._values
        self._key, self._values = None, []

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "rollout":
            self.events.append(tuple(type(each) for each in _PYRO_STACK[_PYRO_STACK.index(self) :]))
        self.asks_key |= msg["type"] == "prng_key"
        self._has_rollout |= msg["type"] == "rollout"
        self.late_parameters |= self._has_rollout and (msg["type"] == "param" or _is_lifted(msg))
        super().process_message(msg)

    def fill(self, msg: Message, path: Path) -> None:
        name, site = msg["name"], None
        if msg["value"] is None:
            msg["value"] = draw(msg, path, self._key)
            site, factors = Site.of(msg), Factors.of(msg)
            base, is_masked = factors.base, bool(factors.masks) and not factors.is_switched_off
            self.traits[name] = Traits(
                type(base).__name__, isinstance(base, Delta), is_masked, factors.inseparable()
            )
            if hasattr(base, "_unit_warning"):
                self.value_checks[name] = base._unit_warning
        if hasattr(base := Factors.of(msg).base, "_proposal"):
            self.proposals[name] = base._proposal
        self._rows[name], msg["notes"] = (site, bool(path)), jnp.zeros(())
        with suppress(NotImplementedError):  # a simulator need not have a density
            msg["notes"] = Factors.of(msg, msg["value"]).log_prob(msg["value"]).sum().astype(float)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        self.names.add(name := msg["name"])
        self.events.append((name, msg["type"], msg.get("is_observed")))
        self._values += [each for each in (msg["value"], msg.get("notes")) if is_array(each)]
        if msg["type"] == "deterministic":
            if is_array(msg["value"]):
                self.derived[name] = Site.of(msg)
            return
        if name not in self._rows:
            raise ValueError(
                f"the site {name!r} is in a scan or cond that a block hides, so it cannot be set"
            )
        site, is_looped = self._rows[name]
        if is_looped:
            self.looped.add(name)
        if site is not None:
            self.open[name] = replace(site, shape=jnp.shape(msg["value"]))
        else:
            self.scored.add(name)
            if not msg["is_observed"]:
                self.substituted.add(name)


def _is_lifted(msg: Message) -> bool:
    return msg["type"] == "sample" and any(isinstance(handler, handlers.lift) for handler in _PYRO_STACK)
