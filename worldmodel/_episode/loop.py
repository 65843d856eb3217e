"""A time loop whose steps hold NumPyro sites.

The step is traced once, inside `lax.scan`, where `Row` applies the handlers around the loop. Afterwards each
site is sent to them once, with time as its first axis.

Unlike `numpyro.contrib.control_flow.scan`, this runs inside a plate, obeys `do` and `scope`, and when only the
first rows of a site are given it scores only those.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jax.extend.core import Jaxpr, Var
from jaxtyping import Array
from numpyro import handlers
from numpyro.contrib.control_flow.cond import cond_wrapper
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.ops.pytree import PytreeTrace
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack
from numpyro.util import identity

from .rows import ONCE, Index, Message, Row, without_handlers
from .sites import Sites

Step = Callable[..., Any]  # of the carry, the time, and a row of any inputs


class Rollout(NamedTuple):
    """A loop that is about to run."""

    step: Step
    carry: Any
    steps: int


@contextmanager
def announced(rollout: Rollout) -> Iterator[Rollout]:
    """Show a loop to the handlers first. A filter stops the episode there, and a forecast changes the loop.

    A handler that makes the step apply some others itself lists them in `"applied"`.
    """
    msg: Message = {"type": "rollout", "value": rollout, "applied": ()}
    if _PYRO_STACK:
        apply_stack(msg)
    with without_handlers(msg["applied"]):
        yield msg["value"]


class Looped(NamedTuple):
    """The last carry, the stacked outputs, and for each leaf of those whether it can differ between steps."""

    carry: Any
    outputs: Any
    varies: Any


def loop(step: Step, carry: Any, steps: int, *inputs: Any, reverse: bool = False) -> Looped:
    """Run `carry, output = step(carry, t, *rows)` for `t` from 0 to `steps - 1`, with row `t` of each input."""
    around = list(_PYRO_STACK)
    if any(isinstance(handler, handlers.collapse) for handler in around):
        raise ValueError("a rollout cannot run inside collapse: put collapse inside the step")
    key = numpyro.prng_key() if around else None
    messages: dict[str, Message] = {}

    def run(step: Step, carry: Any, row: tuple[Any, ...]) -> tuple[Any, tuple[Any, Any]]:
        own_key = None if key is None else jax.random.fold_in(key, row[0])
        with _recorded(Row(around, Index(row[0], steps)), own_key, messages) as arrays:
            carry, output = step(carry, *row)
        return carry, (output, arrays)

    rows, body = jax.tree.map(jnp.asarray, (jnp.arange(steps), *inputs)), jax.jit(partial(run, step))
    row = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), rows)
    traced = body.trace(carry, row)
    if any(message["type"] == "param" for message in messages.values()):
        body = jax.jit(partial(run, with_parameters(Rollout(step, carry, steps), *inputs)))
        traced = body.trace(carry, row)
    last, (outputs, stacked) = jax.lax.scan(body, carry, rows, reverse=reverse)
    for name, message in messages.items():
        _send(_over_time(message | stacked[name]))

    varies = _varying_outputs(traced.jaxpr.jaxpr, *(len(jax.tree.leaves(part)) for part in (carry, row)))
    _, (outputs_vary, _) = traced.out_tree.unflatten(varies)
    return Looped(last, outputs, outputs_vary)


def with_parameters(rollout: Rollout, *inputs: Any) -> Step:
    """Declare the step's parameters now, so that each has one value for all steps, even if it is random."""
    around, key = list(_PYRO_STACK), numpyro.prng_key() if _PYRO_STACK else None
    messages: dict[str, Message] = {}

    @jax.jit
    def first_values(carry: Any, t: Array) -> dict[str, Any]:
        with _recorded(Row(around, Index(t, rollout.steps)), key, messages) as arrays:
            rollout.step(carry, t, *jax.tree.map(itemgetter(0), inputs))
        return {name: arrays[name] for name, message in messages.items() if message["type"] == "param"}

    first = first_values(rollout.carry, jnp.zeros((), int))
    values = {name: _send(message | first[name]) for name, message in messages.items() if name in first}
    return _Parameters(rollout.step, data=values)


class ControlFlow(Messenger):
    """Runs NumPyro's `scan` and `cond` as `loop` runs, since few handlers reach inside those."""

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow" and msg["fn"] in (scan_wrapper, cond_wrapper):
            msg["value"] = (_scan if msg["fn"] is scan_wrapper else _cond)(*msg["args"])
            msg["stop"] = True


def _scan(step: Step, carry: Any, inputs: Any, length: int | None, reverse: bool) -> Any:
    length = len(jax.tree.leaves(inputs)[0]) if length is None else length
    last, outputs, _ = loop(lambda carry, _, row: step(carry, row), carry, length, inputs, reverse=reverse)
    return (length, None, last), (PytreeTrace({}), outputs)


def _cond(which: Array, if_true: Callable[[Any], Any], if_false: Callable[[Any], Any], operand: Any) -> Any:
    row, key = Row(list(_PYRO_STACK)), numpyro.prng_key()
    messages: dict[str, Message] = {}

    def run(branch: Callable[[Any], Any], operand: Any) -> Any:
        with _recorded(row, key, messages) as arrays:
            result = branch(operand)
        return result, arrays

    result, arrays = jax.lax.cond(which, partial(run, if_true), partial(run, if_false), operand)
    for name, message in messages.items():
        _send(message | arrays[name])
    return result, PytreeTrace({})


class _Parameters(handlers.substitute):
    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param" and self.data is not None and msg["name"] in self.data:
            msg["value"], msg["stop"] = self.data[msg["name"]], True


@contextmanager
def _recorded(row: Row, key: Array | None, messages: dict[str, Message]) -> Iterator[dict[str, Any]]:
    """Hide the sites of traced code. Afterwards the result holds their arrays, and `messages` the rest."""
    arrays: dict[str, Any] = {}
    with handlers.block(), (found := Sites()), row, handlers.seed(rng_seed=key), ControlFlow():
        yield arrays
    messages.clear()
    for name, site in found.sites.items():
        plain = ("type", "name", "is_observed", "cond_indep_stack", "infer")
        messages[name] = {part: site[part] for part in plain if part in site}
        if site["type"] == "param":
            messages[name]["kwargs"] = site["kwargs"]
        traced = ("value", "fn", "scale", "notes") if site["type"] == "sample" else ("value",)
        arrays[name] = {part: site.get(part) for part in traced}


def _send(msg: Message) -> Any:
    """Pass a recorded site on to the active handlers, and give its value."""
    if msg["type"] == "param":
        msg |= {"value": None, "fn": identity, "args": (msg["value"],), "scale": None}
        return apply_stack(msg)["value"]
    msg["_control_flow_done"] = True
    if msg["type"] != "sample":
        return apply_stack(msg)["value"]
    msg |= {"args": (), "kwargs": {"rng_key": None, "sample_shape": ()}, "intermediates": []}
    with without_handlers([handler for handler in _PYRO_STACK if isinstance(handler, ONCE)]):
        return apply_stack(msg)["value"]


def _over_time(msg: Message) -> Message:
    """The message for a whole loop, from a step's message with its arrays stacked."""
    if msg["type"] != "sample":
        return msg
    return msg | {"fn": _Steps(msg["fn"], msg["scale"], jnp.shape(msg["value"])), "scale": None}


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


def _varying_outputs(body: Jaxpr, carries: int, rows: int) -> list[bool]:
    """For each output of a loop's body, whether it depends on time or on a part of the carry that changes."""
    carried, row = body.invars[-carries - rows : -rows], body.invars[-rows:]
    changed = [before for before, after in zip(carried, body.outvars, strict=False) if before is not after]
    return dependent_outputs(body, [*row, *changed])


def dependent_outputs(program: Jaxpr, inputs: Sequence[Var]) -> list[bool]:
    """For each output, whether it may depend on these inputs. It does not look inside calls or loops."""
    reached = set(inputs)
    for equation in program.eqns:
        if any(isinstance(var, Var) and var in reached for var in equation.invars):
            reached.update(equation.outvars)
    return [isinstance(var, Var) and var in reached for var in program.outvars]
