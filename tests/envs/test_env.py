import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gymnasium.utils.env_checker import check_env
from scipy import stats

import worldmodel as wm
from worldmodel.envs import Env

DT, MASS = 0.1, 2.0
SPACE = wm.World([wm.Body.sphere("puck", 0.1, mass=MASS, actuated=True)], dt=DT, floor=False, gravity=0)
SLIDERS = """
<mujoco>
  <option gravity="0 0 0"/>
  <worldbody>
    <body name="a" pos="0 0 1"><joint name="a" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body>
    <body name="b" pos="0 1 1"><joint name="b" type="slide" axis="1 0 0"/><geom size="0.1" mass="2"/></body>
  </worldbody>
  <actuator><motor joint="a" ctrlrange="2 10"/><motor joint="b"/></actuator>
</mujoco>
"""


def reset():
    x = numpyro.sample("x", dist.Uniform(0, 0.1))
    return SPACE.scene(wm.pose.make(jnp.array([[x, 0, 0]])), mass=MASS, friction=10 * x)


def observe(scene):
    return jnp.array([scene.position[0, 0], scene.velocity[0, 0], scene.friction[0]])


def drift(**changes):
    """At full force the puck passes x = 0.25 in its second or third step."""
    parts = {
        "reset": reset,
        "observe": observe,
        "reward": lambda scene, action: scene.velocity[0, 0] + action[1],
        "done": lambda scene: scene.position[0, 0] > 0.25,
        "steps": 4,
    }
    return Env(SPACE, **(parts | changes))


@pytest.fixture(scope="module")
def single():
    return drift().gymnasium()


def test_gymnasium_accepts_it(single):
    with pytest.warns(UserWarning, match="infinity"):
        check_env(single, skip_render_check=True)


def test_an_action_is_a_share_of_the_bodys_weight_and_is_clipped(single):
    for action, share in ((0.5, 0.5), (-7, -1)):
        single.reset(seed=0)
        observation, reward, *_ = single.step([action, 3, 0])
        assert observation[1] == pytest.approx(share * 9.81 * DT, rel=1e-4)
        assert reward == pytest.approx(observation[1] + 1)
        assert single.scene.velocity[0, 0] == observation[1]


def test_the_time_limit_truncates_and_done_terminates(single):
    def ending(action):
        single.reset(seed=0)
        for count in range(1, 10):
            if any(flags := single.step(action)[2:4]):
                return count, *flags
        return None

    assert ending([0, 0, 0]) == (4, False, True)
    assert ending([0.6, 0, 0]) == (3, True, False)
    assert ending([0.33, 0, 0]) == (4, True, False)


def test_a_seed_decides_all_later_episodes(single):
    def starts(seed):
        return [single.reset(seed=seed)[0][0], single.reset()[0][0], single.reset()[0][0]]

    assert starts(1) == starts(1)
    assert len({*starts(1), *starts(2)}) == 6


def test_a_vector_resets_each_environment_on_the_step_after_it_ends():
    vector = drift().gymnasium(3)
    assert isinstance(vector, gymnasium.vector.VectorEnv)
    vector = gymnasium.wrappers.vector.RecordEpisodeStatistics(vector)
    actions = np.array([[1, 0, 0], [0, 0, 0], [0, 0, 0]], np.float32)

    def run():
        first, _ = vector.reset(seed=3)
        return first, [vector.step(actions) for _ in range(5)]

    first, steps = run()
    observations, rewards, terminated, truncated = (np.array([step[i] for step in steps]) for i in range(4))
    assert observations[0] in vector.observation_space
    (end,) = np.flatnonzero(terminated[:, 0])
    assert not terminated[:, 1:].any()
    assert np.argwhere(truncated).tolist() == [[3, 1], [3, 2]]
    assert (rewards[end + 1, 0], observations[end + 1, 0, 1]) == (0, 0)
    assert steps[3][4]["episode"]["l"][1:].tolist() == [4, 4]
    assert len({*first[:, 2], observations[end + 1, 0, 2], *observations[4, 1:, 2]}) == 6
    np.testing.assert_array_equal(run()[1][-1][0], observations[-1])


def test_under_braxs_wrappers_every_episode_is_a_new_draw_from_the_prior():
    from brax.envs import training

    env = training.wrap(drift(steps=2), episode_length=2)

    def step(state, _):
        state = env.step(state, jnp.zeros((16, 3)))
        return state, (state.obs, state.pipeline_state.friction, state.done, state.info["truncation"])

    keys = jax.random.split(jax.random.PRNGKey(0), 16)
    seen, friction, done, truncation = jax.jit(lambda: jax.lax.scan(step, env.reset(keys), length=40)[1])()
    np.testing.assert_array_equal(done, np.tile([[0], [1]], (20, 16)))
    np.testing.assert_array_equal(truncation, done)
    np.testing.assert_array_equal(seen[..., 2], friction[..., 0])
    np.testing.assert_array_equal(seen[1:-1:2], seen[2::2])
    starts = np.asarray(friction[1::2]).ravel()
    assert len(set(starts)) == 320
    assert stats.kstest(starts, "uniform").pvalue > 0.01


def test_noisy_images_in_a_dict_and_a_step_that_diverges():
    def look(scene):
        noisy = numpyro.sample("x", dist.Normal(scene.position[0, 0], 1e-3))
        return {"state": noisy, "pixels/eye": jnp.zeros((4, 5, 3), jnp.uint8)}

    env = drift(observe=look, bounds=(-1e6, 1e6))
    assert env.observation_size == {"state": (1,), "pixels/eye": (4, 5, 3)}
    single = env.gymnasium()
    first, _ = single.reset(seed=0)
    second, *_ = single.step([0, 0, 0])
    assert second in single.observation_space
    assert 0 < abs(second["state"] - first["state"]) < 0.01
    third, *outcome = single.step([-1, 0, 0])
    assert outcome == [0, True, False, {"diverged": True}]
    assert third["state"] == second["state"]


def test_a_loaded_model_takes_its_bounds_from_its_actuators(tmp_path):
    (tmp_path / "sliders.xml").write_text(SLIDERS)
    world = wm.World.load(tmp_path / "sliders.xml", dt=DT)

    def start():
        return world.scene(joint_position=numpyro.sample("q", dist.Uniform(-1, 1).expand([2])))

    env = Env(world, start, lambda scene: scene.joint_velocity, lambda scene, action: 0)
    assert (env.action_size, env.observation_size) == (2, 2)
    vector = env.gymnasium(2)
    vector.reset(seed=0)
    forces = [[2, 1], [8, -0.5]]
    np.testing.assert_allclose(vector.step([[-1, 1], [0.5, -0.5]])[0], np.multiply(forces, DT / 2), rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 0}, "steps must be a whole number"),
        ({"reward": 1.0}, "reward must be a function"),
        ({"bounds": 5}, r"bounds must be \(low, high\)"),
        ({"bounds": ([0, 0], 1)}, r"broadcast to \(1, 3\)"),
        ({"bounds": (1, -1)}, "low at most high"),
        ({"reset": lambda: None}, "reset must return a Scene"),
        ({"observe": lambda scene: scene}, "observe must return an array"),
        ({"observe": lambda scene: None}, "observe must return an array"),
        ({"reward": lambda scene, action: action}, r"reward must return one value.*\(3,\)"),
        ({"done": lambda scene: None}, "done must return one value"),
    ],
)
def test_mistakes_are_named(changes, message):
    def first_step(key):
        env = drift(**changes)
        return env.step(env.reset(key), jnp.zeros(3))

    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(first_step, jax.random.key(0))


def test_mistakes_in_using_it_are_named(single, monkeypatch):
    with pytest.raises(ValueError, match="nothing in this world is actuated"):
        Env(wm.World([wm.Body.sphere("ball", 0.1)]), reset, observe, observe)
    with pytest.raises(gymnasium.error.ResetNeeded):
        drift().gymnasium().step(np.zeros(3))
    single.reset()
    with pytest.raises(ValueError, match=r"the action space has shape \(3,\)"):
        single.step(np.zeros(2))
    with pytest.raises(ValueError, match="NaN"):
        single.step([np.nan, 0, 0])
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"worldmodel\[gym\]"):
        drift().gymnasium()
