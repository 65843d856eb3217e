"""Simulated cluttered scenes, seen by an imperfect sensor and saved as a BOP data set."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import worldmodel as wm

from .models import resting_directions
from .shapes import random_mesh

KNOWN, BODIES = 4, 13  # meshes to find in a scene, and things in it
SPREAD = 0.23  # metres from the middle of the table to the farthest of them
CELL = 0.005  # of the height map on which they are piled


def write_dataset(folder: Path, seed: int, scenes: int) -> None:
    """Each scene has meshes and a camera of its own, and depends on the seed and its number alone."""
    (folder / "models").mkdir(parents=True)
    targets, models = [], {}
    for scene in range(scenes):
        rng = np.random.default_rng([seed, scene])
        meshes, symmetries = zip(*(random_mesh(rng) for _ in range(BODIES)), strict=True)
        kinds = list(range(BODIES))
        if rng.random() < 0.4:
            kinds[KNOWN] = 0  # a second instance
        ids = {kind: scene * KNOWN + kind + 1 for kind in range(KNOWN)}
        for kind, number in ids.items():
            model = meshes[kind].copy().apply_scale(1000)
            if rng.random() < 0.25:
                model.visual = trimesh.visual.ColorVisuals(model)
            model.export(folder / "models" / f"obj_{number:06}.ply")
            models[number] = symmetries[kind]
        numbers = [ids[kind] for kind in kinds if kind in ids]
        _write_scene(folder / "test" / f"{scene:06}", rng, [meshes[kind] for kind in kinds], numbers)
        for number, count in Counter(numbers).items():
            targets.append({"scene_id": scene, "im_id": 0, "obj_id": number, "inst_count": count})
    (folder / "test_targets_bop19.json").write_text(json.dumps(targets))
    (folder / "models" / "models_info.json").write_text(json.dumps(models))


def _write_scene(
    folder: Path, rng: np.random.Generator, meshes: list[trimesh.Trimesh], ids: list[int]
) -> None:
    """The first meshes are the objects with these ids. The rest are clutter."""
    (folder / "depth").mkdir(parents=True)
    has_table = rng.random() > 0.1
    poses, camera = _piled(rng, meshes, has_table), _random_camera(rng)
    bodies = []
    for index, mesh in enumerate(meshes):
        # A real thing is never quite its mesh.
        warp = 0.005 * mesh.scale * np.sin(mesh.vertices @ rng.normal(0, 5 / mesh.scale, (3, 3)))
        real = mesh.copy()
        real.vertices = mesh.vertices + warp
        real.export(folder / "body.ply")
        bodies.append(wm.Body.mesh(str(index), folder / "body.ply"))
    (folder / "body.ply").unlink()

    world = wm.World(bodies, floor=has_table)
    light = wm.Light(np.append(rng.normal(size=2), 1), rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.6))
    with wm.renderer(world, camera, channels=("depth", "normals", "color")) as render:
        frame = render(world.scene(poses), light=light)
        depth = _sensed_depth(rng, np.array(frame.depth), np.array(frame.normals), camera)
        color = _sensed_color(rng, np.array(frame.color))

    depth_scale = rng.choice([1.0, 0.25, 0.1])
    Image.fromarray(np.rint(1000 * depth / depth_scale).astype(np.uint16)).save(folder / "depth/000000.png")
    if rng.random() > 0.2:
        (folder / "rgb").mkdir()
        Image.fromarray(color).save(folder / "rgb/000000.jpg", quality=90)
    lens = {"cam_K": [camera.fx, 0, camera.cx, 0, camera.fy, camera.cy, 0, 0, 1], "depth_scale": depth_scale}
    seen = np.array(wm.pose.to_matrix(wm.pose.compose(wm.pose.inverse(np.array(camera.pose)), poses)), float)
    truth = [
        {"obj_id": number, "cam_R_m2c": m[:3, :3].ravel().tolist(), "cam_t_m2c": (1000 * m[:3, 3]).tolist()}
        for number, m in zip(ids, seen, strict=False)
    ]
    (folder / "scene_camera.json").write_text(json.dumps({0: lens}))
    (folder / "scene_gt.json").write_text(json.dumps({0: truth}))


def _piled(rng: np.random.Generator, meshes: list[trimesh.Trimesh], has_table: bool) -> np.ndarray:
    """Each is lowered until it touches. A quarter land tilted on others, and with no table all are askew."""
    heights = np.zeros((round(4 * SPREAD / CELL),) * 2)
    poses = np.zeros((len(meshes), 7))
    for placed, index in enumerate(rng.permutation(len(meshes))):
        mesh, stacked = meshes[index], placed > 2 and rng.random() < 0.25
        ups = resting_directions(mesh.vertices, mesh.center_mass)
        turn = Rotation.align_vectors([(0, 0, 1)], [ups[rng.integers(len(ups))]])[0]
        turn = Rotation.from_euler("z", rng.uniform(0, 2 * np.pi)) * turn
        if stacked or not has_table:
            turn = Rotation.from_rotvec(rng.normal(0, 0.25 if has_table else 2, 3)) * turn
        points = turn.apply(np.array(trimesh.sample.sample_surface(mesh, 6000, seed=rng.integers(2**31))[0]))
        for _ in range(100):
            spot = rng.uniform(-SPREAD, SPREAD, 2)
            cells = tuple(((points[:, :2] + spot + 2 * SPREAD) / CELL).astype(int).T)
            covered = np.mean(heights[cells] > 0)
            if covered > 0.6 if stacked else covered == 0:
                break
        lift = (heights[cells] - points[:, 2]).max()
        np.maximum.at(heights, cells, points[:, 2] + lift)
        poses[index] = *spot, lift, *turn.as_quat(scalar_first=True)
    return poses


def _random_camera(rng: np.random.Generator) -> wm.Camera:
    width, height = ((640, 480), (512, 424), (720, 540))[rng.integers(3)]
    distance, elevation, bearing = rng.uniform((0.8, 0.4, 0), (1.3, 1.2, 2 * np.pi))
    eye = distance * Rotation.from_euler("yz", (-elevation, bearing)).apply((1, 0, 0))
    camera = wm.Camera.look_at(eye, (0, 0, 0.05), width, height, rng.uniform(42, 58), far=4)
    turn = Rotation.from_quat(camera.pose[3:], scalar_first=True) * Rotation.from_euler(
        "z", rng.normal(0, 0.15)
    )
    cx, cy = rng.normal((camera.cx, camera.cy), 10)
    pose = (*eye, *turn.as_quat(scalar_first=True))
    return replace(camera, fy=camera.fx * rng.uniform(0.98, 1.02), cx=cx, cy=cy, pose=pose)


def _sensed_depth(
    rng: np.random.Generator, depth: np.ndarray, normals: np.ndarray, camera: wm.Camera
) -> np.ndarray:
    """The faults of a structured-light sensor. Its errors are even in disparity, so they grow as depth²."""

    def field(blur: float) -> np.ndarray:
        coarse = rng.normal(size=np.ceil(np.divide(depth.shape, blur)).astype(int) + 1)
        smooth = ndimage.zoom(coarse, blur, order=1)[: depth.shape[0], : depth.shape[1]]
        return smooth / smooth.std()

    rows, columns = np.indices(depth.shape)
    rays = camera.unproject(columns, rows)
    facing = -(normals * rays).sum(axis=-1) / np.linalg.norm(rays, axis=-1)
    disparity = np.divide(1, depth, out=np.zeros_like(depth), where=depth > 0)
    from_projector = columns + 0.075 * camera.fx * disparity
    shadowed = from_projector < np.maximum.accumulate(from_projector, axis=1) - 1
    lost = (depth == 0) | shadowed | (facing < 0.2 + 0.08 * field(4)) | (field(10) > 2.3)

    blurred = ndimage.gaussian_filter(disparity, 1.5)  # rounds corners, but does not bridge gaps
    disparity = np.where(abs(blurred - disparity) < 0.004, blurred, disparity)
    ragged: Any = [rows + 0.8 * field(3), columns + 0.8 * field(3)]
    disparity = ndimage.map_coordinates(np.where(lost, 0, disparity), ragged, order=0, mode="nearest")
    noise = rng.uniform(0.001, 0.002)  # metres, at one metre
    noisy = disparity + noise * (0.5 * field(1) + 0.8 * field(4) + 0.6 * field(20) + field(150))
    stepped = np.rint(noisy / (2 * noise)) * 2 * noise
    return np.divide(1, stepped, out=np.zeros_like(stepped), where=disparity > 0)


def _sensed_color(rng: np.random.Generator, color: np.ndarray) -> np.ndarray:
    """Blurred, tinted, and a little out of line with the depth."""
    color = ndimage.gaussian_filter(np.roll(color, rng.integers(-2, 3, 2), (0, 1)), (0.8, 0.8, 0))
    color = (color * rng.uniform(0.88, 1.12, 3)) ** rng.uniform(0.75, 1.25) + rng.normal(
        0, 0.015, color.shape
    )
    return (255 * color.clip(0, 1)).astype(np.uint8)
