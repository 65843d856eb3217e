"""The command that describes this installation."""

import os
import platform
import shutil
from collections.abc import Iterator
from importlib import metadata, util
from pathlib import Path

from .renderers import describe_renderers

PACKAGES = ("worldmodel", "jax", "jaxlib", "numpyro", "brax", "mujoco", "numba")
EXTRAS = {"cuda": ("jax-cuda13-plugin", "jax-cuda12-plugin"), "dask": ("distributed",)}


def doctor() -> int:
    """Report the versions, devices, renderers and caches. The status is 1 if a device cannot compute."""
    print("Versions")
    print(f"  Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    print("  " + ", ".join(_installed(name) or f"no {name}" for name in PACKAGES))
    for extra, packages in EXTRAS.items():
        print(f"  extra {extra}: {_installed(*packages) or 'not installed'}")

    print("\nDevices")
    healthy = _report_devices()

    print("\nRenderers")
    for line in describe_renderers() if healthy else ["not tried, as they need a device that works"]:
        print(f"  {line}")

    print("\nCaches")
    for line in _caches():
        print(f"  {line}")
    return 0 if healthy else 1


def _report_devices() -> bool:
    import jax

    from worldmodel_renderers._numba import cores

    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    print(f"  host: {cores()} cores, {_size(memory)} of memory")
    try:
        devices = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        print(f"  JAX cannot start: {error or 'it finds no device. Is JAX_PLATFORMS right?'}")
        return False
    healthy = True
    for device in devices:
        limit = (device.memory_stats() or {}).get("bytes_limit")
        try:
            total = jax.jit(lambda x: x.sum())(jax.device_put(jax.numpy.arange(4), device))
            state = "works" if total == 6 else f"adds 0 + 1 + 2 + 3 to {total}"
        except RuntimeError as error:
            state = f"cannot compute: {error}"
        healthy &= state == "works"
        print(f"  {device}: {device.device_kind}{f', {_size(limit)}' if limit else ''}, {state}")
    if devices[0].platform == "cpu" and shutil.which("nvidia-smi"):
        advice = (
            "check the driver, JAX_PLATFORMS and CUDA_VISIBLE_DEVICES"
            if _installed(*EXTRAS["cuda"])
            else "install worldmodel with its `cuda` extra"
        )
        print(f"  NVIDIA's tools are installed, but JAX uses no GPU: {advice}.")
    return healthy


def _caches() -> Iterator[str]:
    import jax

    from ..._geometry.bodies.decomposition import CONVEX_PARTS
    from ..._runtime.cache import cache_home
    from ..._runtime.programs import PROGRAMS

    if own := jax.config.values["jax_compilation_cache_dir"]:
        yield f"compiled programs, kept by JAX: {own if '://' in own else _contents(Path(own), '*')}"
    else:
        yield f"compiled programs: {_contents(PROGRAMS.folder, '*')}"
    package = util.find_spec("worldmodel_renderers")
    assert package is not None
    beside = Path(str(package.origin)).parent / "_raster"
    # These are the places that numba tries, in its order.
    kernels = os.environ.get("NUMBA_CACHE_DIR") or (
        beside / "__pycache__" if os.access(beside, os.W_OK) else cache_home() / "numba"
    )
    yield f"raster's kernels: {_contents(Path(kernels), '*.nb[ic]')}"
    yield f"convex parts of meshes: {_contents(CONVEX_PARTS.folder, '*')}"


def _contents(folder: Path | None, pattern: str) -> str:
    if folder is None:
        return "off, as WORLDMODEL_CACHE is 0"
    sizes = [file.stat().st_size for file in folder.rglob(pattern) if file.is_file()]
    nearest = next(path for path in (folder, *folder.resolve().parents) if path.exists())
    held = f"{len(sizes):,} files, {_size(sum(sizes))}" if sizes else "empty"
    return f"{folder} ({held}{'' if os.access(nearest, os.W_OK) else ', not writable'})"


def _installed(*packages: str) -> str | None:
    """The name and version of the first that is installed."""
    found = (
        f"{name} {package.version}" for name in packages for package in metadata.distributions(name=name)
    )
    return next(found, None)


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
