"""What the images hold, against closed forms, against Embree, and against a real sensor."""

import json

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel_renderers import tessellate
from worldmodel_renderers._raster import Raster
from worldmodel_renderers.shapes._base import Mesh, decimate

UPRIGHT = (1, 0, 0, 0)
CHANNELS = ("depth", "segmentation", "normals", "rgb")


def rays(camera):
    v, u = np.mgrid[: camera.height, : camera.width]
    return np.stack([(u - camera.cx) / camera.fx, (v - camera.cy) / camera.fy, np.ones(u.shape)], axis=-1)


def draw_all(world, camera, backend, poses, channels=CHANNELS):
    with wm.renderer(world, camera, backend, channels) as render:
        return jax.device_get(jax.jit(jax.vmap(lambda pose: render(world.scene(pose))))(poses))


@pytest.fixture(scope="module")
def cards(mesh_body):
    """A square with a colour at each corner, the same with a texture, and a sphere."""
    corners = 0.055 * np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
    faces, colors = [(0, 1, 2), (0, 2, 3)], np.uint8([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)])
    texture = Image.fromarray(colors[[[0, 1], [3, 2]]].repeat(16, 0).repeat(16, 1))
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=texture)
    visual = trimesh.visual.TextureVisuals([(0, 1), (1, 1), (1, 0), (0, 0)], material)
    bodies = [
        mesh_body("painted", trimesh.Trimesh(corners, faces, vertex_colors=colors)),
        mesh_body("textured", trimesh.Trimesh(corners, faces, visual=visual), "glb"),
        wm.Body.sphere("ball", radius=0.2, color=(1, 0.5, 0.25)),
    ]
    return wm.World(bodies, floor=False)


@pytest.fixture(scope="module")
def show(cards, backend):
    """Draws one of `cards` on the axis of a camera whose principal point is off centre."""
    camera = wm.Camera(64, 48, 100, 100, 20, 30)
    with wm.renderer(cards, camera, backend, CHANNELS) as render:

        def show(body, z, scale=1.0, color=None, **keywords):
            poses, present = np.tile([0.0, 0, z, *UPRIGHT], (3, 1)), np.arange(3) == body
            scene = cards.scene(poses, present=present, scale=scale, color=color)
            return jax.device_get(render(scene, **keywords))

        show.camera, show.backend = camera, backend
        yield show


def test_principal_point(show):
    rows, columns = np.nonzero(show(0, z=1).segmentation == 0)
    assert len(rows) == 11 * 11  # no ray slips through the diagonal, which passes through pixel centres
    assert (rows.mean(), columns.mean()) == pytest.approx((30, 20), abs=0.05)


def test_sphere_has_its_closed_form(show):
    frame, ray = show(2, z=1.3), rays(show.camera)
    a = np.sum(ray**2, axis=-1)
    discriminant = 1.3**2 - a * (1.3**2 - 0.2**2)
    depth = np.where(discriminant > 0, (1.3 - np.sqrt(abs(discriminant))) / a, 0)
    assert np.mean(abs(frame.depth - depth) < 1e-3) > 0.99
    if show.backend in ("raster", "jax"):
        np.testing.assert_allclose(frame.depth, depth, atol=1e-5)
        normals = (ray * depth[..., None] - (0, 0, 1.3)) / 0.2 * (depth > 0)[..., None]
        np.testing.assert_allclose(frame.normals, normals, atol=1e-4)


@pytest.mark.parametrize("z", [0.011, 1.0, 99.0])
def test_depth_has_float32_precision_at_any_range(show, z):
    depth = show(0, z, scale=2.3 * z).depth
    assert (depth > 0).sum() == 25 * 25
    np.testing.assert_allclose(depth[depth > 0], z, rtol=5e-7)


@pytest.mark.parametrize("body", [0, 1], ids=["vertex colours", "texture"])
def test_mesh_colours_are_the_right_way_up(show, body):
    rgb = show(body, z=0.33, light=wm.Light(color=0.0, ambient=1.0)).rgb
    near_corners = rgb[[15, 15, 45, 45], [5, 35, 35, 5]]
    assert (near_corners > 128).tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0]]


def test_colour_and_light_follow_lamberts_law(show):
    light = wm.Light(direction=(0, -2, 0), color=(0.6, 0.3, 0.6), ambient=0.3)
    frame = show(2, z=1.3, color=np.tile([0.5, 1.0, 0.8], (3, 1)), light=light)
    expected = (
        255 * np.array([0.5, 1, 0.8]) * (0.3 + np.array([0.6, 0.3, 0.6]) * (-frame.normals[..., 1:2]).clip(0))
    )
    error = abs(frame.rgb - expected)[frame.segmentation == 2]
    # pyrender shades in linear light, with a highlight.
    assert np.median(error) < 12 if show.backend == "pyrender" else error.max() < 1


def test_label_edges(backend):
    world = wm.World([wm.Body.box(name, size=(0.3, 0.3, 0.3)) for name in "abcd"], floor=False)
    turns = Rotation.random(4, 0).as_quat(scalar_first=True)
    scene = world.scene(
        np.hstack([[(x, 0, 1) for x in (0, -0.1, 0, 0.1)], turns]), present=np.arange(4) % 2 == 1
    )
    with wm.renderer(world, wm.Camera(64, 48, 60, 60, 32, 24), backend) as render:
        frame = render(scene)
    assert np.unique(frame.segmentation).tolist() == [-1, 1, 3]
    np.testing.assert_array_equal(frame.depth > 0, frame.segmentation >= 0)


def test_renderers_agree_within_a_millimetre(backend, world, camera, poses):
    ours, theirs = (draw_all(world, camera, name, poses) for name in ("raster", backend))
    close, bodies = abs(ours.depth - theirs.depth) < 1e-3, ours.segmentation >= 0
    assert close.mean() > 0.999
    assert close[bodies].mean() > 0.99
    assert np.mean(ours.segmentation == theirs.segmentation) > 0.999
    assert np.mean(np.linalg.norm(ours.normals - theirs.normals, axis=-1) < 0.1) > 0.999
    if backend == "jax":
        assert np.mean(abs(ours.rgb.astype(int) - theirs.rgb) <= 1) > 0.999


@pytest.mark.parametrize("name", ["raster", "jax"])
def test_bodies_around_and_through_the_camera_agree_with_embree(name, need, world):
    random = np.random.default_rng(1)
    positions, turns = (
        random.normal(0, 0.17, (200, 3)),
        Rotation.random(200, random).as_quat(scalar_first=True),
    )
    poses = np.hstack([positions + np.array([0, 0, 0.1]), turns]).reshape(40, 5, 7)
    camera = wm.Camera(48, 36, 20, 25, 20.3, 19.1, (0, 0, 0.05, 0.9, 0.3, 0.1, 0), near=0.05, far=0.4)
    ours, theirs = (draw_all(world, camera, b, poses, ["depth"]).depth for b in (name, need("embree")))
    assert np.mean(abs(ours - theirs) < 1e-3, axis=(1, 2)).min() > 0.97
    assert np.mean(abs(ours - theirs) < 1e-3) > 0.995


@pytest.mark.parametrize("name", ["raster", "jax"])
def test_a_mesh_has_no_cracks_at_any_size_of_triangle(name, mesh_body):
    """A wall of triangles from far below a pixel to tens of pixels, first with vertices on pixel centres."""
    steps = np.cumsum([0, *np.tile([0.25, 0.25, 0.5, 1, 2, 3, 5, 20], 4)])
    x, y = np.meshgrid((steps - 64) / 64, (steps - 64) / 64)
    grid = np.arange(x.size).reshape(x.shape)
    quads = np.stack([grid[:-1, :-1], grid[:-1, 1:], grid[1:, 1:], grid[1:, :-1]], axis=-1).reshape(-1, 4)
    wall = trimesh.Trimesh(np.column_stack([x.ravel(), y.ravel(), 0 * x.ravel()]), quads)
    world = wm.World([mesh_body("wall", wall)], floor=False)
    turns = Rotation.from_rotvec(
        np.random.default_rng(0).normal(0, 0.15, (60, 3)) * (np.arange(60) > 0)[:, None]
    )
    poses = np.hstack([np.tile([0, 0, 1.0], (60, 1)), turns.as_quat(scalar_first=True)])[:, None]
    assert (draw_all(world, wm.Camera(64, 64, 64, 64, 32, 32), name, poses, ["depth"]).depth > 0).all()


def test_a_plate_a_micron_thick_hides_what_is_a_tenth_of_a_millimetre_behind(backend):
    world = wm.World([wm.Body.box(name, size=(9, 9, 1e-6)) for name in ("back", "front")], floor=False)
    poses = np.array([[(0, 0, 5.0001, *UPRIGHT), (0, 0, 5, *UPRIGHT)]])
    assert (
        draw_all(world, wm.Camera(16, 16, 20, 20, 8, 8), backend, poses, ["segmentation"]).segmentation == 1
    ).all()


def test_points_and_flow_follow_the_bodies_and_the_camera(world, camera, poses):
    moved = wm.pose.compose(
        np.array([0.05, 0.02, 0, 1, 0.02, 0, 0.01]) / [1, 1, 1, *[np.sqrt(1.0005)] * 4], camera.pose
    )
    later = world.scene(poses[1], scale=1.2)
    with wm.renderer(world, camera, channels=("depth", "segmentation", "points", "flow")) as render:
        frame = jax.device_get(render(world.scene(poses[0]), next_scene=later, next_camera_pose=moved))
    np.testing.assert_allclose(frame.points, rays(camera) * frame.depth[..., None], atol=1e-5)

    def matrix(pose):
        return np.array(wm.pose.to_matrix(np.array(pose)), float)

    for label in range(-1, 5):
        points = frame.points[frame.segmentation == label]
        motion = (
            matrix(poses[1, label]) @ np.diag([1.2, 1.2, 1.2, 1]) @ np.linalg.inv(matrix(poses[0, label]))
        )
        motion = np.linalg.inv(matrix(moved)) @ (motion if label >= 0 else np.eye(4)) @ matrix(camera.pose)
        ends = trimesh.transform_points(points, motion)
        expected = camera.fx * (ends[:, :2] / ends[:, 2:] - points[:, :2] / points[:, 2:])
        np.testing.assert_allclose(frame.flow[frame.segmentation == label], expected, atol=1e-3)


def test_flow_defaults_to_one_step_at_the_present_velocity(cards):
    scene = cards.scene(
        np.tile([0, 0, 2.0, *UPRIGHT], (3, 1)),
        present=np.arange(3) == 0,
        velocity=np.tile([1.0, -0.5, 0], (3, 1)),
    )
    with wm.renderer(cards, wm.Camera(64, 48, 100, 100, 20, 30), channels=["flow"]) as render:
        flow = render(scene).flow
    np.testing.assert_allclose(flow[30, 20], np.array([1, -0.5]) * cards.dt * 100 / 2, rtol=1e-5)
    assert not flow[0].any()


def test_a_level_of_detail_keeps_the_shape_and_its_colours(mesh_body):
    ball = trimesh.creation.icosphere(5, 0.3)
    ball.visual.vertex_colors = np.uint8(128 + 400 * ball.vertices)
    world, seen = wm.World([mesh_body("ball", ball)], floor=False), []

    class Spy(Raster):
        def __init__(self, setup):
            seen.append(len(setup.shapes[0].faces))
            super().__init__(setup)

    frames = []
    for limit in (None, 2000):
        with wm.renderer(
            world, wm.Camera(64, 64, 90, 90, 32, 32), Spy, CHANNELS, max_triangles=limit
        ) as render:
            frames.append(render(world.scene(np.array([(0, 0, 1.0, *UPRIGHT)]))))
    assert seen[0] == 20480
    assert 1500 < seen[1] <= 2000
    assert np.quantile(abs(frames[0].depth - frames[1].depth), 0.95) < 2e-3
    assert np.quantile(abs(frames[0].rgb.astype(int) - frames[1].rgb), 0.95) <= 5


@pytest.mark.parametrize("limit", [100, 400])
def test_simplifying_keeps_the_shape_of_a_turned_part(limit):
    profile = [(0, 0), (0.24, 0), (0.24, 0.55), (0.07, 0.7), (0.07, 1), (0, 1)]
    bottle = trimesh.creation.revolve(profile, sections=32).subdivide()
    simple = decimate(Mesh(np.float32(bottle.vertices), np.int32(bottle.faces), True), limit)
    assert len(simple.faces) < 0.6 * len(bottle.faces)
    assert trimesh.Trimesh(simple.vertices, simple.faces).volume == pytest.approx(bottle.volume, rel=0.05)


def test_tessellated_shapes_are_closed_and_have_the_right_volume(world):
    volumes = [
        0.3 * 0.15 * 0.2,
        4 / 3 * np.pi * 0.13**3,
        np.pi * 0.06**2 * (0.2 + 0.08),
        np.pi * 0.09**2 * 0.25,
    ]
    for body, volume in zip(world.bodies, volumes, strict=False):
        shape = tessellate(body.shape)
        mesh = trimesh.Trimesh(shape.vertices, shape.faces, process=False)
        assert mesh.is_volume
        assert mesh.volume == pytest.approx(volume, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*inside out")
def test_annotated_poses_match_a_real_depth_image(data):
    folder = data / "lmo" / "test" / "000002"
    (calibration,), (objects,) = (
        json.loads((folder / f"scene_{n}.json").read_text()).values() for n in ("camera", "gt")
    )
    real = np.array(Image.open(folder / "depth" / "000003.png")) * calibration["depth_scale"] / 1000
    fx, _, cx, _, fy, cy, *_ = calibration["cam_K"]
    ids = [found["obj_id"] for found in objects]
    world = wm.World(
        [wm.Body.mesh(str(i), data / "lmo" / "models" / f"obj_{i:06}.ply", 0.001) for i in ids], floor=False
    )
    matrices = [
        np.column_stack([np.reshape(o["cam_R_m2c"], (3, 3)), np.divide(o["cam_t_m2c"], 1000)])
        for o in objects
    ]
    with wm.renderer(world, wm.Camera(640, 480, fx, fy, cx, cy)) as render:
        poses = wm.pose.from_matrix(np.array(matrices))
        alone = {i: np.array(render(world.scene(poses, present=np.equal(ids, i))).depth) for i in (5, 8, 11)}
    (published,) = json.loads((folder / "scene_gt_info.json").read_text()).values()
    for wanted, depth in alone.items():
        error = (depth - real)[(depth > 0) & (real > 0)]
        print(
            f"object {wanted}: {1000 * np.median(abs(error)):.1f} mm, offset {1000 * np.median(error):.1f} mm"
        )
        assert (depth > 0).sum() == pytest.approx(published[ids.index(wanted)]["px_count_all"], rel=0.005)
        assert np.median(abs(error - np.median(error))) < 0.006
        # Object 5 is annotated 6.5 mm nearer than the sensor saw it, through Embree and pyrender as well.
        assert wanted == 5 or np.median(abs(error)) < 0.006


def test_textures_and_images_of_any_width(backend, mesh_body):
    """OpenGL pads rows to four bytes unless it is told not to."""
    card = trimesh.Trimesh([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [(0, 1, 2), (0, 2, 3)])
    card.visual = trimesh.visual.TextureVisuals(
        card.vertices[:, :2] / 2 + 0.5, image=Image.new("RGB", (7, 9), "red")
    )
    world = wm.World([mesh_body("card", card, "glb")], floor=False)
    with wm.renderer(world, wm.Camera(13, 11, 20, 20, 6, 5), backend, ["rgb"]) as render:
        rgb = np.asarray(render(world.scene(wm.pose.make((0, 0, 1))[None])).rgb, int)
    assert (rgb[..., 0] > 2 * rgb[..., 1:].max(axis=-1)).all()
