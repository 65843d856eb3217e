"""Run the README's episode backwards, over truths drawn from its prior, with `SMC()` and no other setting.

one       poses from the first frame
ten       poses and friction from ten frames, and its cost against `simulate`
six       six bodies, among them a mesh and twins, from the first frame
policy    the README's own episode from ten frames, with its network's actions not observed
tutorial  the tutorial's friction, at its own settings
wrong     a crate of the wrong size, and a body that the world leaves out, from the first frame

A truth is right if each body that covers 10 pixels of some frame is within 4.5 deviations or 1 mm along each axis,
and friction is within 4.5 deviations. Positions are judged after `separate`.
"""

import argparse
import resource
import tempfile
import time
import warnings
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import trimesh
from inference_models import CAMERA

import worldmodel as wm

CRATE = wm.Body.box("crate", size=(0.2, 0.15, 0.1), mass=1.0)
PILL = wm.Body.capsule("pill", radius=0.06, length=0.2)
ROBOT = wm.Body.sphere("robot", radius=0.1, actuated=True)
ANYWHERE = wm.UniformPose((-0.5, -0.5, 0.2), (0.5, 0.5, 0.5))


def episode_of(bodies, policy=None):
    world = wm.World(bodies, dt=0.04)
    render = wm.renderer(world, CAMERA)

    def episode():
        poses = numpyro.sample("poses", ANYWHERE.expand([len(bodies)]).to_event(1))
        friction = numpyro.sample("friction", dist.Uniform(0.1, 0.9))
        start = world.separate(world.scene(poses, friction=friction))
        numpyro.deterministic("position", start.position)

        def step(scene, t):
            depth = numpyro.sample("depth", wm.DepthNoise(render(scene).depth, sigma=0.01))
            if policy is None:
                return world.step(scene)
            return world.step(scene, numpyro.sample("action", dist.Normal(policy(depth), 0.1).to_event(1)))

        return wm.rollout(step, start, steps=20)

    def in_view(record, frames):
        poses = [
            np.hstack([body["position"], body["quaternion"]])[:frames] for body in record["scene"].values()
        ]
        labels = np.asarray(segment(np.stack(poses, axis=1)))
        return (labels[..., None] == np.arange(len(bodies))).sum(axis=(1, 2)).max(axis=0) >= 10

    segment = jax.jit(jax.vmap(lambda poses: render(world.scene(poses)).segmentation))
    return episode, in_view


def truths(episode, options, count):
    keys = jax.random.split(jax.random.key(options.seed), options.truths or count)
    return list(enumerate(wm.unstack(wm.simulate(episode, keys))))


def solve(episode, depth, index, method=None):
    """The posterior, whether it came with an error, and the seconds that it took."""
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        try:
            posterior, raised = (
                wm.infer(episode, {"depth": depth}, method, key=jax.random.key(index)),
                False,
            )
        except wm.inference.InferenceError as error:
            posterior, raised = error.posterior, True
    return posterior, raised, time.perf_counter() - start


def compare(draws, truth, slack=0.0):
    """For each number: whether it is right, whether its 90 % interval holds the truth, and its error in deviations."""
    error, (low, high) = np.abs(draws.mean(axis=0) - truth), np.quantile(draws, (0.05, 0.95), axis=0)
    return (
        error <= np.maximum(4.5 * draws.std(axis=0), slack),
        (low <= truth) & (truth <= high),
        error / draws.std(axis=0),
    )


def run(options, bodies, frames, count, policy=None, twins=()):
    episode, in_view = episode_of(bodies, policy)
    rows, world = [], wm.World(bodies)
    for index, truth in truths(episode, options, count):
        posterior, raised, seconds = solve(episode, truth["depth"][:frames], index)
        draws, seen, found = posterior.draws["position"].copy(), in_view(truth, frames), posterior.diagnostics
        swapped = np.nan
        if twins:
            straight, crossed = (
                ((draws[:, twins] - truth["position"][way]) ** 2).sum(axis=(1, 2))
                for way in (twins, twins[::-1])
            )
            draws[:, twins] = np.where(
                (crossed < straight)[:, None, None], draws[:, twins[::-1]], draws[:, twins]
            )
            # `separate` lifts bodies in their order. Where that tells the twins apart, one way round is rare.
            order = np.arange(len(bodies))
            order[twins] = twins[::-1]
            other_way = world.separate(world.scene(truth["poses"][order])).position[order]
            if np.allclose(other_way, truth["position"], atol=1e-5):
                swapped = (crossed < straight).mean()
        right, covered, errors = compare(draws[:, seen], truth["position"][seen], 1e-3)
        grip = compare(posterior.draws["friction"], truth["friction"])
        right = right.all() and grip[0] and not raised
        rows.append(
            (
                right,
                raised,
                bool(found["warnings"]),
                covered,
                grip[1],
                found["simulated_steps"],
                seconds,
                swapped,
            )
        )
        if options.verbose:
            verdict, cost = "right" if right else "error" if raised else "WRONG", found["simulated_steps"]
            print(
                f"{index}: {verdict}, positions {errors.max():.1f} sd off, friction {grip[2]:.1f} sd off, "
                f"{cost:,} steps, {found['retries']} retries, {seconds:.1f} s",
                *found["warnings"],
                flush=True,
            )
    right, raised, warned, covered, grip, steps, seconds, swapped = zip(*rows, strict=True)
    print(f"right in {sum(right)} of {len(rows)}, with {sum(raised)} errors; {sum(warned)} warned")
    print(
        f"90 % intervals hold {np.concatenate(covered).mean():.1%} of positions, and friction in {sum(grip)}"
    )
    print(
        f"median {np.median(steps):,.0f} steps in {np.median(seconds):.1f} s; mean {np.mean(steps):,.0f} steps"
    )
    if twins:
        both, alike = np.sum(np.abs(np.array(swapped) - 0.5) < 0.4), np.isfinite(swapped).sum()
        print(f"twins both ways round in {both} of the {alike} that `separate` treats alike")
    return episode, np.median(np.divide(seconds, steps))


def one(options):
    run(options, [CRATE, PILL, ROBOT], 1, 100)


def ten(options):
    episode, seconds_a_step = run(options, [CRATE, PILL, ROBOT], 10, 30)
    print(f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB")
    keys = jax.random.split(jax.random.key(0), 1024)
    wm.simulate(episode, keys)
    start = time.perf_counter()
    wm.simulate(episode, keys)
    print(
        f"a step takes {seconds_a_step * 20 * len(keys) / (time.perf_counter() - start):.2f}× as long as in simulate"
    )


def six(options):
    mug = wm.Body.mesh("mug", Path(__file__).parents[1] / "configs/meshes/mug.ply")
    more = [wm.Body.cylinder("can", radius=0.08, length=0.2), mug, wm.Body.sphere("twin", radius=0.1)]
    run(options, [CRATE, PILL, ROBOT, *more], 1, 20, twins=[2, 5])


def policy(options):
    net = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(3)])
    params = net.init(jax.random.key(0), jnp.zeros(64 * 64))
    cube = wm.Body.box("crate", size=(0.2, 0.2, 0.2), mass=1.0)
    run(options, [cube, PILL, ROBOT], 10, 10, lambda depth: net.apply(params, depth.ravel()))


def tutorial(options):
    with tempfile.TemporaryDirectory() as folder:
        trimesh.creation.box((200, 160, 100)).export(path := Path(folder) / "block.stl")
        world = wm.World([wm.Body.mesh("block", path, scale=0.001), wm.Body.sphere("pin", radius=0.08)])
    render = wm.renderer(world, wm.Camera.look_at((0, -1.2, 0.8), (0, 0, 0.05), 48, 48), channels=["depth"])
    poses = wm.pose.make(jnp.array([(-0.4, 0, 0.05), (0.2, 0, 0.08)]))

    def episode():
        def step(scene, t):
            numpyro.sample("depth", wm.DepthNoise(render(scene).depth, sigma=0.02, outliers=0.01))
            return world.step(scene)

        friction = numpyro.sample("friction", dist.Uniform(0.1, 0.5))
        wm.rollout(step, world.scene(poses, friction=friction, velocity={"block": (1.5, 0, 0)}), steps=25)

    right = []
    for index, truth in truths(episode, options, 10):
        posterior, raised, _ = solve(episode, truth["depth"][:6], index, wm.SMC(64))
        right.append(compare(posterior.draws["friction"], truth["friction"])[0] and not raised)
    print(f"right in {sum(right)} of {len(right)}")


def wrong(options):
    episode, _ = episode_of([CRATE, PILL, ROBOT])
    larger = wm.Body.box("crate", size=(0.24, 0.18, 0.12), mass=1.0)
    extra = wm.Body.cylinder("can", radius=0.05, length=0.15)
    for name, bodies, odd in (
        ("20 % too small", [larger, PILL, ROBOT], 0),
        ("left out", [CRATE, PILL, ROBOT, extra], 3),
    ):
        (world, in_view), results = episode_of(bodies), []
        for index, truth in truths(world, options, 20):
            posterior, raised, seconds = solve(episode, truth["depth"][:1], index)
            said = any("does not explain" in text for text in posterior.diagnostics["warnings"])
            results.append((said, raised, in_view(truth, 1)[odd], seconds))
            if options.verbose:
                print(index, results[-1], *posterior.diagnostics["warnings"], flush=True)
        said, raised, visible, seconds = np.array(results).T
        print(
            f"a body {name}: reported in {said.sum():.0f} of {len(said)}, {raised.sum():.0f} times with an error; "
            f"it was in view in {visible.sum():.0f}; median {np.median(seconds):.1f} s"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ten, one, six, policy, tutorial, wrong)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--truths", type=int)
    parser.add_argument("--seed", type=int, default=2, help="the sampler was tuned on seeds 0, 1 and 100")
    parser.add_argument("--verbose", action="store_true")
    options = parser.parse_args()
    for part in options.parts:
        print(f"== {part}", flush=True)
        parts[part](options)
