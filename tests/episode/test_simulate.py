"""Whole episodes: sample, render, act and step."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer import Predictive

import worldmodel as wm
from worldmodel._runtime import chunks

KEYS = jax.random.split(jax.random.key(0), 8)
STEPS = 10
WORLD = wm.World(
    [wm.Body.box("crate", (0.2, 0.2, 0.2), mass=1.0), wm.Body.sphere("robot", 0.1, mass=1.0, actuated=True)]
)
CAMERA = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), 32, 24)
RENDER = wm.renderer(WORLD, CAMERA)
PRIOR = wm.UniformPose((-0.3, -0.3, 0.1), (0.3, 0.3, 0.4)).expand([2]).to_event(1)
NET = nn.Dense(3)
WEIGHTS = NET.init(jax.random.key(1), jnp.zeros(32 * 24))


def episode(weights):
    poses = numpyro.sample("poses", PRIOR)
    friction = numpyro.sample("friction", dist.Uniform(0.1, 0.9))

    def step(scene, t):
        depth = numpyro.sample("depth", wm.DepthNoise(RENDER(scene).depth, sigma=0.01))
        action = numpyro.sample("action", dist.Normal(NET.apply(weights, depth.ravel()), 0.1).to_event(1))
        return WORLD.step(scene, action)

    return wm.rollout(step, WORLD.separate(WORLD.scene(poses, friction=friction)), steps=STEPS)


@pytest.fixture(scope="module")
def records():
    return wm.simulate(episode, KEYS, args=(WEIGHTS,))


def test_a_record_is_a_plain_dict_with_time_only_where_things_change(records):
    record = wm.unstack(records)[3]
    assert sorted(record) == ["action", "depth", "diverged", "friction", "poses", "scene"]
    assert (record["depth"].shape, record["diverged"]) == ((STEPS, 24, 32), False)
    crate = record["scene"]["crate"]
    assert (crate["position"].shape, crate["quaternion"].shape, crate["touched"].shape) == (
        (10, 3),
        (10, 4),
        (10, 2),
    )
    assert (crate["friction"], crate["mass"], crate["present"]) == (record["friction"], 1, True)
    np.testing.assert_array_equal(crate["position"][0, :2], record["poses"][0, :2])


def test_a_row_restores_to_the_scene_of_its_frame_and_steps_to_the_next(records):
    record = wm.unstack(records)[5]
    scene = WORLD.restore(record["scene"], 3)
    assert np.std(record["depth"][3] - RENDER(scene).depth) == pytest.approx(0.01, rel=0.15)
    following = WORLD.step(scene, record["action"][3])
    np.testing.assert_allclose(following.pose, WORLD.restore(record["scene"], 4).pose, atol=1e-3)


def test_an_episode_depends_on_its_key_alone(records):
    alone = wm.stack([wm.unstack(wm.simulate(episode, key[None], args=(WEIGHTS,)))[0] for key in KEYS])
    uneven = wm.simulate(episode, KEYS[::-1], args=(WEIGHTS,), chunk=3)
    for other in (alone, jax.tree.map(lambda leaf: leaf[::-1], uneven)):
        np.testing.assert_array_equal(other["friction"], records["friction"])
        np.testing.assert_allclose(other["poses"], records["poses"], atol=1e-6)
        for name in WORLD.names:
            np.testing.assert_allclose(
                other["scene"][name]["position"], records["scene"][name]["position"], atol=1e-3
            )


def test_new_weights_and_keys_compile_nothing(records, monkeypatch):
    monkeypatch.delattr(chunks, "compiled")
    other = wm.simulate(episode, KEYS[::-1], args=(jax.tree.map(jnp.zeros_like, WEIGHTS),))
    assert np.abs(other["action"]).max() < 0.5 < np.abs(records["action"]).max()


def test_plain_vmap_and_predictive_need_no_simulate(records):
    def sites(key):
        trace = handlers.trace(handlers.seed(episode, key)).get_trace(WEIGHTS)
        return {name: site["value"] for name, site in trace.items()}

    np.testing.assert_allclose(
        jax.jit(jax.vmap(sites))(KEYS)["action"][:, :3], records["action"][:, :3], atol=1e-4
    )
    predicted = Predictive(episode, {"friction": jnp.array([0.2, 0.3])}, parallel=True)(KEYS[0], WEIGHTS)
    assert predicted["depth"].shape == (2, STEPS, 24, 32)


def test_one_render_call_per_step_for_each_chunk_and_device():
    calls = []

    class Counting:
        def __init__(self, setup):
            pass

        def render_batch(self, views, out):
            calls.append(len(out["depth"]))
            out["depth"][...] = 1

    render = wm.renderer(WORLD, CAMERA, Counting, ["depth"])

    def watch():
        def step(scene, t):
            numpyro.deterministic("depth", render(scene).depth)
            return scene.replace(pose=scene.pose.at[:, 0].add(0.1))

        wm.rollout(step, WORLD.scene(numpyro.sample("poses", PRIOR)), steps=5)

    wm.simulate(watch, jax.random.split(KEYS[0], 24), chunk=8)
    assert calls == [4] * (5 * 3 * jax.device_count())


def test_poses_sampled_anew_match_their_frames():
    def flicker():
        def step(carry, t):
            scene = WORLD.scene(numpyro.sample("poses", PRIOR), scale=1 + t / 10)
            wm.record(scene)
            numpyro.deterministic("depth", RENDER(scene).depth)

        wm.rollout(step, None, steps=3)

    record = wm.unstack(wm.simulate(flicker, KEYS))[2]
    assert (record["scene"]["robot"]["scale"].shape, record["scene"]["crate"]["friction"].shape) == ((3,), ())
    for t in range(3):
        np.testing.assert_allclose(
            RENDER(WORLD.restore(record["scene"], t)).depth, record["depth"][t], atol=1e-4
        )


def test_a_python_loop_and_rollouts_in_a_row_record_every_scene():
    def drift(scene, t=None):
        return scene.replace(pose=scene.pose.at[:, 0].add(1))

    def mixed():
        scene = WORLD.scene(jnp.stack([wm.pose.make()] * 2))
        for t in range(2):
            wm.record(scene)
            numpyro.sample(f"noise_{t}", dist.Normal())
            scene = drift(scene)
        wm.rollout(lambda carry, t: {"state": drift(carry["state"])}, {"state": scene}, 3)

    record = wm.unstack(wm.simulate(mixed, KEYS))[0]
    assert record["scene"]["crate"]["position"][:, 0].tolist() == [0, 1, 2, 3, 4]
    assert record["noise_0"] != record["noise_1"]


def test_a_returned_scene_is_recorded_without_a_time_axis():
    record = wm.unstack(wm.simulate(lambda: WORLD.scene(numpyro.sample("poses", PRIOR)), KEYS))[1]
    np.testing.assert_allclose(WORLD.restore(record["scene"]).pose, record["poses"], atol=1e-6)


def test_only_the_episodes_that_diverge_are_flagged():
    def shove():
        force = numpyro.sample("force", dist.Categorical(jnp.ones(3) / 3))
        push = jnp.array([0, 1e9, jnp.nan])[force] * jnp.ones(3)
        wm.rollout(lambda scene, t: WORLD.step(scene, push), WORLD.scene(wm.pose.make(jnp.eye(2, 3) + 1)), 3)

    with pytest.warns(UserWarning, match="of 24 episodes diverged"):
        records = wm.simulate(shove, jax.random.split(KEYS[0], 24))
    assert set(records["force"]) == {0, 1, 2}
    np.testing.assert_array_equal(records["diverged"], records["force"] > 0)


def test_long_records_keep_their_order_and_only_a_nan_in_them_is_flagged():
    """One device returns images with time first, and infinities of both signs sum to NaN."""

    def video(first, last):
        def step(_, t):
            image = (t + jnp.arange(1500.0)).reshape(30, 50)
            numpyro.deterministic("image", image.at[0, 0].set(first).at[-1, -1].multiply(last))

        wm.rollout(step, None, 4)

    first, last = np.array([(1, 1), (np.inf, -np.inf), (2, np.nan), (3, np.inf), (4, -1)], np.float32).T
    with jax.default_device(jax.devices()[0]), pytest.warns(UserWarning, match="1 of 5"):
        records = wm.simulate(video, KEYS[:5], (first, last), in_axes=0, chunk=4)
    expected = np.tile((np.arange(4.0)[:, None] + np.arange(1500)).reshape(4, 30, 50), (5, 1, 1, 1))
    expected[..., 0, 0] = first[:, None]
    expected[..., -1, -1] *= last[:, None]
    np.testing.assert_array_equal(records["image"], expected)
    assert records["diverged"].tolist() == [False, False, True, False, False]


def test_a_sum_of_sums_after_a_loop_is_compiled_right():
    """jaxlib 0.10.2 gets three quarters of these wrong."""
    world = wm.World([wm.Body.capsule(str(index), 0.1, 0.1 + index) for index in range(5)])

    def energy(scenes):
        spin = wm.pose.rotate(wm.pose.quaternion_inverse(scenes.quaternion), scenes.angular_velocity)
        return (scenes.mass * (scenes.velocity**2).sum(-1) / 2 + (scenes.inertia * spin**2).sum(-1) / 2).sum(
            -1
        )

    def history(poses):
        def step(scene, _):
            velocity, spin = scene.velocity + scene.position, scene.angular_velocity + 10 * scene.position
            return (
                scene.replace(velocity=velocity, angular_velocity=spin, position=scene.position + 0.01),
            ) * 2

        return jax.lax.scan(step, world.scene(poses), length=25)[1]

    poses = wm.UniformPose((0, 0, 0), (1, 1, 1)).sample(KEYS[0], (1024, 5))
    found = jax.jit(jax.vmap(lambda poses: energy(history(poses))))(poses)
    np.testing.assert_allclose(found, energy(jax.vmap(history)(poses)), rtol=1e-4)


def test_an_impossible_material_is_flagged():
    world = wm.World([wm.Body.sphere("ball", 0.1)])

    def placed(friction, restitution):
        return world.scene(wm.pose.make()[None], friction=friction, restitution=restitution)

    materials = np.array([0, -0.3, 2, 0.5]), np.array([1, 0, 1.1, -0.1])
    with pytest.warns(UserWarning, match="3 of 4"):
        assert not wm.simulate(placed, KEYS[:4], materials, in_axes=0)["diverged"][0]


def test_likely_slips_of_sign_and_unit_warn():
    with pytest.warns(UserWarning, match="pulls up"):
        wm.World([wm.Body.sphere("ball", 0.1)], gravity=-9.81)
    with pytest.warns(UserWarning, match="1300 m away"):
        wm.Camera.look_at((0, -1200, 500), (0, 0, 0), 8, 8)


def test_flags_and_text_in_args_are_constants():
    def model(size, options):
        numpyro.deterministic("y", jnp.full(size, options["value"] if options["mode"] == "on" else 0))

    assert wm.simulate(model, KEYS, args=(2, {"mode": "on", "value": np.float32(3)}))["y"][0].tolist() == [
        3,
        3,
    ]
    assert wm.simulate(model, jax.random.key_data(KEYS), args=(1, {"mode": "off", "value": 3}))["y"][
        0
    ].tolist() == [0]


def noise(*_):
    return numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: [noise() for _ in range(2)], r"(?s)'x' is used twice.*wm\.rollout\(step"),
        (
            lambda: jax.lax.scan(lambda *_: (noise(), None), 0.0, length=2),
            r"(?s)inside a jax\.lax\.scan.*wm\.rollout",
        ),
        (lambda: numpyro.deterministic("scene", 1), "cannot be named 'scene'"),
        (lambda: wm.rollout(lambda x, t: (x, None), 0.0, 2), r"given array but returned \(array, None\)"),
        (
            lambda: wm.rollout(lambda x, t: jnp.ones(2), 0.0, 2),
            r"changed the shape of carry from \(\) to \(2,\)",
        ),
        (lambda: numpyro.deterministic("rgb", None), "'rgb' was given None.*`channels`"),
        (lambda: wm.rollout(lambda x, t: x, 0.0, 0), "steps must be a whole number"),
        (lambda: wm.rollout(lambda x: x, 0.0, 2), r"takes a function step\(scene, t\)"),
        (lambda: wm.DepthNoise(np.ones((2, 2)), -1), "sigma of DepthNoise must be a positive number, not -1"),
        (lambda: wm.ColorNoise(np.ones((2, 2, 3)), 1, outliers=2), "outliers of ColorNoise .* 0 to 1, not 2"),
    ],
)
def test_mistakes_in_an_episode_are_named(model, message):
    with pytest.raises((ValueError, TypeError), match=message):
        wm.simulate(model, KEYS)


@pytest.mark.parametrize("keys", [KEYS[0], 1024, KEYS[:0]])
def test_keys_must_be_a_batch_of_keys(keys):
    with pytest.raises((ValueError, TypeError), match=r"jax\.random\.split"):
        wm.simulate(noise, keys)
