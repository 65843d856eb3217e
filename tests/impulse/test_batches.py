"""Batches, and the primitive that runs them in lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import worldmodel as wm
from worldmodel._physics.impulse.lanes import Lanewise


def test_a_sample_is_the_same_to_the_last_bit_whatever_runs_beside_it(pile, dropped, run):
    scenes = [pile.scene(poses) for poses in dropped(32)]
    np.testing.assert_array_equal(run(pile, scenes, 1.0).pose[7:10], run(pile, scenes[7:10], 1.0).pose)


def test_values_of_a_scene_equal_a_world_built_with_them_and_absent_bodies_change_nothing(pile, only, run):
    values = {"mass": 3.0, "friction": 0.3, "restitution": 0.4, "rolling_friction": 0.002}
    built = wm.World([wm.Body.box("cube", (0.3, 0.3, 0.3), **values)])
    place, motion = {"cube": (0, 0, 0.4, 0.8, 0.36, 0.48, 0)}, {"velocity": {"cube": (1, 0, 0)}}
    scene = only(pile, place, scale=1.5, **values, **motion)
    history = run(pile, [scene.replace(pose=scene.pose.at[4, 3:].set(np.nan))], 1.0)
    expected = run(built, [only(built, place, **motion)], 1.0)
    np.testing.assert_allclose(history.pose[0, :, 0], expected.pose[0, :, 0], atol=1e-3)
    assert not history.position[0, :, 1:].any()


class TestLanes:
    """Against the same function without lanes."""

    @staticmethod
    def plain(x):
        return jax.lax.fori_loop(0, 3, lambda _, total: total + jnp.sin(total + x[::-1]), jnp.zeros(x.shape))

    @pytest.fixture
    def lanewise(self):
        wrapped = Lanewise(self.plain, tile=4, recipe="three sines")
        return lambda x: wrapped(x, like=x)

    @pytest.mark.parametrize(
        "transform",
        [
            lambda f: lambda x: f(x[0, 0]),
            lambda f: jax.vmap(jax.vmap(f), in_axes=1),
            lambda f: lambda x: jax.vmap(f)(x[0, :0]),
            lambda f: lambda x: jax.vmap(jax.jacfwd(f))(x[0]),
            lambda f: lambda x: jax.jacrev(jax.vmap(f))(x[0]),
            lambda f: lambda x: jax.hessian(f)(x[0, 0]),
        ],
    )
    def test_transformations(self, lanewise, transform):
        x = jax.random.normal(jax.random.key(0), (2, 5, 3))
        np.testing.assert_allclose(transform(lanewise)(x), transform(self.plain)(x), atol=1e-5)

    def test_shard_map(self, lanewise):
        x, spec = jax.random.normal(jax.random.key(0), (10, 3)), jax.P("devices")
        mesh = jax.sharding.Mesh(jax.devices(), ("devices",))
        sharded = jax.shard_map(jax.vmap(lanewise), mesh=mesh, in_specs=spec, out_specs=spec)
        expected = jax.grad(lambda x: jax.vmap(self.plain)(x).sum())(x)
        np.testing.assert_allclose(jax.jit(jax.grad(lambda x: sharded(x).sum()))(x), expected, atol=1e-5)
