"""Seeded damage to each kind of file that we parse. It either still reads, or gives an error that names the file."""

import io
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import worldmodel as wm
from worldmodel._app.config import load_config

STORED = Path(__file__).parent / "released/stored"
ODD = [
    b"",
    b"\0",
    b"\n",
    b"\t",
    b'"',
    b",",
    b";",
    b": ",
    b"- ",
    b"[",
    b"{",
    b"&a ",
    b"*a",
    b"\xff",
    b"\xc3\xa9",
]
ODD += [b"nan", b"1e999", b"-1", b"0", b"null", b"true", b"[]", b"{}", b"9" * 30, b"9" * 5000, "²".encode()]


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


DEPTH = np.arange(12, dtype=np.uint16).reshape(3, 4)
TRACKS = b"toss,t,x (mm),y,z,qw,qx,qy,qz\n" + b"".join(b"a,0.%d,1.5,2,3,1,0,0,0\n" % row for row in range(4))
MATRIX = [60, 0, 31.5, 0, 60, 23.5, 0, 0, 1]
OPENCV = f"""%YAML:1.0
image_width: 64
image_height: 48
camera_matrix: !!opencv-matrix
  rows: 3
  cols: 3
  data: {MATRIX}
distortion_coefficients: [0.01, 0, 0, 0, 0]
""".encode()
CONFIG = b"""episode: worldmodel_experiments.tabletop:episode
bodies:
  ball: &ball {shape: sphere, radius: 1e-1, mass: 2, color: [1, 0, 0]}
  other: {<<: *ball, actuated: true}
camera: {eye: [0, -1, 1], target: [0, 0, 0], width: 8, height: 8, fov: 45}
world: {dt: 0.04, gravity: 9.81}
parameters: {steps: 3}
"""
BOX = trimesh.creation.box((0.1, 0.2, 0.3))
MESHES = {
    "box.obj": BOX.export(file_type="obj").encode(),
    "box.ply": BOX.export(file_type="ply"),
    "text.ply": BOX.export(file_type="ply", encoding="ascii"),
    "box.stl": BOX.export(file_type="stl"),
    "box.glb": BOX.export(file_type="glb"),
}
READERS = {
    **{name: (content, lambda path: wm.Body.mesh("box", path)) for name, content in MESHES.items()},
    "tracks.csv": (TRACKS, wm.recordings.read_tracks),
    "camera.yaml": (OPENCV, wm.recordings.read_camera),
    "camera.json": (
        json.dumps({"cam_K": MATRIX, "width": 64, "height": 48}).encode(),
        wm.recordings.read_camera,
    ),
    "camera.txt": (
        b"60 0 31.5\n0 60 23.5\n0 0 1\n",
        lambda path: wm.recordings.read_camera(path, width=64, height=48),
    ),
    "depth.npy": (
        saved(lambda file: np.save(file, DEPTH)),
        lambda path: wm.recordings.read_frames(path, scale=1),
    ),
    "depth.png": (
        saved(lambda file: Image.fromarray(DEPTH).save(file, "png")),
        lambda path: wm.recordings.read_frames(path, scale=1),
    ),
    "config.yaml": (CONFIG, lambda path: load_config(str(path))),
    "manifest.json": (
        (STORED / "episodes-2/manifest.json").read_bytes(),
        lambda path: len(wm.store.open(path.parent)),
    ),
}


def damaged(content, rng):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(content) + 1)
        piece = rng.choice([*ODD, content[start : start + 20] * 2, rng.randbytes(1)])
        content = content[:start] + piece + content[start + rng.choice([0, 1, 2, 4, 8, 30]) :]
    return content


@pytest.mark.parametrize("name", READERS)
def test_damage_is_read_or_named(name, tmp_path):
    (content, read), path, rng = READERS[name], tmp_path / name, random.Random(0)
    path.write_bytes(content)
    read(path)
    refusals = []
    for _ in range(400):
        path.write_bytes(damaged(content, rng))
        try:
            with warnings.catch_warnings(action="ignore"):
                read(path)
        except (ValueError, OSError) as error:
            refusals.append(str(error))
    assert len(refusals) > 100
    assert [refusal[:200] for refusal in refusals if name not in refusal] == []
