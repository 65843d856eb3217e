"""Cross among moving obstacles by planning over posterior futures, and then teach a network to do the same."""

from typing import Annotated, Any

import jax
import numpy as np
from flax.serialization import to_bytes
from jax import Array
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm

from .arena import Arena
from .pictures import evidence
from .planner import planner
from .policy import lessons, policy, train
from .tracker import Tracker

CHUNK = 8  # episodes at a time, so that their particles' images stay in the processor's cache


def run(
    key: Array,
    render: wm.Renderer,
    episodes: PositiveInt = 16,
    demonstrations: PositiveInt = 16,
    steps: PositiveInt = 70,
    particles: Annotated[int, Field(ge=4)] = 128,
    futures: PositiveInt = 16,
    epochs: PositiveInt = 10,
    depth_noise: PositiveFloat = 0.01,
    outliers: Annotated[float, Field(gt=0, lt=1)] = 0.01,
) -> wm.Result:
    """Score three drivers on the same episodes, none of which the policy has learnt from."""
    if futures > particles:
        raise ValueError(
            f"futures ({futures}) can be at most particles ({particles}), since each starts from one"
        )
    arena = Arena(render, steps, depth_noise, outliers)
    tracker = Tracker(arena)
    test_key, demonstration_key, lesson_key, train_key = jax.random.split(key, 4)
    keys, teacher = jax.random.split(test_key, episodes), planner(tracker, particles, futures)

    def planned() -> Any:
        return arena.episode(teacher)

    def learned(weights: Any) -> Any:
        return arena.episode(policy(arena, weights))

    shown = wm.simulate(planned, jax.random.split(demonstration_key, demonstrations), chunk=CHUNK)
    weights, losses = train(*lessons(tracker, shown, lesson_key), epochs, train_key)
    runs = {
        "planner": wm.simulate(planned, keys, chunk=CHUNK),
        "policy": wm.simulate(learned, keys, args=(weights,), chunk=CHUNK),
        # With zero weights all choices tie, and the first is straight at the goal. This saves compiling a driver.
        "straight": wm.simulate(learned, keys, args=(jax.tree.map(np.zeros_like, weights),), chunk=CHUNK),
    }

    metrics: dict[str, Any] = {"episodes": episodes}
    table = ["driver,episode,arrival,first_touch\n"]
    for driver, records in runs.items():
        outcomes = [arena.outcome(record) for record in wm.unstack(records)]
        arrivals, touches = np.transpose(outcomes)
        untouched = arrivals < touches
        metrics[f"{driver}_success"] = untouched.mean()
        metrics[f"{driver}_seconds"] = round(arrivals[untouched].mean(), 3) if untouched.any() else None
        table += [
            f"{driver},{number},{arrival:g},{touch:g}\n" for number, (arrival, touch) in enumerate(outcomes)
        ]
    errors = [
        draws.mean(axis=1) - truth for truth, draws in map(tracker.matched, wm.unstack(runs["planner"]))
    ]
    metrics["tracking_error_mm"] = 1000 * np.median(np.linalg.norm(np.array(errors)[..., :2], axis=-1))
    metrics["first_loss"], metrics["last_loss"] = losses[0], losses[-1]

    return wm.Result(
        metrics,
        **evidence(tracker, wm.unstack(runs["planner"])[0]),
        files={"outcomes.csv": "".join(table), "policy.msgpack": to_bytes(weights)},
        notes=[
            "A success is to reach the goal in time without being touched. Seconds are the mean over successes.",
            "The pictures show the planner's first episode.",
        ],
    )
