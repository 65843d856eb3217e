"""Apply the NumPyro handlers around a loop to the sites of one step.

A step is traced once, hidden from the handlers outside. Those that decide what a site is, or give it a value,
must still act before the step goes on. So each step applies them itself, and takes its own row of any value,
mask or scale that has a time axis.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro
from jaxtyping import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK, Messenger

Message = dict[str, Any]

# The handlers that give a site its value, or decide which others see it and under what name.
SETTERS = (handlers.condition, handlers.substitute, handlers.replay, handlers.scope, handlers.block)
WEIGHTS = (handlers.mask, handlers.scale)
# These act on each step's site, and must not act again on the stacked one.
ONCE = (numpyro.plate, handlers.reparam, handlers.uncondition, *WEIGHTS)


class Index(NamedTuple):
    """Step `t` of a loop of `steps`, which is None if it may run past any values given for it."""

    t: Array
    steps: int | None


Path = tuple[Index, ...]  # for each loop that a site is in, from the outermost


class Source(Messenger):
    """The outermost handler that can give a sample site its value, in a loop or not."""

    def fill(self, msg: Message, path: Path) -> None:
        """Give the site its value. Any arrays put in `msg["notes"]` come back stacked with the value."""
        raise NotImplementedError

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and not msg.get("_control_flow_done"):
            self.fill(msg, ())


@contextmanager
def without_handlers(hidden: Sequence[Messenger] | None = None) -> Iterator[None]:
    """Take these handlers, or all, off the stack for a while."""
    stack = list(_PYRO_STACK)
    _PYRO_STACK[:] = [] if hidden is None else [handler for handler in stack if handler not in hidden]
    try:
        yield
    finally:
        _PYRO_STACK[:] = stack


class Row(Messenger):
    """Applies the handlers `around` a loop to the step at `path`. The path of a branch is empty."""

    def __init__(self, around: Sequence[Messenger], *path: Index) -> None:
        super().__init__()
        self._around, self._path = around, path

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("sample", "param", "plate", "mutable") or msg.get("_control_flow_done"):
            return
        own: Message = {part: msg[part] for part in ("name", "infer") if part in msg}
        source, given, weights = None, None, []
        for handler, path in self._outwards(()):
            if isinstance(handler, Source):
                source = handler, path
                break
            if isinstance(handler, WEIGHTS):
                weights.append((handler, path))
            elif isinstance(handler, handlers.do):
                if msg["type"] == "sample" and msg["name"] in (handler.data or {}):
                    msg["intervention"] = handler.data[msg["name"]], path
            elif isinstance(handler, SETTERS + ONCE):
                before = msg["value"]
                _apply(handler, msg, path)
                if msg["value"] is not before:
                    given = path if isinstance(handler, SETTERS) else None
            if msg.pop("stop", False):
                break
        if msg["type"] == "sample":
            for handler, path in weights:
                _weigh(handler, msg, path)
            if given is not None:
                msg["value"], reached = _row(msg, msg["value"], given)
                msg["fn"] = msg["fn"] if reached is True else msg["fn"].mask(reached)
            if source is not None:
                source[0].fill(msg, source[1])
        msg.update(own)

    def postprocess_message(self, msg: Message) -> None:
        # As with `do` outside a loop, the site keeps its own draw and the program sees the intervention.
        if "intervention" in msg:
            values, path = msg.pop("intervention")
            msg["value"], _ = _row(msg, values, path, drawn=msg["value"])
        if msg["type"] == "subsample" or (msg["type"] == "param" and not msg.get("stop")):
            for handler, _ in self._outwards(()):
                if isinstance(handler, handlers.block) and handler.hide_fn(msg):
                    break
                if isinstance(handler, numpyro.plate):
                    handler.postprocess_message(msg)

    def _outwards(self, inner: Path) -> Iterator[tuple[Messenger, Path]]:
        """Each handler, with the loops that lie between it and the site."""
        path = self._path + inner
        for handler in reversed(self._around):
            if isinstance(handler, Row):
                yield from handler._outwards(path)
            else:
                yield handler, path


def _apply(handler: Messenger, msg: Message, path: Path) -> None:
    if msg["type"] == "sample":
        # NumPyro's samplers read the index to pick one step's part of their unconstrained values.
        msg["infer"] = msg["infer"] | {"_scan_current_index": path[-1].t if path else None}
    plates = msg.get("cond_indep_stack")
    handler.process_message(msg)
    if isinstance(handler, handlers.scope) and plates:  # it renames them once the site has left the loop
        msg["cond_indep_stack"] = plates


def _weigh(handler: handlers.mask | handlers.scale, msg: Message, path: Path) -> None:
    """A mask or a scale lines up with the site's batch axes from the right, so any further axes are time."""
    weight: Any = handler.mask if isinstance(handler, handlers.mask) else handler.scale
    extra = jnp.ndim(weight) - len(msg["kwargs"]["sample_shape"] + msg["fn"].batch_shape)
    for t, steps in path[-extra:] if extra > 0 else ():
        if steps is not None and len(weight) not in (1, steps):
            raise ValueError(
                f"the {type(handler).__name__} around the rollout has {len(weight)} rows for the site "
                f"{msg['name']!r}, but there are {steps} steps"
            )
        weight = jnp.asarray(weight)[jnp.minimum(t, len(weight) - 1)]
    if isinstance(handler, handlers.mask):
        msg["fn"] = msg["fn"].mask(weight)
    else:
        msg["scale"] = (
            weight if msg["scale"] is None else jnp.multiply(*jnp.broadcast_arrays(weight, msg["scale"]))
        )


def _row(msg: Message, values: Any, path: Path, drawn: Array | None = None) -> tuple[Array, Array | bool]:
    """This step's value from one for all steps or from a series, and whether the series reaches it."""
    values, sample_shape = jnp.asarray(values), msg["kwargs"]["sample_shape"]
    shape = msg["fn"].shape(sample_shape)
    if values.shape == shape or not path:
        return values, True
    (t, steps), *inner = path
    shape = (*(index.steps for index in inner), *shape)
    if values.shape[1:] != shape or not values.ndim or not 0 < len(values) <= (steps or len(values)):
        raise ValueError(
            f"the values given for {msg['name']!r} have shape {values.shape}, "
            f"but it takes 1 to {steps or 'any number of'} rows of shape {shape}"
        )
    row = values[jnp.minimum(t, len(values) - 1), *(index.t for index in inner)]
    if len(values) == steps:
        return row, True
    if drawn is None:
        key = numpyro.prng_key() if msg["kwargs"]["rng_key"] is None else msg["kwargs"]["rng_key"]
        # Rows past the given ones are not scored, so a density needs no seed for them.
        drawn = msg["fn"](rng_key=jax.random.key(0) if key is None else key, sample_shape=sample_shape)
    return jnp.where(t < len(values), row, drawn), t < len(values)
