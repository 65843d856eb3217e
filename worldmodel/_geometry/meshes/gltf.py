"""glTF 2.0 and GLB. trimesh decodes the buffers, images and node transforms, and the base colour is applied here.

By the specification (section 3.9.2), that colour is a product in linear light, of which only the texture is stored
in sRGB:

    baseColorFactor × COLOR_0 × linear(baseColorTexture)

A `Mesh` holds sRGB colours, so they are converted.
"""

import functools
import io
import json
import struct
from typing import Any

import numpy as np
import trimesh

from ..._runtime.files import decode
from .parts import Part, SideFiles, wrapped

Json = dict[str, Any]

TRIANGLE_FAN, CLAMP_TO_EDGE, MIRRORED_REPEAT = 6, 33071, 33648
SUPPORTED_EXTENSIONS = (
    "KHR_materials_",
    "KHR_lights_",
    "KHR_mesh_quantization",
    "KHR_texture_",
    "EXT_texture_",
)


def read_gltf(content: bytes, side_files: SideFiles) -> list[Part]:
    """A part for each primitive of each node that has a mesh."""
    document, chunks = _unpack(content)
    primitives = [primitive for mesh in document.get("meshes", ()) for primitive in mesh["primitives"]]
    _check_supported(document, primitives)
    materials = [_base_color(document, primitive) for primitive in primitives]

    # trimesh leaves custom attributes as they are, and a material's name tells which primitive a geometry is.
    document["materials"] = []
    for index, (primitive, (_, reference)) in enumerate(zip(primitives, materials, strict=True)):
        attributes = primitive["attributes"]
        primitive["attributes"] = {f"_{name}": accessor for name, accessor in attributes.items()}
        primitive["attributes"]["POSITION"], primitive["material"] = attributes["POSITION"], index
        document["materials"].append(
            {"name": str(index)} | ({"baseColorTexture": reference} if reference else {})
        )
    for node in document.get("nodes", ()):
        node.pop("camera", None)  # trimesh would drop the node's mesh and its transform
    text = json.dumps(document).encode()
    if chunks is not None:
        text = (
            struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text) + len(chunks), len(text), b"JSON")
            + text
            + chunks
        )
    kind = "gltf" if chunks is None else "glb"
    scene = trimesh.load_scene(io.BytesIO(text), kind, resolver=side_files, process=False)

    @functools.cache
    def unplaced(name: str) -> Part:
        geometry = scene.geometry[name]
        index = int(geometry.visual.material.name)
        factor, reference = materials[index]
        if reference and geometry.visual.material.baseColorTexture is None and not side_files.missing:
            side_files.missing.append(f"texture {reference['index']}")
        return _part(document, primitives[index], geometry, factor, reference)

    parts = []
    for matrix, name in map(scene.graph.get, scene.graph.nodes_geometry):
        if isinstance(scene.geometry[name], trimesh.Trimesh):
            part = unplaced(name)
            faces = part.faces[:, ::-1] if np.linalg.det(matrix) < 0 else part.faces
            parts.append(
                part._replace(vertices=part.vertices @ matrix[:3, :3].T + matrix[:3, 3], faces=faces)
            )
    return parts


def _unpack(content: bytes) -> tuple[Json, bytes | None]:
    """The JSON document, and for a GLB the chunks that follow it."""
    if not content.startswith(b"glTF"):
        return json.loads(decode(content)), None
    version, _, length = struct.unpack_from("<III", content, 4)
    if version != 2:
        raise ValueError(f"it is version {version} of glTF, and only version 2 is supported")
    return json.loads(content[20 : 20 + length]), content[20 + length :]


def _check_supported(document: Json, primitives: list[Json]) -> None:
    """Refuse what trimesh would silently leave out or read as zeros."""
    required = document.get("extensionsRequired", ())
    found = [name for name in required if not name.startswith(SUPPORTED_EXTENSIONS)]
    found += {"EXT_mesh_gpu_instancing"} & set(document.get("extensionsUsed", ()))
    for primitive in primitives:
        if any("sparse" in document["accessors"][index] for index in primitive["attributes"].values()):
            found.append("a sparse accessor")
        if primitive.get("mode") == TRIANGLE_FAN:
            found.append("a triangle fan")
    if found:
        raise ValueError(
            f"it uses {found[0]}, which is not supported: export it as plain, uncompressed triangles"
        )


def _base_color(document: Json, primitive: Json) -> tuple[np.ndarray | None, Json]:
    """The factor, or `None` without a material, and the reference to the texture, which may be empty."""
    if "material" not in primitive:
        return None, {}
    material = document["materials"][primitive["material"]]
    values, prefix = material.get("pbrMetallicRoughness", {}), "baseColor"
    if older := material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness"):
        values, prefix = older, "diffuse"
    return np.array(values.get(f"{prefix}Factor", (1, 1, 1))[:3], float), values.get(f"{prefix}Texture", {})


def _part(document: Json, primitive: Json, geometry: Any, factor: np.ndarray | None, reference: Json) -> Part:
    def attribute(name: str) -> Any:
        values = geometry.vertex_attributes.get(f"_{name}")
        if values is None:
            return None
        if document["accessors"][primitive["attributes"][f"_{name}"]].get("normalized"):
            return np.maximum(values / np.iinfo(values.dtype).max, -1)
        return values.astype(float)

    part, colors = Part(attribute("POSITION"), geometry.faces), attribute("COLOR_0")
    transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
    uv = attribute(f"TEXCOORD_{transform.get('texCoord', reference.get('texCoord', 0))}")
    image = geometry.visual.material.baseColorTexture
    if colors is None and factor is None:
        return part
    linear = (np.ones(3) if factor is None else factor) * (1 if colors is None else colors[:, :3])
    if image is None or uv is None:
        return part._replace(tint=_srgb(linear)) if colors is None else part._replace(colors=_srgb(linear))

    # A uniform colour is multiplied into the texture exactly. Renderers multiply one that varies in sRGB,
    # which is the same as far as sRGB is a power law.
    linear = np.atleast_2d(linear)
    if np.ptp(linear, axis=0).any():
        part, linear = part._replace(colors=_srgb(linear)), np.ones((1, 3))
    table = np.round(255 * _srgb(_linear(np.arange(256)[:, None] / 255) * linear[0])).astype(np.uint8)
    texture = table[np.asarray(image.convert("RGB")), np.arange(3)]

    cos, sin = np.cos(angle := transform.get("rotation", 0)), np.sin(angle)
    u, v = (uv * transform.get("scale", 1) @ [(cos, -sin), (sin, cos)] + transform.get("offset", 0)).T
    part = part._replace(
        uv=np.nan_to_num(np.column_stack([u, 1 - v])), texture=texture
    )  # glTF's v points down
    index = document["textures"][reference["index"]].get("sampler")
    sampler = {} if index is None else document["samplers"][index]
    for axis, mode in enumerate((sampler.get("wrapS"), sampler.get("wrapT"))):
        if mode in (CLAMP_TO_EDGE, MIRRORED_REPEAT):
            part = wrapped(part, axis, mirrored=mode == MIRRORED_REPEAT)
    return part


def _srgb(linear: np.ndarray) -> np.ndarray:
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, 12.92 * linear, 1 + 1.055 * (linear ** (1 / 2.4) - 1))


def _linear(srgb: np.ndarray) -> np.ndarray:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
