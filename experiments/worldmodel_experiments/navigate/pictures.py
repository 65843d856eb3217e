"""What the report shows of one of the planner's episodes."""

from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

import worldmodel as wm

from .arena import ARRIVED, END, RINK, any_velocity
from .planner import forecast
from .tracker import Tracker

ROBOT, OBSTACLE, FUTURE = "#2166ac", "#f4c9a3", "#b35806"


def evidence(tracker: Tracker, record: dict[str, Any]) -> dict[str, Any]:
    """Keywords of `wm.Result`. Its posterior is of the obstacle that was nearest, halfway to the goal."""
    arena, (truth, draws) = tracker.arena, tracker.matched(record)
    path = record["scene"][arena.robot.name]["position"][:, :2]
    last = round(min(arena.outcome(record)[0] / arena.world.dt, arena.steps - 1))
    rows = np.linspace(0, last, 6).round().astype(int)[1:]
    nearest = np.linalg.norm(truth[rows[2], :, :2] - path[rows[2]], axis=1).argmin()

    def sites(state: np.ndarray) -> dict[str, np.ndarray]:
        return {"position": state[..., :2], "velocity": state[..., 2:]}

    @jax.jit
    def inferred(robot: Any, draws: Any) -> tuple[Any, Any]:
        depth = arena.render(arena.scene(robot, draws.mean(axis=0)[:, :2])).depth
        return depth, forecast(tracker, draws, jax.random.key(0))

    depths, futures = zip(*(inferred(path[row], draws[row]) for row in rows), strict=True)
    luck = np.random.default_rng(0).random((4096, 4))
    figure = Figure((2.4 * len(rows), 2.8), layout="constrained")
    for axes, row, future in zip(figure.subplots(1, len(rows)), rows, futures, strict=True):
        for place, body in zip(truth[row, :, :2], future["scene"].values(), strict=True):
            axes.add_patch(Circle(place, tracker.radius, color=OBSTACLE))
            axes.plot(*np.transpose(body["position"])[:2], color=FUTURE, lw=0.6, alpha=0.4)
        axes.plot(*path[: row + 1].T, color=ROBOT)
        axes.add_patch(Circle(path[row], arena.radii[0], color=ROBOT, zorder=3))
        axes.add_patch(Circle(record["goal"], ARRIVED, fill=False, color="green"))
        axes.set(xlim=1.2 * RINK[0] * np.array([-1, 1]), ylim=(-1.2 * END, 1.2 * END), xticks=[], yticks=[])
        axes.set(aspect="equal", title=f"{row * arena.world.dt:.1f} s")

    diagnostics = {"method": "a factored particle filter", "warnings": []}
    return {
        "posterior": wm.Posterior(sites(draws[rows[2], :, nearest]), None, diagnostics, steps=0),
        "prior": sites(np.column_stack([RINK * (2 * luck[:, :2] - 1), any_velocity(luck[:, 2:])])),
        "truth": sites(truth[rows[2], nearest]),
        "frames": (record["depth"][rows], np.array(depths)),
        "animation": record["depth"][: last + 1],
        "figures": {"The robot's path, the true obstacles, and the futures that it planned against": figure},
    }
