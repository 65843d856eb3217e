"""An `Env` behind Gymnasium's interfaces, which keep the state themselves and take and give NumPy arrays."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Dict, Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from jaxtyping import Array

from .._geometry.scene import Scene
from ._brax import State

if TYPE_CHECKING:
    from ._env import Env


class _Stateful:
    """What one environment and a batch of them share."""

    _reset: Callable[[Array], State]
    _step: Callable[[State, np.ndarray], State]
    _batch_shape: tuple[int, ...] = ()
    _state: State | None = None

    @property
    def scene(self) -> Scene:
        """The current one, as for a renderer. In a batch, the environment is the first axis of every field."""
        return self._started.pipeline_state

    def reset(
        self: Any, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict]:
        if options:
            raise ValueError(f"reset takes no options, but was given {list(options)}")
        super().reset(seed=seed)  # type: ignore[misc]
        bits = self.np_random.integers(2**32, size=(*self._batch_shape, 2), dtype=np.uint32)
        self._state = self._reset(jax.random.wrap_key_data(bits, impl="threefry2x32"))
        return _copied(self._state.obs), {}

    def _advance(self, action: Any, space: Space) -> tuple[Any, ...]:
        """The observation, the reward, and whether the episode has terminated, was truncated, or diverged."""
        action = np.asarray(action, np.float32)
        if action.shape != space.shape:
            raise ValueError(
                f"the action has shape {action.shape}, but the action space has shape {space.shape}"
            )
        if np.isnan(action).any():
            raise ValueError("the action holds NaN")
        self._state = state = self._step(self._started, action)
        observation, reward, done, truncated, diverged = _copied(
            (state.obs, state.reward, state.done, state.info["truncation"], state.metrics["diverged"])
        )
        return observation, reward, done > truncated, truncated > 0, diverged > 0

    @property
    def _started(self) -> State:
        if self._state is None:
            raise gymnasium.error.ResetNeeded("the environment has no episode yet: call reset first")
        return self._state


class GymEnv(_Stateful, gymnasium.Env):
    """One environment. `info["diverged"]` says whether the physics ended an episode."""

    def __init__(self, env: "Env") -> None:
        self.observation_space, self.action_space = _spaces(env)
        self._reset, self._step = jax.jit(env.reset), jax.jit(env.step)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, diverged = self._advance(action, self.action_space)
        return observation, float(reward), bool(terminated), bool(truncated), {"diverged": bool(diverged)}


class GymVectorEnv(_Stateful, VectorEnv):
    """A batch of environments. As is Gymnasium's default, one that has ended is reset by its next step."""

    def __init__(self, env: "Env", num_envs: int) -> None:
        self.num_envs, self._batch_shape = num_envs, (num_envs,)
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.single_observation_space, self.single_action_space = _spaces(env)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self._reset, self._step = jax.jit(jax.vmap(env.reset)), jax.jit(partial(_step_or_reset, env))

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        observations, rewards, terminated, truncated, diverged = self._advance(actions, self.action_space)
        info = {"diverged": diverged, "_diverged": np.ones(self.num_envs, bool)}
        return observations, rewards, terminated, truncated, info


def _step_or_reset(env: "Env", states: State, actions: Array) -> State:
    def restarted(stepped: State, ended: Array) -> State:
        return jax.tree.map(partial(jnp.where, ended), env.reset(stepped.info["key"]), stepped)

    stepped, ended = jax.vmap(env.step)(states, actions), states.done > 0
    return jax.lax.cond(ended.any(), jax.vmap(restarted), lambda stepped, _: stepped, stepped, ended)


def _spaces(env: "Env") -> tuple[Space, Space]:
    """Of observations and of actions."""
    boxes = jax.tree.map(_box, env._observation_types)
    return Dict(boxes) if isinstance(boxes, dict) else boxes, Box(-1, 1, (env.action_size,), np.float32)


def _box(like: jax.ShapeDtypeStruct) -> Box:
    if like.dtype.kind in "iu":
        return Box(np.iinfo(like.dtype).min, np.iinfo(like.dtype).max, like.shape, like.dtype)
    low, high = (0, 1) if like.dtype == bool else (-np.inf, np.inf)
    return Box(low, high, like.shape, like.dtype)


def _copied(tree: Any) -> Any:
    """Wrappers write to what they are given, and JAX's own buffers are read-only."""
    return jax.tree.map(np.array, tree)
