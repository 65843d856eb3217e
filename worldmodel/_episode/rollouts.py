"""The time loop of an episode, and the scenes that it leaves in the record."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import keystr
from jaxtyping import Array
from numpyro.primitives import _PYRO_STACK, Messenger, apply_stack

from .._geometry.scene import Scene
from .._runtime import checks
from .loop import Rollout, announced, loop

MAX_STEPS = 1_000_000

# These have a time axis in every record. The other fields have one only where they can change.
MOTION = (
    "pose",
    "velocity",
    "angular_velocity",
    "touched",
    "touched_floor",
    "joint_position",
    "joint_velocity",
    "contact_force",
    "activation",
    "sensor_data",
    "warm_start",
)

Carry = TypeVar("Carry")


def rollout(step: Callable[[Carry, Array], Carry], scene: Carry, steps: int) -> Carry:
    """Run `scene = step(scene, t)` for `t` from 0 to `steps - 1`, as one compiled loop.

    The sites in `step` are recorded with time as their first axis. Row `t` of the record's scenes is the
    scene that step `t` was given, unless the step calls `record`. Inside a `numpyro.plate`, each site of the
    step has the plate's axis after time.

    Args:
        step: Takes the carry and the step's number, and returns the next carry.
        scene: The first carry: a `Scene`, or any pytree. The first `Scene` in it is the one recorded.
        steps: How many steps to run.

    Returns:
        The carry after the last step.
    """
    _check_step(step)

    def recorded_step(carry: Carry, t: Array) -> tuple[Carry, Scene | None]:
        with (scenes := Scenes()):
            following = step(carry, t)
        _check_same_form(carry, following)
        if len(scenes.spans) > 1 or any(span.stacked != () for span in scenes.spans):
            raise ValueError(
                "a step can record only one scene: it has two calls of record, or a rollout of its own"
            )
        row = scenes.spans[0].scene if scenes.spans else first_scene(carry)
        return following, None if row is None else row.replace(solver=None)

    with announced(Rollout(step, scene, checks.count("steps", steps, MAX_STEPS))) as (step, scene, steps):
        last, rows, varies = loop(recorded_step, scene, steps)
    if rows is not None:
        stacked = tuple(name for name in _arrays(rows) if name in MOTION or getattr(varies, name))
        constants = {name: getattr(rows, name)[0] for name in _arrays(rows) if name not in stacked}
        _send(Span(rows.replace(**constants), steps, stacked))
    return last


def record(scene: Scene) -> None:
    """Make `scene` this step's row of the record, in place of the scene that the step was given.

    A step that samples its poses anew calls it, so that the scenes match the frames. In a plain Python loop,
    each call adds a row.
    """
    if not isinstance(scene, Scene):
        raise TypeError(
            f"record takes a Scene, not {type(scene).__name__}: use numpyro.deterministic for others"
        )
    _send(Span(scene.replace(solver=None), 1, ()))


class Span(NamedTuple):
    """The scenes of some steps in a row. The fields named in `stacked` have a time axis."""

    scene: Scene
    steps: int
    stacked: tuple[str, ...]

    def rows(self, name: str) -> Array:
        value = getattr(self.scene, name)
        return value if name in self.stacked else jnp.broadcast_to(value, (self.steps, *value.shape))


class Scenes(Messenger):
    """A handler that collects what `rollout` and `record` send."""

    def __init__(self) -> None:
        super().__init__()
        self.spans: list[Span] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "scenes":
            self.spans.append(msg["value"])
            msg["stop"] = True

    def joined(self) -> Scene | None:
        """All the spans end to end."""
        if not self.spans:
            return None
        first = self.spans[0].scene
        if others := {span.scene.names for span in self.spans} - {first.names}:
            raise ValueError(
                f"an episode records scenes of one world, not both {first.names} and {others.pop()}"
            )

        def constant(name: str) -> bool:
            return name not in MOTION and all(
                name not in span.stacked and getattr(span.scene, name) is getattr(first, name)
                for span in self.spans
            )

        changing = [name for name in _arrays(first) if not constant(name)]
        return first.replace(
            **{name: jnp.concatenate([span.rows(name) for span in self.spans]) for name in changing}
        )


def first_scene(tree: Any) -> Scene | None:
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Scene))
    return next((leaf for leaf in leaves if isinstance(leaf, Scene)), None)


def _arrays(scene: Scene) -> list[str]:
    """The names of the fields that hold arrays."""
    names = (field.name for field in fields(Scene) if field.name != "solver" and not field.metadata)
    return [name for name in names if getattr(scene, name) is not None]


def _send(span: Span) -> None:
    if _PYRO_STACK:
        apply_stack({"type": "scenes", "value": span})


def _check_step(step: Any) -> None:
    try:
        inspect.signature(step).bind("scene", "t")
    except TypeError:
        given = f"one of {inspect.signature(step)}" if callable(step) else f"a {type(step).__name__}"
        raise TypeError(f"rollout first takes a function step(scene, t), not {given}") from None
    except ValueError:  # a built-in may not say what it takes
        pass


def _check_same_form(given: Any, returned: Any) -> None:
    if jax.tree.structure(given) != jax.tree.structure(returned):  # type: ignore[operator]
        raise TypeError(
            f"step was given {_outline(given)} but returned {_outline(returned)}. It must return the next carry, "
            "in the same form, and nothing else. Record other values with numpyro.deterministic."
        )
    for (path, before), after in zip(
        jax.tree.leaves_with_path(given), jax.tree.leaves(returned), strict=True
    ):
        if jnp.shape(before) != jnp.shape(after):
            raise TypeError(
                f"step changed the shape of carry{keystr(path)} from {jnp.shape(before)} to {jnp.shape(after)}"
            )


def _outline(tree: Any) -> str:
    def word(leaf: Any) -> str:
        return "Scene" if isinstance(leaf, Scene) else "array"

    return repr(jax.tree.map(word, tree, is_leaf=lambda node: isinstance(node, Scene))).replace("'", "")
