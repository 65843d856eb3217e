"""A world and a task as a brax environment, whose episodes start from a NumPyro prior."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float
from numpyro import handlers

from .._episode.simulation import RUNAWAY_SPEED
from .._episode.sites import Sites
from .._geometry.scene import Scene
from .._runtime import checks
from .._runtime.extras import require
from .._world import World
from . import _brax
from ._brax import State

STANDARD_GRAVITY = 9.81  # m/s²
ARGUMENTS = {"reset": (), "observe": ("scene",), "reward": ("scene", "action"), "done": ("scene",)}


class Env(_brax.Env):
    """A `brax.envs.Env`. Its state's `pipeline_state` is a `Scene`.

    An action is a vector of numbers from -1 to 1, as brax's policies give. `controls` scales it to `bounds`.
    Any of the four functions may call `numpyro.sample`.

    Args:
        reset: Samples the first scene of an episode, so its priors are the domain randomisation.
        observe: What the policy sees of a scene: an array, or a dict of arrays.
        reward: A number, from the scene after a step and the action that led to it.
        done: Whether a scene ends the episode. By default none does.
        steps: An episode is truncated after this many. brax's trainers take it as `episode_length`.
        bounds: The least and greatest control, each one number or an array that broadcasts to `world.action_shape`.
            By default, a free body's force along each axis is up to its weight on Earth. An actuator has its
            `ctrlrange`, or -1 to 1 if the model gives it none.
    """

    def __init__(
        self,
        world: World,
        reset: Callable[[], Scene],
        observe: Callable[[Scene], Any],
        reward: Callable[[Scene, Array], ArrayLike],
        done: Callable[[Scene], ArrayLike] | None = None,
        steps: int = 200,
        *,
        bounds: tuple[ArrayLike, ArrayLike] | None = None,
    ) -> None:
        if not isinstance(world, World):
            raise TypeError(f"Env takes a World first, not a {type(world).__name__}")
        if not world.action_shape[0]:
            raise ValueError(
                "nothing in this world is actuated: give a body actuated=True, or load a model with actuators"
            )
        done = (lambda scene: False) if done is None else done
        for name, function in {"reset": reset, "observe": observe, "reward": reward, "done": done}.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, not a {type(function).__name__}")
            try:
                inspect.signature(function).bind(*ARGUMENTS[name])
            except TypeError as error:
                raise TypeError(f"Env calls {name}({', '.join(ARGUMENTS[name])}): {error}") from None
        self._start, self._observe, self._reward, self._done = reset, observe, reward, done
        self.world, self.steps = world, checks.count("steps", steps)
        self.bounds = _checked_bounds(
            _default_bounds(world) if bounds is None else bounds, world.action_shape
        )

    def reset(self, rng: Array) -> State:
        """The first state of an episode. The same key gives the same episode."""
        start_key, key = jax.random.split(rng)
        scene, observation = self._sample_start(start_key)
        zero = jnp.zeros(())
        info = {"key": key, "steps": zero, "truncation": zero}
        return State(scene, observation, zero, zero, {"diverged": zero}, info)

    def step(self, state: State, action: ArrayLike) -> State:
        """The state one step of the world later.

        A step that diverges ends the episode with no reward and the last observation, and sets `metrics["diverged"]`.
        So it puts no NaN into a policy's weights.
        """
        keys = jax.random.split(state.info["key"], 5)
        action = self._clipped(action)
        scene = self.world.step(state.pipeline_state, self.controls(action))
        diverged = ~(jnp.isfinite(scene.pose).all() & (jnp.abs(scene.velocity) < RUNAWAY_SPEED).all())
        observation = jax.tree.map(
            lambda old, new: jnp.where(diverged, old, new), state.obs, self._observation(scene, keys[0])
        )
        reward = jnp.where(diverged, 0, _number("reward", _seeded(self._reward, keys[1], scene, action)))
        done = diverged | (_number("done", _seeded(self._done, keys[2], scene)) != 0)

        info = {**state.info, "key": keys[3]}
        if "episode_done" not in info:  # or else brax's EpisodeWrapper counts the steps, and truncates
            info["steps"] += 1
            info["truncation"] = ((info["steps"] >= self.steps) & ~done).astype(float)
            done |= info["steps"] >= self.steps
        if "first_pipeline_state" in info:
            # brax's AutoResetWrapper restarts from these. Left alone, every episode would repeat one draw.
            info["first_pipeline_state"], info["first_obs"] = self._sample_start(keys[4])
        metrics = {**state.metrics, "diverged": diverged.astype(float)}
        return State(scene, observation, reward, done.astype(float), metrics, info)

    def controls(self, action: ArrayLike) -> Float[Array, "*action_shape"]:
        """What `world.step` takes for an action: -1 is the lower bound, 1 the upper, and the rest is clipped."""
        low, high = self.bounds
        return (high + low) / 2 + (high - low) / 2 * self._clipped(action).reshape(low.shape)

    def gymnasium(self, num_envs: int | None = None) -> Any:
        """This environment as a `gymnasium.Env`, or as a `VectorEnv` that steps `num_envs` of them as one batch."""
        require("gymnasium", "gym", "Env.gymnasium")
        from ._gymnasium import GymEnv, GymVectorEnv

        return GymEnv(self) if num_envs is None else GymVectorEnv(self, checks.count("num_envs", num_envs))

    @property
    def action_size(self) -> int:
        """Three for each actuated body, or one for each actuator."""
        return self.bounds[0].size

    @property
    def observation_size(self) -> Any:
        """As in brax: the length of an array's last axis, or the shape of each array in a dict."""
        types = self._observation_types
        return (
            {name: like.shape for name, like in types.items()} if isinstance(types, dict) else types.shape[-1]
        )

    @property
    def backend(self) -> str:
        """The world's physics."""
        return self.world.physics

    @cached_property
    def _observation_types(self) -> Any:
        return jax.eval_shape(self._sample_start, jax.random.key(0))[1]

    def _sample_start(self, key: Array) -> tuple[Scene, Any]:
        scene_key, observation_key = jax.random.split(key)
        scene = _seeded(self._start, scene_key)
        if not isinstance(scene, Scene):
            raise TypeError(
                f"reset must return a Scene, which world.scene builds, not {type(scene).__name__}"
            )
        self.world._check_scene(scene)
        return scene, self._observation(scene, observation_key)

    def _observation(self, scene: Scene, key: Array) -> Any:
        seen = _seeded(self._observe, key, scene)
        if isinstance(seen, Mapping):
            return {name: _observed_array(value) for name, value in seen.items()}
        return _observed_array(seen)

    def _clipped(self, action: ArrayLike) -> Array:
        action = jnp.asarray(action, float)
        if action.shape != (self.action_size,):
            raise ValueError(f"an action has shape ({self.action_size},), not {action.shape}")
        return action.clip(-1, 1)


def _seeded(function: Callable[..., Any], key: Array, *args: Any) -> Any:
    with handlers.block(), Sites(), handlers.seed(rng_seed=key):
        try:
            return function(*args)
        except jax.errors.JAXTypeError as error:
            name = getattr(function, "__name__", function)
            error.add_note(f"Env traces {name} with JAX: use jax.numpy for NumPy, and jnp.where for `if`.")
            raise


def _observed_array(value: Any) -> Array:
    try:
        return jnp.atleast_1d(jnp.asarray(value))
    except (TypeError, ValueError):
        raise TypeError(f"observe must return an array or a dict of arrays, not {value!r:.60}") from None


def _number(name: str, value: Any) -> Array:
    if value is None or jnp.ndim(value):
        given = "None" if value is None else f"an array of shape {jnp.shape(value)}"
        raise ValueError(f"{name} must return one value, not {given}")
    return jnp.asarray(value, float)


def _default_bounds(world: World) -> tuple[np.ndarray, np.ndarray]:
    if world._linkage is not None:
        low, high = world._linkage.control_range.T
        return np.nan_to_num(low, nan=-1), np.nan_to_num(high, nan=1)
    masses = [[body._default_mass] for body in world.bodies if body.actuated]
    weights = STANDARD_GRAVITY * np.array(masses)
    return -weights, weights


def _checked_bounds(bounds: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    try:
        low, high = (np.broadcast_to(np.asarray(end, float), shape) for end in bounds)
    except (TypeError, ValueError):
        raise ValueError(
            f"bounds must be (low, high), and each must broadcast to {shape}, not {bounds!r}"
        ) from None
    if not (np.isfinite(high - low) & (low <= high)).all():
        raise ValueError(f"bounds must be finite, with low at most high, not {bounds!r}")
    return low, high
