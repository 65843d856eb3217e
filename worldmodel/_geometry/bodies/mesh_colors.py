"""Merge the colours and textures of a file's parts into those of one mesh."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
import trimesh
from numpy.typing import NDArray
from PIL import Image

ATLAS_SIDE = 2048
PLAIN = (0.7, 0.7, 0.7)


class Colors(NamedTuple):
    """The fields of `Mesh` with these names."""

    colors: NDArray[np.float32] | None = None
    uv: NDArray[np.float32] | None = None
    texture: NDArray[np.uint8] | None = None


def merged_colors(parts: Sequence[trimesh.Trimesh], used: NDArray[np.integer]) -> Colors:
    """Colours for the vertices `used`, which index all the parts' vertices laid end to end."""
    looks = [_colors_of(part) for part in parts]
    if all(look.colors is None and look.uv is None for look in looks):
        return Colors()
    looks = [
        Colors(_uniform(PLAIN, part)) if look.colors is None and look.uv is None else look
        for look, part in zip(looks, parts, strict=True)
    ]
    if all(look.uv is None for look in looks):
        return Colors(np.concatenate([look.colors for look in looks if look.colors is not None])[used])
    _, uv, texture = looks[0] if len(looks) == 1 else _atlas(looks)
    assert uv is not None
    return Colors(None, uv[used], texture)


def _colors_of(part: trimesh.Trimesh) -> Colors:
    visual = part.visual
    if isinstance(visual, trimesh.visual.ColorVisuals):
        return Colors(_unit(visual.vertex_colors)) if visual.defined else Colors()
    if not isinstance(visual, trimesh.visual.TextureVisuals):
        return Colors()

    material = visual.material
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        image, tint = material.baseColorTexture, material.baseColorFactor
    else:
        image, tint = getattr(material, "image", None), getattr(material, "diffuse", None)
        # trimesh fills gaps with a dark grey: as a tint, and as a tiny image that came from no file.
        if np.array_equal(np.asarray(tint), trimesh.visual.DEFAULT_COLOR):
            tint = None
            if image is not None and image.size == (2, 2) and image.format is None:
                image = None
    factor = np.ones(3, np.float32) if tint is None else _unit(tint)
    if image is not None and visual.uv is not None and len(visual.uv) == len(part.vertices):
        texture = (np.asarray(image.convert("RGB")) * factor).round().astype(np.uint8)
        return Colors(None, np.nan_to_num(np.asarray(visual.uv, np.float32)[:, :2]), texture)
    if "color" in visual.vertex_attributes:
        return Colors(_unit(trimesh.visual.to_rgba(visual.vertex_attributes["color"])) * factor)
    return Colors() if (factor == 1).all() else Colors(_uniform(tuple(factor), part))


def _atlas(looks: Sequence[Colors]) -> Colors:
    """One texture with a square cell for each part. A part without a texture gets its mean colour."""
    columns = ceil(sqrt(len(looks)))
    side = max(4, ATLAS_SIDE // columns)
    atlas = np.zeros((columns * side, columns * side, 3), np.uint8)
    coordinates = []
    for index, look in enumerate(looks):
        row, column = divmod(index, columns)
        cell, uv = _cell(look, side - 2)
        # A border of one texel keeps the next cell from bleeding in. Rows count up from the bottom, like v.
        place = atlas[::-1][row * side : (row + 1) * side, column * side : (column + 1) * side]
        place[:] = np.pad(cell[::-1], ((1, 1), (1, 1), (0, 0)), mode="edge")
        coordinates.append((uv * (side - 2) + 1 + np.array([column, row]) * side) / len(atlas))
    return Colors(None, np.concatenate(coordinates).astype(np.float32), atlas)


def _cell(look: Colors, side: int) -> tuple[NDArray[np.uint8], NDArray[np.floating]]:
    """A square image and coordinates within it. A texture that repeats is written out that many times."""
    if look.uv is None or look.texture is None:
        assert look.colors is not None
        color = np.round(255 * look.colors.mean(axis=0))
        return np.full((side, side, 3), color, np.uint8), np.full((len(look.colors), 2), 0.5)
    low = np.floor(look.uv.min(axis=0))
    repeats = np.maximum(np.ceil(look.uv.max(axis=0)) - low, 1)
    across, down = np.minimum(repeats, side).astype(int).tolist()
    tile = Image.fromarray(look.texture).resize((ceil(side / across), ceil(side / down)))
    cell = Image.fromarray(np.tile(np.asarray(tile), (down, across, 1))).resize((side, side))
    return np.asarray(cell), (look.uv - low) / repeats


def _unit(rgba: NDArray[np.uint8]) -> NDArray[np.float32]:
    return (np.asarray(rgba)[..., :3] / 255).astype(np.float32)


def _uniform(color: tuple[float, ...], part: trimesh.Trimesh) -> NDArray[np.float32]:
    return np.full((len(part.vertices), 3), color, np.float32)
