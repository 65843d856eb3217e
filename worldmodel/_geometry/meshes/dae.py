"""Reads COLLADA, the format of most visual meshes in URDF models."""

import io
import re
from typing import Any

import numpy as np

from .parts import Part, SideFiles

MATERIAL_BINDING = re.compile(
    rb'(?s)<instance_material\b[^>]*target="#([^"]*)"[^>]*?(?:/>|>.*?</instance_material>)'
)


def read_dae(content: bytes, side_files: SideFiles) -> list[Part]:
    """The triangles and polygons of the file's scene, in metres, with their diffuse colours and textures."""
    import collada

    minor = [collada.common.DaeUnsupportedError, collada.common.DaeBrokenRefError]
    document = collada.Collada(io.BytesIO(content), ignore=minor)
    if document.errors:  # pycollada drops a whole node if one of its materials is broken

        def if_sound(binding: re.Match[bytes]) -> bytes:
            return binding[0] if binding[1].decode() in document.materials else b""

        document = collada.Collada(io.BytesIO(MATERIAL_BINDING.sub(if_sound, content)), ignore=minor)
    if document.scene is None:
        raise ValueError("it has no scene")
    parts, unit = [], document.assetInfo.unitmeter or 1.0
    for geometry in document.scene.objects("geometry"):
        winding = -1 if np.linalg.det(geometry.matrix[:3, :3]) < 0 else 1
        for primitive in geometry.primitives():
            if isinstance(primitive, collada.polylist.BoundPolylist) and len(primitive):
                primitive = primitive.triangleset()
            if isinstance(primitive, collada.triangleset.BoundTriangleSet) and len(primitive):
                part = _part(primitive, side_files)
                parts.append(part._replace(vertices=unit * part.vertices, faces=part.faces[:, ::winding]))
    return parts


def _part(triangles: Any, side_files: SideFiles) -> Part:
    diffuse = triangles.material and triangles.material.effect.diffuse
    tint = np.array(diffuse[:3]) if isinstance(diffuse, tuple) else None
    texture = None
    if hasattr(diffuse, "sampler") and triangles.texcoordset:
        texture = side_files.image(diffuse.sampler.surface.image.path)
    # A corner has an index of its own for each kind of value. Materials can share one list of positions.
    indices = [triangles.vertex_index, *([] if texture is None else triangles.texcoord_indexset[:1])]
    corners = np.column_stack([index.ravel() for index in indices]).astype(np.int64)
    _, first, faces = np.unique(corners[:, 0] << 32 | corners[:, -1], return_index=True, return_inverse=True)
    uv = None if texture is None else triangles.texcoordset[0][corners[first, 1]]
    return Part(
        triangles.vertex[corners[first, 0]].astype(float), faces.reshape(-1, 3), None, uv, texture, tint
    )
