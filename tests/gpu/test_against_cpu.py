"""A GPU must compute what the CPU does. `make gpu` runs these.

With WORLDMODEL_TEST_DEVICE=cpu a second CPU device stands in, which tests only the tests.
"""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import worldmodel as wm
from worldmodel._app.cli import main

pytestmark = pytest.mark.gpu

MUG = Path(__file__).parents[2] / "configs/meshes/mug.ply"
CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 64, 64)
POSES = {"low": (-0.5, -0.5, 0.2), "high": (0.5, 0.5, 0.5)}


@pytest.fixture(scope="module")
def gpu():
    """Without one these tests fail. They were asked for by name, and a skip would pass for success."""
    return jax.devices(os.environ.get("WORLDMODEL_TEST_DEVICE", "gpu"))[-1]


@pytest.fixture(scope="module")
def on_both(gpu):
    """Gives a function's results on the GPU and on the CPU, having checked where JAX's arrays were computed."""

    def on(device, function):
        with jax.default_device(device):
            result = function()
        assert all(
            leaf.devices() == {device} for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)
        )
        return jax.device_get(result)

    assert gpu != jax.devices("cpu")[0]
    return lambda function: (on(gpu, function), on(jax.devices("cpu")[0], function))


def keys(count):
    return jax.random.split(jax.random.key(0), count)


@pytest.mark.parametrize("backend", ["jax", "raster", "auto"])
def test_images(gpu, backend):
    bodies = [
        wm.Body.box("box", (0.3, 0.2, 0.1)),
        wm.Body.capsule("rod", 0.06, 0.2),
        wm.Body.mesh("mug", MUG, 2),
    ]
    world = wm.World(bodies)
    poses = np.asarray(wm.UniformPose(**POSES).sample(jax.random.key(0), (32, 3)))

    def frames(device, backend):
        channels = "depth", "segmentation", "normals", "rgb"
        with jax.default_device(device), wm.renderer(world, CAMERA, backend, channels) as render:
            frame = jax.jit(jax.vmap(lambda poses: render(world.scene(poses))))(poses)
            assert frame.depth.devices() == {device}
            return jax.device_get(frame)

    found, expected = frames(gpu, backend), frames(jax.devices("cpu")[0], "raster")
    assert set(np.unique(expected.segmentation)) == {-1, 0, 1, 2}
    # A ray that grazes an outline may fall on either side. TF32 in the geometry would move depth by a millimetre.
    bodies = (expected.segmentation >= 0) | (found.segmentation >= 0)
    assert np.mean((found.segmentation == expected.segmentation)[bodies]) > 0.998
    assert np.quantile(abs(found.depth - expected.depth)[bodies], 0.99) < 1e-4
    assert np.quantile(abs(found.normals - expected.normals)[bodies], 0.99) < 1e-2
    assert np.quantile(abs(found.rgb.astype(int) - expected.rgb)[bodies], 0.99) <= 2


def test_episodes(on_both):
    world = wm.World(
        [wm.Body.box("box", (0.2, 0.2, 0.2)), wm.Body.sphere("ball", 0.1, mass=1.0, actuated=True)]
    )

    def simulate():
        with wm.renderer(world, CAMERA, "auto", ["depth"]) as render:

            def episode():
                def step(scene, t):
                    depth = numpyro.deterministic("depth", render(scene).depth)
                    return world.step(
                        scene, numpyro.sample("action", dist.Normal(depth[32, 31:34] - 1.9, 0.1))
                    )

                numpyro.sample("label", dist.DiscreteUniform(0, 2**20))
                poses = numpyro.sample("poses", wm.UniformPose(**POSES).expand([2]))
                wm.rollout(step, world.separate(world.scene(poses)), 15)

            return wm.simulate(episode, keys(100))

    found, expected = on_both(simulate)
    np.testing.assert_array_equal(found["label"], expected["label"])
    np.testing.assert_allclose(found["poses"], expected["poses"], atol=1e-5)
    assert not found["diverged"].any()
    # Collisions amplify rounding, so a few paths may part.
    for name in world.names:
        apart = np.linalg.norm(
            found["scene"][name]["position"] - expected["scene"][name]["position"], axis=-1
        )
        assert np.median(apart.max(axis=1)) < 1e-3
        assert np.quantile(apart.max(axis=1), 0.9) < 2e-2


def test_gradients_through_physics_and_images(on_both):
    world = wm.World([wm.Body.box("box", (0.2, 0.2, 0.2))])

    def gradient():
        with wm.renderer(world, CAMERA, "auto", ["depth"]) as render:

            def distance(friction):
                start = world.scene(
                    jnp.array([[0, 0, 0.1, 1, 0, 0, 0]]), velocity=[(0, 1, 0)], friction=friction
                )
                end, _ = jax.lax.scan(lambda scene, _: (world.step(scene), None), start, length=3)
                return render(end).depth[31, 32]

            return jax.jit(jax.grad(distance))(0.3)

    found, expected = on_both(gradient)
    assert expected < -0.01  # more friction keeps the box nearer
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_inference(on_both):
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal()), 0.5))

    def infer():
        posterior = wm.infer(model, {"y": np.float32(1)}, wm.SMC(particles=2048), key=jax.random.key(0))
        draws = np.asarray(posterior.sample(jax.random.key(1), 4096)["x"])
        return draws.mean(), draws.std(), float(posterior.log_evidence)

    exact = 0.8, 0.2**0.5, -0.4 - np.log(2.5 * np.pi) / 2
    for found in on_both(infer):
        np.testing.assert_allclose(found, exact, atol=0.08)


def test_a_shard_written_again_has_the_same_bytes(gpu, tmp_path):
    command = ["simulate", "tabletop", "--episodes", "64", "--shard-size", "32", "--set", "renderer=auto"]
    shard = tmp_path / "episodes-000001.h5"
    with jax.default_device(gpu):
        assert main([*command, "--out", str(tmp_path)]) == 0
        first = shard.read_bytes()
        shard.unlink()
        assert main([*command, "--out", str(tmp_path)]) == 0
    assert shard.read_bytes() == first
