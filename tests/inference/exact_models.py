"""Models whose posteriors and evidence are known exactly."""

import itertools

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import worldmodel as wm

DECAY, PROCESS, SENSOR = 0.8, 0.5, 0.4


def drifting(steps=12):
    """A linear-Gaussian state-space model with a static drift."""
    drift = numpyro.sample("drift", dist.Normal(0, 1))

    def step(x, t):
        x = numpyro.sample("x", dist.Normal(DECAY * x + drift, PROCESS))
        numpyro.sample("y", dist.Normal(x, SENSOR))
        return x

    return wm.rollout(step, 0.0, steps)


def kalman(ys):
    """The mean and covariance of (x, drift) after the last of `ys`, and the log evidence. A NaN was not seen."""
    mean, covariance, log_evidence = np.zeros(2), np.diag([0.0, 1.0]), 0.0
    move = np.array([[DECAY, 1], [0, 1]])
    for y in ys:
        mean, covariance = move @ mean, move @ covariance @ move.T + np.diag([PROCESS**2, 0])
        if not np.isnan(y):
            variance = covariance[0, 0] + SENSOR**2
            log_evidence += stats.norm(mean[0], variance**0.5).logpdf(y)
            gain = covariance[0] / variance
            mean, covariance = mean + gain * (y - mean[0]), covariance - variance * np.outer(gain, gain)
    return mean, covariance, log_evidence


def readings(steps, seed=0):
    rng, x, ys = np.random.default_rng(seed), 0.0, []
    for _ in range(steps):
        x = DECAY * x + 0.6 + PROCESS * rng.normal()
        ys.append(x + SENSOR * rng.normal())
    return np.array(ys, np.float32)


PRIOR, STAY, LEVELS = np.array([0.2, 0.5, 0.3]), np.array([0.1, 0.5, 0.9]), np.array([-1.0, 1.0])


def switching():
    """A hidden Markov model with a static discrete parameter."""
    regime = numpyro.sample("regime", dist.Categorical(jnp.asarray(PRIOR)))

    def step(on, t):
        stay = jnp.asarray(STAY)[regime]
        on = numpyro.sample("on", dist.Bernoulli(jnp.where(on, stay, 1 - stay)))
        numpyro.sample("y", dist.Normal(jnp.asarray(LEVELS)[on], 0.8))
        return on

    wm.rollout(step, 0, 6)


def enumerate_switching(ys):
    """The chance of each regime, that of being on at each step, and the log evidence."""
    paths = np.array(list(itertools.product((0, 1), repeat=len(ys))))
    stays = np.diff(paths, prepend=0) == 0
    joint = PRIOR[:, None] * np.where(stays, STAY[:, None, None], 1 - STAY[:, None, None]).prod(axis=2)
    joint *= stats.norm(LEVELS[paths], 0.8).pdf(ys).prod(axis=1)
    return joint.sum(axis=1) / joint.sum(), joint.sum(axis=0) @ paths / joint.sum(), np.log(joint.sum())
