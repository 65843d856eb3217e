"""Watch the first depth frames, and give the probability that two bodies will touch.

The frames show where the bodies are and roughly how fast they go, but say little of the friction that may stop one
short. Forecasts are scored against what then happens, beside two baselines that start from the posterior's mean.
"""

import warnings
from typing import Annotated, Any

import jax
import numpy as np
from matplotlib.figure import Figure
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm

from .model import PRIORS, episode, extrapolate
from .scores import brier, calibration_error, plot_reliability


def run(
    key: jax.Array,
    world: wm.World,
    render: wm.Renderer,
    method: Any,
    episodes: Annotated[int, Field(ge=1, le=20_000)] = 24,
    watch: PositiveInt = 3,
    horizon: PositiveInt = 21,
    futures: PositiveInt = 64,
    depth_noise: PositiveFloat = 0.1,
) -> wm.Result:
    """Each episode is watched for `watch` frames, and then forecast for `horizon` more."""
    if len(world.bodies) != 2:
        raise ValueError(f"collision needs two bodies, not {len(world.bodies)}")
    if "depth" not in render.channels:
        raise ValueError("collision watches depth, so `channels` must include it")
    steps = watch + horizon
    args = world, render, steps, depth_noise
    collides = wm.queries.collides(world, *world.names)
    truth_key, method_key, prior_key = jax.random.split(key, 3)
    truths = wm.simulate(episode, jax.random.split(truth_key, episodes), args)

    chances, estimates, doubts = np.zeros(episodes), [], []
    for i, episode_key in enumerate(jax.random.split(method_key, episodes)):
        infer_key, forecast_key = jax.random.split(episode_key)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # they are counted instead
            try:
                posterior = wm.infer(
                    episode, {"depth": truths["depth"][i, :watch]}, method, key=infer_key, args=args
                )
            except wm.inference.InferenceError as error:
                posterior = error.posterior
        method = posterior.network or method  # a network is trained only once
        forecast = wm.forecast(episode, posterior, horizon, samples=futures, key=forecast_key, args=args)
        chances[i] = forecast.probability(collides)
        estimates.append({name: posterior.draws[name].mean(axis=0) for name in PRIORS})
        doubts += posterior.diagnostics["warnings"][:1]
        if abs(chances[: i + 1] - 0.5).argmin() == i:
            shown, shown_posterior, shown_forecast = i, posterior, forecast

    happened = truths["scene"][world.names[0]]["touched"][:, watch:, 1].any(axis=1)
    baseline = wm.batching.vmap(lambda estimate, coast_from: extrapolate(world, estimate, coast_from, steps))
    (poses, best), (_, coasting) = (
        baseline(wm.stack(estimates), np.full(episodes, coast_from)) for coast_from in (steps, watch - 1)
    )
    best, coasting = best[:, watch:].any(axis=1), coasting[:, watch:].any(axis=1)

    truth = wm.unstack(truths)[shown]
    figure = Figure(figsize=(8, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    _plot_futures(left, world, truth, shown_forecast)
    plot_reliability(right, chances, happened)
    rows = (
        ",".join(f"{x:.10g}" for x in row) for row in np.column_stack([chances, best, coasting, happened])
    )
    return wm.Result(
        {
            "episodes": episodes,
            "collision_rate": happened.mean(),
            "uncertain_share": np.mean((chances >= 0.2) & (chances <= 0.8)),
            "calibration_error": calibration_error(chances, happened),
            "brier": brier(chances, happened),
            "brier_best_estimate": brier(best, happened),
            "brier_constant_velocity": brier(coasting, happened),
            "brier_base_rate": happened.var(),
            "episodes_with_warnings": len(doubts),
        },
        posterior=shown_posterior,
        prior={
            name: jax.vmap(prior.sample)(jax.random.split(prior_key, 1000)) for name, prior in PRIORS.items()
        },
        truth={name: truth[name] for name in PRIORS},
        frames=(
            truth["depth"][:watch],
            jax.jit(jax.vmap(lambda pose: render(world.scene(pose)).depth))(poses[shown, :watch]),
        ),
        animation=truth["depth"],
        figures={"The futures of one episode, and the calibration of all": figure},
        files={
            "forecasts.csv": "\n".join(["probability,best_estimate,constant_velocity,touched", *rows, ""])
        },
        notes=[
            f"The pictures and the posterior are of the least certain episode, forecast at {chances[shown]:.0%}.",
            *(f"Inference warned in {len(doubts)} episodes. The first: {doubt}" for doubt in doubts[:1]),
        ],
    )


def _plot_futures(axes: Any, world: wm.World, truth: dict[str, Any], forecast: wm.Futures) -> None:
    collides = wm.queries.collides(world, *world.names)
    styles = [("C3", "they touch") if collides(future) else ("C0", "they miss") for future in forecast]
    lines = {}
    for record, (color, label) in zip([*forecast, truth], [*styles, ("black", "what happened")], strict=True):
        for name in world.names:
            x, y, _ = record["scene"][name]["position"].T
            alpha = 1 if record is truth else 0.4
            (lines[label],) = axes.plot(x, y, "o-", color=color, lw=0.8, ms=3, markevery=[-1], alpha=alpha)
    for name in world.names:
        axes.annotate(name, truth["scene"][name]["position"][0, :2], (0, -12), textcoords="offset points")
    axes.legend(lines.values(), lines.keys(), frameon=False, loc="lower right")
    axes.set(xlabel="x (m)", ylabel="y (m)", title=f"One forecast: {forecast.probability(collides):.0%}")
    axes.set_aspect("equal", adjustable="datalim")
