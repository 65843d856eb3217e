"""Show scenes in viser, as one HTML page that holds the viewer and a recording, and needs no server or network."""

import math
import os
import tempfile
import webbrowser
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rich
from matplotlib import colormaps

from worldmodel_renderers.shapes._base import Mesh, decimate, tessellate, vertex_colors

from .._geometry.camera import Camera
from .._runtime import checks
from .._runtime.extras import require
from .._runtime.files import write_file
from .._world import World
from ..inference import Futures, Posterior
from .animation import Animation, Sensor, Track, animation_of

MAX_DRAWS = 1024
TRIANGLES = 300_000  # for all the draws of one body
POINTS = 20_000  # for one depth image. A larger one is thinned.
LEAST_OPACITY = 0.1
GAMMA = 2.2  # viser takes the colours of instances as linear light
NOTEBOOK_HEIGHT = 500  # pixels

Update = Callable[[int], None]  # makes a node show a step


def view(
    world: World,
    what: Mapping[str, Any] | Posterior | Futures,
    *,
    camera: Camera | None = None,
    draws: int = 32,
    path: str | os.PathLike[str] | None = None,
) -> Path | None:
    """Show a record, a posterior or futures in 3D, with a time slider: in the notebook, or else in a browser.

    Args:
        what: Each draw of a posterior, and each future, is a translucent copy of the bodies.
        camera: Draw this camera, and as points the depth images that it took. A posterior knows its own.
        draws: How many draws or futures to show, at most.
        path: Write the page to this HTML file, and show nothing.

    Returns:
        The page's file, unless it was shown in a notebook.
    """
    if not isinstance(world, World) or not isinstance(camera, Camera | None):
        given = f"a {type(world).__name__} and a {type(camera).__name__}"
        raise TypeError(f"view takes a World first, and a Camera or None as camera, not {given}")
    if path is not None and Path(path).suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"the page's name must end in .html, but {path} does not")
    viser = require("viser", "view", "the 3D viewer")
    animation = animation_of(world, what, camera, checks.count("draws", draws, MAX_DRAWS))
    with _server(viser) as server:
        recording = _recorded(server, world, animation)
    if path is None and rich.get_console().is_jupyter:
        recording.show(NOTEBOOK_HEIGHT)
        return None
    page = Path(tempfile.mkdtemp(prefix="worldmodel-"), "scene.html") if path is None else Path(path)
    page.parent.mkdir(parents=True, exist_ok=True)
    write_file(page, recording.as_html())
    if path is None:
        open_page(page)
    return page


def open_page(page: Path) -> None:
    if not webbrowser.open(page.resolve().as_uri()):
        checks.warn(f"no browser could be started: open {page} in one")


@contextmanager
def _server(viser: Any) -> Iterator[Any]:
    """viser records only through a server. This one listens on localhost, and prints nothing."""
    console = rich.get_console()
    was_quiet, console.quiet = console.quiet, True
    try:
        server = viser.ViserServer("127.0.0.1", port=0, verbose=False)
        try:
            yield server
        finally:
            server.stop()
    finally:
        console.quiet = was_quiet


def _recorded(server: Any, world: World, animation: Animation) -> Any:
    shapes = {body.name: tessellate(body.shape) for body in world.bodies if body.name in animation.tracks}
    center, radius = _extent(animation, shapes)
    server.initial_camera.look_at = center
    server.initial_camera.position = center + radius * np.array([1.1, -1.5, 1.1])
    if world.floor:
        cell = 10.0 ** round(math.log10(radius / 5))
        server.scene.add_grid(
            "/floor", infinite_grid=True, cell_size=cell, section_size=10 * cell, fade_distance=20 * radius
        )
    # A slash in a node's name would nest it, and the number keeps the names distinct without it.
    updates = [
        _body(server.scene, f"/bodies/{index} {name.replace('/', ' ')}", shapes[name], animation.tracks[name])
        for index, name in enumerate(world.names)
        if name in animation.tracks
    ]
    updates += [
        _sensor(server.scene, f"/cameras/{index} {name.replace('/', ' ')}", sensor, radius)
        for index, (name, sensor) in enumerate(animation.sensors.items())
    ]
    recording, steps = server.get_scene_serializer(), animation.shape[1]
    for t in range(steps):
        for update in updates:
            update(t)
        if steps > 1:
            recording.insert_sleep(world.dt)
    return recording


def _extent(animation: Animation, shapes: Mapping[str, Mesh]) -> tuple[np.ndarray, float]:
    """The centre and radius of a sphere that holds most of the motion."""
    corners = [np.zeros((0, 3))]
    for name, track in animation.tracks.items():
        if track.present.any():
            reach = np.abs(shapes[name].vertices).max() * np.median(track.scale[track.present])
            ends = np.quantile(track.position[track.present], (0.02, 0.9), axis=0)
            corners.append(ends + np.array([[-reach], [reach]]))
    points = np.concatenate(corners) if len(corners) > 1 else np.array([[-1.0] * 3, [1.0] * 3])
    low, high = points.min(axis=0), points.max(axis=0)
    return (low + high) / 2, max(float(np.linalg.norm(high - low)) / 2, 1e-3)


def _body(scene: Any, name: str, shape: Mesh, track: Track) -> Update:
    """One instance of the body's mesh for each draw."""
    draws = len(track.present)
    mesh = tessellate(decimate(shape, TRIANGLES // draws))
    colors = vertex_colors(mesh)
    tint = np.ones(3) if colors is None else colors.mean(axis=0)

    def instances(t: int) -> dict[str, np.ndarray]:
        return {
            "batched_positions": track.position[:, t].astype(np.float32),
            "batched_wxyzs": track.quaternion[:, t].astype(np.float32),
            "batched_scales": np.where(track.present[:, t], track.scale[:, t], 0).astype(np.float32),
            "batched_colors": (255 * (track.color[:, t] * tint).clip(0, 1) ** GAMMA).round().astype(np.uint8),
        }

    style = {} if draws == 1 else {"opacity": max(LEAST_OPACITY, 1 / draws), "cast_shadow": False}
    node = scene.add_batched_meshes_simple(
        name,
        mesh.vertices,
        mesh.faces,
        # It starts empty, or viser would write later steps over the arrays that it recorded for the first.
        **{attribute: value[:0] for attribute, value in instances(0).items()},
        **style,
        side="front" if mesh.closed else "double",
        flat_shading=True,
        lod="off",
    )

    def update(t: int) -> None:
        for attribute, value in instances(t).items():
            setattr(node, attribute, value)

    return update


def _sensor(scene: Any, name: str, sensor: Sensor, radius: float) -> Update:
    """A frustum, and in its frame the points that it saw, coloured by depth."""
    camera, poses, depth = sensor
    fov = 2 * math.atan(camera.height / 2 / camera.fy)
    aspect = (camera.width / camera.fx) / (camera.height / camera.fy)
    frustum = scene.add_camera_frustum(
        name, fov, aspect, scale=radius / 8, thickness=1.5, thickness_units="screen"
    )

    stride = math.ceil(math.sqrt(camera.width * camera.height / POINTS))
    rays = camera.unproject(
        *np.meshgrid(np.arange(0, camera.width, stride), np.arange(0, camera.height, stride))
    )
    images = np.zeros((0, *rays.shape[:2])) if depth is None else depth[:, ::stride, ::stride]
    measured = np.isfinite(images) & (images > 0)
    near, middle, far = np.percentile(images[measured], (1, 50, 90)) if measured.any() else (0, 1, 2)
    size = float(0.2 * stride * middle / camera.fx)  # a share of the gap between neighbours
    cloud = scene.add_point_cloud(
        f"{name}/points",
        np.zeros((0, 3)),
        np.zeros((0, 3)),
        point_size=size,
        point_shape="circle",
        precision="float32",
    )

    def update(t: int) -> None:
        frustum.position, frustum.wxyz = poses[t, :3], poses[t, 3:]
        cloud.visible = t < len(images)
        if cloud.visible:
            z = images[t][measured[t]]
            cloud.points = (rays[measured[t]] * z[:, None]).astype(np.float32)
            cloud.colors = colormaps["viridis"](np.interp(z, (near, far), (0.7, 0)), bytes=True)[:, :3]

    return update
