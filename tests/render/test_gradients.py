"""Gradients of the `jax` renderer, against closed forms and finite differences, and what they are for."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
import trimesh

import worldmodel as wm


def nudged(pose, change):
    """Moved by the first three numbers, and turned about its own origin by the next three."""
    turn = wm.pose.quaternion_from_rotation_vector(change[..., 3:6])
    return wm.pose.make(pose[..., :3] + change[..., :3], wm.pose.quaternion_multiply(turn, pose[..., 3:]))


@pytest.mark.parametrize("softness", [0, 1.5])
def test_derivatives_in_pose_scale_and_camera_match_finite_differences(softness, world, camera, poses):
    render = wm.renderer(world, camera, "jax", ("depth", "normals", "color"), softness=softness)

    def images(change):
        scene = world.scene(nudged(poses[0], change[:5]), scale=1 + change[:5, 6])
        frame = render(scene, nudged(np.array(camera.pose), change[5]))
        return jnp.dstack([frame.depth, frame.normals, frame.color])

    with_slope, step = jax.jit(lambda at, along: jax.jvp(images, (at,), (along,))), 1e-4
    for part in (np.s_[:5, :3], np.s_[:5, 3:6], np.s_[:5, 6], np.s_[5, :6]):
        along = np.zeros((6, 7), np.float32)
        along[part] = np.random.default_rng(0).normal(size=along[part].shape)
        middle, slope = map(np.array, with_slope(0 * along, along))
        ahead, behind = ((with_slope(s * along, along)[0] - middle) / s for s in (step, -step))
        # Where the two differences disagree, a crease or a hard outline has passed over the pixel.
        smooth = np.isclose(ahead, behind, rtol=0.2, atol=0.1)
        close = np.isclose(slope, (ahead + behind) / 2, rtol=0.03, atol=0.03)
        moving = smooth & (abs(ahead) > 0.1)
        assert smooth.mean() > 0.98
        assert moving[..., 0].sum() > 100
        assert close[moving].mean() > 0.98
        assert close[smooth].mean() > 0.998


def test_a_soft_silhouette_has_the_area_of_the_true_one_and_its_derivative():
    world = wm.World([wm.Body.sphere("ball", radius=0.2, color=(0, 0, 0))], floor=False)
    render = wm.renderer(world, wm.Camera(64, 64, 100, 100, 31.3, 32.4), "jax", ["color"], softness=1)

    def area(z):
        red = render(world.scene(wm.pose.make(jnp.array([0, 0, 1]) * z)[None])).color[..., 0]
        return jnp.sum(1 - red / red[0, 0])

    def exact(z):
        return jnp.pi * (100 * 0.2) ** 2 / (z**2 - 0.2**2)

    z = jnp.linspace(0.9, 1.5, 7)
    (value, slope), (true_value, true_slope) = (
        jax.jit(jax.vmap(jax.value_and_grad(f)))(z) for f in (area, exact)
    )
    np.testing.assert_allclose(value, true_value, rtol=0.005)
    np.testing.assert_allclose(slope, true_slope, rtol=0.02)


def test_gradient_descent_recovers_poses_from_3_cm_and_15_degrees(mesh_body):
    lumpy = trimesh.creation.icosphere(3, 0.1)
    lumpy.vertices *= (1 + 0.4 * np.sin(40 * lumpy.vertices).prod(axis=1, keepdims=True)) * (1.5, 1, 0.7)
    world = wm.World([mesh_body("lump", lumpy), wm.Body.box("box", size=(0.3, 0.15, 0.1))])
    camera = wm.Camera.look_at((0, -0.7, 0.7), (0, 0, 0.2), 112, 64)
    truth = nudged(
        wm.pose.make(np.array([(-0.2, 0, 0.2), (0.2, 0, 0.2)])), np.array([[0, 0, 0, 0.3, 0.2, 0.6]] * 2)
    )
    with wm.renderer(world, camera) as sensor:
        observed = sensor(world.scene(truth)).depth
    render, adam = (
        wm.renderer(world, camera, "jax", softness=1),
        optax.adam(optax.cosine_decay_schedule(0.02, 150)),
    )
    metres_and_radians = jnp.array([[0.2, 0.2, 0.2, 1, 1, 1]])

    def loss(change):
        depth = render(world.scene(nudged(truth, change * metres_and_radians))).depth
        return optax.huber_loss(depth, observed, delta=0.01).sum()

    def descend(change):
        def step(state, _):
            update, moments = adam.update(jax.grad(loss)(state[0]), state[1])
            return (state[0] + update, moments), None

        return jax.lax.scan(step, (change, adam.init(change)), length=150)[0][0] * metres_and_radians

    starts = np.random.default_rng(0).normal(size=(6, 2, 3))
    starts *= np.array([[0.03], [np.radians(15)]]) / np.linalg.norm(starts, axis=2, keepdims=True)
    ends = jax.jit(jax.vmap(descend))(starts.reshape(3, 2, 6) / np.array(metres_and_radians))
    metres, radians = np.linalg.norm(np.reshape(ends, (6, 2, 3)), axis=2).max(axis=0)
    print(f"worst of 6 starts: {1000 * metres:.2f} mm, {np.degrees(radians):.2f} degrees")
    assert metres < 0.002
    assert np.degrees(radians) < 1.5


def test_a_host_renderer_has_gradients_only_by_choice():
    world = wm.World([wm.Body.sphere("ball", radius=0.2)], floor=False)
    camera = wm.Camera(9, 9, 20, 20, 4, 4)
    channels = ("depth", "segmentation", "points", "rgb")

    def front(render, z, scale):
        return render(world.scene(wm.pose.make(jnp.array([0, 0, 1]) * z)[None], scale=scale)).points[4, 4, 2]

    with (
        wm.renderer(world, camera, channels=channels) as render,
        pytest.raises(TypeError, match="no gradient"),
    ):
        jax.grad(front, 1)(render, 1.0, 1.0)
    with wm.renderer(
        world, camera, channels=channels, gradients_from=wm.renderer(world, camera, "jax")
    ) as render:
        both = jax.jit(jax.vmap(jax.value_and_grad(lambda z, scale: front(render, z, scale), (0, 1))))
        depth, slopes = both(jnp.array([1.0, 2.0]), jnp.array([1.0, 2.0]))
    np.testing.assert_allclose(depth, [0.8, 1.6], rtol=1e-6)
    np.testing.assert_allclose(slopes, [[1, 1], [-0.2, -0.2]], rtol=1e-5)


@pytest.mark.parametrize("softness", [0, 1])
def test_gradients_are_finite_in_degenerate_views(softness, world):
    """Rays along axes and faces, a camera at a body's centre and in the floor's plane, and an absent body."""
    camera = wm.Camera(9, 9, 8, 8, 4, 4)
    render = wm.renderer(world, camera, "jax", ("depth", "normals", "color", "flow"), softness=softness)
    places = np.array([(0.15, 0, 1), (0, 0, 0), (0, 0, 0.5), (0.09, 0, 0.7), (0, 0, 0.01)], np.float32)

    def total(places, eye, present):
        frame = render(world.scene(wm.pose.make(places), present=present), eye)
        return frame.depth.sum() + frame.normals.sum() + frame.color.sum() + frame.flow.sum()

    slopes = jax.jit(jax.grad(total, (0, 1)))
    for present in np.vstack([np.eye(5), np.ones(5), np.zeros(5)]) > 0:
        by_place, by_eye = slopes(places, np.float32(camera.pose), present)
        assert np.isfinite(by_eye).all()
        assert np.isfinite(by_place).all()
        assert not by_place[~present].any()


def test_an_episode_lowers_for_cuda_with_no_callback(world, camera, poses):
    render = wm.renderer(world, camera, "jax", ("depth", "rgb"))

    def episode():
        def step(scene, t):
            numpyro.sample("depth", wm.DepthNoise(render(scene).depth, sigma=0.01))
            return world.step(scene)

        return wm.rollout(
            step, world.scene(poses[0], friction=numpyro.sample("friction", dist.Uniform())), steps=3
        )

    def lowered(function, *args):
        return jax.jit(jax.vmap(function)).trace(*args).lower(lowering_platforms=("cuda",)).as_text()

    def run(key):
        return numpyro.handlers.trace(numpyro.handlers.seed(episode, key)).get_trace()["depth"]["value"]

    text = lowered(run, jax.random.split(jax.random.key(0), 4))
    assert "4x3x60x80xf32" in text
    assert "callback" not in text
    with wm.renderer(world, camera) as on_host:
        assert "callback" in lowered(lambda pose: on_host(world.scene(pose)), poses)


def test_memory_is_not_pixels_by_triangles_by_batch(mesh_body):
    world = wm.World([mesh_body("ball", trimesh.creation.icosphere(5, 0.2))])
    render = wm.renderer(world, wm.Camera.look_at((0, -1, 1), (0, 0, 0), 128, 128), "jax")
    batch = jax.jit(jax.vmap(lambda pose: render(world.scene(pose))))
    memory = batch.lower(jax.ShapeDtypeStruct((1024, 1, 7), jnp.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes
