"""An episode, taken apart at its rollout.

`rollout` announces itself before it runs. We stop the episode there and keep its step and first carry, so a
method can run the steps one at a time, and as few as it likes. The user writes no second model.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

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
from .._runtime.arguments import Constant, Constants, is_array, split_arguments
from .._runtime.bindings import Bindings
from ._densities import Factors
from ._scoring import draw
from ._sites import MAX_SITE_SIZE, Site

# Handlers that an episode may have around its own rollout, and whose effect on one step we can repeat.
IN_STEP = (handlers.condition, handlers.substitute, handlers.replay, handlers.do, *ONCE)
REPEATABLE = (*IN_STEP, handlers.lift, handlers.infer_config, ControlFlow)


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


class Model:
    """What an episode's sites are, and where they lie. It also keeps the programs compiled for the episode.

    Attributes:
        sites: Every sample site that the model leaves open, with a time axis if it is in a rollout.
        before: Those before the first rollout.
        within: Those in its step, with the shape of one row.
        steps: Its length. It is None if there is no rollout that can be taken apart.
        derived: The small deterministic sites of the whole episode, of the part before the rollout, and of its step.
        doubts: For sites whose distribution has one, a function that says what looks wrong in an observed value.
        self_observed: Whether the step, and the code after the rollout, score something by `obs=` or `factor`.
        traits: Of each site's distribution.
        asks_key: Whether the whole episode, the part before the rollout, and its step, call `numpyro.prng_key`.
        max_size: The most numbers in one step's site that is stored. It is greater if the rollout is in a plate.
    """

    def __init__(self, episode: Callable[..., Any], constants: Constants, arrays: Sequence[Any]) -> None:
        self._episode, self._constants = episode, constants
        self.programs: dict[Any, Any] = {}
        self.array_types, self._has_parameters = arrays, False
        self.steps: int | None = None
        self.within: dict[str, Site] = {}
        self.self_observed = {"step": False, "after": False}
        jax.eval_shape(self._study, jax.random.key(0), arrays)

    def run(self, arrays: Sequence[Any]) -> Any:
        """The whole episode, under whatever handlers are active."""
        with handlers.substitute(substitute_fn=_all_indices), ControlFlow():
            return self._episode(*self._constants.join(arrays))

    def start(self, arrays: Sequence[Any]) -> Rollout | None:
        """The episode up to its first rollout, under whatever handlers are active."""
        return self._paused(arrays).rollout

    def state(self, carry: Any) -> list[Array]:
        """The leaves of a carry that a step can change."""
        leaves = zip(jax.tree.leaves(carry), self.state_types, strict=True)
        return [jnp.asarray(leaf, like.dtype) for leaf, like in leaves if like is not None]

    def with_state(self, carry: Any, state: Sequence[Array]) -> Any:
        """A first carry, brought to a later moment. What no step changes, such as a friction, stays its own."""
        leaves, tree = jax.tree.flatten(carry)
        remaining = iter(state)
        pairs = zip(leaves, self.state_types, strict=True)
        return jax.tree.unflatten(tree, [leaf if like is None else next(remaining) for leaf, like in pairs])

    def _paused(self, arrays: Sequence[Any]) -> "_Pause":
        with suppress(_Paused), (pause := _Pause(self._has_parameters)):
            self.run(arrays)
        return pause

    def _study(self, key: Array, arrays: Sequence[Any]) -> None:
        with handlers.block(), handlers.seed(rng_seed=key):
            with Sites(), (whole := _Survey(key)):
                self.run(arrays)
            self._has_parameters = whole.late_parameters
            with (before := _Survey(key)):
                pause = self._paused(arrays)
        rollout, self.max_size = pause.rollout, MAX_SITE_SIZE * pause.recordings
        self.sites, self.before, self.looped = whole.open, before.open, whole.looped
        self.names, self.scores_itself = whole.names, bool(whole.scored - whole.substituted)
        self.doubts, self.traits = whole.doubts, whole.traits
        self.derived = {"whole": self._small(whole), "before": self._small(before), "step": {}}
        self.asks_key = {"whole": whole.asks_key, "before": before.asks_key, "step": False}
        if rollout is None:
            return

        def one_step(carry: Any) -> None:
            with handlers.block(), handlers.seed(rng_seed=key), (step := _Survey(key)):
                following = rollout.step(carry, jnp.zeros((), int))
            self.within, self.steps, self.derived["step"] = step.open, rollout.steps, self._small(step)
            self.asks_key["step"] = step.asks_key
            self.self_observed = {
                "step": bool(step.scored),
                "after": bool(whole.scored - before.scored - step.scored),
            }
            pairs = zip(jax.tree.leaves(carry), jax.tree.leaves(following), strict=True)
            self.state_types = [
                None if new is old else jax.ShapeDtypeStruct(jnp.shape(new), jnp.result_type(new))
                for old, new in pairs
            ]

        jax.eval_shape(one_step, rollout.carry)

    def _small(self, survey: "_Survey") -> dict[str, Site]:
        return {name: site for name, site in survey.derived.items() if site.size <= self.max_size}


def model_of(episode: Callable[..., Any], args: Sequence[Any]) -> tuple[Model, list[Any]]:
    """The episode's model, remembered from an earlier call if it can be, and the arrays among `args`."""
    if not callable(episode):
        raise TypeError(
            f"episode must be a function, not {type(episode).__name__}: pass it without calling it"
        )
    constants, arrays = split_arguments(args)
    types = tuple(jax.ShapeDtypeStruct(array.shape, jax.typeof(array).dtype) for array in arrays)
    bindings = Bindings([episode]), constants.bindings()
    return _remembered(Constant(episode), constants, types, bindings), arrays


@functools.lru_cache(maxsize=8)
def _remembered(episode: Constant, constants: Constants, types: tuple[Any, ...], _: Hashable) -> Model:
    return Model(episode.value, constants, list(types))


def repeating(around: Sequence[Messenger], step: Step, steps: int | None) -> Step:
    """A step that applies the handlers around its rollout by itself."""

    def handled_step(carry: Any, t: Array) -> Any:
        with Row(around, Index(t, steps)), ControlFlow():
            return step(carry, t)

    return handled_step


def _all_indices(msg: Message) -> Array | None:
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
    """Notes each site's name, and whether it is open, scored by the model itself, or in a loop."""

    def __init__(self, key: Array) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.open: dict[str, Site] = {}
        self.derived: dict[str, Site] = {}
        self.scored: set[str] = set()
        self.substituted: set[str] = set()
        self.looped: set[str] = set()
        self.doubts: dict[str, Callable[[Any], str | None]] = {}
        self.traits: dict[str, Traits] = {}
        self.asks_key = self.late_parameters = self._has_rollout = False
        self._key = key
        self._rows: dict[str, tuple[Site | None, bool]] = {}  # the site if it is open, and if it is in a loop

    def process_message(self, msg: Message) -> None:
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
            if hasattr(base, "_doubt"):
                self.doubts[name] = base._doubt
        self._rows[name] = site, bool(path)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "deterministic"):
            return
        self.names.add(name := msg["name"])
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
