"""Three episodes: one that makes a video, one that follows its bodies, and one that explains their paths."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import worldmodel as wm

FRICTION, RESTITUTION = dist.Uniform(0.05, 0.5), dist.Uniform(0.0, 0.9)

# The usual size of a kick along x, y and z, in m/s and rad/s. The floor leaves little room to lift or tilt.
PUSH, TWIST = np.array([[0.005, 0.005, 0.001]]), np.array([[0.005, 0.005, 0.04]])
AFTER_CONTACT, AT_FIRST = 10, 25  # factors on that size, where the motion is least known
UNKNOWN_MATERIALS = 4  # and is multiplied by this, for a model whose friction is only a guess
LEVER = 2.5  # a kick also moves its body, as if it had come this many frames ago
MOST_PUSH, MOST_TWIST = 0.2, 1.0  # so that a long kick, which finds a lost body, does not also hurl it

POSE_GAIN, SPEED_GAIN = 0.5, 0.15  # the shares of an error by which `explain` returns to the tracked path


def film(world: wm.World, render: wm.Renderer, guess: jax.Array, frames: int, noise: float) -> None:
    """Bodies start near the guess, and are thrown at each other."""
    count = len(world.bodies)
    shift, yaw = jnp.split(numpyro.sample("offset", dist.Uniform(-1, 1).expand([count, 3])), [2], axis=1)
    poses = _moved(guess, 0.05 * shift, 0.5 * yaw)
    aim = poses[:, :2].mean(axis=0, keepdims=True) - poses[:, :2]
    speed = numpyro.sample("speed", dist.Uniform(4, 5).expand([count, 1]))  # in distances a second

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        numpyro.deterministic("pose", scene.pose)
        numpyro.sample("depth", wm.DepthNoise(render(scene).depth, noise, missing=0.01))
        return world.step(scene)

    wm.rollout(step, world.scene(poses, velocity=_flat(speed * aim), **materials(count)), frames)


def follow(world: wm.World, render: wm.Renderer, guess: jax.Array, frames: int, noise: float) -> None:
    """The filter's model. It knows neither the velocities nor the materials."""
    poses = numpyro.sample("poses", wm.NormalPose(guess, 0.07, 0.35).to_event(1))

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        scene = kicked(scene, t, world.dt, UNKNOWN_MATERIALS)
        numpyro.deterministic("pose", scene.pose)
        numpyro.sample("depth", sensor(render(scene).depth, noise))
        return world.step(scene)

    wm.rollout(step, world.scene(poses), frames)


def explain(world: wm.World, path: jax.Array) -> None:
    """Physics predicts each tracked position from the last, and is steered back so that errors do not pile up."""
    count = len(world.bodies)
    velocity = numpyro.sample("velocity", dist.Normal(0, 1.5).expand([count, 2]).to_event(2))
    spread = numpyro.sample("spread", dist.LogUniform(0.001, 0.03))

    def step(scene: wm.Scene, t: jax.Array) -> wm.Scene:
        predicted = scene.position[:, :2]
        error = numpyro.sample("position", dist.StudentT(4, predicted, spread).to_event(2)) - predicted
        turn = wm.pose.quaternion_multiply(path[t, :, 3:], wm.pose.quaternion_inverse(scene.quaternion))
        yaw = wm.pose.rotation_vector(turn)[:, 2:]
        steered = scene.replace(
            pose=_moved(scene.pose, POSE_GAIN * error, POSE_GAIN * yaw),
            velocity=scene.velocity + SPEED_GAIN / world.dt * _flat(error),
            angular_velocity=scene.angular_velocity + SPEED_GAIN / world.dt * _upright(yaw),
        )
        return world.step(steered)

    wm.rollout(
        step, world.separate(world.scene(path[0], velocity=_flat(velocity), **materials(count))), len(path)
    )


def materials(count: int) -> dict[str, Any]:
    return {
        "friction": numpyro.sample("friction", FRICTION.expand([count]).to_event(1)),
        "restitution": numpyro.sample("restitution", RESTITUTION),
    }


def kicked(scene: wm.Scene, t: jax.Array, dt: float, usual: float = 1) -> wm.Scene:
    """Random kicks let a filter follow the frames where its physics is off. Their long tails find a lost body."""
    noise = dist.StudentT(2).expand(scene.velocity.shape).to_event(2)
    size = jnp.where(scene.touched.any(axis=1, keepdims=True), AFTER_CONTACT, usual)
    size = jnp.where(t > 0, size + AT_FIRST * jnp.exp(-t / 3), 0)
    push, twist = size * PUSH * numpyro.sample("push", noise), size * TWIST * numpyro.sample("twist", noise)
    turn = wm.pose.quaternion_from_rotation_vector(LEVER * dt * twist)
    return scene.replace(
        position=scene.position + LEVER * dt * push,
        quaternion=wm.pose.quaternion_multiply(turn, scene.quaternion),
        velocity=scene.velocity + MOST_PUSH * jnp.tanh(push / MOST_PUSH),
        angular_velocity=scene.angular_velocity + MOST_TWIST * jnp.tanh(twist / MOST_TWIST),
    )


def sensor(depth: Any, noise: float) -> wm.DepthNoise:
    """Far more forgiving than the camera, as a smooth likelihood needs fewer stages of tempering."""
    return wm.DepthNoise(depth, 3 * noise, outliers=0.01, missing=0.01, redundancy=depth.size / 2048)


def _moved(poses: jax.Array, shift: jax.Array, yaw: jax.Array) -> jax.Array:
    turn = wm.pose.quaternion_from_rotation_vector(_upright(yaw))
    return wm.pose.make(poses[:, :3] + _flat(shift), wm.pose.quaternion_multiply(turn, poses[:, 3:]))


def _flat(xy: Any) -> jax.Array:
    return jnp.pad(xy, ((0, 0), (0, 1)))


def _upright(z: jax.Array) -> jax.Array:
    return jnp.pad(z, ((0, 0), (2, 0)))
