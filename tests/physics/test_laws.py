"""Motion against the closed forms of mechanics."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.spatial.transform import Rotation

pytestmark = pytest.mark.optimized

G = 9.81
CUBE, BRICK, BALL, GLOBE, PILL = range(5)


def turned(axis, angle):
    return Rotation.from_euler(axis, angle).as_quat(scalar_first=True)


def test_a_box_slides_as_far_as_coulomb_says_in_any_direction(pile, only, run):
    cases = [(mu, angle) for mu in (0.1, 0.2, 0.4, 0.6, 0.8) for angle in np.radians([0, 20, 45, 110, 250])]
    ways = np.array([(np.cos(angle), np.sin(angle), 0) for _, angle in cases])
    scenes = [
        only(pile, {"cube": (0, 0, 0.1)}, friction=mu, velocity={"cube": way})
        for (mu, _), way in zip(cases, ways, strict=True)
    ]
    end = run(pile, scenes, 1.2).position[:, -1, CUBE]
    exact = np.array([1 / (2 * mu * G) for mu, _ in cases])[:, None]
    assert np.abs((end - [0, 0, 0.1]) / exact - ways).max() < 0.02


def on_ramp(world, only, name, angle, **values):
    normal = np.array([np.sin(angle), 0, np.cos(angle)])
    places = {"ramp": (0, 0, 0, *turned("y", angle)), name: (*(0.2 * normal), *turned("y", angle))}
    return only(world, places, **values)


def test_a_box_holds_on_a_slope_up_to_the_angle_of_friction(ramp, only, run):
    cases = [(mu, np.arctan(mu) + np.radians(more)) for mu in (0.1, 0.4, 0.8) for more in (-0.5, 0.5, 5)]
    history = run(ramp, [on_ramp(ramp, only, "cube", angle, friction=mu) for mu, angle in cases], 2.0)
    moved = np.linalg.norm(history.position[:, -1, 1] - history.position[:, 0, 1], axis=-1)
    exact = [2 * G * max(np.sin(angle) - mu * np.cos(angle), 0) for mu, angle in cases]
    np.testing.assert_allclose(moved, exact, rtol=0.02, atol=2e-4)


def test_a_ball_rolls_down_at_five_sevenths_of_the_pull(ramp, only, run):
    angles = np.radians([2, 10, 25, 40])
    history = run(ramp, [on_ramp(ramp, only, "ball", angle) for angle in angles], 1.0)
    speed = np.linalg.norm(history.velocity[:, -1, 2], axis=-1)
    np.testing.assert_allclose(speed, 5 / 7 * G * np.sin(angles), rtol=0.02)


def test_rolling_friction_brakes_a_ball_and_holds_it_on_a_gentle_slope(ramp, only, run):
    rolling = on_ramp(ramp, only, "ball", 0.0, rolling_friction=0.01)
    rolling = rolling.replace(
        velocity=rolling.velocity.at[2, 0].set(1), angular_velocity=rolling.angular_velocity.at[2, 1].set(10)
    )
    x = run(ramp, [rolling, on_ramp(ramp, only, "ball", 0.05, rolling_friction=0.01)], 2.0).position[
        :, :, 2, 0
    ]
    assert x[0, -1] == pytest.approx(1 / (2 * 5 / 7 * G * 0.01 / 0.1), rel=0.02)
    assert np.ptp(x[1]) < 1e-3


@pytest.mark.parametrize("onto", ["floor", "resting box"])
def test_a_ball_bounces_to_the_square_of_its_restitution(pile, only, run, onto):
    restitution = np.arange(1, 10) / 10
    base = 0.1 if onto == "floor" else 0.3
    places = {"ball": (0, 0, base + 1)} | ({} if onto == "floor" else {"cube": (0, 0, 0.1)})
    scenes = [only(pile, places, restitution=e, mass={"ball": 1e-3}) for e in restitution]
    history = run(pile, scenes, 0.48)
    # Shortly after the first bounce, the height that the ball's energy is worth.
    peak = history.position[:, -1, BALL, 2] - base + history.velocity[:, -1, BALL, 2] ** 2 / (2 * G)
    np.testing.assert_allclose(peak, restitution**2, atol=0.01)


def test_a_bouncing_ball_comes_to_rest(pile, only, run):
    history = run(pile, [only(pile, {"ball": (0, 0, 0.3)}, restitution=e) for e in (0.5, 0.9)], 5.0)
    assert np.abs(history.velocity[:, -5:, BALL]).max() < 1e-3


def test_collisions_keep_linear_and_angular_momentum(pile, only, run, momentum):
    random, scenes = np.random.default_rng(0), []
    for a, b in [(a, b) for a in pile.names for b in pile.names if a < b] * 3:
        turns = Rotation.random(2, random_state=random).as_quat(scalar_first=True)
        y, z = random.uniform(-0.08, 0.08, 2)
        places = {a: (-0.4, y, 9 + z, *turns[0]), b: (0, 0, 9, *turns[1])}
        scenes.append(only(pile, places, velocity={a: (2, 0, 0)}, restitution=random.uniform()))
    history = run(pile, scenes, 0.4)
    assert history.touched.any(axis=(1, 2, 3)).all()

    for each, tolerance in zip(momentum(history, pile, origin=[0, 0.2, 9]), (1e-5, 5e-3), strict=True):
        total = each.sum(axis=2)
        change = np.linalg.norm(total[:, -1] - total[:, 0], axis=-1)
        assert (change / np.linalg.norm(total[:, 0], axis=-1)).max() < tolerance


def test_a_glancing_ball_leaves_along_the_line_of_centres_at_impact(pile, only, run):
    offsets = np.array([0.05, 0.12, 0.2, 0.235])
    scenes = [
        only(pile, {"ball": (-0.5, y, 9), "globe": (0, 0, 9)}, velocity={"ball": (3, 0, 0)}, friction=0.0)
        for y in offsets
    ]
    x, y, _ = run(pile, scenes, 0.28).velocity[:, -1, GLOBE].T
    np.testing.assert_allclose(np.arctan2(-y, x)[:3], np.arcsin(offsets[:3] / 0.23), atol=0.02)
    assert x[3] == 0


def test_a_tumbling_brick_follows_eulers_equations(pile, only, run):
    spin = np.array([0.3, 8.0, 0.2])  # near the middle axis, so the brick flips over
    history = run(pile, [only(pile, {"brick": (0, 0, 99)}, angular_velocity={"brick": spin})], 2.0)
    inertia = history.inertia[0, 0, BRICK]
    euler = solve_ivp(lambda _, w: np.cross(inertia * w, w) / inertia, (0, 2), spin, rtol=1e-9, atol=1e-9)
    turn = Rotation.from_quat(history.quaternion[0, -1, BRICK], scalar_first=True)
    assert euler.y[1].min() < -7
    np.testing.assert_allclose(
        turn.inv().apply(history.angular_velocity[0, -1, BRICK]), euler.y[:, -1], atol=0.05
    )


@pytest.mark.parametrize("restitution", [0.0, 0.8])
def test_piles_gain_no_energy(pile, dropped, run, energy, path, restitution):
    scenes = [
        pile.scene(poses, restitution=restitution) for poses in dropped({"native": 512, "traced": 8}[path])
    ]
    energies = energy(run(pile, scenes, 1.0), pile)
    assert (energies / energies[:, :1]).max() < 1.001
