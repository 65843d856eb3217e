import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import worldmodel as wm

BODIES = [
    wm.Body.box("crate", (0.3, 0.2, 0.1), mass=2.0, actuated=True),
    wm.Body.sphere("ball", 0.1),
    wm.Body.capsule("pill", 0.05, 0.2),
    wm.Body.cylinder("can", 0.06, 0.2),
    wm.Body.box("table", (0.6, 0.6, 0.05), fixed=True),
]
WORLD = wm.World(BODIES)
POSES = wm.pose.make(np.outer(np.arange(5), (1, 0, 0)) + np.array([[0, 0, 0.2]]))


def test_scaled_values_equal_those_of_a_world_built_that_size():
    bigger = wm.World([wm.Body.box("crate", (0.6, 0.4, 0.2), mass=2.0), wm.Body.sphere("ball", 0.3)])
    scaled, built = WORLD.scene(POSES, scale={"crate": 2, "ball": 3}), bigger.scene(POSES[:2])
    np.testing.assert_allclose(scaled.mass[:2], built.mass, rtol=1e-6)
    np.testing.assert_allclose(scaled.inertia[:2], built.inertia, rtol=1e-6)


def test_a_value_is_an_array_a_scalar_or_a_dict():
    scene = WORLD.scene(
        POSES, friction=0.2, inertia=np.arange(1, 6), velocity={"ball": (1, 2, 3)}, present={"can": False}
    )
    np.testing.assert_allclose(scene.friction, [0.2] * 5)
    np.testing.assert_array_equal(scene.inertia[3], [4, 4, 4])
    np.testing.assert_array_equal(scene.velocity[:2], [(0, 0, 0), (1, 2, 3)])
    assert scene.present.tolist() == [True, True, True, False, True]


def test_replace_takes_a_position_but_no_dict():
    scene = WORLD.scene(POSES)
    np.testing.assert_array_equal(scene.replace(position=scene.position + 1).pose, POSES.at[:, :3].add(1))
    assert scene.replace(friction=0.25).friction.tolist() == [0.25] * 5
    with pytest.raises(TypeError, match=r"scene\.mass\.at"):
        scene.replace(mass={"ball": 1.0})


def test_separated_bodies_do_not_overlap_in_mujoco():
    geoms = [
        'type="box" size=".15 .1 .05"',
        'size=".1"',
        'type="capsule" size=".05 .1"',
        'type="cylinder" size=".06 .1"',
        'type="box" size=".3 .3 .025"',
    ]
    links = "".join(f"<body><freejoint/><geom {geom}/></body>" for geom in geoms)
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{links}</worldbody></mujoco>'
    )

    def deepest(poses):
        state = mujoco.MjData(model)
        state.qpos = np.ravel(poses)
        mujoco.mj_fwdPosition(model, state)
        return -state.contact.dist.min(initial=0)

    drawn = wm.UniformPose((-0.4, -0.4, 0), (0.4, 0.4, 0.4)).sample(jax.random.key(0), (200, 5))
    drawn = drawn.at[:, 4].set(wm.pose.make((0, 0, 0.3))[None])
    apart = jax.jit(jax.vmap(lambda poses: WORLD.separate(WORLD.scene(poses)).pose))(drawn)
    assert np.median([deepest(poses) for poses in drawn]) > 0.01
    assert max(deepest(poses) for poses in apart) < 1e-4
    np.testing.assert_allclose(np.delete(apart, 2, axis=-1), np.delete(drawn, 2, axis=-1), atol=1e-6)
    np.testing.assert_array_equal(apart[:, 4], drawn[:, 4])


def test_separate_leaves_clear_touching_and_absent_bodies_alone():
    stacked = POSES.at[:2, :3].set(jnp.array([(0, 0, 0.05), (0, 0, 0.2)])).at[2, :3].set(0)
    scene = WORLD.scene(stacked, present={"pill": False})
    np.testing.assert_array_equal(WORLD.separate(scene).pose, stacked)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: WORLD.scene(POSES[:2]), r"pose has shape \(2, 7\) but this world needs \(5, 7\)"),
        (lambda: WORLD.scene({"ball": POSES[0]}), r"none for \['crate', 'pill'"),
        (lambda: WORLD.scene(np.zeros((5, 7))), "quaternion that is not all zeros"),
        (lambda: WORLD.scene(POSES, mass=0), "mass must be finite and positive"),
        (lambda: WORLD.scene(POSES, velocity=(1, 0, 0)), r"velocity has shape \(3,\)"),
        (lambda: WORLD.scene(POSES, friction={"bal": 1}), "Did you mean 'ball'"),
        (lambda: WORLD.step(WORLD.scene(POSES), np.zeros((2, 3))), r"action has shape \(2, 3\) .* \(1, 3\)"),
        (lambda: WORLD.step(jax.vmap(WORLD.scene)(POSES[None])), "use jax.vmap"),
        (lambda: wm.World(BODIES[1:]).step(WORLD.scene(POSES)), "but this world has"),
        (lambda: wm.World(BODIES * 2), "2 bodies are named 'crate'"),
        (lambda: wm.World(BODIES, physics="mxj"), "Did you mean 'mjx'"),
        (lambda: wm.World(BODIES, dt=0), "dt must be a positive number"),
        (lambda: wm.Body.box("b", (1, -1, 1)), "size of body 'b' must be a positive number, not -1"),
        (lambda: wm.Body.sphere("b", 1, restitution=2), "from 0 to 1, not 2"),
        (lambda: wm.Body.sphere("b", 1, color=(255, 0, 0)), "from 0 to 1, not 255"),
        (lambda: wm.Camera(10**6, 64, 1, 1, 0, 0), "width must be a whole number from 1 to 16,384"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
