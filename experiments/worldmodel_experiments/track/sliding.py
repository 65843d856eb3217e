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
FIRST_KICK = 1.0  # m/s, which sets a body going
CONTACT_KICK, KICK = 0.15, 0.02  # the errors of the physics, after a collision and otherwise


def episode(render: wm.Renderer, guess: np.ndarray, frames: int) -> None:
    """Random kicks stand for what the physics gets wrong. Their long tails let a filter find a lost body again."""
    world, count = render.world, len(render.world.bodies)
    poses = numpyro.sample("poses", wm.NormalPose(guess, np.array([0.07, 0.07, 0.04]), 0.35).to_event(1))

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        kick = numpyro.sample("kick", dist.StudentT(3).expand([count, 3]).to_event(2))  # x, y, and about z
        size = jnp.where(scene.touched.any(axis=1, keepdims=True), CONTACT_KICK, KICK)
        size = jnp.where(t == 0, FIRST_KICK, size)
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


def simulated(key: jax.Array, render: wm.Renderer, guess: np.ndarray, frames: int, noise: float) -> Any:
    """The record of a video. Bodies start near `guess`, and are thrown at each other."""
    world, count = render.world, len(guess)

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

    return wm.unstack(wm.simulate(film, jax.random.fold_in(key, 1)[None]))[0]


def run(key: jax.Array, render: wm.Renderer, method: wm.SMC, guess: Any, video: Any, truth: Any) -> wm.Result:
    world, args = render.world, (render, guess, len(video))
    posterior = wm.infer(episode, {"depth": video}, method, key=key, args=args)
    draws = zip(world.bodies, posterior.draws["pose"].transpose(2, 1, 0, 3), strict=True)
    paths = np.array([[wm.queries.mean_pose(body, poses) for poses in path] for body, path in draws])

    metrics: dict[str, float] = {}
    found = np.column_stack([posterior.draws["friction"], posterior.draws["restitution"]])
    for index, label in enumerate([*(f"{name} friction" for name in world.names), "restitution"]):
        metrics |= {label: found[:, index].mean(), f"{label} sd": found[:, index].std()}
        if truth:
            metrics[f"{label} truth"] = np.append(truth["friction"], truth["restitution"])[index]
    if truth:
        true = truth["pose"].swapaxes(0, 1)
        metrics["position error (mm)"] = 1000 * np.median(np.linalg.norm((paths - true)[..., :3], axis=-1))
        angles = list(map(wm.queries.rotation_error, world.bodies, paths, true))
        metrics["rotation error (deg)"] = np.degrees(np.median(angles))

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


def _table(poses: np.ndarray, dt: float) -> str:
    rows = (",".join(f"{number:.6g}" for number in (frame * dt, *pose)) for frame, pose in enumerate(poses))
    return "\n".join(["t,x,y,z,qw,qx,qy,qz", *rows, ""])
