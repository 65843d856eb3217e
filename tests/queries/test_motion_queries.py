"""Contacts and rest, against the closed forms for sliding."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel import queries

RADIUS, GAP, GRAVITY = 0.05, 0.4, 9.81
WORLD = wm.World(
    [
        wm.Body.sphere("puck", radius=RADIUS, friction=0, restitution=1),
        wm.Body.sphere("post", radius=RADIUS, friction=0, restitution=1, fixed=True),
        wm.Body.box("crate", size=(0.2, 0.2, 0.1), friction=0.3),
    ],
    dt=0.05,
)
STEPS = 21


def episode():
    speed = numpyro.sample("speed", dist.Uniform(0, 2))
    poses = wm.pose.make(jnp.array([(0, 0, RADIUS), (GAP + 2 * RADIUS, 0, RADIUS), (0, 1, 0.05)]))
    along_x = speed * jnp.array([1, 0, 0])
    start = WORLD.scene(poses, velocity={"puck": along_x, "crate": 2 * along_x})
    return wm.rollout(lambda scene, t: WORLD.step(scene), start, STEPS)


@pytest.fixture(scope="module")
def futures():
    return wm.Futures(wm.simulate(episode, jax.random.split(jax.random.key(0), 128)))


def test_a_collision_is_timed_to_its_step_though_no_frame_shows_it(futures):
    exact = GAP / futures.records["speed"]
    times = np.array([queries.collision_time(WORLD, "puck", "post")(future) for future in futures])
    hits = exact < 1
    assert np.all(times[~hits] == math.inf)
    assert np.all((times[hits] > exact[hits] - 0.011) & (times[hits] < exact[hits] + WORLD.dt))
    nearest_frames = GAP - futures.records["scene"]["puck"]["position"][hits, :, 0].max(axis=1)
    assert np.median(nearest_frames) > 0.005

    for event in [("puck", "post"), ("post", "puck"), ("puck",)]:
        assert futures.probability(queries.collides(WORLD, *event)) == hits.mean()
    assert hits.mean() == pytest.approx(1 - GAP / 2, abs=0.1)
    assert futures.probability(queries.collides(WORLD, "crate")) == 0


def test_a_sliding_body_rests_where_and_when_friction_stops_it(futures):
    speed, braking = 2 * futures.records["speed"], 0.3 * GRAVITY
    times = np.array([queries.resting_time(WORLD, "crate")(future) for future in futures])
    poses = np.array([queries.resting_pose(WORLD, "crate")(future) for future in futures])
    stops, slides = speed / braking < 0.94, speed / braking > 0.96
    assert stops.sum() > 50
    assert slides.sum() > 20
    np.testing.assert_allclose(times[stops], speed[stops] / braking + WORLD.dt / 2, atol=0.6 * WORLD.dt)
    np.testing.assert_allclose(poses[stops, 0], speed[stops] ** 2 / (2 * braking), atol=0.005)
    assert np.isinf(times[slides]).all()
    assert np.isnan(poses[slides]).all()


def record_of(**rows):
    return {"scene": {"puck": {name: np.array(value, float) for name, value in rows.items()}}}


@pytest.mark.parametrize(
    ("speeds", "spins", "time"),
    [
        ([1, 0, 0, 1, 0, 0], [0] * 6, 0.2),
        ([0, 0], [0, 0], 0),
        ([1, 0.5, 0], [0, 0, 0], math.inf),
        ([0, 0, 0], [1, 1, 1], math.inf),
        ([0, math.nan, math.nan], [0, 0, 0], math.inf),
    ],
    ids=["pause", "never moves", "top of a bounce", "spins in place", "diverged"],
)
def test_what_counts_as_rest(speeds, spins, time):
    up = np.array([0, 0, 1])
    record = record_of(
        position=np.outer(speeds, up), velocity=np.outer(speeds, up), angular_velocity=np.outer(spins, up)
    )
    assert queries.resting_time(WORLD, "puck")(record) == pytest.approx(time)


def test_a_pose_between_rows_moves_and_turns_evenly():
    def about_z(angle):
        return np.array([math.cos(angle / 2), 0, 0, math.sin(angle / 2)])

    # The sign of a quaternion must not send it the long way round.
    record = record_of(
        position=np.outer(range(4), (1, 2, 3)), quaternion=[(-1) ** n * about_z(n) for n in range(4)]
    )
    for time in (0, 0.0625, 0.1, 3 * WORLD.dt):
        pose, rows = queries.pose_at(WORLD, "puck", time)(record), time / WORLD.dt
        np.testing.assert_allclose(pose[:3], np.multiply(rows, (1, 2, 3)), atol=1e-9)
        assert abs(pose[3:] @ about_z(rows)) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"time is 0.2 s, but the record's last row is at 0.15 s"):
        queries.pose_at(WORLD, "puck", 0.2)(record)


def test_mistakes_are_named(futures):
    with pytest.raises(ValueError, match=r"no body 'pcuk'. Did you mean 'puck'"):
        queries.resting_pose(WORLD, "pcuk")
    with pytest.raises(ValueError, match="not 'puck' twice"):
        queries.collides(WORLD, "puck", "puck")
    with pytest.raises(ValueError, match="time must be a number of at least 0"):
        queries.pose_at(WORLD, "puck", -1)
    query = queries.collides(WORLD, "puck")
    with pytest.raises(ValueError, match="a stack of 128"):
        query(futures.records)
    with pytest.raises(TypeError, match="one record, not a Futures"):
        query(futures)
    with pytest.raises(ValueError, match=r"needs a record with a 'scene', but this one holds \['speed'\]"):
        query({"speed": 1.0})
