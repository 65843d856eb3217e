"""Colour from pyrender's own forward pass: physically based shading, with four samples a pixel."""

import numpy as np

from .._formulas import FLOOR_GREY, SKY
from .._protocol import Images, Setup, View
from ..shapes import Mesh
from ..shapes._base import face_planes, tessellate
from .context import pyrender
from .geometry import floor_below_camera, floor_rings, scaled

GAMMA = 2.2
"""pyrender shades in linear light, and encodes the result with this exponent."""

OPENCV_TO_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])


class ColorPass:
    """A pyrender scene, built once in the camera's frame and posed anew for each image."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._scene = pyrender.Scene(bg_color=[*map(float, SKY), 1.0])
        # pyrender puts pixel centres at halves.
        camera = pyrender.IntrinsicsCamera(
            setup.fx, setup.fy, setup.cx + 0.5, setup.cy + 0.5, setup.near, setup.far
        )
        self._scene.add(camera, pose=OPENCV_TO_OPENGL)
        self._light = self._scene.add(pyrender.DirectionalLight(intensity=np.pi))
        self._bodies = [self._scene.add(_painted(tessellate(shape))) for shape in setup.shapes]
        self._floor = self._scene.add(_painted(floor_rings(setup)))
        self._renderer = _Renderer(setup.width, setup.height)

    def render_batch(self, views: View, out: Images) -> None:
        models, floors = scaled(views), floor_below_camera(views.world)
        for frame in range(len(models)):
            for node, *state in zip(
                self._bodies, models[frame], views.color[frame], views.present[frame], strict=True
            ):
                _place(node, *state)
            _place(self._floor, floors[frame], np.full(3, FLOOR_GREY), self._setup.floor)
            # Linear strengths under which the lit side and the shaded side come out as in the other renderers.
            ambient = np.clip(views.ambient[frame], 0, 1).astype(float)
            self._scene.ambient_light = ambient**GAMMA
            direct = (ambient + np.maximum(views.light_color[frame], 0)) ** GAMMA - ambient**GAMMA
            strongest = max(direct.max(), 1.0)
            self._light.light.color, self._light.light.intensity = direct / strongest, np.pi * strongest
            self._light.matrix = _with_z_along(views.light_direction[frame])
            out["rgb"][frame], _ = self._renderer.render(self._scene, pyrender.RenderFlags.OFFSCREEN)


class _Renderer(pyrender.Renderer):
    def __del__(self) -> None:
        """Closing the context frees everything. pyrender would delete these ids from whichever context is current."""


def _place(node: pyrender.Node, model: np.ndarray, color: np.ndarray, present: bool) -> None:
    node.mesh.is_visible = bool(present)
    node.matrix = model
    node.mesh.primitives[0].material.baseColorFactor = [*(np.clip(color, 0, 1).astype(float) ** GAMMA), 1.0]


def _with_z_along(direction: np.ndarray) -> np.ndarray:
    x = np.cross(np.eye(3)[np.argmin(abs(direction))], direction)
    x /= np.linalg.norm(x)
    pose = np.eye(4)
    pose[:3, :3] = np.column_stack([x, np.cross(direction, x), direction])
    return pose


def _painted(mesh: Mesh) -> pyrender.Mesh:
    """Both sides of every face, as pyrender would light a back face by the normal of its front."""
    corners = np.concatenate([mesh.faces, mesh.faces[:, ::-1]]).ravel()
    normals = _corner_normals(mesh)
    texture = None if mesh.texture is None else pyrender.Texture(source=mesh.texture, source_channels="RGB")
    primitive = pyrender.Primitive(
        mesh.vertices[corners],
        normals=np.concatenate([normals, -normals[:, ::-1]]).reshape(-1, 3),
        color_0=None if mesh.colors is None else mesh.colors[corners] ** GAMMA,
        texcoord_0=None if mesh.uv is None else mesh.uv[corners],
        material=pyrender.MetallicRoughnessMaterial(baseColorTexture=texture, metallicFactor=0.0),
    )
    return pyrender.Mesh([primitive])


def _corner_normals(mesh: Mesh) -> np.ndarray:
    """Smooth where a vertex's normal is within 25° of its face's, and creased elsewhere."""
    flat, smooth = face_planes(mesh)[:, None, :3], np.zeros(mesh.vertices.shape)
    np.add.at(smooth, mesh.faces, flat)
    smooth = (smooth / np.linalg.norm(smooth, axis=1, keepdims=True).clip(1e-9))[mesh.faces]
    return np.where(np.sum(flat * smooth, axis=-1, keepdims=True) > np.cos(np.radians(25)), smooth, flat)
