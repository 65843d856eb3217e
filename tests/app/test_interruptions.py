"""Real processes that are killed, interrupted or run out of room, and Dask workers that are lost."""

import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from worldmodel._app import cluster
from worldmodel._app.cli import main
from worldmodel._app.datasets.simulation import simulate_to_folder

pytestmark = pytest.mark.optimized  # as child processes are, or floats would round differently here

SHARDS = 24
COMMAND = ["simulate", "faulty.yaml", "--episodes", str(8 * SHARDS - 3), "--shard-size", "8", "--out", "out"]

# Files tell it when to stall, and when to kill its own process.
EPISODE = """
import os, time
from pathlib import Path
import jax, numpyro, numpyro.distributions as dist
import worldmodel as wm

def finished():
    return len(list(Path("out").glob("*.h5")))

def doubled(x):
    while Path("stall").exists() and finished() >= 12:
        time.sleep(0.01)
    if Path("die").exists() and finished() >= 4:
        try:
            Path("die").unlink()
            os.kill(os.getpid(), 9)
        except FileNotFoundError:
            pass
    time.sleep(0.005)
    return 2 * x

def episode():
    x = numpyro.sample("x", dist.Normal().expand([2000]))
    numpyro.deterministic("y", wm.host_function(doubled, jax.ShapeDtypeStruct(x.shape, x.dtype), batched=True)(x))
"""

MAIN = """
import resource, signal, sys
from worldmodel._app.cli import main
sys.stderr = open("errors.txt", "w", buffering=1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
if limit:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
sys.exit(main(arguments))
"""


def start(limit=None):
    """The command in a process of its own, forked from one that has done the imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["worldmodel._app.datasets.simulation"])
    process = context.Process(target=exec, args=(MAIN, {"arguments": COMMAND, "limit": limit}), daemon=True)
    process.start()
    return process


def status(process):
    process.join()
    return process.exitcode


def wait_for(process, shards):
    while len(list(Path("out").glob("*.h5"))) < shards:
        assert process.is_alive(), Path("errors.txt").read_text()
        time.sleep(0.001)


def contents():
    return {path.name: path.read_bytes() for path in Path("out").iterdir()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interruptions")
    (folder / "faulty.py").write_text(EPISODE)
    (folder / "faulty.yaml").write_text("episode: faulty.py:episode")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert status(start()) == 0
        assert len(contents()) == SHARDS + 1
        yield contents()


@pytest.fixture(autouse=True)
def _empty(unbroken):
    shutil.rmtree("out", ignore_errors=True)
    for signal_file in ("stall", "die"):
        Path(signal_file).unlink(missing_ok=True)


def test_killed_and_resumed_gives_the_same_bytes(unbroken):
    moments = random.Random(0)
    Path("stall").touch()
    for shards in (1, 6, 11):
        process = start()
        wait_for(process, shards)
        time.sleep(moments.uniform(0, 0.01))
        process.kill()
        assert status(process) == -signal.SIGKILL
        finished = {name: data for name, data in contents().items() if not name.endswith(".partial")}
        assert finished.items() < unbroken.items()
    assert list(Path("out").glob("*.partial"))  # which the dead writer had locked
    Path("stall").unlink()
    assert status(start()) == 0
    assert contents() == unbroken


def test_ctrl_c_that_lands_in_a_finaliser_is_not_lost():
    program = """
import signal, sys, time
from worldmodel._app.cli import app, main
signal.signal(signal.SIGINT, signal.default_int_handler)
class Unlucky:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
@app.command
def work():
    Unlucky()
    time.sleep(20)
sys.exit(main(["work"]))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 130


def test_ctrl_c_and_a_full_disk_keep_what_is_finished(unbroken):
    Path("stall").touch()
    process = start()
    wait_for(process, 12)
    time.sleep(0.5)  # until it has stalled
    os.kill(process.pid, signal.SIGINT)
    Path("stall").unlink()
    assert status(process) == 130
    assert Path("errors.txt").read_text().startswith("worldmodel: interrupted. Run the same command again")
    finished = contents()
    assert len(finished) > 12
    assert finished.items() < unbroken.items()

    assert status(start(limit=50_000)) == 2
    assert (
        "no room to write in out (File too large). Finished shards are kept" in Path("errors.txt").read_text()
    )
    assert contents() == finished
    assert status(start()) == 0
    assert contents() == unbroken


def test_local_workers_stay_on_loopback_and_survive_the_loss_of_one(unbroken):
    pytest.importorskip("distributed")

    def listening():
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return {c.laddr for process in family for c in process.net_connections() if c.status == "LISTEN"}

    before, ports = listening(), set()
    Path("die").touch()
    simulate_to_folder(
        "faulty.yaml",
        (),
        Path("out"),
        episodes=8 * SHARDS - 3,
        shard_size=8,
        workers=2,
        progress=lambda *_: ports or ports.update(listening() - before),
    )
    assert not Path("die").exists()
    assert contents() == unbroken
    assert {port.ip for port in ports} == {"127.0.0.1"}


def test_a_scheduler_gives_the_same_shards_and_passes_on_mistakes(unbroken):
    distributed = pytest.importorskip("distributed")

    private = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", **private
    ) as dask:
        assert main([*COMMAND, "--scheduler", dask.scheduler_address]) == 0
        assert contents() == unbroken
        with cluster.task_runner(dask.scheduler_address, None) as run:
            assert dict(run(len, ["a", (len, "bc"), ()])) == {"a": 1, (len, "bc"): 2, (): 0}
            with pytest.raises(ValueError, match="invalid literal"):
                list(run(int, ["1", "one"]))


def test_a_scheduler_that_does_not_answer_is_named(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(OSError, match=f"no Dask scheduler answers at {address}"):
            cluster.task_runner(address, None).__enter__()
