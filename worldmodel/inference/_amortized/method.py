"""Simulate episodes, and train a network on them by maximum likelihood."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ..._runtime import checks
from ..._runtime.chunks import ChunkedMap
from ..._runtime.programs import Program
from .._conditioning import Data, Structure
from .._posterior import Posterior, numpy_generator
from .._problem import Problem
from .._progress import Report, bar
from .._sites import Layout
from .density import Density
from .network import PosteriorNetwork, without_gaps
from .survey import Survey

MAX_BYTES = 2**33  # of simulated observations, which are all held in memory
BATCH = 128
LEARNING_RATE = 2e-3
PATIENCE = 8  # epochs without a better validation loss, after which the learning rate falls
FALLS = 3  # and training stops when it would fall this many times


@dataclass(frozen=True)
class Amortized:
    """Train a network on simulated episodes. It never evaluates a likelihood, so it needs only a simulator.

    The network is in the posterior's `network`, and answers any later observation of the same shape.

    Masked entries of an observed site are ignored. It refuses what simulations cannot show: a `scale`, an improper
    prior, and a mask that depends on other sites. `redundancy` has no effect, and it warns of that.

    Attributes:
        simulations: How many episodes to draw. A tenth are held out, to decide when to stop.
        sites: The latents to learn. By default, all.
        epochs: The most passes over the simulations.
    """

    simulations: int = 10_000
    sites: Sequence[str] | None = None
    _: KW_ONLY
    epochs: int = 500

    def __post_init__(self) -> None:
        if checks.count("simulations", self.simulations) < 100:
            raise ValueError(f"simulations must be at least 100, not {self.simulations}")
        checks.count("epochs", self.epochs)

    def __call__(self, problem: Problem, key: Array) -> Posterior:
        latents = {site.name: site for site in problem._latents}
        names = (
            list(latents)
            if self.sites is None
            else [self.sites]
            if isinstance(self.sites, str)
            else self.sites
        )
        for name in set(names) - set(latents):
            raise ValueError(f"sites names {name!r}, which is not a latent. {checks.choices(name, latents)}")
        observed = without_gaps(problem._data.static | problem._data.series)
        if not names or not observed or problem._structure.model.scores_itself:
            raise ValueError(
                "Amortized needs a latent, and needs all the data in `observed`, not in the model's obs= or factor"
            )
        if (needed := self.simulations * sum(value.nbytes for value in observed.values())) > MAX_BYTES:
            raise ValueError(
                f"{self.simulations:,} simulations would take {needed / 2**30:.1f} GiB, "
                f"but the limit is {MAX_BYTES / 2**30:.0f} GiB"
            )

        layout = Layout(latents[name] for name in names)
        density = Density(layout)
        simulate_key, train_key, key = jax.random.split(key, 3)
        with bar("Amortized") as report:
            survey = Survey(problem)
            masks, _ = survey.check(problem)
            for name, mask in masks.items():
                survey.check_unread(problem, name, mask, simulate_key)
            report(0, f"simulating {self.simulations:,} episodes")
            keys = jax.random.split(simulate_key, self.simulations)
            examples = _simulate(problem, layout, observed, masks, keys)
            report(0, "compiling")
            circular = [name for name in observed if problem._structure.model.sites[name].kind == "circular"]
            scaling = density.fit_scaling(*examples, masks, circular)
            weights, training = _train(
                density, jax.tree.map(jnp.asarray, scaling), examples, train_key, self.epochs, report
            )
        return PosteriorNetwork(layout.sites, scaling, weights, training)(problem, key)


Examples = tuple[dict[str, np.ndarray], np.ndarray]


def _simulate(
    problem: Problem,
    layout: Layout,
    observed: dict[str, np.ndarray],
    masks: dict[str, np.ndarray],
    keys: Array,
) -> Examples:
    """Observations and the latents behind them, without the episodes that diverged."""
    model, whole = problem._structure.model, problem._structure.whole
    wanted = [*observed, *layout.indices]
    per_step = {} if whole else model.within
    static = tuple(model.sites[name] for name in wanted if name not in per_step)
    unobserved = Structure(
        model, static, tuple(per_step[name] for name in wanted if name in per_step), whole, True
    )

    def example(key: Array, arrays: list[Array]) -> tuple[dict[str, Array], Array]:
        values = unobserved.draw(Data(arrays, {}, {}), problem.steps, key, lambda scorer: scorer.values)
        seen = {
            name: values[name][: len(like)] if like.ndim else values[name] for name, like in observed.items()
        }
        seen |= {name: jnp.where(mask, seen[name], 0) for name, mask in masks.items()}
        return seen, layout.vector(values)

    examples = ChunkedMap(example)(keys, problem._data.arrays)
    sound = np.all(
        [np.isfinite(leaf).reshape(len(leaf), -1).all(axis=1) for leaf in jax.tree.leaves(examples)], axis=0
    )
    if sound.mean() < 0.5:
        raise ValueError(f"{1 - sound.mean():.0%} of the simulations hold values that are not finite")
    return examples if sound.all() else jax.tree.map(itemgetter(sound), examples)


def _train(
    density: Density, scaling: Any, examples: Examples, key: Array, epochs: int, report: Report
) -> tuple[Any, dict[str, Any]]:
    """The running average of the weights that did best on held-out examples, and a few figures."""
    count, rng = len(examples[1]), numpy_generator(key)
    held_out, training = np.split(np.arange(count), [count // 10])
    size = min(BATCH, len(training))
    batches = len(training) // size
    optimizer = optax.chain(optax.clip_by_global_norm(5.0), optax.scale_by_adam())

    def losses(weights: Any, batch: Any) -> Array:
        def loss(observed: dict[str, Array], vector: Array) -> Array:
            return -density.log_prob(scaling, weights, density.encode(scaling, weights, observed), vector)

        return jax.vmap(loss)(*batch)

    @partial(Program, donate_argnums=0)
    def update(state: Any, batch: Any, rate: float) -> Any:
        weights, average, moments = state
        direction, moments = optimizer.update(
            jax.grad(lambda weights: losses(weights, batch).mean())(weights), moments
        )
        weights = jax.tree.map(lambda weight, change: weight - rate * change, weights, direction)
        return weights, optax.incremental_update(weights, average, 1 / min(2 * batches, 200)), moments

    evaluate = Program(losses)

    def take(rows: np.ndarray) -> Any:
        return jax.tree.map(itemgetter(rows), examples)

    def validate(weights: Any) -> float:
        rows = np.resize(held_out, (-(-len(held_out) // size), size))
        return float(
            np.concatenate([evaluate(weights, take(batch)) for batch in rows])[: len(held_out)].mean()
        )

    weights = Program(density.init)(key, scaling["mean"])
    best, best_loss = jax.tree.map(np.array, weights), validate(weights)
    state = weights, jax.tree.map(jnp.array, best), optimizer.init(weights)
    falls = stale = epoch = 0
    while epoch < epochs and falls < FALLS:
        # For the progress bar: the epochs of patience that remain, and up to half as many again as so far.
        total = min(epochs, epoch + (FALLS - falls) * (PATIENCE + epoch / (2 * FALLS)))
        for done, rows in enumerate(rng.permutation(training)[: batches * size].reshape(batches, size)):
            state = update(state, take(rows), LEARNING_RATE / 3**falls)
            report((epoch + done / batches) / total, f"epoch {epoch + 1}, held-out loss {best_loss:.3f}")
        loss, epoch, stale = validate(state[1]), epoch + 1, stale + 1
        if loss < best_loss:
            stale = 0 if loss < best_loss - 1e-3 else stale
            best, best_loss = jax.tree.map(np.array, state[1]), loss
        if stale >= PATIENCE:
            falls, stale = falls + 1, 0
    return best, {"simulations": count, "epochs": epoch, "validation_loss": best_loss}
