"""Sequential Monte Carlo: a tempered sampler, which over a rollout is a particle filter."""

from .method import SMC, Filter

__all__ = ["SMC", "Filter"]
