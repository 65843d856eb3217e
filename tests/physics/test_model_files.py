"""MJCF and URDF files load as MuJoCo and the URDF specification mean them."""

import warnings

import jax
import mujoco
import numpy as np
import pytest
import trimesh
from PIL import Image

import worldmodel as wm

BALL = '<body name="ball" pos="0 0 {z}"><freejoint/><geom size="0.1"/></body>'
INERTIAL = (
    '<inertial><mass value="1"/><inertia ixx=".1" iyy=".1" izz=".1" ixy="0" ixz="0" iyz="0"/></inertial>'
)
CUBE = '<geometry><box size=".1 .1 .1"/></geometry>'


def mjcf(inside, before=""):
    return f"<mujoco>{before}<worldbody>{inside}</worldbody></mujoco>"


def link(name, inside=f"{INERTIAL}<collision>{CUBE}</collision>"):
    return f'<link name="{name}">{inside}</link>'


def joint(child, xyz, inside="", kind="revolute", limit='lower="-3" upper="3" effort="1"', parent="base"):
    ends = f'<parent link="{parent}"/><child link="{child}"/><origin xyz="{xyz}"/><axis xyz="0 0 1"/>'
    return f'<joint name="to {child}" type="{kind}">{ends}<limit {limit} velocity="9"/>{inside}</joint>'


def urdf(*elements):
    return f'<robot name="robot">{link("base")}{"".join(elements)}</robot>'


ARM = urdf(link("a"), joint("a", "1 0 1"))


@pytest.fixture
def load(tmp_path):
    def load(text, name="model.xml", encoding="utf-8", **options):
        (tmp_path / name).write_text(text, encoding)
        return wm.World.load(tmp_path / name, **options)

    return load


def after_a_step(world, action=None, **values):
    return jax.jit(lambda: world.step(world.scene(**values), action))()


def test_what_is_added_inherits_none_of_the_files_defaults(load, tmp_path):
    trimesh.creation.box((0.2, 0.2, 0.2)).export(tmp_path / "block.stl")
    defaults = '<default><geom mass="1" euler="30 0 0"/><mesh scale=".001 .001 .001"/><joint damping="99"/></default>'
    block = wm.Body.mesh("block", tmp_path / "block.stl", concave=False)
    with pytest.warns(UserWarning, match="settotalmass"):
        world = load(
            mjcf(BALL.format(z=0.5), f'<compiler settotalmass="3"/>{defaults}'), dt=1, bodies=[block]
        )
    scene = after_a_step(world, poses={"block": wm.pose.make((1, 0, 0.5))})
    np.testing.assert_allclose(scene.mass, [3, 8], rtol=1e-5)
    np.testing.assert_allclose(world._linkage._file.model.body_mass, [0, 3, 8], rtol=1e-5)
    np.testing.assert_allclose(scene.position, [(0, 0, 0.1), (1, 0, 0.1)], atol=2e-3)


def test_a_model_with_ground_of_its_own_gets_no_floor(load):
    world = load(mjcf('<geom type="plane" size="1 1 1" pos="0 0 -0.5"/>' + BALL.format(z=-0.3)), dt=1)
    scene = after_a_step(world)
    assert (world.floor, scene.touched_floor[0]) == (False, True)
    assert scene.position[0, 2] == pytest.approx(-0.4, abs=1e-3)


def test_a_cart_on_a_rail_through_the_added_floor_runs_free(load):
    cart = '<body><joint type="slide" axis="1 0 0"/><geom size="0.1"/></body>'
    with warnings.catch_warnings(action="error", category=UserWarning):
        world = load(mjcf(cart), dt=1)
    assert after_a_step(world, joint_velocity=1.0).position[0, 0] == pytest.approx(1)


def test_friction_is_that_of_colliding_geoms_and_reaches_explicit_pairs(load):
    slides = '<joint type="slide" axis="1 0 0" name="x"/><joint type="slide"/>'
    geoms = '<geom name="puck" size="0.1" contype="0" conaffinity="0"/>'
    puck = f'<geom name="floor" type="plane" size="1 1 1"/><body pos="0 0 0.1">{slides}{geoms}</body>'
    world = load(mjcf(puck, '<contact><pair geom1="floor" geom2="puck" friction=".2 .2"/></contact>'), dt=1)
    assert world.bodies[0].friction == 0.2
    scene = after_a_step(world, joint_velocity={"x": 1}, friction=0.1)
    assert scene.position[0, 0] == pytest.approx(1 / (2 * 0.1 * 9.81), rel=0.03)


def test_a_camera_on_a_link_without_a_shape_sees_what_mujoco_projects(load):
    lens = 'resolution="64 48" sensorsize="4 3" focal="3 3.5" principal="0.4 -0.2"'
    camera = f'<body pos="0 0.1 0" euler="0 10 20"><camera name="eye" euler="0 -80 0" {lens}/></body>'
    arm = f'<body name="arm" pos="0 0 1"><joint/><geom size="0.01"/>{camera}</body>'
    text = mjcf(f'{arm}<site name="mark" pos="1 0.8 0.9"/><camera name="still"/><camera mode="track"/>')
    world = load(text)
    assert list(world.cameras) == ["still", "eye"]
    assert (world.cameras["still"].mount, world.cameras["eye"].mount) == (None, "arm")

    model = mujoco.MjModel.from_xml_string(text)
    data, eye = mujoco.MjData(model), world.cameras["eye"]
    data.qpos = 0.3
    mujoco.mj_forward(model, data)
    drawn, options = mujoco.MjvScene(model, 100), mujoco.MjvCamera()
    options.type, options.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera("eye").id
    mujoco.mjv_updateCamera(model, data, options, drawn)
    frustum, (x, y, z) = (
        drawn.camera[0],
        (data.site_xpos[0] - data.cam("eye").xpos) @ data.cam("eye").xmat.reshape(3, 3),
    )
    x, y = np.array([x, y]) * frustum.frustum_near / -z
    u = 64 * ((x - frustum.frustum_center) / (2 * frustum.frustum_width) + 0.5) - 0.5
    v = 48 * (frustum.frustum_top - y) / (frustum.frustum_top - frustum.frustum_bottom) - 0.5

    scene = world.scene(joint_position=0.3)
    point = wm.pose.apply(wm.pose.inverse(wm.pose.compose(scene.pose[0], eye.pose)), scene.sites["mark"][:3])
    np.testing.assert_allclose(eye.project(point), (u, v), atol=0.01)


def test_a_links_texture_is_drawn_the_right_way_up(load, tmp_path):
    colors = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]], np.uint8)
    Image.fromarray(colors.repeat(8, 0).repeat(8, 1)).save(tmp_path / "paint.png")
    corners = "v -1 -1 0\nv 1 -1 0\nv 1 1 0\nv -1 1 0\nv 0 0 -1\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\n"
    sides = "f 2/1 1/1 5/1\nf 3/1 2/1 5/1\nf 4/1 3/1 5/1\nf 1/1 4/1 5/1\n"
    (tmp_path / "tile.obj").write_text(f"{corners}f 1/1 2/2 3/3\nf 1/1 3/3 4/4\n{sides}")
    assets = (
        '<mesh file="tile.obj"/><texture type="2d" file="paint.png"/><material name="paint" texture="paint"/>'
    )
    tile = '<body pos="0 0 1"><joint/><geom type="mesh" mesh="tile" material="paint"/></body>'
    world = load(mjcf(tile, f"<asset>{assets}</asset>"))
    render = wm.renderer(world, wm.Camera.look_at((0, 0, 2), (0, 0, 0), 4, 4, fov=90), channels=["rgb"])
    rgb = np.asarray(render(world.scene()).rgb)[::3, ::3]
    np.testing.assert_array_equal(rgb > rgb.max() / 2, colors > 0)


def test_a_urdfs_joints_follow_its_specification(load):
    world = load(
        urdf(
            *(link(name) for name in ("driven", "mimic", "sunk", "wheel", "bent")),
            joint("driven", "1 0 1"),
            joint("mimic", "2 0 1", '<mimic joint="to driven" multiplier="-1" offset="0.1"/>'),
            joint("sunk", "0 0 0.098"),  # it overlaps the base
            joint("wheel", "3 0 1", kind="continuous", limit='lower="0" upper="0.1" effort="0.4"'),
            joint("bent", "4 0 1", limit='lower="1" upper="2" effort="1"'),
        ),
        dt=1,
    )
    assert world.actuator_names == world.joint_names
    scene = after_a_step(world, np.array([0.2, 0, 0.2, 5, 0]))
    np.testing.assert_allclose(scene.joint_position, [0.5, -0.4, 1, 2, 1], atol=0.01)  # τt² / 2I


@pytest.mark.parametrize("suffix", ["stl", "obj", "dae", "glb"])
def test_a_urdfs_meshes_are_found_scaled_and_told_apart(load, tmp_path, suffix):
    for folder, size in (("urdf", 1), ("visual", 400), ("collision", 100)):
        (tmp_path / folder).mkdir()
        edges = (size, 2 * size, size) if suffix == "glb" else (size, size, 2 * size)
        trimesh.creation.box(edges).export(tmp_path / folder / f"link.{suffix}")

    def shape(kind, extra=""):
        mesh = f'<mesh filename="package://robot/{kind}/link.{suffix}" scale=".001 .001 .001"/>'
        return f'<{kind}><origin xyz="0 0 1" rpy="0 1.5707963 0"/><geometry>{mesh}</geometry>{extra}</{kind}>'

    red = '<material name="red"><color rgba="1 0 0 1"/></material>'
    missing = '<visual><geometry><mesh filename="logo.dae"/></geometry></visual>'
    inside = INERTIAL + shape("visual", '<material name="red"/>') + shape("collision") + missing
    with pytest.warns(UserWarning, match=r"logo\.dae"):
        world = load(urdf(red, link("a &lt;1&gt;", inside), joint("a &lt;1&gt;", "1 0 1")), "urdf/robot.urdf")
    drawn = world.bodies[world.names.index("a <1>")].shape
    np.testing.assert_allclose(drawn.vertices.max(axis=0), (0.4, 0.2, 1.2), atol=1e-6)
    if suffix == "stl":
        assert (drawn.colors == (1, 0, 0)).all()
    model = mujoco.MjModel.from_xml_string(world.to_mjcf())
    sizes = np.sort(model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_MESH])
    np.testing.assert_allclose(sizes, [(0.05, 0.05, 0.1), (0.2, 0.2, 0.4)], atol=1e-6)


def test_a_free_root_starts_on_the_floor_and_takes_a_pose(load):
    text = urdf(link("leg"), joint("leg", "0 0 -0.5"))
    with pytest.warns(UserWarning, match="no floor is added, since 'leg'.*free_root=True"):
        assert not load(text).floor
    world = load(text, free_root=True)
    np.testing.assert_allclose(world.scene().position[:, 2], [0.55, 0.05], atol=1e-6)

    motion = {
        "poses": wm.pose.make((1, 2, 3), (0.6, 0.8, 0, 0)),
        "velocity": (1, 0, 0),
        "angular_velocity": (0, 0, 2),
    }
    scene = world.scene(**{name: {"base": value} for name, value in motion.items()})
    found = np.concatenate([scene.pose[0], scene.velocity[0], scene.angular_velocity[0]])
    np.testing.assert_allclose(found, np.concatenate(list(motion.values())), atol=1e-6)


def test_an_impossible_inertia_becomes_the_nearest_possible_one(load):
    with pytest.warns(UserWarning, match="nearest possible"):
        world = load(urdf(link("a", INERTIAL.replace('izz=".1"', 'izz=".22"')), joint("a", "1 0 1")))
    np.testing.assert_allclose(np.sort(world.scene().inertia[-1]), [0.11, 0.11, 0.22], rtol=1e-4)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (mjcf(BALL.format(z=1), "<!-- ---- <robot> ---- -->"), "utf-8"),
        (mjcf(BALL.format(z=1), '<include file="options.xml"/>'), "utf-16"),
        (ARM.replace("<robot ", '<robot xmlns="http://www.ros.org" '), "utf-8-sig"),
        (ARM.replace("</robot>", '<gazebo><sensor:camera name="é"/></gazebo></robot>'), "cp1252"),
        (f'\n<?xml version="1.0"?>\n{ARM}', "utf-8"),
    ],
)
def test_files_load_as_people_save_them(load, tmp_path, text, encoding):
    (tmp_path / "options.xml").write_text("<mujoco><option/></mujoco>")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert len(load(text, encoding=encoding).joint_names) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no XML"),
        ("<mujoco><worldbody>", "XML"),
        ("<sdf/>", "starts with <sdf>"),
        (mjcf("<geom size='1'/>"), "no joint"),
        (mjcf("<geom sise='1'/>"), "sise"),
        (mjcf(BALL.format(z=1), '<sensor><clock delay="0.1" nsample="9"/></sensor>'), "delay"),
        ("<robot>\n<link></robot>", "mismatched tag: line 2"),
        (urdf('<xacro:arm side="left"/>'), "xacro"),
        (
            urdf(link("a", '<collision><geometry><mesh filename="a.stl"/></geometry></collision>')),
            r"'a'.*a\.stl",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_fault(load, text, message):
    with pytest.raises(ValueError, match=rf"model\.mjcf.*{message}"):
        load(text, "model.mjcf")
