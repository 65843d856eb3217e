"""Batches, and the primitive that hands them to a kernel."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import worldmodel as wm


@pytest.mark.optimized  # other files run the programs that `run` compiles here
def test_a_sample_is_the_same_to_the_last_bit_whatever_runs_beside_it(pile, dropped, run):
    scenes = [pile.scene(poses) for poses in dropped(8)]
    np.testing.assert_array_equal(run(pile, scenes, 0.6).pose[3:6], run(pile, scenes[3:6], 0.6).pose)


@pytest.mark.optimized
def test_values_of_a_scene_equal_a_world_built_with_them_and_absent_bodies_change_nothing(
    pile, only, run, run_native
):
    values = {"mass": 3.0, "friction": 0.3, "restitution": 0.4, "rolling_friction": 0.002}
    built = wm.World([wm.Body.box("cube", (0.3, 0.3, 0.3), **values)])
    place, motion = {"cube": (0, 0, 0.4, 0.8, 0.36, 0.48, 0)}, {"velocity": {"cube": (1, 0, 0)}}
    scene = only(pile, place, scale=1.5, **values, **motion)
    history = run(pile, [scene.replace(pose=scene.pose.at[4, 3:].set(np.nan))], 1.0)
    expected = run_native(built, [only(built, place, **motion)], 1.0)
    np.testing.assert_allclose(history.pose[0, :, 0], expected.pose[0, :, 0], atol=1e-3)
    assert not history.position[0, :, 1:].any()


def test_a_restored_scene_goes_on_to_the_last_bit(pile, dropped):
    def episode():
        return wm.rollout(lambda scene, t: pile.step(scene), pile.scene(dropped(1)[0]), steps=20)

    (record,) = wm.unstack(wm.simulate(episode, jax.random.split(jax.random.key(0), 1)))
    np.testing.assert_array_equal(
        pile.step(pile.restore(record["scene"], 15)).pose, pile.restore(record["scene"], 16).pose
    )


class TestTransformations:
    """Against one sample at a time."""

    @pytest.fixture
    def scenes(self, pile, dropped):
        poses = dropped(6)
        poses[:, :, 2] *= 0.6
        return wm.stack(
            [pile.scene(p, friction=0.1 * i, mass=1.0 + np.arange(5) * i) for i, p in enumerate(poses)]
        )

    @pytest.fixture
    def expected(self, pile, scenes):
        return np.array(
            [pile.step(pile.step(jax.tree.map(lambda x, i=i: x[i], scenes))).pose for i in range(6)]
        )

    def test_loops_and_branches_under_nested_vmaps(self, pile, scenes, expected):
        def twice(scene):
            scene = jax.lax.cond(scene.mass[0] > 0, pile.step, lambda scene: scene, scene)
            return jax.lax.while_loop(
                lambda x: x[1] < scene.mass[0], lambda x: (pile.step(x[0]), x[1] + 1), (scene, 0)
            )[0].pose

        grid = jax.tree.map(lambda x: x.reshape(2, 3, *x.shape[1:]), scenes)
        found = jax.jit(jax.vmap(jax.vmap(twice), in_axes=1, out_axes=1))(grid)
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-6)

    def test_shard_map(self, pile, scenes, expected):
        spec, mesh = jax.P("devices"), jax.sharding.Mesh(jax.devices(), ("devices",))
        twice = jax.vmap(lambda scene: pile.step(pile.step(scene)).pose)
        sharded = jax.shard_map(twice, mesh=mesh, in_specs=spec, out_specs=spec)
        np.testing.assert_allclose(jax.jit(sharded)(scenes), expected, atol=1e-6)

    def test_an_empty_batch(self, pile, scenes):
        assert jax.vmap(pile.step)(jax.tree.map(lambda x: x[:0], scenes)).pose.shape == (0, 5, 7)

    def test_threads_share_a_batch_and_a_world(self, pile, scenes):
        step, many = jax.jit(jax.vmap(pile.step)), jax.tree.map(lambda x: jnp.concatenate([x] * 100), scenes)
        with ThreadPoolExecutor(3) as pool:
            for found in pool.map(lambda _: np.asarray(step(many).pose), range(6)):
                np.testing.assert_array_equal(found, np.tile(step(scenes).pose, (100, 1, 1)))


def test_x64_keeps_its_precision():
    with jax.enable_x64():
        world = wm.World([wm.Body.sphere("ball", 0.1)])
        height = world.step(world.scene([[0, 0, 1000, 1, 0, 0, 0]])).position[0, 2]
        assert float(height) == pytest.approx(1000 - 9.81 * world.dt**2 / 2, abs=1e-10)


def test_a_gpu_gets_the_traced_kernel_and_a_cpu_traces_none(monkeypatch):
    world = wm.World([wm.Body.sphere("ball", 0.1)], floor=False)
    traced = jax.jit(world.step).trace(world.scene([[0, 0, 1, 1, 0, 0, 0]]))
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()
    monkeypatch.setattr("worldmodel._physics.traced.TracedStep", None)
    assert "callback" in traced.lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize("field", ["pose", "velocity", "angular_velocity", "mass", "friction", "scale"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_sample_ends_and_leaves_its_neighbours_alone(pile, dropped, run_native, field, value):
    scene = pile.scene(dropped(1)[0] * [1, 1, 0.3, 1, 1, 1, 1])
    broken = scene.replace(**{field: getattr(scene, field).at[0].set(value)})
    np.testing.assert_array_equal(
        run_native(pile, [broken, scene], 0.2).pose[1], run_native(pile, [scene], 0.2).pose[0]
    )


def test_a_thousand_balls_in_one_heap_stay_apart(run_native):
    world = wm.World([wm.Body.sphere(f"ball {i}", 0.05) for i in range(1000)], dt=0.2)
    grid = 0.11 * np.indices((10, 10, 10)).reshape(3, -1).T + [0, 0, 0.06]
    places = grid + np.random.default_rng(0).uniform(-0.004, 0.004, grid.shape)
    end = run_native(world, [world.scene(wm.pose.make(places))], 0.4).position[0, -1]
    assert end[:, 2].max() < 0.9
    assert min(pdist(end).min() - 0.1, end[:, 2].min() - 0.05) > -1e-3
