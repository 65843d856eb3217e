"""Bodies stay out of each other, and stay where they are put."""

import itertools

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import worldmodel as wm

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def cubes():
    return wm.World([wm.Body.box(f"cube {i}", (1, 1, 1)) for i in range(5)])


def test_stacks_of_five_stand_at_any_size_and_under_a_heavy_top(cubes, run, path):
    random, scenes = np.random.default_rng(0), []
    for edge, top, untidy in itertools.product((0.02, 0.2, 2.0), (1, 10), (0, 1, 1)):
        places = edge * np.c_[untidy * random.uniform(-0.1, 0.1, (5, 2)), 0.5 + np.arange(5)]
        turns = Rotation.from_euler("z", untidy * random.uniform(-1, 1, (5, 1))).as_quat(scalar_first=True)
        scenes.append(
            cubes.scene(np.c_[places, turns], scale=edge, mass=edge**3 * np.array([1, 1, 1, 1, top]))
        )
    seconds = {"native": 5.0, "traced": 0.4}[path]
    position = run(cubes, scenes, seconds).position
    drift = position - position[:, :1]
    assert np.linalg.norm(drift, axis=-1).max() < 2e-3 * seconds / 5
    assert -drift[:, -1, :, 2].min() < 1e-3


def test_a_large_cube_dropped_on_another_stays_on_top(cubes, only, run):
    history = run(cubes, [only(cubes, {"cube 0": (0, 0, 1), "cube 1": (0, 0, 3)})], 2.0)
    np.testing.assert_allclose(history.position[0, -1, :2], [[0, 0, 0.5], [0, 0, 1.5]], atol=0.01)


def test_resting_bodies_do_not_sink_at_any_size(pile, only, run):
    heights = {"cube": 0.1, "brick": 0.05, "ball": 0.1, "globe": 0.13, "pill": 0.16}
    scenes = [only(pile, {n: (0, 0, s * z)}, scale=s) for n, z in heights.items() for s in (0.1, 1.0, 10.0)]
    assert np.ptp(run(pile, scenes, 2.0).position, axis=1).max() < 1e-3


def test_a_fast_ball_does_not_pass_through_a_thin_wall(ramp, only, run):
    wall, sizes = (0, 0, 0, 0.5, 0.5, 0.5, 0.5), {"ramp": 0.1, "ball": 0.25}  # 2 cm thick, and 5 cm across
    scenes = [
        only(ramp, {"ramp": wall, "ball": (-start, 0, 0)}, scale=sizes, velocity={"ball": (speed, 1, 0)})
        for start in np.linspace(0.5, 0.6, 16)
        for speed in (10, 100)
    ]
    history = run(ramp, scenes, 0.2)
    assert history.position[:, :, 2, 0].max() == pytest.approx(-0.035, abs=1e-3)
    assert not history.position[:, :, 0].any()


@pytest.mark.parametrize("name", ["pile", "assorted"])
def test_dropped_bodies_end_outside_each_other(request, name, dropped, run, deepest_overlaps, path):
    world = request.getfixturevalue(name)
    history = run(world, [world.scene(poses) for poses in dropped({"native": 512, "traced": 16}[path])], 1.0)
    assert np.isfinite(history.pose).all()
    assert history.touched.any(axis=(0, 1))[~np.eye(5, dtype=bool)].mean() > 0.8
    assert deepest_overlaps(world, history.pose[:, -1]).max() < 2e-3


@pytest.mark.parametrize("name", ["pile", "assorted"])
def test_overlapped_bodies_come_apart_without_being_thrown(
    request, name, dropped, run, deepest_overlaps, path
):
    world = request.getfixturevalue(name)
    poses = dropped({"native": 32, "traced": 4}[path])
    poses[:, :, 2] = 0.1
    poses[0] = [0, 0, 0, 1, 0, 0, 0]
    history = run(world, [world.scene(pose) for pose in poses], 2.0)
    assert np.linalg.norm(history.velocity, axis=-1).max() < 4
    assert deepest_overlaps(world, history.pose[:, -1]).max() < 2e-3


def test_cylinders_and_hulls_rest_on_things(assorted, only, run):
    box = {"box": (0, 0, 0.1)}
    scenes = [
        only(assorted, box | {"can": (0.05, 0, 0.3), "disc": (0.07, 0.02, 0.41)}),
        only(assorted, {"can": (0, 0, 0.1), "box": (0.02, 0, 0.3), "ball": (0, 0, 0.5)}),
        only(assorted, box | {"rock": (0, 0, 0.2)}),
        only(assorted, {"rock": (0, 0, 0.1)}),
    ]
    position = run(assorted, scenes, 5.0).position
    assert np.ptp(position[:2], axis=1).max() < 2e-3
    assert np.ptp(position[2:, -25:], axis=1).max() < 1e-3


@pytest.mark.parametrize("onto", ["floor", "box"])
def test_a_cylinder_rolls_on_without_slowing(assorted, only, run, onto):
    lying = Rotation.from_euler("x", np.pi / 2).as_quat(scalar_first=True)
    places = (
        {"can": (-1, 0, 0.1, *lying)} if onto == "floor" else {"can": (-1, 0, 2.1, *lying), "box": (0, 0, 1)}
    )
    scene = only(assorted, places, scale={"box": 10.0}, velocity={"can": (1.5, 0, 0)})
    # Sliding turns into rolling at two thirds of the speed.
    np.testing.assert_allclose(run(assorted, [scene], 2.0).velocity[0, -1, 1], [1, 0, 0], atol=0.02)


def test_touches_are_reported_even_if_they_are_over_by_the_end_of_the_step(pile, only, run):
    places = {"ball": (0, 0, 0.11), "cube": (2, 0, 0.1), "brick": (2, 0, 0.25), "globe": (0, 2, 1)}
    history = run(pile, [only(pile, places, velocity={"ball": (0, 0, -2)}, restitution={"ball": 0.9})], 0.08)
    assert history.touched_floor[0, 1:].tolist() == [[1, 0, 1, 0, 0], [1, 0, 0, 0, 0]]
    assert np.argwhere(history.touched[0, 1]).tolist() == [[0, 1], [1, 0]]


def test_a_crowd_loses_no_contact_whether_few_or_all_pairs_are_near(balls, run, deepest_overlaps):
    grid = np.array(list(itertools.product((-1, 0, 1), (-1, 0, 1), (-1.5, -0.5, 0.5, 1.5))), float)
    places = 0.5 * grid + np.random.default_rng(0).uniform(-0.02, 0.02, grid.shape) + [0, 0, 9]
    poses = np.c_[places, np.tile([1, 0, 0, 0], (36, 1))]
    history = run(balls, [balls.scene(poses, velocity=-speed * grid) for speed in (0.5, 8.0)], 1.0)
    assert history.touched.any(axis=(1, 2)).all()
    assert deepest_overlaps(balls, history.pose.reshape(-1, 36, 7)).max() < 2e-3
