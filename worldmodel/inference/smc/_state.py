"""The pytree that holds one population."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ._cues import Cues
from ._factored import Donors
from ._schedule import Tuning
from ._summary import Normal, Samples
from ._target import Particle

COLD = 2.0  # the temperature at which the newest step counts with its exact likelihood


class Task(NamedTuple):
    """What a driver may change between steps.

    Attributes:
        until: How many of the episode's steps to take in.
        final: Whether the draws are wanted then, so that the last moves should be thorough.
        effort: A factor on the moves, which also makes stages finer.
        predict: Only run the next step, for the state before it, and leave its observation out.
    """

    until: Any
    final: Any
    moves: Any
    effort: Any = 1
    predict: Any = False


class Counts(NamedTuple):
    stages: Any
    sweeps: Any
    replays: Any
    rendered: Any  # steps of the episode, over all particles
    least_effective: Any
    acceptance: Any


class State(NamedTuple):
    """The particles, and all that has been learned about how to move them.

    Attributes:
        time: How many of the episode's steps have been taken in. It is -1 before the first replay.
        new: Which parts of the particles' terms are being tempered.
        held: Coordinates that stay as they are while the temperature is low.
        stage, sweep: How many stages this step has had, and how many sweeps this stage.
        impossible: What was observed has no density at any particle.
        mean, spread: Of each coordinate when it was drawn.
        summaries, samples: Of the static parameters: from before each step in the window, and after the newest.
        donors: For a filter with a lag that follows several bodies.
        reference: The rotations about which the population is charted.
        key: Turns the particles' seeds into the model's random draws.
    """

    particles: Particle
    time: Array
    temperature: Array
    new: Array
    held: Array
    stage: Array
    sweep: Array
    impossible: Array
    log_evidence: Array
    mean: Array
    spread: Array
    summaries: Normal
    samples: Samples
    donors: Donors | None
    tuning: Tuning
    cues: Cues
    reference: Array
    task: Task
    counts: Counts
    key: Array

    def log_density(self, particles: Particle | None = None) -> Array:
        """Of the present target, less a constant, at the state's own particles or at others."""
        terms = (self.particles if particles is None else particles).terms
        exact = jnp.where(self.new, jnp.maximum(self.temperature - 1, 0), 1)
        robust = jnp.where(self.new, 1 - jnp.abs(self.temperature - 1), 0)
        weights = jnp.stack([jnp.ones_like(exact), robust, exact], axis=1)[None]
        return jnp.where(weights > 0, weights * terms, 0).sum(axis=(1, 2))

    def summary(self, rows: Array | int) -> Normal:
        """From before the newest so many steps."""
        summary: Normal = jax.tree.map(lambda each: each[jnp.maximum(rows - 1, 0)], self.summaries)
        return summary

    def counted(self, **more: Any) -> Self:
        old = self.counts._asdict()
        new = {name: old[name] + jnp.asarray(count, old[name].dtype) for name, count in more.items()}
        return self._replace(counts=self.counts._replace(**new))
