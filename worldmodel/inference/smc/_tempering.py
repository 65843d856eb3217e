"""One stage of tempering: reweighting and resampling.

With p as the density of all that came before and of the new latents, a new observation comes in along

    p · R^τ                    for τ from 0 to 1, and then
    p · R^(2 - τ) · L^(τ - 1)  for τ from 1 to 2,

where L is its likelihood and R is the same with heavy tails. So the path ends at the exact posterior. Each rise of τ
keeps a set share of the particles effective. See Del Moral, Doucet and Jasra (2006), "Sequential Monte Carlo samplers".
"""

import jax
import jax.numpy as jnp
import numpy as np
from blackjax.smc.ess import log_ess
from blackjax.smc.resampling import systematic
from blackjax.smc.solver import dichotomy
from jax.scipy.special import logsumexp
from jaxtyping import Array

from ._state import COLD, State
from ._target import EXACT, ROBUST

EFFECTIVE_SHARE = 0.5
MAX_STAGES = 300  # for one step


def temper(key: Array, state: State) -> State:
    terms = jnp.where(state.new[None, :, None], state.particles.terms, 0).sum(axis=1)
    first_leg, count, counts = state.temperature < 1, len(terms), state.counts
    gains = jnp.where(first_leg, terms[:, ROBUST], terms[:, EXACT] - terms[:, ROBUST])
    possible = jnp.isfinite(gains) & jnp.isfinite(state.log_density())
    best = gains.max(where=possible, initial=-jnp.inf)
    gains = jnp.where(possible, gains - best, -jnp.inf)
    temperature = _next_temperature(state, gains, jnp.where(first_leg, 1.0, COLD))
    rise = temperature - state.temperature

    log_total, effective = logsumexp(rise * gains), jnp.exp(log_ess(rise * gains))
    chosen = systematic(key, jnp.exp(rise * gains - log_total), count)
    chosen = jnp.where(possible[chosen], chosen, gains.argmax())  # rounding can pick a last one of no weight
    distinct = (1 + (jnp.diff(chosen) != 0).sum()) / count
    # A stage that copied hardly any particle does not earn a new allowance of moves.
    spent = jnp.where(distinct > 0.95, jnp.minimum(state.sweep, state.task.moves * state.task.effort), 0)
    return state._replace(
        particles=jax.tree.map(lambda leaf: leaf[chosen], state.particles),
        temperature=temperature,
        stage=state.stage + 1,
        sweep=spent,
        impossible=~possible.any(),
        log_evidence=state.log_evidence + rise * best + log_total - np.log(count),
        tuning=state.tuning.resampled(distinct),
        counts=counts._replace(
            stages=counts.stages + (distinct < 1),
            least_effective=jnp.minimum(counts.least_effective, effective),
        ),
    )


def _next_temperature(state: State, gains: Array, end: Array) -> Array:
    wanted = jnp.log(jnp.isfinite(gains).sum()) + np.log(EFFECTIVE_SHARE) / jnp.sqrt(state.task.effort)
    most = jnp.log(end - state.temperature)
    least = jnp.minimum(most, jnp.log(jnp.maximum(2e-6 * state.temperature, 1e-30)))  # that float32 can add
    # With no moves between them, more stages would only add the noise of their resampling.
    least = jnp.where((state.task.moves == 0) | (state.stage >= MAX_STAGES), most, least)
    log_rise = dichotomy(lambda log_rise: log_ess(jnp.exp(log_rise) * gains) - wanted, least, most, 1e-2, 30)
    log_rise = jnp.where(jnp.isnan(log_rise), least, log_rise)
    return jnp.where(log_rise == most, end, jnp.minimum(state.temperature + jnp.exp(log_rise), end))
