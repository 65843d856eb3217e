"""An episode, taken apart at its rollout.

`rollout` announces itself before it runs. We stop the episode there and keep its step and first carry, so a
method can run the steps one at a time, and as few as it likes. The user writes no second model.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

from .._loop import Rollout, Row
from .._sites import Sites
from ..batching._arguments import Constant, Constants, is_array, split_arguments
from ..batching._bindings import Bindings
from ._sites import MAX_SITE_SIZE, Site

# Handlers that an episode may have around its own rollout, and whose effect on one step we can repeat.
REPEATABLE = (handlers.condition, handlers.substitute, handlers.do)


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
    """

    def __init__(self, episode: Callable[..., Any], constants: Constants, arrays: Sequence[Any]) -> None:
        self._episode, self._constants = episode, constants
        self.programs: dict[Any, Any] = {}
        self.steps: int | None = None
        self.within: dict[str, Site] = {}
        self.self_observed = {"step": False, "after": False}
        jax.eval_shape(self._study, jax.random.key(0), arrays)

    def run(self, arrays: Sequence[Any]) -> Any:
        """The whole episode, under whatever handlers are active."""
        return self._episode(*self._constants.join(arrays))

    def start(self, arrays: Sequence[Any]) -> Rollout | None:
        """The episode up to its first rollout, under whatever handlers are active."""
        with suppress(_Paused), (pause := _Pause()):
            self.run(arrays)
        return pause.rollout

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

    def _study(self, key: Array, arrays: Sequence[Any]) -> None:
        with handlers.block(), handlers.seed(rng_seed=key):
            with Sites(), (whole := _Survey()):
                self.run(arrays)
            with (before := _Survey()):
                rollout = self.start(arrays)
        self.sites, self.before, self.looped = whole.open, before.open, whole.looped
        self.names, self.scores_itself = whole.names, bool(whole.scored)
        self.doubts = whole.doubts
        self.derived = {"whole": whole.derived, "before": before.derived, "step": {}}
        if rollout is None:
            return

        def one_step(carry: Any) -> None:
            with handlers.block(), handlers.seed(rng_seed=key), (step := _Survey()):
                following = rollout.step(carry, jnp.zeros((), int))
            self.within, self.steps, self.derived["step"] = step.open, rollout.steps, step.derived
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


class _Paused(BaseException):
    """Unwinds the episode. It is not an Exception, so that a user's own `except` lets it pass."""


class _Pause(Messenger):
    rollout: Rollout | None = None

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] != "rollout":
            return
        around = _PYRO_STACK[_PYRO_STACK.index(self) + 1 :]
        if all(isinstance(handler, REPEATABLE) for handler in around):
            step, carry, steps = msg["value"]

            def handled_step(carry: Any, t: Array) -> Any:
                with Row(around, t, steps):
                    return step(carry, t)

            self.rollout = Rollout(handled_step, carry, steps)
        raise _Paused


class _Survey(Messenger):
    """Notes each site's name, and whether it is open, scored by the model itself, or in a rollout."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.open: dict[str, Site] = {}
        self.derived: dict[str, Site] = {}
        self.scored: set[str] = set()
        self.looped: set[str] = set()
        self.doubts: dict[str, Callable[[Any], str | None]] = {}
        self._preset: set[str] = set()

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg.get("_control_flow_done"):
            self.looped.add(msg["name"])
        elif msg["type"] == "sample" and msg["value"] is not None:
            self._preset.add(msg["name"])

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] in ("sample", "deterministic"):
            self.names.add(msg["name"])
        if msg["type"] == "deterministic" and is_array(msg["value"]) and msg["value"].size <= MAX_SITE_SIZE:
            self.derived[msg["name"]] = Site.of(msg)
        if msg["type"] == "sample" and msg["is_observed"]:
            self.scored.add(msg["name"])
        elif msg["type"] == "sample" and msg["name"] not in self._preset:
            self.open[msg["name"]] = Site.of(msg)
            base = msg["fn"]
            while (inner := getattr(base, "base_dist", getattr(base, "rows", None))) is not None:
                base = inner
            if hasattr(base, "_doubt"):
                self.doubts[msg["name"]] = base._doubt
