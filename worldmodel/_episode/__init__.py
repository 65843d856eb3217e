"""Episodes: the time loop, and batches of them over PRNG keys."""

from .rollouts import record, rollout
from .simulation import simulate, simulate_ragged

__all__ = ["record", "rollout", "simulate", "simulate_ragged"]
