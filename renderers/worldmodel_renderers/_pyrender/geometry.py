"""Depth, labels and normals from pyrender's meshes, in a pass of our own.

pyrender's pass takes depth from one multisample position, which is not the pixel's centre, in 24 bits, and spends
most of a small frame in Python. This one draws the same meshes into float32 targets with one sample a pixel,
and reads them straight into the caller's arrays.
"""

import ctypes
from pathlib import Path

import numpy as np

from .._protocol import Images, Setup, View
from ..shapes import Mesh
from ..shapes._base import tessellate
from .context import GL, pyrender

# In the order of the shader's outputs: how each is stored, and how it is read.
TARGETS = {
    "depth": (GL.GL_R32F, GL.GL_RED, GL.GL_FLOAT),
    "segmentation": (GL.GL_R32I, GL.GL_RED_INTEGER, GL.GL_INT),
    "normals": (GL.GL_RGBA32F, GL.GL_RGB, GL.GL_FLOAT),
}


class GeometryPass:
    """Its OpenGL objects are freed with the context."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        meshes = [tessellate(shape) for shape in setup.shapes]
        self._closed = np.array([mesh.closed for mesh in meshes], bool)
        self._reach = np.array([np.linalg.norm(mesh.vertices, axis=1).max() for mesh in meshes])
        self._primitives = [_upload(mesh) for mesh in meshes]
        self._floor = _upload(floor_rings(setup))

        shaders = Path(__file__).parent / "shaders"
        self._program = pyrender.shader_program.ShaderProgram(
            shaders / "geometry.vert", shaders / "geometry.frag"
        )
        self._program._add_to_context()
        self._program._bind()
        self._model, self._body, projection, far = (
            GL.glGetUniformLocation(self._program._program_id, n)
            for n in ("model", "body", "projection", "far")
        )
        GL.glUniformMatrix4fv(projection, 1, True, _projection(setup))
        GL.glUniform1f(far, setup.far)

        self._targets = {name: slot for slot, name in enumerate(TARGETS) if name in setup.channels}
        self._framebuffer = GL.glGenFramebuffers(1)
        GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, self._framebuffer)
        _attach(GL.GL_DEPTH_ATTACHMENT, GL.GL_DEPTH_COMPONENT32F, setup)
        outputs = [GL.GL_NONE] * len(TARGETS)
        for name, slot in self._targets.items():
            outputs[slot] = GL.GL_COLOR_ATTACHMENT0 + slot
            _attach(outputs[slot], TARGETS[name][0], setup)
        GL.glDrawBuffers(len(outputs), outputs)

    def render_batch(self, views: View, out: Images) -> None:
        setup = self._setup
        self._program._bind()
        GL.glBindFramebuffer(GL.GL_FRAMEBUFFER, self._framebuffer)
        GL.glViewport(0, 0, setup.width, setup.height)
        GL.glEnable(GL.GL_DEPTH_TEST)
        GL.glDisable(GL.GL_BLEND)
        GL.glCullFace(GL.GL_FRONT)  # the image is drawn upside down, which is the order of NumPy's rows

        models, floors = scaled(views), floor_below_camera(views.world)
        outside = views.pose[:, :, 2, 3] - self._reach[None] * views.scale > setup.near
        culled = outside & self._closed[None]
        for frame in range(len(models)):
            self._clear()
            for body in np.flatnonzero(views.present[frame]).tolist():
                self._draw(self._primitives[body], models[frame, body], body, culled[frame, body])
            if setup.floor:
                self._draw(self._floor, floors[frame], -1, False)
            for name, slot in self._targets.items():
                GL.glReadBuffer(GL.GL_COLOR_ATTACHMENT0 + slot)
                GL.glReadPixels(0, 0, setup.width, setup.height, *TARGETS[name][1:], out[name][frame])

    def _clear(self) -> None:
        GL.glClear(GL.GL_DEPTH_BUFFER_BIT)
        for name, slot in self._targets.items():
            if name == "segmentation":
                GL.glClearBufferiv(GL.GL_COLOR, slot, _NO_LABEL)
            else:
                GL.glClearBufferfv(GL.GL_COLOR, slot, _NO_SURFACE)

    def _draw(self, primitive: pyrender.Primitive, model: np.ndarray, label: int, cull: bool) -> None:
        (GL.glEnable if cull else GL.glDisable)(GL.GL_CULL_FACE)
        GL.glUniformMatrix4fv(self._model, 1, True, model)
        GL.glUniform1i(self._body, label)
        primitive._bind()
        GL.glDrawElements(GL.GL_TRIANGLES, primitive.indices.size, GL.GL_UNSIGNED_INT, None)


_NO_LABEL, _NO_SURFACE = (ctypes.c_int * 4)(-1), (ctypes.c_float * 4)()


def scaled(views: View) -> np.ndarray:
    """Each body's transform to the camera, with its scale."""
    models = np.array(views.pose, np.float32)
    models[..., :3, :3] *= views.scale[..., None, None]
    return models


def floor_below_camera(world: np.ndarray) -> np.ndarray:
    """Transforms to the camera from the point of the floor that is straight below it."""
    up, moved = world[:, :3, 2], np.array(world, np.float32)
    moved[:, :3, 3] = up * np.sum(up * world[:, :3, 3], axis=1, keepdims=True)
    return moved


def _floor_reach(setup: Setup) -> float:
    """How far from the camera anything in its image can be."""
    return setup.far * float(np.linalg.norm(setup.rays()[[0, 0, -1, -1], [0, -1, 0, -1]], axis=1).max())


def floor_rings(setup: Setup) -> Mesh:
    """The floor as concentric squares. Clipping one huge square would lose precision near the camera."""
    sizes = np.geomspace(min(1.0, setup.far), _floor_reach(setup), 4)
    corners = np.array([(1, 1, 0), (-1, 1, 0), (-1, -1, 0), (1, -1, 0)])
    ring = np.array([(k, k + 4, (k + 1) % 4 + 4, k, (k + 1) % 4 + 4, (k + 1) % 4) for k in range(4)])
    faces = np.concatenate([(0, 1, 2, 0, 2, 3), *(ring.ravel() + 4 * i for i in range(len(sizes) - 1))])
    return Mesh(np.concatenate([size * corners for size in sizes]).astype(np.float32), faces.reshape(-1, 3))


def _upload(mesh: Mesh) -> pyrender.Primitive:
    primitive = pyrender.Primitive(mesh.vertices, indices=mesh.faces)
    primitive._add_to_context()
    return primitive


def _attach(attachment: int, storage: int, setup: Setup) -> None:
    buffer = GL.glGenRenderbuffers(1)
    GL.glBindRenderbuffer(GL.GL_RENDERBUFFER, buffer)
    GL.glRenderbufferStorage(GL.GL_RENDERBUFFER, storage, setup.width, setup.height)
    GL.glFramebufferRenderbuffer(GL.GL_FRAMEBUFFER, attachment, GL.GL_RENDERBUFFER, buffer)


def _projection(setup: Setup) -> np.ndarray:
    """From OpenCV's camera frame to OpenGL's clip space, in which pixel centres are at halves."""
    width, height = setup.width, setup.height
    rows = [
        (2 * setup.fx / width, 0, (2 * setup.cx + 1) / width - 1, 0),
        (0, 2 * setup.fy / height, (2 * setup.cy + 1) / height - 1, 0),
        (0, 0, 0.5, -1.5 * setup.near),
        (0, 0, 1, 0),
    ]
    return np.array(rows, np.float32)
