"""A time loop whose steps hold NumPyro sites.

The step is traced once, inside `lax.scan`, hidden from the handlers around the loop. Afterwards each site is
sent to them once, with time as its first axis. Handlers that set values must act before that, so each step
asks them what they hold for a site, and takes its own row of the answer.

Unlike `numpyro.contrib.control_flow.scan`, this obeys `do` and `scope`, and when only the first rows of a
site are given it scores only those.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax.extend.core import Jaxpr, Var
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from ._sites import Sites

Message = dict[str, Any]

# The handlers that give a site its value, or decide which others see it and under what name.
SETTERS = (handlers.condition, handlers.substitute, handlers.replay, handlers.scope, handlers.block)


class Rollout(NamedTuple):
    """A loop that is about to run."""

    step: Callable[[Any, Array], Any]
    carry: Any
    steps: int


def announce(rollout: Rollout) -> Rollout:
    """Show a loop to the handlers first. A filter stops the episode there, and a forecast changes the loop."""
    return apply_stack({"type": "rollout", "value": rollout})["value"] if _PYRO_STACK else rollout


class Looped(NamedTuple):
    """The last carry, the stacked outputs, and for each leaf of those whether it can differ between steps."""

    carry: Any
    outputs: Any
    varies: Any


def loop(step: Callable[[Any, Array], tuple[Any, Any]], carry: Any, steps: int) -> Looped:
    """Run `carry, output = step(carry, t)` for `t` from 0 to `steps - 1`."""
    around = list(_PYRO_STACK)
    if any(isinstance(handler, numpyro.plate) for handler in around):
        raise ValueError("a rollout cannot run inside a plate: put the plate inside the step")
    key = numpyro.prng_key() if around else None
    messages: dict[str, Message] = {}

    @jax.jit
    def body(carry: Any, t: Array) -> tuple[Any, tuple[Any, Any]]:
        seed = handlers.seed(rng_seed=None if key is None else jax.random.fold_in(key, t))
        with handlers.block(), (found := Sites()), Row(around, t, steps), seed:
            carry, output = step(carry, t)
        arrays = {}
        for name, site in found.sites.items():
            messages[name], arrays[name] = _split(site)
        return carry, (output, arrays)

    times = jnp.arange(steps)
    traced = body.trace(carry, times[0])
    last, (outputs, stacked) = jax.lax.scan(body, carry, times)
    for name, message in messages.items():
        apply_stack(_over_time(message, stacked[name]))

    varies = _varying_outputs(traced.jaxpr.jaxpr, len(jax.tree.leaves(carry)))
    _, (outputs_vary, _) = traced.out_tree.unflatten(varies)
    return Looped(last, outputs, outputs_vary)


class Row(Messenger):
    """Gives the sites of step `t` their rows of the values that the handlers `around` the loop hold."""

    def __init__(self, around: Sequence[Messenger], t: Array, steps: int) -> None:
        super().__init__()
        self._around, self._t, self._steps = around, t, steps

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "param"):
            return
        # NumPyro's samplers read the index to pick one step's part of their unconstrained values.
        asked = {**msg, "infer": {**msg.get("infer", {}), "_scan_current_index": self._t}}
        for handler in reversed(self._around):
            if isinstance(handler, handlers.do) and asked["name"] in (handler.data or {}):
                msg["intervention"] = handler.data[asked["name"]]
            elif isinstance(handler, SETTERS):
                handler.process_message(asked)
            if asked.get("stop"):
                break
        if asked["value"] is msg["value"]:
            return
        if msg["type"] == "param":
            msg["value"] = asked["value"]
            return

        def draw() -> Array:
            # Rows past the given ones are not scored, so a density needs no seed for them.
            key = jax.random.key(0) if msg["kwargs"]["rng_key"] is None else msg["kwargs"]["rng_key"]
            return msg["fn"](rng_key=key, sample_shape=msg["kwargs"]["sample_shape"])

        msg["value"], given = self._row(msg, asked["value"], draw)
        msg["is_observed"] = asked["is_observed"]
        if given is not True:
            msg["fn"] = msg["fn"].mask(given)

    def postprocess_message(self, msg: Message) -> None:
        # As with `do` outside a loop, the site keeps its own draw and the program sees the intervention.
        if "intervention" in msg:
            msg["value"], _ = self._row(msg, msg["intervention"], lambda: msg["value"])

    def _row(self, msg: Message, values: Any, otherwise: Callable[[], Array]) -> tuple[Array, Array | bool]:
        """This step's value from one for all steps or from a series, and whether the series reaches it."""
        values = jnp.asarray(values)
        shape = msg["fn"].shape(msg["kwargs"]["sample_shape"])
        if values.shape == shape:
            return values, True
        if values.shape[1:] != shape or not values.ndim or not 0 < len(values) <= self._steps:
            raise ValueError(
                f"the values given for {msg['name']!r} have shape {values.shape}, "
                f"but it takes 1 to {self._steps} rows of shape {shape}"
            )
        if len(values) == self._steps:
            return values[self._t], True
        given = self._t < len(values)
        return jnp.where(given, values[jnp.minimum(self._t, len(values) - 1)], otherwise()), given


class _Steps(Distribution):
    """One distribution for each step, stacked by `scan`, as one whose first batch axis is time."""

    pytree_data_fields = ("rows", "weights")

    def __init__(self, rows: Distribution, weights: Array | None, shape: tuple[int, ...]) -> None:
        self.rows, self.weights = rows, weights
        split = len(shape) - len(rows.event_shape)
        super().__init__(shape[:split], shape[split:], validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return promote_batch_shape(self.rows).support

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        def draw(row: Distribution, key: Array) -> Array:
            return row.expand(self.batch_shape[1:]).sample(key, sample_shape)

        return jax.vmap(draw, out_axes=len(sample_shape))(
            self.rows, jax.random.split(key, self.batch_shape[0])
        )

    def log_prob(self, value: Any) -> Array:
        def score(row: Distribution, weight: Array | None, value: Array) -> Array:
            return row.log_prob(value) if weight is None else weight * row.log_prob(value)

        time = jnp.ndim(value) - len(self.shape())
        return jax.vmap(score, (0, 0, time), time)(self.rows, self.weights, value)


def _split(site: Message) -> tuple[Message, dict[str, Any]]:
    """The parts of a step's message that can leave the loop as they are, and those that `scan` must stack."""
    plain = {part: site[part] for part in ("type", "name", "is_observed", "cond_indep_stack") if part in site}
    if site["type"] == "param":
        return plain | {"fn": site["fn"], "kwargs": site["kwargs"]}, {"value": site["value"]}
    traced = ("value", "fn", "scale") if site["type"] == "sample" else ("value",)
    return plain | {"infer": site.get("infer", {})}, {part: site[part] for part in traced}


def _over_time(message: Message, stacked: dict[str, Any]) -> Message:
    """A step's message, made into that of the whole loop."""
    if message["type"] == "param":
        first = jax.tree.map(lambda rows: rows[0], stacked["value"])
        return message | {"value": None, "args": (first,), "scale": None}
    message = message | {"value": stacked["value"], "_control_flow_done": True}
    if message["type"] == "sample":
        message |= {
            "fn": _Steps(stacked["fn"], stacked["scale"], jnp.shape(stacked["value"])),
            "args": (),
            "kwargs": {"rng_key": None, "sample_shape": ()},
            "scale": None,
            "intermediates": [],
        }
    return message


def _varying_outputs(body: Jaxpr, carries: int) -> list[bool]:
    """For each output of a loop's body, whether it depends on time or on a part of the carry that changes."""
    *carried, time = body.invars[-carries - 1 :]
    changed = [before for before, after in zip(carried, body.outvars, strict=False) if before is not after]
    return dependent_outputs(body, [time, *changed])


def dependent_outputs(program: Jaxpr, inputs: Sequence[Var]) -> list[bool]:
    """For each output, whether it may depend on these inputs. It does not look inside calls or loops."""
    reached = set(inputs)
    for equation in program.eqns:
        if any(isinstance(var, Var) and var in reached for var in equation.invars):
            reached.update(equation.outvars)
    return [isinstance(var, Var) and var in reached for var in program.outvars]
