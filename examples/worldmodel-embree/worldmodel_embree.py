"""Intel's Embree ray tracer, through trimesh, as a renderer for worldmodel.

Each body has a tree of its own, built once in its own frame. A frame moves the rays, never the triangles.
"""

import numpy as np
import trimesh
from trimesh.ray.ray_pyembree import RayMeshIntersector

from worldmodel_renderers import Setup, View, tessellate


class Embree:
    """Draws one frame at a time, and leaves batching to worldmodel."""

    channels = ("depth", "segmentation", "normals", "rgb")

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.rays = setup.rays().reshape(-1, 3)
        self.shapes = [tessellate(shape) for shape in setup.shapes]
        meshes = [trimesh.Trimesh(shape.vertices, shape.faces, process=False) for shape in self.shapes]
        self.tracers = [RayMeshIntersector(mesh) for mesh in meshes]

    def render(self, view: View) -> dict[str, np.ndarray]:
        depth, normals = self.floor(view)
        labels, albedo = np.full(len(depth), -1), np.full((len(depth), 3), 0.72)
        for body in np.flatnonzero(view.present):
            pixels, z, normal, color = self.cast(body, view.pose[body].astype(float), view.scale[body])
            nearer = z < depth[pixels]
            pixels = pixels[nearer]
            depth[pixels], normals[pixels], labels[pixels] = z[nearer], normal[nearer], body
            albedo[pixels] = color[nearer] * view.color[body]

        seen = depth <= self.setup.far
        normals *= (seen * -np.sign(np.sum(normals * self.rays, axis=1)))[:, None]
        light = view.ambient + view.light_color * (normals @ view.light_direction).clip(0)[:, None]
        images = {
            "depth": np.where(seen, depth, 0),
            "segmentation": np.where(seen, labels, -1),
            "normals": normals,
            "rgb": np.uint8(255 * np.where(seen[:, None], albedo * light, 0.9).clip(0, 1) + 0.5),
        }
        size = self.setup.height, self.setup.width
        return {name: image.reshape(size + image.shape[1:]) for name, image in images.items()}

    def floor(self, view: View) -> tuple[np.ndarray, np.ndarray]:
        """Depth and normal of the plane z = 0 of the world, which needs no ray tracer."""
        up, origin = view.world[:3, 2], view.world[:3, 3]
        with np.errstate(divide="ignore", invalid="ignore"):
            depth = (up @ origin) / (self.rays @ up)
        return np.where(self.setup.floor & (depth >= self.setup.near), depth, np.inf), np.tile(
            up, (len(depth), 1)
        )

    def cast(self, body: int, pose: np.ndarray, scale: float) -> tuple[np.ndarray, ...]:
        """The pixels whose rays hit a body, with the depth, normal and colour that each finds."""
        rotation, tracer = pose[:3, :3], self.tracers[body]
        eye, rays = -pose[:3, 3] @ rotation / scale, self.rays @ rotation / scale
        # Rays start on the near plane, so that what is closer hides nothing.
        faces = tracer.intersects_first(eye + self.setup.near * rays, rays)
        pixels = np.flatnonzero(faces >= 0)
        faces, rays = faces[pixels], rays[pixels]

        # A ray has z = 1 in the camera's frame, so its length to the face's plane is the depth.
        corners, normals = tracer.mesh.triangles[faces], tracer.mesh.face_normals[faces]
        depth = np.sum(normals * (corners[:, 0] - eye), axis=1) / np.sum(normals * rays, axis=1)
        return pixels, depth, normals @ rotation.T, self.color(body, faces, eye + depth[:, None] * rays)

    def color(self, body: int, faces: np.ndarray, points: np.ndarray) -> np.ndarray:
        """A mesh's own colours at points on its faces."""
        shape, color = self.shapes[body], np.ones((len(faces), 3))
        if "rgb" not in self.setup.channels or not len(faces):
            return color
        corners = shape.faces[faces]
        weights = trimesh.triangles.points_to_barycentric(shape.vertices[corners], points)[..., None]
        if shape.colors is not None:
            color *= np.sum(weights * shape.colors[corners], axis=1)
        if shape.texture is not None:
            (u, v), (height, width, _) = np.sum(weights * shape.uv[corners], axis=1).T, shape.texture.shape
            color *= shape.texture[np.int64(-v % 1 * height) % height, np.int64(u % 1 * width) % width] / 255
        return color
