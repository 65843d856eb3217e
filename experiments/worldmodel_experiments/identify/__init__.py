"""Infer a mechanism's masses, inertias, damping and friction from logs of its joints, then predict other logs."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from jaxtyping import Array
from pydantic import Field

import worldmodel as wm
from worldmodel.recordings import Log, read_logs, to_csv

from . import report
from .model import fit, predict, simulated

Time = Annotated[float, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class Data:
    """An MJCF or URDF file, and CSV logs. Without `test`, the last quarter of each segment of `train` is held out."""

    model: Path
    train: Path | None = None
    test: Path | None = None


@jax.enable_x64(True)  # in float32, rounding would seem to pin down what the data cannot
def run(key: Array, method: Any, data: Data, fields: list[str], window: Time, seconds: Time) -> wm.Result:
    """The logs are cut into stretches of `window` seconds. Up to `seconds` / joints of them are fitted."""
    world, (data_key, key) = wm.World.load(data.model, floor=False), jax.random.split(key)
    joints, start = world.joint_names, world.scene().joint_position
    if len(start) != len(joints):
        raise ValueError(f"{data.model} has a free or ball joint, but identify takes only hinges and slides")
    priors = wm.mechanisms.priors(world, fields)
    train, test, truth = _logs(data_key, world, priors, data)

    # An angle that wraps is made continuous, from the turn that is nearest the model's own start.
    angles = [log.position for log in train.values()]
    wraps = np.any([(abs(np.diff(each, axis=0)) > np.pi).any(axis=0) for each in angles], axis=0)
    lowest = np.where((np.vstack(angles) < -0.5).any(axis=0), -np.pi, 0)
    train, firsts = ([log.unwrapped(wraps, start) for log in logs.values()] for logs in (train, test))

    intervals = np.concatenate([np.diff(log.time) for log in train])
    window = max(window, 8 * np.median(intervals) if len(intervals) else 0)
    if not (stretches := [each for log in train for each in log.pieces(window)]):
        raise ValueError(f"{data.train} has no stretch of four whole rows to fit on")
    world = replace(world, dt=_time_step(intervals, window, [*train, *firsts]))
    count = min(len(stretches), math.ceil(seconds / len(joints) / window))
    stretches = [stretches[round(index)] for index in np.linspace(0, len(stretches) - 1, count)]
    posterior = fit(key, world, priors, stretches, method)

    fitted = {name: np.median(posterior.draws[name], axis=0) for name in priors}
    paths, before = (predict(world, values, firsts) for values in (fitted, {}))
    wrapped = (np.where(wraps, (path - lowest) % (2 * np.pi) + lowest, path).round(8) for path in paths)
    rows = {name: np.c_[test[name].time, path] for name, path in zip(test, wrapped, strict=True)}
    metrics, figure = report.predictions(world, firsts, paths, before)
    notes, chart, table = report.parameters(priors, posterior.draws)
    files = {"predictions.csv": to_csv(["segment", "t", *joints], rows), "parameters.csv": table}
    joints_first = sorted(priors, key=lambda name: name.rpartition(".")[0] not in joints)
    return wm.Result(
        {"fitted_seconds": sum(np.ptp(each.time) for each in stretches), **metrics},
        posterior=posterior,
        prior={name: jax.vmap(priors[name].sample)(jax.random.split(key, 1000)) for name in joints_first},
        truth=truth,
        figures={"Test segments, predicted from their first rows": figure, "What the logs pin down": chart},
        files=files | {"fitted.xml": world.to_mjcf(wm.mechanisms.scene(world, fitted))},
        notes=[*report.misfits(world, train, np.median(posterior.draws["noise"], axis=0)), *notes],
    )


def _logs(key: Array, world: wm.World, priors: Any, data: Data) -> tuple[Any, dict[str, Log], Any]:
    """The segments to fit, those to predict, and the true values if they are simulated."""
    if data.train is None:
        if data.test is not None:
            raise ValueError("data.test needs data.train, the logs to fit on")
        return simulated(key, replace(world, dt=0.01), priors)
    train = read_logs(data.train, world.joint_names, world.actuator_names)
    if data.test is None:
        test = {name: log.with_rates()[len(log.time) * 3 // 4 :] for name, log in train.items()}
        train = {name: log[: len(log.time) * 3 // 4] for name, log in train.items()}
    else:
        test = read_logs(data.test, world.joint_names, world.actuator_names)
    for name in (name for name, log in test.items() if np.isnan(log.position[0]).any()):
        raise ValueError(f"{data.test or data.train}: the first test row of {name!r} needs every joint")
    return train, test, {}


def _time_step(intervals: np.ndarray, window: float, logs: list[Log]) -> float:
    """The interval of regular logs, or a part of that of irregular ones. With steady controls, it can span rows."""
    base, usual = np.median(intervals[intervals < 1.02 * intervals.min()]), np.median(intervals)
    is_regular = base > usual / 8 and np.allclose(intervals / base, np.round(intervals / base), atol=0.02)
    dt = float(f"{base if is_regular else usual / 4:.5g}")
    is_steady = not any(np.ptp(log.control, axis=0).any() for log in logs if len(log.time))
    return dt * max(1, int(is_steady * window / 100 / dt + 1e-6))
