"""Meshes of any format: their mass properties, frames, faults, side files and hulls."""

import warnings

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial import ConvexHull

import worldmodel as wm

CUBE = trimesh.creation.box((1, 1, 1))
TEXTURED_QUAD = (
    "mtllib {mtl}\nusemtl m\nv 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\n"
    "vt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nf 1/1 2/2 3/3 4/4\n"
)


def load(path, **options):
    """The body, and all that the user was told."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        body = wm.Body.mesh("thing", path, **options)
    return body, " ".join(str(warning.message) for warning in caught)


def saved(mesh, folder, name="thing.obj"):
    mesh.export(folder / name)
    return folder / name


def inertia_tensor(body):
    axes = wm.pose.rotation_matrix(np.array(body.principal_axes))
    return axes @ np.diag(wm.World([body]).scene(wm.pose.make()[None]).inertia[0]) @ axes.T


@pytest.mark.parametrize("name", ["a.obj", "a.ply", "a.STL", "a.glb", "a.gltf", "tasse à café.obj"])
def test_a_turned_off_centre_box_in_any_format_has_the_boxs_mass_properties(tmp_path, name):
    placement = trimesh.transformations.rotation_matrix(0.7, (1, 2, 3))
    placement[:3, 3] = (100, 0, 50)
    box = trimesh.creation.box((200, 400, 600), placement)
    body, told = load(
        saved(trimesh.Scene(box) if name.endswith("gltf") else box, tmp_path, name), scale=0.001, up="z"
    )
    assert told == ""
    assert body.volume == pytest.approx(0.048, rel=1e-5)
    np.testing.assert_allclose(body.center_of_mass, (0.1, 0, 0.05), atol=1e-6)
    turn = placement[:3, :3]
    np.testing.assert_allclose(inertia_tensor(body), turn @ np.diag([2.08, 1.6, 0.8]) @ turn.T, atol=1e-4)


def test_instances_in_a_scene_file_are_placed(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(
        CUBE, geom_name="cube", transform=trimesh.transformations.translation_matrix((-1, 0, 0))
    )
    mirrored = trimesh.transformations.translation_matrix((1, 0, 0)) @ np.diag([-1, 1, 1, 1])
    scene.graph.update("again", matrix=mirrored, geometry="cube")
    body, told = load(saved(scene, tmp_path, "two.glb"))
    assert (body.shape.vertices[:, 0].min(), body.shape.vertices[:, 0].max()) == (-1.5, 1.5)
    assert (len(body.shape.faces), body.volume, told) == (24, pytest.approx(2), "")


def test_y_up_and_centring(tmp_path):
    path = saved(trimesh.creation.box(bounds=[(10, 0, 0), (11, 3, 2)]), tmp_path)
    body, told = load(path, up="y")
    np.testing.assert_allclose(body.center_of_mass, (10.5, -1, 1.5), atol=1e-6)
    assert "center=True" in told
    body, told = load(path, center=True)
    assert (body.center_of_mass, told) == (pytest.approx((0, 0, 0), abs=1e-6), "")


def flipped(mesh, which):
    faces = mesh.faces.copy()
    faces[which] = faces[which, ::-1]
    return trimesh.Trimesh(mesh.vertices, faces, process=False)


HOLLOW = trimesh.util.concatenate([CUBE, flipped(trimesh.creation.box((0.5, 0.5, 0.5)), slice(None))])
PAIR = trimesh.util.concatenate([CUBE, CUBE.copy().apply_translation((2, 0, 0))])


@pytest.mark.parametrize(
    ("mesh", "volume", "remark"),
    [
        (trimesh.Trimesh(CUBE.vertices, CUBE.faces[2:]), 1, "open"),
        (flipped(CUBE, slice(None)), 1, "inside out"),
        (flipped(CUBE, [0, 5, 7]), 1, "inside out"),
        (flipped(PAIR, slice(12, None)), 2, "inside out"),
        (flipped(HOLLOW, slice(None)), 0.875, "inside out"),
        (HOLLOW, 0.875, ""),
        (trimesh.Trimesh([(0, 0, 0), (1, 0, 0), (0, 1, 0)], [(0, 1, 2), (2, 1, 0)]), 0.0014, "open"),
        (trimesh.creation.box((300, 100, 100)), 3e6, "300 m across. If the file is in millimetres"),
    ],
)
def test_faulty_meshes_load_with_a_stated_fallback(tmp_path, mesh, volume, remark):
    body, told = load(saved(mesh, tmp_path))
    assert body.volume == pytest.approx(volume, rel=0.02)
    assert remark in told
    assert bool(told) == bool(remark)
    assert (np.linalg.eigvalsh(inertia_tensor(body)) > 0).all()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("reference", ["skin.png", r"C:\Users\é\SKIN.PNG", r".\skin.png"])
def test_textures_are_found_as_windows_names_them(tmp_path, encoding, reference):
    Image.new("RGB", (4, 4), (200, 10, 20)).save(tmp_path / "skin.png")
    (tmp_path / "a.mtl").write_text(f"newmtl m\r\nmap_Kd {reference}\r\n# é\r\n", encoding)
    (tmp_path / "a.obj").write_text(TEXTURED_QUAD.format(mtl="a.mtl") + "# é\n", encoding, newline="\r\n")
    body, told = load(tmp_path / "a.obj")
    assert (body.shape.texture == (200, 10, 20)).all()
    assert "missing" not in told


def test_a_missing_texture_or_material_leaves_a_plain_colour(tmp_path):
    (tmp_path / "a.obj").write_text(TEXTURED_QUAD.format(mtl="a.mtl"))
    body, told = load(tmp_path / "a.obj")
    assert "'a.mtl' is missing" in told
    assert body.shape.texture is body.shape.colors is None
    (tmp_path / "a.mtl").write_text("newmtl m\nKd 0 1 0\nmap_Kd gone.png\n")
    body, told = load(tmp_path / "a.obj")
    assert "'gone.png' is missing" in told
    assert (body.shape.colors == (0, 1, 0)).all()


def test_each_part_keeps_its_look_in_the_merged_texture(tmp_path):
    image = np.zeros((8, 8, 3), np.uint8)
    image[:4], image[4:] = (255, 0, 0), (0, 255, 0)
    uv = np.where(
        CUBE.vertices[:, 2:] > 0, (0.5, 1.75), (0.5, 0.25)
    )  # red on top, in the texture's next repeat
    painted, blue = CUBE.copy(), CUBE.copy().apply_translation((2, 0, 0))
    painted.visual = trimesh.visual.TextureVisuals(
        uv, trimesh.visual.material.PBRMaterial(baseColorTexture=Image.fromarray(image))
    )
    blue.visual.vertex_colors = (0, 0, 255, 255)
    mesh = load(saved(trimesh.Scene([painted, blue]), tmp_path, "parts.glb"), up="z")[0].shape
    column, row = (mesh.uv * len(mesh.texture)).astype(int).T
    x, _, z = mesh.vertices.T
    shown = mesh.texture[::-1][row, column] * mesh.colors
    np.testing.assert_array_equal(shown, 255 * np.eye(3)[np.where(x > 1, 2, z < 0)])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.obj", "", "holds 0 triangles"),
        ("a.obj", "v 0 0 0\nv 1 0 0\nv 0 1 nan\nf 1 2 3\n", "not finite"),
        ("a.obj", "v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n", "no size"),
        ("a.ply", "hello", "cannot be read as PLY"),
        ("a.glb", "glTF", "cannot be read as GLB"),
        ("a.stl", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("a.fbx", "", "use obj, ply, stl, glb, gltf"),
    ],
)
def test_an_unusable_file_is_named_with_its_fault(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        wm.Body.mesh("thing", tmp_path / name)


def test_every_sample_mesh_loads_with_a_close_hull(data):
    paths = [path for path in (data / "meshes").iterdir() if path.suffix.lower() not in (".mtl", ".jpg")]
    assert len(paths) == 6
    for path in [*paths, data / "lmo/models/obj_000005.ply"]:
        body, told = load(path, up="z", concave=False)
        vertices, (hull,) = body.shape.vertices, body._colliders
        np.testing.assert_allclose(np.ptp(vertices, axis=0), trimesh.load_scene(path).extents, rtol=1e-5)
        planes = ConvexHull(hull.vertices).equations
        assert (vertices @ planes[:, :3].T + planes[:, 3]).max() < 0.015 * np.ptp(vertices, axis=0).max()
        assert 0 < body.volume <= ConvexHull(vertices).volume * 1.0001
        assert ("missing" in told) == (path.name == "fuze_ascii.ply")
        assert (body.shape.texture is not None) == (path.suffix in (".obj", ".glb"))


def test_a_ball_drops_into_a_concave_bowl_whose_parts_are_cached(tmp_path, monkeypatch):
    outline = [(0, 0), (0.3, 0), (0.3, 0.2), (0.25, 0.2), (0.25, 0.05), (0, 0.05)]
    path = saved(trimesh.creation.revolve(outline, sections=6), tmp_path)
    bowl = wm.Body.mesh("bowl", path, fixed=True)
    world = wm.World([bowl, wm.Body.sphere("ball", 0.05)], dt=0.8)
    scene = world.step(world.scene(wm.pose.make(np.array([(0, 0, 0), (0, 0, 0.4)]))))
    assert scene.position[1, 2] == pytest.approx(0.1, abs=0.002)

    monkeypatch.setattr("worldmodel._geometry.bodies.decomposition.split", None)
    again = wm.Body.mesh("bowl", path)
    assert [hull.vertices.tolist() for hull in again._colliders] == [
        hull.vertices.tolist() for hull in bowl._colliders
    ]


@pytest.mark.parametrize(
    ("shape", "most_parts", "most_volume"),
    [
        (trimesh.creation.icosphere(2), 1, 1.0),
        (trimesh.creation.torus(1.0, 0.3, major_sections=24, minor_sections=8), 32, 1.1),
        (
            trimesh.creation.revolve(
                [(0, 0), (1, 0), (1, 1.5), (0.9, 1.5), (0.9, 0.1), (0, 0.1)], sections=24
            ),
            32,
            1.3,
        ),
    ],
)
def test_convex_parts_hold_the_surface_and_little_else(tmp_path, shape, most_parts, most_volume):
    hulls = [ConvexHull(hull.vertices) for hull in wm.Body.mesh("shape", saved(shape, tmp_path))._colliders]
    assert len(hulls) <= most_parts
    assert 0.85 < sum(hull.volume for hull in hulls) / shape.volume <= most_volume
    points = trimesh.sample.sample_surface(shape, 2000, seed=0)[0]
    outside = np.min(
        [(points @ hull.equations[:, :3].T + hull.equations[:, 3]).max(axis=1) for hull in hulls], axis=0
    )
    assert outside.max() < 0.015 * shape.scale
