"""Input past each limit in docs/api.md is refused by a process that has no memory to spare."""

import struct
import subprocess
import sys

import pytest

PROGRAM = """
import resource
from pathlib import Path
import trimesh
import worldmodel as wm
from worldmodel._app.config import load_config

ball = wm.Body.sphere("ball", 0.1)
cases = {
    "at most 1,000,000 bytes": lambda: load_config("long.yaml"),
    "at most 32 deep": lambda: load_config("deep.yaml"),
    "100,000 values": lambda: load_config("laughs.yaml"),
    "16,384": lambda: wm.Camera.look_at((0, -1, 1), (0, 0, 0), 10**6, 10**6),
    "20,000,000 triangles": lambda: wm.Body.mesh("huge", "huge.stl"),
    "30,000,000 triangles": lambda: wm.Body.mesh("huge", "huge.ply"),
    "triangles, but a mesh needs 1 to 10,000,000": lambda: wm.Body.mesh("huge", "huge.obj"),
    "at most 4,000,000,000": lambda: wm.Body.mesh("huge", "huge.glb"),
    "1 to 1,000,": lambda: wm.World([ball] * 1001),
    "1 to 1,000,000,": lambda: wm.rollout(lambda carry, t: carry, 0.0, 10**12),
    "1 to 10,000,000,": lambda: wm.SMC(10**12),
}
wm.World, wm.rollout, wm.SMC
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27,) * 2)
for limit, case in cases.items():
    try:
        case()
        print("accepted:", limit)
    except (ValueError, MemoryError) as error:
        if limit not in str(error):
            print(limit, repr(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_each_refusal_names_its_limit_within_128_megabytes(tmp_path):
    sparse = {
        "long.yaml": (b"", 2**31),
        "huge.stl": (bytes(80) + struct.pack("<I", 20_000_000), 84 + 50 * 20_000_000),
        "huge.ply": (b"ply\nformat ascii 1.0\nelement vertex 3\nelement face 30000000\nend_header\n", 2**30),
        "huge.glb": (b"glTF", 2**32),
    }
    for name, (start, size) in sparse.items():
        with (tmp_path / name).open("wb") as file:
            file.write(start)
            file.truncate(size)
    (tmp_path / "huge.obj").write_bytes(b"v 0 0 0\nv 1 0 0\nv 0 1 0" + b"\nf 1 2 3" * 10_001_000)
    (tmp_path / "deep.yaml").write_text("parameters: " + "[" * 100_000 + "]" * 100_000)
    laughs = [f"a{i}: &a{i} [{', '.join([f'*a{i - 1}' if i else 'ha'] * 10)}]" for i in range(12)]
    (tmp_path / "laughs.yaml").write_text("\n".join(laughs))
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
