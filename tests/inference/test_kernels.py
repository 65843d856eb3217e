"""Each move leaves a known distribution as it is, however wrong its guesses about the scene are."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import worldmodel as wm
from worldmodel._geometry.symmetry import Symmetry
from worldmodel.inference import smc
from worldmodel.inference._sites import Layout, Site
from worldmodel.inference.smc._cues import GROUP, POINTS, Cues
from worldmodel.inference.smc._darting import dart
from worldmodel.inference.smc._schedule import Schedule
from worldmodel.inference.smc._space import Chart, Space
from worldmodel_renderers.shapes import Box, Capsule, Sphere

COUNT, SWEEPS = 4096, 24
CENTERS = wm.pose.make(0.1 * jnp.eye(3), wm.pose.quaternion_from_rotation_vector(0.5 * jnp.eye(3)))
PRIORS = {
    "poses": wm.NormalPose(CENTERS, 0.15, 0.7),
    "kicks": dist.Normal(0.2 * jnp.eye(3, 2), 0.3),
    "rate": dist.Gamma(3.0, 2.0),
    "count": dist.Poisson(4.0),
    "face": dist.Categorical(jnp.array([0.1, 0.6, 0.3])),
}
LAYOUT = Layout(
    [
        Site("poses", (3, 7), "float32", "pose"),
        Site("kicks", (3, 2), "float32", "real"),
        Site("rate", (), "float32", "positive"),
        Site("count", (), "int32", "discrete"),
        Site("face", (), "int32", "discrete", (0, 2)),
    ]
)
SPACE = Space(LAYOUT, Layout([]), 0)
EXPORTS = [getattr(smc, name) for name in smc.__all__]
MOVES = [each for each in EXPORTS if hasattr(each, "_propose") and each is not smc.Metropolis]


def upwards(latents):
    numpyro.sample("rate", dist.LogNormal(jnp.log(latents["rate"]) + 0.2, 0.5))


def log_density(point):
    values, log_jacobian = LAYOUT.values(point)
    terms = (
        jnp.where(prior.support(values[name]), prior.log_prob(values[name]), -jnp.inf).sum()
        for name, prior in PRIORS.items()
    )
    return log_jacobian + sum(terms)


@jax.jit
def accept(key, points, proposed, log_ratio):
    """The Metropolis-Hastings step, compiled once for all moves."""
    after, before = jax.vmap(jax.vmap(log_density))(jnp.stack([proposed, points]))
    accepted = (
        jnp.log(jax.random.uniform(jax.random.fold_in(key, 9), after.shape)) < after - before + log_ratio
    )
    return jnp.where(accepted[:, None], proposed, points)


@functools.cache
def cues():
    rng, symmetries = (
        np.random.default_rng(0),
        list(map(Symmetry.of, (Box((1, 2, 3)), Capsule(1, 1), Sphere(1)))),
    )
    axes, rays = (
        x / np.linalg.norm(x, axis=1, keepdims=True) for x in (rng.normal(size=(3, 4)), np.ones((POINTS, 3)))
    )
    turns = np.array([np.resize(each.turns, (GROUP, 4)) for each in symmetries])
    points, nudges = 0.1 + 0.05 * rng.normal(size=(POINTS, 3)), 0.1 + 0.1 * rng.normal(size=(POINTS, 6))
    spins, radius = np.array([each.spins for each in symmetries]), np.array([0.05, 0.1, 0.2])
    seen = Cues(np.arange(3), turns, spins, axes, radius, 0.1 * np.eye(3), points, rays, nudges, np.True_)
    return jax.tree.map(jnp.asarray, seen)


def features(points):
    poses = points[:, :21].reshape(-1, 3, 7)
    turns = wm.pose.rotation_vector(
        wm.pose.quaternion_multiply(wm.pose.quaternion_inverse(CENTERS[:, 3:]), poses[..., 3:])
    )
    parts = poses[..., :3], turns, np.linalg.norm(turns, axis=-1), points[:, 21:-1]
    return np.hstack([np.reshape(part, (len(points), -1)) for part in parts])


@pytest.fixture(scope="module")
def draws():
    def draw(key):
        keys = jax.random.split(key, len(PRIORS))
        values = {name: prior.sample(key) for (name, prior), key in zip(PRIORS.items(), keys, strict=True)}
        return jnp.append(LAYOUT.vector(values), 0)

    return jnp.split(jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 5 * COUNT)), [COUNT])


@pytest.mark.optimized
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "kernel", [*(kind() for kind in MOVES), smc.Metropolis(upwards)], ids=lambda each: type(each).__name__
)
def test_a_move_keeps_its_target(kernel, draws):
    (start, exact), schedule, seen = draws, Schedule(SPACE, [kernel]), cues()
    chart, prior, active = Chart(CENTERS[:, 3:], seen.turns, seen.spins), SPACE.moments(start), ~SPACE.seeds

    @jax.jit
    def propose(key, tuning, points):
        tuning = tuning._replace(correlation=jnp.ones_like(tuning.correlation))
        return schedule.propose(key, tuning, points, chart, seen, prior, jnp.array(active), jnp.array(0))

    tuning, end = jax.device_get(schedule.start()), start
    for key in jax.random.split(jax.random.key(1), SWEEPS):
        tuning, proposed = jax.device_get(propose(key, tuning, end))
        end = accept(key, end, proposed.points, proposed.log_ratio)
    assert (end != start).any(axis=1).mean() > 0.3  # a second swap undoes the first
    assert stats.ks_2samp(features(end), features(exact), method="asymp").pvalue.min() > 1e-4


@pytest.mark.optimized
def test_darting_keeps_its_target_whatever_the_archive(draws):
    (start, exact), seen = draws, cues()
    chart, spread = Chart(CENTERS[:, 3:], seen.turns, seen.spins), SPACE.moments(start)[1]
    archive = SPACE.displaced(exact[:64], 0.15 * jnp.array(SPACE.real | SPACE.turns)[None].repeat(64, axis=0))
    blocks = np.array(SPACE.blocks_around(np.array([0, 8, 18, 21])) * 8)
    propose, end = (
        jax.jit(lambda key, points, block: dart(key, SPACE, chart, points, archive, block, spread)),
        start,
    )
    for key, block in zip(jax.random.split(jax.random.key(1), len(blocks)), blocks, strict=True):
        end = accept(key, end, *propose(key, end, block))
    assert (end != start)[:, :21].mean(axis=0).min() > 0.3
    assert stats.ks_2samp(features(end), features(exact), method="asymp").pvalue.min() > 1e-4


def test_a_coordinate_is_named_by_its_site_and_item():
    assert [SPACE.name(each) for each in (8, 24, 27, 29)] == [
        "'poses'[1]",
        "'kicks'[1, 1]",
        "'rate'",
        "'face'",
    ]
