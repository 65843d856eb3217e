"""Scenes that simple contact solvers get wrong, against closed forms."""

import numpy as np
import pytest
import trimesh
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

import worldmodel as wm

pytestmark = pytest.mark.optimized

G = 9.81


@pytest.mark.parametrize("scale", [0.12, 0.6])
def test_a_disc_wobbles_on_its_rim_without_gain_and_settles_under_rolling_friction(
    assorted, only, run, scale
):
    """Steady precession about a centre that stands still, from Euler's equations."""
    radius, half, tilt = 0.1 * scale, 0.01 * scale, np.radians(30)
    axial, across = radius**2 / 2, radius**2 / 4 + half**2 / 3
    axis, down = np.array([np.sin(tilt), 0, np.cos(tilt)]), np.array([np.cos(tilt), 0, -np.sin(tilt)])
    arm = radius * down - half * axis
    spin = arm * np.sin(tilt) / np.cross(arm, axis)[1]
    spin *= np.sqrt(-arm[0] * G / (across * spin + (axial - across) * (spin @ axis) * axis)[0])
    place = {"disc": (0, 0, -arm[2], np.cos(tilt / 2), 0, np.sin(tilt / 2), 0)}
    values = {"scale": scale, "friction": 1.0, "angular_velocity": {"disc": spin}}
    history = run(
        assorted, [only(assorted, place, rolling_friction=r, **values) for r in (0, radius / 20)], 2.0
    )

    body = assorted.names.index("disc")
    upright = np.abs(1 - 2 * (history.quaternion[:, :, body, 1:3] ** 2).sum(axis=-1))
    tilts = np.degrees(np.arccos(upright.clip(0, 1)))
    assert 28.5 < tilts[0].min() <= tilts[0].max() < 30.3
    assert tilts[1, -1] < 0.5
    assert np.abs(history.angular_velocity[1, -1, body]).max() < 0.01


@pytest.mark.parametrize("gap", [0.0, 0.001, 0.005, 0.02])
def test_an_impact_passes_along_a_row_as_in_newtons_cradle(balls, only, run, gap):
    places = {f"ball {i}": (i * (0.2 + gap) - 0.1 * (i == 0), 0, 0.1) for i in range(5)}
    scene = only(balls, places, velocity={"ball 0": (1, 0, 0)}, restitution=1.0, friction=0.0)
    np.testing.assert_allclose(run(balls, [scene], 0.28).velocity[0, -1, :5, 0], [0, 0, 0, 0, 1], atol=2e-3)


def test_a_light_box_bears_one_a_thousand_times_as_heavy(pile, only, run, path):
    places = {"cube": (0, 0, 0.1), "brick": (0.02, 0.01, 0.25)}
    scenes = [only(pile, places, mass={"cube": 1.0, "brick": ratio}) for ratio in (30.0, 1000.0)]
    scenes.append(scenes[-1].replace(position=scenes[-1].position.at[1, 2].add(0.02)))
    seconds = {"native": 5.0, "traced": 0.4}[path]
    end = run(pile, scenes, seconds).position[:, -1, :2]
    assert np.abs(end - list(places.values())).max() < 2e-4 * seconds + 1e-4


def test_a_thin_card_never_passes_through_a_thin_wall(ramp, only, run, path):
    random, scenes = np.random.default_rng(0), []
    wall = (0, 0, 0, 0.5, 0.5, 0.5, 0.5)  # 5 mm thick
    for speed, spin in [(5, 0), (30, 0), (100, 0), (5, 30), (10, 100)] * {"native": 40, "traced": 3}[path]:
        turn, axis = Rotation.random(2, random_state=random)
        places = {"sheet": wall, "card": (random.uniform(-0.3, -0.1), 0, 0, *turn.as_quat(scalar_first=True))}
        motion = {"velocity": {"card": (speed, 0, 0)}, "angular_velocity": {"card": axis.apply([spin, 0, 0])}}
        scenes.append(only(ramp, places, **motion))
    history = run(ramp, scenes, 0.16)
    assert history.touched.any(axis=(1, 2, 3)).all()
    assert history.position[:, :, ramp.names.index("card"), 0].max() < -0.0025


def test_a_fixed_body_stays_put_and_drags_or_strikes_with_its_velocity(ramp, only, run):
    belt = only(ramp, {"ramp": (0, 0, 0), "cube": (0, 0, 0.2)}, velocity={"ramp": (0.5, 0, 0)})
    table = only(ramp, {"ramp": (0, 0, 0), "cube": (0.5, 0, 0.2)}, angular_velocity={"ramp": (0, 0, 1)})
    bat = only(ramp, {"ramp": (0, 0, 0), "ball": (0, 0, 0.2)}, velocity={"ramp": (0, 0, 2)}, restitution=0.5)
    history = run(ramp, [belt, table, bat], 1.0)
    assert not history.position[:, :, 0].any()
    assert history.position[0, -1, 1, 0] == pytest.approx(0.5 - 0.5**2 / (2 * 0.5 * G), abs=1e-3)
    assert np.linalg.norm(history.position[1, -1, 1, :2]) == pytest.approx(0.5, abs=5e-3)
    assert history.angular_velocity[1, -1, 1, 2] == pytest.approx(1, abs=0.01)
    assert history.velocity[2, 1, 2, 2] == pytest.approx(1.5 * 2 - G * ramp.dt, rel=1e-3)


def test_a_fast_tumble_follows_eulers_equations(pile, only, run):
    spins = 40 * Rotation.random(8, random_state=np.random.default_rng(0)).apply([1, 0, 0])
    history = run(
        pile, [only(pile, {"brick": (0, 0, 99)}, angular_velocity={"brick": w}) for w in spins], 1.0
    )
    inertia = history.inertia[0, 0, 1]
    turns = Rotation.from_quat(history.quaternion[:, -1, 1], scalar_first=True)
    for spin, found in zip(spins, turns.inv().apply(history.angular_velocity[:, -1, 1]), strict=True):
        euler = solve_ivp(lambda _, w: np.cross(inertia * w, w) / inertia, (0, 1), spin, rtol=1e-9, atol=1e-9)
        assert np.linalg.norm(found - euler.y[:, -1]) < 0.01 * 40


def test_discs_that_are_stacked_off_centre_stay_there(assorted, only, run):
    scene = only(assorted, {"disc": (0, 0, 0.01), "can": (0.07, 0.02, 0.12)})
    assert np.ptp(run(assorted, [scene], 1.0).position, axis=1).max() < 1e-4


def test_a_box_slides_over_the_seam_between_two_others(ramp, only, run):
    places = {"ramp": (-10, 0, -0.1), "sheet": (20, 0, -0.0025), "cube": (-0.2, 0, 0.1)}
    end = run(ramp, [only(ramp, places, velocity={"cube": (2, 0, 0)})], 0.48).position[0, -1, 1]
    np.testing.assert_allclose(end, [-0.2 + 2**2 / (2 * 0.5 * G), 0, 0.1], atol=0.004)


def test_bodies_slide_over_the_seams_between_the_parts_of_a_mesh(only, run_native, tmp_path):
    trimesh.creation.annulus(0.6, 1.2, 0.2, sections=16).export(tmp_path / "ring.stl")
    ring = wm.Body.mesh("ring", tmp_path / "ring.stl", fixed=True)
    world = wm.World([ring, wm.Body.box("box", (0.1, 0.1, 0.05)), wm.Body.cylinder("disc", 0.05, 0.05)])
    places = {"ring": (0, 0, 0.1), "box": (0.85, -0.4, 0.225), "disc": (-0.85, -0.4, 0.225)}
    scene = only(world, places, velocity={"box": (0, 2.8, 0), "disc": (0, 2.8, 0)})
    assert len(ring._colliders) > 5
    end = run_native(world, [scene], 0.64).position[0, -1, 1:]
    np.testing.assert_allclose(end[:, 1] + 0.4, 2.8**2 / (2 * 0.5 * G), rtol=0.02)
