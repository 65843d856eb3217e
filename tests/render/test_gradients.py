"""Gradients of the `jax` renderer, against closed forms and finite differences, and what they are for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import trimesh

import worldmodel as wm


def nudged(pose, change):
    """Moved by the first three numbers, and turned about its own origin by the next three."""
    turn = wm.pose.quaternion_from_rotation_vector(change[..., 3:6])
    return wm.pose.make(pose[..., :3] + change[..., :3], wm.pose.quaternion_multiply(turn, pose[..., 3:]))


@pytest.fixture(scope="module", params=[0, 1.5], ids=["hard", "soft"])
def pull_back(request, world):
    """Images of (poses with the camera's last, scales), and the gradient of their sum with some weights."""
    camera = wm.Camera(80, 60, 72, 72, 40, 30)
    render = wm.renderer(world, camera, "jax", ("depth", "normals", "color"), softness=request.param)

    @jax.jit
    def pull_back(poses, scale, present, weights):
        def images(poses, scale):
            frame = render(world.scene(poses[:5], scale=scale, present=present), poses[5])
            return jnp.dstack([frame.depth, frame.normals, frame.color])

        value, backwards = jax.vjp(images, poses, scale)
        return value, *backwards(weights)

    return lambda *args: jax.device_get(pull_back(*args))


def test_gradients_in_pose_scale_and_camera_match_finite_differences(pull_back, camera, poses):
    start = np.column_stack([np.vstack([poses[0], camera.pose]), np.ones(6)]).astype(np.float32)
    random, step = np.random.default_rng(0), 1e-4

    def at(state, weights=None):
        weights = np.zeros((60, 80, 7)) if weights is None else weights
        return pull_back(state[:, :7], state[:5, 7], np.ones(5, bool), weights)

    for part in (np.s_[:5, :3], np.s_[:5, 3:7], np.s_[:5, 7], np.s_[5, :3], np.s_[5, 3:7]):
        along = np.zeros((6, 8), np.float32)
        along[part] = random.uniform(-0.5, 0.5, along[part].shape)
        ahead, behind = ((at(start + s * along)[0] - at(start)[0]) / s for s in (step, -step))
        # Where the two differences disagree, a crease or a hard outline has passed over the pixel.
        smooth, slope = np.isclose(ahead, behind, rtol=0.2, atol=0.1), (ahead + behind) / 2
        assert smooth.mean() > 0.98
        for channel in np.repeat(np.eye(3), [1, 3, 3], axis=1):
            # Weighted by sign, so that no error can hide in a cancelling sum.
            weights = np.sign(slope) * smooth * (abs(slope) > 0.03) * channel
            _, by_pose, by_scale = at(start, weights)
            found = np.sum(by_pose * along[:, :7]) + by_scale @ along[:5, 7]
            assert weights.any()
            assert found == pytest.approx(np.sum(weights * slope), rel=0.02)


def test_gradients_are_finite_in_degenerate_views(pull_back):
    """Rays along axes and faces, a camera at a body's centre and in the floor's plane, and absent bodies."""
    places = np.array([(0.15, 0, 1), (0, 0, 0), (0, 0, 0.5), (0.09, 0, 0.7), (0, 0, 0.01), (0, 0, 0)])
    for present in np.vstack([np.eye(5), np.ones(5), np.zeros(5)]) > 0:
        results = pull_back(np.array(wm.pose.make(places)), np.ones(5), present, np.ones((60, 80, 7)))
        assert all(np.isfinite(result).all() for result in results)
        assert not results[1][:5][~present].any()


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


@pytest.mark.optimized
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
    metres_and_radians = jnp.array([[0.2, 0.2, 0.2, 1, 1, 1]])

    def stage(change, softness, rate):
        render, adam = (
            wm.renderer(world, camera, "jax", softness=softness),
            optax.adam(optax.cosine_decay_schedule(rate, 70)),
        )

        def loss(change):
            depth = render(world.scene(nudged(truth, change * metres_and_radians))).depth
            return optax.huber_loss(depth, observed, delta=0.01).sum()

        def step(state, _):
            update, moments = adam.update(jax.grad(loss)(state[0]), state[1])
            return (state[0] + update, moments), None

        return jax.lax.scan(step, (change, adam.init(change)), length=70)[0][0]

    def descend(change):
        """Soft outlines pull from afar, and hard ones then remove the bias of comparing a blur with a sharp image."""
        return stage(stage(change, softness=1, rate=0.025), softness=0, rate=0.005) * metres_and_radians

    starts = np.random.default_rng(0).normal(size=(6, 2, 3))
    starts *= np.array([[0.03], [np.radians(15)]]) / np.linalg.norm(starts, axis=2, keepdims=True)
    ends = jax.jit(jax.vmap(descend))(starts.reshape(3, 2, 6) / np.array(metres_and_radians))
    metres, radians = np.linalg.norm(np.reshape(ends, (6, 2, 3)), axis=2).max(axis=0)
    print(f"worst of 6 starts: {1000 * metres:.2f} mm, {np.degrees(radians):.2f} degrees")
    assert metres < 0.001
    assert np.degrees(radians) < 0.5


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


def test_memory_is_not_pixels_by_triangles_by_batch(mesh_body):
    world = wm.World([mesh_body("ball", trimesh.creation.icosphere(5, 0.2))])
    render = wm.renderer(world, wm.Camera.look_at((0, -1, 1), (0, 0, 0), 128, 128), "jax")
    batch = jax.jit(jax.vmap(lambda pose: render(world.scene(pose))))
    memory = batch.lower(jax.ShapeDtypeStruct((1024, 1, 7), jnp.float32)).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes


def test_a_gradient_can_be_taken_of_a_whole_batch():
    world = wm.World([wm.Body.sphere("ball", 0.2)], floor=False)
    render = wm.renderer(world, wm.Camera(9, 9, 20, 20, 4, 4), "jax", ["depth"])

    def middle(distance):
        return render(world.scene(wm.pose.make(distance * np.eye(3)[2:]))).depth[4, 4]

    slopes = jax.jit(jax.grad(lambda distances: jax.vmap(middle)(distances).sum()))(np.array([1.0, 2.0]))
    np.testing.assert_allclose(slopes, 1, rtol=1e-4)
