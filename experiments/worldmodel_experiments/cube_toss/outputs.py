"""The files and pictures of a run."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse

import worldmodel as wm

from .paths import at_times, mean_errors
from .predictions import Prediction


def poses(predictions: Sequence[Prediction]) -> str:
    rows = (
        [_inert(each.toss.name), time, *pose]
        for each in predictions
        for time, pose in zip(each.time.tolist(), each.path.round(6).tolist(), strict=True)
    )
    return _csv("toss t x y z qw qx qy qz", rows)


def regions(predictions: Sequence[Prediction], scale: float) -> str:
    rows = (
        [_inert(each.toss.name), *np.hstack([each.rest, *each.ellipse(scale)]).round(6)]
        for each in predictions
    )
    return _csv("toss x y long_radius short_radius degrees", rows)


def overview(predictions: Sequence[Prediction], scale: float) -> Figure:
    """The paths of the first few tosses, and the errors of all."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(1, 2, width_ratios=(3, 2))
    for number, each in enumerate(predictions[:6]):
        radii, degrees = each.ellipse(scale)
        shift = -each.path[0, :2]
        labels = ("recorded", "predicted", "90 % region") if number == 0 else (None,) * 3
        for path, color, label in zip(
            (each.toss.landing.pose, each.path), ("black", "C0"), labels, strict=False
        ):
            axes[0].plot(
                *(path[:, :2] + shift).T, color=color, lw=1, marker="o", ms=3, markevery=[-1], label=label
            )
        region = Ellipse(
            each.rest + shift, *2 * radii, angle=degrees, color="C0", alpha=0.2, lw=0, label=labels[2]
        )
        axes[0].add_patch(region)
    axes[0].set(xlabel="x from the start (m)", ylabel="y (m)", title="Paths of the first six tosses")
    axes[0].set_aspect("equal", adjustable="datalim")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)

    landed = [each for each in predictions if each.toss.landed]
    errors = np.reshape([mean_errors(each.path, each.toss.landing.pose) for each in landed], (-1, 2))
    axes[1].scatter(1000 * errors[:, 0], errors[:, 1], s=10)
    axes[1].set(xlabel="position (mm)", ylabel="rotation (°)", title="Mean errors of each toss")
    return figure


def pictures(
    world: wm.World, render: wm.Renderer, predictions: Sequence[Prediction]
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Frames of the toss of median error, as recorded and as predicted, and both side by side as a video."""
    landed = [each for each in predictions if each.toss.landed] or predictions[:1]
    errors = [mean_errors(each.path[: len(each.toss.elapsed)], each.toss.landing.pose)[0] for each in landed]
    shown = landed[np.argsort(errors)[len(errors) // 2]]
    times = np.arange(shown.time[0], shown.time[-1] + world.dt, world.dt)[:500]
    paths = np.array(
        [
            at_times(shown.toss.landing.pose, shown.toss.landing.time, times),
            at_times(shown.path, shown.time, times),
        ]
    )
    paths[..., :2] -= shown.path[[0, -1], :2].mean(axis=0)  # into the camera's view
    draw = jax.jit(jax.vmap(lambda pose: render(world.scene(pose[None])).rgb))
    recorded, predicted = (np.asarray(draw(path)) for path in paths)
    some = np.linspace(0, len(times) - 1, 6).astype(int)
    return (recorded[some], predicted[some]), np.concatenate([recorded, predicted], axis=2)


def _inert(name: str) -> str:
    """A spreadsheet would take such a name for a formula."""
    return f"'{name}" if name.startswith(tuple("=+-@\t\r")) and not name[1:].isdigit() else name


def _csv(header: str, rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(), *rows])
    return text.getvalue()
