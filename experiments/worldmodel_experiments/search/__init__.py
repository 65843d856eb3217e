"""Find a hidden ball, choosing each view by the information that it is expected to give."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm

from .pictures import belief_maps
from .room import Room

USEFUL = 0.05  # nats: more than a view gives if all draws predict the same image


class Step(NamedTuple):
    view: np.ndarray
    seen: np.ndarray
    belief: np.ndarray


# A strategy scores every view. It may call `information`, and is given one random number for each view.
STRATEGIES: dict[str, Callable[[Callable[[], np.ndarray], np.ndarray], np.ndarray]] = {
    "informed": lambda information, luck: information(),
    "random": lambda information, luck: luck,
    "random_useful": lambda information, luck: luck + (information() > USEFUL),
}


def search(
    room: Room, screens: Array, look: Callable, first: Step, views: np.ndarray, strategy: str, key: Array
) -> list[Step]:
    """Take the best-scored of the views not yet taken, until the ball is found or none is left."""
    steps, left = [first], np.ones(len(views), bool)
    while left.any() and not room.found(belief := steps[-1].belief):
        key, luck_key, draw_key, noise_key = jax.random.split(key, 4)
        information = partial(room.information, screens, belief, views, draw_key)
        scores = STRATEGIES[strategy](information, np.asarray(jax.random.uniform(luck_key, left.shape)))
        choice = np.where(left, scores, -np.inf).argmax()
        left[choice] = False
        steps.append(take(room, screens, look, belief, views[choice], noise_key))
    return steps


def take(room: Room, screens: Array, look: Callable, belief: Any, view: np.ndarray, key: Array) -> Step:
    seen = look(view, key)
    return Step(view, np.asarray(seen), np.asarray(room.update(screens, belief, view, seen)))


def ring_of_views(extent: float, stations: int, pans: tuple[float, ...]) -> np.ndarray:
    """Camera poses at about the height of a screen, all around the room."""
    poses = []
    for bearing, pan in itertools.product(
        np.linspace(0, 2 * np.pi, stations, endpoint=False), np.radians(pans)
    ):
        eye = extent * np.array([1.8 * np.cos(bearing), 1.8 * np.sin(bearing), 0.4])
        ahead = -np.array([np.cos(bearing + pan), np.sin(bearing + pan), 0.2])
        poses.append(wm.Camera.look_at(eye.tolist(), (eye + ahead).tolist(), 1, 1).pose)
    return np.array(poses)


def run(
    key: Array,
    render: wm.Renderer,
    scenes: PositiveInt = 100,
    extent: PositiveFloat = 1.2,
    cells: Annotated[int, Field(ge=2, le=256)] = 48,
    stations: PositiveInt = 12,
    pans: Annotated[tuple[float, ...], Field(min_length=1)] = (-20, 0, 20),
    depth_noise: PositiveFloat = 0.01,
    outliers: Annotated[float, Field(gt=0, lt=1)] = 0.01,
) -> wm.Result:
    """Search the same scenes by each strategy, with the same sensor, inference and rule for stopping."""
    room, views = Room(render, extent, cells, depth_noise, outliers), ring_of_views(extent, stations, pans)
    scenes_key, key, draws_key = jax.random.split(key, 3)
    records = list(itertools.islice(room.with_ball_hidden(scenes_key), scenes))

    searches: dict[str, list[list[Step]]] = {strategy: [] for strategy in STRATEGIES}
    for number, record in enumerate(records):
        first_key, search_key = jax.random.split(jax.random.fold_in(key, number))
        screens, look = record["screens"], partial(room.look, record["screens"], record["place"])
        first = take(room, screens, look, room.first_belief(record), np.array(render.camera.pose), first_key)
        for strategy, done in searches.items():
            done.append(search(room, screens, look, first, views, strategy, search_key))

    metrics: dict[str, Any] = {"scenes": scenes}
    counts = {strategy: np.array([len(steps) - 1 for steps in done]) for strategy, done in searches.items()}
    for strategy, done in searches.items():
        errors = [
            np.linalg.norm(room.best(s[-1].belief) - r["place"]) for s, r in zip(done, records, strict=True)
        ]
        metrics[f"{strategy}_views"] = counts[strategy].mean()
        metrics[f"{strategy}_correct"] = np.mean(np.less(errors, room.radius))
    metrics["views_saved"] = 1 - metrics["informed_views"] / max(metrics["random_views"], 1 / scenes)

    shown = int(counts["informed"].argmax())
    record, steps = records[shown], searches["informed"][shown]
    prior, draws = (np.asarray(room.draw(steps[at].belief, draws_key, 1024)) for at in (0, -1))
    later = steps[1:] or steps
    inferred = [room.depth(record["screens"], room.best(steps[-1].belief), step.view) for step in later]
    rows = np.column_stack([range(scenes), *counts.values()])
    return wm.Result(
        metrics,
        posterior=wm.Posterior({"place": draws}, None, {"method": "a grid", "warnings": []}, steps=0),
        prior={"place": prior},
        truth={"place": record["place"]},
        frames=(np.array([step.seen for step in later]), np.array(inferred)),
        animation=np.repeat([step.seen for step in later], max(1, round(1 / room.world.dt)), axis=0),
        figures={"The belief after each view, from above": belief_maps(room, record, steps)},
        files={"views.csv": "".join(",".join(map(str, row)) + "\n" for row in [["scene", *counts], *rows])},
        notes=[
            "Views are counted after the first, in which the ball is hidden. An answer is correct if it lies within "
            "the ball's radius of the truth.",
            f"The pictures show scene {shown}, which took the informed search longest. Its prior is the belief after "
            "the first view.",
        ],
    )
