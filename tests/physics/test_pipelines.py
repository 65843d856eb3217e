"""One contract for every physics pipeline. Each world compiles once, for all the cases that use it."""

import functools
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import trimesh

import worldmodel as wm

G = 9.81
ALL = ["impulse", "mjx", "spring", "positional", "generalized"]
ACCURATE = ["impulse", "mjx"]
AWAY = {"box": (0, 0, 5), "ball": (5, 0, 5), "ledge": (-5, 0, 0.25)}


def runner(world, steps):
    @jax.jit
    def run(scene, force):
        return jax.lax.scan(lambda scene, _: (world.step(scene, force),) * 2, scene, length=steps)[1]

    return run


@functools.cache
def stage(physics):
    bodies = [
        wm.Body.box("box", (0.2, 0.2, 0.2), mass=2.0, actuated=True),
        wm.Body.sphere("ball", 0.1, mass=1.0),
        wm.Body.sphere("ledge", 0.25, fixed=True),
    ]
    with warnings.catch_warnings(action="ignore"):
        world = wm.World(bodies, dt=0.02, physics=physics)
    return world, runner(world, steps=70)


def play(physics, at=(), force=(0, 0, 0), **values):
    """The scenes at 0.02 s, 0.04 s, ... 1.4 s, with the bodies that `at` leaves out absent."""
    world, run = stage(physics)
    poses = {name: wm.pose.make(position) for name, position in (AWAY | dict(at)).items()}
    values.setdefault("present", [name in at for name in world.names])
    return run(world.scene(poses, **values), jnp.array(force, float))


@pytest.mark.parametrize("physics", ALL)
def test_flight_follows_gravity_and_the_force_over_the_mass(physics):
    scenes = play(
        physics, {"box": (0, 0, 5)}, force=(4, 0, 0), velocity={"box": (0, 1, 0)}, mass={"box": 4.0}
    )
    np.testing.assert_allclose(scenes.position[24, 0], (0.125, 0.5, 5 - G / 8), atol=0.006)
    np.testing.assert_allclose(scenes.velocity[24, 0], (0.5, 1, -G / 2), atol=0.06)


@pytest.mark.parametrize("physics", ALL)
def test_spin_is_in_the_world_frame(physics):
    world, run = stage(physics)
    tipped = wm.pose.quaternion_from_rotation_vector((1.0, 0, 0))
    scene = world.scene(
        wm.pose.make(np.array(list(AWAY.values())), tipped), angular_velocity={"box": (0, 0, 2)}
    )
    scenes = run(scene, jnp.zeros(3))
    expected = wm.pose.quaternion_multiply(wm.pose.quaternion_from_rotation_vector((0, 0, 1.0)), tipped)
    assert wm.pose.angle_between(scenes.quaternion[24, 0], expected) < 0.02
    np.testing.assert_allclose(scenes.angular_velocity[24, 0], (0, 0, 2), atol=0.05)


@pytest.mark.parametrize("physics", ALL)
def test_scaled_bodies_rest_on_the_floor_and_on_a_fixed_body(physics):
    at = {"box": (0, 0, 0.25), "ball": (1, 0, 0.4), "ledge": (1, 0, 0)}
    scenes = play(physics, at, scale=[2, 0.5, 1.2])
    np.testing.assert_allclose(scenes.position[20, :, 2], (0.2, 0.35, 0), atol=0.01)
    assert not np.ptp(scenes.pose[:, 2], axis=0).any()
    assert not scenes.touched[0].any()
    assert scenes.touched.any(axis=0).tolist() == [[False] * 3, [False, False, True], [False, True, False]]
    assert scenes.touched_floor.any(axis=0).tolist() == [True, False, False]


@pytest.mark.parametrize("physics", ALL)
def test_an_absent_body_stays_put_and_changes_nothing(physics):
    alone = play(physics, {"ball": (0, 0, 0.5)})
    haunted = play(
        physics, dict.fromkeys(AWAY, (0, 0, 0.3)) | {"ball": (0, 0, 0.5)}, present=[False, True, False]
    )
    np.testing.assert_allclose(haunted.pose[:, 1], alone.pose[:, 1], atol=1e-6)
    np.testing.assert_allclose(haunted.position[-1, 0], (0, 0, 0.3))
    assert not haunted.touched.any()


@pytest.mark.parametrize("physics", [*ACCURATE, "spring"])
@pytest.mark.parametrize("direction", [(1, 0, 0), (0.5**0.5, 0.5**0.5, 0)])
def test_sliding_distance(physics, direction):
    for friction in (0.1, 0.2, 0.4):
        scenes = play(physics, {"box": (0, 0, 0.1)}, velocity={"box": direction}, friction={"box": friction})
        assert np.linalg.norm(scenes.position[-1, 0, :2]) == pytest.approx(1 / (2 * friction * G), rel=0.02)
    assert stage(physics)[1]._cache_size() == 1


@pytest.mark.parametrize("physics", ACCURATE)
@pytest.mark.parametrize("restitution", [0, 0.3, 0.6, 0.9])
def test_bounce_height(physics, restitution):
    scenes = play(physics, {"ball": (0, 0, 1.1)}, restitution={"ball": restitution})
    assert scenes.position[24:, 1, 2].max() - 0.1 == pytest.approx(restitution**2, abs=0.025)


@pytest.mark.parametrize("physics", ACCURATE)
def test_a_collision_uses_the_masses_and_the_mean_restitution(physics):
    at = {"box": (0, 0, 5), "ball": (0.3, 0, 5)}
    scenes = play(physics, at, velocity={"box": (1, 0, 0)}, mass=[3, 1, 1], restitution=[0.2, 0.8, 0])
    np.testing.assert_allclose(scenes.velocity[20, :2, 0], (0.625, 1.125), atol=0.03)


@pytest.mark.parametrize("physics", ACCURATE)
def test_metre_cubes_stack_and_a_scene_needs_no_solver_state(physics):
    world = wm.World([wm.Body.box(name, (1, 1, 1)) for name in "ab"], physics=physics)
    scene = world.scene(wm.pose.make(np.array([(0, 0, 1), (0, 0, 3)])))
    scenes = runner(world, steps=75)(scene.replace(solver=None), None)
    np.testing.assert_allclose(scenes.position[-1], [(0, 0, 0.5), (0, 0, 1.5)], atol=0.01)


@pytest.mark.parametrize("physics", ACCURATE)
def test_an_off_centre_mesh_and_a_cylinder_scale_and_stack(physics, tmp_path):
    trimesh.creation.box(bounds=[(0, 0, 0.1), (0.4, 0.2, 0.2)]).export(tmp_path / "slab.stl")
    world = wm.World(
        [wm.Body.mesh("slab", tmp_path / "slab.stl"), wm.Body.cylinder("can", 0.05, 0.1)], physics=physics
    )
    run = runner(world, steps=25)
    scene = world.scene(wm.pose.make(np.array([(0, 0, -0.15), (0.4, 0.2, 0.4)])), scale=[2, 1])
    np.testing.assert_allclose(run(scene, None).position[-1], [(0, 0, -0.2), (0.4, 0.2, 0.25)], atol=0.003)

    # In flight the centre of mass, not the frame's origin, follows the parabola.
    center, spin = jnp.array([0.2, 0.1, 0.15]), jnp.array([0, 0, 3.0])
    poses = wm.pose.make(np.array([(0, 0, 10), (5, 0, 10)]))
    scenes = run(
        world.scene(poses, angular_velocity={"slab": spin}, velocity={"slab": -jnp.cross(spin, center)}), None
    )
    np.testing.assert_allclose(wm.pose.apply(scenes.pose[-1, 0], center)[:2], center[:2], atol=1e-3)


def test_a_scenes_centre_of_mass_is_what_a_body_spins_about_and_tips_over_by():
    center, spin = np.array([0.15, 0, 0]), np.array([0, 0, 3.0])
    values = {"center_of_mass": {"box": center}}
    motion = {"angular_velocity": {"box": spin}, "velocity": {"box": -np.cross(spin, center)}}
    world, _ = stage("impulse")
    step = jax.jit(world.step)

    def scene(height, **more):
        poses = {name: wm.pose.make(position) for name, position in (AWAY | {"box": (0, 0, height)}).items()}
        return world.scene(poses, **values, **more)

    np.testing.assert_allclose(
        wm.pose.apply(step(scene(5, **motion)).pose[0], center)[:2], center[:2], atol=1e-5
    )
    assert step(scene(0.1)).angular_velocity[0, 1] > 0.1


def test_a_moving_fixed_body_is_never_silently_taken_to_be_still():
    world, run = stage("mjx")
    poses = wm.pose.make(np.array(list(AWAY.values())))
    with pytest.raises(ValueError, match="fixed body 'ledge' is given a velocity"):
        world.scene(poses, velocity={"ledge": (1, 0, 0)})
    assert np.isnan(run(world.scene(poses).replace(angular_velocity=1.0), jnp.zeros(3)).pose[-1, 0]).any()


def test_mjx_has_forward_mode_gradients():
    world = wm.World([wm.Body.sphere("puck", 0.1)], dt=0.1, physics="mjx")

    def distance(friction):
        scene = world.scene([[0, 0, 0.1, 1, 0, 0, 0]], velocity=[[2, 0, 0]], friction=friction, inertia=1e3)
        return world.step(scene).position[0, 0]

    slope = jax.jit(jax.jacfwd(distance))(0.2)
    assert slope == pytest.approx(-G * 0.1**2 / 2, rel=0.25)


def test_a_batch_on_mjx_does_not_hang_with_default_threads():
    """In a process of its own, since the hang needs one device and a thread pool as small as the machine."""
    program = """
import jax, numpy as np, numpyro, worldmodel as wm
world = wm.World([wm.Body.sphere(str(i), 0.1) for i in range(5)], physics="mjx")
prior = wm.UniformPose((-0.1, -0.1, 0.1), (0.1, 0.1, 0.5)).expand([5])
step = lambda key: world.step(world.separate(world.scene(prior.sample(key)))).pose
assert np.isfinite(jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 256))).all()
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200)
    assert (finished.returncode, finished.stdout + finished.stderr) == (0, "")


@pytest.mark.parametrize(
    ("physics", "fault"), [("spring", "energy"), ("positional", "friction"), ("generalized", "41 %")]
)
def test_known_faults_are_warned_of(physics, fault):
    with pytest.warns(UserWarning, match=fault) as caught:
        wm.World([wm.Body.box(name, (1, 1, 1)) for name in "ab"], physics=physics)
    assert caught[0].filename == __file__


def test_rolling_friction_is_never_silently_ignored():
    with pytest.raises(ValueError, match="only physics='impulse'"):
        wm.World([wm.Body.sphere("ball", 0.1, rolling_friction=0.01)], physics="mjx")
    assert np.isnan(play("mjx", {"ball": (0, 0, 0.1)}, rolling_friction=0.01).pose[-1, 1]).any()
