"""Anti-aliasing, shadows and backdrops, against closed forms, against Embree, and between the two back ends."""

import jax
import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.ndimage import binary_dilation

import worldmodel as wm
from worldmodel_renderers import tessellate

GEOMETRY = ("depth", "segmentation", "normals")
WHITE, UNLIT = wm.Backdrop((1.0, 1.0, 1.0), (0.0, 0.0, 0.0)), wm.Light((0.0, 0.0, 1.0), 0.0, 1.0)
QUARTERS = np.uint8([[(250, 90, 90), (90, 250, 90)], [(90, 90, 250), (250, 250, 90)]])
TEXTURE = QUARTERS.repeat(32, axis=0).repeat(24, axis=1)


@pytest.fixture(scope="module")
def low_camera():
    """It sees the horizon."""
    return wm.Camera.look_at((0.2, -1.5, 0.7), (0, 0, 0.25), width=120, height=90)


@pytest.fixture(scope="module")
def renderers(need, world, low_camera):
    """By back end and options, each made once."""
    made = {}

    def renderers(name, **options):
        if (key := (name, *options.items())) not in made:
            made[key] = wm.renderer(world, low_camera, need(name), ("rgb", *GEOMETRY), **options)
        return made[key]

    yield renderers
    for render in made.values():
        render.close()


@pytest.fixture(params=["raster", "pyrender"])
def name(request):
    return request.param


def alone(world, body, pose=(0, 0, 0, 1, 0, 0, 0)):
    return world.scene(np.float32([pose] * 5), present=np.equal(world.names, body), color=np.ones((5, 3)))


def world_points(camera, depth):
    v, u = np.mgrid[: camera.height, : camera.width]
    pose = np.asarray(wm.pose.to_matrix(np.array(camera.pose)), float)
    return (camera.unproject(u, v) * np.asarray(depth)[..., None]) @ pose[:3, :3].T + pose[:3, 3]


def outside_rectangle(x, y, half_width, half_height):
    return np.maximum(abs(x) - half_width, abs(y) - half_height)


# Each body is 0.4 m above the origin. With the light 45° up towards +x, its centre's shadow is at x = -0.4.
# The functions are positive outside the shadow, and near its edge are about the distance to it.
ALONG_Y = (0.5**0.5, 0.5**0.5, 0, 0)
SHADOWS = {
    "sphere": ((1, 0, 0, 0), lambda x, y: np.hypot(x / 2**0.5, y) - 0.13),
    "box": ((1, 0, 0, 0), lambda x, y: outside_rectangle(x, y, 0.15 + 0.1, 0.075)),
    "cylinder": (ALONG_Y, lambda x, y: outside_rectangle(x, y, 0.09 * 2**0.5, 0.125)),
    "capsule": (ALONG_Y, lambda x, y: np.hypot(x / 2**0.5, (abs(y) - 0.1).clip(0)) - 0.06),
    "ring": (
        (np.cos(np.pi / 8), 0, np.sin(np.pi / 8), 0),
        lambda x, y: abs(np.hypot(x / 2**0.5, y) - 0.13) - 0.05,
    ),
}


@pytest.mark.parametrize("body", SHADOWS)
def test_a_shadow_on_the_floor_has_its_closed_form(name, body, renderers, world, low_camera):
    turn, outside = SHADOWS[body]
    light = wm.Light((1.0, 0.0, 1.0), 0.6, 0.4)
    scene = alone(world, body, (0, 0, 0.4, *turn))
    frame, unshaded = (
        renderers(name, **o)(scene, light=light, backdrop=WHITE) for o in ({"shadows": True}, {})
    )
    x, y, _ = np.moveaxis(world_points(low_camera, frame.depth), -1, 0)
    distance, grey = outside(x + 0.4, y), np.asarray(frame.rgb[..., 0])
    floor = ~binary_dilation(np.asarray(frame.segmentation) >= 0, np.ones((3, 3))) & (
        np.asarray(frame.depth) > 0
    )
    # The ring's facets are within 1.5 mm of a torus. pyrender blends a whole pixel, which is 4 cm of this floor.
    margin = 0.025 if name == "pyrender" else 0.002 if body == "ring" else 1e-5
    dark, sunlit = floor & (distance < -margin), floor & (distance > margin)
    assert dark.sum() > 20
    assert abs(grey[dark] - 255 * 0.4).max() < (0.51 if name == "raster" else 8)
    assert abs(grey - np.int32(unshaded.rgb[..., 0]))[sunlit].max() <= (0 if name == "raster" else 2)
    assert name == "pyrender" or (grey[sunlit] == round(255 * (0.4 + 0.6 / 2**0.5))).all()


def test_bodies_shade_each_other_and_themselves_as_embree_finds(renderers, need, world, low_camera, poses):
    need("embree")
    shapes = [tessellate(body.shape) for body in world.bodies]
    wrong = shaded = 0
    for pose, direction in zip(
        poses * [0.4, 0.4, 1, 1, 1, 1, 1], np.random.default_rng(0).normal(size=(12, 3)), strict=True
    ):
        scene, light = world.scene(np.float32(pose), scale=1.3), wm.Light(tuple(direction.tolist()), 9.0, 0.0)
        frame, unshaded = (renderers("raster", **o)(scene, light=light) for o in ({"shadows": True}, {}))
        facing = (np.asarray(frame.segmentation) >= 0) & (np.asarray(unshaded.rgb).max(axis=-1) > 200)
        placed = np.asarray(wm.pose.to_matrix(np.float32(pose))) @ np.diag([1.3, 1.3, 1.3, 1])
        meshes = [
            trimesh.Trimesh(shape.vertices, shape.faces, process=False).apply_transform(matrix)
            for shape, matrix in zip(shapes, placed, strict=True)
        ]
        starts = world_points(low_camera, frame.depth)[facing] + 1e-3 * direction / np.linalg.norm(direction)
        hidden = trimesh.util.concatenate(meshes).ray.intersects_any(
            starts, np.tile(direction, (len(starts), 1))
        )
        wrong += np.sum(hidden != (np.asarray(frame.rgb)[facing].max(axis=-1) == 0))
        shaded += hidden.sum()
    assert shaded > 500
    assert wrong < 0.01 * shaded


def test_an_open_mesh_casts_a_shadow_from_either_side(name, need, mesh_body):
    card = trimesh.Trimesh(
        [(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], [(0, 1, 2), (0, 3, 2)], process=False
    )
    world, camera = wm.World([mesh_body("card", card)]), wm.Camera.look_at((0, 0, 1), (0, 0, 0), 8, 8)
    with wm.renderer(world, camera, need(name), ["rgb"], shadows=True) as render:
        light = wm.Light((0.0, 0.0, 1.0), 0.6, 0.4)  # the card is behind the camera
        assert (
            render(world.scene(wm.pose.make((0, 0, 2))[None]), light=light, backdrop=WHITE).rgb == 102
        ).all()


def test_antialiasing_gives_each_pixel_the_share_that_a_body_covers(name, need):
    """A square turned by 20°, whose shares are counted on a grid 40 times as fine."""
    world = wm.World([wm.Body.box("square", size=(0.5, 0.5, 1e-4), color=(1, 1, 1))], floor=False)
    angle, camera = np.radians(20), wm.Camera(16, 12, 16, 16, 7.3, 5.6)
    scene = world.scene(np.float32([(0, 0, 1, np.cos(angle / 2), 0, 0, np.sin(angle / 2))]))
    v, u = (np.mgrid[: 12 * 40, : 16 * 40] + 0.5) / 40 - 0.5
    turned = ((u - 7.3) + 1j * (v - 5.6)) / 16 * np.exp(-1j * angle)
    shares = (
        (outside_rectangle(turned.real, turned.imag, 0.25, 0.25) < 0).reshape(12, 40, 16, 40).mean((1, 3))
    )
    errors = []
    for antialias in (1, True, 8):
        with wm.renderer(world, camera, need(name), ["rgb"], antialias=antialias) as render:
            errors.append(abs(render(scene, light=UNLIT, backdrop=WHITE).rgb[..., 0] / 255 - shares).mean())
    assert errors[0] > 2 * errors[1] > 8 * errors[2]
    assert errors[2] < 0.001


def test_only_colour_changes(name, renderers, world, poses):
    scene = world.scene(poses[0])
    plain, rich = renderers(name)(scene), renderers(name, antialias=2, shadows=True)
    for _ in range(2):  # OpenGL's state outlasts a frame
        frame = rich(scene, backdrop=wm.Backdrop(TEXTURE, TEXTURE))
        for channel in GEOMETRY:
            np.testing.assert_array_equal(getattr(frame, channel), getattr(plain, channel))
    assert abs(np.int32(renderers(name)(scene, backdrop=wm.Backdrop()).rgb) - plain.rgb).max() <= 1


def test_the_two_back_ends_agree(renderers, world, poses):
    scene, backdrop = world.scene(poses[1]), wm.Backdrop(TEXTURE, QUARTERS, 0.8, 0.3)
    ours, theirs = (
        np.int32(renderers(name, antialias=2, shadows=True)(scene, backdrop=backdrop).rgb)
        for name in ("raster", "pyrender")
    )
    assert np.median(abs(ours - theirs)) <= 5  # pyrender's shading is physically based
    assert np.mean(abs(ours - theirs) < 32) > 0.98


def test_the_floor_texture_lies_as_stated_and_fades_to_its_mean(name, renderers, world, low_camera):
    backdrop = wm.Backdrop(Image.fromarray(TEXTURE), floor_size=(0.8, 1.2), floor_angle=0.5)
    frame = renderers(name)(alone(world, None), light=UNLIT, backdrop=backdrop)
    points, rgb, depth = world_points(low_camera, frame.depth), np.int32(frame.rgb), np.asarray(frame.depth)
    turned = (points[..., 0] + 1j * points[..., 1]) * np.exp(-0.5j)
    u, v = turned.real / 0.8 % 1, turned.imag / 1.2 % 1
    clear = (depth > 0) & (depth < 2) & (abs(u % 0.5 - 0.25) < 0.17) & (abs(v % 0.5 - 0.25) < 0.17)
    assert clear.sum() > 1000
    assert abs(rgb - QUARTERS[np.int32(v < 0.5), np.int32(u > 0.5)])[clear].max() <= 3
    fine = renderers(name)(alone(world, None), light=UNLIT, backdrop=wm.Backdrop(TEXTURE, floor_size=0.004))
    assert abs(fine.rgb - QUARTERS.mean(axis=(0, 1))[None, None])[(depth > 0) & (depth < 20)].max() < 4


def test_each_sample_has_its_own_backdrop(name, renderers, world, low_camera):
    """The scene is the same in all, so only the backdrop has a batch axis."""
    random, scene, render = np.random.default_rng(0), alone(world, None), renderers(name)
    floors, photos = random.uniform(0.3, 1, (3, 3)), random.integers(0, 256, (3, 90, 120, 3), np.uint8)
    frames = jax.vmap(lambda backdrop: render(scene, light=UNLIT, backdrop=wm.Backdrop(*backdrop)))(
        (floors, photos)
    )
    rgb = np.asarray(frames.rgb)
    assert not frames.depth[:, :10].any()
    np.testing.assert_array_equal(rgb[:, :10], photos[:, :10])
    assert abs(rgb[:, 30:] - 255 * floors[:, None, None]).max() < 4


def test_bands_and_windows_change_no_pixel(renderers, world, low_camera, poses, monkeypatch):
    scene, backdrop = world.scene(poses[2]), wm.Backdrop(TEXTURE, QUARTERS)
    whole = np.int32(renderers("raster", antialias=2, shadows=True)(scene, backdrop=backdrop).rgb)
    monkeypatch.setattr("worldmodel_renderers._raster.sampling.BAND", 2000)
    with wm.renderer(
        world, low_camera, channels=["rgb"], antialias=2, shadows=True, window=(61, 70)
    ) as render:
        window = render(scene, corner=(5, 30), backdrop=backdrop).rgb
    np.testing.assert_array_equal(window, whole[5:66, 30:100])


@pytest.mark.parametrize(
    ("options", "backdrop", "words"),
    [
        ({"backend": "jax", "shadows": True}, None, "renderer Jax cannot .* 'shadows'"),
        ({"backend": "jax", "antialias": 2}, None, "renderer Jax cannot .* 'antialias'"),
        ({"backend": "jax"}, WHITE, "renderer jax cannot draw a backdrop"),
        ({"antialias": 9}, None, "antialias is the number of samples .* from 1 to 8, not 9"),
        ({"antialias": 1.5}, None, "not 1.5"),
        ({"shadows": "yes"}, None, "shadows must be True or False"),
        ({}, TEXTURE, r"must be a Backdrop, such as"),
        ({}, wm.Backdrop("wood.png"), "floor must be an array of numbers"),
        ({}, wm.Backdrop(background=np.zeros((4, 4, 4))), r"background must have shape .* not \(4, 4, 4\)"),
        ({}, wm.Backdrop((255, 128, 0)), "must be uint8, or from 0 to 1, but is int64 up to 255"),
        ({}, wm.Backdrop(floor_size=0), "floor_size must be one positive number or two"),
        ({}, wm.Backdrop(floor_angle=(0, 1)), "floor_angle must be one number"),
    ],
)
def test_what_cannot_be_drawn_is_named(options, backdrop, words, world, low_camera):
    with pytest.raises((ValueError, TypeError), match=words):
        wm.renderer(world, low_camera, channels=["rgb"], **options)(alone(world, None), backdrop=backdrop)
