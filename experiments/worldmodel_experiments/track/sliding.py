"""Follow bodies on a floor, and infer their friction and restitution from how they move."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import Predictive

import worldmodel as wm

FRICTION, RESTITUTION = dist.Uniform(0.05, 0.5), dist.Uniform(0.0, 0.9)
FIRST_KICK, CONTACT_KICK, KICK = (
    1.0,
    0.15,
    0.02,
)  # in m/s: what sets a body going, and the errors of the physics


def episode(render: wm.Renderer, guess: np.ndarray, frames: int) -> None:
    """Random kicks stand for what the physics gets wrong. Their long tails let a filter find a lost body again."""
    world, count = render.world, len(render.world.bodies)
    poses = numpyro.sample("poses", wm.NormalPose(guess, np.array([0.07, 0.07, 0.04]), 0.35).to_event(1))

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        kick = numpyro.sample(
            "kick", dist.StudentT(3).expand([count, 3]).to_event(2)
        )  # along x and y, and about z
        size = jnp.where(
            t == 0, FIRST_KICK, jnp.where(scene.touched.any(axis=1, keepdims=True), CONTACT_KICK, KICK)
        )
        scene = scene.replace(
            velocity=scene.velocity + size * kick * np.array([[1, 1, 0]]),
            angular_velocity=scene.angular_velocity + size.clip(max=0.3) * kick * np.array([[0, 0, 5]]),
        )
        numpyro.deterministic("pose", scene.pose)
        numpyro.sample("depth", wm.perception.SensorNoise(render, scene))
        return world.step(scene)

    wm.rollout(step, world.separate(world.scene(poses, **materials(count))), frames)


def materials(count: int) -> dict[str, Any]:
    return {
        "friction": numpyro.sample("friction", FRICTION.expand([count]).to_event(1)),
        "restitution": numpyro.sample("restitution", RESTITUTION),
    }


def simulated(
    key: jax.Array, render: wm.Renderer, starts: dict[str, list[float]], frames: int, noise: float
) -> tuple[np.ndarray, dict[str, Any]]:
    """A video, and its truth. Bodies start near `starts`, and are thrown at each other."""
    world, guess, count = render.world, _guess(render.world, starts), len(render.world.bodies)

    def film() -> None:
        offset = numpyro.sample("offset", dist.Uniform(-1, 1).expand([count, 3]))
        turn = wm.pose.quaternion_from_rotation_vector(offset * np.array([[0, 0, 0.5]]))
        position = guess[:, :3] + offset * np.array([[0.05, 0.05, 0]])
        aim = (position.mean(axis=0, keepdims=True) - position).at[:, 2].set(0)
        speed = numpyro.sample("speed", dist.Uniform(4, 5).expand([count, 1]))  # in distances a second

        def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
            numpyro.deterministic("pose", scene.pose)
            numpyro.sample("depth", wm.DepthNoise(render(scene).depth, noise, missing=0.01))
            return world.step(scene)

        poses = wm.pose.make(position, wm.pose.quaternion_multiply(turn, guess[:, 3:]))
        wm.rollout(step, world.scene(poses, velocity=speed * aim, **materials(count)), frames)

    truth = wm.unstack(wm.simulate(film, jax.random.fold_in(key, 1)[None]))[0]
    return truth["depth"], truth


def run(
    key: jax.Array,
    render: wm.Renderer,
    method: wm.SMC,
    starts: dict[str, list[float]],
    video: Any,
    truth: dict[str, Any],
) -> wm.Result:
    world = render.world
    posterior = wm.infer(
        episode, {"depth": video}, method, key=key, args=(render, _guess(world, starts), len(video))
    )
    draws = posterior.draws["pose"].transpose(2, 1, 0, 3)
    paths = np.array(
        [[wm.queries.mean_pose(body, poses) for poses in draws[i]] for i, body in enumerate(world.bodies)]
    )

    metrics: dict[str, float] = {}
    found = np.column_stack([posterior.draws["friction"], posterior.draws["restitution"]])
    for index, label in enumerate([*(f"{name} friction" for name in world.names), "restitution"]):
        metrics |= {label: found[:, index].mean(), f"{label} sd": found[:, index].std()}
        if truth:
            metrics[f"{label} truth"] = np.append(truth["friction"], truth["restitution"])[index]
    if truth:
        true = truth["pose"].swapaxes(0, 1)
        metrics["position error (mm)"] = 1000 * np.median(np.linalg.norm((paths - true)[..., :3], axis=-1))
        metrics["rotation error (deg)"] = np.degrees(
            np.median([*map(wm.queries.rotation_error, world.bodies, paths, true)])
        )

    inferred = np.asarray(jax.jit(jax.vmap(lambda poses: render(world.scene(poses)).depth, 1))(paths))
    return wm.Result(
        metrics,
        posterior=posterior,
        prior=Predictive(materials, num_samples=2000)(key, len(world.bodies)),
        truth=truth,
        frames=(video, inferred),
        animation=np.concatenate([video, inferred], axis=2),
        files={f"track_{index}.csv": _table(path, world.dt) for index, path in enumerate(paths)},
        notes=[
            f"Followed {', '.join(world.names)} through {len(video)} frames. Bodies are numbered in that order.",
            "The animation has the video on the left, and the tracked poses on the right.",
        ],
    )


def _guess(world: wm.World, starts: dict[str, list[float]]) -> np.ndarray:
    for name in world.names:
        if len(starts.get(name, ())) not in (3, 7):
            raise ValueError(f"parameters.starts.{name} must be a position or a pose: 3 or 7 numbers")
    return np.array([(*starts[name], 1, 0, 0, 0)[:7] for name in world.names], np.float32)


def _table(poses: np.ndarray, dt: float) -> str:
    rows = (",".join(f"{number:.6g}" for number in (frame * dt, *pose)) for frame, pose in enumerate(poses))
    return "\n".join(["t,x,y,z,qw,qx,qy,qz", *rows, ""])
