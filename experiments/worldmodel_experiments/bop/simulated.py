"""Cluttered tables, seen by imperfect sensors and saved as a BOP data set."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel.perception import SensorNoise

from .meshes import random_mesh

MESHES, KNOWN = 20, 10  # in all, and of those that may be targets
THINGS, TARGETS = 12, 4  # in each scene
TABLE = 0.7  # its height

# Structured light from about a metre, and a stereo camera, which blurs more, from nearer.
SENSORS = [
    (wm.Camera(640, 480, 572, 574, 325, 242), {"sigma": 0.0017, "blur": 2}, (0.8, 1.3)),
    (wm.Camera(640, 480, 610, 610, 318, 244), {"sigma": 0.005, "blur": 8}, (0.55, 0.8)),
]


def write_dataset(folder: Path, seed: int, scenes: int, frames: int = 1) -> None:
    """Each scene is dropped onto a table, and the camera circles it for so many frames."""
    world, numbers = _world(folder, np.random.default_rng(seed)), [*range(1, MESHES + 1), 1]
    renders = [wm.renderer(world, each[0], channels=("depth", "segmentation", "rgb")) for each in SENSORS]
    drop = jax.jit(lambda start: jax.lax.fori_loop(0, 40, lambda _, scene: world.step(scene), start))
    targets = []
    for number in range(scenes):
        rng, path = np.random.default_rng([seed, number]), folder / f"test/{number:06}"
        render, (camera, faults, distances) = renders[number % 2], SENSORS[number % 2]
        wanted = rng.choice(KNOWN, TARGETS, replace=False).tolist()
        wanted += [MESHES] * (0 in wanted)  # a second instance
        others = rng.permutation(np.setdiff1d(range(MESHES), wanted))[: THINGS - len(wanted)]
        places, turns = rng.uniform(-0.22, 0.22, (MESHES + 1, 2)), Rotation.random(MESHES + 1, rng=rng)
        poses = np.column_stack([places, np.full(MESHES + 1, TABLE + 0.1), turns.as_quat()])
        poses = np.vstack([poses, wm.pose.make(np.array([(0, 0, TABLE / 2), (-3, 0, 1.5)]))])
        present = np.isin(np.arange(len(poses)), [*wanted, *others, MESHES + 1, MESHES + 2])
        scene = drop(world.separate(world.scene(poses, present=present, friction=0.3)))

        light = wm.Light(np.append(rng.normal(size=2), 1), rng.uniform(0.3, 0.7), rng.uniform(0.3, 0.6))
        distance, elevation, bearing = rng.uniform((distances[0], 0.35, -0.5), (distances[1], 1.1, 0.5))
        truths, has_color = dict[int, Any](), rng.random() > 0.15
        for image in range(frames):
            eye = distance * Rotation.from_euler("yz", (-elevation, bearing + 0.02 * image)).apply((1, 0, 0))
            target = 0.04 * np.sin(image / 5), 0.04 * np.sin(image / 3), TABLE + 0.05
            view = np.array(wm.Camera.look_at(np.add(eye, (0, 0, TABLE)), target, 1, 1).pose)
            sensor = SensorNoise(render, scene, color=True, camera_pose=view, light=light, **faults)
            frame = np.asarray(sensor.sample(jax.random.key(rng.integers(2**31))))
            _save(path / f"depth/{image:06}.png", np.rint(1000 * frame[..., 3].clip(max=60)).astype("u2"))
            if has_color:
                _save(path / f"rgb/{image:06}.jpg", (255 * frame[..., :3]).astype(np.uint8))
            seen = np.asarray(wm.pose.to_matrix(wm.pose.compose(wm.pose.inverse(view), scene.pose)), float)
            truths[image] = [
                {"obj_id": numbers[i], "cam_R_m2c": [*m[:3, :3].flat], "cam_t_m2c": [*(1000 * m[:3, 3])]}
                for i, m in zip(wanted, seen[wanted], strict=True)
            ]
            for target_id, count in Counter(numbers[i] for i in wanted).items():
                targets.append({"scene_id": number, "im_id": image, "obj_id": target_id, "inst_count": count})
        lens = {"cam_K": [camera.fx, 0, camera.cx, 0, camera.fy, camera.cy, 0, 0, 1], "depth_scale": 1}
        (path / "scene_camera.json").write_text(json.dumps(dict.fromkeys(truths, lens)))
        (path / "scene_gt.json").write_text(json.dumps(truths))
    (folder / "test_targets_bop19.json").write_text(json.dumps(targets))


def _world(folder: Path, rng: np.random.Generator) -> wm.World:
    """The things, a twin of the first, a table and a far wall. Their meshes are saved, a quarter without colours."""
    (folder / "models").mkdir(parents=True)
    files, symmetries = [], {}
    for number in range(1, MESHES + 1):
        mesh, symmetries[number] = random_mesh(rng)
        model = mesh.copy(include_visual=rng.random() > 0.25).apply_scale(1000)
        model.export(folder / f"models/obj_{number:06}.ply")
        # A real thing is never quite its mesh.
        mesh.vertices += 0.005 * mesh.scale * np.sin(mesh.vertices @ rng.normal(0, 5 / mesh.scale, (3, 3)))
        files.append(folder / f"real_{number}.ply")
        mesh.export(files[-1])
    (folder / "models/models_info.json").write_text(json.dumps(symmetries))
    things = [
        wm.Body.mesh(str(i), file, concave=False, rolling_friction=0.005)
        for i, file in enumerate([*files, files[0]])
    ]
    table = wm.Body.box("table", (1.2, 1.2, TABLE), fixed=True, color=(0.7, 0.65, 0.6))
    return wm.World([*things, table, wm.Body.box("wall", (0.1, 9, 3), fixed=True)])


def _save(path: Path, image: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image).save(path)
