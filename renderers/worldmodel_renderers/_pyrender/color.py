"""Colour from pyrender's own forward pass: physically based shading, with four samples a pixel.

With `antialias` it draws a larger image and averages that. Shadows come from pyrender's shadow map.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from .._formulas import FLOOR_GREY, SKY
from .._protocol import Backdrops, Images, Setup, View, supersampled
from ..shapes import Mesh
from ..shapes._base import face_planes, tessellate
from .context import GL, pyrender
from .geometry import floor_below_camera, floor_rings, scaled

GAMMA = 2.2
"""pyrender shades in linear light, and encodes the result with this exponent."""

OPENCV_TO_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
FLAGS = pyrender.RenderFlags


class ColorPass:
    """A pyrender scene, built once in the camera's frame and posed anew for each image."""

    def __init__(self, setup: Setup, samples: int, shadows: bool) -> None:
        self._setup, self._samples, fine = setup, samples, supersampled(setup, samples)
        self._scene = pyrender.Scene()
        # pyrender puts pixel centres at halves.
        camera = pyrender.IntrinsicsCamera(
            fine.fx, fine.fy, fine.cx + 0.5, fine.cy + 0.5, fine.near, fine.far
        )
        self._scene.add(camera, pose=OPENCV_TO_OPENGL)
        self._light = self._scene.add(pyrender.DirectionalLight(intensity=np.pi))
        meshes = [tessellate(shape) for shape in setup.shapes]
        self._bodies = [self._scene.add(_painted(mesh)) for mesh in meshes]
        self._rings = floor_rings(setup)
        self._plain_floor = _painted(self._rings)
        self._floor = self._scene.add(self._plain_floor)
        self._renderer = (
            _ShadowRenderer(fine, meshes, self._light, self._floor)
            if shadows
            else _Renderer(fine.width, fine.height)
        )

    def render_batch(self, views: View, out: Images, backdrops: Backdrops) -> None:
        models, floors = scaled(views), floor_below_camera(views.world)
        self._scene.bg_color = [*map(float, SKY), 1.0] if backdrops.background is None else [0.0] * 4
        flags = FLAGS.OFFSCREEN | (FLAGS.NONE if backdrops.background is None else FLAGS.RGBA)
        floor_color = np.full(3, FLOOR_GREY if backdrops.floor is None else 1)
        is_shared = backdrops.floor is None or (
            len(backdrops.floor) == len(backdrops.floor_mapping) == 1
            and (views.world == views.world[:1]).all()
        )
        for frame in range(len(models)):
            own = backdrops.of_frames(slice(frame, frame + 1))
            for node, *state in zip(
                self._bodies, models[frame], views.color[frame], views.present[frame], strict=True
            ):
                _place(node, *state)
            if frame == 0 or not is_shared:
                self._floor.mesh = self._floor_mesh(own, views.world[frame])
            _place(self._floor, floors[frame], floor_color, self._setup.floor)
            self._set_light(views.light_direction[frame], views.light_color[frame], views.ambient[frame])
            if isinstance(self._renderer, _ShadowRenderer):
                self._renderer.aim(models[frame], views.present[frame])
            out["rgb"][frame] = self._resolved(self._renderer.render(self._scene, flags)[0], own.background)

    def _floor_mesh(self, own: Backdrops, world: np.ndarray) -> pyrender.Mesh:
        if own.floor is None:
            return self._plain_floor
        mapping, below_camera = own.floor_mapping[0].T, -world[:3, 3] @ world[:3, :2]
        uv = self._rings.vertices[:, :2] @ mapping + (below_camera @ mapping) % 1
        return _painted(replace(self._rings, uv=uv, texture=own.floor[0]))

    def _set_light(self, direction: np.ndarray, color: np.ndarray, ambient: np.ndarray) -> None:
        """Linear strengths under which the lit side and the shaded side come out as in the other renderers."""
        ambient = np.clip(ambient, 0, 1).astype(float)
        self._scene.ambient_light = ambient**GAMMA
        direct = (ambient + np.maximum(color, 0)) ** GAMMA - ambient**GAMMA
        strongest = max(direct.max(), 1.0)
        self._light.light.color, self._light.light.intensity = direct / strongest, np.pi * strongest
        self._light.matrix = _with_z_along(direction)

    def _resolved(self, image: np.ndarray, background: np.ndarray | None) -> np.ndarray:
        """The mean of each pixel's samples, over the background. With a background, the image has alpha."""
        if (n := self._samples) == 1 and background is None:
            return image
        mean: Any = np.mean([image[i::n, j::n] for i, j in np.ndindex(n, n)], axis=0, dtype=np.float32)
        if background is not None:
            mean = mean[..., :3] + (1 - mean[..., 3:] / 255) * background[0]
        return np.minimum(mean + 0.5, 255)


class _Renderer(pyrender.Renderer):
    def __del__(self) -> None:
        """Closing the context frees everything. pyrender would delete these ids from whichever context is current."""


class _ShadowRenderer(_Renderer):
    """Fits the shadow map to the bodies. pyrender's own would span the floor too, out to the far plane."""

    def __init__(self, setup: Setup, meshes: list[Mesh], light: pyrender.Node, floor: pyrender.Node) -> None:
        super().__init__(setup.width, setup.height)
        self._light, self._floor = light, floor
        self._size = int(np.clip(4 * max(setup.width, setup.height), 512, 2048))
        bounds = (np.column_stack([mesh.vertices.min(axis=0), mesh.vertices.max(axis=0)]) for mesh in meshes)
        self._corners = np.reshape([list(itertools.product(*each, [1])) for each in bounds], (-1, 8, 4))
        light.light._generate_shadow_texture(self._size)
        sampler = light.light.shadow_texture.sampler
        sampler.wrapS = sampler.wrapT = GL.GL_CLAMP_TO_EDGE  # or the shadows repeat across the floor

    def aim(self, models: np.ndarray, present: np.ndarray) -> None:
        """Call it before each image, once the light is placed."""
        view = self._light.matrix.T
        corners = (self._corners @ (view @ models).swapaxes(1, 2))[present].reshape(-1, 4)[:, :3]
        low, high = (corners.min(axis=0), corners.max(axis=0)) if present.any() else (np.zeros(3), np.ones(3))
        # The map has an empty margin, and reaches far enough beyond the bodies for the shadows of a low sun.
        margin = 0.01 * np.linalg.norm(high - low)
        low, high = low - margin * np.array([1, 1, 50_000]), high + margin
        scale = np.array([2, 2, -2]) / (high - low)
        projection = np.diag([*scale, 1])
        projection[:3, 3] = -scale * (low + high) / 2
        # The shader divides its bias, a thousandth of that reach, by w. The polygon offset below replaces it.
        self._matrices = view, 2**12 * projection

    def render(self, scene: pyrender.Scene, flags: int) -> Any:
        return super().render(scene, flags | FLAGS.SHADOWS_DIRECTIONAL)

    def _get_light_cam_matrices(self, *_: Any) -> tuple[np.ndarray, np.ndarray]:
        return self._matrices

    def _compute_max_n_lights(self, flags: int) -> list[int]:
        return [1, 1, 1]  # by default it compiles the shader for a shadow map on every texture unit

    def _configure_shadow_mapping_viewport(self, *arguments: Any) -> None:
        super()._configure_shadow_mapping_viewport(*arguments)
        GL.glViewport(0, 0, self._size, self._size)

    def _shadow_mapping_pass(self, *arguments: Any) -> None:
        shown, self._floor.mesh.is_visible = self._floor.mesh.is_visible, False
        GL.glEnable(GL.GL_POLYGON_OFFSET_FILL)
        GL.glPolygonOffset(4, 2)  # the shader's filter looks two texels away along each axis
        super()._shadow_mapping_pass(*arguments)
        GL.glDisable(GL.GL_POLYGON_OFFSET_FILL)
        self._floor.mesh.is_visible = shown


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
