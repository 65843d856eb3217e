"""Occupancy, clearance and visibility, against closed forms."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from scipy.stats import norm

import worldmodel as wm
from worldmodel import queries

SIZE = (0.2, 0.4, 0.6)
UPRIGHT = (1.0, 0, 0, 0)
TURN = Rotation.from_rotvec((0.3, -0.8, 0.5))
CENTRE, SCALE = np.array([1.0, -2.0, 3.0]), 1.5

# For each shape: its volume, and points in its frame with their signed distances.
BOX = 0.048, {(0, 0, 0.05): -0.1, (0.3, 0.1, 0.1): 0.2, (0.4, 0.6, 0): 0.5, (0.2, 0.4, 0.5): 0.3}
SHAPES = {
    "box": BOX,
    "mesh": BOX,
    "sphere": (4 / 3 * math.pi * 0.2**3, {(0, 0.05, 0): -0.15, (0.3, 0, 0.4): 0.3}),
    "capsule": (
        math.pi * 0.1**2 * (0.4 + 0.4 / 3),
        {(0, 0, 0.25): -0.05, (0.3, 0.4, 0.1): 0.4, (0.3, 0, -0.6): 0.4},
    ),
    "cylinder": (math.pi * 0.1**2 * 0.4, {(0, 0, 0.17): -0.03, (0.3, 0.4, 0.1): 0.4, (0, 0.4, -0.6): 0.5}),
}


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    path = tmp_path_factory.mktemp("mesh") / "box.ply"
    trimesh.creation.box(SIZE).export(path)
    bodies = {
        "box": wm.Body.box("body", SIZE),
        "mesh": wm.Body.mesh("body", path),
        "sphere": wm.Body.sphere("body", 0.2),
        "capsule": wm.Body.capsule("body", 0.1, 0.4),
        "cylinder": wm.Body.cylinder("body", 0.1, 0.4),
    }
    return {shape: wm.World([body]) for shape, body in bodies.items()}


def record_of(position, quaternion=UPRIGHT, scale=1.0, present=True):
    position = np.array(position, np.float32)
    quaternion = np.broadcast_to(np.float32(quaternion), (*position.shape[:-1], 4))
    values = {
        "position": position,
        "quaternion": quaternion,
        "scale": np.float32(scale),
        "present": np.array(present),
    }
    return {"scene": {"body": values}}


PLACED = record_of(CENTRE, TURN.as_quat(scalar_first=True), SCALE)


@pytest.mark.parametrize("shape", SHAPES)
def test_occupied_points_add_up_to_the_volume(worlds, shape):
    axis, cell = np.linspace(-0.6, 0.6, 61, retstep=True)
    points = CENTRE + np.stack(np.meshgrid(axis, axis, axis), axis=-1)
    inside = np.asarray(queries.occupancy(worlds[shape], points)(PLACED))
    assert inside.sum() * cell**3 == pytest.approx(SHAPES[shape][0] * SCALE**3, rel=0.02)
    if shape in ("box", "mesh"):
        assert np.all(abs(TURN.inv().apply(points[inside] - CENTRE)) < SCALE * np.array(SIZE) / 2 + 1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_clearance_of_a_point_is_its_signed_distance(worlds, shape):
    for local, distance in SHAPES[shape][1].items():
        point = CENTRE + SCALE * TURN.apply(local)
        gap = queries.clearance(worlds[shape], [point], radius=0.05)(PLACED)
        assert gap == pytest.approx(SCALE * distance - 0.05, abs=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_nearest_approach_is_found_between_rows(worlds, shape):
    """The ball and the body cross the same place at right angles, with a gap in height, and no row is near."""
    top = {"sphere": 0.2, "cylinder": 0.2}.get(shape, 0.3)
    record = record_of([(0, -3, 0), (0, 7, 0), (0, 17, 0)])
    for height, gap in [(1, 0.9 - top), (top + 0.05, -0.05)]:
        path = [(-6, 0, height), (14, 0, height)]
        assert queries.clearance(worlds[shape], path, 0.1)(record) == pytest.approx(gap, abs=1e-4)
        assert queries.obstructed(worlds[shape], path, 0.1)(record) == (gap < 0)


def test_a_turning_body_sweeps_its_corner_past(worlds):
    quarter = Rotation.from_rotvec([(0, 0, 0), (0, 0, math.pi / 2)]).as_quat(scalar_first=True)
    gap = queries.clearance(worlds["box"], [(1, 0, 0)] * 2)(record_of([(0, 0, 0)] * 2, quarter * [[1], [-1]]))
    assert gap == pytest.approx(1 - math.hypot(0.1, 0.2), abs=1e-5)


def test_absent_bodies_are_no_obstacle_and_diverged_ones_are(worlds):
    world, path = worlds["sphere"], [(0, 0, 0)] * 2
    assert queries.clearance(world, path)(record_of(path, present=False)) == math.inf
    assert queries.obstructed(world, path)(record_of([(5, 0, 0), (np.nan,) * 3]))
    vanishing = record_of(path, present=[True, False])
    assert queries.occupancy(world, (0, 0, 0.1))(vanishing).tolist() == [True, False]


PAIR = wm.World([wm.Body.sphere("ball", 0.2), wm.Body.box("screen", (2, 0.01, 2))], floor=False)


@pytest.fixture(scope="module")
def scenes():
    """A ball at a normally distributed x, behind a screen that covers the left half of the picture."""

    def episode():
        x = numpyro.sample("x", dist.Normal(0, 0.3))
        return PAIR.scene(wm.pose.make(jnp.array([(x, 0, 0), (-1, -1, 0)])))

    return wm.Futures(wm.simulate(episode, jax.random.split(jax.random.key(0), 2000)))


def test_maps_and_risks_are_the_normal_probabilities(scenes):
    def within(x, reach):
        return norm.cdf(x + reach, 0, 0.3) - norm.cdf(x - reach, 0, 0.3)

    xs = np.linspace(-1, 1, 9)
    chances = scenes.probability(queries.occupancy(PAIR, np.outer(xs, (1, 0, 0))))
    np.testing.assert_allclose(chances, within(xs, 0.2), atol=0.03)

    path = [(-0.4, -5, 0), (-0.4, 5, 0)]
    assert scenes.probability(queries.obstructed(PAIR, path, 0.1)) == 1
    risk = scenes.probability(queries.obstructed(PAIR, path, 0.1, ignore="screen"))
    assert risk == pytest.approx(within(-0.4, 0.3), abs=0.03)

    @jax.jit
    def traced(path):
        return jax.vmap(queries.obstructed(PAIR, path, 0.1, ignore=["screen"]))(scenes.records).mean()

    assert traced(np.array(path)) == pytest.approx(risk)


def test_visibility_is_the_area_of_a_circular_segment(scenes):
    with pytest.warns(UserWarning, match="is it in radians"):
        camera = wm.Camera.look_at((0, -50, 0), (0, 0, 0), 400, 80, fov=0.6)
    with wm.renderer(PAIR, camera) as render:
        query, some = queries.visibility(render, "ball"), scenes[:20]
        cut = np.clip(-scenes.records["x"][:20] / 0.2, -1, 1)
        exact = (np.arccos(cut) - cut * np.sqrt(1 - cut**2)) / math.pi
        np.testing.assert_allclose([query(scene) for scene in some], exact, atol=0.015)
        np.testing.assert_allclose(query({"scene": wm.stack(some)["scene"]}), exact, atol=0.015)

        from_behind = wm.Camera.look_at((0, 50, 0), (0, 0, 0), 400, 80).pose
        assert queries.visibility(render, "ball", from_behind)(some[exact.argmin()]) == 1
        assert queries.visibility(render, "ball", (0, 0, 5, 1, 0, 0, 0))(some[0]) == 0


def test_mistakes_are_named(worlds):
    world = worlds["sphere"]
    with pytest.raises(ValueError, match=r"points must have x, y and z .* \(4, 2\)"):
        queries.occupancy(world, np.zeros((4, 2)))
    with pytest.raises(ValueError, match="path must be finite"):
        queries.clearance(world, [(0, 0, np.nan)])
    with pytest.raises(ValueError, match=r"path has shape \(3,\)"):
        queries.clearance(world, (0, 0, 0))
    with pytest.raises(ValueError, match="the path has 3 rows, but the record has only 2"):
        queries.obstructed(world, np.zeros((3, 3)))(record_of(np.ones((2, 3))))
    with pytest.raises(ValueError, match="no body 'robot'"):
        queries.clearance(world, [(0, 0, 0)], ignore="robot")
    with pytest.raises(ValueError, match="ignore names every body"):
        queries.occupancy(world, (0, 0, 0), ignore="body")
    camera = wm.Camera.look_at((0, -1, 0), (0, 0, 0), 8, 8)
    with (
        wm.renderer(world, camera, channels=["depth"]) as render,
        pytest.raises(ValueError, match="'segmentation'"),
    ):
        queries.visibility(render, "body")


def test_a_scene_is_a_record_with_no_time_axis():
    world = wm.World([wm.Body.sphere("ball", 0.1)])

    @jax.jit
    def gap(x):
        return queries.clearance(world, [(0, 0, 0)], 0.05)(world.scene(wm.pose.make(x * jnp.eye(3)[:1])))

    assert gap(0.5) == pytest.approx(0.35)
