import functools
import os
import warnings

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel_renderers._conformance import try_out
from worldmodel_renderers._registry import find


@functools.cache
def _obstacle(name):
    try:
        try_out(find(name))
    except ValueError as error:
        return str(error) if name != "embree" else "pip install ./examples/worldmodel-embree"
    return None


@pytest.fixture(scope="session")
def need():
    """Skip for want of a back end, except in CI, which must have them all."""

    def need(name):
        if name in ("pyrender", "embree") and (obstacle := _obstacle(name)):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(obstacle)
        return name

    return need


@pytest.fixture(scope="session", params=["raster", "jax", "pyrender", "embree"])
def backend(request, need):
    return need(request.param)


@pytest.fixture(scope="session")
def mesh_body(tmp_path_factory):
    """A body from a trimesh, by way of a file."""

    def mesh_body(name, mesh, suffix="ply", **properties):
        path = tmp_path_factory.mktemp("mesh") / f"{name}.{suffix}"
        mesh.export(path)
        with warnings.catch_warnings(action="ignore"):  # that a card is no solid
            return wm.Body.mesh(name, path, up="z", **properties)

    return mesh_body


@pytest.fixture(scope="session")
def world(mesh_body):
    """One body of each kind."""
    return wm.World(
        [
            wm.Body.box("box", size=(0.3, 0.15, 0.2)),
            wm.Body.sphere("sphere", radius=0.13),
            wm.Body.capsule("capsule", radius=0.06, length=0.2),
            wm.Body.cylinder("cylinder", radius=0.09, length=0.25),
            mesh_body("ring", trimesh.creation.torus(0.13, 0.05, 40, 20)),
        ]
    )


@pytest.fixture(scope="session")
def camera():
    return wm.Camera.look_at((0, -1.6, 1.1), (0, 0, 0.1), width=80, height=60)


@pytest.fixture(scope="session")
def poses():
    """Those of `world` in 12 scenes."""
    random = np.random.default_rng(0)
    positions = random.uniform((-0.5, -0.5, 0.1), (0.5, 0.5, 0.5), (60, 3))
    turns = Rotation.random(60, random).as_quat(scalar_first=True)
    return np.hstack([positions, turns]).reshape(12, 5, 7).astype(np.float32)
