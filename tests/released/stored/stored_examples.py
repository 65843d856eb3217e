"""The code that the stored files beside it came from."""

import numpyro
import numpyro.distributions as dist

import worldmodel as wm


def drift(world):
    scene = world.scene(wm.pose.make()[None].at[0, 0].set(numpyro.sample("start", dist.Uniform())))
    wm.rollout(lambda scene, t: scene.replace(pose=scene.pose.at[:, 0].add(0.25)), scene, 2)


def weighing():
    numpyro.sample("reading", dist.Normal(numpyro.sample("mass", dist.Normal()), 1))


def weigh(key, method):
    posterior = wm.infer(weighing, {"reading": 1.0}, method, key=key)
    return wm.Result({"mass": posterior.draws["mass"].mean()}, posterior=posterior)
