"""Track a crate, a brick and a ball as they collide, from 100 depth frames of 64 × 64 with 5 mm of noise.

The bodies slide on a slippery floor, and a spring pulls each to the middle so that they keep meeting. A screen hangs
in front of the camera. Only episodes in which every body collides, and one is wholly hidden for at least 5 frames
in a row but none for over 30 in all, are used. The tracker's guess of each start is 10 cm and 30° off,
and it does not know the velocities. It is run with the friction known, and then has to learn that too.
"""

import argparse
import itertools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import worldmodel as wm

FRAMES, MOVING, NOISE = 100, 3, 0.005
SLIPPERY = {"mass": 1.0, "friction": 0.02, "restitution": 0.6, "actuated": True}
BODIES = [
    wm.Body.box("crate", (0.2, 0.2, 0.2), **SLIPPERY),
    wm.Body.box("brick", (0.3, 0.15, 0.1), **SLIPPERY),
    wm.Body.sphere("ball", 0.1, **SLIPPERY),
]
WORLD = wm.World(BODIES)
SEEN = wm.World([*BODIES, wm.Body.box("screen", (0.2, 0.01, 0.3), fixed=True)])  # nothing can reach it
SCREEN = wm.pose.make((0.1, -0.8, 0.6))
RENDER = wm.renderer(SEEN, wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 64, 64, 45))
HEIGHTS = jnp.array([0.1, 0.05, 0.1])

# The usual size of a kick along x, y and z, in m/s and rad/s. The floor leaves little room to lift or tilt.
PUSH, TWIST = np.array([[0.005, 0.005, 0.001]]), np.array([[0.005, 0.005, 0.04]])
AFTER_CONTACT, AT_FIRST = 10, 25  # factors on that size, where the motion is least known
LEVER = 2.5  # a kick also moves its body, as if it had come this many frames ago
MOST_PUSH, MOST_TWIST = 0.2, 1.0  # so that a long kick, which finds a lost body, does not also hurl it


def kicked(scene, t, dt):
    """Random kicks let a filter follow the frames where its physics is off. Their long tails find a lost body."""
    noise = dist.StudentT(2).expand(scene.velocity.shape).to_event(2)
    size = jnp.where(scene.touched.any(axis=1, keepdims=True), AFTER_CONTACT, 1)
    size = jnp.where(t > 0, size + AT_FIRST * jnp.exp(-t / 3), 0)
    push, twist = size * PUSH * numpyro.sample("push", noise), size * TWIST * numpyro.sample("twist", noise)
    turn = wm.pose.quaternion_from_rotation_vector(LEVER * dt * twist)
    return scene.replace(
        position=scene.position + LEVER * dt * push,
        quaternion=wm.pose.quaternion_multiply(turn, scene.quaternion),
        velocity=scene.velocity + MOST_PUSH * jnp.tanh(push / MOST_PUSH),
        angular_velocity=scene.angular_velocity + MOST_TWIST * jnp.tanh(twist / MOST_TWIST),
    )


def sensor(depth, noise):
    """Far more forgiving than the camera, as a smooth likelihood needs fewer stages of tempering."""
    return wm.DepthNoise(depth, 3 * noise, outliers=0.01, missing=0.01, redundancy=depth.size / 2048)


def look(scene):
    return RENDER(SEEN.scene(jnp.vstack([scene.pose, SCREEN])))


def advance(scene):
    return WORLD.step(scene, -4 * scene.position * jnp.array([[1, 1, 0]]))


def truth():
    angles = numpyro.sample("angles", dist.Uniform(-0.4, 0.4).expand([MOVING])) + 2 * jnp.pi / 3 * jnp.arange(
        MOVING
    )
    yaws = numpyro.sample("yaws", dist.Uniform(0, 2 * jnp.pi).expand([MOVING]))
    speeds = numpyro.sample("speeds", dist.Normal(0, 0.4).expand([MOVING, 2]))
    positions = jnp.stack([0.45 * jnp.cos(angles), 0.45 * jnp.sin(angles), HEIGHTS], axis=1)
    poses = wm.pose.make(
        positions, wm.pose.quaternion_from_rotation_vector(jnp.outer(yaws, jnp.array([0, 0, 1])))
    )

    def step(scene, t):
        frame = look(scene)
        numpyro.deterministic(
            "visible", (frame.segmentation[..., None] == jnp.arange(MOVING)[None, None]).any((0, 1))
        )
        numpyro.deterministic("pose", scene.pose)
        numpyro.sample("depth", wm.DepthNoise(frame.depth, NOISE))
        return advance(scene)

    wm.rollout(step, WORLD.scene(poses, velocity=jnp.pad(speeds, ((0, 0), (0, 1)))), FRAMES)


def tracker(guess, known):
    """The same physics, with kicks and a forgiving sensor."""
    poses = numpyro.sample("poses", wm.NormalPose(guess, 0.07, 0.35).to_event(1))
    friction = SLIPPERY["friction"] if known else numpyro.sample("friction", dist.Uniform(0, 0.2))

    def step(scene, t):
        scene = kicked(scene, t, WORLD.dt)
        numpyro.deterministic("pose", scene.pose)
        numpyro.sample("depth", sensor(look(scene).depth, NOISE))
        return advance(scene)

    wm.rollout(step, WORLD.scene(poses, friction=friction), FRAMES)


def episodes(seed, count):
    def is_hard(record):
        collide = all(body["touched"].any() for body in record["scene"].values())
        runs = [
            len(list(run))
            for column in record["visible"].T
            for seen, run in itertools.groupby(column)
            if not seen
        ]
        return (
            collide
            and max(runs, default=0) >= 5
            and record["visible"].mean(axis=0).min() >= 0.7
            and record["visible"][:5].all()
        )

    records = wm.unstack(wm.simulate(truth, jax.random.split(jax.random.key(seed), 256)))
    return [record for record in records if is_hard(record)][:count]


def rough_guess(poses, rng):
    shift, axis = (
        vector / np.linalg.norm(vector, axis=1, keepdims=True) for vector in rng.normal(size=(2, MOVING, 3))
    )
    turn = wm.pose.quaternion_from_rotation_vector(np.radians(30) * axis)
    return wm.pose.make(poses[:, :3] + 0.1 * shift, wm.pose.quaternion_multiply(turn, poses[:, 3:]))


def track(record, method, rng, known):
    """Frames per second, each frame's error in metres and degrees from only the frames up to it, and the friction."""
    guess = rough_guess(record["pose"][0], rng)
    start = time.perf_counter()
    live = method.start(tracker, key=jax.random.key(rng.integers(2**31)), args=(guess, known), retrace=False)
    rows = []
    for depth in record["depth"]:
        live.update({"depth": depth})
        draws = live.latest()
        rows.append(draws["pose"])
    poses, rate = np.stack(rows, axis=1), len(rows) / (time.perf_counter() - start)
    found = np.array(
        [
            [wm.queries.mean_pose(body, poses[:, t, i]) for i, body in enumerate(BODIES)]
            for t in range(len(rows))
        ]
    )
    angles = [
        wm.queries.rotation_error(body, found[:, i], record["pose"][:, i]) for i, body in enumerate(BODIES)
    ]
    distances = np.linalg.norm(found[..., :3] - record["pose"][..., :3], axis=-1)
    return rate, distances, np.degrees(angles).T, np.quantile(draws.get("friction", 0), (0.05, 0.95))


def report(records, method, seed, known):
    rng = np.random.default_rng(seed)
    rates, distances, angles, intervals = map(
        np.array, zip(*(track(record, method, rng, known) for record in records), strict=True)
    )
    visible = np.array([record["visible"] for record in records])
    print("== with the friction", "known" if known else "unknown")
    print(f"{len(records)} episodes, {np.median(rates):.1f} frames/s (slowest {rates.min():.1f})")
    low, high = intervals.T
    held = (low <= SLIPPERY["friction"]) & (SLIPPERY["friction"] <= high)
    if not known:
        interval = f"{np.median(low):.3f} to {np.median(high):.3f}"
        print(f"friction's 90 % interval holds the truth in {held.sum()}, and its median is {interval}")
    for i, body in enumerate(BODIES):
        each = np.median(distances[..., i], axis=1), np.median(angles[..., i], axis=1)
        print(
            f"{body.name}: median {1000 * np.median(distances[..., i]):.1f} mm, {np.median(angles[..., i]):.1f}°; "
            f"in its worst episode {1000 * each[0].max():.1f} mm, {each[1].max():.1f}°; "
            f"over 5 cm off in {np.mean(distances[..., i][visible[..., i]] > 0.05):.1%} of the frames that show it",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0, help="the settings were chosen on seed 100")
    options = parser.parse_args()
    method, records = wm.SMC(64, moves=3, lag=1), episodes(options.seed, options.episodes)
    warnings.simplefilter("ignore", UserWarning)  # a lost body is counted
    short = {name: records[0][name][:3] for name in ("depth", "pose")}
    for known in (True, False):
        track(short, method, np.random.default_rng(0), known)  # compiles
        report(records, method, options.seed, known)
