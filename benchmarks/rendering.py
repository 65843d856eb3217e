"""Frames a second of each renderer and of its peers, from poses in the world to images on the host.

    python benchmarks/rendering.py [depth] [color] [--sizes 64x64 128x128 640x480] [--workloads primitives meshes]

depth  Ours draw depth and segmentation through `jit(vmap(render))`, and the peers depth alone. `mujoco.Renderer` and
       MuJoCo Warp need newer MuJoCo and PyOpenGL than brax and pyrender allow, so the first run installs them into an
       environment of their own.
color  `raster` against `pyrender`, both with shadows and four samples a pixel. It takes about a minute.

Put `taskset -c 0` in front to give both sides one core.
"""

import argparse
import itertools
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

TARGET_SIZES, COLOR_TARGET = ("64x64", "128x128"), 10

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


def time_ours(backend, world, camera, poses, backdrop=None, **options):
    with wm.renderer(world, camera, backend, **options) as render:
        batch = jax.jit(jax.vmap(lambda pose: render(world.scene(pose), backdrop=backdrop)))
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


def check_same(name, images, reference):
    """Loose enough for coarse spheres and for pyrender's off-centre samples, and not for a wrong scene."""
    error, on_bodies = abs(images - reference.depth), reference.segmentation >= 0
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


def depth(workload, folder, world, camera, poses, arguments):
    """Frames a second by renderer, and the ratios, each with its name and its target."""
    save_scene(folder / "scene.npz", world, camera, poses)
    times = {"writing only": time_ours(WritingOnly, world, camera, poses)[0]}
    times["raster"], reference = time_ours("raster", world, camera, poses)
    for backend in ("jax", "pyrender"):
        times[backend], frames = time_ours(backend, world, camera, poses)
        check_same(backend, frames.depth, reference)
    other_python = peer_python(arguments.peer_env)
    for label, peer in PEERS.items():
        times[label], images = time_peer(peer, sys.executable if peer == "pyrender" else other_python, folder)
        check_same(label, images, reference)
    rates = {label: len(poses) / taken for label, taken in times.items()}
    baselines = rates | {"fastest peer": max(rates[label] for label in PEERS)}
    ratios = [
        (f"{backend} ÷ the {baseline}", rates[backend] / baselines[baseline], target)
        for backend, name, baseline, target in TARGETS
        if name == workload
    ]
    return rates, [
        *ratios,
        ("raster's time ÷ that of writing only", rates["writing only"] / rates["raster"], None),
    ]


def color(workload, folder, world, camera, poses, arguments):
    """pyrender always takes four samples, so it gets no `antialias`. Its time for a frame needs no large batch."""
    texture = wm.Backdrop(np.random.default_rng(0).integers(100, 256, (32, 32, 3), np.uint8))
    cases = {
        "raster, plain": ("raster", {}),
        "raster": ("raster", {"antialias": 2, "shadows": True}),
        "raster, textured": ("raster", {"antialias": 2, "shadows": True, "backdrop": texture}),
        "pyrender, plain": ("pyrender", {}),
        "pyrender": ("pyrender", {"shadows": True}),
        "pyrender, textured": ("pyrender", {"shadows": True, "backdrop": texture}),
    }
    rates, images = {}, {}
    for label, (backend, options) in cases.items():
        some = poses[:16] if backend == "pyrender" else poses
        taken, frames = time_ours(backend, world, camera, some, channels=["rgb"], **options)
        rates[label], images[label] = len(some) / taken, frames.rgb.astype(int)
    for kind in ("", ", textured"):
        if (alike := np.mean(abs(images["raster" + kind] - images["pyrender" + kind]) < 32)) < 0.97:
            sys.exit(
                f"pyrender{kind} drew something else: only {alike:.0%} of its values are near those of raster"
            )
    return rates, [
        ("raster ÷ pyrender", rates["raster"] / rates["pyrender"], COLOR_TARGET),
        ("both with a textured floor", rates["raster, textured"] / rates["pyrender, textured"], None),
        ("raster ÷ pyrender without shadows", rates["raster"] / rates["pyrender, plain"], None),
    ]


def report(part, workload, size, arguments):
    """Returns how many targets were missed. Large images take fewer frames, to fit in memory."""
    width, height = map(int, size.split("x"))
    with tempfile.TemporaryDirectory() as folder:
        world = wm.World({"primitives": primitives, "meshes": meshes}[workload](Path(folder)))
        camera = wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), width, height, fov=45)
        poses = random_poses(1024 if width * height <= 128**2 else 64, len(world.bodies))
        rates, ratios = part(workload, Path(folder), world, camera, poses, arguments)
    print(f"\n{part.__name__}, {workload}, {size}, frames a second")
    for label, rate in rates.items():
        print(f"  {label:<20}{rate:>10,.0f}")
    missed = 0
    for label, ratio, target in ratios:
        verdict = ""
        if target and size in TARGET_SIZES:
            verdict = f" (target {target}×{'' if ratio >= target else ', MISSED'})"
            missed += ratio < target
        print(f"  {label}: {ratio:.1f}×{verdict}", flush=True)
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--sizes", nargs="+", default=["64x64", "128x128", "640x480"])
    parser.add_argument(
        "--workloads", nargs="+", default=["primitives", "meshes"], choices=["primitives", "meshes"]
    )
    parser.add_argument(
        "--peer-env", type=Path, default=Path.home() / ".cache" / "worldmodel" / "render-peers"
    )
    arguments = parser.parse_args()
    parts = {"depth": depth, "color": color}
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(parts)}")
    cases = itertools.product(arguments.parts or parts, arguments.workloads, arguments.sizes)
    return 1 if sum(report(parts[part], workload, size, arguments) for part, workload, size in cases) else 0


if __name__ == "__main__":
    sys.exit(main())
