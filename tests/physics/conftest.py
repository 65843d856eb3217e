"""One contract for the native kernel and the traced one.

Worlds are shared between tests, and varied through their scenes, because tracing and compiling one takes seconds.
"""

import dataclasses
import functools

import jax
import mujoco
import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import worldmodel as wm
from worldmodel_renderers.shapes import Box, Capsule, Cylinder, Sphere

G = 9.81
TRACED_BATCH = 4


@functools.cache
def _batched_step(world, path):
    world = dataclasses.replace(world)
    world._physics.stepper.native = path == "native"
    return jax.jit(jax.vmap(world.step))


def _run(path, world, scenes, seconds, whole=False):
    """The traced kernel takes batches of one size, to compile once, unless it is asked to take the batch `whole`."""
    count = len(scenes)
    size = count if path == "native" or whole else TRACED_BATCH
    padded = wm.stack([*scenes, *[scenes[0]] * (-count % size)])
    chunks = []
    for start in range(0, count, size):
        history = [jax.tree.map(lambda x, start=start: x[start : start + size], padded)]
        for _ in range(round(seconds / world.dt)):
            history.append(_batched_step(world, path)(history[-1]))
        chunks.append(jax.tree.map(lambda *xs: np.stack(xs, axis=1), *history))
    return jax.tree.map(lambda *xs: np.concatenate(xs)[:count], *chunks)


@pytest.fixture(scope="session", params=["native", "traced"])
def path(request):
    return request.param


@pytest.fixture(scope="session")
def run(path):
    """`run(world, scenes, seconds)` gives one scene whose arrays start with axes of scenes and time."""
    return functools.partial(_run, path)


@pytest.fixture(scope="session")
def run_native():
    return functools.partial(_run, "native")


@pytest.fixture(scope="session")
def pile():
    """Two boxes, two balls and a capsule. The first box is a cube of 0.2, and the first ball has radius 0.1."""
    return wm.World(
        [
            wm.Body.box("cube", (0.2, 0.2, 0.2)),
            wm.Body.box("brick", (0.3, 0.15, 0.1)),
            wm.Body.sphere("ball", 0.1),
            wm.Body.sphere("globe", 0.13),
            wm.Body.capsule("pill", 0.06, 0.2),
        ]
    )


@pytest.fixture(scope="session")
def ramp():
    """A large fixed slab 0.2 thick, a cube and a ball as in `pile`, a fixed sheet, a card, and no floor."""
    bodies = [wm.Body.box("ramp", (20, 20, 0.2), fixed=True), wm.Body.box("cube", (0.2, 0.2, 0.2))]
    thin = [wm.Body.box("sheet", (40, 40, 0.005), fixed=True), wm.Body.box("card", (0.1, 0.06, 0.002))]
    return wm.World([*bodies, wm.Body.sphere("ball", 0.1), *thin], floor=False)


@pytest.fixture(scope="session")
def balls():
    """More pairs than the traced kernel has room for."""
    return wm.World([wm.Body.sphere(f"ball {i}", 0.1) for i in range(36)])


@pytest.fixture(scope="session")
def assorted(tmp_path_factory):
    """A body of every kind. The rock's own origin lies outside it."""
    points = np.random.default_rng(0).normal(size=(40, 3))
    points = points / np.linalg.norm(points, axis=1, keepdims=True) * [0.15, 0.1, 0.08]
    path = tmp_path_factory.mktemp("meshes") / "rock.stl"
    trimesh.PointCloud(points + np.array([0, 0, 0.1])).convex_hull.export(path)
    return wm.World(
        [
            wm.Body.box("box", (0.3, 0.3, 0.2)),
            wm.Body.cylinder("can", 0.1, 0.2),
            wm.Body.mesh("rock", path),
            wm.Body.cylinder("disc", 0.1, 0.02),
            wm.Body.sphere("ball", 0.1),
        ]
    )


@pytest.fixture(scope="session")
def only():
    """`only(world, {name: position or pose}, **values)` is a scene from which all other bodies are absent."""

    def scene(world, places, **values):
        poses = [[*places.get(name, (0, 0, 0)), 1, 0, 0, 0][:7] for name in world.names]
        return world.scene(np.array(poses, float), present=[name in places for name in world.names], **values)

    return scene


@pytest.fixture(scope="session")
def dropped():
    """`dropped(count)` gives poses of five bodies above each other, turned at random."""

    def poses(count, seed=0):
        random = np.random.default_rng(seed)
        turns = random.normal(size=(count, 5, 4))
        heights = np.broadcast_to(0.25 + 0.4 * np.arange(5)[:, None], (count, 5, 1))
        places = np.concatenate([random.uniform(-0.15, 0.15, (count, 5, 2)), heights], axis=-1)
        return np.concatenate([places, turns / np.linalg.norm(turns, axis=-1, keepdims=True)], axis=-1)

    return poses


@pytest.fixture(scope="session")
def deepest_overlaps():
    return _deepest_overlaps


@pytest.fixture(scope="session")
def energy():
    """`energy(history, world)` is that of each scene at each time, measured from the floor."""

    def total(history, world):
        position, velocity, spin = _about_centers(history, world)
        per_mass = G * position[..., 2] + (velocity**2).sum(-1) / 2
        turning = (spin * history.angular_velocity).sum(-1) / 2
        return (history.present * (history.mass * per_mass + turning)).sum(-1)

    return total


@pytest.fixture(scope="session")
def momentum():
    """`momentum(history, world)` is each body's linear and angular momentum, seen from a frame in free fall."""

    def each(history, world, origin=None):
        position, velocity, spin = _about_centers(history, world)
        time = world.dt * np.arange(position.shape[1])[:, None, None]
        origin = position[:, :1].mean(axis=2, keepdims=True) if origin is None else origin
        linear = (history.present * history.mass)[..., None] * (velocity + [0, 0, G] * time)
        return linear, np.cross(position - origin + [0, 0, G / 2] * time**2, linear) + spin

    return each


def _about_centers(history, world):
    """The position and velocity of each centre of mass, and the angular momentum about it."""
    turn = Rotation.from_quat(history.quaternion.reshape(-1, 4), scalar_first=True).as_matrix()
    turn = turn.reshape(*history.mass.shape, 3, 3)
    arm = np.einsum(
        "...bij,bj,...b->...bi", turn, [body.center_of_mass for body in world.bodies], history.scale
    )
    axes = (
        turn
        @ Rotation.from_quat([body.principal_axes for body in world.bodies], scalar_first=True).as_matrix()
    )
    spin = np.einsum("...ij,...j,...kj,...k->...i", axes, history.inertia, axes, history.angular_velocity)
    return history.position + arm, history.velocity + np.cross(history.angular_velocity, arm), spin


def _deepest_overlaps(world, poses):
    """According to C MuJoCo, in metres."""
    spec = mujoco.MjSpec()
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for body in world.bodies:
        link = spec.worldbody.add_body()
        link.add_freejoint()
        match body._colliders[0]:
            case Box(size):
                link.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=np.divide(size, 2))
            case Sphere(radius):
                link.add_geom(size=[radius, 0, 0])
            case Capsule(radius, length):
                link.add_geom(type=mujoco.mjtGeom.mjGEOM_CAPSULE, size=[radius, length / 2, 0])
            case Cylinder(radius, length):
                link.add_geom(type=mujoco.mjtGeom.mjGEOM_CYLINDER, size=[radius, length / 2, 0])
            case hull:
                spec.add_mesh(name=body.name, uservert=hull.vertices.ravel())
                link.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=body.name)
    model = spec.compile()
    state, depths = mujoco.MjData(model), []
    for pose in poses:
        state.qpos = pose.ravel()
        mujoco.mj_fwdPosition(model, state)
        depths.append(-state.contact.dist.min(initial=0))
    return np.array(depths)
