"""Environments for reinforcement learning, with the interfaces of brax and Gymnasium."""

from ._env import Env

__all__ = ["Env"]
