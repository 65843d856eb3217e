"""Frames a second of each renderer and of its peers, from poses in the world to images on the host.

    python benchmarks/rendering.py [--sizes 64x64 128x128 640x480] [--workloads primitives meshes]

Ours draw depth and segmentation through `jit(vmap(render))`, and the peers depth alone. `mujoco.Renderer` and
MuJoCo Warp need newer MuJoCo and PyOpenGL than brax and pyrender allow, so the first run installs them into an
environment of their own. Put `taskset -c 0` in front to give both sides one core.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import trimesh
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel_renderers import shapes

PEER_SCRIPT = Path(__file__).parent / "peers" / "render_peer.py"
PEER_PACKAGES = ["mujoco==4.2.0", "mujoco-warp==4.2.0"]
PEERS = {"pyrender loop": "pyrender", "mujoco.Renderer": "mujoco", "MuJoCo Warp": "warp"}

# Each is a back end, a workload, a baseline, and how many times faster it must be at 64² and 128².
TARGETS = [
    ("raster", "primitives", "pyrender loop", 30),
    ("raster", "meshes", "pyrender loop", 20),
    ("raster", "primitives", "fastest peer", 20),
    ("raster", "meshes", "fastest peer", 8),
    ("jax", "primitives", "fastest peer", 5),
    ("jax", "meshes", "pyrender loop", 1),
    ("pyrender", "primitives", "pyrender loop", 1.5),
    ("pyrender", "meshes", "pyrender loop", 1.5),
]


def primitives(folder):
    return [
        wm.Body.box("cube", size=(0.2, 0.2, 0.2)),
        wm.Body.box("brick", size=(0.3, 0.15, 0.1)),
        wm.Body.sphere("small", radius=0.1),
        wm.Body.sphere("large", radius=0.13),
        wm.Body.capsule("capsule", radius=0.06, length=0.2),
    ]


def meshes(folder):
    """A ring and two lobed balls, each of about 5,000 triangles and 0.35 across."""
    found = [trimesh.creation.torus(0.125, 0.05, major_sections=72, minor_sections=35)]
    for lobes in (4, 7):
        ball = trimesh.creation.icosphere(subdivisions=4)
        ball.vertices *= 1 + 0.4 * np.sin(lobes * ball.vertices).prod(axis=1, keepdims=True)
        found.append(ball.apply_scale(0.35 / ball.extents.max()))
    for index, mesh in enumerate(found):
        mesh.export(folder / f"{index}.ply")
    return [wm.Body.mesh(f"mesh{index}", folder / f"{index}.ply") for index in range(len(found))]


def random_poses(frames, bodies):
    random = np.random.default_rng(0)
    positions = random.uniform((-0.5, -0.5, 0.1), (0.5, 0.5, 0.5), (frames * bodies, 3))
    turns = Rotation.random(frames * bodies, random).as_quat(scalar_first=True)
    return np.hstack([positions, turns]).reshape(frames, bodies, 7).astype(np.float32)


def seconds(run):
    """The median time of a run, once it is warm."""
    times = []
    while sum(times) < 0.5:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def time_ours(backend, world, camera, poses):
    with wm.renderer(world, camera, backend) as render:
        batch = jax.jit(jax.vmap(lambda pose: render(world.scene(pose))))
        first = jax.tree.map(lambda x: x[:16].copy(), jax.device_get(batch(poses)))
        return seconds(lambda: jax.device_get(batch(poses))), first


class WritingOnly:
    """The least that a host renderer can do: write every pixel once, on every core."""

    thread_safe = True

    def __init__(self, setup):
        self.pool = ThreadPoolExecutor(os.cpu_count())
        self.close = self.pool.shutdown

    def render_batch(self, views, out):
        parts = [part for image in out.values() for part in np.array_split(image, os.cpu_count())]
        list(self.pool.map(lambda part: part.fill(1), parts))


def time_peer(peer, python, folder):
    result = folder / "result.npz"
    done = subprocess.run(
        [python, PEER_SCRIPT, peer, folder / "scene.npz", result], capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{peer} failed:\n{done.stderr}")
    with np.load(result) as saved:
        return float(saved["seconds"]), saved["depth"]


def save_scene(path, world, camera, poses):
    """In MuJoCo's terms: half sizes, and a camera that looks along -z."""
    kinds, arrays = [], {}
    for index, body in enumerate(world.bodies):
        match body.shape:
            case shapes.Box(size):
                kinds.append(("box", [edge / 2 for edge in size]))
            case shapes.Sphere(radius):
                kinds.append(("sphere", [radius]))
            case shapes.Capsule(radius, length):
                kinds.append(("capsule", [radius, length / 2]))
            case shapes.Mesh(vertices, faces):
                kinds.append(("mesh", []))
                arrays |= {f"vertices{index}": vertices, f"faces{index}": faces}
    eye = np.array(wm.pose.to_matrix(np.array(camera.pose)), float) @ np.diag([1, -1, -1, 1])
    np.savez(
        path, shapes=json.dumps(kinds), poses=poses, camera=eye, size=(camera.height, camera.width), **arrays
    )


def check_same(name, depth, reference):
    """Loose enough for coarse spheres and for pyrender's off-centre samples, and not for a wrong scene."""
    error, on_bodies = abs(depth - reference.depth), reference.segmentation >= 0
    if np.median(error[on_bodies]) > 0.01 or np.mean(error > 0.15) > 0.03:
        sys.exit(
            f"{name} drew something else: its median error on bodies is {np.median(error[on_bodies]):.3f} m"
        )


def peer_python(folder):
    python = folder / "bin" / "python"
    if not python.exists():
        print(f"Installing {' and '.join(PEER_PACKAGES)} into {folder}", file=sys.stderr)
        venv.create(folder, with_pip=True)
    if subprocess.run([python, "-c", "import mujoco_warp"], capture_output=True).returncode:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEER_PACKAGES], check=True)
    return python


def measure(workload, width, height, other_python):
    """Frames a second by renderer. Large images take fewer frames, to fit in memory."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        world = wm.World({"primitives": primitives, "meshes": meshes}[workload](folder))
        camera = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), width, height, fov=45)
        poses = random_poses(1024 if width * height <= 128**2 else 64, len(world.bodies))
        save_scene(folder / "scene.npz", world, camera, poses)

        times = {"writing only": time_ours(WritingOnly, world, camera, poses)[0]}
        times["raster"], reference = time_ours("raster", world, camera, poses)
        for backend in ("jax", "pyrender"):
            times[backend], frames = time_ours(backend, world, camera, poses)
            check_same(backend, frames.depth, reference)
        for label, peer in PEERS.items():
            times[label], depth = time_peer(
                peer, sys.executable if peer == "pyrender" else other_python, folder
            )
            check_same(label, depth, reference)
    return {label: len(poses) / taken for label, taken in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", default=["64x64", "128x128", "640x480"])
    parser.add_argument(
        "--workloads", nargs="+", default=["primitives", "meshes"], choices=["primitives", "meshes"]
    )
    parser.add_argument(
        "--peer-env", type=Path, default=Path.home() / ".cache" / "worldmodel" / "render-peers"
    )
    arguments = parser.parse_args()
    python, missed = peer_python(arguments.peer_env), 0

    for workload in arguments.workloads:
        for size in arguments.sizes:
            rates = measure(workload, *map(int, size.split("x")), python)
            print(f"\n{workload}, {size}, frames a second")
            for label, rate in rates.items():
                print(f"  {label:<16}{rate:>10,.0f}")
            rates["fastest peer"] = max(rates[label] for label in PEERS)
            for backend, _, baseline, target in (row for row in TARGETS if row[1] == workload):
                ratio, verdict = rates[backend] / rates[baseline], ""
                if size in ("64x64", "128x128"):
                    verdict = f" (target {target}×{'' if ratio >= target else ', MISSED'})"
                    missed += ratio < target
                print(f"  {backend} is {ratio:.1f}× the {baseline}{verdict}")
            print(
                f"  raster takes {rates['writing only'] / rates['raster']:.1f}× the time of writing only",
                flush=True,
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
