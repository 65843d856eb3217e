"""Watch the first depth frames, and give the probability that two bodies will touch.

The frames show where the bodies are and roughly how fast they go, but say little of the friction that may stop one
short. Forecasts are scored against what then happens, beside two baselines that start from the posterior's mean.
"""

import warnings
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from pydantic import Field, PositiveFloat, PositiveInt

import worldmodel as wm
from worldmodel_renderers.shapes import Box, Sphere

# The first body goes along x and the second along y. Each has a position and a velocity on the floor.
PRIORS = {
    "position": dist.Normal(np.array([(-0.45, 0.0), (0.0, -0.6)]), 0.04).to_event(2),
    "velocity": dist.Normal(np.array([(1.2, 0.0), (0.0, 0.8)]), 0.15).to_event(2),
    "friction": dist.Uniform(0.05, 0.5),
}


def episode(world: wm.World, render: wm.Renderer, steps: int, depth_noise: float) -> None:
    """Two bodies are thrown along the floor, on paths that cross. A box slides, and a ball rolls."""
    position, velocity, friction = (numpyro.sample(name, prior) for name, prior in PRIORS.items())
    heights, spins = np.transpose([height_and_spin(body) for body in world.bodies])
    velocity = jnp.pad(velocity, ((0, 0), (0, 1)))
    start = world.scene(
        wm.pose.make(jnp.column_stack([position, heights])),
        velocity=velocity,
        angular_velocity=spins[:, None] * jnp.cross(jnp.array([(0.0, 0.0, 1.0)]), velocity),
        friction=friction,
    )

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        numpyro.sample("depth", wm.DepthNoise(render(scene).depth, depth_noise, outliers=0.01))
        return world.step(scene)

    wm.rollout(step, start, steps)


def height_and_spin(body: wm.Body) -> tuple[float, float]:
    """The height of its middle, and the radians that it turns for each metre."""
    match body.shape:
        case Box(size):
            return size[2] / 2, 0.0
        case Sphere(radius):
            return radius, 1 / radius
    raise ValueError(f"collision needs boxes or spheres, which {body.name!r} is not")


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
    args, collides = (world, render, watch + horizon, depth_noise), wm.queries.collides(world, *world.names)
    sizes = episodes, episodes, 1000
    keys, method_keys, prior_keys = map(jax.random.split, jax.random.split(key, 3), sizes)
    truths = wm.simulate(episode, keys, args)

    chances, means, warned = np.zeros(episodes), [], []
    for i, (infer_key, forecast_key) in enumerate(map(jax.random.split, method_keys)):
        seen = {"depth": truths["depth"][i, :watch]}
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # they are counted instead
            try:
                posterior = wm.infer(episode, seen, method, key=infer_key, args=args)
            except wm.inference.InferenceError as error:
                posterior = error.posterior
        method = posterior.network or method  # a network is trained only once
        forecast = wm.forecast(episode, posterior, horizon, samples=futures, key=forecast_key, args=args)
        chances[i] = forecast.probability(collides)
        means.append({name: posterior.draws[name].mean(axis=0) for name in PRIORS})
        warned += posterior.diagnostics["warnings"][:1]
        if abs(chances[: i + 1] - 0.5).argmin() == i:
            shown, shown_posterior, shown_futures = i, posterior, forecast

    def started_at(values: dict[str, Any]) -> None:
        numpyro.handlers.substitute(episode, values)(*args)

    def touch(records: dict[str, Any], first: int) -> np.ndarray:
        return records["scene"][world.names[0]]["touched"][:, first : first + horizon, 1].any(axis=1)

    # The second baseline goes on from the first one's last watched frame, with no friction.
    best = wm.simulate(started_at, keys, (wm.stack(means),), in_axes=(0,))
    last = {
        name: np.stack([best["scene"][body][name][:, watch - 1, :2] for body in world.names], axis=1)
        for name in ("position", "velocity")
    }
    coasting = wm.simulate(started_at, keys, (last | {"friction": np.zeros(episodes)},), in_axes=(0,))
    happened, truth, guess = touch(truths, watch), wm.unstack(truths)[shown], wm.unstack(best)[shown]
    table = np.column_stack([chances, touch(best, watch), touch(coasting, 1), happened])
    brier = ((table[:, :3] - table[:, 3:]) ** 2).mean(axis=0)
    bins = reliability(chances, happened)
    rows = "".join(",".join(f"{value:.10g}" for value in row) + "\n" for row in table)
    inferred = np.array([render(world.restore(guess["scene"], t)).depth for t in range(watch)])
    return wm.Result(
        {
            "episodes": episodes,
            "collision_rate": happened.mean(),
            "uncertain_share": np.mean((chances >= 0.2) & (chances <= 0.8)),
            "calibration_error": np.average(abs(bins[1] - bins[2]), weights=bins[0]),
            **dict(zip(("brier", "brier_best_estimate", "brier_constant_velocity"), brier, strict=True)),
            "brier_base_rate": happened.var(),
            "episodes_with_warnings": len(warned),
        },
        posterior=shown_posterior,
        prior={name: jax.vmap(prior.sample)(prior_keys) for name, prior in PRIORS.items()},
        truth={name: truth[name] for name in PRIORS},
        frames=(truth["depth"][:watch], inferred),
        animation=truth["depth"],
        figures={"One episode's futures, and the calibration": plot(world, truth, shown_futures, bins)},
        files={"forecasts.csv": "probability,best_estimate,constant_velocity,touched\n" + rows},
        notes=[
            f"The pictures and the posterior are of the least certain episode, forecast at {chances[shown]:.0%}.",
            *(f"Inference warned in {len(warned)} episodes. The first: {first}" for first in warned[:1]),
        ],
    )


def reliability(chances: np.ndarray, happened: np.ndarray) -> np.ndarray:
    """For each of ten equal bins that has forecasts: their number, their mean, and how often the event happened."""
    counts, *sums = (np.histogram(chances, 10, (0, 1), weights=w)[0] for w in (None, chances, 1.0 * happened))
    return np.array([counts, *(sums / counts.clip(1))])[:, counts > 0]


def plot(world: wm.World, truth: dict[str, Any], futures: wm.Futures, bins: np.ndarray) -> Figure:
    figure, collides = Figure((8, 4), layout="constrained"), wm.queries.collides(world, *world.names)
    left, right = figure.subplots(1, 2)
    for name in world.names:
        for future in futures:
            x, y, _ = future["scene"][name]["position"].T
            left.plot(x, y, "o-C3" if collides(future) else "o-C0", lw=0.8, ms=3, markevery=[-1], alpha=0.4)
        x, y, _ = truth["scene"][name]["position"].T
        left.plot(x, y, "o-k", lw=0.8, ms=3, markevery=[-1])
        left.annotate(name, (x[0], y[0]), (0, -12), textcoords="offset points")
    keys = [left.plot([], f"o-{color}", lw=0.8, ms=3)[0] for color in ("C3", "C0", "k")]
    left.legend(keys, ["they touch", "they miss", "what happened"], frameon=False, loc="lower right")
    left.set(xlabel="x (m)", ylabel="y (m)", title=f"One forecast: {futures.probability(collides):.0%}")
    left.set_aspect("equal", adjustable="datalim")

    counts, forecast, actual = bins
    right.plot((0, 1), (0, 1), color="0.7", lw=1)
    right.errorbar(forecast, actual, 2 * np.sqrt(forecast * (1 - forecast) / counts), fmt="o", ms=4, lw=1)
    right.set(xlabel="forecast", ylabel="share that touched, ± 2 standard errors", aspect="equal")
    right.set(title=f"{counts.sum():,.0f} episodes", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    return figure
