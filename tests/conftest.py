import gc
import os
from pathlib import Path

import jax
import pytest

# The suite's time goes to compiling. These about halve it, and change how machine code is made, not what it computes.
QUICK_COMPILING = ["--xla_backend_optimization_level=1"]
if jax.__version_info__ < (0, 11):
    QUICK_COMPILING += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(QUICK_COMPILING))
gc.set_threshold(200_000, 20, 20)  # tracing makes millions of objects, and few of them are garbage

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_numpy_rank_promotion", "raise")

# A worker takes a whole file at a time. These files go to one worker, since they share compiled worlds.
TOGETHER = {
    f"physics/test_{name}.py": "physics/kernels"
    for name in ("batches", "contacts", "hard_cases", "laws", "properties")
}
# The slowest start first and the quickest last, so that no worker is left running alone at the end.
FIRST = ("physics/kernels", "inference/test_numpyro", "test_docs", "experiments/", "inference/", "physics/")
LAST = ("batching/", "runtime/", "geometry/", "queries/", "world/", "recordings/")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    def group(item):
        file = item.nodeid.removeprefix("tests/").partition("::")[0]
        return TOGETHER.get(file, file)

    def turn(item):
        starts = (*FIRST, None, *LAST)  # all other files take the turn of `None`
        found = (index for index, start in enumerate(starts) if start and group(item).startswith(start))
        return next(found, len(FIRST))

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    yield
    items.sort(key=turn)


def pytest_sessionfinish():
    gc.freeze()  # or exiting searches every trace for garbage, several times over


def pytest_sessionstart(session):
    """Compile the physics kernel once, before any worker or subprocess would."""
    if not hasattr(session.config, "workerinput"):
        from worldmodel._physics.native import prepare

        prepare().join()


def effort(request):
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not request.node.get_closest_marker("optimized"))
    yield
    jax.config.update("jax_disable_most_optimizations", before)


# A module's fixtures must compile as its tests do, whichever test ran before.
_module_effort = pytest.fixture(effort, scope="module", autouse=True, name="_module_effort")
_test_effort = pytest.fixture(effort, autouse=True, name="_test_effort")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets that docs/development.md describes."""
    folder = os.environ.get("WORLDMODEL_DATA")
    if not folder:
        pytest.skip(
            "set WORLDMODEL_DATA to a folder with the ContactNets cube tosses, Linemod-Occluded "
            "and sample meshes: see docs/development.md"
        )
    return Path(folder).resolve()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Empty at the start of a run, and shared by its workers."""
    own = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "XDG_CACHE_HOME", str((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache")
        )
        yield
