"""Cross among moving obstacles by planning over posterior futures, and then teach a network to do the same."""

from typing import Annotated, Any

import jax
import numpy as np
from flax.serialization import to_bytes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm

from .drivers import Planner, Policy, lessons, train
from .rink import ARRIVED, END, RINK, Rink


def run(
    key: jax.Array,
    render: wm.Renderer,
    episodes: PositiveInt = 16,
    demonstrations: PositiveInt = 16,
    steps: PositiveInt = 70,
    particles: Annotated[int, Field(ge=8)] = 64,
    futures: PositiveInt = 16,
    epochs: PositiveInt = 10,
    depth_noise: PositiveFloat = 0.01,
    outliers: Annotated[float, Field(gt=0, lt=1)] = 0.01,
) -> wm.Result:
    """Score three drivers on the same episodes, none of which the policy has learnt from."""
    rink = Rink(render, steps, depth_noise, outliers)
    test_key, demonstration_key, train_key = jax.random.split(key, 3)

    def planned(key: jax.Array) -> tuple[dict[str, Any], Planner]:
        planner = Planner(rink, particles, futures, jax.random.fold_in(key, steps))
        return rink.drive(planner, key), planner

    examples: list[Any] = []
    rng = np.random.default_rng(np.array(jax.random.key_data(demonstration_key)))
    for record, planner in map(planned, jax.random.split(demonstration_key, demonstrations)):
        examples += lessons(rink, record, planner.futures, rng)
    inputs, answers = map(np.vstack, zip(*examples, strict=True))
    weights, losses = train(inputs, answers, epochs, train_key)

    outcomes: dict[str, list[tuple[float, float]]] = {"planner": [], "policy": [], "straight": []}
    errors = []
    for episode_key in jax.random.split(test_key, episodes):
        record, planner = planned(episode_key)
        others = (rink.drive(driver, episode_key) for driver in (Policy(rink, weights), lambda *_: 0))
        for done, each in zip(outcomes.values(), (record, *others), strict=True):
            done.append((each["arrival"], each["first_touch"]))
        # The balls look alike, so each true one is matched with the nearest in each draw.
        draws, truth = planner.posterior.draws["position"], record["balls"]
        nearest = np.linalg.norm(draws[:, :, None] - truth[None, :, :, None], axis=-1).argmin(axis=-1)
        places = np.take_along_axis(draws, nearest[..., None], axis=2).mean(axis=0)
        errors.append(np.linalg.norm(places - truth, axis=-1))

    metrics: dict[str, Any] = {"episodes": episodes}
    table = ["driver,episode,arrival,first_touch\n"]
    for driver, done in outcomes.items():
        times = [arrival for arrival, touch in done if arrival < touch]
        metrics[f"{driver}_success"] = len(times) / episodes
        metrics[f"{driver}_seconds"] = round(np.mean(times), 3) if times else None
        table += [f"{driver},{i},{arrival:g},{touch:g}\n" for i, (arrival, touch) in enumerate(done)]
    metrics["tracking_error_mm"] = 1000 * np.median(np.vstack(errors))
    rows = np.linspace(0, len(places) - 1, 6).round().astype(int)[1:]
    inferred = [render(rink.scene(record["robot"].position[row], places[row])).depth for row in rows]
    return wm.Result(
        metrics | {"first_loss": losses[0], "last_loss": losses[-1]},
        posterior=planner.posterior,
        frames=(record["depth"][rows], np.array(inferred)),
        animation=record["depth"],
        figures={"The robot's path, the true balls, and their forecasts": plot(rink, record, planner, rows)},
        files={"outcomes.csv": "".join(table), "policy.msgpack": to_bytes(weights)},
        notes=[
            "A success is to reach the goal in time without being touched. Seconds are the mean over successes.",
            "The pictures and the posterior are of the planner's last episode.",
        ],
    )


def plot(rink: Rink, record: dict[str, Any], planner: Planner, rows: np.ndarray) -> Figure:
    figure, (path, _, goal) = Figure((2.4 * len(rows), 2.8), layout="constrained"), record["robot"]
    for axes, row in zip(figure.subplots(1, len(rows)), rows, strict=True):
        for place, ball in zip(record["balls"][row], planner.futures[row]["scene"].values(), strict=True):
            axes.add_patch(Circle(place, rink.radii[1], color="#f4c9a3"))
            axes.plot(*ball["position"].T[:2], color="#b35806", lw=0.6, alpha=0.4)
        axes.plot(*path[: row + 1].T, color="#2166ac")
        axes.add_patch(Circle(path[row], rink.radii[0], color="#2166ac", zorder=3))
        axes.add_patch(Circle(goal[row], ARRIVED, fill=False, color="green"))
        axes.set(xlim=1.2 * RINK[0] * np.array([-1, 1]), ylim=(-1.2 * END, 1.2 * END), xticks=[], yticks=[])
        axes.set(aspect="equal", title=f"{row * rink.world.dt:.1f} s")
    return figure
