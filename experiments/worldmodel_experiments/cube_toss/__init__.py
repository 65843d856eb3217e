"""Infer a cube's physics from tracked tosses, then predict how other tosses land.

Free flight gives gravity, the centre of mass and each toss's start state. Whole landings give friction,
restitution, size and inertia. A prediction is the median of an ensemble of noisy landings, and its region is an
ellipse around where they come to rest, scaled to hold 90 % of the training tosses.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from pydantic import Field

import worldmodel as wm

from . import outputs
from .model import edge_of, landing, landings, priors
from .paths import at_times, mean_errors
from .predictions import Prediction, region_scale
from .simulated import simulated_tosses
from .tosses import Toss, fit_flights, read_tosses, start_state

LEAST_TOSSES = 10  # fewer cannot set the size of a 90 % region
MOST_SECONDS = 5.0  # of a landing that are simulated


@dataclass(frozen=True)
class Data:
    """CSV files of pose tracks. Without `test`, every fourth toss of `train` is held out."""

    train: Path | None = None
    test: Path | None = None


def run(
    key: jax.Array,
    world: wm.World,
    render: wm.Renderer,
    method: Any,
    data: Data,
    tosses: Annotated[int, Field(ge=16, le=10_000)] = 40,
    ensemble: Annotated[int, Field(ge=8, le=4096)] = 64,
) -> wm.Result:
    """`tosses` is how many are simulated if there is no data, and `ensemble` how many landings make a prediction."""
    data_key, fit_key, ensemble_key, prior_key = jax.random.split(key, 4)
    edge = edge_of(world)
    if "rgb" not in render.channels:
        raise ValueError("cube_toss shows colour frames, so `channels` must include rgb")
    train, test, truth = _tosses(data_key, world, data, tosses)

    gravity, center = fit_flights(train, -np.asarray(world.gravity)[2], edge)
    world = replace(world, bodies=[replace(world.bodies[0], center_of_mass=center.tolist())], gravity=gravity)
    rest_height = np.median([toss.landing.pose[-1, 2] for toss in train]).astype(np.float32)
    durations = [min(toss.elapsed[-1], MOST_SECONDS) for toss in train]

    def start(toss: Toss) -> np.ndarray:
        return start_state(toss.flight, gravity, center).astype(np.float32)

    times = np.arange(0, np.median(durations) + world.dt, world.dt)
    recorded = np.array([at_times(toss.landing.pose, toss.elapsed, times) for toss in train], np.float32)
    covered = np.array([times <= duration for duration in durations], np.float32)
    starts, weights = np.array([start(toss) for toss in train]), covered / covered.sum(axis=1, keepdims=True)
    observed = {"errors": np.zeros((len(train), 2), np.float32)}
    posterior = wm.infer(
        landings, observed, method, key=fit_key, args=(world, starts, rest_height, recorded, weights)
    )

    steps = math.ceil(1.25 * max(durations) / world.dt)
    cubes = {name: posterior.draws[name] for name in priors(edge)}
    keys = jax.random.split(ensemble_key, ensemble)

    def predict(toss: Toss) -> Prediction:
        paths = wm.simulate(landing, keys, (world, steps, cubes, start(toss), rest_height))["pose"]
        return Prediction.of(toss, paths, world.dt)

    scale = region_scale([predict(toss) for toss in train])
    predictions = [predict(toss) for toss in test]

    metrics = {"train_tosses": len(train), "test_tosses": len(test), **_scores(predictions, scale, edge)}
    metrics |= {name: np.median(draws) for name, draws in cubes.items()}
    metrics |= {"gravity": gravity, **{f"center_of_mass_{axis}": center[i] for i, axis in enumerate("xyz")}}
    frames, animation = outputs.pictures(world, render, predictions)
    return wm.Result(
        metrics,
        posterior=posterior,
        prior={
            name: prior.sample(jax.random.fold_in(prior_key, i), (1000,))
            for i, (name, prior) in enumerate(priors(edge).items())
        },
        truth=truth,
        frames=frames,
        animation=animation,
        figures={"Predicted and recorded landings, from above": outputs.overview(predictions, scale)},
        files={
            "predictions.csv": outputs.poses(predictions),
            "regions.csv": outputs.regions(predictions, scale),
        },
        notes=[
            f"Fitted on {len(train)} {'simulated' if truth else 'recorded'} tosses. Each of {len(test)} others is "
            "predicted from its flight alone.",
            "The frames show the toss of median error, as recorded and as predicted. So does the animation, "
            "from left to right.",
        ],
    )


def _tosses(
    key: jax.Array, world: wm.World, data: Data, count: int
) -> tuple[list[Toss], list[Toss], dict[str, float]]:
    """Those to fit, those to predict, and the true values if they are simulated."""
    if data.train is None:
        if data.test is not None:
            raise ValueError("data.test needs data.train, the tosses to fit the cube on")
        train, truth = simulated_tosses(key, world, count)
    else:
        train, truth = read_tosses(data.train, edge_of(world)), {}
    if data.test is None:
        train, test = [toss for i, toss in enumerate(train) if i % 4 != 3], train[3::4]
    else:
        test = read_tosses(data.test, edge_of(world))
    train = [toss for toss in train if toss.landed]
    if len(train) < LEAST_TOSSES or not test:
        raise ValueError(
            f"cube_toss needs at least {LEAST_TOSSES} tosses that land to fit on, but {data.train} leaves {len(train)}"
        )
    return train, test, truth


def _scores(predictions: list[Prediction], scale: float, edge: float) -> dict[str, Any]:
    landed = [prediction for prediction in predictions if prediction.toss.landed]
    if not landed:
        return {}
    distance, angle = np.mean([mean_errors(each.path, each.toss.landing.pose) for each in landed], axis=0)
    return {
        "position_error_percent": 100 * distance / edge,
        "rotation_error_degrees": angle,
        "region_coverage": np.mean([each.miss() <= scale for each in landed]),
        "region_radius": np.mean([np.sqrt(each.ellipse(scale)[0].prod()) for each in landed]),
    }
