"""What every primitive must satisfy, and a new one, defined here alone, in use everywhere."""

import dataclasses
import json
import os
import runpy
from ctypes.util import find_library
from dataclasses import dataclass
from math import pi

import jax
import mujoco
import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel._app.datasets.bop_models import Models
from worldmodel_renderers import tessellate
from worldmodel_renderers.shapes import Mesh, Sphere
from worldmodel_renderers.shapes._base import PRIMITIVES, Primitive, polyhedron, revolve


@dataclass(frozen=True)
class Funnel(Primitive):
    """A solid cone, with its base on z = 0 and its apex up."""

    radius: float
    height: float

    _spins = 1

    def _triangles(self, segments):
        return revolve([(0, 0), (self.radius, 0), (0, self.height)], segments)


RADIUS, HEIGHT = 0.2, 0.3
CONE = wm.Body("cone", Funnel(RADIUS, HEIGHT))


def example(kind):
    """Each field has its default, or else a value that is smaller than the one before."""
    fields = [field for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    values = [{float: 0.3 / 2**i, int: 6}.get(field.type, (0.3, 0.3, 0.1)) for i, field in enumerate(fields)]
    return wm.Body("example", kind(*values))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_a_primitive_is_closed_and_has_the_mass_properties_and_symmetry_that_it_states(name):
    body = example(PRIMITIVES[name])
    shape, mesh = body.shape, tessellate(body.shape)
    solid = trimesh.Trimesh(mesh.vertices, mesh.faces)
    assert solid.is_volume
    assert body.volume == pytest.approx(solid.volume, rel=0.01)
    np.testing.assert_allclose(body.center_of_mass, solid.center_mass, atol=1e-3)
    axes = Rotation.from_quat(body.principal_axes, scalar_first=True).as_matrix()
    inertia = axes @ np.diag(body._solid.moments) @ axes.T
    np.testing.assert_allclose(inertia, solid.moment_inertia / solid.volume, atol=0.01 * inertia.max())

    turns = Rotation.from_quat(shape._turns(), scalar_first=True)
    assert 24 % len(turns) == 0
    for turn in turns:
        assert all(turns.approx_equal(turn * other, atol=1e-6).any() for other in turns), "not a group"
    spins = Rotation.from_rotvec(
        np.array([(0, 0, 1.0), (1, 0, 0), (0, 1, 0)])[: shape._spins or 1] * shape._spins
    )
    for turn in (*turns, *spins):
        moved = KDTree(mesh.vertices).query(turn.apply(mesh.vertices))[0]
        assert moved.max() <= (0.04 if shape._spins else 1e-6) * solid.extents.max()


@pytest.mark.parametrize(
    ("body", "geom"),
    [
        (wm.Body.box("b", (0.2, 0.4, 0.6)), 'type="box" size=".1 .2 .3"'),
        (wm.Body.sphere("b", 0.3), 'type="sphere" size=".3"'),
        (wm.Body.capsule("b", 0.1, 0.5), 'type="capsule" size=".1 .25"'),
        (wm.Body.cylinder("b", 0.1, 0.5), 'type="cylinder" size=".1 .25"'),
    ],
)
def test_primitives_have_mujocos_mass_and_inertia(body, geom):
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco><worldbody><body><geom {geom}/></body></worldbody></mujoco>"
    )
    scene = wm.World([body]).scene(wm.pose.make()[None])
    np.testing.assert_allclose(scene.mass, model.body_mass[1:], rtol=1e-5)
    np.testing.assert_allclose(scene.inertia, model.body_inertia[1:], rtol=1e-5)


def test_the_centre_of_mass_can_be_given():
    assert wm.Body.sphere("ball", 0.1).center_of_mass == (0, 0, 0)
    assert wm.Body.sphere("ball", 0.1, center_of_mass=np.array([0, 0, 0.02])).center_of_mass == (0, 0, 0.02)
    with pytest.raises(ValueError, match="center_of_mass of body 'ball' must be three numbers"):
        wm.Body.sphere("ball", 0.1, center_of_mass=(0, 0.02))


def test_a_new_shape_has_its_closed_form_mass_properties():
    assert CONE.volume == pytest.approx(pi * RADIUS**2 * HEIGHT / 3, rel=0.002)
    np.testing.assert_allclose(CONE.center_of_mass, (0, 0, HEIGHT / 4), atol=1e-6)
    across = 3 / 20 * RADIUS**2 + 3 / 80 * HEIGHT**2
    np.testing.assert_allclose(CONE._solid.moments, (across, across, 0.3 * RADIUS**2), rtol=0.002)


def test_mistakes_in_a_shape_are_named(monkeypatch):
    with pytest.raises(ValueError, match="height of body 'cone' must be a positive number, not -1"):
        wm.Body("cone", Funnel(1, -1))
    with pytest.raises(TypeError, match="must be a primitive, not 'cone'"):
        wm.Body("cone", "cone")
    inside_out = polyhedron(np.eye(4, 3), [(0, 2, 1), (0, 1, 3), (1, 2, 3), (2, 0, 3)])
    monkeypatch.setattr(Funnel, "_triangles", lambda *_: inside_out)
    with pytest.raises(ValueError, match="must wind anticlockwise"):
        wm.Body("cone", Funnel(1, 1))


@pytest.mark.parametrize("backend", ["raster", "jax", "pyrender"])
def test_a_new_shape_is_drawn(backend):
    if backend == "pyrender" and not os.environ.get("CI") and not find_library("EGL"):
        pytest.skip("pyrender needs EGL")
    world, camera = wm.World([CONE]), wm.Camera.look_at((0, 0, 1), (0, 0, 0), 32, 32, fov=30)
    with wm.renderer(world, camera, backend) as render:
        depth = render(world.scene(wm.pose.make()[None])).depth
    slope = np.hypot(*(np.indices((32, 32)) - 15.5)) / camera.fx
    on_cone = (1 - HEIGHT) / (1 - HEIGHT / RADIUS * slope)  # 1 - z = HEIGHT (1 - slope z / RADIUS)
    np.testing.assert_allclose(depth, np.minimum(on_cone, 1), atol=1e-3)


def test_a_renderer_is_given_a_new_shape_as_a_mesh():
    class Spy:
        render = None

        def __init__(self, setup):
            given.extend(map(type, setup.shapes))

    given, world = [], wm.World([CONE, wm.Body.sphere("ball", 1)])
    wm.renderer(world, wm.Camera(2, 2, 1, 1, 0, 0), Spy).close()
    assert given == [Mesh, Sphere]


def test_a_new_shape_is_lifted_out_of_the_floor_and_lands_on_it():
    world = wm.World([CONE], dt=0.4)
    upside_down = world.scene(wm.pose.make(quaternion=(0, 1, 0, 0))[None])
    assert jax.jit(world.separate)(upside_down).position[0, 2] == pytest.approx(HEIGHT)
    landed = world.step(world.scene(wm.pose.make([(0, 0, 0.05)])))
    assert landed.touched_floor[0]
    np.testing.assert_allclose(landed.pose[0], wm.pose.make(), atol=2e-3)


def test_a_new_shape_has_distances():
    world = wm.World([CONE])
    still = {"position": np.zeros(3), "quaternion": np.eye(4)[0], "scale": 1.0, "present": True}
    record = {"scene": {"cone": still}}
    inside = wm.queries.occupancy(world, [(0.09, 0, 0.15), (0.11, 0, 0.15)])(record)
    assert inside.tolist() == [True, False]
    to_the_slant = (0.3 / RADIUS + 0.3 / HEIGHT - 1) / np.hypot(1 / RADIUS, 1 / HEIGHT)
    assert wm.queries.clearance(world, [(0.3, 0, 0.3)])(record) == pytest.approx(to_the_slant, abs=1e-3)


def test_a_cone_can_be_spun_but_not_turned_over():
    turns = Rotation.from_euler("XZ", [(0, 1), (0.5, 1), (2.5, 1), (pi, 0)]).as_quat(scalar_first=True)
    poses, upright = np.pad(turns, ((0, 0), (3, 0))), np.eye(7)[3]
    np.testing.assert_allclose(wm.queries.rotation_error(CONE, poses, upright), (0, 0.5, 2.5, pi), atol=1e-6)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_new_shape_can_be_named_in_a_config():
    schema = runpy.run_module("worldmodel._app.config.schema")  # again, now that the shape is defined
    stage = schema["Stage"](bodies={"cone": {"shape": "funnel", "radius": RADIUS, "height": HEIGHT}})
    assert stage.bodies["cone"].build("cone") == CONE


def bop_symmetries(body, folder):
    """As bop_toolkit expands them: each step about each continuous axis, after each discrete turn."""
    info = json.loads(json.dumps(Models([body], np.ones((1, 3)), folder).info[1]))
    discrete = np.reshape([np.eye(4).ravel(), *info.get("symmetries_discrete", [])], (-1, 4, 4))[:, :3, :3]
    axes = [entry["axis"] for entry in info.get("symmetries_continuous", [])]
    steps = Rotation.from_rotvec([np.multiply(axis, a) for axis in axes for a in np.linspace(0, 2 * pi, 315)])
    return Rotation.from_matrix((steps.as_matrix()[:, None] @ discrete).reshape(-1, 3, 3))


def test_a_new_shape_is_exported_to_bop(tmp_path):
    symmetries = bop_symmetries(CONE, tmp_path / "models")
    np.testing.assert_allclose(symmetries.apply((0, 0, 1)), [(0, 0, 1)] * 315, atol=1e-9)
    exported = trimesh.load_mesh(tmp_path / "models/obj_000001.ply")
    assert exported.volume == pytest.approx(1e9 * CONE.volume, rel=1e-4)


def test_every_rotation_of_a_sphere_is_near_one_of_its_bop_symmetries(tmp_path):
    symmetries = bop_symmetries(wm.Body.sphere("ball", 0.1), tmp_path / "models").as_quat()
    nearest = KDTree(np.concatenate([symmetries, -symmetries])).query(Rotation.random(2000, rng=0).as_quat())[
        0
    ]
    assert np.degrees(4 * np.arcsin(nearest.max() / 2)) < 9.1
