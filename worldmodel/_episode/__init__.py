"""Episodes: the time loop, and batches of them over PRNG keys."""

from .rollouts import record, rollout
from .simulation import simulate

__all__ = ["record", "rollout", "simulate"]
