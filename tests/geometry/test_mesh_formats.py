"""OBJ, PLY, STL, DAE and glTF against their specifications, with files that are written here byte by byte."""

import base64
import io
import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel._app.config.schema import MeshSection
from worldmodel_renderers.shapes._base import vertex_colors

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CORNERS = np.array([(x, y, z) for x in (0, 0.1) for y in (0, 0.2) for z in (0, 0.3)])
QUADS = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
TRIANGLES = [half for a, b, c, d in QUADS for half in ((a, b, c), (a, c, d))]
MIXED = [QUADS[0], *TRIANGLES[2:6], *QUADS[3:]]
RED, GREEN, BLUE, YELLOW = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0)
Image.fromarray(np.uint8([[RED, GREEN], [BLUE, YELLOW]]).repeat(4, 0).repeat(4, 1)).save(
    PNG := io.BytesIO(), "png"
)


@pytest.fixture
def load(tmp_path):
    (tmp_path / "four colours.png").write_bytes(PNG.getvalue())

    def load(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return wm.Body.mesh("thing", tmp_path / name)

    return load


def obj(vertices=CORNERS, faces=MIXED, first=1, corner="{}"):
    lines = [f"v {x} {y} {z}" for x, y, z in vertices]
    return "\n".join(
        [*lines, *("f " + " ".join(corner.format(i + first) for i in face) for face in faces), ""]
    )


def ply(vertices=CORNERS, faces=MIXED, encoding="binary_little_endian", comment="", **face_values):
    """`face_values` has a byte, or a list of floats, for each face."""
    kinds = {name: "list uchar float" if np.ndim(rows[0]) else "uchar" for name, rows in face_values.items()}
    header = [f"ply\nformat {encoding} 1.0\ncomment {comment}\nelement vertex {len(vertices)}"]
    header += [*(f"property double {axis}" for axis in "xyz"), f"element face {len(faces)}"]
    header += [
        "property list uchar int vertex_indices",
        *(f"property {kinds[name]} {name}" for name in kinds),
    ]
    rows = [("3d", [*vertex]) for vertex in vertices]
    for face, *values in zip(faces, *face_values.values(), strict=True):
        code, row = f"B{len(face)}i", [len(face), *face]
        for value in values:
            code += f"B{len(value)}f" if np.ndim(value) else "B"
            row += [len(value), *value] if np.ndim(value) else [value]
        rows.append((code, row))
    order = "<" if "little" in encoding else ">"
    body = b"".join(struct.pack(order + code, *row) for code, row in rows)
    if encoding == "ascii":
        body = "".join(" ".join(map(str, row)) + "\n" for _, row in rows).encode()
    return "\n".join([*header, "end_header\n"]).encode("cp1252") + body


STL, TEXT_STL = (trimesh.Trimesh(CORNERS, TRIANGLES).export(file_type=kind) for kind in ("stl", "stl_ascii"))
BOXES = {
    "tabs.obj": obj().replace(" ", "\t"),
    "indented.obj": "  " + obj().replace("\n", "\n  "),
    "comments.obj": obj().replace("\n", " # f 1 2 3\n"),
    "continued.obj": obj().replace("f ", "f \\\r\n"),
    "old_mac.obj": obj().replace("\n", "\r"),
    "normals_and_lines.obj": "vn 0 0 1\n" + obj(corner="{}//1") + "l 1 2\np 3\ns off\n",
    "utf16.obj": obj().encode("utf-16"),
    "mixed.ply": ply(),
    "big_endian.ply": ply(encoding="binary_big_endian"),
    "cp1252_comment.ply": ply(comment="Müller, end_header"),
    "final_newline.ply": ply() + b"\r\n",
    "crlf.ply": ply(encoding="ascii").replace(b"\n", b"\r\n"),
    "extra_numbers.ply": ply(encoding="ascii").replace(b" 3\n", b" 3 9 1\n"),
    "utf16.ply": ply(encoding="ascii").decode().encode("utf-16"),
    "padded.stl": STL + bytes(200),
    "binary_named_solid.stl": b"solid" + STL[5:] + b"\n",
    "upper_case.stl": TEXT_STL.upper().encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", BOXES)
def test_one_box_as_tools_and_people_save_it(load, name):
    body = load(name, BOXES[name])
    assert (len(body.shape.faces), body.volume) == (12, pytest.approx(0.006))
    assert body.center_of_mass == pytest.approx((0.05, 0.1, 0.15))


DAMAGED = {
    "short.ply": (ply()[:-5], "does not hold the 8 face rows"),
    "short_text.ply": (ply(encoding="ascii")[:-10], "does not hold the 8 face rows"),
    "long.ply": (ply().replace(b"face 8", b"face 7"), "more data than its header"),
    "type.ply": (ply().replace(b"double x", b"real x"), "line 5 is malformed: property real x"),
    "short.stl": (STL[:-5], "incomplete"),
    "second_solid_cut.stl": (TEXT_STL + "\n" + TEXT_STL[:500], "incomplete"),
    "commas.obj": (obj().replace(".", ","), "line 1 is malformed: v 0,0"),
    "from_zero.obj": (obj(first=0), "index -1, but there are 8 vertices"),
    "nurbs.obj": (obj() + "surf 0 1 0 1 1 2 3 4", "line 17 has a free-form surface"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_file_that_cannot_be_read_whole_is_refused(load, name):
    with pytest.raises(ValueError, match=f"{name}.*{DAMAGED[name][1]}"):
        load(name, DAMAGED[name][0])


def test_negative_obj_indices_count_back_from_the_face_that_has_them(load):
    body = load("two.obj", "o a\n" + obj(first=-8) + "o b\n" + obj(CORNERS / 2 + (0.2, 0, 0), first=-8))
    assert body.volume == pytest.approx(0.006 * 9 / 8)


@pytest.mark.parametrize("write", [obj, ply])
def test_concave_faces_are_covered_once_and_leave_no_cracks(load, write):
    rng = np.random.default_rng(0)
    outlines = [[(0, 0), (2, 1), (4, 0), (2, 3)]]
    for heights in rng.integers(1, 4, (20, 5)):  # histograms, which have repeated corners and corners in line
        tops = [(x + side, height) for x, height in enumerate(heights) for side in (0, 1)]
        outlines.append([*((x, 0) for x in range(6)), *tops[::-1]])
    for trial, outline in enumerate(outlines):
        x, y = np.roll(outline, trial, axis=0).T / 10
        count, area = len(x), (x @ np.roll(y, -1) - y @ np.roll(x, -1)) / 2
        vertices = np.array([(*point, z) for z in (0, 0.1) for point in zip(x, y, strict=True)])
        sides = [(i, (i + 1) % count, (i + 1) % count + count, i + count) for i in range(count)]
        turn = Rotation.random(rng=rng) if trial % 2 else Rotation.identity()
        content = write(turn.apply(vertices), [range(count)[::-1], range(count, 2 * count), *sides])
        mesh = load(f"prism.{write.__name__}", content).shape
        walls = 0.1 * np.hypot(x - np.roll(x, 1), y - np.roll(y, 1)).sum()
        assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(2 * area + walls, rel=1e-5)


def face_colors(body):
    """From 0 to 255, for faces that have one colour each."""
    colors = np.round(255 * vertex_colors(body.shape))[body.shape.faces]
    assert (colors == colors[:, :1]).all()
    return [tuple(color) for color in colors[:, 0]]


@pytest.mark.parametrize(
    ("material", "color"),
    [
        ("map_Kd four colours.png", BLUE),
        ("Kd 0.2\nmap_Kd -bm 0.5 -blendu off four colours.png # a comment", (0, 0, 51)),
        ("map_Kd -o 0.5 0 0 four colours.png", YELLOW),
        ("map_Kd -s 1 3 four colours.png", RED),
        ("map_Kd -clamp on -o 1 1 four colours.png", GREEN),
    ],
)
def test_obj_materials(load, tmp_path, material, color):
    (tmp_path / "a.mtl").write_text("newmtl Material #1\nKd 0 1 1\n")
    (tmp_path / "b c.mtl").write_text(f"newmtl Material #2\n{material}\n")
    first = "mtllib a.mtl b c.mtl\nusemtl Material #1\n" + obj()
    second = "usemtl Material #2\nvt 0.25 0.25\n" + obj(CORNERS + 0.4, first=-8, corner="{}/-1")
    assert face_colors(load("a.obj", first + second)) == [(0, 255, 255)] * 12 + [color] * 12


@pytest.mark.parametrize("encoding", ["ascii", "binary_little_endian"])
def test_ply_colours_and_texture_coordinates_by_face(load, encoding):
    red, green, blue = np.transpose([RED, BLUE] * 3)
    painted = load("a.ply", ply(faces=QUADS, encoding=encoding, red=red, green=green, blue=blue))
    assert face_colors(painted) == [RED, RED, BLUE, BLUE] * 3
    texcoord = [(0.75, 0.75) * 4, (0.75, 0.25) * 4] * 3
    content = ply(faces=QUADS, encoding=encoding, comment="TextureFile four colours.png", texcoord=texcoord)
    assert face_colors(load("a.ply", content)) == [GREEN, GREEN, YELLOW, YELLOW] * 3


def gltf(material=None, sampler=(), node=(), primitive=(), top=(), **attributes):
    """The box, with one value of each attribute at every vertex."""
    attributes = {"TEXCOORD_0": np.float32([0.25, 0.25])} | attributes
    arrays = {name: np.tile(value, (8, 1)) for name, value in attributes.items()}
    arrays |= {"POSITION": np.float32(CORNERS), "indices": np.uint16(TRIANGLES).reshape(-1, 1)}
    accessors = [
        {
            "bufferView": index,
            "componentType": {"uint8": 5121, "uint16": 5123, "float32": 5126}[array.dtype.name],
            "normalized": array.dtype.kind == "u" and name != "indices",
            "type": "SCALAR" if name == "indices" else f"VEC{array.shape[1]}",
            "count": len(array),
        }
        for index, (name, array) in enumerate(arrays.items())
    ]
    indices = {name: index for index, name in enumerate(arrays)}
    used = {"indices": indices.pop("indices"), "attributes": indices} | ({"material": 0} if material else {})
    uris = ["data:application/octet-stream;base64," + base64.b64encode(a).decode() for a in arrays.values()]
    document = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, **dict(node)}],
        "meshes": [{"primitives": [used | dict(primitive)]}],
        "materials": [{"pbrMetallicRoughness": material or {}}],
        "textures": [{"source": 0, "sampler": 0}],
        "samplers": [dict(sampler)],
        "images": [{"uri": "four%20colours.png"}],
        "accessors": accessors,
        "bufferViews": [{"buffer": i, "byteLength": a.nbytes} for i, a in enumerate(arrays.values())],
        "buffers": [
            {"uri": uri, "byteLength": a.nbytes} for uri, a in zip(uris, arrays.values(), strict=True)
        ],
    }
    return json.dumps(document | dict(top))


def textured(texCoord=0, **transform):
    reference = {"index": 0, "texCoord": texCoord, "extensions": {"KHR_texture_transform": transform}}
    return {"baseColorTexture": reference}


HALF = 188  # half of white's light, in sRGB
GLTFS = {
    "v points down": (gltf(textured()), RED),
    "mirrored node": (gltf(textured(), node={"scale": [-1, 1, 1]}), RED),
    "node with a camera": (gltf(textured(), node={"camera": 0}), RED),
    "factor": (gltf({"baseColorFactor": [0.5, 0, 1, 1]}), (HALF, 0, 255)),
    "float colours": (gltf(COLOR_0=np.float32([0.5, 0, 1])), (HALF, 0, 255)),
    "16-bit colours": (gltf(COLOR_0=np.uint16([32768, 0, 65535, 65535])), (HALF, 0, 255)),
    "factor times colours": (
        gltf({"baseColorFactor": [0.5, 1, 1, 1]}, COLOR_0=np.uint8([*YELLOW, 255])),
        (HALF, 255, 0),
    ),
    "texture times colours": (gltf(textured(), COLOR_0=np.float32([0.5, 1, 1])), (HALF, 0, 0)),
    "second coordinates": (gltf(textured(1), TEXCOORD_1=np.uint16([49152, 49152])), YELLOW),
    "offset": (gltf(textured(offset=[0.5, 0])), GREEN),
    # The extension's own example, which takes the unit square to the lower left quarter.
    "rotation": (gltf(textured(offset=[0, 1], rotation=np.pi / 2, scale=[0.5, 0.5])), BLUE),
    "repeat": (gltf(textured(offset=[1, -0.5])), BLUE),
    "clamp": (gltf(textured(offset=[1, -0.5]), {"wrapS": 33071, "wrapT": 33071}), GREEN),
    "mirror u": (gltf(textured(offset=[1, -0.5]), {"wrapS": 33648}), YELLOW),
    "mirror v": (gltf(textured(offset=[1, -0.5]), {"wrapT": 33648}), RED),
}


@pytest.mark.parametrize("name", GLTFS)
def test_gltf_base_colour(load, name):
    content, color = GLTFS[name]
    body = load("a.gltf", content)
    assert (set(face_colors(body)), body.volume) == ({color}, pytest.approx(0.006))


def test_a_gltf_image_that_cannot_be_decoded_is_warned_of(load):
    with pytest.warns(UserWarning, match="'texture 0' is missing or unreadable"):
        load("a.gltf", gltf(textured(), top={"images": [{"uri": "data:image/png;base64,AAAA"}]}))


def test_gltf_has_y_up_unless_told_otherwise(load, tmp_path):
    assert load("a.gltf", gltf()).center_of_mass == pytest.approx((0.05, -0.15, 0.1))
    assert MeshSection(shape="mesh", path=tmp_path / "a.gltf").up == "y"
    assert wm.Body.mesh("a", tmp_path / "a.gltf", up="z").center_of_mass == pytest.approx((0.05, 0.1, 0.15))


def test_gltf_that_would_be_misread_is_refused(load):
    with pytest.raises(ValueError, match="uses KHR_draco_mesh_compression, which is not supported"):
        load("a.gltf", gltf(top={"extensionsRequired": ["KHR_draco_mesh_compression"]}))
    with pytest.raises(ValueError, match="uses a triangle fan"):
        load("a.gltf", gltf(primitive={"mode": 6}))
    with pytest.raises(ValueError, match="uses a sparse accessor"):
        load("a.gltf", gltf().replace('"count": 8', '"count": 8, "sparse": {}'))


@pytest.mark.parametrize(("up", "center"), [("Z_UP", (1.05, 0.1, 0.15)), ("Y_UP", (1.05, -0.15, 0.1))])
def test_dae_has_a_unit_an_up_axis_node_transforms_and_materials(load, up, center):
    def numbers(values):
        return " ".join(map(str, np.ravel(values)))

    text = f"""<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
    <asset><unit meter="0.01"/><up_axis>{up}</up_axis></asset>
    <library_effects><effect id="e"><profile_COMMON><technique sid="t"><lambert>
      <diffuse><color>0 1 0 1</color></diffuse></lambert></technique></profile_COMMON></effect></library_effects>
    <library_materials><material id="m"><instance_effect url="#e"/></material></library_materials>
    <library_geometries><geometry id="g"><mesh>
      <source id="s"><float_array id="a" count="24">{numbers(100 * CORNERS)}</float_array><technique_common>
        <accessor source="#a" count="8" stride="3"><param name="X"/><param name="Y"/><param name="Z"/></accessor>
      </technique_common></source>
      <vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
      <polylist count="6" material="paint"><input semantic="VERTEX" source="#v" offset="0"/>
        <vcount>4 4 4 4 4 4</vcount><p>{numbers(QUADS)}</p></polylist>
    </mesh></geometry></library_geometries>
    <library_visual_scenes><visual_scene id="all"><node id="n"><translate>100 0 0</translate>
      <instance_geometry url="#g"><bind_material><technique_common><instance_material symbol="paint" target="#m"/>
      </technique_common></bind_material></instance_geometry></node></visual_scene></library_visual_scenes>
    <scene><instance_visual_scene url="#all"/></scene></COLLADA>"""
    with pytest.warns(UserWarning, match="center=True"):
        body = load("a.dae", text)
    assert (body.center_of_mass, body.volume) == (pytest.approx(center), pytest.approx(0.006))
    assert (body.shape.colors == (0, 1, 0)).all()
