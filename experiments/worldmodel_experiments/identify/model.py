"""An episode of several stretches of a mechanism's motion: to fit it, to predict with, and to simulate logs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from scipy.interpolate import CubicHermiteSpline

import worldmodel as wm
from worldmodel.recordings import Log

STATE = "joint_position", "joint_velocity", "activation"


def swings(world: wm.World, priors: Any, starts: dist.Distribution, delays: Array, controls: Array) -> None:
    """One mechanism for all stretches, each from a start of its own. `Log.stepped` gives the last two arguments."""
    values = {name: numpyro.sample(name, prior) for name, prior in priors.items()}
    count = len(world.joint_names)
    noise = 1e-6 + numpyro.sample("noise", dist.LogNormal(np.log(0.02), 2).expand([count]))

    def place(start: Array) -> wm.Scene:
        state = dict(zip(STATE, jnp.split(start, [count, 2 * count]), strict=True))
        return wm.mechanisms.scene(world, values, **state)

    def step(now: wm.Scene, t: Array) -> wm.Scene:
        after, delay = jax.vmap(world.step)(now, controls[t]), delays[t][:, None]
        rate = now.joint_velocity + (after.joint_velocity - now.joint_velocity) * delay / world.dt / 2
        numpyro.sample("joints", dist.StudentT(4, now.joint_position + delay * rate, noise[None]).to_event(1))
        return after

    with numpyro.plate("stretches", delays.shape[1]):
        wm.rollout(step, jax.vmap(place)(numpyro.sample("start", starts)), len(controls))


def fit(key: Array, world: wm.World, priors: Any, logs: list[Log], method: Any) -> wm.Posterior:
    seen, delays, controls = _stepped(world, logs)
    states = [np.c_[log.position, log.with_rates().velocity] for log in logs]
    activations = np.full(world.scene().activation.size, abs(controls).max(initial=0))
    spread = np.append(np.nanstd(np.vstack(states), axis=0) / 2, activations) + 1e-3
    starts = dist.Normal(np.array([np.r_[x[0], 0 * activations] for x in states]), spread[None]).to_event(1)
    return wm.infer(swings, {"joints": seen}, method, key=key, args=(world, priors, starts, delays, controls))


def predict(world: wm.World, values: Any, logs: list[Log]) -> list[np.ndarray]:
    """The joints at each log's times, from its first row and its controls. A rate that the row lacks is 0."""
    (seen, *inputs), idle = _stepped(world, logs), world.scene().activation
    firsts = np.array([np.r_[log.position[0], np.nan_to_num(log.velocity[0]), idle] for log in logs])
    args = world, jax.tree.map(dist.Delta, values), dist.Delta(firsts, event_dim=1), *inputs
    episode = numpyro.handlers.condition(swings, {"joints": np.zeros_like(seen)})  # no readings are wanted
    scenes = wm.simulate(episode, jax.random.split(jax.random.key(0), 1), args)["scene"][world.names[0]]
    position, velocity = (scenes[name][0] for name in STATE[:2])
    curves = CubicHermiteSpline(world.dt * np.arange(len(seen)), *np.nan_to_num([position, velocity]))
    diverged = position.sum(axis=0) * 0  # NaN for a log whose simulation did, and otherwise 0
    return [curves(log.time - log.time[0])[:, index] + diverged[index] for index, log in enumerate(logs)]


def simulated(key: Array, world: wm.World, priors: Any) -> tuple[dict[str, Log], dict[str, Log], Any]:
    """Six logs to fit and two to test, of a mechanism that is drawn from the priors, and its values."""
    truth = {name: each.sample(jax.random.fold_in(key, i)) for i, (name, each) in enumerate(priors.items())}
    rng, time = np.random.default_rng(np.asarray(jax.random.key_data(key))), world.dt * np.arange(200)
    starts = rng.normal(world.scene().joint_position, 0.3, (8, 1, len(world.joint_names))).repeat(200, axis=1)
    controls = np.sin(time[:, None] * rng.uniform(2, 12, (8, 1, *world.action_shape)))
    logs = [Log(time, start, start * np.nan, each) for start, each in zip(starts, controls, strict=True)]
    starts[:] = rng.normal(predict(world, truth, logs), 1e-3)
    return {str(i): logs[i] for i in range(6)}, {str(i): logs[i] for i in (6, 7)}, truth


def _stepped(world: wm.World, logs: list[Log]) -> list[np.ndarray]:
    steps = 2 + int(max(np.ptp(log.time) for log in logs) / world.dt)
    return [np.stack(x, axis=1) for x in zip(*(log.stepped(world.dt, steps) for log in logs), strict=True)]
