"""Episodes with physics and a renderer, run backwards."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import worldmodel as wm

KEY = jax.random.key(0)
CAMERA = wm.Camera.look_at((0, -1.2, 0.8), (0, 0, 0.1), 32, 32)
BRICK = wm.Body.box("brick", (0.3, 0.2, 0.1))


def observe(episode, **truth):
    return wm.unstack(wm.simulate(handlers.substitute(episode, truth), KEY[None]))[0]


def depth_noise(frame):
    return wm.DepthNoise(frame.depth, 0.01, outliers=0.01)


@pytest.fixture(scope="module")
def sliding():
    """A ball that cannot roll slides towards a post, which it reaches if v² / 2μg passes 0.5 m."""
    world = wm.World([wm.Body.sphere("puck", 0.1), wm.Body.sphere("post", 0.1, fixed=True)])
    render = wm.renderer(world, CAMERA)

    def episode():
        friction = numpyro.sample("friction", dist.Uniform(0.1, 0.7))
        speed = numpyro.sample("speed", dist.Uniform(0.5, 2.5))
        poses = wm.pose.make(jnp.array([(-0.4, 0, 0.1), (0.3, 0, 0.1)]))

        def step(scene, t):
            numpyro.sample("depth", depth_noise(render(scene)))
            numpyro.sample("x", dist.Normal(scene.position[0, 0], 0.01))
            return world.step(scene)

        start = world.scene(poses, friction=friction, inertia=1e3, velocity={"puck": speed * jnp.eye(3)[0]})
        return wm.rollout(step, start, 20)

    return world, episode, observe(episode, friction=0.3, speed=1.6)


def test_physics_is_inferred_from_frames_and_forecast_with_interventions(sliding, tmp_path):
    world, episode, truth = sliding
    wm.infer(episode, {"depth": truth["depth"][:8]}, wm.SMC(128), key=KEY).save(tmp_path / "posterior.h5")
    posterior = wm.Posterior.load(tmp_path / "posterior.h5")
    for name in ("friction", "speed"):
        assert abs(posterior.draws[name].mean() - truth[name]) < 4 * posterior.draws[name].std() < 0.05

    def forecast(friction):
        return wm.forecast(episode, posterior, 12, samples=32, do={"friction": friction}, key=KEY)

    puck = forecast(0.3).records["scene"]["puck"]["position"]
    np.testing.assert_allclose(puck.mean(axis=0), truth["scene"]["puck"]["position"][8:], atol=0.01)
    collides = wm.queries.collides(world, "puck", "post")
    assert (forecast(0.3).probability(collides), forecast(0.02).probability(collides)) == (0, 1)
    np.testing.assert_array_equal(forecast(0.02).records["scene"]["puck"]["position"][:, 0], puck[:, 0])
    with pytest.raises(ValueError, match="'speed', which only decides how the episode starts"):
        wm.forecast(episode, posterior, 12, do={"speed": 1.0}, key=KEY)


def test_a_host_renderer_is_refused_before_sampling_with_gradients(sliding):
    _, episode, truth = sliding
    with pytest.raises(ValueError, match=r"need the episode's gradient.*'jax'"):
        wm.infer(episode, {"depth": truth["depth"]}, wm.NUTS(), key=KEY)


@pytest.mark.optimized
@pytest.mark.long
def test_nuts_differentiates_physics_to_match_a_linear_regression():
    world = wm.World([wm.Body.sphere("puck", 0.1, mass=2.0, actuated=True)], dt=0.01, floor=False)

    # The force and the speed at 0.02 s are uncorrelated, and their priors suit their scales, so trajectories are short.
    def episode():
        force, later = numpyro.sample(
            "both", dist.Uniform(np.array([0, 2.95]), np.array([10, 3.05])).to_event(1)
        )
        speed = later - force / 2 * 0.02

        def step(scene, t):
            numpyro.sample("x", dist.Normal(scene.position[0, 0], 1e-4))
            return world.step(scene, force * jnp.eye(3)[0])

        wm.rollout(step, world.scene(wm.pose.make()[None], velocity=speed * jnp.eye(1, 3)), 6)

    times = 0.01 * np.arange(6)
    design = np.stack([times**2 / 4 - times * 0.02 / 2, times], axis=1)
    posterior = wm.infer(episode, {"x": design @ (4, 3)}, wm.NUTS(300, warmup=300, chains=2), key=KEY)
    spread = 1e-4 * np.sqrt(np.diag(np.linalg.inv(design.T @ design)))
    np.testing.assert_allclose((posterior.draws["both"].mean(axis=0) - (4, 3)) / spread, 0, atol=0.3)
    np.testing.assert_allclose(posterior.draws["both"].std(axis=0), spread, rtol=0.2)


@pytest.mark.optimized
@pytest.mark.long
def test_svi_finds_a_position_through_the_jax_renderer():
    world = wm.World([wm.Body.sphere("ball", 0.2)])
    camera = wm.Camera.look_at((0, -1.2, 0.8), (0, 0, 0.25), 16, 16, 24)
    render = wm.renderer(world, camera, "jax", ["depth"], softness=1)

    def episode():
        position = numpyro.sample("position", dist.Normal(jnp.array([0, 0, 0.25]), 0.04).to_event(1))
        numpyro.sample("depth", wm.DepthNoise(render(world.scene(wm.pose.make(position)[None])).depth, 0.05))

    truth = observe(episode, position=jnp.array([0.04, -0.03, 0.28]))
    draws = wm.infer(
        episode, {"depth": truth["depth"]}, wm.SVI(400, learning_rate=0.05, samples=256), key=KEY
    ).draws
    np.testing.assert_allclose(draws["position"].mean(axis=0), truth["position"], atol=0.01)


def test_a_symmetric_box_keeps_all_four_modes():
    world = wm.World([BRICK])
    render = wm.renderer(world, CAMERA)

    def episode():
        pose = numpyro.sample("pose", wm.UniformPose((-0.2, -0.2, 0.2), (0.2, 0.2, 0.4)))
        numpyro.sample("depth", depth_noise(render(world.scene(pose[None]))))

    truth = wm.pose.make((0.1, -0.1, 0.3), wm.pose.quaternion_from_rotation_vector((0.5, 0.3, 0.9)))
    draws = wm.infer(episode, {"depth": observe(episode, pose=truth)["depth"]}, key=KEY).draws["pose"]
    modes = np.abs(wm.pose.quaternion_multiply(wm.pose.quaternion_inverse(truth[3:]), draws[:, 3:])).argmax(
        axis=1
    )
    assert np.bincount(modes, minlength=4).min() > 0.08 * len(draws)
    assert np.degrees(wm.queries.rotation_error(BRICK, draws, truth)).max() < 5
    mean = wm.queries.mean_pose(BRICK, draws)
    assert np.degrees(wm.queries.rotation_error(BRICK, mean, truth)) < 2
    np.testing.assert_allclose(mean[:3], truth[:3], atol=0.005)


def test_a_hidden_body_is_anywhere_that_was_not_seen_to_be_empty():
    world = wm.World([wm.Body.sphere("ball", 0.08), wm.Body.box("wall", (0.6, 0.02, 0.5), fixed=True)])
    render = wm.renderer(world, CAMERA)

    def frame(place):
        return render(world.scene(wm.pose.make(jnp.array([(*place, 0.08), (0, -0.2, 0.25)]))))

    prior = dist.Uniform(jnp.array([-0.5, -0.1]), 0.5).to_event(1)

    def episode():
        numpyro.sample("depth", depth_noise(frame(numpyro.sample("place", prior))))

    draws = wm.infer(episode, {"depth": observe(episode, place=jnp.array([0, 0.2]))["depth"]}, key=KEY).draws[
        "place"
    ]
    pixels = jax.jit(jax.vmap(lambda place: (frame(place).segmentation == 0).sum()))
    places = prior.sample(KEY, (2048,))
    unseen = np.asarray(places)[pixels(places) == 0]
    assert len(unseen) < 0.7 * len(places)
    assert (pixels(draws) > 0).mean() < 0.1
    np.testing.assert_allclose(draws.std(axis=0), unseen.std(axis=0), rtol=0.15)


@pytest.mark.optimized
@pytest.mark.long
def test_the_number_of_bodies_is_inferred():
    world = wm.World([wm.Body.sphere(str(index), 0.1) for index in range(4)])
    render = wm.renderer(world, CAMERA)

    def episode():
        present = numpyro.sample("present", dist.Bernoulli(0.5).expand([4]).to_event(1))
        places = numpyro.sample("places", dist.Uniform(-0.35, 0.35).expand([4, 2]).to_event(2))
        scene = world.scene(
            wm.pose.make(jnp.pad(places, ((0, 0), (0, 1)), constant_values=0.1)), present=present
        )
        numpyro.deterministic("count", present.sum())
        numpyro.sample("depth", wm.DepthNoise(render(scene).depth, 0.02, outliers=0.01, redundancy=2))

    places = jnp.array([(-0.25, -0.2), (0.2, -0.25), (0.3, 0.2), (-0.1, 0.25)])
    frames = wm.simulate(
        lambda: handlers.substitute(episode, {"places": places})(), jax.random.split(KEY, 64)
    )
    for count in range(5):
        depth = frames["depth"][frames["count"] == count][0]
        assert (
            wm.infer(episode, {"depth": depth}, wm.SMC(moves=15), key=KEY).draws["count"] == count
        ).mean() > 0.9


@pytest.mark.parametrize(
    ("body", "turn", "error"),
    [
        (BRICK, (0, 0, 170), 10),
        (BRICK, (0, 0, 90), 90),
        (wm.Body.box("bar", (0.1, 0.1, 0.3)), (0, 0, 80), 10),
        (wm.Body.box("cube", (1, 1, 1)), (0, 95, 0), 5),
        (wm.Body.cylinder("can", 1, 1), (0, 0, 57), 0),
        (wm.Body.capsule("pill", 1, 1), (160, 0, 0), 20),
        (wm.Body.sphere("ball", 1), (30, 40, 50), 0),
    ],
)
def test_rotation_errors_respect_symmetry(body, turn, error):
    start = wm.pose.make(quaternion=wm.pose.quaternion_from_rotation_vector((0.3, -1, 2)))
    turned = wm.pose.compose(
        start, wm.pose.make(quaternion=wm.pose.quaternion_from_rotation_vector(np.radians(turn)))
    )
    assert np.degrees(wm.queries.rotation_error(body, turned, start)) == pytest.approx(error, abs=1e-3)
