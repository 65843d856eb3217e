"""Data sets at scale, on the workload of episode.py. Name the parts to run, or none for all.

growth   peak memory and time at 100,000 episodes against 10,000. It needs 4 GB of disk.
cores    two cores against one
dask     two local workers, which must write what one process does
disk     streaming to disk against `wm.simulate` into memory, of whose rate it must keep 70 %
size     the bundled configs' data sets, which must be at most half the size of their arrays
memory   peak memory in writing and in reading frames, as episodes get 64 times as long or as many pixels
reading  random access, as a training loop does it
kills    a run that is killed at 20 random moments, against an uninterrupted one
devices  each renderer on JAX's default device, which shows whether `auto` chooses well there

Each measurement has a process of its own. Rates leave out compiling, and end when the last shard is on the disk.
"""

import argparse
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from episode import BOXES, DT, RADIUS, STEPS, policy, sample_force, sample_poses

CONFIG = {
    "episode": f"{Path(__file__).resolve()}:workload",
    "bodies": {
        **{f"box {i}": {"shape": "box", "size": size, "mass": 1.0} for i, size in enumerate(BOXES)},
        "ball": {"shape": "sphere", "radius": RADIUS, "mass": 1.0, "actuated": True},
    },
    "world": {"dt": DT},
    "channels": ["depth"],
}


def workload(world, render):
    import jax
    import numpyro

    import worldmodel as wm

    with jax.ensure_compile_time_eval():
        network, weights = policy()

    def step(scene, t):
        depth = numpyro.deterministic("depth", render(scene).depth)
        return world.step(scene, sample_force(network, weights, depth))

    wm.rollout(step, world.scene(sample_poses()), STEPS)


def noise():
    """Records of the workload's size that compile in a moment, so that kills land in the writing too."""
    import numpyro
    import numpyro.distributions as dist

    numpyro.sample("depth", dist.Uniform().expand([STEPS, 64, 64]))


def gliding(world, render, steps: int):
    """Depth and colour of a ball that crosses the view, with no physics to compile."""
    import numpyro

    import worldmodel as wm

    def step(scene, t):
        frame = render(scene)
        numpyro.deterministic("depth", frame.depth)
        numpyro.deterministic("rgb", frame.rgb)
        return scene.replace(pose=scene.pose.at[:, 0].add(0.5 / steps))

    wm.rollout(step, world.scene(sample_poses()), steps)


def use_cores(count):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])


def to_disk(episodes, cores=None, overrides=(), workers=None):
    use_cores(cores)
    from worldmodel import store
    from worldmodel._app.datasets.simulation import simulate_to_folder

    chunks, resident = [], []

    def progress(count, total):
        chunks.append((time.perf_counter(), count))
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())

    begun = time.perf_counter()
    simulate_to_folder(
        "config.yaml",
        overrides,
        Path("out"),
        episodes=episodes,
        overwrite=True,
        workers=workers,
        progress=progress,
    )
    ended = time.perf_counter()
    # The clock starts once the first chunks are done, which are one for each core and come together.
    # Dask's workers finish compiling at different times, and then take seconds to shut down.
    warm, last = (len(chunks) // 2, chunks[-1][0]) if workers else (cores or 2, ended)
    rate = sum(count for _, count in chunks[warm:]) / (last - chunks[warm - 1][0])
    return {
        "rate": rate,
        "actions": store.open("out")[1023]["action"].tolist(),
        "first shard": digest(Path("out/episodes-000000.h5")),
        "seconds": ended - begun,
        "peak": peak_memory(),
        "streaming": max(resident),
        "bytes": sum(path.stat().st_size for path in Path("out").iterdir()) / episodes,
    }


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def to_memory(episodes):
    use_cores(2)
    import jax
    import numpy as np

    import worldmodel as wm
    from worldmodel._app.config import load_config

    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), np.arange(episodes))
    seconds = []
    with load_config("config.yaml").episode() as episode:
        for count in (1024, episodes, episodes):  # the first compiles
            start = time.perf_counter()
            actions = wm.simulate(episode, keys[:count], chunk=64)["action"]  # as to disk
            seconds.append(time.perf_counter() - start)
    return {"rate": episodes / min(seconds[1:]), "actions": actions[1023].tolist()}


def read_rates():
    import h5py

    from worldmodel import store
    from worldmodel._runtime import hdf5

    def rate(count, work, *, cold):
        for path in Path("out").glob("*.h5") if cold else ():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start = time.perf_counter()
        work()
        return count / (time.perf_counter() - start)

    def drain(keys):
        return lambda: sum(len(batch["depth"]) for batch in store.open("out", keys).batches(64, seed=0))

    def some(clips):
        return lambda: list(map(len, itertools.islice(clips.batches(64, seed=0), 64)))

    def with_h5py():
        with h5py.File("out/episodes-000000.h5") as file:
            for row in random.Random(0).sample(range(1024), 100):
                hdf5.read(file, lambda dataset, row=row: dataset[row])

    episodes = store.open("out")
    total = len(episodes)
    return {
        "whole records, from the disk": rate(total, drain(None), cold=True),
        "whole records, from the page cache": rate(total, drain(None), cold=False),
        "depth and action, from the page cache": rate(total, drain(["depth", "action"]), cold=False),
        "single frames of depth and action": rate(
            64 * 64, some(episodes.frames(["depth", "action"])), cold=False
        ),
        "clips of four steps of those": rate(
            64 * 64, some(episodes.clips(["depth", "action"], 4)), cold=False
        ),
        "whole records with h5py, unchecked": rate(100, with_h5py, cold=False),
    }


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def baseline():
    """10,000 episodes to disk on two cores, which most parts compare with."""
    if not options.baseline.exists():
        options.baseline.write_text(json.dumps(apart(to_disk, 10_000, 2)))
    return json.loads(options.baseline.read_text())


def growth():
    small, large = baseline(), apart(to_disk, 100_000, 2)
    print(f"{'':28}{'10,000':>10}{'100,000':>10}{'ratio':>8}")
    for name, one, other in (
        ("peak memory, MB", small["peak"] / 1e6, large["peak"] / 1e6),
        ("  while streaming", small["streaming"] / 1e6, large["streaming"] / 1e6),
        ("seconds", small["seconds"], large["seconds"]),
        ("  without compiling", 10_000 / small["rate"], 100_000 / large["rate"]),
    ):
        print(f"{name:28}{one:10.1f}{other:10.1f}{other / one:8.2f}")
    print(f"{large['rate']:.0f} episodes a second, of {large['bytes']:,.0f} bytes each")


def cores():
    """In turn, as a shared machine's speed drifts."""
    runs = [(apart(to_disk, 5000, 1), apart(to_disk, 10_000, 2)) for _ in range(3)]
    assert len({each["first shard"] for pair in runs for each in pair}) == 1
    ratios = []
    for one, two in ([each["rate"] for each in pair] for pair in runs):
        ratios.append(two / one)
        print(f"one core {one:.0f} episodes a second, two {two:.0f}: {ratios[-1]:.2f}×")
    check(sorted(ratios)[1] >= 1.7, "1.7 times the rate on two cores, at the median")


def dask():
    alone, shared = baseline(), apart(to_disk, 24_576, 2, (), 2)
    assert alone["first shard"] == shared["first shard"]
    print(
        f"two Dask workers {shared['rate']:.0f} episodes a second, one process {alone['rate']:.0f}: the same bytes"
    )


def disk():
    to_file, in_memory = baseline(), apart(to_memory, 4096)
    assert to_file["actions"] == in_memory["actions"]
    written, kept = to_file["rate"], in_memory["rate"]
    print(f"to disk {written:.0f} episodes a second, to memory {kept:.0f}: {written / kept:.0%}")
    check(written >= 0.7 * kept, "70 % of the rate into memory")


def check(is_met, target):
    if not is_met:
        print(f"MISSED: {target}")
        missed.append(target)


def simulated(config, episodes, overrides=()):
    """The bytes of the data set's files and of its arrays, those of one chunk of episodes, and the peak memory."""
    use_cores(2)
    import jax

    from worldmodel import store
    from worldmodel._app.datasets.simulation import simulate_to_folder

    simulate_to_folder(config, overrides, Path("other"), episodes=episodes, overwrite=True)
    peak, stored = peak_memory(), store.open("other")
    each = sum(array.nbytes for array in jax.tree.leaves(stored[0]))
    files = sum(path.stat().st_size for path in Path("other").iterdir())
    return files, each * episodes, each * stored.manifest["chunk_size"], peak


def size():
    for config in ("tabletop", "demo"):
        files, arrays, *_ = apart(simulated, config, 256)
        print(
            f"{config}: {files / 1e6:.1f} MB of files hold {arrays / 1e6:.1f} MB of arrays: {files / arrays:.0%}"
        )
        check(files <= arrays / 2, f"half the size for {config}")


def read_frames():
    from worldmodel import store

    frames = store.open("other").frames(["depth", "rgb"])
    for _ in itertools.islice(frames.batches(1, seed=0), 500):
        pass
    return peak_memory()


def memory():
    """Each run makes six chunks of episodes. A chunk has fewer of them as they grow."""
    config = CONFIG | {
        "episode": CONFIG["episode"].replace(":workload", ":gliding"),
        "channels": ["depth", "rgb"],
    }
    Path("gliding.yaml").write_text(json.dumps(config))
    print(" steps  pixels   episode     chunk   writing   reading (MB)")
    peaks = []
    for steps, side, episodes in ((100, 64, 384), (6400, 64, 6), (100, 512, 6)):
        overrides = [f"parameters.steps={steps}", f"camera.width={side}", f"camera.height={side}"]
        _, arrays, chunk, writing = apart(simulated, "gliding.yaml", episodes, overrides)
        peaks.append((writing, apart(read_frames)))
        print(
            f"{steps:6}{side:7}²", *(f"{size / 1e6:9.0f}" for size in (arrays / episodes, chunk, *peaks[-1]))
        )
    check(max(writing for writing, _ in peaks) < peaks[0][0] + chunk, "writing grows by less than a chunk")
    check(max(reading for _, reading in peaks) < peaks[0][1] + chunk / 4, "reading grows by a few frames")


def reading():
    if not Path("out").exists():
        apart(to_disk, 4096)
    for name, rate in apart(read_rates).items():
        print(f"{name:40}{rate:8.0f} a second")


def command(out):
    from worldmodel._app.cli import main

    sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    sys.exit(main(["simulate", "noise.yaml", "--episodes", "4000", "--shard-size", "32", "--out", out]))


def kills(count=20):
    """One kill in four is timed from the start of the process, and the others from its first new shard."""
    Path("noise.yaml").write_text(json.dumps({"episode": CONFIG["episode"].replace(":workload", ":noise")}))
    context, moments = multiprocessing.get_context("forkserver"), random.Random()
    context.set_forkserver_preload(["worldmodel._app.datasets.simulation"])

    def digests(folder):
        return {path.name: digest(path) for path in Path(folder).iterdir()}

    def shards():
        return len(list(Path("broken").glob("*.h5")))

    def run(out, until=lambda: False):
        process = context.Process(target=command, args=(out,))
        process.start()
        while process.is_alive() and not until():
            time.sleep(0.002)
        return process

    assert run("whole").exitcode == 0
    reached = []
    for kill in range(count):
        early, before = kill % 4 == 0, shards()
        process = run("broken", lambda early=early, before=before: early or shards() > before)
        time.sleep(moments.uniform(0, 0.5 if early else 0.1))
        process.kill()
        process.join()
        assert process.exitcode == -9, "the run ended before it could be killed"
        reached.append(shards())
    assert run("broken").exitcode == 0
    assert digests("broken") == digests("whole")
    print(
        f"killed {count} times, with {reached} of {shards()} shards finished: the same bytes as an uninterrupted run"
    )


def describe_device():
    import jax

    from worldmodel._render.choice import choose

    return f"{jax.device_count()} × {jax.devices()[0].device_kind}, where auto chooses {choose()}"


def devices():
    device = apart(describe_device)
    print(device)
    for name in ("raster", "jax"):
        episodes = 2048 if "× cpu" in device else 32_768
        print(
            f"{name:8}{apart(to_disk, episodes, None, [f'renderer={name}'])['rate']:8.0f} episodes a second"
        )


if __name__ == "__main__":
    parts = {
        part.__name__: part for part in (cores, dask, disk, size, memory, reading, kills, devices, growth)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--scratch", help="a folder on the disk to measure; by default the temporary one")
    parser.add_argument(
        "--baseline", type=Path, help="a file that keeps the 10,000-episode run between calls"
    )
    options, missed = parser.parse_args(), []
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}: choose from {', '.join(parts)}")
    scratch = Path(tempfile.mkdtemp(dir=options.scratch)).resolve()
    os.environ["WORLDMODEL_CACHE"] = (
        "0"  # or only the first run would compile, and the peaks could not be compared
    )
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=3")  # in memory as it is to disk
    options.baseline = (options.baseline or scratch / "baseline.json").resolve()
    try:
        os.chdir(scratch)
        Path("config.yaml").write_text(json.dumps(CONFIG))
        for part in options.parts or parts:
            parts[part]()
            sys.stdout.flush()
    finally:
        shutil.rmtree(scratch)
    sys.exit(1 if missed else 0)
